"""The options of the optimizers."""

from typing import Annotated, Any

import numpy
from pydantic import BeforeValidator, Field, field_validator

from collabopt.codecs import Codec, PowerSGD, resolve_codec
from collabopt.config import Config
from collabopt.protocol.records import MAX_MEMBERS

MAX_RUN_ID = 200
AGGREGATORS = ("mean",)


def _whole(value: object) -> object:
    return value.item() if isinstance(value, numpy.integer) else value


Natural = Annotated[int, Field(strict=True, ge=0, lt=1 << 31), BeforeValidator(_whole)]
Positive = Annotated[int, Field(strict=True, ge=1, lt=1 << 31), BeforeValidator(_whole)]


class RunSettings(Config):
    """What both optimizers take."""

    run_id: str
    batch_size_per_step: Positive | None
    min_peers: Annotated[Positive, Field(le=MAX_MEMBERS)]
    codec: Codec | PowerSGD
    aggregator: str
    max_grad_norm: Annotated[float, Field(gt=0)] | None
    join_only: bool

    @field_validator("run_id")
    @classmethod
    def _is_a_name(cls, run_id: str) -> str:
        if not run_id.strip() or len(run_id) > MAX_RUN_ID or not run_id.isprintable():
            raise ValueError(f"run_id={run_id!r} cannot work: give 1 to {MAX_RUN_ID} printable characters.")
        return run_id

    @field_validator("codec", mode="plain")
    @classmethod
    def _is_a_codec(cls, codec: Any) -> Codec | PowerSGD:
        return resolve_codec(codec)

    @field_validator("aggregator")
    @classmethod
    def _is_an_aggregator(cls, name: str) -> str:
        if name not in AGGREGATORS:
            raise ValueError(f"There is no aggregator {name!r}. The choices are: {', '.join(AGGREGATORS)}.")
        return name

    def agreed(self, *names: str) -> dict[str, str]:
        """The settings that every peer of a run must share, with those named."""
        shared = {name: str(getattr(self, name)) for name in ("aggregator", "max_grad_norm", *names)}
        return {"codec": self.codec.name, **shared}


class CollaborativeSettings(RunSettings):
    target_batch_size: Positive
    overlap: bool
    offload_optimizer: bool
