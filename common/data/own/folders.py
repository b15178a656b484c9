"""From folders to rows: which level is the split, which the domain and which the class."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from ...system.errors import UserError, note
from ..dataset import Dataset, Listing, Row, from_listing
from ..decode import FORMATS
from ..names import CONTAINER, some, split_in, split_named, squashed
from ..table import name_key
from .tree import ODD_ENDING, Tree, advice_for, odd_images

Places = dict[str, tuple[str, ...]]  # for each folder that holds images, the names on its path that mean something
UNLABELLED = r"\w*(unlabell?ed|unsup(ervised)?|unsorted|nolabels?|pred(ict|ictions?)?|inference|submission)\w{0,6}"
UNTAGGED = "(un|not|non)(labell?ed|tagged|annotated)|uncategori[sz]ed|unsorted|no(label|tag|class|category)s?"
PARTS = r"\w*(part|batch|shard|chunk|fold|session|day|patient|subject|video|images?)\d+"
NO_CLASS = r"annotations?|labels?|meta(data)?|docs?|lists?|splits?|imagesets|runs|scripts|pycache"
DEAD_LINKS = "or folders of them, whose links lead nowhere"
CHOOSE = "To choose, rename or move the folders, or list the images in a CSV file with the columns path and label"


class NoClasses(UserError):
    """The folders give no labels."""


def load_folder(folder: Path, skip_unreadable: bool) -> Dataset:
    tree = Tree(folder)
    listing = folder_listing(tree)
    warn_of_folders(tree, listing.rows)
    return from_folders(listing, "folder", skip_unreadable)


def from_folders(listing: Listing, source: str, skip_unreadable: bool) -> Dataset:
    """`from_listing`, unless a dead link may hide a class."""
    if (links := listing.left_out.get(DEAD_LINKS)) and not skip_unreadable:
        raise UserError(
            f"{listing.folder}: these links lead nowhere, so their images are missing: {some(links)}. "
            "Correct them, or pass --skip-unreadable to leave them out"
        )
    return from_listing(listing, source, skip_unreadable)


def folder_listing(tree: Tree) -> Listing:
    """Read `[split/][domain/]class/image` or `domain/split/class/image`."""
    sizes = Counter(path.rpartition("/")[0] for path in tree.images)
    places = _places(tree)
    splits = _take_splits(places)
    _drop_unlabelled(places, splits)
    _drop_wrappers(places)
    # Two levels are domain/class when most images lie that deep and the inner names recur. Otherwise the outer level
    # is the class, whose images may lie at any depth.
    pairs = {(name_key(place[0]), name_key(place[1])) for place in places.values() if len(place) > 1}
    deep = sum(sizes[parent] for parent, place in places.items() if len(place) > 1)
    labelled = sum(sizes[parent] for parent, place in places.items() if place)
    depth = 2 if 2 * deep > labelled and len({inner for _, inner in pairs}) < len(pairs) else 1
    if depth == 2:
        _require_domains(tree.folder, places, pairs)
    levels = [name for name, used in (("split", splits), ("domain", depth == 2)) if used]
    return _listing(tree, places, splits, depth, "/".join([*levels, "class", "image"]))


def class_listing(folder: Path) -> Listing:
    """Read `[split/]class/image`, all of it as a test set."""
    tree = Tree(folder)
    places = _places(tree)
    layout = "split/class/image" if _take_splits(places) else "class/image"
    return _listing(tree, places, dict.fromkeys(places, "test"), 1, layout)


def _listing(tree: Tree, places: Places, splits: dict[str, str], depth: int, layout: str) -> Listing:
    rows = []
    strays = []
    for path in tree.images:
        parent = path.rpartition("/")[0]
        if len(place := places[parent]) < depth:
            strays.append(path)
        else:
            rows.append(Row(path, place[depth - 1], splits.get(parent, ""), place[0] if depth == 2 else ""))
    if not rows:
        raise NoClasses(
            f"{tree.folder} has no class folders: sort the images into one folder a class, or give a label file"
        )
    left_out = {"outside the class folders": strays, ODD_ENDING: odd_images(tree.folder, tree.others)}
    left_out[DEAD_LINKS] = tree.dead_links
    return Listing(tree.folder, rows, layout, left_out)


def _places(tree: Tree) -> Places:
    """The names on the path of each folder of images.

    Left out are the folders that wrap the whole dataset, and an `images` that is last or is alone in its folder.
    """
    if not tree.images:
        hints = [f". {path} is a link that leads nowhere: correct it" for path in tree.dead_links]
        hints += [f": rename or convert {path}" for path in odd_images(tree.folder, tree.others)]
        hints += [f". {path} {advice_for(path)}" for path in tree.others if advice_for(path)]
        raise UserError(f"{tree.folder} holds no images ({', '.join(FORMATS)}){''.join(hints[:1])}")
    parents = dict.fromkeys(path.rpartition("/")[0] for path in tree.images)
    places = {parent: tuple(parent.split("/")) if parent else () for parent in parents}
    places = {parent: p[:-1] if len(p) > 1 and p[-1] == "images" else p for parent, p in places.items()}
    while len({p[0] for p in places.values() if p}) == 1 and any(len(p) > 1 for p in places.values()):
        places = {parent: place[1:] for parent, place in places.items()}
    children = defaultdict(set)
    for place in places.values():
        for level, name in enumerate(place):
            children[place[:level]].add(name)

    def wraps(place: tuple[str, ...], level: int) -> bool:
        """Whether this is an inner folder with no sibling, whose name adds nothing."""
        name = place[level]
        is_container = bool(re.fullmatch("images?|imgs?|jpegimages|data", squashed(name)))
        repeats_split = split_named(name) == split_in(place[level - 1]) != ""
        is_alone = len(children[place[:level]]) == 1
        return 0 < level < len(place) - 1 and is_alone and (is_container or repeats_split)

    return {parent: tuple(n for level, n in enumerate(p) if not wraps(p, level)) for parent, p in places.items()}


def _take_splits(places: Places) -> dict[str, str]:
    """Remove the level of split folders from `places`, if there is one, and return each folder's split."""
    readers: list[Callable[[str], str]] = [split_in, lambda name: split_in(name) or split_named(name)]
    for split_of in readers:
        for level in (0, 1):
            names = {place[level] for place in places.values() if len(place) > level}
            found = set(map(split_of, names))
            # A class may be called "train" too, but then it holds images and no test folder lies beside it.
            nested = any(len(place) > level + 1 and split_of(place[level]) == "train" for place in places.values())
            rest = [name for name in names if split_of(name) != "train"]
            beside = found & {"test", "val"} or (rest and all(re.fullmatch(UNLABELLED, squashed(n)) for n in rest))
            if (nested and beside) or ("train" in found and len(found) > 1 and "" not in found):
                splits = {}
                for parent, place in places.items():
                    splits[parent] = split_of(place[level]) if len(place) > level else ""
                    inside = place[level + 1 :]
                    inside = inside[1:] if inside[:1] == place[level : level + 1] and len(inside) > 1 else inside
                    places[parent] = place[:level] + inside if splits[parent] else ()
                return splits
    return {}


