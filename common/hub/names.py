"""Short names for the two papers' language models. Imports nothing, so flags and the report stay quick."""

LMS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilroberta": "sentence-transformers/all-distilroberta-v1",
    "codebert": "microsoft/codebert-base",
    "clip": "openai/clip-vit-base-patch32",
    "clip-h": "laion/CLIP-ViT-H-14-laion2B-s32B-b79K",
    "llama": "meta-llama/Meta-Llama-3-8B",
    "bert-small": "google/bert_uncased_L-4_H-512_A-8",
    "bert-base": "google-bert/bert-base-uncased",
    "bert-large": "google-bert/bert-large-uncased",
    "deberta-large": "microsoft/deberta-large",
    "t5-large": "google-t5/t5-large",
    "mt5-large": "google/mt5-large",
    "gpt2-large": "openai-community/gpt2-large",
}


def resolve_lm(name: str) -> str:
    """The hub id behind a short name; a hub id or a local folder comes back unchanged."""
    return LMS.get(name, name)
