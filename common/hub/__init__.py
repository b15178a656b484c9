"""Pretrained models from the Hugging Face hub, or from a folder: their short names and their files."""
