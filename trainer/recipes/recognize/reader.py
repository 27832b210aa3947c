"""An image encoder, and one query for each character position. All positions are decoded in parallel."""

from typing import Any

import torch
from torch import Tensor, nn

HEADS = 4


class WordReader(nn.Module):
    def __init__(self, classes: int, positions: int, shape: tuple[int, int], width: int, layers: int) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        for inputs, outputs, stride in (
            (1, width // 4, 2),
            (width // 4, width // 2, 2),
            (width // 2, width, 1),
        ):
            self.stem.append(nn.Conv2d(inputs, outputs, 3, (2, stride), padding=1, bias=False))
            self.stem.append(nn.BatchNorm2d(outputs))
            self.stem.append(nn.ReLU(inplace=True))
        rows, columns = shape[0] // 8, shape[1] // 4
        self.embed = nn.Linear(rows * width, width)
        self.places = nn.Parameter(waves(torch.arange(columns), width))  # learned positional encodings
        # Initialise each query to its letter's positional encoding, assuming letters two columns wide.
        self.queries = nn.Parameter(waves(2 * torch.arange(positions) + 0.5, width))
        layer_options: dict[str, Any] = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.encoder, self.decoder = nn.Sequential(), nn.ModuleList()
        for _ in range(layers):
            self.encoder.append(nn.TransformerEncoderLayer(width, HEADS, 2 * width, **layer_options))
            self.decoder.append(nn.TransformerDecoderLayer(width, HEADS, 2 * width, **layer_options))
        self.encoder.append(nn.LayerNorm(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits of shape (batch, positions, classes) for uint8 pixels of shape (batch, height, width)."""
        features = self.stem(pixels[:, None] / 127.5 - 1)
        columns = self.encoder(self.embed(features.flatten(1, 2).transpose(1, 2)) + self.places)
        x = self.queries.expand(len(pixels), -1, -1)
        for layer in self.decoder:
            x = layer(x, columns)
        return self.head(x)


def waves(places: Tensor, width: int) -> Tensor:
    """Sinusoidal encodings of the positions `places`."""
    angles = places[:, None] * torch.logspace(0, -1.5, width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
