"""One small task that every framework trains, and the same training in plain PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from tests.support.reference import FEATURES, make_batch, make_model

FRAMEWORKS = ("trainer", "accelerate", "lightning")
BATCH, RATE, WARMUP = 8, 0.05, 2


@dataclass(frozen=True)
class Recipe:
    framework: str
    folder: Path
    way: str = "collaborate"
    """Or "direct", for an optimizer of ours in place of torch's, or "plain", for no swarm."""
    swarm: dict = field(default_factory=dict)
    initial_peers: tuple = ()
    seed: int = 0
    samples: int = 48
    steps: int = 1000
    """The framework's own limit, and the length of its schedule unless `rounds` is."""
    rounds: int | None = None
    accumulate: int = 1
    clip: float | None = None
    precision: str = "fp32"
    """With "scaled", a GradScaler, which sees an overflow in the second batch."""
    device: str = "cpu"
    loss_factor: float = 1.0
    batch_norm: bool = False
    save_at: int | None = None
    resume_from: int | None = None


class Net(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.norm = nn.BatchNorm1d(FEATURES) if recipe.batch_norm else nn.Identity()
        self.layers = make_model(recipe.seed)
        self.layers[0].bias.requires_grad_(False)
        self.overflows, self.batches, self.dtypes = recipe.precision == "scaled", 0, set()
        self.devices, self.factor = set(), recipe.loss_factor

    def forward(self, inputs, labels):
        outputs = self.layers(self.norm(inputs))
        loss = nn.functional.mse_loss(outputs.to(labels.dtype), labels) * self.factor
        if self.training:
            self.batches += 1
            self.dtypes.add(outputs.dtype)
            self.devices.add(outputs.device.type)
        return {"loss": loss * 1e38 if self.overflows and self.batches == 2 else loss}


def make_data(seed, size):
    inputs, _ = make_batch(seed, size)
    return inputs, inputs[:, :1] - inputs[:, 1:2]


def dataset(recipe):
    return [{"inputs": x, "labels": y} for x, y in zip(*make_data(recipe.seed, recipe.samples), strict=True)]


def make_optimizer(model):
    """SGD, since Adam would hide a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5)


def make_scheduler(optimizer, length):
    """Trainer's default schedule."""

    def factor(step):
        return step / WARMUP if step < WARMUP else max(length - step, 0) / (length - WARMUP)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


@torch.no_grad()
def held_out_loss(recipe, weights=None):
    model = Net(recipe).eval()
    if weights is not None:
        model.load_state_dict(weights)
    return float(model(*make_data(999, 512))["loss"])


def plain_training(recipe, rounds, *, positions=None, length=None):
    """One step for each round's ranges of samples, at those positions of a schedule of that length."""
    model = Net(recipe).eval()
    optimizer, (inputs, labels) = make_optimizer(model), make_data(recipe.seed, recipe.samples)
    scheduler = make_scheduler(optimizer, length or recipe.rounds)
    for position, ranges in zip(positions or range(len(rounds)), rounds, strict=True):
        chosen = [index for start, end in ranges for index in range(start, end)]
        optimizer.zero_grad()
        model(inputs[chosen], labels[chosen])["loss"].backward()
        if recipe.clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), recipe.clip) > recipe.clip
        optimizer.param_groups[0]["lr"] = RATE * scheduler.lr_lambdas[0](position)
        optimizer.step()
    return model.state_dict()
