"""Volunteers that reduce and carry, among real peers on loopback."""

from math import inf

import pytest
import torch

import collabopt
from collabopt.peer import handle_of
from collabopt.swarm.allreduce.carried import LaneFeed
from collabopt.swarm.coordinator import groups, loading
from collabopt.swarm.sync.carrier import Carrier
from collabopt.swarm.sync.donor import Donor
from tests.support.reference import assert_identical
from tests.support.swarms import together
from tests.swarm.test_real_owned_run import new_run  # noqa: F401

PEERS, ROUNDS, RATE = 6, 9, 0.1


def make_model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(512, 256)


def loss_of(model, peer, epoch):
    batch = torch.randn(4, 512, generator=torch.Generator().manual_seed(100 * peer + epoch))
    return model(batch).square().mean()


@pytest.fixture
def start(new_run, monkeypatch):  # noqa: F811
    # On loopback the owner alone is as quick as the volunteers, and probes differ a hundredfold by chance.
    # The choices that go by them are tested on simulated links.
    monkeypatch.setattr(groups, "WORTHWHILE", inf)
    monkeypatch.setattr(loading, "CARRIERS_GAIN", 0)
    monkeypatch.setattr("collabopt.swarm.coordinator.members.ALIKE", inf)
    # All share this process, so one pause of it would have every guest give up its lanes.
    monkeypatch.setattr("collabopt.swarm.coordinator.timing.SLACK_SECONDS", 30)
    run = new_run("open")

    def join(peer, kind, seed=0, **options):
        model = make_model(seed)
        inner = torch.optim.SGD(model.parameters(), lr=RATE)
        member = kind(
            model, inner, peer=peer, run_id=peer.run_id, batch_size_per_step=4, min_peers=PEERS, **options
        )
        member.model, member.peer_id = model, peer.peer_id
        return run.stack.enter_context(member)

    def start(kind, duty="reduce", **options):
        """The owner trains too, and the last volunteer declines."""
        handle_of(owner := run.owner()).enlist_volunteers(duty)
        members = [join(owner, kind, **options)]
        guests = together(lambda index: run.guest(client_mode=index == PEERS - 1), range(1, PEERS))
        members += [join(guest, kind, **options) for guest in guests]
        return members, guests, lambda: join(run.guest(), kind, seed=1, **options)

    return start


def train(members):
    """Returns each round's reducers."""

    def work(index):
        member, reducers = members[index], []
        while member.local_epoch < ROUNDS:
            loss_of(member.model, index, member.local_epoch).backward()
            member.step()
            member.zero_grad()
            reducers.append(set(member.last_round.shares) if member.last_round else set())
        return reducers

    return together(work, range(PEERS))[0]


def test_the_mean_is_exact_through_volunteers_and_a_newcomer_loads_through_them(start, monkeypatch):
    carried, serve = [], Carrier.serve
    monkeypatch.setattr(Carrier, "serve", lambda *args: carried.append(args[2]) or serve(*args))
    members, guests, add_newcomer = start(collabopt.CollaborativeOptimizer, target_batch_size=1)
    reducers = train(members)
    assert len(reducers[-1]) > 1
    assert reducers[-1] <= {guest.peer_id for guest in guests[:-1]}
    assert_as_plain_pytorch(members[0].model)
    assert_identical(*(member.model for member in (*members, add_newcomer())))
    assert carried


def test_a_second_newcomer_loads_with_no_stream_to_the_donor(start, monkeypatch):
    askers, serve = set(), Donor.serve
    monkeypatch.setattr(Donor, "serve", lambda *args: askers.add(args[1].remote) or serve(*args))
    members, _, add_newcomer = start(collabopt.CollaborativeOptimizer, target_batch_size=1)
    train(members)
    first, second = add_newcomer(), add_newcomer()
    assert_identical(members[0].model, first.model, second.model)
    assert first.peer_id in askers and second.peer_id not in askers


def test_it_is_exact_too_where_volunteers_only_pass_the_result_on(start, monkeypatch):
    servers, serve = set(), LaneFeed.serve
    monkeypatch.setattr(LaneFeed, "serve", lambda feed, link: servers.add(feed._mesh.me) or serve(feed, link))
    members, guests, _ = start(collabopt.CollaborativeOptimizer, "carry", target_batch_size=1)
    [owner] = set().union(*train(members))
    assert len(servers) > 2
    assert servers - {owner} <= {guest.peer_id for guest in guests[:-1]}
    assert_as_plain_pytorch(members[0].model)
    assert_identical(*(member.model for member in members))


def assert_as_plain_pytorch(model):
    reference = make_model()
    optimizer = torch.optim.SGD(reference.parameters(), lr=RATE)
    for epoch in range(ROUNDS):
        (sum(loss_of(reference, peer, epoch) for peer in range(PEERS)) / PEERS).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_diloco_stays_identical_through_volunteers_under_a_robust_rule_and_a_lossy_codec(start):
    members, guests, _ = start(collabopt.DiLoCo, sync_every=1, aggregator="centered_clip", codec="int8")
    assert train(members)[-1] <= {guest.peer_id for guest in guests[:-1]}
    assert_identical(*(member.model for member in members))
    assert not torch.equal(members[0].model.weight, make_model().weight)
