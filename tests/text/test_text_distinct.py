"""Different classes whose text a language model cannot tell apart."""

import pytest
import standins
import torch
from tiny_backbones import write_backbone
from tiny_lms import write_lm

from common import embed_descriptions
from common.text.distinct import equal_rows


def test_equal_rows_are_found_at_any_length():
    rows = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    rows[40], rows[7], rows[9] = 2 * rows[3], rows[20], rows[20]
    assert equal_rows(rows) == [[3, 40], [7, 9, 20]]


@pytest.mark.parametrize("method", ["exlg", "borlan", "bridge --freeze"])
def test_every_method_names_classes_in_a_script_that_its_model_lacks(experiment, tmp_path, capsys, method):
    standins.write_class_folders(tmp_path / "photos", ["狗", "鸟", "cat"], count=3)
    experiment(f"iid --preset small --epochs 1 --image-size 32 --method {method} --dataset", tmp_path / "photos")
    assert "'狗' = '鸟'" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["bert", "clip", "siglip"])
def test_the_end_of_a_long_description_counts(family, tmp_path, capsys):
    if family == "siglip":
        write_backbone(family, tmp_path)
    else:
        write_lm(family, tmp_path)
    half = " ".join(["fur"] * {"bert": 100, "clip": 50, "siglip": 12}[family])  # a letter is a token
    cat, dog, piece = embed_descriptions([f"{half} {half}", f"{half} {half[:-3]}dog", half], str(tmp_path))
    torch.testing.assert_close(cat, piece)
    assert not torch.allclose(cat, dog, atol=1e-5) and "2 texts are too long" in capsys.readouterr().err
