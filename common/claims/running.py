"""Running a claim to its end, a stage at a time. It keeps no state but the runs' own folders."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..data import Dataset
from ..report.groups import read_groups
from ..runs.sweep import make_slots, preload, run_all, visible_gpus
from ..system.errors import UserError, note
from .plan import Plan, plan_of
from .spec import Claim

Slots = list[dict[str, str]]


@contextmanager
def job_slots(device: str | None, jobs: int | None = None) -> Iterator[Slots]:
    """A job for each GPU, or else one with one thread for each core.

    This process keeps to one thread meanwhile: a job forked from it would hang if OpenMP had started more.
    """
    cores = torch.get_num_threads()
    gpus = [] if device == "cpu" else visible_gpus()
    jobs = jobs or len(gpus) or cores
    threads = {"OMP_NUM_THREADS": str(max(1, cores // jobs))}
    slots = [slot | threads for slot in make_slots(gpus, jobs)]
    torch.set_num_threads(1)
    try:
        yield slots
    finally:
        torch.set_num_threads(cores)


def run_to_end(claim: Claim, data: Dataset, out: Path, slots: Slots, again: bool = False) -> Plan:
    """Run the missing jobs until none is left. `again` repeats finished runs.

    A run that diverges leaves a record, and counts. One that leaves no record stops the claim with an error.
    """
    preload()
    started = time.time() if again else 0
    attempted: list[list[str]] = []
    failed: list[list[str]] = []
    while True:
        plan = plan_of(claim, read_groups(out, since=started), data)
        commands = list(map(list, dict.fromkeys(tuple(job.command) for job in plan.jobs)))
        if again:
            commands = [[*command, "--overwrite"] for command in commands]
        if not commands:
            return plan
        if stuck := [command for command in commands if command in attempted]:
            cause = "failed, as said above. Mend that, and the same command carries on"
            if stuck[0] not in failed:
                cause = "left no record with all their settings. Leave out any flag that they do not read"
            raise UserError(f"{len(stuck)} runs of {claim.name} {cause}:\n{shlex.join(stuck[0])}")
        note(f"{claim.name}, {plan.stage}: {len(commands)} runs now, and {len(plan.later)} later")
        attempted += commands
        failed += run_all(commands, slots, out / "logs", later=len(plan.later))
