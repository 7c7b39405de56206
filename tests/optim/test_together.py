"""Several real peers in one run."""

import _thread
import functools
import itertools
import logging
import signal
import threading

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from collabopt import MismatchError, RunNotFoundError, StateError
from collabopt.cli import console
from collabopt.optim.base import OptimizerHandle
from collabopt.optim.engine import replica
from tests.support.reference import assert_close, assert_identical, feed, loss_of, make_model, plain_training
from tests.support.swarms import Swarm, eventually, in_background, together

CODECS = ["none", "fp16", "bf16", "int8", "int4", "topk", "powersgd:rank=1"]


def lockstep(peers, rounds, size=8, first=0):
    """One batch from each peer a round, given a target of one batch and `min_peers` of all."""

    def train(index):
        for epoch in range(first, first + rounds):
            feed(peers[index].model, peers[index], 1000 * index + epoch, size)

    together(train, range(len(peers)))
    return [
        [(1000 * index + epoch, size) for index in range(len(peers))]
        for epoch in range(first, first + rounds)
    ]


def digests(peers):
    return {(peer.local_epoch, peer.state_dict()["digest"]) for peer in peers}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def test_peers_that_start_in_the_same_instant_settle_on_one_state(shared_network):
    peers = [shared_network.peer(index) for index in range(4)]
    for trial in range(20):
        swarm, gate = Swarm(shared_network), threading.Barrier(4)

        def start(index, swarm=swarm, gate=gate, trial=trial):
            model = make_model(seed=4 * trial + index)
            gate.wait()
            return swarm.join(model, peer=peers[index], target_batch_size=8, min_peers=4)

        try:
            members = together(start, range(4))
            assert_identical(*(member.model for member in members))
            lockstep(members, 1)
            assert len(members[0].last_round.samples) == 4
            assert len(digests(members)) == 1
        finally:
            swarm.close()


def test_learning_goes_on_exactly_when_one_of_two_leaves(swarm):
    leaves, stays = (swarm.join(make_model(seed), target_batch_size=16) for seed in (0, 1))
    rounds = []
    for epoch in range(3):
        feed(leaves.model, leaves, epoch, 8)
        eventually(lambda: stays._engine.shared.current_tally or not rounds)
        feed(stays.model, stays, 100 + epoch, 8)
        rounds.append([(epoch, 8), (100 + epoch, 8)])
        for peer in (leaves, stays):
            eventually(lambda peer=peer: peer._engine.shared.head.epoch == len(rounds))
            peer._step(None)
    leaves.shutdown()
    for seed in range(200, 206):
        feed(stays.model, stays, seed, 8)
    rounds += [[(seed, 8), (seed + 1, 8)] for seed in (200, 202, 204)]
    assert_close(stays.model, plain_training(plain := make_model(0), adamw(plain), rounds))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("codec", CODECS)
def test_replicas_are_identical_and_learn_under_every_codec(swarm, codec, dtype):
    peers = [
        swarm.join(make_model(seed, width=64).to(dtype), target_batch_size=8, min_peers=3, codec=codec)
        for seed in range(3)
    ]
    first = loss_of(peers[0].model, 0, 256).item()
    lockstep(peers, 20, size=32)
    assert len(digests(peers)) == 1
    assert {parameter.dtype for parameter in peers[1].model.parameters()} == {dtype}
    assert loss_of(peers[0].model, 0, 256).item() < 0.7 * first


@pytest.mark.parametrize(("codec", "per_value"), [("none", 4), ("bf16", 2), ("int8", 1), ("int4", 0.5)])
def test_traffic_follows_the_codec_and_the_trained_weights_alone(swarm, codec, per_value):
    def join():
        model = nn.ParameterDict({"frozen": torch.ones(99 << 16), "w": torch.zeros(1 << 16)}).bfloat16()
        model["frozen"].requires_grad_(False)
        model.register_buffer("constant", torch.ones(1 << 18))
        return swarm.join(model, target_batch_size=1, min_peers=2, codec=codec)

    def step(opt):
        opt.model["w"].grad = torch.ones_like(opt.model["w"])
        opt.step(batch_size=1)

    together(step, peers := [join(), join()])
    for opt in peers:
        assert opt.last_round.bytes_sent == pytest.approx(per_value * (1 << 16), rel=0.15)
        assert opt.model["frozen"].eq(1).all()
        assert list(opt.state) == [opt.model["w"]]


