"""What the intervals allow one to say."""

from typing import NamedTuple

from ..report.stats import Difference, paired
from .plan import Outcome, Plan

LEAST_SEEDS = 3


class Finding(NamedTuple):
    """What the records show of one method or rival."""

    outcome: Outcome
    against: str  # the arm that the gains are measured from
    published: float | None  # the gain
    gain: Difference | None
    over_control: Difference | None
    verdict: str

    @property
    def is_from_language(self) -> bool:
        both = (self.gain, self.over_control)
        return all(each is not None and each.seeds >= LEAST_SEEDS and each.low > 0 for each in both)


def verdict_of(gain: Difference | None, published: float | None) -> str:
    """The first verdict that fits. A `published` gain below zero is treated as if none were published."""
    claimed = published if published and published > 0 else None
    if gain is None:
        return "untested"
    if gain.seeds < LEAST_SEEDS:
        return "inconclusive"
    if gain.high < 0:
        return "harm"
    if claimed and gain.low > claimed / 2:
        return "supported"
    if claimed and gain.low > 0 and gain.high < claimed:
        return "smaller"
    if gain.low > 0:
        return "gain"
    if claimed and gain.high < claimed:
        return "not found"
    return "inconclusive"


def difference(first: Outcome, second: Outcome | None, metric: str) -> Difference | None:
    """`first` minus `second`, over the seeds that both have. None unless they are scored on as many images."""
    if not (second and first.group and second.group):
        return None
    if first.group.settings["test_images"] != second.group.settings["test_images"]:
        return None
    return paired(first.group.scores(metric), second.group.scores(metric))


def control_outcome(plan: Plan, name: str) -> Outcome | None:
    return next((outcome for outcome in plan.outcomes.values() if outcome.arm.of == name), None)


def findings_of(plan: Plan) -> list[Finding]:
    findings = []
    for name, outcome in plan.outcomes.items():
        arm = outcome.arm
        if arm.role not in ("method", "rival"):
            continue
        control = control_outcome(plan, name)
        reference = control if arm.against == "control" else plan.outcomes[arm.against]
        theirs = reference and reference.arm.published
        published = round(arm.published - theirs, 2) if arm.published and theirs else None
        gain = difference(outcome, reference, plan.claim.metric)
        against = reference.arm.name if reference else arm.against
        over_control = difference(outcome, control, plan.claim.metric)
        findings.append(Finding(outcome, against, published, gain, over_control, verdict_of(gain, published)))
    return findings