def _drop_unlabelled(places: Places, splits: dict[str, str]) -> None:
    """Empty the places that name no class: `unlabelled`, and the only folder of a test split, as `test/unknown`."""
    trained = {name_key(name) for parent, place in places.items() if splits.get(parent) == "train" for name in place}
    for split in "val", "test":
        parents = [parent for parent, place in places.items() if splits.get(parent) == split and place]
        if len(parents) != 1 or name_key(name := places[parents[0]][-1]) in trained:
            continue
        if split_named(name) or re.fullmatch(f"{UNLABELLED}|{CONTAINER}|unknown|all", squashed(name)):
            places[parents[0]] = ()
    for parent, place in places.items():
        if any(re.fullmatch(f"({UNTAGGED}){CONTAINER}?", squashed(name)) for name in place[:2]):
            places[parent] = ()


def _drop_wrappers(places: Places) -> None:
    """Remove the first or second level where it has one name throughout, and so tells nothing."""
    for level in 0, 1:
        while len(names := {"".join(place[level : level + 1]) for place in places.values() if place}) == 1:
            deeper = any(len(place) > level + 1 for place in places.values())
            if not (deeper or (level and re.fullmatch(CONTAINER, squashed(*names)))):
                break
            places.update({parent: place[:level] + place[level + 1 :] for parent, place in places.items()})


def _require_domains(folder: Path, places: Places, pairs: set[tuple[str, str]]) -> None:
    """Refuse two levels that may well be something other than domain/class."""
    domains = list(dict.fromkeys(place[0] for place in places.values() if len(place) > 1))
    if any(map(split_named, domains)):
        raise UserError(
            f"{folder}: {some(domains)} may be splits or domains. Call splits train, val and test, and no domain so"
        )
    uses = Counter(inner for _, inner in pairs)
    sizes = Counter(outer for outer, _ in pairs)
    shared = Counter(outer for outer, inner in pairs if uses[inner] > 1)
    one_in_common = sum(count > 1 for count in uses.values()) == 1 and min(sizes.values()) > 1
    if one_in_common or all(3 * shared[outer] < size for outer, size in sizes.items()) or _are_parts(list(uses)):
        raise UserError(
            f"{folder}: {some(domains)} may be the classes, or domains with the classes {some(sorted(uses))}. {CHOOSE}"
        )


def _are_parts(names: list[str]) -> bool:
    return all(re.fullmatch(PARTS, squashed(name)) for name in names)


def warn_of_folders(tree: Tree, rows: list[Row]) -> None:
    """Name the folders that suggest other classes than `rows` has."""
    label_of = {row.path.rpartition("/")[0]: row.label for row in rows}
    homes = set()
    inner: dict[str, dict[str, str]] = defaultdict(dict)  # for each class, the path of each sub-folder
    for parent, label in label_of.items():
        parts = parent.split("/")
        level = len(parts) - 1 - parts[::-1].index(label)
        homes.add("/".join(parts[:level]))
        below = [n for n in parts[level + 1 :] if not (split_in(n) or re.fullmatch(CONTAINER, squashed(n)))]
        if below:
            inner[label][below[0]] = parent
    if divided := [folders for folders in inner.values() if len(folders) > 1]:
        example = tree.folder / next(iter(divided[0].values()))
        note(f"sub-folders such as {example} are read as part of the class above, but may be the classes. {CHOOSE}")
    classes = list(dict.fromkeys(label_of.values()))
    if _are_parts(classes):
        note(f"{tree.folder}: {some(classes)} are read as the classes, but may be parts of one set. {CHOOSE}")
    if splits := [name for name in dict.fromkeys(row.domain for row in rows) if split_in(name)]:
        note(f"{tree.folder}: {some(splits)} are read as domains. If they are splits, name them train, val and test")

    parents = {path.rpartition("/")[0] for path in tree.images}
    filled = {parent.rsplit("/", up)[0] for parent in parents for up in range(parent.count("/") + 1)}
    known = set(map(name_key, classes))
    empty = []
    for path in tree.folders:
        home, _, name = path.rpartition("/")
        explained = path in filled or name_key(name) in known or re.fullmatch(NO_CLASS, squashed(name))
        if home in homes and not explained:
            empty.append(path)
    if empty:
        note(f"{tree.folder}: these folders hold no images, and so are no classes: {some(empty)}. Put their images in")
