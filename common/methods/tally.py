"""The sums of the loss's terms over an epoch, for the log. They stay on the device, so that no step waits."""

import torch
from torch import Tensor


class Tally:
    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, name: str, value: Tensor) -> Tensor:
        """Returns `value`, so that a term of a loss can be named where it is used."""
        if name not in self.sums:
            self.sums[name] = torch.zeros((), device=value.device)
        self.sums[name].add_(value.detach())
        return value

    def count(self, logits: Tensor, labels: Tensor) -> None:
        """For `train_accuracy`. Labels that are probabilities count as their likeliest class."""
        is_right = logits.argmax(1) == (labels if labels.ndim == 1 else labels.argmax(1))
        self.add("right", is_right.sum())
        self.add("images", is_right.new_full((), len(labels), dtype=torch.float32))

    def read(self) -> dict[str, float]:
        return {name: total.item() for name, total in self.sums.items()}

    def restore(self, sums: dict[str, float], device: torch.device) -> None:
        self.sums = {name: torch.tensor(total, device=device) for name, total in sums.items()}

    def take_means(self, steps: int) -> dict[str, float]:
        """Each term's mean over the epoch's `steps`, and the accuracy. The sums start again, in place."""
        sums = self.read()
        for total in self.sums.values():
            total.zero_()
        right = sums.pop("right", 0)
        images = sums.pop("images", 0)
        means = {name: total / steps for name, total in sums.items()}
        return means | {"train_accuracy": 100 * right / images} if images else means
