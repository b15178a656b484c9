"""Datasets with several domains: PACS, Office-Home, DomainNet and its subset DN4IL."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...system.errors import UserError
from ..dataset import Dataset, Row, assemble
from ..decode import scan
from ..names import split_named
from ..own.folders import folder_listing, from_folders
from ..own.tree import Tree
from ..table import name_key, read_list
from . import hub
from .copies import OR_DOWNLOAD, archive_named, folders_named, letters, locate, require_no_copy, require_no_dead_link
from .download import download_archive, download_file

PACS = ("art_painting", "cartoon", "photo", "sketch")
OFFICE_HOME = ("Art", "Clipart", "Product", "Real World")
DOMAINNET_URL = "http://csr.bu.edu/ftp/visda/2019/multi-source/"
DOMAINNET = {  # domain: (archive, MD5)
    "clipart": ("groundtruth/clipart.zip", "cd0d8f2d77a4e181449b78ed62bccf1e"),
    "infograph": ("infograph.zip", "720380b86f9e6ab4805bb38b6bd135f8"),
    "painting": ("groundtruth/painting.zip", "1ae32cdb4f98fe7ab5eb0a351768abfd"),
    "quickdraw": ("quickdraw.zip", "bdc1b6f09f277da1a263389efe0c7a66"),
    "real": ("real.zip", "dcc47055e8935767784b7162e7c7cca6"),
    "sketch": ("sketch.zip", "658d8009644040ff7ce30bb2e820850f"),
}
DN4IL_URL = "https://raw.githubusercontent.com/NeurAI-Lab/DN4IL-dataset/9227378338caf080eff2e5a87f2bca4bea12b98a/"
DN4IL_ORDER = ("real", "clipart", "infograph", "painting", "sketch", "quickdraw")


def pacs(root: Path, skip_unreadable: bool) -> Dataset:
    return _unsplit(root, ("PACS", "pacs_data"), "[Aa]rt?[Pp]ainting", PACS, "flwrlabs/pacs", skip_unreadable)


def officehome(root: Path, skip_unreadable: bool) -> Dataset:
    names = ("office-home", "OfficeHomeDataset_10072016")
    return _unsplit(root, names, "[Rr]eal*[Ww]orld", OFFICE_HOME, "flwrlabs/office-home", skip_unreadable)


def _unsplit(root: Path, names: Sequence[str], marker: str, domains: Sequence[str], repo: str, skip: bool) -> Dataset:
    """A folder for each domain, or else the hub's copy."""
    if folder := locate(root, names, marker) or locate(root, names, f"train/{marker}"):
        return _from_folders(folder, domains, skip)

    shards = hub.locate_parquet(root, names, "train")
    if not shards:
        require_no_copy(root, names, marker)
        shards = hub.download_parquet(root / names[0], repo, "data", ["train"])
    spelling = {letters(domain): domain for domain in domains}
    rows = []
    for record in hub.read_parquet(shards, "train", ("domain", "label"))[0]:
        domain = spelling.get(letters(record["domain"]), record["domain"])
        label = record["label"]
        rows.append(Row(record["path"], label, domain=domain, name=f"{domain}/{label}/{record['name']}"))
    rows.sort(key=lambda row: (row.domain, name_key(row.label)))
    return assemble(hub.unpacked(), rows, f"hub parquet {repo}", skip)


def _from_folders(folder: Path, domains: Sequence[str], skip: bool) -> Dataset:
    """By the rules for users' folders. A copy may have splits of its own, inside the domains or around them."""
    if split_named(folder.name):
        folder = folder.parent
    homes = [folder]
    if not folders_named(folder, domains):
        homes = [home for home in sorted(folder.iterdir()) if split_named(home.name)]
    parts = []
    for domain in domains:
        found = [part for home in homes for part in folders_named(home, [domain])[:1] if any(scan(part))]
        if not found:
            require_no_dead_link(folder / domain)
            raise UserError(f"expected class folders in {folder / domain}: add them. {OR_DOWNLOAD}")
        parts += [part.relative_to(folder).as_posix() for part in found]

    tree = Tree(folder, parts)
    listing = folder_listing(tree)
    spelling = {letters(domain): domain for domain in domains}
    if any(letters(row.domain) not in spelling for row in listing.rows):
        raise UserError(f"{folder} is read as {listing.layout}: each domain must hold the same class folders")
    rows = [row._replace(domain=spelling[letters(row.domain)]) for row in listing.rows]
    rows.sort(key=lambda row: domains.index(row.domain))
    return from_folders(replace(listing, rows=rows), "official files", skip)


def domainnet(root: Path, skip_unreadable: bool) -> Dataset:
    folder = _domainnet_images(root, ["domainnet"])
    places = [folder, *(folder / name for name in ("txt", "splits", "image_list"))]
    return _listed(folder, places, list(DOMAINNET), DOMAINNET_URL + "domainnet/txt/", skip_unreadable)


def dn4il(root: Path, skip_unreadable: bool) -> Dataset:
    """Its lists have the same file names as DomainNet's, so they need a folder of their own."""
    names = ["dn4il", "DN4IL-dataset"]
    places = folders_named(root, names) or [root / "dn4il"]
    return _listed(_domainnet_images(root, ["domainnet", *names]), places, DN4IL_ORDER, DN4IL_URL, skip_unreadable)


def _domainnet_images(root: Path, names: Sequence[str]) -> Path:
    """The folder of the six domains, after downloading those that it lacks."""
    found = (locate(root, names, domain) for domain in ("infograph", "quickdraw"))  # no other dataset has these
    folder = next(filter(None, found), None) or next(iter(folders_named(root, names[:1])), root / names[0])
    missing = [domain for domain in DOMAINNET if not (folder / domain).is_dir()]
    on_disk = {domain: archive_named(f"{domain}.zip", folder, root) for domain in missing}
    if len(missing) == len(DOMAINNET) and not any(on_disk.values()):
        require_no_copy(root, names, "infograph")
    for domain in missing:
        archive, md5 = DOMAINNET[domain]
        download_archive(folder / domain, "*", DOMAINNET_URL + archive, md5, on_disk[domain])
    return folder


def _listed(folder: Path, places: list[Path], domains: Sequence[str], url: str, skip: bool) -> Dataset:
    """Lists of `domain/class/file label`. The path names the class, and the numbers only order the classes."""
    rows = []
    numbers: dict[str, int] = {}
    for domain in domains:
        for split in ("train", "test"):
            name = f"{domain}_{split}.txt"
            file = next((place / name for place in places if (place / name).exists()), places[0] / name)
            if not file.exists():
                download_file(file, url + name)
            for path, label, number in read_list(file, r"([^/]+/([^/]+)/.+?)\s+(\d+)", "real/axe/1.jpg 4"):
                numbers.setdefault(label, int(number))
                rows.append(Row(path, label, split, domain))
    return assemble(folder, rows, "official files", skip, sorted(numbers, key=lambda label: numbers[label]))
