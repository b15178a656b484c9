"""The sizes of the official datasets, for estimates that read none of them."""

from typing import NamedTuple


class Size(NamedTuple):
    train: int
    test: int
    classes: int


SIZES = {
    "digits": Size(1_438, 359, 10),
    "cifar10": Size(50_000, 10_000, 10),
    "cifar100": Size(50_000, 10_000, 100),
    "tinyimagenet": Size(100_000, 10_000, 200),
    "imagenet100": Size(130_000, 5_000, 100),
    "celeba": Size(2_000, 19_962, 2),
    "pacs": Size(9_991, 9_991, 7),
    "officehome": Size(15_588, 15_588, 65),  # a whole domain is trained on, or tested on
    "domainnet": Size(409_832, 176_743, 345),
    "dn4il": Size(67_080, 19_464, 100),
    "cub": Size(5_994, 5_794, 200),
    "cars": Size(8_144, 8_041, 196),
    "aircraft": Size(6_667, 3_333, 100),
}
SHIFTED_IMAGES = 30_000 + 7_500 + 2_000  # ImageNet-R, -A and -O, of which a model is tested on its own classes

# The archives' rough sizes. ImageNet100 has no archive: this is a tenth of ImageNet.
GIGABYTES = {
    "digits": 0.0,
    "cifar10": 0.17,
    "cifar100": 0.17,
    "tinyimagenet": 0.25,
    "imagenet100": 15.0,
    "celeba": 1.4,
    "pacs": 0.18,
    "officehome": 1.2,
    "domainnet": 17.5,
    "cub": 1.2,
    "cars": 2.0,
    "aircraft": 2.8,
    "imagenet-r, -a and -o": 3.0,
}
ARCHIVE_OF = {"dn4il": "domainnet"}

# The width of the block that ImLG takes from each language model in the tables. MiniLM's serves for any other.
BLOCK_WIDTHS = {"minilm": 384, "clip": 512, "distilroberta": 768, "codebert": 768, "llama": 4096}
