"""GPT-2's architecture, at any size."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.recompute = heads, False
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feed_norm = nn.LayerNorm(width)
        self.feed_in = nn.Linear(width, 4 * width)
        self.feed_out = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self._compute, x, use_reentrant=False) if self.recompute else self._compute(x)

    def _compute(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_out(F.gelu(self.feed_in(self.feed_norm(x)))))


class GPT(nn.Module):
    def __init__(
        self, vocabulary: int, context: int, layers: int, width: int, heads: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for name, parameter in self.named_parameters():
            self._initialize(name, parameter)

    def initial_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The values that the constructor draws, one tensor at a time, for a model on the meta device."""
        for name, embedding in ("tokens", self.tokens), ("positions", self.positions):
            yield from nn.Embedding(*embedding.weight.shape).named_parameters(name)
        width = self.tokens.embedding_dim
        for number in range(len(self.blocks)):
            yield from Block(width, heads=1, dropout=0.0).named_parameters(f"blocks.{number}")
        yield from nn.LayerNorm(width).named_parameters("norm")
        for name, parameter in self.named_parameters():
            if name.endswith("bias") or parameter.dim() == 2:
                yield name, self._initialize(name, torch.empty(parameter.shape))

    def _initialize(self, name: str, tensor: Tensor) -> Tensor:
        width = self.tokens.embedding_dim
        std = 0.02 * math.sqrt(768 / width)  # GPT-2's 0.02 at width 768, and larger for narrower models
        if name.endswith("bias"):
            nn.init.zeros_(tensor)
        elif name.endswith("_out.weight"):
            nn.init.normal_(tensor, std=std / math.sqrt(2 * len(self.blocks)))
        elif tensor.dim() == 2:
            nn.init.normal_(tensor, std=std)
        return tensor

    def forward(self, ids: Tensor) -> Tensor:
        """The logits of the token that follows each of `ids`, which has the shape (batch, time)."""
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return F.linear(self.norm(x), self.tokens.weight)


def flops_per_token(vocabulary: int, context: int, layers: int, width: int) -> int:
    """FLOPs of forward and backward: 6 for each matmul weight, plus attention's QK and AV products."""
    return 6 * (12 * layers * width + vocabulary) * width + 12 * layers * width * context
