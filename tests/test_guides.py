"""The guides' examples, run as they are written; the built wheel; and predict."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import standins
from tiny_backbones import write_backbone

import common
from common import load_model
from common.__main__ import command
from common.commands import EXPERIMENTS, predict
from common.data import read_image
from common.runs.environment import source_hash
from common.system.errors import UserError

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), flags=re.S)


def copy_source(folder):
    for name in ("common", "csrc"):
        shutil.copytree(ROOT / name, folder / name)
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(path, folder)
    return folder


def shell(script, folder, **env):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | env
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a user who installed the package."""
    source, target = copy_source(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("site")
    shell(f"python -m pip install -q --no-deps --no-build-isolation --target {target} .", source)
    assert {path.name for path in target.iterdir() if not path.name.endswith("-info")} == {"bin", "langguide"}
    return {"PYTHONPATH": str(target), "PATH": f"{target / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"}


def test_the_wheel_has_every_file(installed):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    assert files(ROOT / "common") <= files(Path(installed["PYTHONPATH"], "langguide"))


def test_own_images(installed, jobs_in_process, tmp_path, monkeypatch, capsys):
    """With a tiny backbone and short runs. The commands run in this process, without their pipes."""
    page = "docs/own-images.md"
    monkeypatch.chdir(tmp_path)
    standins.write_class_folders(tmp_path / "paintings", ["dog", "guitar", "house"])
    write_backbone("siglip", tmp_path / "net")
    short = "--seeds 2 --epochs 1 --image-size 32 --no-search --methods exlg fit"
    more = {"fit": "--backbone ./net", "compare": short}
    printed = {}
    for line in re.findall(r"^langguide [^|>\n]*", "".join(blocks(page, "bash")), flags=re.M):
        name = line.split()[1]
        monkeypatch.setattr(sys, "argv", shlex.split(f"{os.path.expandvars(line)} {more.get(name, '')}"))
        command()
        printed[name] = capsys.readouterr().out
        if name == "fit":
            monkeypatch.setenv("RUN", printed["fit"].split()[-1])
    assert list(printed) == ["inspect", "fit", "describe", "evaluate", "predict", "export", "compare"]
    assert printed["compare"].count("beyond noise") == 2
    assert "exlg, shuffled text" in printed["compare"] and "fit, no text" in printed["compare"]
    assert sum(path.stat().st_size for path in tmp_path.glob("runs/**/*")) < 60e6
    assert len(list(tmp_path.glob("runs/fit/*/evaluation-paintings/index.html"))) == 1

    load, fit, run_onnx = blocks(page, "python")
    monkeypatch.setitem(sys.modules, "langguide", common)
    exec(fit.replace("shots=4", "shots=4, backbone='./net'"))
    assert capsys.readouterr().out.split()[-1] == os.environ["RUN"]

    shutil.rmtree("net")
    Path("use.py").write_text(load + run_onnx)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": "none", "LANGGUIDE_CACHE": "none"}
    from_python, from_onnx = shell("python use.py", tmp_path, **installed, **offline).stdout.splitlines()
    rows = list(csv.DictReader(printed["predict"].splitlines()))
    assert len(rows) == 8 and from_python == from_onnx and rows[0]["class_1"] in (from_python, "none of these")


def test_own_loop(installed, tmp_path):
    examples = (block for page in ("README.md", "docs/losses.md", "docs/fit.md") for block in blocks(page, "python"))
    code = "".join(f"{block}print(loss.requires_grad, loss.item() > 0)\n" for block in examples)
    (tmp_path / "loop.py").write_text(code)
    assert shell("python loop.py", tmp_path, **installed).stdout == "True True\n" * 4


def test_the_installed_command_runs_the_fused_op_and_fails_without_a_traceback(installed, tmp_path):
    train = "langguide shortcut --method exlg --loss-backend fused --epochs 1 --limit 64"
    out = shell(f"cat $({train} | tail -n 1)/result.json; ! langguide iid --dataset nowhere", tmp_path, **installed)
    assert '"loss_backend": "fused"' in out.stdout and f'"source_hash": "{source_hash()}"' in out.stdout
    assert list(tmp_path.glob("runs/shortcut/*/gradcam.png"))
    assert out.stderr.splitlines()[-1].startswith("error: --dataset 'nowhere'") and "Traceback" not in out.stderr


def test_a_new_method_is_one_file_and_one_line_and_runs_in_every_script(tmp_path, experiment):
    page, methods = "docs/new-method.md", copy_source(tmp_path) / "common/methods"
    anchor, added = (line[1:] for line in blocks(page, "diff")[0].splitlines(keepends=True))
    (methods / "__init__.py").write_text((methods / "__init__.py").read_text().replace(anchor, anchor + added))
    (methods / "anchor.py").write_text(blocks(page, "python")[0])
    flags = (
        " ".join(blocks(page, "bash")[1].splitlines()[0].split()[2:]) + " --limit 40 --image-size 8 --precision float32"
    )
    each = "import common.runs.folders; common.runs.folders.draw_figures = id\n"
    each += f"for name in {list(EXPERIMENTS)}: __import__('exp_' + name).main({flags.split()})"
    control = f"__import__('exp_iid').main({[*flags.split(), '--text-control', 'shuffled', '--out', 'control']})"
    shell(f'python -c "{each}\n{control}"', tmp_path)
    configs = {path.parts[-3]: json.loads(path.read_text())["config"] for path in tmp_path.glob("runs/*/*/result.json")}
    assert {name: config["lambda_anchor"] for name, config in configs.items()} == dict.fromkeys(EXPERIMENTS, 0.5)
    plain = experiment("iid --epochs 1 --limit 40 --image-size 8", out="plain")
    folders = [*tmp_path.glob("runs/iid/*"), *tmp_path.glob("control/iid/*"), plain.folder]
    assert len({folder.name[-8:] for folder in folders}) == 3
    assert len({next(load_model(folder).parameters()).sum().item() for folder in folders}) == 3


def test_a_new_experiment_gets_a_verdict_and_its_noisy_seeds_are_pooled(tmp_path):
    page = "docs/new-experiment.md"
    copy, try_it, verify = blocks(page, "bash")
    shell(copy, copy_source(tmp_path))
    script = tmp_path / "exp_noise.py"
    for diff in blocks(page, "diff"):
        before, *added = (line[1:] for line in diff.splitlines(keepends=True))
        assert script.read_text().count(before) == 1
        script.write_text(script.read_text().replace(before, "".join([before, *added])))
    short = "--epochs 1 --limit 40 --image-size 8"
    one_setting = "baseline = { grid = { lr = [0.1] } }\nwiden = false\n"
    (tmp_path / "noise.toml").write_text(one_setting + blocks(page, "toml")[0])
    commands = try_it.replace("0.2", f"0.2 {short}") + f"{verify.strip()} {short} --seeds 2 --format csv > verdicts.csv"
    shell(commands.replace("langguide", "python -m common"), tmp_path)
    rows = list(csv.DictReader((tmp_path / "verdicts.csv").read_text().splitlines()))
    assert [(row["arm"], row["seeds"]) for row in rows] == [("exlg", "2"), ("label smoothing", "2")]
    records = [json.loads(path.read_text()) for path in tmp_path.glob("runs/noise/*exlg-small-seed[01]-*/result.json")]
    assert len({record["config"]["data_hash"] for record in records}) == 2


def test_an_editable_install_loads_the_package_once(tmp_path):
    """It gives common/ the name `langguide`, and `compare` trains with a script that is beside it."""
    (tmp_path / "langguide").symlink_to(copy_source(tmp_path / "source") / "common")
    code = "import sys, langguide.claims.scripts as s, langguide.system.errors as e"
    code += "; assert s.load_script('pgd').exp_iid.UserError is e.UserError and 'common' not in sys.modules"
    shell(f'python -c "{code}"', tmp_path)


def test_predictions_are_the_models_and_odd_names_stay_text(experiment, tmp_path, capsys):
    standins.write_class_folders(tmp_path / "odd", ["=1+1", "a_b & 50% $x^$"])
    run = experiment("iid --method imlg --preset small --epochs 1 --dataset", tmp_path / "odd")
    (tmp_path / "odd/broken.jpg").write_text("not an image")
    capsys.readouterr()
    with pytest.raises(UserError, match="1 of 17 images"):
        predict.main([str(run.folder), str(tmp_path / "odd"), "--format", "csv", "--grad-cam", str(tmp_path / "maps")])
    rows, model = list(csv.DictReader(io.StringIO(capsys.readouterr().out))), load_model(run.folder)
    assert len(list((tmp_path / "maps").iterdir())) == 16
    assert len(rows) == 16 and {rows[0]["class_1"], rows[0]["class_2"]} == {"'=1+1", "a_b & 50% $x^$"}
    for row in rows:
        chances = model(read_image(row["path"], 32)[None] / 255).softmax(1)[0]
        assert float(row["probability_1"]) == pytest.approx(chances.max().item(), abs=1e-4)
        assert row["class_1"].lstrip("'") == model.classes[chances.argmax()]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("model.json", '{"format": 99}', "newer"), ("model.json", "[1", "damaged"), ("model.safetensors", "x", "damaged")],
)
def test_a_damaged_or_newer_model_is_named(experiment, name, content, message):
    folder = experiment("iid --epochs 1 --limit 20").folder
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        load_model(folder)


def test_every_link_between_pages_leads_somewhere():
    for page in [ROOT / "README.md", ROOT / "csrc/README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.M)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page
