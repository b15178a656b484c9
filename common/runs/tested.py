"""The run of an experiment that trains nothing, and tests the model of another run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import Field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..data import Dataset, Images
from ..data.leaks import Learned, unlearned
from ..methods import borrowable
from ..model import Classifier, load_model
from ..records import Record, read_record
from ..settings import Data, Running, Settings, Testing, fields_of
from ..system.errors import UserError
from .folders import Run, open_run, weights_hash
from .inputs import dataset_as_read, learned_by
from .keys import Key, data_env, file_hashes, keyed_values, say_unread, without_flags

T = TypeVar("T", bound=Testing)


class Tested(NamedTuple):
    """A stored model, frozen."""

    folder: Path
    record: Record  # of the run that trained it
    model: Classifier
    learned: Learned
    test: Images  # those of the dataset's test images that it has not learned


def was_trained_under_split(folder: Path, config: dict[str, Any], data: Dataset) -> bool:
    """Whether the run kept `data.test` apart. One with no test images, or with a whole domain, may not have."""
    if not config["test_images"] or "source" in config:
        return False
    if as_read := dataset_as_read(folder):
        return as_read == data.as_read
    return config["dataset"] == data.name and data.official_split


def load_tested(folder: Path, args: Testing, data: Dataset, trains_another: bool = False) -> Tested:
    """The model must know the classes of `data`."""
    if args.model and not trains_another:
        say_training_is_unread(args)
    model = load_model(folder).requires_grad_(False)
    if model.classes != data.classes:
        theirs = ", ".join(model.classes[:3])
        ours = ", ".join(data.classes[:3])
        raise UserError(
            f"--model {folder} was trained on other classes ({theirs}, ...) than {data.name} has ({ours}, ...): "
            "give the --dataset that it was trained on"
        )
    record = read_record(folder / "result.json")
    config = record["config"]
    learned = learned_by(folder, config, data)
    if args.val_fraction not in (None, config["val_fraction"]) and not (folder / "data.json").exists():
        raise UserError(f"--model {folder} was trained on the images that --val-fraction holds out: leave that out")

    if args.val_fraction or getattr(args, "tune_fraction", None):
        remedy = "leave out --val-fraction, or test a model that was trained with the same one"
        test = unlearned(data.test, learned, "the held-out share", remedy)
    elif was_trained_under_split(folder, config, data):
        test = data.test  # it stays as given
    else:
        test = unlearned(data.test, learned, f"the test split of {data.name}", "give another --dataset")
    return Tested(folder, record, model, learned, test)


def own_settings(kind: type[Settings]) -> dict[str, Field]:
    """The settings that a test adds to those of the training script, whose class it extends."""
    of_training: Any = next(base for base in kind.__mro__ if not issubclass(base, Testing))
    return {name: setting for name, setting in fields_of(kind).items() if name not in fields_of(of_training)}


def say_training_is_unread(args: Testing) -> None:
    """With --model, the flags that would have trained one do nothing."""
    of_test = [*own_settings(type(args)), *fields_of(Running), *fields_of(Data)]
    unread = [name for name in args.usual if name not in of_test or name in ("augment", "image_size", "pixels")]
    say_unread(args, unread, reader="a test of --model")


@contextmanager
def open_testing_run(
    args: T,
    script: str,
    data: Dataset,
    tested: Tested,
    *,
    found: dict[str, Any],
    unread: Iterable[str] = (),
    inputs: dict[str, Any] | None = None,
) -> Iterator[Run[T]]:
    """`open_run`, keyed by the model, the test images, and the test's own settings.

    `found` and `unread` are as for `open_training_run`, and `inputs` as in `Key`.
    """
    training = tested.record
    own = own_settings(type(args))
    unread = list(unread)
    if not args.model and "seed" in unread:  # it chose the model
        unread.remove("seed")
    args = without_flags(args, unread)
    added_to_parser = {name: value for name, value in args.other_flags.items() if name not in borrowable()}
    settings = {name: value for name, value in keyed_values(args, own).items() if name not in unread}
    if args.seed != training["config"]["seed"]:
        settings["test_seed"] = args.seed

    in_full = training["config"]["full_dataset"] and data.complete and not args.limit
    config = {
        **training["config"],
        "model": tested.folder.resolve().name,
        "model_hash": weights_hash(tested.folder),
        "test_images": len(tested.test),
        "test_hash": tested.test.fingerprint,
        "val_fraction": args.val_fraction,
        **settings,
        **added_to_parser,
        **found,
        "full_dataset": in_full and found.get("full_dataset", True),
    }
    moved = [name for name in args.usual if name in own | added_to_parser and name != "model"]
    changed = sorted({*training["changed"], *moved, *settings.keys() & {"test_seed"}})
    env = data_env(data, [tested.test]) | {"trained_by": training["experiment"]}
    of_training = ("loss_backend", "precision", "dataset_hash", "outdated")
    env |= {name: value for name, value in training["env"].items() if name in of_training}
    key = Key(config, changed, training["inputs"] | file_hashes(args) | (inputs or {}), env)
    with open_run(args, script, key) as run:
        yield run
