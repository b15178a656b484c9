"""What a claim's records show so far, and the runs that it still lacks: first the search, and then the seeds."""

import shlex
from dataclasses import replace
from typing import NamedTuple

from ..data import Dataset
from ..flags.parser import flag_name
from ..methods import REGISTRY
from ..report.groups import Group, Scores
from ..runs.sweep import Command
from ..settings import Settings
from ..system.errors import UserError
from .grids import WIDER, first_grid, widened
from .matching import is_run_of, wanted_of
from .scripts import SOLVER, command_of, settings_of
from .sizes import SIZES
from .spec import Arm, Claim, GridPoint

TUNING_SEED = 100
CONTROL_NAMES = {
    "--text-control shuffled": "shuffled text",
    "--text-control orthogonal": "orthogonal vectors",
    "--lm-rand": "LM-Rand",
    "--imlg no-block": "no LM block",
    "--descriptions random": "one text for all",
}


class Job(NamedTuple):
    """A run that is missing."""

    script: str
    flags: list[str]
    seed: int

    @property
    def command(self) -> Command:
        return [*command_of(self.script), *self.flags, "--seed", str(self.seed)]


class Outcome(NamedTuple):
    arm: Arm
    setting: GridPoint | None  # None until its search has ended
    tried: int  # settings
    held_out: float | None  # the setting's score in the search
    group: Group | None  # its runs on the test images
    scores: Scores  # of those, by seed


class Plan(NamedTuple):
    claim: Claim
    outcomes: dict[str, Outcome]  # by arm, with each control after its method
    stage: str
    jobs: list[Job]  # what can run now
    later: list[Job]  # what will follow. Their settings are not chosen yet, so they serve only for estimates


def as_flags(setting: GridPoint) -> list[str]:
    return [word for name, value in setting.items() for word in (flag_name(name), str(value))]


def script_and_flags(claim: Claim, arm: Arm, *more: str) -> tuple[str, list[str]]:
    flags = [*claim.flags, *arm.flags, *more]
    return (SOLVER, [claim.script, *flags]) if arm.solver else (claim.script, flags)


def settings_for(claim: Claim, arm: Arm, *more: str) -> Settings:
    script, flags = script_and_flags(claim, arm, *more)
    return settings_of(script, *flags)


def control_of(claim: Claim, arm: Arm, data: Dataset) -> Arm | None:
    """The arm without its language. Two classes get orthogonal vectors, since a swap of texts would change nothing."""
    flags = arm.control
    if flags is None and not arm.solver:
        flags = REGISTRY[settings_for(claim, arm).method].control
    if flags is None:
        classes = settings_for(claim, arm).keep_classes or len(data.classes) or SIZES[data.name].classes
        flags = "--text-control orthogonal" if classes == 2 else "--text-control shuffled"
    if arm.role != "method" or not flags:
        return None
    name = f"{arm.name}, {CONTROL_NAMES.get(flags, flags)}"
    words = arm.flags + shlex.split(flags)
    return replace(arm, name=name, role="control", flags=words, published=arm.control_published, of=arm.name)


class Records:
    """Finds the runs of a claim's commands among `groups`. `data` is the claim's dataset, or its outline."""

    def __init__(self, groups: list[Group], data: Dataset) -> None:
        self.data = data
        self.groups = [group for group in groups if group.settings["dataset"] == data.name]
        self.as_read = {data.as_read} if data.as_read else set()  # otherwise, the first match settles which copy

    def find(self, script: str, flags: list[str]) -> Group | None:
        wanted = wanted_of(script, settings_of(script, *flags), self.data)
        candidates = [group for group in self.groups if not self.as_read or group.env("as_read") <= self.as_read]
        matches = [group for group in candidates if is_run_of(group, wanted)]
        group = max(matches, key=lambda group: len(group.records), default=None)
        if group and not self.as_read:
            self.as_read = group.env("as_read")
        return group

    def scores(self, claim: Claim, arm: Arm, more: list[str], seeds: range) -> tuple[Group | None, Scores, list[Job]]:
        """The arm's runs with these further flags and seeds, their scores, and a job for each seed that has none."""
        script, flags = script_and_flags(claim, arm, *more)
        group = self.find(script, flags)
        if not group:
            return None, {}, [Job(script, flags, seed) for seed in seeds]
        outdated = {seed for seed, record in group.records.items() if record["env"].get("outdated")}
        group = group.only(set(seeds) - outdated)
        scores = group.scores(claim.metric)
        if group.records and not scores:
            names = ", ".join(group.metric_names[:12])
            raise UserError(f"{claim.name}: its runs have no metric {claim.metric!r}: use one of {names}")
        missing = [seed for seed in seeds if seed not in scores]
        return group, scores, [Job(script, flags + ["--overwrite"] * (seed in outdated), seed) for seed in missing]


