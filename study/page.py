"""Writes docs/study.md and its figure from the records in results/study/.

python -m study.page
"""

import json
from pathlib import Path
from statistics import mean
from string import Template
from typing import Any

from common.plots import figure
from common.report.stats import Difference, paired, spread

from .jobs import JOBS

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "results/study"
Entries = dict[str, dict[str, list[dict[str, Any]]]]  # by job, then by arm


def read(phase: str) -> Entries:
    found: Entries = {}
    for job in JOBS:
        for entry in map(json.loads, (RECORDS / f"{job}.jsonl").read_text().splitlines()):
            if entry["phase"] == phase:
                found.setdefault(job, {}).setdefault(entry["arm"], []).append(entry)
    return found


def values(entries: list[dict[str, Any]], key: str = "accuracy") -> list[float]:
    return [(entry | entry["record"]["metrics"])[key] for entry in entries if entry["record"]]


def differences(tests: Entries, key: str = "accuracy") -> dict[tuple[str, str], tuple[Difference, Difference]]:
    """For each job and method: against the baseline, and against its control."""
    found = {}
    for job, arms in tests.items():
        baseline = next(iter(arms.values()))
        if key in baseline[0] | baseline[0]["record"]["metrics"]:
            for name, arm in JOBS[job].arms.items():
                if arm.control:
                    ours, others = values(arms[name], key), (baseline, arms[arm.control])
                    found[job, name] = paired(ours, values(others[0], key)), paired(ours, values(others[1], key))
    return found


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def marked(difference: Difference) -> str:
    return f"**{difference}**" if difference.low > 0 or difference.high < 0 else str(difference)


def difference_table(tests: Entries, key: str) -> str:
    rows = [[JOBS[job].title, name, *map(marked, pair)] for (job, name), pair in differences(tests, key).items()]
    return table(["Job", "Method", "Against the baseline", "Against its control"], rows)


def arm_tables(tests: Entries) -> str:
    sections = []
    for job, arms in tests.items():
        first = next(iter(arms.values()))[0]
        columns = {"accuracy": "Accuracy", "worst_group": "Worst group", "near_misses": "Near misses", "cka": "CKA"}
        columns = {key: name for key, name in columns.items() if key in first | first["record"]["metrics"]}
        rows = [
            [name, f"`{runs[0]['setting']}`", *(spread(values(runs, key), 3 if key == "cka" else 2) for key in columns)]
            for name, runs in arms.items()
        ]
        config, spec = first["record"]["config"], JOBS[job]
        sections.append(
            f"### {spec.title}\n\n`exp_{spec.script}.py {f'{spec.flags} {spec.test}'.strip()}`: "
            f"{config['train_images']:,} training and {config['test_images']:,} test images. Tuned with `{spec.tune}`."
            f"\n\n{table(['Arm', 'Chosen setting', *columns.values()], rows)}"
        )
    return "\n\n".join(sections)


def idea_table() -> str:
    ideas, tuning = json.loads((RECORDS / "ideas.json").read_text())["ideas"], read("tune")
    jobs = list(ideas[0]["held_out"])

    def best(job: str, arm: str) -> float:
        return max(values(tuning[job][arm]))

    rows = [["The tuned baseline", *(f"{best(job, next(iter(tuning[job]))):.1f}" for job in jobs), ""]]
    for idea in ideas:
        scores = [idea["held_out"][job] for job in jobs]
        cells = [f"{s['accuracy']:.1f}" + (f" ({s['shuffled']:.1f})" if s["shuffled"] else "") for s in scores]
        rows.append([idea["idea"], *cells, idea["reading"]])
    cells = [f"{best(job, 'bridge'):.1f} ({best(job, 'bridge, shuffled text'):.1f})" for job in jobs]
    return table(["Idea", *(JOBS[job].title for job in jobs), "Reading"], [*rows, ["**`bridge`**", *cells, "Kept."]])


def class_gains(tests: Entries) -> str:
    arms = tests["cifar100-1"]
    bridge, baseline = (
        [mean(column) for column in zip(*(e["classes"] for e in arms[arm]))] for arm in ("bridge", "baseline")
    )
    gains = [ours - theirs for ours, theirs in zip(bridge, baseline)]
    return (
        f"{sum(gain > 0 for gain in gains)} of the {len(gains)} classes gain and {sum(gain < 0 for gain in gains)} lose"
    )


def draw(tests: Entries, path: Path) -> None:
    found = differences(tests)
    with figure(path, 9, 1.2 + 0.27 * len(found)) as drawing:
        panels = drawing.subplots(1, 2, sharey=True)
        for side, (axes, title) in enumerate(zip(panels, ["against the tuned baseline", "against its own control"])):
            for row, ((_, name), pair) in enumerate(found.items()):
                centre, low, _ = pair[side]
                axes.errorbar(centre, row, xerr=centre - low, fmt="o", color="C1" if name == "bridge" else "C0", ms=4)
            axes.axvline(0, color="grey", linewidth=0.8)
            axes.grid(axis="y", color="0.93")
            axes.set(title=title, xlabel="accuracy points, with 95% interval")
        panels[0].set_yticks(range(len(found)), [f"{JOBS[job].title}: {name}" for job, name in found])
        panels[0].invert_yaxis()


def page() -> str:
    tests = read("test")
    found = differences(tests)
    papers = [pair for (_, name), pair in found.items() if name != "bridge"]
    records = [entry["record"] for arms in tests.values() for runs in arms.values() for entry in runs]
    env = records[0]["env"]
    return Template((ROOT / "study/page.md").read_text(encoding="utf-8")).substitute(
        comparisons=len(papers),
        over_baseline=sum(pair[0].low > 0 for pair in papers),
        over_control=sum(pair[1].low > 0 for pair in papers),
        over_both=sum(min(pair[0].low, pair[1].low) > 0 for pair in papers),
        **{job.replace("-", "_"): str(pair[0]) for (job, name), pair in found.items() if name == "bridge"},
        differences=difference_table(tests, "accuracy"),
        near_misses=difference_table(tests, "near_misses"),
        class_gains=class_gains(tests),
        arms=arm_tables(tests),
        ideas=idea_table(),
        hardware=f"{env['hardware']}, {env['threads']} thread, torch {env['torch']}",
    )


if __name__ == "__main__":
    draw(read("test"), ROOT / "docs/study.png")
    (ROOT / "docs/study.md").write_text(page(), encoding="utf-8")
