"""Claims, as their files state them. docs/verify.md describes the format."""

import shlex
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..report.paper import published_number
from ..system.errors import UserError, did_you_mean
from ..system.files import read_bounded

BUILT_IN = [Path(__file__).with_name(f"{name}.toml") for name in ("lg", "borlan", "ours")]
ARM_KEYS: dict[str, Any] = {
    "flags": str,
    "published": str | int | float,
    "grid": dict,
    "weight": str,
    "control": str,
    "against": str,
    "solver": bool,
    "control_published": str | int | float,
}
SCALE_KEYS: dict[str, Any] = {
    "title": str,
    "about": str,
    "script": str,
    "flags": str,
    "metric": str,
    "tune": str,
    "tune_script": str,
    "test": str,
    "seeds": int,
    "table": str,
    "column": str,
    "baseline": dict,
    "methods": dict,
    "rivals": dict,
    "widen": bool,
    "tune_controls": bool,
    "chosen": dict,
}

Table = dict[str, Any]
GridPoint = dict[str, Any]  # such as {"lr": 0.03}


@dataclass(frozen=True)
class Arm:
    """One of the things that a claim compares."""

    name: str
    role: str  # baseline, method, control or rival
    flags: list[str]
    published: float | None = None
    grid: dict[str, list] | None = None  # by default, rates by its weight
    weight: str | None = None  # the setting that is searched beside the rate. A method may declare its own
    control: str | None = None  # flags that take the language out, or "" for none. By default, the method's own
    control_published: float | None = None
    against: str = "baseline"  # the arm that its gain is measured from, or "control"
    solver: bool = False  # solved in closed form on the script's images
    of: str = ""  # for a control, the arm that it controls


@dataclass(frozen=True)
class Claim:
    """A claim at one of its scales."""

    name: str
    scale: str
    script: str  # such as "iid", or a file's path
    flags: list[str]
    arms: list[Arm]  # the baseline is first. Controls are not among them
    title: str = ""
    about: str = ""  # what this scale changes, or needs
    metric: str = "accuracy"
    tune: list[str] = field(default_factory=list)  # flags under which held-out images are scored. Without, no search
    tune_script: str = ""  # for a script that tests a model: the one that trains it, whose accuracy is then searched
    test: list[str] = field(default_factory=list)
    seeds: range = range(5)
    search: bool = True  # if not, each arm's own setting is scored on the held-out images
    widen: bool = True
    tune_controls: bool = False
    chosen: dict[str, GridPoint] = field(default_factory=dict)  # by arm, in place of what its search would choose


def require_keys(table: Any, known: dict[str, Any], where: str) -> None:
    if not isinstance(table, dict):
        raise UserError(f'{where} must be a table, such as {{ flags = "--lr 0.1" }}')
    for key, value in table.items():
        if key not in known:
            raise UserError(f"{where} has no use for {key!r}{did_you_mean(key, known) or ': use ' + ', '.join(known)}")
        if not isinstance(value, known[key]):
            raise UserError(f"{where}: {key} cannot be {value!r}. docs/verify.md has examples")


def words_of(table: Table, key: str, where: str) -> list[str]:
    try:
        return shlex.split(table.get(key, ""))
    except ValueError as error:
        raise UserError(f"{where}: {key} has {str(error).lower()}: quote it as for a shell") from None


def read_file(path: Path) -> dict[str, Table]:
    """The claims in a file, by name. A file with no sections is one claim, of the file's name."""
    with path.open("rb") as file:
        content = read_bounded(file, path, 1)
    try:
        tables = tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML in UTF-8 ({error}): correct it") from None
    if not tables or tables.keys() & SCALE_KEYS.keys():
        tables = {path.stem: tables}
    for name, table in tables.items():
        require_keys(table, SCALE_KEYS | {"scales": dict}, f"{path}: {name}")
        for scale, changes in table.get("scales", {}).items():
            require_keys(changes, SCALE_KEYS, f"{path}: {name}, scale {scale},")
        for part in [table, *table.get("scales", {}).values()]:
            for key in ("script", "tune_script"):
                if part.get(key, "").endswith(".py"):
                    part[key] = str(path.parent / part[key])
    return tables


