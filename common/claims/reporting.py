"""Claims as tables: one row a verdict, and for one claim, one row an arm."""

import shlex
from contextlib import suppress
from pathlib import Path
from statistics import mean
from typing import Any

from ..data import Dataset, dataset_from
from ..data.benchmarks import BENCHMARKS, outline
from ..methods import REGISTRY
from ..report.formats import print_line, print_table, print_warning
from ..report.groups import MARK, Group, source_remark, spread
from ..report.stats import coverage, csv_cells
from ..system.errors import UserError
from .plan import Outcome, Plan, as_flags, plan_of, settings_for
from .spec import Claim, Table, claim_of, scales_of
from .verdict import Finding, findings_of

HEADER = ["claim", "scale", "arm", "published", "gain", "against its control", "best rival", "seeds", "verdict"]
CSV_HEADER = ["claim", "scale", "arm", "role", "against", "metric", "mean", "published", "gain", "low", "high", "seeds"]
CSV_HEADER += ["control_gain", "control_low", "control_high", "control_seeds", "verdict", "from_language"]
CSV_HEADER += ["setting", "settings_tried"]


def dataset_of(claim: Claim, read: bool) -> Dataset:
    """The claim's dataset. Of a named one, only the outline is given, unless it must be `read`."""
    args = settings_for(claim, claim.arms[0])
    if args.dataset in BENCHMARKS and not read:
        return outline(args.dataset)
    return dataset_from(args)


def plans_of(tables: dict[str, Table], groups: list[Group]) -> list[Plan]:
    """A plan for each claim, at each scale that has runs, or else at its first scale."""
    plans: list[Plan] = []
    for name, table in tables.items():
        shown = {folder for plan in plans for outcome in plan.outcomes.values() for folder in folders_of(outcome)}
        at_scales = [with_other_methods(name, table, scale, groups, shown) for scale in scales_of(table)]
        with_runs = [plan for plan in at_scales if any(finding.gain for finding in findings_of(plan))]
        plans += with_runs or at_scales[:1]
    return plans


def folders_of(outcome: Outcome) -> set[Path]:
    return set(outcome.group.folders.values()) if outcome.group else set()


def with_other_methods(name: str, table: Table, scale: str, groups: list[Group], shown: set[Path]) -> Plan:
    """The claim's plan, with an arm for each other method that `verify --methods` has tested on it.

    Claims can share runs, so a method whose runs are all `shown` under an earlier claim gets no arm.
    """
    claim = claim_of(name, table, scale)
    data = dataset_of(claim, read=False)
    plan = plan_of(claim, groups, data)
    if not plan.outcomes["baseline"].scores:
        return plan

    own = [arm.name for arm in claim.arms if arm.role == "method"]
    named = {settings_for(claim, arm).method for arm in claim.arms}
    methods = {group.settings["method"] for group in groups if group.settings["dataset"] == data.name}
    tested = []
    for method in sorted(methods & REGISTRY.keys() - named):
        with suppress(UserError):  # it may not run under this claim's flags
            outcome = plan_of(claim_of(name, table, scale, [method]), groups, data).outcomes[method]
            if folders_of(outcome) - shown:
                tested.append(method)
    return plan_of(claim_of(name, table, scale, own + tested), groups, data) if tested else plan


def scale_text(claim: Claim) -> str:
    return claim.scale if claim.tune else f"{claim.scale}, untuned"


def verdict_text(finding: Finding) -> str:
    return f"{finding.verdict}, from language" if finding.is_from_language else finding.verdict


def best_rival(plan: Plan) -> str:
    rivals = [finding for finding in findings_of(plan) if finding.outcome.arm.role == "rival" and finding.gain]
    best = max(rivals, key=lambda finding: mean(finding.outcome.scores.values()), default=None)
    return f"{best.outcome.arm.name} {best.gain}" if best else ""


def verdict_rows(plan: Plan) -> list[list[Any]]:
    """A row for each method, under HEADER."""
    rows = []
    for finding in findings_of(plan):
        arm = finding.outcome.arm
        if arm.role == "method":
            name = arm.name if finding.against == "baseline" else f"{arm.name}, against {finding.against}"
            published = "" if finding.published is None else f"{finding.published:+.2f}"
            measured = [finding.gain or "", finding.over_control or "", best_rival(plan)]
            seeds = finding.gain.seeds if finding.gain else 0
            rows.append([plan.claim.name, scale_text(plan.claim), name, published, *measured, seeds])
            rows[-1].append(verdict_text(finding))
    return rows


def setting_text(outcome: Outcome) -> str:
    return shlex.join(as_flags(outcome.setting or {}))


def csv_rows(plan: Plan) -> list[list[Any]]:
    """A row for each method and rival, under CSV_HEADER."""
    claim = plan.claim
    rows = []
    for finding in findings_of(plan):
        outcome = finding.outcome
        score = round(mean(outcome.scores.values()), 4) if outcome.scores else None
        row = [claim.name, claim.scale, outcome.arm.name, outcome.arm.role, finding.against, claim.metric, score]
        row += [finding.published, *csv_cells(finding.gain), *csv_cells(finding.over_control)]
        setting = " ".join(f"{name}={value}" for name, value in (outcome.setting or {}).items())
        rows.append([*row, finding.verdict, finding.is_from_language, setting, outcome.tried])
    return rows


def arm_rows(plan: Plan) -> tuple[list[str], list[list[Any]]]:
    """A header, and a row for each arm that has runs."""
    gains = {finding.outcome.arm.name: finding.gain for finding in findings_of(plan)}
    rows = []
    for name, outcome in plan.outcomes.items():
        if outcome.group and outcome.scores:
            mark = f"{MARK} " if outcome.group.warnings(outcome.scores) else ""
            score = mark + spread(outcome.scores)
            rows.append([name, setting_text(outcome), outcome.tried, score, gains.get(name) or "", len(outcome.scores)])
    return ["arm", "setting", "tried", plan.claim.metric.replace("_", " "), "gain", "seeds"], rows


def remarks_on(plan: Plan) -> list[str]:
    claim = plan.claim
    counted = [(each.group, each.scores) for each in plan.outcomes.values() if each.group and each.scores]
    remarks = [f"{MARK} {text}" for group, scores in counted for text in group.warnings(scores)]
    remarks += [f"{claim.name}: {text}" for text in source_remark(group for group, _ in counted)]
    if missing := len(plan.jobs + plan.later):
        needs = f" ({claim.about})" if claim.about and not counted else ""
        remarks.append(f"{claim.name} needs {missing} more runs at the scale {claim.scale}{needs}.")
    return remarks


def comparisons(plans: list[Plan]) -> int:
    findings = [finding for plan in plans for finding in findings_of(plan)]
    return sum(bool(each) for finding in findings for each in (finding.gain, finding.over_control))


def print_verdicts(plans: list[Plan], form: str) -> None:
    if form == "csv":
        print_table(CSV_HEADER, [row for plan in plans for row in csv_rows(plan)], form)
    else:
        print_table(HEADER, [row for plan in plans for row in verdict_rows(plan)], form, left=3)
    for plan in plans:
        for text in remarks_on(plan):
            print_warning(text, form)
    print_line(coverage(comparisons(plans)), form)


def print_claim(plan: Plan, form: str) -> None:
    """Every arm, and then the verdicts."""
    claim = plan.claim
    if form != "csv":
        about = f": {claim.about}" if claim.about else ""
        print_line(f"{claim.title or claim.name}, at the scale {claim.scale}{about}", form)
        print_table(*arm_rows(plan), form, left=2)
    print_verdicts([plan], form)
