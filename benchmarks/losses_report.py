"""The table and the plot of bench_losses.py, made from its JSON record, whole or in part."""

import itertools
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullLocator

Record = dict[str, Any]
RIVALS = ("eager", "eager bfloat16", "compile")
COLOURS = {
    "fused": "#0072b2",
    "eager": "#d55e00",
    "compile": "#009e73",
    "eager linear": "#e69f00",
    "products": "#999999",
}


def median(case: Record, name: str) -> float:
    return case["microseconds"][name][1]


def speedup(case: Record, rival: str, mode: str = "") -> float | None:
    """The time of the rival's faster form over the op's. The `mode` ", graph" compares them as CUDA graphs."""
    forms = [name for name in (rival + mode, f"{rival} linear{mode}") if name in case["microseconds"]]
    return min(median(case, name) for name in forms) / median(case, "fused" + mode) if forms else None


def share_of_peak(case: Record, peak: float) -> float:
    return case["operations"] / (median(case, "fused") * 1e-6) / peak


def shape(case: Record) -> str:
    return f"{case['rows']:,}, {case['width']:,}, {case['classes']:,}"


def spread(quartiles: list[float], unit: int = 1) -> str:
    low, middle, high = (q / unit for q in quartiles)
    return f"{middle:,.{1 if middle < 100 else 0}f} ±{(high - low) / 2 / middle:.0%}"


def cell(case: Record, name: str, unit: int) -> str:
    """A contender's time, and beside it the errors of its loss and its gradient."""
    if name not in case["microseconds"]:
        return ""
    time = spread(case["microseconds"][name], unit)
    if name not in case["errors"]:
        return time
    errors = case["errors"][name]
    return f"{time} ({errors['loss']:.1e}, {errors['gradient']:.2e})"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def case_table(cases: list[Record], unit: int, peak: float) -> str:
    names = list(dict.fromkeys(name for case in cases for name in case["microseconds"]))
    held = list(dict.fromkeys(name for case in cases for name in case["bytes"]))
    rivals = [name for name in RIVALS if name in names]
    header = ["Loss", "N, width, K", *names, *(f"x {r}" for r in rivals), "of peak", *(f"MB {n}" for n in held)]
    rows = [
        [
            case["loss"],
            shape(case),
            *(cell(case, n, unit) for n in names),
            *(f"{ratio:.2f}" if (ratio := speedup(case, r)) else "" for r in rivals),
            f"{share_of_peak(case, peak):.0%}",
            *(f"{case['bytes'][n] / 1e6:,.1f}" if n in case["bytes"] else "" for n in held),
        ]
        for case in cases
    ]
    return markdown(header, rows)


def survey_table(cases: list[Record]) -> str:
    rows = []
    for case in cases:
        loss, *sizes = case["shape"]
        times = [spread(case["microseconds"][name]) for name in ("fused", "torch")]
        rows.append([loss, ", ".join(f"{size:,}" for size in sizes), *times, f"{speedup(case, 'torch'):.2f}"])
    return markdown(["Loss", "N, width, text width, K", "fused", "fallback", "x fallback"], rows)


def summary(cases: list[Record]) -> str:
    parts = []
    for mode, rival in itertools.product(["", ", graph"], RIVALS):
        if ratios := [ratio for case in cases if (ratio := speedup(case, rival, mode))]:
            parts.append(f"{statistics.geometric_mean(ratios):.2f}x {rival}{mode} (lowest {min(ratios):.2f}x)")
    return f"Geometric mean of {len(cases)}: {'; '.join(parts)}."


