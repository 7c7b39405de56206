"""Manifests and commits that a carrier passes on, under a trusted peer's signature."""

import asyncio
from contextlib import contextmanager, suppress

import pytest

from collabopt.protocol.framing import parse_message
from collabopt.protocol.messages import Carry, Want
from collabopt.protocol.records import Head
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.rpc.link import PeerError
from collabopt.swarm.run_file import visiting
from collabopt.swarm.sync.carrier import LINGER_SECONDS, Carrier
from collabopt.swarm.timeouts import SILENCE
from tests.sim.owned import framed
from tests.sim.recipe import RUN_ID
from tests.sim.scale import Scale, grouped_run
from tests.swarm.test_carriers import CARRIED, SMALL, STATE_CHUNKS, newcomers_cost

STRANGER = signatures.Signer(bytes(32))
ALWAYS = float("inf")


@contextmanager
def after_a_newcomer(scale=SMALL._replace(batch_seconds=2.0), **options):  # noqa: B008
    """The carriers hold its snapshot, which is two commits old."""
    with grouped_run(scale, same_start=False, **CARRIED | {"target": 12, "codec": "int8"} | options) as run:
        run.world.goes_on(*run.volunteers, rounds=30, within=600)
        run.world.goes_on(run.add(False), rounds=1)
        run.world.await_rounds(2)
        yield run


def change(message, **fields):
    return type(message)(**{name: getattr(message, name) for name in type(message).model_fields} | fields)


def forge(run, name, how):
    """Every volunteer alters each such message."""

    def send(stream, parts):
        stream.transmit(framed(how(parse_message(parts[1]))))

    return [run.world.instead_of(node, name, send, times=ALWAYS) for node in run.volunteers]


def signed_by_a_stranger(message):
    if message.type == "manifest":
        return change(message, signature=STRANGER.sign(signatures.pinned(message)))
    statement = signatures.committed(message.plan, message.digest, message.figures)
    return change(message, signature=STRANGER.sign(statement))


def test_a_newcomer_needs_no_manifest_and_few_digests_from_the_organiser():
    with after_a_newcomer() as run:
        world, since, newcomer = run.world, run.world.now, run.add(False)
        world.goes_on(newcomer, rounds=1)
        assert not world.sent("pin", since=since) and not world.sent("want", to=run.organiser, since=since)
        assert len(world.sent("manifest", to=newcomer)) == 1
        senders = [frame.sender for frame in world.sent("logged", to=newcomer)]
        assert senders.count(run.organiser.name) <= 1 < len(senders) - 1


FALSE_MANIFESTS = {
    "unsigned": lambda m: change(m, signature=None),
    "by a stranger": signed_by_a_stranger,
    "digests": lambda m: change(m, digests=m.digests[::-1]),
    "header": lambda m: change(m, header=m.header + b" "),
    "head": lambda m: change(m, head=change(m.head, epoch=m.head.epoch + 1)),
}


@pytest.mark.parametrize("lie", FALSE_MANIFESTS)
def test_a_false_manifest_sends_a_newcomer_to_the_donor(lie):
    with after_a_newcomer() as run:
        lies, newcomer = forge(run, "manifest", FALSE_MANIFESTS[lie]), run.add(False)
        run.world.goes_on(newcomer, rounds=1)
        assert sum(each.fired for each in lies) == 1
        [pin] = run.world.sent("pin", by=newcomer, to=run.organiser)
        assert pin.at < run.world.sent("want", by=newcomer)[0].at


FALSE_COMMITS = {
    "unsigned": lambda c: change(c, signature=None),
    "by a stranger": signed_by_a_stranger,
    "rate": lambda c: change(c, plan=change(c.plan, hyperparameters=(9.0, *c.plan.hyperparameters[1:]))),
    "figures": lambda c: change(c, figures={"loss": 0.0}),
    "digest": lambda c: change(c, digest=bytes(16)),
    "chunks": lambda c: change(c, chunks=c.chunks[::-1]),
    "excerpt": lambda c: change(c, plan=change(c.plan, whole=c.plan.summary, codec="int4")),
}


