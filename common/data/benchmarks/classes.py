"""The classes that each named dataset should have, against those of the copy that was read."""

import re
from importlib.metadata import distribution
from pathlib import Path

from ...system.errors import UserError, note
from ..dataset import Dataset
from ..names import some
from .copies import letters

COUNTS = {
    "cifar10": 10,
    "cifar100": 100,
    "tinyimagenet": 200,
    "imagenet100": 100,
    "pacs": 7,
    "officehome": 65,
    "domainnet": 345,
    "dn4il": 100,
    "cub": 200,
    "cars": 196,
    "aircraft": 100,
    "imagenet-r": 200,
    "imagenet-a": 200,
    "imagenet-o": 200,
}
# The class names of the datasets whose copies may have no list of them, only folders.
NAMES = {
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck",
    "cifar100": """
        apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can
        castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin
        elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster
        man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck
        pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk
        skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger
        tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
    """,
    "pacs": "dog elephant giraffe guitar horse house person",
    "officehome": """
        alarm_clock backpack batteries bed bike bottle bucket calculator calendar candles chair clipboards computer
        couch curtains desk_lamp drill eraser exit_sign fan file_cabinet flipflops flowers folder fork glasses hammer
        helmet kettle keyboard knives lamp_shade laptop marker monitor mop mouse mug notebook oven pan paper_clip pen
        pencil postit_notes printer push_pin radio refrigerator ruler scissors screwdriver shelf sink sneakers soda
        speaker spoon tv table telephone toothbrush toys trash_can webcam
    """,
}


def timm_text(name: str) -> str:
    """One of timm's files on ImageNet, read in place: importing timm takes seconds."""
    return Path(str(distribution("timm").locate_file(f"timm/data/_info/{name}"))).read_text(encoding="utf-8")


def foreign_classes(name: str, classes: list[str]) -> list[str]:
    if name in NAMES:
        known = set(map(letters, NAMES[name].split()))
        return [label for label in classes if letters(label) not in known]
    if name in ("imagenet-r", "imagenet-a"):
        known = set(timm_text(f"{name.replace('-', '_')}_synsets.txt").split())
        return [label for label in classes if label not in known]
    if name.startswith("imagenet"):
        return [label for label in classes if not re.fullmatch(r"n\d{8}", label)]
    return []


def check_classes(name: str, data: Dataset, root: Path) -> None:
    """Refuse what must be another dataset, or a misreading. A subset runs, with a note."""
    if name not in COUNTS:
        return
    classes = data.wnids or data.classes
    foreign = foreign_classes(name, classes)
    found = f"{name} has {COUNTS[name]} classes, and the copy under {root} has {len(classes):,}"
    if foreign:
        found += f". These are not {name}'s: {some(foreign)}"
    if len(classes) > COUNTS[name] or foreign == classes:
        raise UserError(f"{found}. Correct --data, or give the copy's own folder in place of the name")
    if foreign or len(classes) < COUNTS[name]:
        note(f"{found}. Its scores are not those of the whole benchmark")
