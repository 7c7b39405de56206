"""One reducer's share of one phase: it takes chunks in, combines them, and goes on without the lost.

A robust rule treats each chunk by itself, so a contributor that leaves or lags is cut off where it stands.
A mean needs the same contributors for every chunk, so there a loss fails the attempt, unless the plan has
the uploads come first.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import NamedTuple

import torch

from collabopt._util.tasks import Signal
from collabopt.protocol.messages import Cut, Done, Magnitude, Resume, Sealed, Signed
from collabopt.protocol.news import MAX_CAUSE
from collabopt.protocol.records import MIN_WITNESSES, Plan, Seat
from collabopt.protocol.spec import Chunk, Layout
from collabopt.swarm.allreduce.chunks import as_bytes, codec_for, digests_of, pieces_of, receive_chunk
from collabopt.swarm.allreduce.combine import Combiner, Input, is_slow
from collabopt.swarm.allreduce.mesh import MIN_WINDOW_CHUNKS, Mesh, opening_bytes
from collabopt.swarm.allreduce.pacer import RESULT_LAG, Pacer
from collabopt.swarm.allreduce.signatures import is_signed_by, sent
from collabopt.swarm.environment import Offload, now
from collabopt.swarm.rpc.link import Link, Payload, PeerError, drain
from collabopt.swarm.timeouts import LONGEST_SILENCE, PATIENCE, TRUSTED_SLACK

READ_AHEAD_BYTES = 64 << 20
"""What a reducer takes from fast contributors, all told, while it waits for a slow one."""
MIN_BURST_BYTES = 96 << 10
"""A shorter burst says more about buffers than about the link."""
CHECKS_PER_SLACK = 8
CARRIER_SLACKS = 3
"""A carrier that lags loses its lane after one, and is cut off after so many."""

Frames = tuple[Sealed | Payload, ...]
NoteLoss = Callable[[Chunk, torch.Tensor, torch.Tensor], None]


class Group(NamedTuple):
    """Whom a lane's reducer serves, and the fewest contributors that it may go on with."""

    seats: Sequence[Seat]
    quorum: int
    sharers: int = 1
    """Of one member's read-ahead."""
    on_taken: Callable[[Link, int], None] | None = None
    """Hears the index of each chunk that is sure to count."""
    is_excused: Callable[[Seat], bool] | None = None
    """Whether waiting for that member is not held against it just now."""


class Outlet(NamedTuple):
    """Takes a reducer's results. Its contributors get an empty frame for each, which opens their windows."""

    send: Callable[[int, Payload], None]
    """With the chunk's index."""
    reroute: Callable[[PeerError], None]
    """A member is gone or lags, and must lose any lane that it carries."""


@dataclass
class Findings:
    """What a member's reducers have seen of the contributors in one attempt. `Done` explains each."""

    rates: dict[str, float] = field(default_factory=dict)
    held: dict[str, float] = field(default_factory=dict)
    cuts: dict[str, Cut] = field(default_factory=dict)
    combiner: Combiner = field(default_factory=Combiner)

    def done(self, plan: Plan, digest: bytes | None) -> Done:
        return Done(
            attempt=plan.attempt,
            digest=digest,
            rates=self.rates,
            evidence=self.combiner.evidence(),
            cuts=tuple(self.cuts.values()),
            held=self.held,
        )


@dataclass(eq=False)
class _Sender:
    seat: Seat
    chunks: Sequence[Chunk]
    """Our share, in its codec."""
    link: Link | None = None
    inputs: dict[int, Input] = field(default_factory=dict)
    arrivals: list[float] = field(default_factory=list)
    chunk_began: int = 0
    """The bytes that its link had brought before the chunk under way."""
    ended: bool = False
    ignored: bool = False
    """Its chunks no longer count, and it still gets the results."""

    @property
    def id(self) -> str:
        return self.seat.contact.id

    @property
    def complete(self) -> bool:
        return len(self.arrivals) == len(self.chunks)

    @property
    def progress(self) -> float:
        """In chunks, with the one under way, which may be all that there is."""
        if self.link is None or self.complete:
            return len(self.arrivals)
        chunk = self.chunks[len(self.arrivals)]
        part = (self.link.bytes_received - self.chunk_began) / codec_for(chunk.codec).max_bytes(chunk.numel)
        return len(self.arrivals) + min(part, 1.0)