@pytest.mark.parametrize("codec", ["int4", "topk", "powersgd:rank=1"])
def test_residuals_hold_all_that_the_swarm_withheld_as_weights_vary(swarm, codec):
    gradients = torch.randn(2, 6, 300, 300, generator=torch.Generator().manual_seed(0))
    sizes = torch.tensor([[1, 9, 2, 5, 30, 1], [7, 1, 2, 40, 3, 1]])

    def train(index):
        model = nn.ParameterDict({"w": torch.zeros(300, 300)})
        inner = torch.optim.SGD(model.parameters(), lr=1)
        opt = swarm.join(model, inner, target_batch_size=1, min_peers=2, codec=codec)
        for gradient, size in zip(gradients[index], sizes[index], strict=True):
            model["w"].grad = gradient
            opt.step(batch_size=size)
        return model["w"].detach(), opt.state_dict()["memory"][0]["residual"].view(300, 300)

    (weights, ours), (_, theirs) = together(train, range(2))
    exact = (gradients * (sizes / sizes.sum(0))[..., None, None]).sum((0, 1))
    torch.testing.assert_close(ours + theirs - weights, exact, rtol=0, atol=1e-3)


def test_overlapping_peers_equal_the_stale_rule(swarm):
    peers = [swarm.join(make_model(), target_batch_size=8, min_peers=2, overlap=True) for _ in range(2)]
    rounds = lockstep(peers, 8)
    plain, stale = make_model(), make_model()
    optimizer = adamw(plain)
    for batches in rounds[:-1]:
        stale.zero_grad()
        sum(loss_of(stale, *batch) / 2 for batch in batches).backward()
        for parameter, other in zip(plain.parameters(), stale.parameters(), strict=True):
            parameter.grad = other.grad
        stale.load_state_dict(plain.state_dict())
        optimizer.step()
    assert len(digests(peers)) == 1
    assert_close(peers[0].model, plain)


def test_a_late_peer_loads_moments_and_rates_during_warm_up(swarm):
    def join(seed):
        model = make_model(seed)
        model[1].unused = nn.Parameter(torch.ones(2))
        groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters(), "lr": 0.1}]
        inner = torch.optim.Adam(groups, lr=0.01)
        warm_up = lr_scheduler.LambdaLR(inner, lambda epoch: min((epoch + 1) / 10, 1))
        return swarm.join(model, inner, target_batch_size=8, scheduler=warm_up)

    donor = join(0)
    for seed in range(4):
        feed(donor.model, donor, seed, 8)
    late = join(1)
    assert late.local_epoch == 4
    assert [group["lr"] for group in late.param_groups] == pytest.approx([0.005, 0.05])
    assert_identical(*([peer.state.get(p) for p in peer.model.parameters()] for peer in (donor, late)))
    assert late.state.get(late.model[1].unused) is None

    feed(late.model, late, 4, 8)
    eventually(lambda: donor._engine.shared.head.epoch == 5)
    feed(donor.model, donor, 5, 8)
    assert len(digests([donor, late])) == 1


def test_every_peer_steps_with_one_learning_rate(swarm):
    peers = [swarm.join(make_model(), target_batch_size=8, min_peers=2) for _ in range(2)]
    peers[1].param_groups[0]["lr"] = 0.5
    rounds = lockstep(peers, 3)
    assert_identical(peers[0].model, peers[1].model)
    assert_close(peers[1].model, plain_training(plain := make_model(), adamw(plain), rounds))
    assert peers[1].param_groups[0]["lr"] == 0.5


def test_batch_norm_statistics_become_the_weighted_mean(swarm):
    def train(scale):
        model = nn.BatchNorm1d(2, momentum=1.0)
        opt = swarm.join(model, target_batch_size=1, min_peers=2)
        model(torch.full((scale, 2), float(scale))).sum().backward()
        opt.step(batch_size=scale)
        return model

    first, second = together(train, [10, 30])
    assert_identical(first, second)
    assert (first.running_mean.tolist(), first.num_batches_tracked.item()) == ([25.0, 25.0], 1)


