"""Does language help on your images? Tunes and trains each method and its control, and compares them.

    langguide compare my-photos --descriptions my-classes.csv

A control is the method without the meaning: its text given to the wrong classes, for ImLG the block with shuffled
weights, and for `fit` no text.
Each arm tries eight rates and weights on a fifth of the training images, and then runs over several seeds.
By default an adapter is trained for 20 epochs on a frozen pretrained ResNet-18, which takes minutes on a CPU.
Use --no-freeze to fine-tune, or --no-pretrained to train from scratch. Every flag applies to all the runs.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from ..claims.compare import (
    HELD_OUT,
    Scored,
    can_hold_out,
    make_model,
    read_arm,
    require_fittable,
    require_runnable,
    run_fit_arm,
)
from ..claims.plan import Plan, plan_of, settings_for
from ..claims.reporting import dataset_of
from ..claims.running import job_slots, run_to_end
from ..claims.scripts import load_script
from ..claims.spec import Arm, Claim
from ..data import NAMES, Dataset
from ..flags.parser import flag_parser
from ..methods import REGISTRY
from ..report.formats import FORMATS, print_line, print_table
from ..report.stats import Difference
from ..settings import count, on_or_off, replaced, whole
from ..system.cli import Parser
from ..system.devices import choose_device, choose_precision
from ..system.errors import UserError, note
from ..text import describe
from ..tools.intervals import gain, with_interval
from ..train import Learner, fill_caches
from ..train.progress import warn_of_hours

METHODS = ["exlg", "imlg", "borlan", "bridge", "fit"]
DEFAULTS = ["--preset", "small", "--pretrained", "--limit", "0", "--epochs", "20"]


def add_own_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", "--dataset", "--text-control", dest="misplaced", help=argparse.SUPPRESS)
    parser.add_argument("--methods", nargs="+", choices=[*list(REGISTRY)[1:], "fit"], default=METHODS)
    parser.add_argument("--search", action=on_or_off, default=True, help="for each arm's settings; --lr turns it off")
    parser.add_argument("--seed", type=count, default=0)
    parser.add_argument("--seeds", type=whole(2, 1000), default=5, help="how many, counting from --seed (default: 5)")
    parser.add_argument("--overwrite", action="store_true", help="make every run again")
    parser.add_argument("--format", choices=FORMATS, default="text")


def parse(argv: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """All the flags, and the words that go to every run."""
    parser = flag_parser(__doc__, load_script("iid").Classification, conflict_handler="resolve")
    add_own_flags(parser)
    parser.add_argument("folder", metavar="FOLDER", help="class folders, a label file, or a dataset's name")
    parser.set_defaults(freeze=None)
    flags = parser.parse_args(argv)
    if flags.misplaced or flags.lm_rand or flags.tune_fraction:
        remedy = "leave out --dataset, --method, --text-control, --lm-rand and --tune-fraction"
        raise UserError(f"compare takes a FOLDER and --methods, and chooses the controls itself: {remedy}")
    folder = Path(flags.folder).expanduser()
    if flags.folder not in NAMES and (record := next(folder.glob("**/*-seed*/result.json"), None)):
        raise UserError(f"{folder} holds runs, such as {record.parent}: `langguide report --against` compares those")
    if (folder / "result.json").exists():
        raise UserError(f"{folder} is a run, and compare takes images: give its dataset")

    own = Parser(None, allow_abbrev=False)
    add_own_flags(own)
    words = own.parse_known_args(argv)[1]
    places = [place for place, word in enumerate(words) if word == flags.folder]
    values = [place for place in places if place and words[place - 1].startswith("--")]  # such as --data's
    del words[next((place for place in places if place not in values), places[-1])]

    is_frozen = flags.pretrained is not False if flags.freeze is None else flags.freeze
    frozen = ["--freeze", "--no-keep-model"] if is_frozen else []
    return flags, [*DEFAULTS, *frozen, *words, f"--dataset={flags.folder}"]


def verdict(method: str, over_baseline: Difference, over_control: Difference) -> str:
    if over_baseline.high < 0:
        return f"{method} is worse than the baseline, beyond noise."
    if over_baseline.low <= 0:
        return f"{method} does not differ from the baseline beyond noise."
    if over_control.low > 0:
        return f"{method} beats both the baseline and its control, beyond noise: the language helps."
    return f"{method} beats the baseline beyond noise, but not its control: the gain need not come from language."


def print_results(found: dict[str, Scored], controls: dict[str, str], data: Dataset, form: str) -> None:
    def against(method: str, other: str) -> Difference:
        return gain(found[method].hits, found[other].hits, data.test.units, 2 * len(controls))

    gains = {method: (against(method, "baseline"), against(method, control)) for method, control in controls.items()}
    rows = []
    for arm, (setting, hits, worst, *_) in found.items():
        scores = [with_interval(hits, data.test.units), *([f"{mean(worst):.2f}"] if worst else [])]
        rows.append([arm, setting, *scores, *map(str, gains.get(arm, ["", ""]))])
    scored = ["accuracy", "worst group"] if data.groups else ["accuracy"]
    print_table(["method", "setting", *scored, "against the baseline", "against its control"], rows, form)
    for method, (over_baseline, over_control) in gains.items():
        print_line(verdict(method, over_baseline, over_control), form)
    covered = "The 95% intervals cover the seeds and the choice of test images"
    print_line(f"{covered}. Those of the {2 * len(controls)} differences hold all together.", form)


def runnable_arms(claim: Claim, methods: list[str], data: Dataset, left_out: dict[str, str]) -> list[Arm]:
    """The methods that train. `left_out` gets a line for each that cannot run."""
    arms = []
    for method in dict.fromkeys(methods):
        arm = Arm(method, "method", ["--method", method])
        try:
            if method == "fit":
                require_fittable(settings_for(claim, claim.arms[0]))
            else:
                require_runnable(claim, arm, data)
                arms.append(arm)
        except UserError as error:
            left_out[method] = f"{method} is left out: {error}"
            note(left_out[method])
    if left_out.keys() == set(methods):
        raise UserError("no method can run with these settings: change them as the lines above say")
    return arms


def prepare_cpu(args: Any, data: Dataset, runs: int) -> None:
    """Compute frozen features once for all jobs, or else warn if all the runs together will take hours."""
    if args.freeze:
        fill_caches(args, data, [data.train], [data.test])
    else:
        precision = choose_precision(args.precision, choose_device("cpu"))
        warn_of_hours(Learner(args, data).model, runs * 3 * args.epochs * len(data.train), precision, "fewer --methods")


def read_arms(plan: Plan, data: Dataset, left_out: dict[str, str]) -> dict[str, Scored]:
    found = {}
    for name, outcome in plan.outcomes.items():
        assert outcome.group
        if diverged := outcome.group.diverged:
            cause = outcome.group.records[diverged[0]]["diverged"]
            if name == "baseline":
                raise UserError(cause)
            left_out[name] = f"{name} is left out: {cause}"
        else:
            found[name] = read_arm(plan.claim, outcome, data)
    return found


def main(argv: list[str] | None = None) -> None:
    flags, words = parse(argv)
    seeds = range(flags.seed, flags.seed + flags.seeds)
    claim = Claim("compare", "own", "iid", words, [Arm("baseline", "baseline", [])], seeds=seeds)
    args = settings_for(claim, claim.arms[0])
    select = load_script("iid").selected
    left_out: dict[str, str] = {}
    with job_slots(args.device) as slots:
        whole_data = dataset_of(claim, read=True)
        data = select(args, whole_data)
        if args.descriptions != "detailed":  # a bad file is refused, and is no reason to leave an arm out
            describe(data.name, data.classes, data.wnids, args.descriptions)
        held_out = select(replaced(args, tune_fraction=HELD_OUT), whole_data) if can_hold_out(data) else None
        search = bool(held_out and flags.search and not flags.lr)
        tune = ["--tune-fraction", str(HELD_OUT), "--no-keep-model"] if held_out else []
        arms = claim.arms + runnable_arms(claim, flags.methods, data, left_out)
        claim = replace(claim, arms=arms, tune=tune, search=search, widen=search)

    if "CUDA_VISIBLE_DEVICES" not in slots[0]:
        everything = plan_of(claim, [], whole_data)
        prepare_cpu(args, data, len(everything.jobs + everything.later))
    plan = run_to_end(claim, whole_data, args.out, slots, again=flags.overwrite)
    found = read_arms(plan, data, left_out)
    controls = {outcome.arm.of: name for name, outcome in plan.outcomes.items() if outcome.arm.of}
    if "fit" in flags.methods and "fit" not in left_out:
        found["fit"] = run_fit_arm(claim, data, held_out, text=True, overwrite=flags.overwrite)
        found["fit, no text"] = run_fit_arm(claim, data, held_out, text=False, overwrite=flags.overwrite)
        controls["fit"] = "fit, no text"

    form = flags.format
    scored = f"{len(data.test):,} {'held-out training' if args.val_fraction else 'test'} images"
    tuning = f"settings chosen on {len(held_out.test):,} held-out training images" if held_out and search else "untuned"
    print_line(f"{data.name}: {scored}, {flags.seeds} seeds, {tuning}", form)
    print_results(found, {arm: other for arm, other in controls.items() if {arm, other} <= set(found)}, data, form)
    for line in left_out.values():
        print_line(line, form)
    usable = [arm for arm in found if arm in ("baseline", "fit, no text", *controls)]
    best = max(usable, key=lambda arm: found[arm].held_out)  # a tie goes to the baseline
    reason = f"On held-out training images {best} is best" if held_out else f"No image is spare to choose by, so {best}"
    print_line(f"{reason}. Its first model: {make_model(found[best].args, data).folder}", form)