def write_table(results: Record, path: Path) -> str:
    peak = results["peak"]
    parts = [
        "# The fused losses, forward plus backward",
        f"Made by `{results['command']}` on {results['hardware']}, torch {results['torch']}.",
        "Times are medians ± half the interquartile range. In brackets are the relative errors of the loss and of the "
        "gradient (by its norm), against float64 on the same inputs. `eager bfloat16` multiplies in bfloat16; the "
        "other rivals convert to float32. The alignment loss runs eagerly in its N x N form (`eager`) "
        "and its linear form, and `x eager` is the faster one's time over the op's. `compile` is `torch.compile` of "
        "the form with less arithmetic. `products` is the matrix products alone, by `torch.mm` in float32. "
        f"`of peak` is the arithmetic in the op's image-side products, over its whole time, as a share of "
        f"{peak / 1e9:,.0f} GFLOP/s: the best that this run measured, of bare multiply-adds on a CPU or a large "
        "`torch.mm` on a GPU. "
        "MB is the peak beyond the inputs and tables. An empty cell was not run.",
    ]
    paper = [case for case in results["cases"] if case["paper"]]
    for dtype in dict.fromkeys(case["dtype"] for case in paper):
        cases = [case for case in paper if case["dtype"] == dtype]
        parts += [f"## Paper shapes, {dtype}, in microseconds", case_table(cases, 1, peak), summary(cases)]
    if large := sorted((case for case in results["cases"] if not case["paper"]), key=lambda case: case["loss"]):
        parts += ["## Large shapes, float32, in milliseconds", case_table(large, 1000, peak)]
    if survey := results.get("survey"):
        parts += ["## Other shapes against the fallback, float32, in microseconds", survey_table(survey)]
    if training := results.get("training"):
        parts += [
            "## A whole training step, in milliseconds",
            f"`exlg+borlan` on {training['backbone']}, float32: 128 images of 32 px, 100 classes, text width 1,024.",
            markdown(["Text losses", "Step"], [[n, spread(q, 1000)] for n, q in training["microseconds"].items()]),
        ]
    else:
        parts.append("The run had not finished when this was written.")
    text = "\n\n".join(parts) + "\n"
    path.write_text(text, encoding="utf-8")
    return text


def write_plot(results: Record, path: Path) -> None:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    figure.suptitle(f"Forward plus backward in float32 on {results['hardware']}: lower is better")
    paper, growth, memory = figure.subplots(1, 3, width_ratios=[1.5, 1, 1])
    cases = [case for case in results["cases"] if case["dtype"] == "float32"]
    small = [case for case in cases if case["paper"]]
    times = [{name: median(case, name) for name in case["microseconds"]} for case in small]
    _bars(paper, small, ["fused", "compile", "eager", "products"], times)
    paper.set(title="Paper shapes (N, width, K)", xlabel="microseconds")

    batches = [case for case in cases if case["loss"] == "alignment" and not case["paper"]]
    for name, colour in COLOURS.items():
        if points := [(case["rows"], median(case, name) / 1000) for case in batches if name in case["microseconds"]]:
            growth.loglog(*zip(*points), "o-", color=colour)
    growth.set_xticks([case["rows"] for case in batches], [f"{case['rows']:,}" for case in batches])
    growth.set_xticks([], minor=True)
    growth.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,g}", minor_locator=NullLocator())
    growth.set(title="Alignment at large batches", xlabel="N", ylabel="milliseconds", visible=bool(batches))

    large = [case for case in cases if not case["paper"] and "eager" in case["bytes"]]
    sizes = [{name: size / 1e6 for name, size in case["bytes"].items()} for case in large]
    _bars(memory, large, ["fused", "compile", "eager", "eager linear"], sizes)
    memory.set(title="Peak memory at large shapes", xlabel="MB", visible=bool(large))
    if large:
        memory.set_xscale("log")
        memory.set_xlim(left=1)
        memory.xaxis.set_major_formatter("{x:,g}")
    drawn = [Patch(color=c, label=n) for n, c in COLOURS.items() if any(n in case["microseconds"] for case in cases)]
    figure.legend(handles=drawn, loc="outside lower center", ncols=len(drawn), frameon=False)
    figure.savefig(path, dpi=110)


def _bars(axes: Any, cases: list[Record], names: list[str], values: list[dict[str, float]]) -> None:
    height = 0.8 / len(names)
    for row, found in enumerate(values):
        present = [name for name in names if name in found]
        places = [row + (index - (len(present) - 1) / 2) * height for index in range(len(present))]
        axes.barh(places, [found[name] for name in present], height, color=[COLOURS[name] for name in present])
    axes.set_yticks(range(len(cases)), [f"{case['loss']}\n{shape(case)}" for case in cases], fontsize=8)
    axes.invert_yaxis()
