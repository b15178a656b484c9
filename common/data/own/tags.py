"""Labels that are really several tags in one cell, such as `scab rust`."""

import re
from collections import Counter
from collections.abc import Iterable

from ...system.errors import note
from ..names import some
from ..table import name_key


def tags_of(label: str, separators: str) -> frozenset[str]:
    return frozenset(filter(None, (name_key(part.strip(" []'\"")) for part in re.split(separators, label))))


def joined_tags(labels: list[str]) -> list[str]:
    """Those of these different labels that are made of other labels' parts."""
    marked = {label: tags_of(label, r"[|;]|(?<=['\"]),") for label in labels}  # these seldom stand in a name
    uses = Counter(tag for tags in marked.values() for tag in tags)
    found = [label for label, tags in marked.items() if len(tags) > 1 and any(uses[tag] > 1 for tag in tags)]

    words = {label: tags_of(label, r"[\s,+/&]") for label in labels}
    whole = Counter(words.values())
    for label, tags in words.items():
        each_is_a_label = all(frozenset([tag]) in whole for tag in tags)
        if len(tags) > 1 and (each_is_a_label or whole[tags] > 1):
            found.append(label)

    # Even if no single word is a label, many labels that are another plus one word suggest tags.
    longer = [label for label, tags in words.items() if len(tags) > 2 and any(tags - {tag} in whole for tag in tags)]
    if len(longer) >= max(2, len(labels) / 3):
        found += longer
    return list(dict.fromkeys(found))


def warn_of_tags(where: object, labels: Iterable[str]) -> None:
    distinct = {name_key(label): label for label in dict.fromkeys(labels)}
    if found := joined_tags(list(distinct.values())):
        note(
            f"{where}: {some(map(repr, found))} may be several tags, and each is read as a class of its own. "
            "An image has one class: keep one tag, or leave those images out"
        )
