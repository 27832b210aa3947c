"""A pre-norm Transformer whose encoder, decoder and output share one table of embeddings."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.recipes.translation.dropout import Dropout, FeedForward
from trainer.recipes.translation.pairs import PairBatch
from trainer.recipes.translation.smoothing import LossSums, cross_entropy
from trainer.recipes.translation.vocabulary import PAD

KeysValues = tuple[Tensor, Tensor]

_INIT_GAIN = 0.6  # scales the usual initialisation: smaller weights learn faster in a short run


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def keys_values(self, x: Tensor) -> KeysValues:
        return self._split(self.key(x)), self._split(self.value(x))

    def forward(
        self, x: Tensor, seen: KeysValues, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Attend from the queries of `x` to `seen`, the output of `keys_values`."""
        attended = F.scaled_dot_product_attention(self._split(self.query(x)), *seen, mask, is_causal=causal)
        return self.out(attended.transpose(1, 2).flatten(2))

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class EncoderLayer(nn.Module):
    def __init__(
        self, width: int, heads: int, feed_forward: int, dropout: float, hidden_dropout: float
    ) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.feed_forward = FeedForward(width, feed_forward, hidden_dropout)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        x = x + self.dropout(self.attention(normed, self.attention.keys_values(normed), mask))
        return x + self.dropout(self.feed_forward(x))


class DecoderLayer(EncoderLayer):
    def __init__(
        self, width: int, heads: int, feed_forward: int, dropout: float, hidden_dropout: float
    ) -> None:
        super().__init__(width, heads, feed_forward, dropout, hidden_dropout)
        self.source_norm = nn.LayerNorm(width)
        self.source_attention = Attention(width, heads)

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor) -> Tensor:  # type: ignore[override]
        return self.advance(x, mask, self.source_attention.keys_values(memory), None)[0]

    def advance(
        self, x: Tensor, mask: Tensor, source: KeysValues, past: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        """Decode whole targets, or one more piece given the KV cache `past`. Also returns the new cache.

        In beam search each source has several targets, in consecutive rows of `x`.
        """
        normed = self.attention_norm(x)
        cache = self.attention.keys_values(normed)
        if past:
            cache = torch.cat([past[0], cache[0]], 2), torch.cat([past[1], cache[1]], 2)
        x = x + self.dropout(self.attention(normed, cache, causal=not past))
        by_source = self.source_norm(x).view(len(mask), -1, x.shape[-1])
        x = x + self.dropout(self.source_attention(by_source, source, mask).view(x.shape))
        return x + self.dropout(self.feed_forward(x)), cache


class LayerStack(nn.Module):
    def __init__(self, layers: Iterable[nn.Module], width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.layers: Any = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, *context: Tensor) -> Tensor:
        x = self.dropout(x)
        for layer in self.layers:
            x = layer(x, *context)
        return self.norm(x)


class Transformer(nn.Module):
    def __init__(
        self,
        vocabulary: int,
        layers: int,
        width: int,
        heads: int,
        feed_forward: int,
        dropout: float,
        hidden_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        shape = width, heads, feed_forward, dropout, hidden_dropout
        self.embedding = nn.Embedding(vocabulary, width)
        self.encoder = LayerStack((EncoderLayer(*shape) for _ in range(layers)), width, dropout)
        self.decoder = LayerStack((DecoderLayer(*shape) for _ in range(layers)), width, dropout)
        nn.init.normal_(self.embedding.weight, std=_INIT_GAIN / math.sqrt(width))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight, _INIT_GAIN)

    def forward(self, batch: PairBatch, smoothing: float) -> LossSums:
        memory, mask = self.encode(batch.source)
        states = self.decoder(self.embed(batch.target), mask, memory)
        unpadded = states.flatten(0, 1).index_select(0, batch.places)
        return cross_entropy(unpadded, self.embedding.weight, batch.labels, smoothing)

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        mask = (source != PAD)[:, None, None]
        return self.encoder(self.embed(source), mask), mask

    def embed(self, pieces: Tensor, start: int = 0) -> Tensor:
        """Token embeddings plus sinusoidal positional encodings, which have no maximum length."""
        width = self.embedding.embedding_dim
        frequencies = 10_000 ** (-torch.arange(0, width, 2, device=pieces.device) / width)
        angles = torch.arange(start, start + pieces.shape[1], device=pieces.device)[:, None] * frequencies
        return (
            self.embedding(pieces) * math.sqrt(width) + torch.cat([angles.sin(), angles.cos()], 1)[:, :width]
        )
