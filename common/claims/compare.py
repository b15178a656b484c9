"""`langguide compare`: a claim that is built from the user's images, with `fit` as one more method."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Dataset
from ..data.leaks import split_off
from ..model import load_model
from ..model.backbones import frozen_resizing
from ..runs import Run
from ..runs.inputs import read_predictions
from ..runs.keys import settings_config
from ..scoring import outputs_of
from ..settings import replaced
from ..system.devices import choose_device
from ..system.errors import UserError
from ..tools.fit.prior import language_of
from ..tools.fit.run import fit_or_reuse
from ..tools.fit.settings import Fitting
from ..train import Learner, feed_for
from ..train.start import check_new_method
from .plan import Outcome, as_flags, control_of, settings_for
from .scripts import load_script
from .spec import Arm, Claim

HELD_OUT = 0.2
ONE_TOKEN = "under --freeze it would attend over one token, which is not the paper's method"


class Scored(NamedTuple):
    """An arm's answer on each test image, for an interval that also covers the choice of those images."""

    setting: str  # that its search chose
    hits: Tensor  # [seeds, test images]
    worst_groups: list[float]
    held_out: float  # its accuracy on held-out training images, by which a model is chosen
    args: Any  # of its first seed


def can_hold_out(data: Dataset) -> bool:
    return bool(split_off(data.train, HELD_OUT).any())


def require_runnable(claim: Claim, arm: Arm, data: Dataset) -> None:
    """Builds the method and its control, and so raises what their runs would."""
    for each in filter(None, [arm, control_of(claim, arm, data)]):
        args = replaced(settings_for(claim, each), device="cpu")
        if args.method == "imlg" and args.freeze:
            raise UserError(f"{ONE_TOKEN}: add --no-freeze")
        settings_config(args, data)
        check_new_method(args, data)
        Learner(args, data)


def require_fittable(args: Any) -> None:
    if args.pixels:
        raise UserError("it always sees the colours, whatever --pixels says")
    if not args.pretrained:
        raise UserError("it is built on a pretrained backbone")
    if not language_of(args.backbone, args.lm, torch.device("cpu")):
        raise UserError(f"{args.backbone} has neither a text tower nor an ImageNet head")


def hits_of(folder: Path, data: Dataset, device: str | None) -> Tensor:
    predicted = read_predictions(folder, len(data.test))
    if predicted is None:  # a run of the first release
        model = load_model(folder, choose_device(device))
        predicted = outputs_of(model, feed_for(model, data.test)).argmax(1)
    return predicted == data.test.labels


def read_arm(claim: Claim, outcome: Outcome, data: Dataset) -> Scored:
    assert outcome.group and outcome.setting is not None
    args = settings_for(claim, outcome.arm, *as_flags(outcome.setting), "--seed", str(claim.seeds[0]))
    hits = [hits_of(outcome.group.folders[seed], data, args.device) for seed in claim.seeds]
    worst = list(outcome.group.scores("worst_group").values())
    setting = ", ".join(f"{name} {value}" for name, value in outcome.setting.items())
    return Scored(setting, torch.stack(hits), worst, outcome.held_out or 0.0, args)


def run_fit_arm(claim: Claim, data: Dataset, held_out: Dataset | None, text: bool, overwrite: bool) -> Scored:
    """`fit` tunes itself, and no seed changes it. Its images are resized as those of the other arms are."""
    plain = settings_for(claim, claim.arms[0], "--seed", str(claim.seeds[0]))
    args = Fitting.of(plain, resizing=frozen_resizing(plain.backbone), text=text, overwrite=overwrite)
    run = fit_or_reuse(args, data, keeps_model=False)
    score = 0.0
    if held_out:
        trial = fit_or_reuse(replaced(args, val_fraction=HELD_OUT), held_out, keeps_model=False)
        score = trial.record["metrics"]["accuracy"]
    hits = hits_of(run.folder, data, args.device).expand(len(claim.seeds), -1)
    worst = [run.record["metrics"]["worst_group"]] if data.groups else []
    return Scored("", hits, worst, score, args)


def make_model(args: Any, data: Dataset) -> Run:
    """The best arm's run, with its model. Runs on a frozen backbone keep none, since they take seconds to repeat."""
    if isinstance(args, Fitting):
        return fit_or_reuse(replaced(args, overwrite=False), data)
    return load_script("iid").train_or_reuse(replaced(args, keep_model=True), data, needs_model=True)
