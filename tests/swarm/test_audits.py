"""What the trusted reducer's audits and bounds do to volunteers that lie. The runs are simulated."""

import asyncio
import json
from collections import Counter
from unittest.mock import patch

import pytest
import torch

from benchmarks.liars import PROVEN, Liars
from collabopt import AdmissionError
from collabopt.admission.keys import is_signed
from collabopt.codecs.aggregators import clip
from collabopt.codecs.base import BLOCK_ALIGNMENT
from collabopt.protocol.framing import parse_message
from collabopt.protocol.messages import Complaint
from collabopt.protocol.spec import MAX_PIECES, Layout, Section
from collabopt.swarm.allreduce.checks import UNDERFLOW, AuditDraw, audit_chance
from collabopt.swarm.allreduce.chunks import PIECES_WANTED, as_bytes, as_tensor, codec_for, pieces_of, split
from collabopt.swarm.allreduce.relay import Relay
from collabopt.swarm.allreduce.signatures import Signer
from collabopt.swarm.rpc.link import PeerError
from tests.sim.public import MBIT
from tests.sim.scale import LIGHT, Scale, grouped_run, hang_up_on, two_lie

CHANCE = "collabopt.swarm.allreduce.checks.audit_chance"
SMALL_MODEL = Scale(
    chunks=4,
    chunk_values=8 * BLOCK_ALIGNMENT,
    values=120_001,
    organiser=(8 * MBIT,) * 2,
    link=(16 * MBIT,) * 2,
)
"""As the demo's: a lane is one chunk of eight pieces. The last piece is short."""


def layout_of(numel, codec="none"):
    return Layout(phases=((Section(numel=numel, codec=codec),),))


def decoded(codec, payload, numel):
    codec_for(codec).check(as_tensor(payload), numel)
    codec_for(codec).decode(as_tensor(payload), values := torch.empty(numel))
    return values


@pytest.mark.parametrize("codec", ["none", "fp16", "bf16", "int8", "int4", "topk:k=64"])
@pytest.mark.parametrize("numel", [1, 4096, 4097, 30_001, 32_768])
def test_the_pieces_of_a_chunk_hold_its_very_values(codec, numel):
    [[chunk]] = (layout := layout_of(numel, codec)).chunks
    payload, pieces = as_bytes(codec_for(codec).encode(torch.randn(numel))), pieces_of(layout, chunk)
    parts = [decoded(codec, each, p.numel) for each, p in zip(split(payload, pieces), pieces, strict=True)]
    assert torch.equal(torch.cat(parts), decoded(codec, payload, numel))


@pytest.mark.parametrize("codec", ["none", "int8"])
@pytest.mark.parametrize("numel", [133_120, 1 << 18, 600_000, 1 << 20, 3_000_000, 10_000_000, 124_000_000])
def test_a_model_has_pieces_enough_and_a_large_ones_are_its_chunks(codec, numel):
    [chunks] = (layout := layout_of(numel, codec)).chunks
    counts = [len(pieces_of(layout, chunk)) for chunk in chunks]
    assert max(counts) <= MAX_PIECES
    assert PIECES_WANTED // 2 <= sum(counts) <= max(PIECES_WANTED, len(chunks))


@pytest.mark.parametrize("centered", [False, True])
def test_a_block_is_clipped_alike_whatever_a_contributor_puts_in_the_others(centered):
    """Or it could have an honest volunteer banned. Here a huge block takes the whole chunk into fp64."""
    rows = torch.randn(5, 2, BLOCK_ALIGNMENT, generator=torch.Generator().manual_seed(0))
    rows[0, 0], rows[0, 1], rows[1:3, 1] = 1e30, 1e-30, 0.0
    whole, piece = (
        clip(each.flatten(1).contiguous(), [4] * 5, [1.0] * 5, centered=centered)
        for each in (rows, rows[:, 1:])
    )
    assert (whole.values[BLOCK_ALIGNMENT:] - piece.values).norm() < UNDERFLOW


@pytest.fixture(scope="module")
def plan():
    """Of eight contributors in one group."""
    with grouped_run(LIGHT, same_start=True, min_peers=8) as run:
        run.until_grouped()
        return run.plan


