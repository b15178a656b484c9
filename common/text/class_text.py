"""The sentences that describe each class: built in, from WordNet, or from the user's file."""

import difflib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..data import name_key, read_table, read_text
from ..data.benchmarks.classes import timm_text
from ..data.names import number_key, some, squashed
from ..system.errors import UserError, note
from ..system.files import bounded_json, read_bounded

BUILT_IN = Path(__file__).parent / "descriptions"
MEBIBYTES = 64  # the most in a JSON file
CHARACTERS = 10_000  # the most in one description
MOST_NAMED = 20  # classes in one message
OBJECT_START = r'^[ \t]*\{\s*"'
ONE_FOR_ALL = "The photo of an object or entity"  # The paper's "random" description (Table 10).


def describe(
    dataset_name: str, classes: Sequence[str], wnids: Sequence[str] | None, descriptions: str = "detailed"
) -> list[list[str]]:
    """One or more sentences for each class. `descriptions` is `detailed`, `simple`, `random`, or a JSON or CSV file."""
    if descriptions in ("simple", "detailed"):
        warn_of_names(classes)
    if descriptions == "simple":
        return [[f"This is {'an' if name.lower().startswith(tuple('aeiou')) else 'a'} {name}"] for name in classes]
    if descriptions == "random":
        return [[ONE_FOR_ALL] for _ in classes]
    if descriptions != "detailed":
        return match_classes(Path(descriptions), classes, wnids)
    found = detailed(dataset_name, classes, wnids)
    if bare := [name for name, sentences in zip(classes, found) if not sentences]:
        note(
            f"no descriptions for {len(bare)} of {len(classes)} classes of {dataset_name}: using the class names. "
            "Pass --descriptions FILE to give your own"
        )
    return [sentences or [name] for name, sentences in zip(classes, found)]


def meaningless_names(classes: Sequence[str]) -> str:
    """What to say of classes named like 0, 1 or class_2; "" if they have real names."""
    codes = [name for name in classes if re.fullmatch(r"(class|label|category|c)?[-+#]?\d+", squashed(name))]
    if 2 * len(codes) <= len(classes):
        return ""
    return f"the class names {some(codes)} mean nothing to a language model: name them with --class-names FILE"


def warn_of_names(classes: Sequence[str]) -> None:
    if remark := meaningless_names(classes):
        note(remark)


def detailed(dataset_name: str, classes: Sequence[str], wnids: Sequence[str] | None) -> list[list[str]]:
    """The built-in or WordNet sentences of each class; an empty list where there are none."""
    return from_wordnet(classes, wnids) if wnids else built_in(dataset_name, classes)


def built_in(dataset_name: str, keys: Sequence[str]) -> list[list[str]]:
    """The shipped sentences for each class name or WordNet id; an empty list where there are none."""
    files = {name_key(path.stem): path for path in BUILT_IN.glob("*.json")}
    path = files.get(name_key(dataset_name))
    table = {name_key(name): sentences for name, sentences in read_entries(path)} if path else {}
    return [table.get(name_key(key), []) for key in keys]


def from_wordnet(classes: Sequence[str], wnids: Sequence[str]) -> list[list[str]]:
    found = built_in("tinyimagenet", wnids)
    if all(found):
        return found
    glosses = wordnet_glosses()
    return [
        sentences or ([f"{name}: {glosses[wnid]}"] if wnid in glosses else [])
        for name, wnid, sentences in zip(classes, wnids, found)
    ]


def wordnet_glosses() -> dict[str, str]:
    return dict(line.split("\t", 1) for line in timm_text("imagenet_synset_to_definition.txt").splitlines())


def read_entries(path: Path) -> list[tuple[str, list[str]]]:
    """(class, sentences) pairs in file order. A class may come up more than once."""
    if not path.is_file():
        raise UserError(f"--descriptions {path}: no such file. Give a JSON or CSV file, or detailed, simple or random")
    pairs = read_pairs(path) if is_json(path) else read_csv_pairs(path)
    entries = []
    for name, value in pairs:
        sentences = [value] if isinstance(value, str) else value
        if not isinstance(sentences, list) or not all(isinstance(sentence, str) for sentence in sentences):
            raise UserError(f"{path}: the description of '{name}' must be a sentence or a list of sentences")
        if any(len(sentence) > CHARACTERS or re.search("[\ud800-\udfff]", sentence) for sentence in sentences):
            raise UserError(f"{path}: a description of '{name}' must be valid text of up to {CHARACTERS:,} characters")
        entries.append((name, [" ".join(sentence.split()) for sentence in sentences if sentence.strip()]))
    return entries


def is_json(path: Path) -> bool:
    """A chat model's answer may be saved under any name."""
    if path.suffix.lower() in (".json", ".csv", ".tsv"):
        return path.suffix.lower() == ".json"
    return bool(re.search(OBJECT_START, read_text(path), re.M))


