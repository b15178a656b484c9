"""Any input to one of the project's own parsers gives a result or a UserError.

LANGGUIDE_TEST_ROUNDS multiplies the number of inputs.
"""

import json
import os
import random
from contextlib import suppress

import pytest
import standins

from common import load_model
from common.commands import report
from common.data import load
from common.runs.sweep import read_commands
from common.system.errors import UserError
from common.text import describe

PIECES = [*"\"'\\,;\t\r\n\0{}[]:#$/ .-0é\ufeff\x1b", "..", "null", "1e999", "NaN", "\\ud800", "train", "cat", "9" * 30]
VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    10**9,
    10**400,
    1e308,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [1],
    {},
    {"a": None},
]


def mangled(text, rng):
    """With pieces cut out, put in or repeated, and saved in one of the ways that editors do."""
    for _ in range(rng.randint(1, 4)):
        start, length = rng.randrange(len(text) + 1), rng.choice([0, 0, 1, 5, 40])
        text = text[:start] + rng.choice([*PIECES, "", text[start : start + length] * 2]) + text[start + length :]
    return text.encode(rng.choice(["utf-8"] * 6 + ["utf-8-sig", "utf-16", "cp1252"]), "replace")


def altered(value, rng):
    """A JSON value with one part, at any depth, removed or replaced."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(VALUES)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = altered(value[key], rng)
    return value


def holds(path, text, parse, inputs):
    rng, accepted = random.Random(0), 0
    inputs *= int(os.environ.get("LANGGUIDE_TEST_ROUNDS", 1))
    for _ in range(inputs):
        as_json = path.suffix == ".json" and rng.random() < 0.7
        path.write_bytes(json.dumps(altered(json.loads(text), rng)).encode() if as_json else mangled(text, rng))
        with suppress(UserError):
            parse()
            accepted += 1
    assert 0 < accepted < inputs


def test_lists_of_commands(tmp_path):
    path = tmp_path / "list.txt"
    holds(path, "python exp_iid.py --data 'my data'\n# a note\ntouch a\\ b\n", lambda: read_commands(str(path)), 500)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"cat": "Furry.", "dog": ["Loud.", "Loyal."]}'),
        ("a.csv", 'class,description\ncat,Furry\ndog,"A, b"\n'),
    ],
)
def test_descriptions(tmp_path, name, text):
    holds(tmp_path / name, text, lambda: describe("pets", ["cat", "dog"], None, str(tmp_path / name)), 300)


@pytest.mark.parametrize("name", ["list.csv", "list.json", "list.jsonl"])
def test_label_files(tmp_path, monkeypatch, name):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    standins.write_class_folders(tmp_path / "photos", ["cat", "dog"])
    rows = [
        {"path": str(path.relative_to(tmp_path)), "label": path.parent.name, "split": ["train", "test"][place % 2]}
        for place, path in enumerate(sorted(tmp_path.glob("photos/*/*")))
    ]
    texts = {"list.csv": "path,label,split\n" + "".join(",".join(row.values()) + "\n" for row in rows)}
    texts |= {"list.json": json.dumps(rows), "list.jsonl": "\n".join(map(json.dumps, rows))}
    holds(tmp_path / name, texts[name], lambda: load(str(tmp_path / name), tmp_path), 150)


def test_stored_models_and_records(experiment):
    folder = experiment("iid --method imlg --epochs 1 --limit 20 --image-size 8").folder
    record, spec = folder / "result.json", folder / "model.json"
    holds(spec, spec.read_text(), lambda: load_model(folder), 60)
    holds(record, record.read_text(), lambda: [report.main([str(folder), *more]) for more in ([], ["table2"])], 300)