def test_every_piece_has_the_same_chance_and_no_chunk_of_a_small_group_escapes(plan):
    layout, counts = layout_of(8 * BLOCK_ALIGNMENT), Counter()
    for secret in range(2000):
        pieces = AuditDraw(plan, layout, Signer(secret.to_bytes(32)), ()).pieces(1, 0)
        assert len(set(pieces)) in (1, 2)
        counts.update(pieces)
    assert [counts[number] / 2000 for number in range(8)] == pytest.approx([1.5 / 8] * 8, abs=0.03)


def test_sparse_contributions_are_all_audited_while_they_weigh_no_more_than_their_result(plan):
    assert audit_chance(plan, layout_of(100_000, "topk:k=64")) == 1.0


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"codec": "int4"},
        {"codec": "auto"},
        {"codec": "fp16", "aggregator": "clip"},
        {"aggregator": "mean"},
    ],
    ids=str,
)
def test_no_flipped_lane_of_a_small_model_is_ever_used(recipe):
    with Liars() as liars, grouped_run(SMALL_MODEL, limits={"worthwhile": 9.0}, **recipe) as run:
        world = run.world
        chosen, since = two_lie(run, liars, "everywhere"), world.now
        world.goes_on(*(node for node in run.volunteers if node not in chosen), rounds=3)
        assert world.sent("shown")
        assert {event.peer for event in world.events("banned")} == {node.name for node in chosen}
        for node in chosen:
            first, *_ = claims = world.sent("reduced", by=node, since=since)
            assert liars.told[node.name] >= len(claims)
            assert len(world.history(first.at)) == len(world.history(claims[-1].at)), "all in one round"
            assert world.sent("reroute", since=first.at)[0].at < world.history(first.at)[0].at


def test_where_every_chunk_is_audited_a_lost_line_is_one_strike_as_anywhere():
    with grouped_run(SMALL_MODEL, limits={"worthwhile": 9.0}) as run:
        world = run.world
        run.until_grouped()
        unlucky = run.reducers[0]
        lost = world.instead_of(unlucky, "show", lambda stream, parts: stream.reset())
        world.await_rounds(2)
        assert lost.fired
        [conduct] = run.organiser.member._coordinator._volunteers._conduct.values()
        assert (conduct.strikes, conduct.owed_audits) == (1, 3)


def test_a_member_that_hangs_up_cannot_make_a_volunteer_seem_to_evade():
    """The audit of the chunk before is still open, and its answer takes longer than the slack."""
    scale = SMALL_MODEL._replace(reachable=2, organiser=(MBIT, MBIT))
    with (
        grouped_run(scale, limits={"worthwhile": 9.0}, aggregator="mean") as run,
        patch(CHANCE, lambda *_: 1.0),
    ):
        world = run.world
        run.until_grouped(within=600)
        member, victim = next(node for node in run.volunteers if node.host.reach != "open"), run.reducers[0]
        member.odd, streams = True, []

        def send_it_one_chunk(stream, parts):
            streams.extend([stream] * (stream.remote == victim.name))
            if stream.remote != victim.name or len(streams) == 1:
                stream.transmit(parts)

        world.instead_of(member, "data", send_it_one_chunk, times=float("inf"))
        world.after(victim, "reduced", lambda _: streams[0].reset())
        world.until(lambda: world.sent("reroute"), within=600)
        conducts = run.organiser.member._coordinator._volunteers._conduct
        assert not any(conduct.owed_audits for conduct in conducts.values())


