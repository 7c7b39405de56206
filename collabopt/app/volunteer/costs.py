"""What a run will cost in bytes, time and memory, worked out before it is signed."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from statistics import fmean
from typing import NamedTuple, Self, get_args

from rich.filesize import decimal
from torch import nn

from collabopt.app.runs import RunFile
from collabopt.app.runs.training import build_engine
from collabopt.app.volunteer.memory import Need, describe_helping
from collabopt.optim.state import tree
from collabopt.protocol.messages import MAX_CARRIERS, Duty
from collabopt.protocol.records import ChosenCodec
from collabopt.protocol.spec import Layout
from collabopt.swarm.allreduce.chunks import size_of
from collabopt.swarm.coordinator import groups
from collabopt.swarm.coordinator.goodput import BUDGET_SECONDS, Size
from collabopt.swarm.coordinator.loading import CARRIERS_GAIN, LOADERS
from collabopt.swarm.coordinator.member_state import PROBE_SECONDS
from collabopt.swarm.rpc.probe import Bandwidth

CROWDS = 10, 100, 1000
REACHABLE_SHARE = 0.2
PAYLOAD_SHARE = 0.85
"""Of a link's rate, once headers and the other direction's acknowledgements are paid for."""


class Line(NamedTuple):
    """In Mbit/s. By default a home connection."""

    up: float = 20.0
    down: float = 100.0

    @property
    def payload(self) -> Bandwidth:
        return Bandwidth(*(PAYLOAD_SHARE * mbit * 1e6 / 8 for mbit in self))


class Crowd(NamedTuple):
    volunteers: int
    reducers: int = 0
    carriers: int = 0
    line: Line = Line()


class Estimate(NamedTuple):
    """For one trusted peer."""

    round_bytes: float
    round_seconds: float
    """Of the exchange. Batches come on top."""
    join_seconds: float
    """Until all have the state, if they come together."""


def estimate(layouts: Sequence[Layout], state_bytes: int, line: Line, crowd: Crowd) -> Estimate:
    own, theirs, count = line.payload, crowd.line.payload, crowd.volunteers
    chunks = min(layout.vector_chunks for layout in layouts)
    carried = not crowd.reducers or not all(map(groups.can_reduce, layouts))
    helpers = max(crowd.reducers, crowd.carriers) * all(len(layout.phases) == 1 for layout in layouts)
    for codec in get_args(ChosenCodec):  # as `auto` chooses, and any other codec ignores
        size = Size(*(fmean(size_of(layout, codec, senders) for layout in layouts) for senders in (1, count)))
        received, sent = count * size.contribution, count * size.result
        seconds = max(received / own.down, sent / own.up)
        load = groups.Load(count, count, 0, size, chunks, min(own), 0.0, carried, own.down * carried)
        shape = groups.best_shape(load, [theirs] * helpers)
        if shape and shape.seconds < groups.WORTHWHILE * seconds:
            (received, sent), seconds = groups.trusted_bytes(load, shape.groups), shape.seconds
        if seconds <= BUDGET_SECONDS:
            break
    named = crowd.carriers >= min(MAX_CARRIERS, CARRIERS_GAIN * min(own.up, theirs.down) / theirs.up)
    first = min(count, LOADERS) if named else count
    later = (count - first) * state_bytes / (min(crowd.carriers, MAX_CARRIERS) * theirs.up or 1.0)
    probing = min(count * PROBE_SECONDS / 8, PROBE_SECONDS)
    return Estimate(
        received + sent, seconds, probing + (first + (count > first)) * state_bytes / own.up + later
    )


@dataclass(frozen=True)
class Costs:
    """Sizes are in bytes."""

    layouts: Sequence[Layout]
    state: int
    """What a newcomer downloads: all but frozen weights, which it has."""
    owner_memory: int
    volunteer_memory: int
    duty: Duty = "none"
    helping: Sequence[str] = ()

    @classmethod
    def of(cls, run: RunFile, model: nn.Module) -> Self:
        method = build_engine(run, model).method
        trained = sum(prod(tensor.shape) for tensor in method.spec.tensors if "group" in tensor.role)
        moments = run.optimizer.moments
        moments += method.steps_locally  # and the outer step's momentum
        held = method.state.export()
        weights = tree.size_of([held["weights"], held["buffers"]])
        whole = weights + tree.size_of(held["frozen"])
        serving, training = (whole + sum(Need.of(run, model, trains=trains)) for trains in (False, True))
        state = weights + 4 * trained * moments
        return cls(method.spec.layouts, state, serving, training, run.duty, describe_helping(run, model))

    def lines(self, up_mbit: float | None, down_mbit: float | None) -> list[str]:
        """Without caps, the owner's line is taken for a home connection."""
        line = Line(up_mbit or Line().up, down_mbit or Line().down)
        helped = ", and a fifth of the volunteers accept connections" * (self.duty != "none")
        link = f"{line.up:g} Mbit/s up and {line.down:g} down"
        lines = [f"Costs, if all take part and this machine has {link}{helped}:"]
        for count in CROWDS:
            reachable = round(REACHABLE_SHARE * count)
            crowd = Crowd(count, reachable * (self.duty == "reduce"), reachable * (self.duty != "none"))
            cost = estimate(self.layouts, self.state, line, crowd)
            lines.append(
                f"{count:,} volunteers: {decimal(round(cost.round_bytes))} and {_time(cost.round_seconds)} "
                f"a round, and {_time(cost.join_seconds)} until all have joined"
            )
        memory = (
            f"{decimal(self.owner_memory)} to serve the run, and {decimal(self.volunteer_memory)} to train"
        )
        return [*lines, f"Memory: {memory}, beside torch and a batch", *self.helping]


def _time(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 6000 else (60, "min") if seconds >= 100 else (1, "s")
    return f"{float(f'{seconds / size:.2g}'):,g} {unit}"
