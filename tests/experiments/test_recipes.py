"""Every script's `paper` recipe, against values typed from the papers' tables and their released code."""

import dataclasses
import importlib
import shlex
from functools import cache

import pytest
import standins
from torch.optim import AdamW

import exp_iid
from common import data
from common.train import start
from common.train.optimizer import make_optimizer

LG = {"backbone": "resnet18", "pretrained": False, "epochs": 100, "batch_size": 128, "schedule": "cosine", "limit": 0}
LG |= {"momentum": 0.9, "nesterov": False, "weight_decay": 5e-4, "augment": "crop-flip", "head_lr_scale": 1}
CL = LG | {"epochs": 50, "batch_size": 32, "schedule": "constant", "momentum": 0, "weight_decay": 0, "buffer": 200}
TUNED = {"backbone": "resnet50.tv_in1k", "pretrained": True, "image_size": 224, "head_lr_scale": 10, "limit": 0}
TUNED |= {"momentum": 0.9, "nesterov": True}
SEMI = TUNED | {"steps": 27000, "batch_size": 24, "schedule": "step", "weight_decay": 1e-4}
SEMI |= {"augment": "resized-fixmatch", "views": 2, "ten_crop": True, "label_ratio": 0.15}
CIFAR_SEMI = SEMI | {"backbone": "efficientnet_b2", "batch_size": 20, "augment": "fixmatch", "ten_crop": False}
DOMAINS = TUNED | {"batch_size": 64, "schedule": "inverse", "weight_decay": 5e-4, "augment": "resized-crop", "views": 1}

# The command; what all methods share; the rates of the baseline, ExLG and ImLG; ExLG's lambda; BorLan's lambda_s.
TABLE = [
    *(
        (f"{script} --dataset {dataset}", LG | own, rates, weight, 1)
        for script in ("iid", "pgd", "texture --stylizer fourier", "ood --ood imagenet-r")
        for dataset, own, rates, weight in [
            ("cifar10", {"image_size": 32}, (0.1, 0.1, 0.003), 15),
            ("cifar100", {"image_size": 32}, (0.1, 0.1, 0.003), 15),
            ("tinyimagenet", {"image_size": 64}, (0.03, 0.03, 0.003), 100),
            ("imagenet100", {"image_size": 224, "augment": "none"}, (0.03, 0.03, 0.003), 100),
        ]
        if "ood" not in script or dataset == "tinyimagenet"
    ),
    ("shortcut --dataset cifar10", LG | {"image_size": 32, "tint": 1 / 3}, (0.1, 0.1, 0.003), 15, 1),
    ("shortcut --dataset celeba", LG | {"image_size": 96, "augment": "none"}, (0.1, 0.03, 1e-4), 15, 1),
    ("cl --dataset cifar10 --tasks 1", CL | {"image_size": 32}, (0.1, 0.05, 1e-3), 50, 1),
    ("cl --dataset tinyimagenet --tasks 1 --strategy derpp", CL | {"image_size": 64}, (0.1, 0.05, 1e-4), 100, 1),
    ("cl --dataset dn4il", CL | {"image_size": 64}, (0.1, 0.03, 1e-4), 100, 1),
    ("da --dataset aircraft", SEMI, (1e-3, 1e-3, 1e-4), 15, 1),
    ("da --dataset cars", SEMI, (1e-3, 1e-3, 1e-4), 15, 1),
    ("da --dataset cub", SEMI, (3e-4, 3e-4, 1e-4), 15, 1),
    ("da --dataset cifar100", CIFAR_SEMI | {"label_ratio": None, "labels_per_class": 4}, (1e-3, 1e-3, 1e-4), 15, 1),
    ("da --dataset officehome", DOMAINS | {"steps": 2500}, (1e-3, 1e-3, 1e-4), 15, 0.3),
    ("da --dataset domainnet", DOMAINS | {"steps": 50000}, (1e-3, 1e-3, 1e-4), 15, 0.3),
]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Resolved(Exception):
    pass


@pytest.fixture(scope="module")
def config_of(tmp_path_factory):
    """What a command would record of the model that it trains."""
    root, load = standins.write_standins(tmp_path_factory.mktemp("data")), cache(data.load)

    def stop(args, script, key, *rest):
        raise Resolved(key.config | {"changed": key.changed})

    def resolve(command):
        name, *flags = shlex.split(command)
        script = importlib.import_module(f"exp_{name}")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Resolved) as stopped:
            patch.setattr(start, "open_run", stop)
            patch.setattr(data, "load", load)
            script.main(["--preset", "paper", "--data", str(root), *flags])
        return stopped.value.args[0]

    return resolve


