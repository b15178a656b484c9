"""The start of a training run: its folder, and its learner."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch

from ..data import Dataset, Images
from ..methods import REGISTRY, borrowable, own_flags
from ..runs import Run, open_run
from ..runs.inputs import save_inputs
from ..runs.keys import say_unread, training_key
from ..settings import S, Settings
from ..system.devices import choose_device, choose_precision
from .features import features_of, feed_for
from .learner import Learner


def fill_caches(args: Settings, data: Dataset, train: list[Images], test: list[Images]) -> None:
    """What --prepare does: fetch the models, and decode the images."""
    device = choose_device(args.device)
    model = Learner(args, data).to(device).model
    for images in filter(len, train):
        feed_for(model, images, choose_precision(args.precision, device))
    for images in test:
        feed_for(model, images)


class Watched:
    """Settings that note each name that is read."""

    def __init__(self, args: Settings) -> None:
        self.args = args
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self.args, name)


def settings_read(args: Settings, data: Dataset) -> set[str]:
    """What the method reads when it is built, and takes a step on random images."""
    watched = Watched(args)
    device = choose_device(args.device)
    learner = Learner(cast(Settings, watched), data).to(device)
    model = learner.model
    learner.method.preview(lambda images: torch.rand(len(images), model.backbone.pooled_width), data.train)
    labels = torch.arange(2, device=device)
    outputs = learner(torch.rand(2, 3, model.image_size, model.image_size, device=device))
    learner.loss(outputs, labels)
    if learner.method.learns_unlabelled:
        learner.method.unlabelled_loss(outputs, labels)
    return watched.read


def check_new_method(args: Settings, data: Dataset) -> None:
    """For a method with no `borrowed`: take a trial step, and warn of the given flags that it never read."""
    method = REGISTRY[args.method]
    given = [name for name in borrowable() if name in args.usual and name not in own_flags(method)]
    if given and "borrowed" not in vars(method):
        read = settings_read(args, data)
        say_unread(args, [name for name in given if name not in read])


@contextmanager
def open_training_run(
    args: S,
    script: str,
    data: Dataset,
    *,
    train: list[Images],
    test: list[Images],
    found: dict[str, Any] | None = None,
    unread: Iterable[str] = (),
    tags: Iterable[Any] = (),
) -> Iterator[Run[S]]:
    """`open_run` for the file `script`, keyed by the settings and the images. `tags` join the folder's name.

    `found` is what the script has worked out from the data. It joins the key, in place of a setting of the same name.
    `unread` names the script's settings that this run has no use for. They stay out of the key and of `run.args`.
    """
    args, key = training_key(args, data, train, test, found or {}, list(unread))
    if args.prepare:
        check_new_method(args, data)
        fill_caches(args, data, train, test)
    with open_run(args, script, key, tags) as run:
        if not run.is_finished:
            check_new_method(args, data)
            save_inputs(run.folder, args, train, data.as_read)
        yield run


def new_learner(run: Run, data: Dataset, labelled: Images) -> Learner:
    """A learner on the run's device, whose method has seen the `labelled` images that it starts on."""
    learner = Learner(run.args, data).to(run.device)
    features = partial(features_of, learner.model, precision=run.precision)
    run.env |= learner.method.preview(features, labelled)
    return learner
