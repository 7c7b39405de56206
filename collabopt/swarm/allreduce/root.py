"""The trusted reducer of a round in groups: it checks the groups' results, combines them, and signs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from math import inf
from statistics import median_low

import numpy

from collabopt._util.tasks import Signal
from collabopt.codecs.aggregators import Floats
from collabopt.protocol.contact import Contact
from collabopt.protocol.messages import Brief, Cut, Evidence, Part, Reroute, Resume, Sealed
from collabopt.protocol.records import MAX_SECONDS, MIN_WITNESSES, Plan, Seat
from collabopt.protocol.spec import Chunk, Layout
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.checks import AuditDraw, Bounds, audited_vectors, inputs_a_result
from collabopt.swarm.allreduce.chunks import as_bytes, codec_for, norms_chunk, receive_chunk
from collabopt.swarm.allreduce.combine import LOOP_VALUES, Combiner, Input
from collabopt.swarm.allreduce.mesh import Mesh, PartServer
from collabopt.swarm.allreduce.reducer import CHECKS_PER_SLACK, Findings, NoteLoss, Reducer
from collabopt.swarm.allreduce.sources import Claim, LaneSource, SourceContext
from collabopt.swarm.environment import Offload, now
from collabopt.swarm.rpc.link import Link, Payload, PeerError
from collabopt.swarm.timeouts import PATIENCE, TRUSTED_SLACK

DECLARED_SHARE = 0.75
"""Of the contributors, so many must have declared their norms before the bounds are set."""
LEEWAY = 1.5
"""A chunk may take so many times as long as planned, or as in the quickest lane, before the wait counts."""


class _Server:
    """Makes a function the server of a part."""

    def __init__(self, serve: Callable[[Link], Awaitable[None]], close: Callable[[], None]) -> None:
        self._serve, self._close = serve, close

    async def serve(self, link: Link) -> None:
        await self._serve(link)

    def close(self) -> None:
        self._close()


class _Lane:
    """One run of chunks, which all groups' sources go through in step."""

    def __init__(self, share: range, sources: dict[int, LaneSource]) -> None:
        self.share = share
        self.sources = sources
        self.position = 0
        self.waiting_since: float | None = None
        self.ended_at: float | None = None
        self.combiner = Combiner()

    def close(self) -> None:
        for source in self.sources.values():
            source.close()


