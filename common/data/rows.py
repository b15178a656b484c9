"""From a dataset back to the rows of a label file."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from .dataset import Dataset, Row


def rows_of(data: Dataset) -> Iterator[Row]:
    """Every labelled image, in the order of training and testing. A class goes by its WordNet id if it has one."""
    parts = [(name, domain.train, domain.test) for name, domain in data.domains.items()]
    for domain, train, test in parts or [("", data.train, data.test)]:
        for split, images in ("train", train), (data.tested_on, test):
            labels = named(images.labels, data.wnids or data.classes, len(images))
            groups = named(images.groups, data.groups, len(images))
            units = named(images.units, images.unit_names, len(images))
            for path, label, group, unit in zip(images.paths, labels, groups, units):
                yield Row(path, label, split, domain, group, unit=unit)
    yield from data.unused


def named(numbers: Tensor | None, names: Sequence[str], count: int) -> list[str]:
    return [""] * count if numbers is None else [names[number] for number in numbers.tolist()]
