"""Sentence embeddings, concept Gaussians and ImLG's block, each against the source model run through transformers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub as hub
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from common.hub.files import SMALL_FILES, folder, hub_info
from common.hub.names import LMS, resolve_lm
from common.system.errors import UserError
from common.text import build_block, concept_gaussians, embed_descriptions, load_block
from common.text.concepts import prompts, tokenize
from tests.tiny_lms import FAMILIES, WIDTH, write_lm

BLOCK_FAMILIES = ["bert", "roberta", "clip", "llama"]
SENTENCES = ["A small furry pet with whiskers.", "A ship.", "A heavy road vehicle with a tall cab and large wheels."]
CALLS = {
    "sentences": lambda model: embed_descriptions(SENTENCES, model, permuted=True),
    "gaussians": lambda model: concept_gaussians(["cat", "dog"], model)[0],
    "block": lambda model: load_block(model, permuted=True).layers[0].up.weight,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    hub_info.cache_clear()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return {family: write_lm(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


def source_model(path):
    """The part of the model that reads text, as transformers itself loads it."""
    model = hf.AutoModel.from_pretrained(path, dtype=torch.float32).requires_grad_(False)
    return model.encoder if model.config.is_encoder_decoder else getattr(model, "text_model", model)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def first(output):
    return output[0] if isinstance(output, tuple) else output


def last_block(model, tokens):
    """The source model's last layer, with every token seeing every other and no rotation."""
    if model.config.model_type == "llama":
        shape = (1, tokens.shape[1], model.config.head_dim)
        no_mask = torch.zeros(1, 1, tokens.shape[1], tokens.shape[1])
        unrotated = torch.ones(shape), torch.zeros(shape)
        return model.norm(first(model.layers[-1](tokens, attention_mask=no_mask, position_embeddings=unrotated)))
    if model.config.model_type == "clip_text_model":
        return first(model.encoder.layers[-1](tokens, None))
    return first(model.encoder.layer[-1](tokens))


def test_short_names_resolve_and_others_pass_through():
    assert resolve_lm("minilm") == "sentence-transformers/all-MiniLM-L6-v2"
    assert resolve_lm("./minilm") == "./minilm"


# Sentence embeddings


def test_minilm_embeddings_are_the_normalised_token_mean():
    path = folder(LMS["minilm"], [*SMALL_FILES, "model.safetensors"])
    tokenizer, model = hf.AutoTokenizer.from_pretrained(path), source_model(path)
    means = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in SENTENCES]
    assert_close(embed_descriptions(SENTENCES), F.normalize(torch.cat(means)))


@pytest.mark.parametrize("family", ["bert", "roberta", "deberta", "t5", "mt5"])
def test_a_plain_encoder_is_mean_pooled(tiny, family):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(tiny[family]), source_model(tiny[family])
    means = [model(tokenizer(text, return_tensors="pt").input_ids).last_hidden_state.mean(1) for text in SENTENCES]
    assert_close(embed_descriptions(SENTENCES, tiny[family]), torch.cat(means))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_padding_does_not_change_a_decoders_embeddings(tiny, family):
    alone = [embed_descriptions([text], tiny[family]) for text in SENTENCES]
    assert_close(embed_descriptions(SENTENCES, tiny[family]), torch.cat(alone))


def clip_vectors(path, texts):
    batch = hf.AutoTokenizer.from_pretrained(path)(texts, padding=True, return_tensors="pt")
    return hf.CLIPModel.from_pretrained(path)(**batch, pixel_values=torch.zeros(1, 3, 8, 8)).text_embeds.detach()


def test_clip_embeddings_are_the_ones_it_compares_with_images(tiny):
    assert_close(F.normalize(embed_descriptions(SENTENCES, tiny["clip"])), clip_vectors(tiny["clip"], SENTENCES))


@pytest.mark.parametrize("family", ["bert", "clip"])
def test_lm_rand_changes_the_embeddings(tiny, family):
    real, permuted = (embed_descriptions(SENTENCES, tiny[family], permuted=flag) for flag in (False, True))
    assert F.cosine_similarity(real, permuted).max() < 0.9


