"""The layers of common/."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import common

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("system", "hub", "records", "losses", "data", "text", "model", "settings", "methods", "flags", "runs", "train"),
    *("scoring", "report", "tools", "claims", "commands", "__main__", "__init__"),
]
MAY_IMPORT_EXP_IID = ["exp_ood.py", "exp_texture.py", "exp_pgd.py"]


def imported(path, source):
    """The full name of everything that a file imports, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.parts))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def against_the_layers(path, source):
    """What `path` imports of a script, of a command's own module, or of a later layer."""
    own = Path(path.parts[1]).stem if path.parts[0] == "common" else "report"  # a script uses only the core
    found = []
    for name in imported(path, source):
        top, layer, inner, *_ = *name.split("."), "", ""
        later = top == "common" and layer in LAYERS and LAYERS.index(layer) > LAYERS.index(own)
        command = top == "common" and layer == "commands" and (ROOT / f"common/commands/{inner}.py").exists()
        script = top.startswith("exp_") and not (top == "exp_iid" and path.as_posix() in MAY_IMPORT_EXP_IID)
        if later or command or script:
            found.append(name)
    return found


def test_each_layer_imports_only_those_before_it():
    paths = [path.relative_to(ROOT) for path in [*ROOT.glob("common/**/*.py"), *ROOT.glob("exp_*.py")]]
    assert {Path(path.parts[1]).stem for path in paths if path.parts[0] == "common"} == set(LAYERS)
    assert [(path, name) for path in paths for name in against_the_layers(path, (ROOT / path).read_text())] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("common/data/splits.py", "from ..settings import Settings"),
        ("common/model/parts.py", "def late():\n    from .. import train"),
        ("common/system/files.py", "import common.runs.folders"),
        ("common/flags/recipes.py", "import exp_iid"),
        ("common/commands/prepare.py", "from .sweep import main"),
        ("exp_cl.py", "from exp_iid import RECIPES"),
        ("exp_pgd.py", "import exp_ood"),
        ("exp_iid.py", "from common.tools.fit import fit_head"),
    ],
)
def test_an_import_against_the_layers_is_found(path, source):
    assert len(against_the_layers(Path(path), source)) == 1


def test_type_checkers_see_every_lazy_name():
    declared = {
        name.rpartition(".")[2] for name in imported(Path("common/__init__.py"), Path(common.__file__).read_text())
    }
    assert all(callable(getattr(common, name)) and name in declared for name in common.__all__)
