"""Every setting that changes a result is in its run's key, whether or not its author thought of that."""

import json
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest
import standins
import torch
from safetensors.torch import load_file

import exp_iid
from common.flags import recipes
from common.flags.parser import experiment_parser
from common.methods import REGISTRY, Method
from common.runs import folders
from common.runs.keys import settings_config
from common.settings import Settings, flag
from common.system.errors import UserError
from common.train.start import settings_read

TINY = "--epochs 1 --limit 40 --image-size 8"


class Named(Exception):
    pass


@pytest.fixture
def name_of(monkeypatch, tmp_path):
    """The folder that a command would train in."""
    folder_name = folders.folder_name

    def stop(config, tags):
        raise Named(folder_name(config, tags))

    def name_of(command, main=None):
        script, *flags = command.split()
        with monkeypatch.context() as patch, pytest.raises(Named) as stopped:
            patch.setattr(folders, "folder_name", stop)
            (main or import_module(f"exp_{script}").main)([*flags, "--data", str(tmp_path), "--device", "cpu"])
        return stopped.value.args[0]

    return name_of


def copy_with(tmp_path, pattern, addition):
    """The `main` of a copy of exp_iid.py, with a line more."""
    source = re.sub(f"(?m)^{pattern}.*", lambda line: f"{line[0]}\n{addition}", Path(exp_iid.__file__).read_text())
    assert addition in source
    (tmp_path / "exp_mine.py").write_text(source)
    return runpy.run_path(str(tmp_path / "exp_mine.py"))["main"]


@pytest.mark.parametrize(
    ("pattern", "addition"),
    [
        ("    fraction: ", "    noise: float = flag(type=float, default=0.0)"),
        ("parse = ", "parse.__self__.add_argument('--noise', type=float, default=0.0)"),
    ],
)
def test_a_flag_added_to_a_copied_script_tells_runs_apart(name_of, tmp_path, pattern, addition):
    main = copy_with(tmp_path, pattern, addition)
    assert name_of("mine --noise 0", main) == name_of("mine", main) != name_of("mine --noise 5", main)


def test_a_later_setting_leaves_old_keys_alone_at_its_old_value(name_of, tmp_path):
    main = copy_with(tmp_path, "    fraction: ", "    noise: float = flag(type=float, default=5.0, old=0)")
    assert name_of("mine --noise 0", main) == name_of("iid") != name_of("mine", main)


def test_a_copied_script_has_runs_of_its_own_and_notices_edits(experiment, tmp_path, capsys):
    original = experiment(f"iid {TINY}")
    (tmp_path / "noise.txt").write_text("1")
    flags = [*TINY.split(), "--out", str(tmp_path / "runs"), "--noise", str(tmp_path / "noise.txt")]
    addition = "    noise: Path = flag(type=Path)"
    assert copy_with(tmp_path, "    fraction: ", addition)(flags).folder.parent == original.folder.parent.with_name(
        "mine"
    )
    main = copy_with(tmp_path, "    fraction: ", f"{addition}  # edited")
    main(flags)
    assert "another version of the code" in capsys.readouterr().err
    (tmp_path / "noise.txt").write_text("2")
    with pytest.raises(UserError, match="the --noise file changed"):
        main(flags)


def test_adamws_betas_are_in_the_key(name_of, monkeypatch):
    before = name_of("iid --optimizer adamw")
    monkeypatch.setitem(recipes.ADAMW, "betas", (0.9, 0.999))
    assert name_of("iid --optimizer adamw") != before


@pytest.mark.parametrize(
    ("command", "stored"),
    json.loads(Path(__file__).parents[1].joinpath("releases/5820201/names.json").read_text()).items(),
)
def test_a_command_finds_the_folder_that_the_last_release_gave_it(name_of, command, stored):
    assert name_of(command) == stored


@pytest.mark.parametrize("method", REGISTRY)
@pytest.mark.parametrize("control", [None, "shuffled", "random"])
def test_the_built_in_methods_record_all_that_they_read(method, control):
    flags = ["--lm-rand"] if method == "imlg" else ["--text-control", control]
    flags = ["--method", method, "--image-size", "32", "--limit", "20", "--device", "cpu", *(flags if control else [])]
    args, data = exp_iid.setup(exp_iid.parse(flags), exp_iid.Classification)
    read = settings_read(args, data)
    assert "seed" in read
    assert read - {"device", "loss_backend", "label_smoothing", "pixels"} <= settings_config(args, data).keys()