# Concept Gaussians


def test_the_prompts_are_clips_80_made_into_sentences():
    texts = [f"{before}cat{after}" for before, after in prompts()]
    assert len(set(texts)) == 80
    assert sum(text.startswith("This is ") for text in texts) == 75
    assert {"This is a bad photo of a cat.", "This is the plastic cat.", "graffiti of a cat."} <= set(texts)


@pytest.mark.parametrize(
    "model", [LMS["bert-base"], "FacebookAI/roberta-base", "google-t5/t5-small", "openai-community/gpt2"]
)
def test_the_pooled_tokens_are_exactly_the_name(model):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder(model, SMALL_FILES))
    for name in ["cat", "aircraft carrier", "black-footed albatross", "crème brûlée", "photo", "a", "F/A-18", "éclair"]:
        own = tokenizer(f" {name}", add_special_tokens=False).input_ids
        for (before, _), (ids, pooled) in zip(prompts(), tokenize([name], tokenizer, "name"), strict=True):
            start = len(tokenizer(before.strip(), add_special_tokens=False).input_ids) + bool(tokenizer.cls_token)
            assert [i for i, flag in enumerate(pooled) if flag] == list(range(start, start + len(own))), (before, name)
            assert ids[start : start + len(own)] == own


@pytest.mark.parametrize("family", FAMILIES)
def test_gaussians_match_one_prompt_at_a_time(tiny, family):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(tiny[family]), source_model(tiny[family])
    vectors = []
    for before, after in prompts():  # The tiny tokenizers give each letter a token, so the name is counted off.
        ids = tokenizer(f"{before}heron{after}", return_tensors="pt").input_ids
        letters = [token.replace("##", "").replace("</w>", "") for token in tokenizer.convert_ids_to_tokens(ids[0])]
        start = next(i for i in range(len(letters)) if letters[i : i + 5] == list("heron"))
        own = slice(start - (letters[start - 1] == "▁"), start + 5)  # SentencePiece opens a word with this mark.
        vectors.append(F.normalize(model(ids).last_hidden_state[0, own].mean(0), dim=0))
    vectors = torch.stack(vectors)
    mean, var = concept_gaussians(["ox", "heron", "sea lion"], tiny[family])
    assert_close(mean[1], vectors.mean(0))
    assert_close(var[1], (vectors - vectors.mean(0)).square().sum(0) / 79, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    ("family", "pooling", "suffix", "position"),
    [("bert", "cls", "", 0), ("bert", "eos", "", -1), ("t5", "eos", "", -1), ("gpt2", "eos", "<|endoftext|>", -1)],
)
def test_special_token_pooling(tiny, family, pooling, suffix, position):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(tiny[family]), source_model(tiny[family])
    batches = [tokenizer(f"{before}cat{after}{suffix}", return_tensors="pt").input_ids for before, after in prompts()]
    vectors = F.normalize(torch.cat([model(ids).last_hidden_state[:, position] for ids in batches]))
    assert_close(concept_gaussians(["cat"], tiny[family], pooling=pooling)[0][0], vectors.mean(0))


def test_clips_eos_pooling_is_its_sentence_vector(tiny):
    vectors = clip_vectors(tiny["clip"], [f"{before}cat{after}" for before, after in prompts()])
    assert_close(concept_gaussians(["cat"], tiny["clip"], pooling="eos")[0][0], vectors.mean(0))


def test_names_outside_the_vocabulary_are_reported(tiny, capsys):
    concept_gaussians(["cat", "猫", "犬"], tiny["bert"])
    assert "cannot read all of 猫, 犬:" in capsys.readouterr().err


def test_folder_names_are_read_as_words(tiny):
    mean, _ = concept_gaussians(["001.Sea_lion", "Sea lion", "cafe\u0301", "caf\u00e9"], tiny["gpt2"])
    assert_close(mean[0::2], mean[1::2])