@pytest.mark.parametrize(("command", "shared", "rates", "weight", "lambda_s"), TABLE, ids=[row[0] for row in TABLE])
def test_the_published_recipes(config_of, command, shared, rates, weight, lambda_s):
    exlg = {"lr": rates[1], "lambda_align": weight, "alignment": "gram", "lm": MINILM, "descriptions": "detailed"}
    imlg = {"lr": rates[2], "optimizer": "adamw", "imlg": "block", "lm": MINILM}
    imlg["weight_decay"] = shared["weight_decay"] or 5e-4
    borlan = {"lambda_x": 1, "lambda_s": lambda_s, "concept_lm": "google-bert/bert-large-uncased", "pooling": "name"}
    methods = {"baseline": {}, "exlg": exlg, "imlg": imlg, "borlan": borlan, "exlg+borlan": exlg | borlan}
    methods["bridge"] = {"lambda_bridge": None}
    if not shared["pretrained"]:
        methods["bridge"] |= {"pretrained": True, "backbone": "resnet18.a1_in1k", "image_size": 224}
        methods["bridge"] |= {"lr": 0.01, "head_lr_scale": 10}
    for method, own in methods.items():
        config, expected = (
            config_of(f"{command} --method {method}"),
            shared | {"optimizer": "sgd", "lr": rates[0]} | own,
        )
        assert {key: config[key] for key in expected} == expected, method
        assert {f"--{name}".replace("_", "-") for name in config["changed"]} <= {*command.split(), "--source"}


@pytest.mark.parametrize(
    ("flags", "epochs", "lr"),
    [
        ("", 100, 0.1),
        ("--buffer 500", 100, 0.03),
        ("--buffer 500 --method exlg", 50, 0.05),
        ("--strategy sgd", 50, 0.1),
    ],
)
def test_plain_replay_on_tinyimagenet_has_the_released_codes_settings(config_of, flags, epochs, lr):
    config = config_of(f"cl --dataset tinyimagenet --tasks 1 {flags}")
    assert (config["epochs"], config["lr"]) == (epochs, lr)


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("cl --method imlg --weight-decay 0", ["weight_decay"]),
        ("cl --method imlg --weight-decay 5e-4", []),
        ("shortcut --tint 0.5 --lambda-s 9", ["tint"]),
        ("iid --optimizer adamw --lr 0.003", ["optimizer"]),
    ],
)
def test_a_flag_counts_as_a_change_only_if_it_makes_one(config_of, flags, changed):
    assert config_of(f"{flags} --dataset cifar10")["changed"] == changed


@pytest.mark.parametrize("script", ["ood --ood imagenet-r", "texture --stylizer fourier", "pgd"])
def test_an_edit_of_exp_iids_recipe_reaches_the_scripts_that_test_its_model(config_of, monkeypatch, script):
    monkeypatch.setitem(exp_iid.PAPER, "epochs", 7)
    assert config_of(f"{script} --dataset tinyimagenet")["epochs"] == 7


def shown(command, capsys):
    name, *flags = command.split()
    with pytest.raises(SystemExit) as stopped:
        importlib.import_module(f"exp_{name}").main([*flags, "--show-settings"])
    assert not stopped.value.code
    lines = capsys.readouterr().out.splitlines()
    return {line.split()[0]: " ".join(line.split()[1:]) for line in lines}


def test_show_settings_names_each_source_and_needs_no_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = shown("shortcut --method imlg --dataset celeba --preset small --batch-size 8", capsys)
    expected = {
        "weight_decay": "0.0005 paper",
        "augment": "none paper",
        "epochs": "15 preset",
        "lr": "0.001 preset",
        "optimizer": "adamw method",
        "imlg": "block method",
        "batch_size": "8 flag",
        "seed": "0 default",
    }
    assert {name: settings[name] for name in expected} == expected
    assert "lambda_align" not in settings and not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [row[0] for row in TABLE])
def test_show_settings_shows_what_a_run_records(config_of, capsys, command):
    config = config_of(f"{command} --method exlg+borlan")
    settings = shown(f"{command} --method exlg+borlan", capsys)
    for name in ("backbone", "image_size", "augment", "batch_size", "lr", "weight_decay", "lambda_align", "lambda_s"):
        assert settings[name].split()[0] == str(config[name])


def test_da_takes_epochs_in_place_of_its_recipes_steps(capsys):
    settings = shown("da --dataset cub --epochs 1", capsys)
    assert settings["epochs"] == "1 flag" and settings["steps"].startswith("None")


def test_the_optimiser_gets_the_settings_and_nothing_can_change_them(make_learner):
    trained = make_learner("--method imlg")[0]
    optimizer = make_optimizer(trained.args, trained)
    given = {key: optimizer.defaults[key] for key in ("lr", "betas", "eps", "weight_decay")}
    assert isinstance(optimizer, AdamW) and given == {
        "lr": 0.003,
        "betas": (0.9, 0.98),
        "eps": 1e-6,
        "weight_decay": 5e-4,
    }
    with pytest.raises(dataclasses.FrozenInstanceError):
        trained.args.lr = 1
