"""A pre-norm transformer without biases."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from onward.errors import InputError
from onward.recipes.language import settings

_INITIAL_STD = 0.02


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    width: int
    context: int
    dropout: float = 0.0

    @classmethod
    def from_config(cls, config: Any) -> Self:
        layers, heads, width, context = (
            settings.whole(config, f"model.{key}")
            for key in ("layers", "heads", "width", "context")
        )
        if width % heads:
            raise InputError(f"model.width ({width}) must be a multiple of model.heads ({heads}).")
        return cls(layers, heads, width, context, settings.number(config, "model.dropout", below=1))


def embedding(count: int, width: int) -> nn.Embedding:
    table = nn.Embedding(count, width)
    nn.init.normal_(table.weight, std=_INITIAL_STD)
    return table


def _linear(inputs: int, outputs: int, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class Block(nn.Module):
    """Self-attention, then a two-layer perceptron, on [batch, length, width]."""

    def __init__(self, shape: Shape, *, causal: bool) -> None:
        super().__init__()
        width, self.heads, self.causal = shape.width, shape.heads, causal
        # All branches add to one stream, whose variance shouldn't grow with the depth.
        branch_std = _INITIAL_STD / math.sqrt(2 * shape.layers)
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = _linear(width, 3 * width, _INITIAL_STD)
        self.merge = _linear(width, width, branch_std)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.up = _linear(width, 4 * width, _INITIAL_STD)
        self.down = _linear(4 * width, width, branch_std)
        self.dropout = shape.dropout

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        dropout = self.dropout if self.training else 0.0
        heard = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=self.causal
        )
        x = x + F.dropout(self.merge(heard.transpose(1, 2).flatten(2)), dropout)
        change: Tensor = self.down(F.gelu(self.up(self.mlp_norm(x))))
        return x + F.dropout(change, dropout)