class Search(NamedTuple):
    best: GridPoint | None
    held_out: float | None
    tried: int
    jobs: list[Job]
    later: list[Job]


def grid_of(claim: Claim, arm: Arm) -> list[GridPoint]:
    """The settings that an arm tries first. None may try more than the baseline."""
    if not claim.tune or not claim.search:
        return [{}]
    baseline = claim.arms[0]
    args = settings_for(claim, arm)
    grid = first_grid(arm, args, adamw_rate=settings_for(claim, baseline, "--optimizer", "adamw").lr)
    most = len(grid if arm == baseline else grid_of(claim, baseline))
    if len(grid) > most and (arm.grid or REGISTRY[args.method].grid):
        raise UserError(f"{arm.name} has a grid of {len(grid)} settings, and the baseline {most}: make them equal")
    return grid[:most]


def search(records: Records, claim: Claim, arm: Arm) -> Search:
    if claim.tune_script:
        claim = replace(claim, script=claim.tune_script, metric="accuracy")
    grid = grid_of(claim, arm)
    if grid == [{}] and (claim.search or not claim.tune):
        return Search({}, None, 1, [], [])
    sign = -1 if claim.metric == "forgetting" else 1
    seeds = range(TUNING_SEED, TUNING_SEED + 1)
    rounds = 2 if claim.widen else 1
    while True:
        trials = [records.scores(claim, arm, as_flags(setting) + claim.tune, seeds) for setting in grid]
        rounds -= 1
        if jobs := [job for _, _, missing in trials for job in missing]:
            later = [jobs[0]._replace(seed=TUNING_SEED + 1 + place) for place in range(WIDER * rounds)]
            return Search(None, None, len(grid), jobs, later)
        held_out = [scores[TUNING_SEED] for _, scores, _ in trials]
        best = max(range(len(grid)), key=lambda place: sign * held_out[place])
        if not rounds:
            return Search(claim.chosen.get(arm.name, grid[best]), held_out[best], len(grid), [], [])
        grid = grid + widened(grid, grid[best])


def plan_of(claim: Claim, groups: list[Group], data: Dataset) -> Plan:
    records = Records(groups, data)
    arms = [each for arm in claim.arms for each in (arm, control_of(claim, arm, data)) if each]
    searches: dict[str, Search] = {}
    outcomes = {}
    seed_jobs: list[Job] = []
    for arm in arms:
        if arm.of and not claim.tune_controls:  # it runs at its method's setting
            found = searches[arm.of]._replace(held_out=None, jobs=[], later=[])
        else:
            found = search(records, claim, arm)
        searches[arm.name] = found
        group, scores, jobs = records.scores(claim, arm, as_flags(found.best or {}) + claim.test, claim.seeds)
        if found.best is None:
            script, flags = script_and_flags(claim, arm, *claim.test)
            group = None
            scores = {}
            jobs = [Job(script, flags, seed) for seed in claim.seeds]
        outcomes[arm.name] = Outcome(arm, found.best, found.tried, found.held_out, group, scores)
        seed_jobs += jobs

    seed_jobs.sort(key=lambda job: job.seed)  # so that a change of machine falls on every arm alike
    if jobs := [job for found in searches.values() for job in found.jobs]:
        later = [job for found in searches.values() for job in found.later]
        return Plan(claim, outcomes, "the search", jobs, later + seed_jobs)
    return Plan(claim, outcomes, "the seeds", seed_jobs, [])
