"""Seeded batches for the loss tests, and the comparison with the float64 definition."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from common import reference
from common.losses import TAU, LanguageLoss

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
UPSTREAM = (3.0, -0.5)  # each loss's weight in the sum that is differentiated: never 1


@dataclass
class Batch:
    features: torch.Tensor
    embeddings: torch.Tensor
    labels: torch.Tensor
    text_rows: torch.Tensor
    text: torch.Tensor
    mean: torch.Tensor
    var: torch.Tensor
    form: str

    def to(self, device):
        return replace(self, **{name: x.to(device) for name, x in vars(self).items() if name != "form"})

    def module(self, backend):
        return LanguageLoss(self.text, self.mean, self.var, backend, normalize=self.form)

    def run(self, losses):
        """The two losses, and the gradients by features and embeddings."""
        inputs = self.features.detach().requires_grad_(), self.embeddings.detach().requires_grad_()
        values = losses(*inputs, self.labels, self.text_rows)
        total = UPSTREAM[0] * values[0] + UPSTREAM[1] * values[1]
        return [x.detach().cpu() for x in (*values, *torch.autograd.grad(total, inputs))]

    def expected(self):
        batch = self.to("cpu")
        batch = replace(batch, features=batch.features.double(), embeddings=batch.embeddings.double())
        return batch.run(
            lambda features, embeddings, labels, text_rows: (
                reference.alignment_loss(features, text_rows, batch.text, self.form),
                reference.gaussian_loss(embeddings, labels, batch.mean, batch.var, TAU),
            )
        )


def make_batch(rows=21, width=37, text_width=19, classes=7, form="gram", dtype=torch.float32, holes=False):
    """With `holes`, a fifth of the rows are ignored and hold NaN, and a tenth are all zeros."""
    with torch.random.fork_rng([]):
        torch.manual_seed(rows + width + classes)
        batch = Batch(
            features=(torch.randn(rows, width) + 0.3).to(dtype),
            embeddings=torch.randn(rows, text_width).to(dtype),
            labels=torch.randint(classes, (rows,)),
            text_rows=torch.randint(classes + 2, (rows,)),
            text=torch.randn(classes + 2, text_width + 1) + 0.3,
            mean=0.9 * F.normalize(torch.randn(classes, text_width)),
            var=torch.rand(classes, text_width) / (4 * text_width),
            form=form,
        )
        for inputs, labels in [(batch.features, batch.text_rows), (batch.embeddings, batch.labels)] * holes:
            draw = torch.rand(rows)
            inputs[draw < 0.2], labels[draw < 0.2] = torch.nan, reference.IGNORE
            inputs[draw > 0.9] = 0
    return batch


def assert_matches(results, expected, tolerance=2e-5):
    """Each result to within `tolerance` of its largest value, beyond the rounding to its own type."""
    for name, got, want in zip(["alignment", "gaussian", "by features", "by embeddings"], results, expected):
        scale = float(want.nan_to_num(0).abs().max()) if want.numel() else 0
        floor = 1e-5 if scale < 1e-9 else 0  # a result that is zero by cancellation has no scale of its own
        step = torch.finfo(got.dtype)
        torch.testing.assert_close(
            got.double(),
            want.double(),
            rtol=step.eps,
            atol=tolerance * scale + floor + step.smallest_normal * step.eps,
            equal_nan=True,
            msg=lambda message, name=name: f"{name}: {message}",
        )