def test_a_gradient_is_none_only_where_every_peer_lacks_it(swarm):
    def train(name):
        model = nn.ParameterDict({key: torch.ones(1) for key in "abc"})
        opt = swarm.join(model, torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.25), **options)
        model[name].grad = torch.ones(1)
        opt.step(batch_size=1)
        return [parameter.item() for parameter in model.values()]

    options = {"target_batch_size": 1, "min_peers": 2}
    assert together(train, "ab") == [[0.25, 0.25, 1.0]] * 2


@pytest.mark.parametrize(
    ("width", "options", "complaint"),
    [
        (48, {}, r"0\.weight is 48 x 6 here and 16 x 6 in the run"),
        (16, {"target_batch_size": 9}, "target_batch_size is 9 here and 8 in the run"),
        (16, {"codec": "int8"}, "codec is int8 here and none in the run"),
        (16, {"scheduler": lambda inner: lr_scheduler.StepLR(inner, 1)}, "StepLR here and None in the run"),
    ],
)
def test_a_peer_that_does_not_match_gets_one_error_and_harms_nobody(swarm, width, options, complaint):
    member = swarm.join(make_model(), target_batch_size=8)
    stranger = make_model(1, width)
    with pytest.raises(MismatchError, match=complaint):
        swarm.join(stranger, **{"target_batch_size": 8, **options})
    assert_identical(stranger, make_model(1, width))
    feed(member.model, member, 0, 8)
    assert member.local_epoch == 1


def test_a_schedule_of_another_form_is_refused_and_one_written_otherwise_is_not(swarm):
    def join(*factors):
        def chained(inner):
            return lr_scheduler.ChainedScheduler([lr_scheduler.LambdaLR(inner, f) for f in factors])

        return swarm.join(make_model(len(factors)), target_batch_size=8, scheduler=chained)

    donor = join(lambda epoch: 0.9**epoch)
    feed(donor.model, donor, 0, 8)
    assert join(functools.partial(pow, 0.9)).local_epoch == 1
    with pytest.raises(MismatchError, match=r"every member has offered .* its scheduler's _schedulers"):
        join(lambda epoch: 1, lambda epoch: 1)


def test_a_typo_in_run_id_is_pointed_out(swarm, caplog):
    name = "0.стихи"
    swarm.join(make_model(), run_id=name, target_batch_size=8)
    assert swarm.join(make_model(1), run_id=name, target_batch_size=8, join_only=True).is_alive()
    with pytest.raises(RunNotFoundError, match=f"No peer holds run '0.стих'.*'{name}'"):
        swarm.join(make_model(), run_id=name[:-1], target_batch_size=8, join_only=True)
    caplog.clear()
    swarm.join(make_model(), run_id=name[:-2], target_batch_size=8)
    assert "founds it" in caplog.text
    assert name in caplog.text


def test_step_says_that_it_waits_for_peers_and_survives_an_interrupt(swarm, caplog):
    first = swarm.join(make_model(), target_batch_size=8, min_peers=2)

    def interrupt():
        eventually(lambda: "min_peers is 2, and 1 ready" in caplog.text)
        _thread.interrupt_main()

    in_background(interrupt)
    with pytest.raises(KeyboardInterrupt):
        feed(first.model, first, 0, 8)
    assert first.local_epoch == 0

    second = swarm.join(make_model(1), target_batch_size=8, min_peers=2)
    feed(second.model, second, 1, 12)
    assert second.last_round.samples == {first.peer_id: 8, second.peer_id: 12}


def test_load_state_from_peers_mends_a_spoilt_replica(swarm):
    peers = [swarm.join(make_model(), target_batch_size=8, min_peers=2) for _ in range(2)]
    lockstep(peers, 2)
    peers[0].model[0].weight.detach().zero_()
    version = peers[0].state_version
    assert peers[0].load_state_from_peers() is True
    assert peers[0].state_version > version
    lockstep(peers, 1)
    assert len(digests(peers)) == 1