class Root:
    """What travels beside the vector comes to it from every contributor, and is reduced as in any round."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        mesh: Mesh,
        signer: signatures.Signer,
        offload: Offload,
        report: Callable[[Reroute], None],
        brief: Brief,
    ) -> None:
        self._plan = plan
        self._layout = layout
        self._mesh = mesh
        self._signer = signer
        self._offload = offload
        self._lane_seconds = brief.lane_seconds
        self._began = now()
        self._uplink_free_at = now()
        """When the results that volunteers have been given, in all lanes, should have left."""
        self._chunks = layout.chunks_in(plan.codec)[0]
        self._contributors = {seat.contact.id for seat in plan.seats if seat.samples}
        self._declared: dict[str, Payload] = {}
        self._bounds: Bounds | None = None
        self._changed = Signal()
        self.findings = Findings()
        beside = range(layout.vector_chunks, len(self._chunks))
        self._beside = Reducer(plan, layout, 0, beside, mesh, self.findings) if beside else None
        volunteers = {seat.reduces: seat for seat in plan.seats if seat.reduces}
        draw = AuditDraw(plan, layout, signer, brief.suspects)
        inputs = inputs_a_result(plan, layout)
        shared = SourceContext(
            plan, layout, mesh, offload, draw, inputs, report, self._is_excused, self._changed
        )
        groups = [group for group in range(plan.groups + 1) if plan.members_of(group)]
        self._lanes = [
            _Lane(share, {g: LaneSource(shared, g, share, volunteers.get((g, lane))) for g in groups})
            for lane, share in enumerate(layout.lanes(plan.lanes))
        ]
        part = partial(Part, plan=plan.id, phase=0)
        self.servers: dict[Part, PartServer] = {part(): _Server(self._serve_beside, self._close_beside)}
        for number, lane in enumerate(self._lanes):
            self.servers[part(lane=number)] = _Server(partial(self._serve_member, lane), lane.close)
            self.servers[part(lane=number, of_group=True)] = _Server(
                partial(self._serve_group, lane), lane.close
            )
        for each, server in self.servers.items():
            mesh.offer(each, server)

    # Streams

    async def _serve_beside(self, link: Link) -> None:
        if self._layout.robust and link.remote in self._contributors:
            try:
                declared = await receive_chunk(link, norms_chunk(self._layout), PATIENCE + self._plan.seconds)
            except PeerError as error:
                self.drop(error, reduces=False)
                raise
            if self._bounds is None and link.remote in self._contributors:
                self._declared.setdefault(link.remote, declared)
                self._changed.notify()
        if self._beside is not None:
            await self._beside.serve(link)
        link.idle = True

    def _close_beside(self) -> None:
        if self._beside is not None:
            self._beside.close()

    async def _serve_member(self, lane: _Lane, link: Link) -> None:
        if (seat := self._plan.seat_of(link.remote)) is None or not seat.listens:
            raise PeerError(link.remote, "began a part that is not open to it")
        resume = await link.receive(Resume, limit=256, patience=PATIENCE)
        source = lane.sources[seat.group]
        if seat.group and self._plan.has_many_groups:
            # A group's uploads would crowd out the volunteers' results, and so hold up every lane.
            at_most = self._plan.seconds / 2 / len(lane.share)
            await source.defer_uploads(lambda: not self._volunteers_fill_link(lane), at_most)
        await source.members.serve(link, resume)

    def _volunteers_fill_link(self, lane: _Lane) -> bool:
        """With what the lanes that are no further than this one wait for. A few late results do not."""
        awaited = [
            source
            for other in self._lanes
            if lane.ended_at is None and other is not lane and other.position <= lane.position
            for source in other.sources.values()
            if source.volunteer and not source.has(other.position)
        ]
        return len(awaited) >= len(self._lanes) or any(source.has_delivered for source in awaited)

    async def _serve_group(self, lane: _Lane, link: Link) -> None:
        seat = self._plan.seat_of(link.remote)
        if seat is None or seat.reduces is None or lane is not self._lanes[seat.reduces[1]]:
            raise PeerError(link.remote, "began a part that is not open to it")
        await lane.sources[seat.reduces[0]].serve(link)

    def drop(self, error: PeerError, *, reduces: bool = True) -> None:
        if (seat := self._plan.seat_of(error.peer)) is None:
            return
        if seat.reduces and reduces:
            self._lanes[seat.reduces[1]].sources[seat.reduces[0]].take_over(error.cause)
        if seat.samples:
            for lane in self._lanes:
                lane.sources[seat.group].members.cut(error)
            if self._beside is not None:
                self._beside.cut(error)
            self._contributors.discard(error.peer)
            self._declared.pop(error.peer, None)
            self._changed.notify()

    # Reducing

    async def run(self, note_loss: NoteLoss | None) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._beside is not None:
                tasks.create_task(self._beside.run(self._offload, None))
            if self._layout.robust:
                await self._set_bounds()
            watch = tasks.create_task(self._keep_watch())
            async with asyncio.TaskGroup() as lanes:
                for lane in self._lanes:
                    lanes.create_task(self._reduce(lane, note_loss))
            watch.cancel()

    async def _set_bounds(self) -> None:
        plan, declared = self._plan, self._declared
        for share, patience in (DECLARED_SHARE, plan.seconds + plan.slack), (0.5, PATIENCE):
            if await self._changed.until(partial(self._have_declared, share), patience):
                numel = self._layout.phases[0][0].numel
                self._bounds = await self._offload(partial(Bounds.of, list(declared.values()), numel))
                self._declared = {}
                return
        raise PeerError(self._mesh.me, "most contributors never began their parts")

    def _have_declared(self, share: float) -> bool:
        return len(self._declared) >= max(share * len(self._contributors), 1)

    async def _reduce(self, lane: _Lane, note_loss: NoteLoss | None) -> None:
        for position, index in enumerate(lane.share):
            lane.position, lane.waiting_since, chunk = position, now(), self._chunks[index]
            taken = [(source, await source.take(lane.position)) for source in lane.sources.values()]
            lane.waiting_since = None
            counts = [len(found.contributors if isinstance(found, Claim) else found) for _, found in taken]
            if sum(counts) < self._plan.quorum:
                raise PeerError(self._mesh.me, "too few contributors are left")
            combine = partial(self._combine, chunk, taken, lane.combiner, note_loss)
            vectors = sum(1 if isinstance(found, Claim) else len(found) for _, found in taken)
            slow = vectors * chunk.numel > LOOP_VALUES and chunk.aggregator != "mean"
            result = await self._offload(combine) if slow else combine()
            await self._answer(lane, self._signer.seal(self._plan, index, result), result)
        lane.ended_at = now()
        lane.combiner.free()

    async def _answer(self, lane: _Lane, seal: Sealed, result: Payload) -> None:
        """Volunteers have yet to pass it on, so they get a head start on a group that has lost its own."""
        orphans = [source for source in lane.sources.values() if source.group and not source.volunteer]
        for source in lane.sources.values():
            if source not in orphans:
                source.answer(seal, result)
        a_copy = self._lane_seconds * self._plan.groups / (len(lane.share) * len(self._plan.seats))
        self._uplink_free_at = max(self._uplink_free_at, now()) + a_copy * (self._plan.groups - len(orphans))
        head_start = min(self._uplink_free_at - now(), self._plan.seconds / 2 / len(lane.share))
        await asyncio.sleep(head_start if orphans else 0)
        for source in orphans:
            source.answer(seal, result)

    def _combine(
        self,
        chunk: Chunk,
        taken: Sequence[tuple[LaneSource, Claim | list[Input]]],
        combiner: Combiner,
        note_loss: NoteLoss | None,
    ) -> Payload:
        """Enough groups to outvote one of them are combined by the run's rule, and fewer by a mean."""
        parts = [self._bounded(chunk, self._part(chunk, source, found)) for source, found in taken if found]
        voters = sum(source.group > 0 for source, found in taken if found)
        values = combiner.values(chunk if voters >= MIN_WITNESSES else _as_mean(chunk), parts)
        result = (codec := codec_for(chunk.codec)).encode_result(values)
        if chunk.aggregator == "mean" and codec.lossy and note_loss is not None:
            note_loss(chunk, values, result)
        return as_bytes(result)

    def _part(self, chunk: Chunk, source: LaneSource, found: Claim | list[Input]) -> Input:
        """A group's result, as if one contributor had sent it."""
        if isinstance(found, Claim):
            seats, codec, payload = found.contributors, chunk.codec, found.payload
        else:
            seats, codec = [each.seat for each in found], "none"
            if source.group:
                values = source.findings.combiner.values(chunk, found)
            else:  # too few to judge one another by
                values = Combiner().values(_as_mean(chunk), [self._bounded(chunk, each) for each in found])
            payload = as_bytes(codec_for(codec).encode(values))
        samples = sum(seat.samples for seat in seats)
        seat = Seat.model_construct(
            contact=Contact(id=str(source.group)),
            samples=samples,
            sample_weight=sum(seat.weight for seat in seats) / samples,
        )
        level = self._bounds.usual / self._layout.phases[0][0].numel ** 0.5 if self._bounds else 0.0
        return Input(seat, codec, payload, level)

    def _bounded(self, chunk: Chunk, part: Input) -> Input:
        return part if self._bounds is None else self._bounds.apply(chunk, part)

    # Waiting, and deciding not to

    async def _keep_watch(self) -> None:
        """A volunteer may itself wait for a contributor until the slack is over, so it gets twice that."""
        plan, began, step = self._plan, now(), self._plan.slack / CHECKS_PER_SLACK or 1.0
        direct = sum(bool(seat.samples) for seat in plan.members_of(0))
        vectors = plan.groups + audited_vectors(plan.groups) + direct
        crossing = 2 * plan.seconds / (vectors * self._layout.vector_chunks)
        while True:
            await asyncio.sleep(step)
            elapsed = now() - self._began
            quickest = min(_seconds_a_chunk(lane, began) for lane in self._lanes)
            waiting = [
                (lane, source, now() - max(lane.waiting_since, source.due_from))
                for lane in self._lanes
                for source in lane.sources.values()
                if lane.waiting_since is not None and not source.has(lane.position)
            ]
            queued = crossing * sum(source.inputs_awaited(lane.position) for lane, source, _ in waiting)
            held_alone = self._note_held(waiting, step)
            for lane, source, waited in waiting:
                if source.inputs_awaited(lane.position):
                    # The plan's time includes the audits, so in a short lane `allowed` has most of theirs.
                    waited -= min(queued, (2 - LEEWAY / len(lane.share)) * plan.seconds)
                allowed = LEEWAY * max(plan.seconds / len(lane.share), quickest)
                if waited > allowed:
                    source.held += step
                stuck = self._is_stuck(lane, source, waited, elapsed)
                behind = now() - began - allowed * (lane.position + 1)
                held = self._note_lag(lane, source, max(waited - allowed, behind), step)
                late = max(held, held_alone) > 2 * plan.slack
                if stuck or (late and elapsed > plan.seconds + 2 * plan.slack):
                    self._stop_waiting(lane, source)

    def _is_excused(self, seat: Seat) -> bool:
        """A volunteer's own chunks for us queue behind its lane's, which a cut-off would lose too.

        That holds for a time only, since it can keep its lane open for as long as it likes.
        """
        if seat.reduces is None or now() - self._began > 2 * (self._plan.seconds + self._plan.slack):
            return False
        return self._lanes[seat.reduces[1]].sources[seat.reduces[0]].is_owed

    def _is_stuck(self, lane: _Lane, source: LaneSource, waited: float, elapsed: float) -> bool:
        """Whatever the other lanes show, since they may all be held up."""
        plan = self._plan
        if waited > 3 * plan.seconds + 4 * plan.slack:
            return True
        overdue = elapsed > 6 * plan.seconds + PATIENCE
        return source.volunteer is not None and (overdue or self._is_left_behind(lane))

    def _is_left_behind(self, lane: _Lane) -> bool:
        """With our link to itself, it has taken a whole plan's time for one chunk. No audit explains that."""
        ends = [each.ended_at or inf for each in self._lanes if each is not lane] or [inf]
        allowed = max(self._plan.seconds, self._seconds_to_take_over(lane)) + 2 * self._plan.slack
        return now() - max(*ends, lane.waiting_since or inf) > allowed

    def _note_lag(self, lane: _Lane, source: LaneSource, lag: float, seconds: float) -> float:
        """Returns the waiting that counts against the source, after so many more seconds of it.

        On a shared uplink chunks come in bursts, so a volunteer that delivers answers for its `lag` at most.
        """
        if source.volunteer is None or not source.has_delivered:
            return source.held
        held, peer = min(source.held, lag), source.volunteer.contact.id
        if held > 2 * self._plan.slack:  # it may keep its lane, but not for free
            self.findings.held[peer] = self.findings.held.get(peer, 0.0) + seconds
        return held - self._seconds_to_take_over(lane)

    def _seconds_to_take_over(self, lane: _Lane) -> float:
        """Its rest would cross our link beside that of every lane that we have taken over already."""
        taken = [each for each in self._lanes for s in each.sources.values() if s.group and not s.volunteer]
        left = (1 - each.position / len(each.share) for each in (lane, *taken) if each.ended_at is None)
        return self._lane_seconds * sum(left)

    def _note_held(self, waiting: Sequence[tuple[_Lane, LaneSource, float]], seconds: float) -> float:
        """If all that keeps the lanes waiting is one member that sends to us, returns for how long it has."""
        if any(source.volunteer for _, source, _ in waiting):
            return 0.0
        lacking = {s.contact.id for lane, source, _ in waiting for s in source.members.lacking(lane.position)}
        if len(lacking) != 1:
            return 0.0
        held, peer = self.findings.held, lacking.pop()
        held[peer] = held.get(peer, 0.0) + seconds
        return held[peer]

    def _stop_waiting(self, lane: _Lane, source: LaneSource) -> None:
        if source.volunteer is not None:
            source.take_over("it kept the others waiting")
            lane.waiting_since = now()
            return
        if self._plan.contributors <= self._plan.quorum:
            return  # a new attempt would need them all too
        even_trusted = source.held > TRUSTED_SLACK + 2 * self._plan.seconds
        for seat in source.members.lacking(lane.position):
            spared = self._is_excused(seat) or (seat.trusted and not even_trusted)
            if seat.contact.id != self._mesh.me and not spared:
                source.members.cut(PeerError(seat.contact.id, "kept the others waiting"), late=True)
                source.held = 0.0  # or the others would answer for the wait for this one

    # What it has found

    def cuts(self) -> tuple[Cut, ...]:
        in_lanes = (cut for lane in self._lanes for s in lane.sources.values() for cut in s.cuts.values())
        return (*in_lanes, *self.findings.cuts.values())

    def lag(self) -> float:
        ends = sorted(lane.ended_at or now() for lane in self._lanes)
        return min(ends[-1] - ends[max(min(len(ends) // 2, len(ends) - 2), 0)], MAX_SECONDS)

    def evidence(self) -> dict[str, Evidence]:
        """From the chunks that this peer has combined itself, scaled as if they had been the whole vector."""
        found = Combiner()
        for group in range(1, self._plan.groups + 1) if self._bounds else ():
            sums: dict[str, Floats] = {}
            for combiner in (each for lane in self._lanes for each in lane.sources[group].combiners):
                sums |= {peer: new + sums.get(peer, 0.0) for peer, new in combiner.sums.items()}
            if self._bounds and sums and (usual := median_low(each[0] for each in sums.values())):
                scale = self._bounds.usual**2 / usual
                found.sums |= {peer: numpy.clip(each * scale, -1e99, 1e99) for peer, each in sums.items()}
        return found.evidence()


def _as_mean(chunk: Chunk) -> Chunk:
    return chunk._replace(aggregator="mean")


def _seconds_a_chunk(lane: _Lane, began: float) -> float:
    if lane.ended_at is not None:
        return (lane.ended_at - began) / len(lane.share)
    return (now() - began) / max(lane.position, 1)
