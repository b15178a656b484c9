"""checkpoint.pt: all that a run needs to carry on as if it had never stopped."""

import io
import pickle
import re
import time
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runs import Run
from ..runs.environment import check_source
from ..runs.keys import require_unchanged
from ..system.errors import UserError, note
from ..system.files import atomic
from ..system.ranks import rank
from .learner import Learner

FORMAT = 2
SAVING_SHARE = 0.015
DAMAGE = zipfile.BadZipFile, pickle.UnpicklingError, ValueError, KeyError, TypeError, RuntimeError, EOFError


def generators(run: Run, learner: Learner) -> dict[str, torch.Generator]:
    """Every random generator, by name. A GPU's have other names, since their states do not fit a CPU's."""
    found = {"torch": torch.default_generator, "data": run.generator}
    if run.device.type != "cuda":
        return found | {"text": learner.method.generator}
    found["cuda"] = torch.cuda.default_generators[run.device.index]
    return found | {"cuda data": run.device_generator, "cuda text": learner.method.generator}


def now_and_then(save: Callable[[], None]) -> Callable[[], None]:
    """A function that calls `save` the first time, and then seldom enough to take only SAVING_SHARE of the time."""
    due = 0.0

    def save_if_due() -> None:
        nonlocal due
        if (started := time.monotonic()) >= due:
            save()
            due = started + (time.monotonic() - started) / SAVING_SHARE

    return save_if_due


def save_checkpoint(
    run: Run, learner: Learner, optimizer: Any, scaler: Any, state: dict[str, Tensor], progress: dict[str, Any]
) -> None:
    if rank() != 0:
        return
    frozen = {name for name, parameter in learner.named_parameters() if not parameter.requires_grad}
    content = {
        "format": FORMAT,
        "source_hash": run.source,
        "config": run.key.inputs,
        "overwrite": run.args.overwrite,
        "seconds": time.monotonic() - run.started,
        "weights": {name: tensor for name, tensor in learner.state_dict().items() if name not in frozen},
        "optimizer": optimizer.state_dict(),
        "scaler": scaler.state_dict(),
        "random": {name: generator.get_state() for name, generator in generators(run, learner).items()},
        "state": state,
        "progress": progress,
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)  # in memory first, so that a full disk is a plain OSError
    try:
        with atomic(run.checkpoint) as partial:
            partial.write_bytes(buffer.getbuffer())
    except OSError as error:
        remedy = "the last checkpoint is whole, so make room and run the same command"
        raise UserError(f"cannot write {run.checkpoint} ({error.strerror}): {remedy}") from None


def read_checkpoint(run: Run) -> dict[str, Any] | None:
    """None if there is nothing to carry on from. --overwrite carries on only from its own stopped attempt."""
    try:
        with zipfile.ZipFile(run.checkpoint) as archive:
            if archive.testzip():  # torch.load checks no checksums
                raise ValueError("wrong checksum")
        content = torch.load(run.checkpoint, map_location="cpu", weights_only=True)
        newer = content["format"] > FORMAT
    except FileNotFoundError:
        return None
    except DAMAGE:
        if run.args.overwrite:
            return None
        raise UserError(f"{run.checkpoint} is damaged: --overwrite starts this run again") from None
    then = content.get("config", {})
    if run.args.overwrite:
        same = content.get("source_hash") == run.source and then.items() <= run.key.inputs.items()
        return content if same and content.get("overwrite") else None
    if newer:
        raise UserError(f"{run.checkpoint} is in a newer format than this version reads: upgrade langguide")
    require_unchanged(then, run.key.inputs, run.checkpoint.parent)
    return content


def load_checkpoint(run: Run, learner: Learner, optimizer: Any, scaler: Any, state: dict[str, Tensor]) -> dict:
    """Restore everything in place, and return the progress that was saved, if any was."""
    if not (content := read_checkpoint(run)):
        return {"step": 0, "epoch_loss": 0.0, "log": []}
    try:
        # Format 1 has BorLan's projector outside its method.
        weights = {re.sub(r"^projector\.", "method.projector.", name): x for name, x in content["weights"].items()}
        learner.load_state_dict(learner.state_dict() | weights)
        # Its state alone: how the update is computed belongs to this process's device and flags.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": content["optimizer"]["state"]})
    except DAMAGE:
        raise UserError(f"{run.checkpoint} is damaged: --overwrite starts this run again") from None
    if content["scaler"]:
        scaler.load_state_dict(content["scaler"])
    for name, generator in generators(run, learner).items():
        if name in content["random"]:
            generator.set_state(content["random"][name])
    for name, tensor in state.items():
        tensor.copy_(content["state"][name])
    run.started -= content["seconds"]
    note(f"resuming {run.checkpoint.parent} after step {content['progress']['step']:,}")
    check_source(content["source_hash"], run.source, "resuming", run.checkpoint.parent)
    return content["progress"]