@pytest.mark.parametrize("lie", FALSE_COMMITS)
def test_a_false_commit_sends_a_newcomer_to_the_donor(lie):
    with after_a_newcomer() as run:
        lies, newcomer = forge(run, "logged", FALSE_COMMITS[lie]), run.add(False)
        run.world.goes_on(newcomer, rounds=1)
        assert any(each.fired for each in lies)
        missed = run.world.sent("logged", by=run.organiser, to=newcomer)
        assert len(missed) >= sum(each.fired for each in lies)


def test_signed_commits_out_of_order_are_not_applied():
    with after_a_newcomer() as run:
        skipped = [run.world.instead_of(node, "logged", lambda *_: None) for node in run.volunteers]
        run.world.goes_on(newcomer := run.add(False), rounds=1)
        assert sum(each.fired for each in skipped) == 1
        assert len(run.world.sent("logged", by=run.organiser, to=newcomer)) >= 2


def first_carrier_and_its_manifest(run):
    seen, since = [], run.world.now
    forge(run, "manifest", lambda manifest: seen.append(manifest) or manifest)
    run.world.goes_on(run.add(False), rounds=1)
    run.world.disarm()
    return run.world.nodes[run.world.sent("manifest", since=since)[0].sender], seen[0]


def drop_copies(*nodes):
    for node in nodes:
        for copy in node.member._dispatcher.carrier._copies.values():
            node.loop.call_soon(copy.close)


def replay(monkeypatch, manifest):
    async def send(_, link, *__):
        link.send(manifest)

    monkeypatch.setattr(Carrier, "_send_manifest", send)


def withhold_chunks(monkeypatch, node):
    bad, send = node.member._dispatcher.carrier, Carrier._send_state
    monkeypatch.setattr(
        Carrier, "_send_state", lambda self, *rest: asyncio.sleep(3000) if self is bad else send(self, *rest)
    )


def seconds_to_load(run, **link):
    since, newcomer = run.world.now, run.add(False, **link)
    run.world.until(lambda: newcomer.member and newcomer.member._sync.has_history, within=1500)
    return newcomer, run.world.now - since


def test_a_carrier_that_names_a_snapshot_which_has_gone_is_not_waited_for(monkeypatch):
    with after_a_newcomer() as run:
        first, manifest = first_carrier_and_its_manifest(run)
        drop_copies(*run.volunteers)
        run.world.await_rounds(1)
        replay(monkeypatch, manifest)
        withhold_chunks(monkeypatch, first)
        assert seconds_to_load(run)[1] < 2 * SILENCE


def test_a_slow_newcomer_keeps_its_snapshot_while_it_waits_for_a_carrier(monkeypatch):
    options = CARRIED | {"target": 12, "limits": {"snapshot_chunk": 4 << 10, "slowest_carrier": 200}}
    with grouped_run(SMALL._replace(batch_seconds=60.0), same_start=False, codec="int8", **options) as run:
        world, bad = run.world, run.volunteers[2]
        world.goes_on(*run.volunteers, rounds=4, within=1600)
        chunks = len(world.sent("want", by=seconds_to_load(run)[0]))
        drop_copies(bad)
        withhold_chunks(monkeypatch, bad)
        newcomer, took = seconds_to_load(run, down=1800)
        assert took > 2 * LINGER_SECONDS
        assert world.sent("manifest", to=newcomer)[0].sender != run.organiser.name
        assert len(world.sent("want", by=newcomer)) < 1.3 * chunks