def built_in() -> dict[str, Table]:
    return {name: table for path in BUILT_IN for name, table in read_file(path).items()}


def tables_named(name: str) -> dict[str, Table]:
    """A built-in claim, or all those in a file."""
    if name.endswith(".toml") or Path(name).is_file():
        return read_file(Path(name))
    known = built_in()
    if name not in known:
        raise UserError(f"{name!r} is not a .toml file or one of: {', '.join(known)}{did_you_mean(name, known)}")
    return {name: known[name]}


def scales_of(table: Table) -> list[str]:
    return list(table.get("scales") or ["own"])


def arm_of(name: str, role: str, entry: Any, table: Table, where: str) -> Arm:
    where = f"{where}: {name}"
    require_keys(entry, ARM_KEYS, where)
    for axis, values in entry.get("grid", {}).items():
        if not isinstance(values, list) or not values or not all(isinstance(x, str | int | float) for x in values):
            raise UserError(f"{where}: the grid's {axis} must be a list, such as [0.1, 0.03]")
    if entry.get("grid") and not table.get("tune"):
        raise UserError(f'{where} has a grid, so the claim needs held-out images: add tune = "--val-fraction 0.1"')

    flags = words_of(entry, "flags", where)
    if role == "method" and "--method" not in flags and not entry.get("solver"):
        flags = ["--method", name, *flags]
    entry = entry | {"flags": flags}
    for key in ("published", "control_published"):
        if isinstance(entry.get(key), str):  # a row of the claim's table
            entry[key] = published_number(table.get("table", ""), entry[key], table.get("column", ""))
    return Arm(name, role, **entry)


def claim_of(name: str, table: Table, scale: str | None = None, methods: list[str] | None = None) -> Claim:
    """By default at its first scale. `methods` take the place of its own."""
    scale = scale or scales_of(table)[0]
    if scale not in scales_of(table):
        raise UserError(f"--scale {scale} is not a scale of {name}, which has: {', '.join(scales_of(table))}")
    changes = table.get("scales", {}).get(scale, {})
    flags = words_of(table, "flags", name) + words_of(changes, "flags", name)
    table = table | changes
    if "script" not in table:
        raise UserError(f'{name} names no script: add script = "iid", or the path of your own')
    if not 1 <= table.get("seeds", 5) <= 100:
        raise UserError(f"{name}: seeds must be from 1 to 100")
    tune = words_of(table, "tune", name)
    test = words_of(table, "test", name)
    if tune and tune == test:
        raise UserError(f"{name} would tune on the images that it is scored on: make tune and test differ")

    own = table.get("methods", {})
    arms = [arm_of("baseline", "baseline", table.get("baseline", {}), table, name)]
    arms += [arm_of(method, "method", own.get(method, {}), table, name) for method in dict.fromkeys(methods or own)]
    arms += [arm_of(rival, "rival", entry, table, name) for rival, entry in table.get("rivals", {}).items()]
    names = [arm.name for arm in arms]
    for arm in arms:
        if names.count(arm.name) > 1:
            raise UserError(f"{name} has two arms named {arm.name!r}: rename or leave out one")
        if arm.against not in [*names, "control"]:
            raise UserError(f"{name}: {arm.name} is against {arm.against!r}, which is not an arm: use one of {names}")

    as_given = ("title", "about", "metric", "tune_script", "widen", "tune_controls", "chosen")
    plain = {key: table[key] for key in as_given if key in table}
    seeds = range(table.get("seeds", 5))
    return Claim(name, scale, table["script"], flags, arms, tune=tune, test=test, seeds=seeds, **plain)
