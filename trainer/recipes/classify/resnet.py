"""A bottleneck ResNet (He, Zhang, Ren and Sun). Depth 50 at width 64 is ResNet-50."""

from torch import Tensor, nn

BLOCKS = {14: (1, 1, 1, 1), 26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    """A residual block of three convolutions: `narrow` (1x1), `look` (3x3) and `widen` (1x1)."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = convolution(inputs, width, 1)
        self.look = convolution(width, width, 3, stride)
        self.widen = convolution(width, 4 * width, 1)
        self.skip = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)
        nn.init.zeros_(self.widen.get_parameter("1.weight"))  # the residual branch starts at zero

    def forward(self, x: Tensor) -> Tensor:
        return (self.widen(self.look(self.narrow(x).relu_()).relu_()) + self.skip(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, classes: int, depth: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential()
        channels = width
        for stage, count in enumerate(BLOCKS[depth]):
            for block in range(count):
                self.blocks.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.head = nn.Linear(channels, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits for uint8 pixels of shape (batch, height, width, 3)."""
        # permute() copies nothing, so the memory format is channels_last, which suits tensor cores.
        x = (pixels.permute(0, 3, 1, 2) - 127.5) / 64
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))