class ForgetfulSettings(Settings):
    """forgetful"""

    strength: float = flag(type=float, default=1.0)


class Forgetful(Method):
    settings = ForgetfulSettings


@pytest.fixture
def forgetful(monkeypatch):
    monkeypatch.setitem(REGISTRY, "forgetful", Forgetful)
    monkeypatch.setattr(exp_iid, "parse", experiment_parser(None, exp_iid.Classification).parse_args)


def test_a_new_method_that_lists_nothing_gets_a_run_for_each_setting(forgetful, name_of, tmp_path):
    flags = ["", "--strength 2", "--text-control shuffled", "--text-control random", "--lm gpt2", "--lm-rand"]
    flags += ["--descriptions simple", "--concept-lm gpt2", "--lambda-align 3", "--lambda-bridge 0", "--pooling cls"]
    names = [name_of(f"iid --method forgetful {words}") for words in flags]
    for sentence in ("One text of {}.", "Another text of {}."):  # one file, edited
        digits = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
        (tmp_path / "text.json").write_text(json.dumps({word: sentence.format(word) for word in digits}))
        names.append(name_of(f"iid --method forgetful --descriptions {tmp_path / 'text.json'}"))
    assert len(set(names)) == len(names)
    assert name_of("iid --method forgetful --loss-backend torch --lm minilm") == names[0]


@pytest.mark.parametrize(
    "command",
    [
        "iid --lm-rand",
        "iid --text-control shuffled",
        "iid --method borlan --lm-rand",
        "iid --method exlg+borlan --lm-rand",
        "iid --method exlg --text-control orthogonal --lm-rand",
        "iid --method exlg --text-control shuffled --descriptions random",
        "iid --method exlg --lm-rand --descriptions random",
        "iid --method exlg --text-control shuffled --lambda-align 0",
        "iid --method imlg --text-control random",
        "iid --method imlg --imlg no-block --lm-rand",
        "iid --method forgetful --text-control shuffled",
        "shortcut --dataset celeba --preset small --method exlg --text-control shuffled",
    ],
)
def test_a_control_that_would_change_nothing_is_refused(forgetful, experiment, tmp_path, command):
    standins.write_celeba(tmp_path / "data")
    with pytest.raises(UserError, match=r"--lm-rand|--text-control"):
        experiment(f"{command} {TINY}")
    assert not list(tmp_path.glob("runs/*/*/result.json"))


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("iid", "--lambda-align 3"),
        ("iid --method borlan", "--lm gpt2"),
        ("cl", "--der-alpha 1"),
        ("cl --strategy joint", "--buffer 5"),
        ("cl", "--align-replay"),
        ("da", "--temperature 2"),
        ("da --label-ratio 0.1", "--pseudo-threshold 0.5"),
        ("da --steps 5", "--epochs 3"),
    ],
)
def test_a_flag_that_is_not_read_is_named_and_changes_no_key(name_of, capsys, command, flag):
    plain = name_of(command)
    assert "does not read" not in capsys.readouterr().err
    assert name_of(f"{command} {flag}") == plain
    assert f"does not read {flag.split()[0]}" in capsys.readouterr().err


def test_a_test_of_a_model_is_keyed_by_its_own_seed(experiment, capsys):
    model = experiment(f"iid {TINY} --seed 1").folder
    runs = [experiment(f"texture {TINY} --alphas 0.5 --model {model} {seed}") for seed in ("", "--seed 1", "--seed 0")]
    assert runs[0].folder == runs[1].folder != runs[2].folder and runs[2].config["test_seed"] == 0
    assert "a test of --model does not read --epochs, --image-size" in capsys.readouterr().err.replace(
        "--image-size, --epochs", "--epochs, --image-size"
    )
    with pytest.raises(UserError, match="--lm-rand is a control"):
        experiment(f"pgd --model {model} --lm-rand")


def test_a_second_pass_changes_the_statistics_and_no_weight(experiment):
    runs = [experiment(f"cl {TINY} --tasks 2 {flag}") for flag in ("", "--second-pass")]
    one, two = (load_file(run.folder / "model.safetensors") for run in runs)
    changed = {name.rpartition(".")[2] for name in one if not torch.equal(one[name], two[name])}
    assert changed == {"running_mean", "running_var", "num_batches_tracked"}
