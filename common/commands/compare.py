"""Does language help on your images? Trains each method and its control over several seeds, and compares them.

    langguide compare my-photos --descriptions my-classes.csv

A control is the method without the meaning: its text dealt to the wrong classes, or for ImLG no language block. By
default an adapter is trained for 20 epochs on a frozen pretrained ResNet-18, which takes minutes on a CPU.
Use --no-freeze to fine-tune, or --no-pretrained to train from scratch. Every flag applies to all the runs.
"""

import argparse
from itertools import product
from statistics import mean

from .. import iid
from ..errors import UserError, note
from ..methods import REGISTRY, method_settings
from ..methods.imlg import ImLG
from ..recipes import flag_parser, replaced
from ..report.formats import FORMATS, print_line, print_table
from ..report.stats import Difference, paired, spread
from ..runs import Run
from ..settings import whole


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flag_parser(__doc__, iid.Classification, conflict_handler="resolve")
    parser.add_argument("--method", "--dataset", "--text-control", dest="misplaced", help=argparse.SUPPRESS)
    parser.add_argument("--preset", choices=["paper", "small"], default="small", help="default: small")
    parser.add_argument("folder", metavar="FOLDER", help="class folders, a label file, or a dataset's name")
    parser.add_argument("--methods", nargs="+", choices=list(REGISTRY)[1:], help="default: each single method")
    parser.add_argument("--seeds", type=whole(2, 1000), default=5, help="how many, counting from --seed (default: 5)")
    parser.add_argument("--format", choices=FORMATS, default="text")
    parser.set_defaults(method="baseline", text_control=None, pretrained=True, freeze=None, limit=0, epochs=20)
    flags = parser.parse_args(argv)
    if flags.misplaced:
        remedy = "leave out --dataset, --method and --text-control"
        raise UserError(f"compare takes a FOLDER and --methods, and chooses the controls itself: {remedy}")
    flags.dataset, flags.freeze = flags.folder, flags.pretrained if flags.freeze is None else flags.freeze
    flags.methods = flags.methods or ["exlg", "imlg", "borlan", *(["bridge"] if flags.pretrained else [])]
    return flags


def control_of(method: str, classes: int) -> tuple[str, dict[str, str]]:
    if issubclass(REGISTRY[method], ImLG):
        return f"{method}, no LM block", {"imlg": "no-block"}
    if classes == 2:  # swapping two texts changes nothing
        return f"{method}, orthogonal vectors", {"text_control": "orthogonal"}
    return f"{method}, shuffled text", {"text_control": "shuffled"}


def verdict(method: str, over_baseline: Difference, over_control: Difference) -> str:
    if over_baseline.high < 0:
        return f"{method} is worse than the baseline, beyond noise."
    if over_baseline.low <= 0:
        return f"{method} does not differ from the baseline beyond noise."
    if over_control.low > 0:
        return f"{method} beats both the baseline and its control, beyond noise: the language helps."
    return f"{method} beats the baseline beyond noise, but not its control: the gain need not come from language."


def main(argv: list[str] | None = None) -> None:
    flags = parse(argv)
    data = iid.setup(flags, iid.Classification)[1]
    arms: dict[str, dict[str, str]] = {"baseline": {"method": "baseline"}}
    controls = {method: control_of(method, len(data.classes)) for method in flags.methods}
    for method, (control, changes) in controls.items():
        arms |= {method: {"method": method}, control: {"method": method, **changes}}
    settings = {arm: iid.with_recipe(replaced(flags, **own), data, iid.Classification) for arm, own in arms.items()}
    for args in settings.values():
        method_settings(args, data)  # a bad descriptions file is refused before any training

    runs: dict[str, list[Run]] = {arm: [] for arm in arms}
    todo = list(product(range(flags.seed, flags.seed + flags.seeds), arms))
    for number, (seed, arm) in enumerate(todo, 1):
        note(f"[{number}/{len(todo)}] {arm}, seed {seed}")
        runs[arm].append(iid.trained(replaced(settings[arm], seed=seed), data))
    scores = {arm: [run.record["metrics"]["accuracy"] for run in runs[arm]] for arm in arms}

    over_baseline = {arm: paired(scores[arm], scores["baseline"]) for arm in list(arms)[1:]}
    over_control = {method: paired(scores[method], scores[control]) for method, (control, _) in controls.items()}
    rows = [[arm, spread(scores[arm]), over_baseline.get(arm, ""), over_control.get(arm, "")] for arm in arms]
    form = flags.format
    scored = f"{len(data.test):,} {'held-out training' if flags.val_fraction else 'test'} images"
    print_line(f"{data.name}: {scored}, {flags.seeds} seeds, paired differences with 95% intervals", form)
    header = ["method", "accuracy", "against the baseline", "against its control"]
    print_table(header, [[str(cell) for cell in row] for row in rows], form)
    for method in controls:
        print_line(verdict(method, over_baseline[method], over_control[method]), form)
    print_line("The intervals cover the noise of seeds, not of the choice of test images. No method was tuned.", form)
    best = max(["baseline", *controls], key=lambda arm: mean(scores[arm]))
    print_line(f"The highest mean is {best}'s. Its first model: {runs[best][0].folder}", form)
