"""Seeded batches for the loss tests, and the comparison with float64 definitions of their own."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from common.losses import TAU, LanguageLoss, build, reference

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
UPSTREAM = (3.0, -0.5)  # each loss's weight in the sum that is differentiated: never 1
ROUNDED = 2**-7 if build.has_bfloat16() else 2e-5  # the tolerance of the op with bfloat16 inputs on this CPU
SCALES = {  # the rows' factors, in turn
    "1e-30": [1e-30],
    "1e-20": [1e-20],
    "1e-12": [1e-12],
    "1e12": [1e12],
    "1e30": [1e30],
    "mixed": [1, 1e-12, 1e-25, 1e3, 30],
}


def unit(x):
    return F.normalize(x, eps=1e-300)


def kept_rows(x, labels):
    """Those that are not ignored, with no gradient for the all-zero ones."""
    x, labels = x[labels != -100], labels[labels != -100]
    return torch.where(x.any(1, keepdim=True), x, 0), labels


def exact_alignment(features, labels, text, form="gram"):
    """From the N x N matrices, at any N."""
    features, labels = kept_rows(features, labels)
    g, t = (unit(x @ x.T) if form == "gram" else unit(x) @ unit(x).T for x in (features, text.double()[labels]))
    return (g - t).square().sum() / max(1, len(labels)) ** 2


def exact_gaussian(embeddings, labels, mean, var, tau=TAU):
    embeddings, labels = kept_rows(embeddings, labels)
    z, mean = tau * unit(embeddings), mean.double()
    logits = z @ mean.T + z.square() @ var.double().T / 2
    return (logits.logsumexp(1).sum() - (z * mean[labels]).sum()) / max(1, len(labels))


def exact_mixed_alignment(features, probabilities, text, form="gram"):
    return exact_alignment(features, torch.arange(len(features)), probabilities.double() @ text.double(), form)


def exact_mixed_gaussian(embeddings, probabilities, mean, var):
    """Each row's loss as a member of each class, weighted."""
    total = 0 * embeddings.sum()
    for row, weights in zip(embeddings, probabilities):
        for label in weights.nonzero():
            total = total + weights[label[0]] * exact_gaussian(row[None], label, mean, var)
    return total / max(1, len(embeddings))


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
        alignment = exact_mixed_alignment if self.text_rows.is_floating_point() else exact_alignment
        gaussian = exact_mixed_gaussian if self.labels.is_floating_point() else exact_gaussian
        return batch.run(
            lambda features, embeddings, labels, text_rows: (
                alignment(features, text_rows, batch.text, self.form),
                gaussian(embeddings, labels, batch.mean, batch.var),
            )
        )

    def with_unused_text(self):
        return replace(self, text=torch.cat([self.text, self.text[:1] * 1e30, self.text[:1] * torch.nan]))

    def mixed(self):
        """With probabilities for labels, as mixup makes them. The first row's sum to a half."""

        def mix(labels, table):
            own = F.one_hot(labels, len(table)).float()
            share = torch.linspace(0, 1, len(labels))[:, None]
            mixed = share * own + (1 - share) * own.roll(1, 0)
            mixed[:1] /= 2
            return mixed

        return replace(self, labels=mix(self.labels, self.mean), text_rows=mix(self.text_rows, self.text))


def make_batch(rows=21, width=36, text_width=20, classes=7, form="gram", dtype=torch.float32, holes=False):
    """With `holes`, a fifth of the rows are ignored and hold NaN, and a tenth are all zeros.

    The GPU's two-launch path needs widths that are multiples of four.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(rows + width + classes)
        batch = Batch(
            features=(torch.randn(rows, width) + 0.3).to(dtype),
            embeddings=torch.randn(rows, text_width).to(dtype),
            labels=torch.randint(classes, (rows,)),
            text_rows=torch.randint(classes + 2, (rows,)),
            text=torch.randn(classes + 2, text_width + 4) + 0.3,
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


def assert_scale_is_harmless(batch, scales, run):
    """Scale the rows of the inputs and the text. Each gradient is compared at its own row's scale."""

    def factors(x):
        return torch.tensor(scales, dtype=torch.float32)[torch.arange(len(x)) % len(scales), None]

    tensors = {name: getattr(batch, name) for name in ("features", "embeddings", "text")}
    batch = replace(batch, **{name: (x * factors(x)).to(x.dtype) for name, x in tensors.items()})
    found, expected = ([*x[:2], *(g * factors(g) for g in x[2:])] for x in (run(batch), batch.expected()))
    assert_matches(found, expected, max(2e-5, torch.finfo(batch.features.dtype).eps))