def read_pairs(path: Path) -> list[tuple[str, Any]]:
    """Of the file's JSON object. A chat model may write several: a later one corrects or continues the earlier."""
    with path.open("rb") as file:
        content = read_bounded(file, path, MEBIBYTES)
    try:
        texts = objects_in(content.decode(json.detect_encoding(content)))
        objects = [bounded_json(text, object_pairs_hook=tuple) for text in texts]  # A dict would drop a repeated class.
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid UTF-8 JSON: {error}") from error
    if not isinstance(objects[0], tuple):
        raise UserError(f'{path} must hold one JSON object, such as {{"cat": "A small furry animal ...", "dog": ...}}')
    if len(objects) > 1:
        note(f"{path} holds {len(objects)} JSON objects: each class is described by the last one that names it")
    pairs: list[tuple[str, Any]] = []
    for found in objects:
        nested = dict(found).get("descriptions")  # The built-in files keep theirs here, beside a credit line.
        later = nested if isinstance(nested, tuple) else found
        replaced = {name_key(name) for name, value in later if value}
        pairs = [pair for pair in pairs if name_key(pair[0]) not in replaced] + list(later)
    return pairs


def objects_in(text: str) -> list[str]:
    """Each JSON object, without the sentences and code fences around it. If none starts a line, the whole text."""
    start = re.search(OBJECT_START, text, re.M)
    if not start or text.lstrip().startswith("["):
        return [text]
    found = []
    while start:
        first = text.index("{", start.start())
        _, end = json.JSONDecoder().raw_decode(text, first)
        found.append(text[first:end])
        start = re.compile(r'\{\s*"').search(text, end)
    return found


def read_csv_pairs(path: Path) -> list[tuple[str, Any]]:
    rows = read_table(path, ["description"], ["class", "label"])
    column = next((name for name in ("class", "label") if any(row.get(name) for row in rows)), None)
    if column is None:
        raise UserError(f"{path} names no classes: it needs a column 'class' (or 'label') beside 'description'")
    return [(row[column], row["description"]) for row in rows]


def match_classes(path: Path, classes: Sequence[str], wnids: Sequence[str] | None) -> list[list[str]]:
    """The file's sentences in class order, by name or WordNet id. A class that it leaves out goes by its name."""
    entries = read_entries(path)
    table: dict[str, list[str]] = {}
    for name, sentences in entries:
        table.setdefault(name_key(name), []).extend(sentences)
    known = {name_key(key) for key in [*classes, *(wnids or [])]}
    strays = {name_key(name): name for name, sentences in entries if name_key(name) not in known and sentences}
    respelt: dict[str, list[str]] = {}
    for key, name in strays.items():
        respelt.setdefault(spelling(name), []).append(key)
    uses = Counter(map(spelling, classes))
    found = []
    problems: list[str] = []
    bare: list[str] = []
    for name, key in zip(classes, wnids or classes):
        own = table.get(name_key(key)) or table.get(name_key(name), [])
        others = respelt.get(spelling(name), []) if uses[spelling(name)] == 1 else []
        spelt = some(repr(strays[other]) for other in others)
        if own and others:
            note(f"{path}: {spelt} is ignored, as '{name}' has an entry of its own. Spell them alike to use both")
        elif len(others) > 1:
            problems.append(f"class '{name}' fits several entries: {spelt}")
        elif not own and not others:
            bare.append(name)
        found.append(own or [sentence for other in others for sentence in table[other]])
    if bare and (strays or not any(found)):  # An entry that fits no class may have been meant for one of these.
        problems += [f"class '{name}' has no description{nearest(name, strays.values())}" for name in bare[:MOST_NAMED]]
        if len(bare) > MOST_NAMED:
            problems.append(f"and {len(bare) - MOST_NAMED:,} more classes have none")
    if problems:
        raise UserError("\n  ".join([f"{path} does not fit the dataset; add or rename entries:", *problems]))
    if bare:
        left = some(map(repr, bare), MOST_NAMED)
        note(f"{path} does not describe {len(bare)} of {len(classes)} classes, which go by their names: {left}")
    return [own or [name] for name, own in zip(classes, found)]


def spelling(name: str) -> str:
    """A name without its accents, punctuation, spaces, or a number before it as in `001.Gull`."""
    name = re.sub(r"^\d+\.(?=[^\W\d])", "", name)
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", name))
    return squashed(plain) if re.search(r"[^\W\d_]", plain) else number_key(plain)


def nearest(name: str, candidates: Iterable[str]) -> str:
    by_key = {name_key(candidate): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name_key(name), by_key, n=1, cutoff=0)
    return f" (nearest: '{by_key[matches[0]]}')" if matches else ""
