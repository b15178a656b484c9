"""Does a method work? Tunes each arm of a claim, runs its seeds and controls, and prints the verdict.

    langguide verify celeba                     a claim of the papers, at a scale that a CPU can run
    langguide verify celeba --methods anchor    the same test for your own method
    langguide verify celeba --scale paper --list --cost
    langguide verify my-claim.toml              your own claim, script or dataset

Stop it at any time: the same command carries on. Other flags, such as --data DIR, go to every run.
`langguide report claims` lists the claims.
"""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from ..claims.compare import ONE_TOKEN
from ..claims.cost import estimate
from ..claims.plan import plan_of, settings_for
from ..claims.reporting import dataset_of, print_claim
from ..claims.running import job_slots, run_to_end
from ..claims.spec import Claim, claim_of, tables_named
from ..flags.parser import flag_name
from ..report.formats import FORMATS
from ..report.groups import read_groups
from ..runs.keys import changed_settings
from ..settings import whole
from ..system.cli import Parser
from ..system.errors import UserError, note


def parse(argv: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(__doc__, allow_abbrev=False)
    parser.add_argument("claim", metavar="CLAIM", help="a built-in claim's name, or a .toml file")
    parser.add_argument("--scale", help="default: the claim's first")
    parser.add_argument("--methods", nargs="+", metavar="NAME", help="in place of the claim's")
    parser.add_argument("--seeds", type=whole(1, 100), metavar="N", help="in place of the claim's number")
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs (default: runs)")
    parser.add_argument("--jobs", type=whole(1, 1024), metavar="N", help="at once (default: one a GPU, or one a core)")
    parser.add_argument("--list", action="store_true", help="print the next stage's commands, and run nothing")
    parser.add_argument("--cost", action="store_true", help="--list, and an estimate for all the stages")
    parser.add_argument("--format", choices=FORMATS, default="text")
    return parser.parse_known_args(argv)


def with_flags(claim: Claim, flags: list[str]) -> Claim:
    """The claim with more flags. If they change the runs, the name of its scale lists them."""
    own = ["--method", "--seed", "--text-control", "--lm-rand", "--overwrite", "--prepare", "--val-fraction"]
    for word in flags:
        if (name := word.partition("=")[0]) in own + claim.tune + claim.test and name.startswith("--"):
            raise UserError(f"verify sets {name} itself: leave it out, or write a claim of your own")
    changed = replace(claim, flags=claim.flags + flags)
    before, after = (settings_for(each, claim.arms[0]) for each in (claim, changed))
    names = dict.fromkeys(["dataset", "preset", *changed_settings(before), *changed_settings(after)])
    if moved := [flag_name(name) for name in names if getattr(before, name) != getattr(after, name)]:
        return replace(changed, scale=f"{claim.scale} with {' '.join(moved)}")
    return changed


def verify(claim: Claim, args: argparse.Namespace) -> None:
    settings = settings_for(claim, claim.arms[0])
    if settings.freeze and any(settings_for(claim, arm).method == "imlg" for arm in claim.arms):
        note(f"imlg is left out: {ONE_TOKEN}")
        claim = replace(claim, arms=[arm for arm in claim.arms if settings_for(claim, arm).method != "imlg"])

    if args.list or args.cost:
        plan = plan_of(claim, read_groups(args.out), dataset_of(claim, read=False))
        for command in dict.fromkeys(shlex.join(job.command) for job in plan.jobs):
            print(command)
        note(f"{claim.name}, {plan.stage}: {len(plan.jobs)} runs now, and {len(plan.later)} later")
        if args.cost:
            note(estimate(plan.jobs + plan.later))
        return
    with job_slots(settings.device, args.jobs) as slots:
        plan = run_to_end(claim, dataset_of(claim, read=True), args.out, slots)
    print_claim(plan, args.format)


def main(argv: list[str] | None = None) -> None:
    args, flags = parse(argv)
    for name, table in tables_named(args.claim).items():
        claim = claim_of(name, table, args.scale, args.methods)
        claim = replace(claim, flags=["--no-keep-model", *claim.flags])
        if args.seeds:
            claim = replace(claim, seeds=range(args.seeds))
        if len(claim.arms) < 2:
            raise UserError(f"{name} has only a baseline: give --methods, or add some to the claim")
        verify(with_flags(claim, ["--out", str(args.out), *flags]), args)
