"""ImLG's frozen transformer block in plain torch, so a stored model opens without transformers.

The parameter names and the keys of `spec` are part of every stored ImLG model: keep them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}


def make_norm(spec: dict[str, Any]) -> nn.Module:
    return (nn.RMSNorm if spec["family"] == "llama" else nn.LayerNorm)(spec["width"], eps=spec["eps"])


class Layer(nn.Module):
    """Attention, then an MLP. BERT normalises after each; CLIP and Llama before, and Llama gates its MLP."""

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__()
        self.spec = spec
        width = spec["width"]
        head = spec["head_width"]
        hidden = spec["hidden"]
        bias = spec["family"] != "llama"
        self.query = nn.Linear(width, spec["heads"] * head, bias)
        self.key = nn.Linear(width, spec["kv_heads"] * head, bias)
        self.value = nn.Linear(width, spec["kv_heads"] * head, bias)
        self.out = nn.Linear(spec["heads"] * head, width, bias)
        self.gate = nn.Linear(width, hidden, bias) if spec["family"] == "llama" else None
        self.up = nn.Linear(width, hidden, bias)
        self.down = nn.Linear(hidden, width, bias)
        self.attention_norm = make_norm(spec)
        self.mlp_norm = make_norm(spec)
        self.dropout = nn.Dropout(spec["dropout"])

    def attention(self, x: Tensor) -> Tensor:
        q, k, v = (
            linear(x).unflatten(2, (-1, self.spec["head_width"])).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        dropout = self.spec["attention_dropout"] if self.training else 0.0
        grouped = self.spec["kv_heads"] != self.spec["heads"]
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, enable_gqa=grouped)
        return self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))

    def mlp(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.spec["activation"]]
        hidden = activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x)
        return self.dropout(self.down(hidden))

    def forward(self, x: Tensor) -> Tensor:
        if self.spec["family"] == "bert":
            x = self.attention_norm(x + self.attention(x))
            return self.mlp_norm(x + self.mlp(x))
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class LMBlock(nn.Module):
    """Tokens [N, T, E] to [N, T, E] through frozen layers, with no causal mask and no position encoding.

    With `spec["whole"]` it is the whole LM over one token (T = 1), at the first position and with the LM's dropout.
    """

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__()
        self.spec = spec
        self.width: int = spec["width"]
        family = spec["family"]
        whole = spec["whole"]
        self.position = nn.Parameter(torch.empty(self.width)) if whole and family != "llama" else None
        self.input_norm = make_norm(spec) if whole and family == "bert" else nn.Identity()
        self.dropout = nn.Dropout(spec["dropout"])
        self.layers = nn.Sequential(*(Layer(spec) for _ in range(spec["depth"])))
        self.final_norm = make_norm(spec) if family == "llama" or (whole and family == "clip") else nn.Identity()
        self.requires_grad_(False)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.spec["whole"] and tokens.shape[1] != 1:
            raise ValueError(f"the whole-LM variant takes one token an image, not {tokens.shape[1]}")
        x = tokens.to(next(self.parameters()).dtype)  # Under autocast, the residual stream stays in float32.
        if self.position is not None:
            x = x + self.position
        return self.final_norm(self.layers(self.dropout(self.input_norm(x))))


def build_block(spec: dict[str, Any]) -> LMBlock:
    """A block with uninitialised weights, ready for `load_state_dict`. Draws no random numbers."""
    with torch.device("meta"):
        block = LMBlock(spec)
    return block.to_empty(device="cpu")
