"""A small residual network. It normalises by group, so a sample's loss does not depend on a peer's batch."""

import math

from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.GroupNorm(math.gcd(outputs, 4), outputs),
        nn.ReLU(),
    )


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.halve, self.refine = _convolution(inputs, outputs, 2), _convolution(outputs, outputs)

    def forward(self, hidden: Tensor) -> Tensor:
        halved: Tensor = self.halve(hidden)
        return halved.add(self.refine(halved))


class ConvNet(nn.Module):
    """From images with values in [-1, 1] to logits. Each stage halves the sides and doubles the width."""

    def __init__(self, channels: int, classes: int, width: int = 32, stages: int = 3) -> None:
        super().__init__()
        self.stem = _convolution(channels, width)
        self.stages = nn.Sequential(*(Stage(width << stage, width << stage + 1) for stage in range(stages)))
        self.output = nn.Linear(width << stages, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.output(self.stages(self.stem(images)).mean((2, 3)))
        return logits