@pytest.mark.parametrize("rounds", [0, 40], ids=["recent", "old"])
def test_a_manifest_replayed_after_its_snapshot_has_gone_costs_the_organiser_no_more(monkeypatch, rounds):
    with after_a_newcomer() as run:
        world, (_, manifest) = run.world, first_carrier_and_its_manifest(run)
        drop_copies(*run.volunteers)
        world.await_rounds(1 + rounds, within=600)
        replay(monkeypatch, manifest)
        since = world.now
        assert newcomers_cost(run, 3) * STATE_CHUNKS <= 1.5 * len(manifest.digests)
        assert sum(len(world.sent("manifest", by=node, since=since)) for node in run.volunteers) == 3
        # One that is too old is not even tried.
        first_pin = world.sent("pin", since=since)[0]
        assert (world.nodes[first_pin.sender] in run.volunteers) == (not rounds)


@pytest.mark.parametrize("method", ["_send_manifest", "_send_commits"])
def test_a_carrier_that_withholds_them_costs_one_silence(monkeypatch, method):
    took = []
    for withholds in False, True:
        with after_a_newcomer() as run:
            world = run.world
            if withholds:
                monkeypatch.setattr(Carrier, method, lambda _, link, *__: link.receive(Want, patience=600))
            since, newcomer = world.now, run.add(False)
            world.until(lambda: newcomer.head == run.organiser.head)  # noqa: B023
            took.append(world.now - since)
    assert took[0] + SILENCE / 2 < took[1] < took[0] + 1.5 * SILENCE


def test_a_contributor_asks_the_donor_how_it_counted():
    """In a crowd, a carrier's plans have no seat but the trusted reducer's."""
    with grouped_run(Scale(34, 8, 4, batch_seconds=0.5), duty="carry", codec="int8", target=64) as run:
        world, node = run.world, run.volunteers[1]
        world.goes_on(*run.volunteers, rounds=3, within=600)
        world.until(lambda: node.member._sync.prepared)
        world.freeze(node, 30)
        world.run(29)
        assert run.organiser.head.epoch > node.head.epoch + 1
        since = world.now
        world.until(lambda: world.sent("logged", to=node, since=since))
        assert world.sent("logged", to=node, since=since)[0].sender == run.organiser.name
        world.goes_on(node, rounds=1)


def test_carriers_that_hold_excerpts_give_what_the_coordinator_signed():
    """Though a seat has been amended."""
    with after_a_newcomer(Scale(34, 8, 16, batch_seconds=2.0), target=64) as run:
        world = run.world
        assert len(run.plan.seats) > 32
        unplugged = world.after(run.volunteers[1], "data", world.unplug)
        world.until(lambda: unplugged.fired)
        world.await_rounds(2)
        world.goes_on(newcomer := run.add(False), rounds=1)
        assert any(seat.missed for commit in world.history(unplugged.fired_at) for seat in commit.plan.seats)
        assert len(world.sent("logged", by=run.organiser, to=newcomer)) <= 1
        assert len(world.sent("logged", to=newcomer)) >= 4


def test_false_heads_do_not_use_up_a_carriers_turns_with_the_donor():
    with grouped_run(SMALL._replace(volunteers=8), **CARRIED) as run:
        world = run.world
        world.goes_on(*run.volunteers, rounds=1)
        world.run(100)  # until no carrier has a copy
        carriers = [node for node in run.volunteers if node.host.reach == "open"]

        async def pester(guest, epoch):
            async with visiting(RUN_ID, world.environments[guest.name]) as connections:
                for carrier in carriers:
                    with suppress(PeerError):
                        link = await connections.open(carrier.host.contact, anyone=True)
                        head = Head(epoch=epoch, id=guest.name.encode()[-16:], samples=0)
                        link.send(Carry(donor=run.organiser.name, head=head))
                        await link.receive_data(1 << 20)

        for guest in (node for node in run.volunteers if node not in carriers):
            for epoch in range(2):
                world.until(guest.loop.create_task(pester(guest, epoch)).done)
        assert len(world.sent("pin", by=carriers[0], since=100)) == 8
        assert newcomers_cost(run, 4) <= 1.5
