"""`langguide describe`, and the answers that it asks for."""

import json
from pathlib import Path

import pytest

from common.commands import describe as command
from common.system.errors import UserError
from common.text import describe
from common.tools.describe import whole_sentences

CLASSES = ["cat", "dog", "guinea_pig"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, photos):
    monkeypatch.chdir(tmp_path)
    photos(Path("photos"), numbers=range(2))


@pytest.mark.parametrize("name", ["answer.txt", "answer.json", "answer.md"])
@pytest.mark.parametrize("form", ["{}", "Here you go!\n\n```json\n{}\n```\nAsk for {more}."])
def test_a_chat_models_answer_is_read_unchanged(capsys, name, form):
    command.main(["photos"])
    prompt = capsys.readouterr().out
    filled = prompt[prompt.index("{") :].replace('""', '"It has fur."')
    Path(name).write_text(form.replace("{}", filled))
    assert describe("photos", CLASSES, None, name) == [["It has fur."]] * 3


def test_a_file_may_describe_only_some_classes(capsys):
    Path("some.csv").write_text("class,description\ndog,It barks.\n")
    assert describe("photos", CLASSES, None, "some.csv") == [["cat"], ["It barks."], ["guinea_pig"]]
    assert "'cat', 'guinea_pig'" in capsys.readouterr().err


def test_a_real_chat_model_writes_a_marked_file_beside_the_users_own(capsys, monkeypatch):
    monkeypatch.setattr("common.tools.describe.MOST_TOKENS", 12)
    Path("descriptions.json").write_text("mine")
    command.main(["photos", "--lm", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    file = capsys.readouterr().out.strip()
    assert (
        Path("descriptions.json").read_text() == "mine"
        and "Model-written" in json.loads(Path(file).read_text())["credit"]
    )
    assert all(len(sentence.split()) > 3 for (sentence,) in describe("photos", CLASSES, None, file))


def test_a_model_that_cannot_chat_is_refused():
    with pytest.raises(UserError, match="not a chat model"):
        command.main(["photos", "--lm", "minilm"])


def test_a_sentence_that_was_cut_short_is_dropped():
    assert whole_sentences("It is 1.5 m\n long. It has a") == "It is 1.5 m long."