class Reducer:
    """`run` does the reducing, while each member's link is served from that link's own task.

    A lane's owner calls `take`, `publish` and `finish` instead, since its results are another's to make.
    """

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        phase: int,
        share: range,
        mesh: Mesh,
        findings: Findings,
        group: Group | None = None,
        outlet: Outlet | None = None,
        pacer: Pacer | None = None,
    ) -> None:
        seats = plan.seats if group is None else group.seats
        self._quorum = plan.quorum if group is None else group.quorum
        self._signed = group is not None
        self._on_taken = group and group.on_taken
        self._is_excused = group and group.is_excused
        self._outlet = outlet
        self._pacer = pacer or Pacer()
        self._plan = plan
        self._layout = layout
        self._robust = layout.robust
        self._share = share
        self._mesh = mesh
        self._findings = findings
        self._chunks = layout.chunks_in(plan.codec)[phase][share.start : share.stop]
        self._senders = {
            seat.contact.id: _Sender(seat, layout.chunks_in(seat.codec)[phase][share.start : share.stop])
            for seat in seats
            if seat.samples
        }
        self._unserved = {seat.contact.id for seat in seats if seat.listens}
        self._listeners: list[Link] = []
        self._waiting: list[Link] = []
        """Those that get the results in their turn."""
        self._turns = _turns(plan)
        self._results: list[Frames] = []
        self._missing: dict[_Sender, None] = {}
        """Those whose next chunk is all that we wait for."""
        self._error: PeerError | None = None
        self.began = now()
        """Nobody is late before then."""
        self._position = self._awaited = 0
        """Of the first chunk that has not been taken, and of the one that is waited for."""
        self._news, self._room, self._arrived = Signal(), Signal(), Signal()
        self._over = asyncio.Event()
        self._norm_left = plan.norm_limit
        chunk_bytes = codec_for(self._chunks[0].codec).max_bytes(self._chunks[0].numel)
        streams = max(len(self._senders), 1) * (group.sharers if group else 1)
        self._read_ahead = max(READ_AHEAD_BYTES // (streams * chunk_bytes), 2)
        self._opening = opening_bytes(chunk_bytes * len(share), plan)

    async def serve(self, link: Link, resume: Resume | None = None) -> None:
        """Take one member's chunks and give it the results. One that is late still gets them all."""
        if link.remote not in self._unserved:
            raise PeerError(link.remote, "began a part that is not open to it")
        self._unserved.remove(link.remote)
        self._arrived.notify()
        results, turn = self._results, self._turns.get(link.remote, 0.0)
        first = 0 if resume is None else self._position
        if resume is not None:
            if not 0 <= resume.chunk - self._share.start <= len(results):
                raise PeerError(link.remote, "claimed results that do not exist", bad_input=True)
            link.send(Resume(chunk=self._share.start + first))
        if turn:
            self._waiting.append(link)
        else:
            self._listeners.append(link)
            self._send(link, results[resume.chunk - self._share.start if resume else 0 :])
        if (sender := self._senders.get(link.remote)) is not None:
            sender.link, sender.arrivals, sender.chunk_began = link, [now()] * first, link.bytes_received
            try:
                await self._collect(sender, link)
            except PeerError as error:
                self.cut(error)
                if self._error is None or self._signed:
                    raise
        await self._over.wait()
        self._forget_if_served()
        if turn:
            await asyncio.sleep(turn)
            self._send(link, results)
        del results
        await self._pacer.flushed(link)  # an idle link sends no heartbeats
        link.idle = True
        await drain(link, PATIENCE + 4 * self._plan.seconds)

    async def until_served(self, peer: str, at_most: float) -> None:
        await self._arrived.until(lambda: peer not in self._unserved, at_most)

    async def _collect(self, sender: _Sender, link: Link) -> None:
        """Its opening burst waits for nobody, so that shows the link's speed."""
        patience, magnitude = PATIENCE + self._plan.seconds, 0.0
        if self._robust:
            magnitude = (await link.receive(Magnitude, limit=256, patience=patience)).value
        # It may have heard of the plan before we did, and its first bytes have been waiting since.
        started, received = now() - self._mesh.round_trip_to(sender.id) / 2, 0
        for position in range(len(sender.arrivals), len(sender.chunks)):
            while len(sender.inputs) >= self._read_ahead and not self._plan.upload_first and not sender.ended:
                await self._room.wait()
            signed = await link.receive(Signed, limit=256, patience=patience) if self._signed else None
            payload = await receive_chunk(link, chunk := sender.chunks[position], patience)
            self._pacer.received(link)
            if sender.ended:
                raise PeerError(sender.id, "was cut off")
            found = Input(sender.seat, chunk.codec, payload, magnitude)
            if signed is not None:
                found = found._replace(signature=signed.signature)
                digests = digests_of(payload, pieces_of(self._layout, chunk))
                statement = sent(self._plan, self._share[position], digests, magnitude)
                if not is_signed_by(sender.seat, statement, found.signature):
                    raise PeerError(sender.id, "sent a chunk that it has not signed", bad_input=True)
            if position >= self._position and not sender.ignored:
                sender.inputs[position] = found
                if self._on_taken is not None:
                    self._on_taken(link, self._share[position])
            sender.arrivals.append(now())
            sender.chunk_began = link.bytes_received
            opening = received < self._opening or position < MIN_WINDOW_CHUNKS
            received += len(payload)
            if received >= MIN_BURST_BYTES and sender.id != self._mesh.me:
                # A burst may be unlucky, but a link is at least as fast as all that it carried.
                rate, rates = received / max(now() - started, 1e-4), self._findings.rates
                rates[sender.id] = rate if opening else max(rates.get(sender.id, 0.0), rate)
            if position == self._awaited:
                self._strike_off(sender)

    def _strike_off(self, sender: _Sender) -> None:
        self._missing.pop(sender, None)
        if not self._missing:
            self._news.notify()

    def cut(self, error: PeerError, *, late: bool = False) -> None:
        """Expect nothing more from that contributor. What it has sent so far counts, if the rule allows."""
        if self._outlet is not None:
            self._outlet.reroute(error)
        sender = self._senders.get(error.peer)
        if sender is None or sender.ended or sender.ignored or sender.complete or self._error is not None:
            return
        may_cut = self._robust or self._plan.upload_first
        if not may_cut or sender.id == self._mesh.me or len(self._active()) <= self._quorum:
            self._error = PeerError(error.peer, error.cause, bad_input=error.bad_input, late=late)
            self._news.notify()
            return
        sender.ended = True
        if self._plan.upload_first:
            sender.inputs.clear()
        counted = 0 if self._plan.upload_first else len(sender.arrivals)
        self._findings.cuts[sender.id] = Cut(
            peer=sender.id,
            start=self._share[counted],
            stop=self._share.stop,
            cause=error.cause[:MAX_CAUSE],
            late=late,
            bad_input=error.bad_input,
        )
        self._unserved.discard(sender.id)
        if sender.link is not None:
            self._mesh.abandon(sender.link, LONGEST_SILENCE if late else 0.0)
        self._room.notify()
        self._strike_off(sender)

    def _active(self) -> list[_Sender]:
        return [sender for sender in self._senders.values() if not (sender.ended or sender.ignored)]

    async def run(self, offload: Offload, note_loss: NoteLoss | None) -> None:
        """Raises `PeerError` if it cannot go on without a contributor."""
        if self._plan.upload_first:
            for position in range(len(self._chunks)):
                await self._await_chunk(position)
        for position, chunk in enumerate(self._chunks):
            inputs = await self.take(position)
            combine = partial(self._combine, chunk, inputs, note_loss)
            result = await offload(combine) if is_slow(chunk, inputs) else combine()
            if self._outlet is not None:
                self._outlet.send(self._share[position], result)
            self.publish(bytearray() if self._outlet else result)
            await asyncio.sleep(0)
        self.finish()

    async def take(self, position: int) -> list[Input]:
        """That chunk of each contributor that still counts, in the plan's order."""
        await self._await_chunk(position)
        return self.skip(position)

    def skip(self, position: int) -> list[Input]:
        """Wait for nobody's chunk at that position, and give those that have come."""
        self._position = position + 1
        self._room.notify()
        return [s.inputs.pop(position) for s in self._senders.values() if position in s.inputs]

    def lacking(self, position: int) -> list[Seat]:
        return [sender.seat for sender in self._active() if len(sender.arrivals) <= position]

    def begin_without(self, peers: Iterable[str]) -> None:
        """A lane is taken over: its time starts now, and those who were left out of it stay so."""
        self.began = max(self.began, now())
        for peer in peers:
            self._senders[peer].ignored, self._senders[peer].inputs = True, {}
        self._room.notify()

    def publish(self, *frames: Sealed | Payload) -> None:
        self._results.append(frames)
        for link in self._listeners:
            self._send(link, [frames])

    def _send(self, link: Link, results: Sequence[Frames]) -> None:
        for frames in results:
            for frame in frames:
                self._pacer.send(link, frame, RESULT_LAG)

    def finish(self) -> None:
        self._findings.combiner.free()
        self._over.set()

    def _combine(self, chunk: Chunk, inputs: Sequence[Input], note_loss: NoteLoss | None) -> Payload:
        values, codec = self._findings.combiner.values(chunk, inputs), codec_for(chunk.codec)
        clips = chunk.aggregator in ("clip", "centered_clip")
        if clips and len(inputs) < MIN_WITNESSES and (left := self._norm_left) is not None:
            norm = float(torch.linalg.vector_norm(values, dtype=torch.float64))
            self._norm_left = math.sqrt(max(left**2 - norm**2, 0.0))
            values = values if norm <= left else values.mul_(left / norm)
        result = codec.encode_result(values)
        # Under a robust rule it would swell our next contribution, which would then be clipped.
        if chunk.aggregator == "mean" and codec.lossy and note_loss is not None:
            note_loss(chunk, values, result)
        return as_bytes(result)

    def _forget_if_served(self) -> None:
        if not self._unserved:
            self._results = []

    def close(self) -> None:
        """No further member is served. If the share is unfinished, those being served lose their links."""
        self._unserved.clear()
        self._results = []
        if not self._over.is_set():
            self._over.set()
            self._error = self._error or PeerError(self._mesh.me, "the attempt is over")
            for sender in self._senders.values():
                sender.ended = True
            self._room.notify()
            for link in (*self._listeners, *self._waiting):
                self._mesh.abandon(link, 0.0)

    # Waiting, and deciding not to

    async def _await_chunk(self, position: int) -> None:
        self._awaited = position
        self._missing = dict.fromkeys(s for s in self._active() if len(s.arrivals) <= position)
        since = now()
        while self._missing and self._error is None:
            awaited = list(self._missing)
            await self._news.wait(self._plan.slack / CHECKS_PER_SLACK or PATIENCE)
            if self._error is None:
                self._charge(awaited, position, since)
                since = now()
                self._cut_laggards()
        if self._error is not None:
            raise self._error

    def _charge(self, awaited: Sequence[_Sender], position: int, since: float) -> None:
        """Waiting counts against a contributor only while half are a chunk ahead, or have finished.

        Until then our own link may be what everyone waits for.
        """
        active, ahead = self._active(), min(position + 1, len(self._chunks) - 1)
        times = sorted(sender.arrivals[ahead] for sender in active if len(sender.arrivals) > ahead)
        if 2 * len(times) < len(active) or not active:
            return
        since, held = max(since, times[(len(active) - 1) // 2]), self._findings.held
        for sender in awaited:
            until = sender.arrivals[position] if len(sender.arrivals) > position else now()
            if until > since and not (self._is_excused and self._is_excused(sender.seat)):
                held[sender.id] = held.get(sender.id, 0.0) + until - since

    def _cut_laggards(self) -> None:
        """While all that arrives keeps to the plan, a slow flow only lends its turn to the others."""
        plan, active, elapsed = self._plan, self._active(), now() - self.began
        if not self._missing:
            return
        arrived = sum(sender.progress for sender in active) / (len(active) * len(self._chunks))
        behind = elapsed - arrived * plan.seconds
        for sender in list(self._missing):
            slack = plan.slack + (TRUSTED_SLACK + 2 * plan.seconds if sender.seat.trusted else 0.0)
            held = self._findings.held.get(sender.id, 0.0)
            if sender.link is None and elapsed > 0.75 * PATIENCE + plan.seconds:
                self.cut(PeerError(sender.id, "never began its part"))  # before those who wait for us give up
            elif (
                min(held, behind) > slack
                and len(self._active()) > self._quorum
                and sender.id != self._mesh.me
            ):
                error = PeerError(sender.id, f"kept the others waiting for {held:.1f} s")
                if self._outlet and sender.seat.reduces and min(held, behind) < CARRIER_SLACKS * slack:
                    self._outlet.reroute(error)  # its lane may be what fills its uplink
                else:
                    self.cut(error, late=True)


def _turns(plan: Plan) -> dict[str, float]:
    """The seconds after which each is sent the results. The first work longer, so the order changes."""
    peers = [seat.contact.id for seat in plan.seats if plan.stagger and seat.listens and not seat.trusted]
    Random(plan.id).shuffle(peers)
    return {peer: plan.stagger * place / len(peers) for place, peer in enumerate(peers)}
