"""The keys of a run file. docs/public-runs/run-files.md explains each."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from collabopt.config import Config, Fraction, Natural, Positive, Rate, whole_from_text
from collabopt.optim.methods import MethodSection, sections
from collabopt.protocol.messages import Duty
from collabopt.protocol.records import Head
from collabopt.tasks.data.sources import DataSettings
from collabopt.tasks.fields import Word, choice

VERSION = 2
"""The newest that this release reads. The classes' own defaults are version 1's, which never change."""
DEFAULTS: dict[int, dict[tuple[str, ...], object]] = {
    1: {},
    2: {
        ("codec",): "auto",
        ("method", "min_peers"): 3,
        ("precision",): "auto",
    },
}
"""By version, what a file gets in their place."""
MAX_NAME = 64
LOCAL_BATCH = 32
"""From version 2, the samples in a local step, unless the file says otherwise."""


class OptimizerSection(Config):
    """The keys that every optimizer has."""

    name: str
    lr: Rate = 1e-3
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    max_grad_norm: Rate | None = None
    decay_all: bool = True
    """If not, norms and biases are spared."""
    batch_size: Annotated[Positive, Field(le=1 << 16)] | None = None
    """The samples in a local step. None, in version 1, leaves them to each peer."""

    @property
    def moments(self) -> int:
        """The most values that it keeps for one weight."""
        return 2


class AdamW(OptimizerSection):
    name: str = "adamw"
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Rate = 1e-8
    weight_decay: Annotated[float, Field(ge=0)] = 0.01


class Muon(AdamW):
    """For the hidden matrices. Its steps are scaled to AdamW's size, so that one `lr` serves both."""

    name: str = "muon"
    momentum: Fraction = 0.95
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)


class SGD(OptimizerSection):
    name: str = "sgd"
    lr: Rate = 1e-2
    momentum: Fraction = 0.0
    nesterov: bool = False

    @property
    def moments(self) -> int:
        return int(self.momentum > 0)

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self


METHODS: dict[str, type[Config]] = {**sections()}
OPTIMIZERS: dict[str, type[Config]] = {"adamw": AdamW, "sgd": SGD, "muon": Muon}


class ScheduleSection(Config):
    name: Annotated[str, choice("constant", "linear", "cosine", "wsd")] = "constant"
    warmup_epochs: Natural = 0
    final_factor: Annotated[float, Field(ge=0, le=1)] = 0.1
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The last part of the run, in which `wsd` lowers the rate."""


class Stop(Config):
    epochs: Positive | None = None
    tokens: Annotated[int, Field(ge=1, lt=1 << 60), BeforeValidator(whole_from_text)] | None = None

    def reached(self, epoch: int, tokens: int = 0) -> bool:
        return (self.fraction(epoch, tokens) or 0) >= 1

    def fraction(self, epoch: int, tokens: int) -> float | None:
        """Of the way to whichever end is nearer. None if the run has none."""
        parts = [done / end for done, end in ((epoch, self.epochs), (tokens, self.tokens)) if end]
        return min(max(parts), 1.0) if parts else None

    def describe(self) -> str:
        ends = [f"{end:,} {unit}" for end, unit in ((self.epochs, "epochs"), (self.tokens, "tokens")) if end]
        return " or ".join(ends)


class Evaluation(Config):
    every: Positive | None = None


class RunFile(Config):
    """A checked run file. `model` and `data` are of the classes that its task names."""

    version: Positive
    name: str
    description: Annotated[
        str, Field(max_length=1000), AfterValidator(lambda text: " ".join(text.split()))
    ] = ""
    """One line, so that it cannot pass for the lines that say what is downloaded."""
    task: Annotated[Word, AfterValidator(lambda name: name.replace("_", "-"))]
    seed: Natural = 0
    model: Config
    data: DataSettings
    method: SerializeAsAny[MethodSection]
    optimizer: SerializeAsAny[OptimizerSection]
    schedule: ScheduleSection
    codec: Word | None = None
    """None, in version 1, leaves the choice to the method."""
    aggregator: Annotated[Word, AfterValidator(lambda name: name.replace("-", "_"))] = "centered_clip"
    reducers: Annotated[str, choice("volunteers", "trusted")] = "trusted"
    precision: Annotated[str, choice("auto", "bf16", "fp16", "fp32")] = "fp32"
    stop: Stop
    eval: Evaluation

    @field_validator("name")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        # Volunteers' machines name files and folders after it.
        if not re.fullmatch(r"\w[\w.-]*", name) or len(name) > MAX_NAME:
            raise ValueError(f"use up to {MAX_NAME} letters, digits and . _ -, the first a letter or digit")
        return name

    @property
    def duty(self) -> Duty:
        """What it asks of volunteers who accept connections. Version 1 promises never to dial them."""
        return "reduce" if self.reducers == "volunteers" else "carry" if self.version > 1 else "none"

    @property
    def largest_batch(self) -> int:
        return self.optimizer.batch_size or self.method.largest_batch()

    @property
    def fragments(self) -> int:
        """A sample counts in one round of each."""
        return int(getattr(self.method, "fragments", 1))

    def tokens_at(self, head: Head) -> int:
        """Those behind that commit, or 0 if the task has none."""
        return head.samples // self.fragments * int(getattr(self.data, "context", 0))

    def ends_at(self, head: Head) -> bool:
        return self.stop.reached(head.epoch, self.tokens_at(head))
