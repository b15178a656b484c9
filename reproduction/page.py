"""Makes docs/reproduction.md and the README's table from the records: `python -m reproduction.page`."""

from pathlib import Path
from statistics import mean
from string import Template

from common.errors import UserError, run_command
from common.files import atomic
from common.report.formats import table_lines
from common.report.groups import Group, read_groups, spread
from common.report.tables import Cell, Result, results_for

from . import claim_results
from .cells import CONTROL, ROOT, at_recipe, entries, records_folder, scaled_folder
from .claims import CLAIMS

START, END = "<!-- reproduction: start -->", "<!-- reproduction: end -->"
CLAIMS_LEAD = "The papers' [largest claims](docs/reproduction.md#the-largest-claims):"
HEADER = ["Table", "Cell", "Published", "Measured", "Seeds", "Hardware", "Precision", "Verdict"]
IN_README = ["Cell", "Published", "Measured", "Seeds", "Verdict"]
MATCH_POINTS, NEAR_POINTS, SEEDS = 1, 3, 3


def verdict(cell: Cell, result: Result) -> str:
    if cell.published is None:
        return "no published number"
    difference = round(mean(result.scores.values()) - cell.published, 2)
    if abs(difference) <= max(MATCH_POINTS, 2 * (cell.deviation or 0)):
        word = "matches"
    elif abs(difference) <= NEAR_POINTS:
        word = "near"
    else:
        word = "higher" if difference > 0 else "lower"
    return f"{word} ({difference:+.2f})"


def against(control: Result, real: list[Result]) -> str:
    """The control minus the real text, over the seeds that both ran on the same images."""
    for result in real:
        same_images = {group.settings.get("dataset_hash") for group in control.groups + result.groups}
        if len(same_images) == 1 and (seeds := control.scores.keys() & result.scores):
            return f"control ({mean(control.scores[s] - result.scores[s] for s in seeds):+.2f} from the real text)"
    return "control"


def measured(result: Result, judgement: str) -> list[str]:
    """The columns from Measured on."""
    envs = [group.envs[seed] for group in result.groups for seed in result.scores]
    used = ["; ".join(sorted({str(env.get(key) or "unknown") for env in envs})) for key in ("hardware", "precision")]
    if result.warnings():
        judgement += ", has a run at chance level"
    if len(result.scores) < SEEDS:
        judgement += ", provisional"
    return [spread(result.scores), ", ".join(map(str, sorted(result.scores))), *used, judgement]


def table(groups: list[Group], columns: list[str] = HEADER) -> str:
    rows = []
    for source, name, cell, is_average in entries(groups):
        published = cell.number() or "lost"
        if cell.quoted:
            published += " (quoted)"
        real = at_recipe(cell.results)
        for remark, result in real.items():
            label = f"{name} ({remark})" if remark else name
            rows.append([source, label, published, *measured(result, verdict(cell, result))])
        controls = {} if is_average else at_recipe(results_for(groups, cell.wanted | CONTROL))
        for remark, result in controls.items():
            label = f"{name}, shuffled text ({remark})" if remark else f"{name}, shuffled text"
            rows.append([source, label, "", *measured(result, against(result, list(real.values())))])
    if not rows:
        return "No cell has run at the paper's recipe yet."
    rows = [[row[HEADER.index(column)] for column in columns] for row in rows]
    return "\n".join(table_lines(columns, rows, "markdown", left=len(columns)))


def claim_groups(records: Path) -> list[Group]:
    return read_groups(records) + read_groups(scaled_folder(records))


def pages(records: Path) -> dict[Path, str]:
    """The text of each file. Records other than the repository's get a page of their own, beside them."""
    ledger = table(read_groups(records))
    template = Template(Path(__file__).with_name("page.md").read_text(encoding="utf-8"))
    groups = claim_groups(records)
    claims = [claim_results.section(name, groups) for name in CLAIMS]
    if claim_results.measured_gains(groups):
        claims.insert(0, "![Each published gain, beside the measured gain and its control's](claims.png)")
    page = template.substitute(
        table=ledger, claims="\n\n".join(claims), match=MATCH_POINTS, near=NEAR_POINTS, seeds=SEEDS
    )
    if records.resolve() != (ROOT / "results/paper").resolve():
        return {records / "reproduction.md": page}
    before, _, rest = (ROOT / "README.md").read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise UserError(f"{ROOT / 'README.md'} needs the lines {START} and {END}, between which its table goes")
    short_ledger = table(read_groups(records), IN_README)
    readme = "\n\n".join([before + START, short_ledger, CLAIMS_LEAD, claim_results.headlines(groups), END + after])
    return {ROOT / "docs/reproduction.md": page, ROOT / "README.md": readme}


def main() -> None:
    texts = pages(records_folder())
    gains = claim_results.measured_gains(claim_groups(records_folder()))
    if gains:
        claim_results.draw(next(iter(texts)).with_name("claims.png"), gains)
    for path, text in texts.items():
        with atomic(path) as partial:
            partial.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
