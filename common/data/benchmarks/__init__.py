"""The named datasets: a loader for each family, and their downloads."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..dataset import Dataset, Domain
from ..images import no_images
from . import celeba, cifar, digits, domains, finegrained, imagenet
from .classes import check_classes

# name: (loader(root, skip_unreadable), the official number of training and test images together)
BENCHMARKS: dict[str, tuple[Callable[[Path, bool], Dataset], int]] = {
    "digits": (digits.digits, 1_797),
    "cifar10": (cifar.cifar10, 60_000),
    "cifar100": (cifar.cifar100, 60_000),
    "tinyimagenet": (imagenet.tinyimagenet, 110_000),
    "imagenet100": (imagenet.imagenet100, 135_000),
    "celeba": (celeba.celeba, 21_962),
    "pacs": (domains.pacs, 9_991),
    "officehome": (domains.officehome, 15_588),
    "domainnet": (domains.domainnet, 586_575),
    "dn4il": (domains.dn4il, 86_544),
    "cub": (finegrained.cub, 11_788),
    "cars": (finegrained.cars, 16_185),
    "aircraft": (finegrained.aircraft, 10_000),
}
GROUP_NAMES = {"celeba": list(celeba.GROUPS.values())}
DOMAIN_NAMES = {
    "digits": digits.DOMAINS,
    "pacs": domains.PACS,
    "officehome": domains.OFFICE_HOME,
    "domainnet": tuple(domains.DOMAINNET),
    "dn4il": domains.DN4IL_ORDER,
}


def load_benchmark(name: str, root: Path, skip_unreadable: bool) -> Dataset:
    loader, official_size = BENCHMARKS[name]
    data = loader(root, skip_unreadable)
    check_classes(name, data, root)
    has_own_split = name in ("pacs", "officehome") and data.official_split  # which their protocols do not have
    return replace(data, name=name, complete=len(data.train) + len(data.test) == official_size and not has_own_split)


def outline(name: str) -> Dataset:
    """A benchmark's name, groups and domains, which are all that a recipe depends on. Nothing is read."""
    empty = no_images()
    empty_domain = Domain(train=empty, test=empty, whole=empty, official_split=True)
    return Dataset(
        classes=[],
        train=empty,
        test=empty,
        source="outline",
        name=name,
        groups=GROUP_NAMES.get(name, []),
        domains=dict.fromkeys(DOMAIN_NAMES.get(name, ()), empty_domain),
    )