def test_an_update_that_is_interrupted_is_made_good_from_the_others(swarm):
    peers = [swarm.join(make_model(), target_batch_size=8, min_peers=2) for _ in range(2)]

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    hook = peers[1]._optimizer.register_step_pre_hook(interrupt)
    sound = in_background(feed, peers[0].model, peers[0], 0, 8)
    with pytest.raises(KeyboardInterrupt):
        feed(peers[1].model, peers[1], 1, 8)
    sound.result(60)
    whole, torn = (peer.state_dict() for peer in peers)
    assert whole["commit"] != torn["commit"]
    assert whole["samples"] > torn["samples"]
    with pytest.raises(StateError, match="cut short"):
        peers[1]._engine.replica.snapshot()
    feed(peers[1].model, peers[1], 2, 8)
    assert len(digests(peers)) == 1


def test_a_command_that_is_stopped_in_an_update_ends_the_update_first(swarm, monkeypatch):
    """Or it would have no state to keep or save."""
    monkeypatch.setattr(console, "_STOP_SIGNALS", [signal.SIGUSR2])  # left ignored once it has come
    peers = [swarm.join(make_model(), target_batch_size=8, min_peers=2) for _ in range(2)]
    peers[1]._optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGUSR2))
    sound = in_background(feed, peers[0].model, peers[0], 0, 8)
    with console.stoppable(0):
        feed(peers[1].model, peers[1], 1, 8)
        pytest.fail("The signal was lost.")
    sound.result(60)
    assert not OptimizerHandle(peers[1]).torn
    assert peers[1].local_epoch == 1 and len(digests(peers)) == 1


def test_a_peer_that_pauses_keeps_no_backlog_and_catches_up(swarm, monkeypatch):
    monkeypatch.setattr(replica, "BACKLOG_BYTES", 0)
    busy, paused = (swarm.join(make_model(), target_batch_size=8) for _ in range(2))
    for seed in range(12):
        feed(busy.model, busy, seed, 8)
    assert (paused._engine.shared.wanted, paused._engine.shared.queued_bytes) == (False, 0)
    feed(paused.model, paused, 0, 4)
    assert len(digests([busy, paused])) == 1


def test_a_checkpoint_with_more_samples_wins_the_swarm(swarm):
    elsewhere = swarm.join(make_model(), run_id=swarm.run_id + "-before", target_batch_size=8)
    for seed in range(5):
        feed(elsewhere.model, elsewhere, seed, 8)
    fresh, restorer = (swarm.join(make_model(1), target_batch_size=8) for _ in range(2))
    restorer.load_state_dict(elsewhere.state_dict())
    eventually(lambda: fresh._engine.shared.head.epoch == 5)
    feed(fresh.model, fresh, 0, 4)
    assert len(digests([elsewhere, fresh, restorer])) == 1


def test_a_peer_that_never_counts_is_told_the_remedy(swarm, caplog):
    fast, slow = (swarm.join(make_model(), target_batch_size=8) for _ in range(2))
    for seed in range(4):
        feed(fast.model, fast, seed, 8)
        eventually(lambda: slow._engine.shared.head.epoch == fast.local_epoch)
        feed(slow.model, slow, seed, 4)
    assert caplog.text.count("too slow to count") == 1
    assert "smaller batches" in caplog.text


def test_a_target_that_fills_faster_than_a_round_gets_one_warning(swarm, caplog):
    def train(_):
        model = nn.ParameterDict({"w": torch.zeros(1 << 20)})
        opt = swarm.join(model, target_batch_size=1, min_peers=2)
        model["w"].grad = torch.ones(1 << 20)
        ticks = itertools.count()
        opt._engine._pace._clock = lambda: next(ticks) * 1e-5
        opt._engine._pace.batch_began()
        for _ in range(15):
            opt.step(batch_size=1)
        return opt

    with caplog.at_level(logging.WARNING):
        peers = together(train, range(2))
    assert len(digests(peers)) == 1
    assert caplog.text.count("Try target_batch_size=") == len(peers)