@pytest.mark.parametrize(
    ("names", "pooling", "message"),
    [
        (["cat", " _ "], "name", "class 1 has an empty name"),
        ("cat", "name", "a list"),
        (["cat"], "max", "name, cls, eos"),
        (["cat"], "cls", "no .cls. token"),
        (["x" * 2000], "name", "too many"),
    ],
)
def test_bad_concepts_are_refused(tiny, names, pooling, message):
    with pytest.raises(UserError, match=message):
        concept_gaussians(names, tiny["gpt2"], pooling=pooling)


# ImLG's block


@pytest.mark.parametrize("model", [*BLOCK_FAMILIES, LMS["minilm"], "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_block_is_the_source_models_last_layer(tiny, model):
    model = tiny.get(model, model)
    block = load_block(model).train()
    tokens = randn(2, 5, block.width)
    assert_close(block(tokens), last_block(source_model(folder(model, [])), tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_the_whole_variant_is_the_source_model_on_one_token(tiny, family):
    block, model = load_block(tiny[family], whole=True).eval(), source_model(tiny[family])
    ids = torch.arange(5, 8)[:, None]
    tokens = (model.embeddings.token_embedding if family == "clip" else model.get_input_embeddings())(ids)
    assert_close(block(tokens), model(ids).last_hidden_state)
    with pytest.raises(ValueError, match="one token"):
        block(randn(1, 2, WIDTH))


def test_the_whole_variant_drops_out_as_the_source_model_does(tiny):
    block, model = load_block(tiny["bert"], whole=True).train(), source_model(tiny["bert"]).train()
    tokens = randn(1, 1, WIDTH).expand(20000, 1, WIDTH)
    torch.manual_seed(0)
    ours, theirs = block(tokens).std(0), model(inputs_embeds=tokens).last_hidden_state.std(0)
    assert_close(ours, theirs, rtol=0.05, atol=0)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_the_block_is_frozen_passes_gradients_and_round_trips(tiny, tmp_path, family, whole):
    block = load_block(tiny[family], whole=whole).eval()
    tokens = randn(3, 1 if whole else 4, WIDTH).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = block(tokens.bfloat16())
    assert_close(mixed, block(tokens), rtol=0.05, atol=0.1)
    mixed.square().sum().backward()
    assert tokens.grad.abs().min() > 0
    assert all(weight.grad is None for weight in block.parameters())

    save_file(block.state_dict(), tmp_path / "block.safetensors")
    rebuilt = build_block(json.loads(json.dumps(block.spec))).eval()
    rebuilt.load_state_dict(load_file(tmp_path / "block.safetensors"))
    assert not any(weight.requires_grad for weight in rebuilt.parameters())
    assert torch.equal(rebuilt(tokens), block(tokens))


def test_the_block_compiles_as_one_graph(tiny):
    block, tokens = load_block(tiny["llama"]), randn(2, 3, WIDTH)
    assert_close(torch.compile(block, fullgraph=True, backend="eager")(tokens), block(tokens))


def test_lm_rand_shuffles_within_each_tensor(tiny):
    real, permuted = (load_block(tiny["bert"], permuted=flag).state_dict() for flag in (False, True))
    for name in real:
        assert not torch.equal(real[name], permuted[name])
        assert torch.equal(real[name].flatten().sort().values, permuted[name].flatten().sort().values)


# Checkpoints as they ship, and the cache


def copy_of(model, tmp_path):
    path = Path(shutil.copytree(model, tmp_path / "model"))
    return path, load_file(path / "model.safetensors")


@every_call
def test_an_early_bert_checkpoint_gives_the_same_result(tiny, tmp_path, call):
    path, weights = copy_of(tiny["bert"], tmp_path)
    early = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in weights.items()}
    torch.save(early, path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    vocab = hf.AutoTokenizer.from_pretrained(path).get_vocab()
    (path / "vocab.txt").write_text("\n".join(sorted(vocab, key=vocab.get)))
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (path / name).unlink()
    assert_close(call(str(path)), call(tiny["bert"]))


def test_a_sentencepiece_file_is_tokenizer_enough(tiny, tmp_path):
    import sentencepiece

    path, _ = copy_of(tiny["mt5"], tmp_path)
    (path / "tokenizer.json").unlink()
    (path / "tokenizer_config.json").write_text('{"extra_ids": 0}')
    texts = (f"{before}{name}{after}" for before, after in prompts() for name in ("cat", "dog"))
    options = {"vocab_size": 60, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_prefix=path / "spiece", **options)
    mean, _ = concept_gaussians(["cat", "dog"], str(path))
    assert not torch.allclose(mean[0], mean[1], atol=0.01)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@every_call
@pytest.mark.parametrize("fault", ["no config", "no weights", "cut short", "lacks a tensor", "pickled code"])
def test_a_broken_folder_is_named(tiny, tmp_path, call, fault):
    path, weights = copy_of(tiny["bert"], tmp_path)
    (path / ("config.json" if fault == "no config" else "model.safetensors")).unlink()
    if fault == "cut short":
        (path / "model.safetensors").write_bytes(Path(tiny["bert"], "model.safetensors").read_bytes()[:-100])
    if fault == "lacks a tensor":
        save_file({key: value for key, value in weights.items() if ".1.output" not in key}, path / "model.safetensors")
    if fault == "pickled code":
        torch.save({"weight": RunsCode(tmp_path / "ran")}, path / "pytorch_model.bin")
    with pytest.raises(UserError, match=str(path)):
        call(str(path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["bert", "clip", "t5", "gpt2"])
def test_a_folder_with_no_tokenizer_is_refused(tiny, tmp_path, family):
    path = shutil.copytree(tiny[family], tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match="tokenizer"):
        embed_descriptions(SENTENCES, str(path))


@every_call
def test_a_cold_cache_neither_reads_nor_moves_the_random_state(tiny, tmp_path, monkeypatch, call):
    results = []
    for seed in (1, 2):
        monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / str(seed)))
        state = torch.manual_seed(seed).get_state()
        results.append(call(tiny["bert"]))
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*results)


@every_call
def test_a_changed_folder_is_not_served_from_the_cache(tmp_path, call):
    before = call(write_lm("bert", tmp_path / "model", seed=0))
    assert not torch.allclose(before, call(write_lm("bert", tmp_path / "model", seed=1)))


def test_a_warm_cache_needs_no_network_model_or_heavy_import(tmp_path):
    calls = "embed_descriptions(['a']), concept_gaussians(['a'], 'minilm'), load_block('minilm')"
    eval(calls)
    heavy = {"transformers", "sentence_transformers", "open_clip", "timm", "sklearn", "matplotlib", "huggingface_hub"}
    script = f"import sys; from common.text import *; {calls}; sys.exit(' '.join({heavy} & set(sys.modules)) or 0)"
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", script], env=env, cwd=Path(__file__).parents[2], check=True)


def test_a_damaged_cache_file_with_no_checksum_is_named(tiny, tmp_path):
    load_block(tiny["bert"])
    (path,) = tmp_path.glob("cache/text/*.safetensors")
    path.write_bytes(b"damaged")
    path.with_name(f"{path.name}.sum").unlink()
    with pytest.raises(UserError, match=f"{path.name} is damaged"):
        load_block(tiny["bert"])


# The hub


def serve(monkeypatch, source, snapshot, size=1):
    """Stand in for the hub: `source` is the repository, and downloads land in `snapshot`."""
    snapshot.mkdir()
    files = [SimpleNamespace(rfilename=name, size=size) for name in os.listdir(source)]

    def download(model, allow_patterns, local_files_only):
        for name in allow_patterns:
            shutil.copy(Path(source, name), snapshot)
        return snapshot

    monkeypatch.setattr(hub, "model_info", lambda *args, **kwargs: SimpleNamespace(siblings=files, sha="0" * 40))
    monkeypatch.setattr(hub, "snapshot_download", download)


def test_only_the_last_blocks_shards_are_downloaded(tiny, tmp_path, monkeypatch):
    source = write_lm("llama", tmp_path / "source", max_shard_size="4KB")
    serve(monkeypatch, source, tmp_path / "snapshot")
    assert_close(load_block("some/llama").state_dict(), load_block(tiny["llama"]).state_dict())
    shards = json.loads(Path(source, "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for key, file in shards.items() if key.startswith(("model.layers.1.", "model.norm."))}
    assert {path.name for path in tmp_path.glob("snapshot/*.safetensors")} == needed < set(shards.values())


def test_a_large_download_says_its_size_first(tiny, tmp_path, monkeypatch, capsys):
    serve(monkeypatch, tiny["bert"], tmp_path / "snapshot", size=813_000_000)
    monkeypatch.setattr(hub, "snapshot_download", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        folder("some/model", ["model.safetensors"])
    assert "downloading 813 MB" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["deberta", "t5", "gpt2"])
def test_a_family_with_no_block_is_refused_from_its_config(tiny, tmp_path, monkeypatch, family):
    serve(monkeypatch, tiny[family], tmp_path / "snapshot")
    with pytest.raises(UserError, match=f"model type {family}.*BERT, RoBERTa, CLIP or Llama"):
        load_block("some/model")
    assert os.listdir(tmp_path / "snapshot") == ["config.json"]


@every_call
def test_an_unreachable_hub_names_the_model_and_the_remedy(monkeypatch, call):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"cannot download the model never/downloaded.*local folder"):
        call("never/downloaded")


def test_earlier_downloads_serve_when_the_hub_is_unreachable(tmp_path, monkeypatch):
    online = embed_descriptions(SENTENCES)
    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cold"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    hub_info.cache_clear()  # A later command has no listing from the hub.
    assert_close(embed_descriptions(SENTENCES), online)


@pytest.mark.parametrize(
    ("error", "message"),
    [("GatedRepoError", "gated.*hf auth login"), ("RepositoryNotFoundError", "not a folder or a public hub id")],
)
def test_a_gated_or_unknown_model_names_the_remedy(monkeypatch, error, message):
    refusal = getattr(hub.errors, error)("refused", response=Mock(headers={}))
    monkeypatch.setattr(hub, "model_info", Mock(side_effect=refusal))
    with pytest.raises(UserError, match=f"some/model.*{message}"):
        load_block("some/model")


@pytest.mark.parametrize(
    ("error", "shown"), [(Exception("connection reset"), UserError), (OSError(28, "No space left on device"), OSError)]
)
def test_a_broken_download_is_told_from_a_full_disk(tiny, tmp_path, monkeypatch, error, shown):
    serve(monkeypatch, tiny["bert"], tmp_path / "snapshot")
    monkeypatch.setattr(hub, "snapshot_download", Mock(side_effect=error))
    with pytest.raises(shown):
        load_block("some/model")


def test_a_mistyped_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        load_block(str(tmp_path / "missing"))


@every_call
@pytest.mark.parametrize("mark", ["config", "weights"])
def test_a_quantised_model_is_refused(tiny, tmp_path, call, mark):
    model = Path(shutil.copytree(tiny["llama"], tmp_path / "model"))
    if mark == "config":
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    else:
        weights = load_file(model / "model.safetensors")
        small = {name: weight.to(torch.float8_e4m3fn) for name, weight in weights.items() if "proj" in name}
        save_file(weights | small, model / "model.safetensors")
    with pytest.raises(UserError, match="model is quantised"):
        call(str(model))


@every_call
@pytest.mark.parametrize("config", [None, {"model_type": "model2vec"}])
def test_static_embeddings_are_refused_as_such(tmp_path, call, config):
    modules = [{"path": "", "type": "sentence_transformers.models.StaticEmbedding"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="built on a StaticEmbedding"):
        call(str(tmp_path))