@pytest.mark.parametrize("lie", PROVEN)
def test_a_proven_liar_is_banned_with_the_evidence_and_nobody_else_is(lie):
    """A lane has several pieces here. With a single one, a liar in a hundred would outlast twenty rounds."""
    with Liars() as liars, grouped_run(SMALL_MODEL, limits={"worthwhile": 9.0}) as run:
        world = run.world
        chosen = two_lie(run, liars, lie)
        last = run.organiser.head.epoch + 20
        world.until(lambda: len(world.events("banned")) == 2 or run.organiser.head.epoch > last, 300)
        world.goes_on(*(node for node in run.volunteers if node not in chosen), rounds=1)
        assert {event.peer for event in world.events("banned")} == {node.name for node in chosen}
        assert not world.events("excluded")
        for event in world.events("banned") if lie != "withholds" else ():  # which signs nothing
            evidence = json.loads(event.evidence)
            assert is_signed(*(bytes.fromhex(evidence[name]) for name in ("key", "statement", "signature")))
        assert all(isinstance(node.member.error, AdmissionError) for node in chosen)
        assert "banned" in str(chosen[0].member.error)


def put_on_probation(run, node):
    volunteers = run.organiser.member._coordinator._volunteers
    volunteers._put_on_probation(volunteers._table.members[node.name]).strikes = 1


def hold_back(world, sender, name, seconds, to):
    """That frame is late, and all that follows it on its stream, heartbeats too."""
    held = {}

    def delay(stream, parts):
        if stream.remote == to.name and stream not in held:
            transmit, held[stream] = stream.transmit, []
            stream.transmit = held[stream].append

            def release():
                del stream.transmit
                for each in held[stream] if stream in stream.host.streams else ():
                    transmit(each)

            world.timeline.call_later(seconds, release)
        stream.transmit(parts)

    return world.instead_of(sender, name, delay, times=float("inf"))


@pytest.mark.parametrize("trouble", ["colluders", "slow_line", "slow_arithmetic", "failed_part"])
def test_an_honest_volunteer_on_probation_that_loses_its_lane_is_not_banned(trouble, monkeypatch):
    with grouped_run(LIGHT._replace(reachable=3)) as run:
        world = run.world
        run.until_grouped()
        world.await_rounds(1)
        victim, since = run.reducers[0], world.now
        put_on_probation(run, victim)
        take = Relay._take

        async def slowly(relay, position):
            await asyncio.sleep(30 * (relay._mesh.me == victim.name))
            return await take(relay, position)

        if trouble == "colluders":  # too many for it to go on without
            for node in [node for node in run.volunteers if node.host.reach != "open"][:4]:
                node.odd = True
                hold_back(world, node, "signed", 30, to=victim)
        elif trouble == "slow_line":
            hold_back(world, victim, "reduced", 4.5, to=run.organiser)
        else:
            monkeypatch.setattr(Relay, "_take", slowly)
        if trouble == "failed_part":  # and the coordinator is slow to hear of it

            def fail(_):
                world.disarm()
                world.instead_of(victim, "failed", lambda *_: None)
                exchange = victim.member._session._attempt.exchange
                victim.loop.call_soon(lambda: exchange._tasks.create_task(refuse(victim)))

            world.after(victim, "working", fail)
        world.until(lambda: world.sent("reroute", to=victim, since=since), within=120)
        assert world.sent("receipt", by=victim, since=since)
        world.await_rounds(1)
        assert not world.events("banned")


def test_nor_is_one_that_sends_a_heartbeat_in_every_turn_of_a_stalling_loop():
    """Also in those between its giving up and the end of its stream, and between its last result and that."""
    with grouped_run(LIGHT._replace(reachable=3)) as run:
        world = run.world
        run.until_grouped()
        victim, since = run.reducers[0], world.now
        begin, others = Relay._reduce, [node for node in run.volunteers if node.host.reach != "open"][:4]

        async def reduce(relay, link, offload):
            def beat(turns):
                if turns and not link.idle:
                    link.ping()
                    victim.loop.call_soon(beat, turns - 1)

            try:
                await begin(relay, link, offload)
            finally:
                beat(8 * (relay._mesh.me == victim.name))

        with patch.object(Relay, "_reduce", reduce):
            put_on_probation(run, victim)
            world.await_rounds(2)
            assert world.sent("receipt", by=victim, since=since)
            assert not world.sent("complaint", since=since)
            for node in others:
                node.odd = True
                world.instead_of(node, "signed", hang_up_on(victim), times=float("inf"))
            put_on_probation(run, victim)
            world.until(lambda: world.sent("reroute", since=since))
        assert not world.events("banned")


