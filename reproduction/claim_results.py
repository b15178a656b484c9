"""What the records say of the largest claims: a table for each, its sentences, and one figure."""

from pathlib import Path
from statistics import mean

from common.plots import figure
from common.report.formats import table_lines
from common.report.groups import Group, Scores, spread
from common.report.paper import TABLES
from common.report.tables import cells_of

from .claims import CELEBA, CELEBA_GROUPS, CLAIMS, Claim, is_arm

Arms = dict[str, Group]  # those that have run, by name


def arms_of(claim: Claim, groups: list[Group]) -> Arms:
    return {name: group for name, arm in claim.arms.items() for group in groups if is_arm(group, claim, arm)}


def accuracies(claim: Claim, group: Group) -> Scores:
    if claim is not CELEBA:
        return group.scores("accuracy")
    images = sum(CELEBA_GROUPS.values())
    return {
        seed: sum(size * metrics[f"groups/{name}"] for name, size in CELEBA_GROUPS.items()) / images
        for seed, metrics in group.metrics.items()
    }


def differences(claim: Claim, arms: Arms, name: str, reference: str) -> list[float]:
    """One for each seed that both arms have."""
    if name not in arms or reference not in arms:
        return []
    ours = accuracies(claim, arms[name])
    theirs = accuracies(claim, arms[reference])
    return [ours[seed] - theirs[seed] for seed in sorted(ours.keys() & theirs.keys())]


def points(values: list[float]) -> str:
    """The mean, and then each seed's own, since the mean of so few can mislead."""
    if len(values) == 1:
        return f"{values[0]:+.1f} points (1 seed)"
    each = ", ".join(f"{value:+.1f}" for value in values)
    return f"{mean(values):+.1f} points ({len(values)} seeds: {each})"


def outcomes(claim: Claim, arms: Arms) -> list[str]:
    """A paragraph for each gain that is measured."""
    paragraphs = []
    for gain in claim.gains:
        measured = differences(claim, arms, gain.arm, "baseline")
        control = differences(claim, arms, gain.control, "baseline")
        if not measured:
            continue
        control_gain = points(control) if control else "not measured yet"
        paragraphs.append(
            f"{gain.arm} against the baseline: {points(measured)}, where the paper has {gain.published:+.1f}. "
            f"Its control ({gain.control}) against the baseline: {control_gain}."
        )
    return paragraphs or ["The gain is not measured yet."]


def published_celeba_rows() -> list[list[str]]:
    """From the paper's Table 2, so that each group can be compared with ours."""
    paper = TABLES["table2"]
    [panel] = paper["panels"]
    cells = cells_of([], paper, panel)
    rows = []
    for method in panel["rows"]:
        numbers = [f"{cells[method, column].published:.2f}" for column in ["Skewed-CelebA", *CELEBA_GROUPS]]
        rows.append([f"Published: {method}", *numbers, "", ""])
    return rows


def table(claim: Claim, arms: Arms) -> str:
    groups = list(CELEBA_GROUPS) if claim is CELEBA else []
    rows = []
    for name, group in arms.items():
        by_group = [spread(group.scores(f"groups/{member}")) for member in groups]
        used = sorted({f"{env['hardware']}, {env['precision']}" for env in group.envs.values()})
        seeds = ", ".join(map(str, sorted(group.metrics)))
        rows.append([name, spread(accuracies(claim, group)), *by_group, seeds, "; ".join(used)])
    if claim is CELEBA:
        rows += published_celeba_rows()
    header = ["Arm", "Accuracy", *groups, "Seeds", "Hardware"]
    return "\n".join(table_lines(header, rows, "markdown", left=len(header)))


def section(name: str, groups: list[Group]) -> str:
    claim = CLAIMS[name]
    arms = arms_of(claim, groups)
    paragraphs = [f"### {claim.title}", f"`scripts/claim.sh {name}`. {claim.changes}"]
    if arms:
        paragraphs.append(table(claim, arms))
    paragraphs += outcomes(claim, arms)
    parts = {part: differences(claim, arms, *pair) for part, pair in claim.parts.items()}
    if any(parts.values()):
        paragraphs.append("Each part below is the difference between two arms. They overlap, so they do not add up.")
        paragraphs.append("\n".join(f"- From {part}: {points(values)}." for part, values in parts.items() if values))
    return "\n\n".join(paragraphs)


def headlines(groups: list[Group]) -> str:
    return "\n".join(
        f"- **{claim.title}** ({claim.scale}). {outcome}"
        for claim in CLAIMS.values()
        for outcome in outcomes(claim, arms_of(claim, groups))
    )


def measured_gains(groups: list[Group]) -> dict[str, list[list[float]]]:
    """For each gain that is measured: the published one, each seed's, and each seed's of its control."""
    gains = {}
    for claim in CLAIMS.values():
        arms = arms_of(claim, groups)
        for gain in claim.gains:
            measured = differences(claim, arms, gain.arm, "baseline")
            control = differences(claim, arms, gain.control, "baseline")
            if measured:
                gains[f"{gain.arm} on {claim.title}\n({claim.scale})"] = [[gain.published], measured, control]
    return gains


def draw(path: Path, gains: dict[str, list[list[float]]]) -> None:
    series = {"published": "0.7", "measured here": "tab:blue", "its control": "tab:orange"}
    with figure(path, 8, 1.1 + 0.9 * len(gains)) as drawing:
        axes = drawing.subplots()
        for index, (label, colour) in enumerate(series.items()):
            found = {row + 0.27 * (index - 1): own[index] for row, own in enumerate(gains.values()) if own[index]}
            bars = axes.barh(list(found), [mean(values) for values in found.values()], 0.25, color=colour, label=label)
            axes.bar_label(bars, fmt="%+.1f", padding=4)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(gains)), list(gains))
        axes.set_xlabel("gain over the baseline (points of accuracy)")
        axes.margins(x=0.12)
        axes.invert_yaxis()
        drawing.legend(frameon=False, loc="outside upper center", ncols=3)
