"""The figure of verdicts: each measured gain with its interval, beside the published one and the control's."""

from pathlib import Path
from typing import Any

from common.claims.plan import Plan
from common.claims.verdict import LEAST_SEEDS, Finding, findings_of
from common.report.plots import COLOURS, OTHER_COLOURS, figure, printed
from common.report.stats import Difference

FARTHEST = 22  # points. A larger published gain is written at the edge, so that the others stay readable


def with_intervals(plan: Plan) -> list[Finding]:
    methods = [finding for finding in findings_of(plan) if finding.outcome.arm.role == "method"]
    return [finding for finding in methods if finding.gain and finding.gain.seeds >= LEAST_SEEDS]


def title_of(plan: Plan) -> str:
    claim = plan.claim
    return claim.title if claim.tune else f"{claim.title}, untuned"


def label_of(finding: Finding) -> str:
    """Such as "ExLG, second pass" or "ImLG, against LM-Rand"."""
    method, *variants = finding.outcome.arm.name.split(", ")
    if finding.against != "baseline":
        variants.append(f"against {finding.against.removeprefix(f'{method}, ')}")
    return ", ".join([printed(method), *variants])


def draw_gain(axes: Any, gain: Difference, row: int, colour: str) -> None:
    axes.plot([gain.low, gain.high], [row, row], color=colour)
    axes.plot(gain.mean, row, "o", color=colour, ms=4)


def draw_published(axes: Any, gain: float, row: int) -> None:
    if gain > FARTHEST:
        axes.plot(FARTHEST, row, ">", color="black", ms=4)
        axes.text(FARTHEST - 1, row, f"{gain:+.1f}", ha="right", va="center", fontsize=8)
    else:
        axes.plot(gain, row, "x", color="black", ms=5)


def draw_verdicts(plans: list[Plan], path: Path) -> None:
    """A band for each claim, with a row for each of its methods."""
    bands = [(plan, findings) for plan in plans if (findings := with_intervals(plan))]
    rows = [finding for _, findings in bands for finding in findings]
    with figure(path, 10, 1.2 + 0.21 * len(rows)) as drawing:
        names, gains, over_controls = drawing.subplots(1, 3, sharey=True, width_ratios=[5.2, 4, 2])
        for row, finding in enumerate(rows):
            label = label_of(finding)
            colour = COLOURS.get(label.split(",")[0], OTHER_COLOURS[0])
            names.text(1, row, label, ha="right", va="center", fontsize=8)
            for axes, gain in (gains, finding.gain), (over_controls, finding.over_control):
                if gain:
                    draw_gain(axes, gain, row, colour)
            if finding.published:
                draw_published(gains, finding.published, row)

        first_row = 0
        for plan, findings in bands:
            names.text(0, first_row, title_of(plan), va="center", fontsize=8, weight="bold")
            for axes in names, gains, over_controls:
                axes.axhline(first_row - 0.5, color="0.88", linewidth=0.8)
            first_row += len(findings)

        names.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), yticks=[])
        names.axis("off")
        for axes, title in (gains, "Gain"), (over_controls, "Gain over its control"):
            axes.axvline(0, color="grey", linewidth=0.8)
            axes.spines["left"].set_visible(False)
            axes.set(title=title, xlabel="points of accuracy")
        gains.plot([], [], "o-", color="grey", ms=4, label="measured, with its 95% interval")
        if any(finding.published for finding in rows):
            gains.plot([], [], "x", color="black", ms=5, label="published")
        drawing.legend(loc="outside lower right", ncols=2, frameon=False)
