"""Finding out what a link can do: its rate in each direction, and whether it can be made at all."""

from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from itertools import count
from typing import NamedTuple

from collabopt._util.backoff import backoff
from collabopt._util.tasks import Signal, Tasks
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import MAX_PROBE_BYTES, Probe, Reach
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.connections import Connections
from collabopt.swarm.rpc.link import Link, PeerError, drain
from collabopt.swarm.timeouts import PATIENCE, SILENCE

FIRST_BYTES, GROWTH = 8 << 10, 3
STEP_SECONDS, STEP_ROUND_TRIPS = 0.2, 4
"""A shorter transfer says more about buffers and TCP's slow start than about the link."""
STEP_PATIENCE = 2 * SILENCE
RECHECK_SECONDS, LONGEST_RECHECK_SECONDS = 15.0, 600.0


class Bandwidth(NamedTuple):
    """A peer's bytes a second, with 0 for a direction that was not measured."""

    up: float
    down: float


async def measure(connections: Connections, peer: str, most_bytes: int, usual_round_trip: float) -> Bandwidth:
    """A member's rates, by our own clock. Each transfer ends before the next, so none is left to flush."""
    link = await connections.open(Contact(id=peer), anyone=True)
    try:
        # If that has queued behind a round's chunks, taking it off would make the link look fast.
        round_trip = min(await _time(link, up=0, down=0), 2 * usual_round_trip + STEP_SECONDS / 4)
        rate = partial(_rate, link, round_trip, min(most_bytes, MAX_PROBE_BYTES))
        down = await rate(upward=False)
        # A link that ran out of patience is closed, and the direction that failed stands for both.
        return Bandwidth(down if down <= FIRST_BYTES / STEP_PATIENCE else await rate(upward=True), down)
    finally:
        link.reset()


async def _time(link: Link, *, up: int, down: int) -> float:
    began = now()
    link.send(Probe(down=down, up=up))
    link.send(bytes(down))
    if len(await link.receive_data(up, STEP_PATIENCE + 1)) != up:
        raise PeerError(link.remote, "answered a probe with too few bytes", bad_input=True)
    return now() - began


async def _rate(link: Link, round_trip: float, most_bytes: int, *, upward: bool) -> float:
    size = FIRST_BYTES
    while True:
        began = now()
        try:
            seconds = await _time(link, up=size * upward, down=size * (not upward))
        except PeerError:
            if now() - began < STEP_PATIENCE:
                raise
            return FIRST_BYTES / (now() - began)
        if size >= most_bytes or seconds >= max(STEP_SECONDS, STEP_ROUND_TRIPS * round_trip):
            return size / max(seconds - round_trip, seconds / 8, 1e-5)
        size = min(GROWTH * size, most_bytes)


async def answer_probes(link: Link, probe: Probe) -> None:
    while True:
        await link.receive_data(probe.down, PATIENCE)
        link.send(bytes(probe.up))
        await drain(link)
        probe = await link.receive(Probe, limit=256, patience=PATIENCE)


class ReachChecker:
    """Tells the coordinator which of the other trusted members an untrusted one can connect to."""

    def __init__(self, connections: Connections, tasks: Tasks, report: Callable[[Reach], None]) -> None:
        self._connections = connections
        self._tasks = tasks
        self._report = report
        self._checks: dict[Contact, Callable[[], object]] = {}
        """What ends each."""
        self._doubted = Signal()

    def watch(self, contacts: Collection[Contact]) -> None:
        for gone in [contact for contact in self._checks if contact not in contacts]:
            self._checks.pop(gone)()
        for contact in contacts:
            if contact not in self._checks:
                self._checks[contact] = self._tasks.spawn(self._keep_checking(contact)).cancel

    def check_again(self) -> None:
        self._doubted.notify()

    async def _keep_checking(self, contact: Contact) -> None:
        for turn in count(1):
            try:
                with closing(await self._connections.open(contact)):
                    reached = True
            except PeerError:
                reached = False
            self._report(Reach(peer=contact.id, reached=reached))
            pause = backoff(turn, RECHECK_SECONDS, LONGEST_RECHECK_SECONDS)
            await self._doubted.wait(None if reached else pause)