async def refuse(node):
    raise PeerError(node.name, "a fault of its own")


@pytest.mark.parametrize("shown", ["another_chunk", "another_member"])
def test_a_receipt_proves_nothing_of_a_chunk_that_never_came(shown):
    with grouped_run(LIGHT._replace(chunks=16, reachable=3)) as run:
        world = run.world
        run.until_grouped()
        world.await_rounds(1)
        victim, receipts = run.reducers[0], {}
        accuser, friend, *_ = (node for node in run.volunteers if node.host.reach != "open")
        accuser.odd = True
        put_on_probation(run, victim)

        def note(stream, parts):
            receipt = parse_message(parts[1])
            receipts[stream.remote, receipt.chunk] = receipt.signature
            stream.transmit(parts)

        def stop_after_one(stream, parts):
            has_one = stream.remote == victim.name and any(peer == accuser.name for peer, _ in receipts)
            stream.reset() if has_one else stream.transmit(parts)

        world.instead_of(victim, "receipt", note, times=float("inf"))
        world.instead_of(accuser, "signed", stop_after_one, times=float("inf"))
        world.until(lambda: (seat := world.commits[-1].plan.seat_of(accuser.name)) and seat.missed)
        plan, coordinator = world.commits[-1].plan, run.organiser.member._coordinator
        [(chunk, _)] = plan.seat_of(accuser.name).missed
        receipt = receipts[(accuser.name, chunk - 1) if shown == "another_chunk" else (friend.name, chunk)]
        for lane, claimed in enumerate([chunk, chunk - 1]):
            complaint = Complaint(attempt=plan.attempt, lane=lane, chunk=claimed, receipt=receipt)
            accuser.loop.call_soon(accuser.member._session._link.send, complaint)
        world.run(0.3)
        assert sum(not heard[-1] for heard in coordinator._rounds._last.complaints) == 2
        assert not world.events("banned")


def test_one_that_has_evaded_an_audit_is_audited_again_for_certain():
    """So few are reachable that it is given a lane again."""
    with Liars() as liars, grouped_run(LIGHT._replace(reachable=3)) as run:
        world = run.world
        run.until_grouped()
        liar = run.reducers[0]
        liars.lies[liar.name], liar.odd = "evades", True
        with patch(CHANCE, lambda *_: 1.0):
            world.until(lambda: world.sent("reroute", to=liar))
        with patch(CHANCE, lambda *_: 0.0):
            world.until(lambda: world.warned("may not reduce for others") == {liar.name}, within=60)


def test_a_lie_that_no_audit_sees_is_no_larger_than_a_contribution(monkeypatch):
    monkeypatch.setattr(CHANCE, lambda *_: 0.0)
    with Liars() as liars, grouped_run(LIGHT) as run:
        begin = run.world.referee.begin_batch
        monkeypatch.setattr(run.world.referee, "begin_batch", lambda node, _: begin(node, 1.0))
        run.until_grouped()
        for node in run.volunteers:
            liars.lies[node.name], node.odd = "hugely", True
        run.world.await_rounds(2)
        assert liars.told.total()
        [entry] = run.organiser.member._sync.history.after(run.plan.parent)
        run.organiser.engine.method.exchanges[0].decode(entry, mean := torch.empty(8 * BLOCK_ALIGNMENT))
        honest = torch.cat([p.grad.flatten() for p in run.volunteers[0].model.parameters()])
        torch.testing.assert_close(mean[BLOCK_ALIGNMENT:], -1.5 * honest[BLOCK_ALIGNMENT:], rtol=1e-3, atol=0)


def test_a_ban_outlasts_the_coordinator():
    with Liars() as liars, grouped_run(LIGHT) as run:
        world = run.world
        liar = two_lie(run, liars, "to_some")[0]
        world.until(lambda: liar.member.error)
        world.kill(liar)
        run.organiser.member._coordinator.resign()
        world.await_rounds(1)
        (again := world.restart(liar)).odd = True
        world.until(lambda: again.member and again.member.error, 60)
        assert "banned" in str(again.member.error)
