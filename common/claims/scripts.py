"""The experiment scripts as modules, for the commands that build on them."""

import io
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ..flags.recipes import ShowSettings
from ..runs.environment import ROOT
from ..settings import Settings
from ..system.errors import UserError, did_you_mean
from ..system.files import digest

PACKAGE = __name__.partition(".")[0]  # "common" in a checkout, and "langguide" when installed
SOLVER = "solved"  # in place of a script's name, for an arm that solvers.py runs. Its records have this name


def script_path(script: str) -> Path:
    """`script` is a name such as "iid", or a file. Installed, ours are in the package. In a checkout, beside it."""
    path = Path(script) if script.endswith(".py") else ROOT / f"exp_{script}.py"
    if not path.is_file():
        names = sorted(path.stem.removeprefix("exp_") for path in ROOT.glob("exp_*.py"))
        raise UserError(f"the script {script} is not a file or one of: {', '.join(names)}{did_you_mean(script, names)}")
    return path


@cache
def load_script(script: str) -> ModuleType:
    """The script as a module.

    Its imports say `common` or `langguide`. They are changed to the name in use, or the package would be loaded twice.
    """
    path = script_path(script)
    source = path.read_text(encoding="utf-8")
    source = re.sub(r"^(from \w+ )?import exp_iid$", 'exp_iid = load_script("iid")', source, flags=re.M)
    source = re.sub(r"^from (common|langguide)\b", f"from {PACKAGE}", source, flags=re.M)
    name = f"{PACKAGE}.script_{digest(path)}"
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__file__=str(path), load_script=load_script)
    sys.path.append(str(path.resolve().parent))  # for a user's modules beside it
    exec(compile(source, path, "exec"), vars(module))
    return module


def command_of(script: str) -> list[str]:
    if script == SOLVER:
        return [sys.executable, "-m", f"{__package__}.solvers"]
    return [sys.executable, str(script_path(script))]


@cache
def settings_of(script: str, *flags: str) -> Settings:
    """The settings that these flags give. Nothing is trained, and no named dataset is read."""
    module = import_module(".solvers", __package__) if script == SOLVER else load_script(script)
    said = io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            module.main([*flags, "--show-settings"])
    except ShowSettings as stop:
        return stop.settings
    except SystemExit:  # argparse's
        raise UserError(said.getvalue().rpartition("error: ")[2].strip()) from None
    raise UserError(f"{script} did not stop at --show-settings: make its settings with `settings_from`")
