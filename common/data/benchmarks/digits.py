"""scikit-learn's 1,797 handwritten digits, and three domains derived from them. Nothing is downloaded."""

from pathlib import Path

import numpy as np
import torch

from ..dataset import TEST_FRACTION, Dataset, Domain
from ..images import from_pixels, stratified

CLASSES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DOMAINS = ("plain", "coloured", "rotated", "noisy")


def digits(root: Path, skip_unreadable: bool) -> Dataset:
    from scipy.ndimage import rotate
    from sklearn.datasets import load_digits

    values, labels = load_digits(return_X_y=True)
    ink = values.reshape(-1, 1, 8, 8).repeat(3, axis=1) / 16
    random = np.random.RandomState(0)  # its stream is the same in every NumPy version
    pen = random.uniform(0.5, 1, (len(ink), 3, 1, 1))
    paper = random.uniform(0, 0.4, (len(ink), 3, 1, 1))
    looks = {
        "plain": ink,
        "coloured": ink * pen + (1 - ink) * paper,
        "rotated": rotate(ink, 20, axes=(2, 3), reshape=False, order=1, mode="grid-constant"),
        "noisy": ink + random.normal(0, 0.3, ink.shape),
    }
    is_test = stratified(torch.tensor(labels), TEST_FRACTION, seed=0)
    domains = {}
    for name in DOMAINS:
        whole = from_pixels((looks[name].clip(0, 1) * 255).round().astype(np.uint8), labels)
        domains[name] = Domain(whole.take(~is_test), whole.take(is_test), whole, official_split=True)
    return Dataset(list(CLASSES), domains["plain"].train, domains["plain"].test, "scikit-learn", domains=domains)
