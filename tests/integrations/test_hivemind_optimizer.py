"""`HivemindOptimizer`, alone and beside unmodified hivemind peers.

hivemind forks and changes how torch shares memory, so none of this runs in the test's own process.
"""

import functools
import gc
import io
import itertools
import math
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import collabopt
from collabopt import (
    ConfigError,
    HivemindOptimizer,
    MismatchError,
    NetworkError,
    RunNotFoundError,
    StateError,
)
from collabopt.optim.engine.driver import while_waiting
from tests.codecs.codec_cases import needs_cuda
from tests.integrations import stock_hivemind as stock
from tests.net.contract.networks import LOOPBACK, closed_port, has_ended, running, unknown_peer_id
from tests.support.ddp_node import adam, halving, weights, with_buffers
from tests.support.reference import assert_close, assert_identical, feed, loss_of, make_model, plain_training
from tests.support.swarms import PATIENCE, eventually
from tests.support.torchrun import on_ranks

NEVER = 1 << 30
ROOT = Path(__file__).parents[2]


def alone(test):
    """On the first rank, with no use for the other."""

    @functools.wraps(test)
    def on_the_first(node, **arguments):
        if node.rank == 0:
            test(node, **arguments)

    return on_ranks(on_the_first, world=2)


def join(node, model, optimizer=None, **options):
    options = {"target_batch_size": 8, "matchmaking_time": 1.0, **options}
    return node.join(model, optimizer, HivemindOptimizer, **options)


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def differ(first, second):
    return not all(map(torch.equal, first, second))


def processes_of(parent=None):
    """torch's manager of shared memory belongs to the whole process."""
    children = psutil.Process(parent).children(recursive=True)
    return {child for child in children if not has_ended(child) and "shm_manager" not in child.name()}


def train_to(epoch, model, opt):
    for seed in itertools.count():
        if opt.local_epoch >= epoch:
            return
        feed(model, opt, seed, 8)


@pytest.mark.parametrize("offload", [False, True])
@alone
def test_alone_it_equals_plain_pytorch_and_resumes_exactly(node, offload):
    model, plain = with_buffers(0), with_buffers(0)
    opt = join(node, model, momentum(model), scheduler=halving, offload_optimizer=offload)
    assert_identical(model, plain)
    assert all(parameter.grad is None for parameter in model.parameters())
    for seed in range(3):
        version = opt.state_version
        loss_of(model, seed, 8).backward()
        gradients = [(p.grad, p.grad.clone()) for p in model.parameters()]
        opt.step(batch_size=8)
        assert all(
            p.grad is g and torch.equal(g, old)
            for p, (g, old) in zip(model.parameters(), gradients, strict=True)
        )
        opt.zero_grad()
        assert (opt.local_epoch, opt.state_version, opt.last_round) == (seed + 1, version + 1, None)
    plain_training(plain, sgd := momentum(plain), [[(seed, 8)] for seed in range(3)], halving(sgd))
    assert_close(model, plain)
    assert opt.param_groups[0]["lr"] == 0.05
    torch.testing.assert_close(opt.state[model[0].bias], sgd.state[plain[0].bias])

    torch.save(opt.state_dict(), file := io.BytesIO())
    futures = []
    for _ in range(2):
        feed(model, opt, 7, 8)
        futures.append(opt.state_dict())
        version = opt.state_version
        opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert (opt.local_epoch, opt.state_version) == (3, version + 1)
    assert_identical(*futures)
    assert futures[0]["epoch"] == 4 and futures[0]["optimizer"]["groups"][0]["lr"] == 0.025


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("offload", [False, True])
@alone
def test_on_a_gpu_it_equals_plain_pytorch_and_gives_its_state(node, offload):
    model, plain, late = (make_model(seed).cuda() for seed in (0, 0, 1))
    first = join(node, model, momentum(model), offload_optimizer=offload)
    train_to(3, model, first)
    assert_close(model, plain_training(plain, momentum(plain), [[(seed, 8)] for seed in range(3)]))
    peer = collabopt.Peer(first.addresses, client_mode=True)
    second = join(node, late, momentum(late), offload_optimizer=offload, join_only=True, peer=peer)
    assert_identical(model, late)
    assert_identical(first.state_dict(), second.state_dict())


@alone
def test_a_rate_set_by_hand_reaches_an_offloaded_optimizer(node):
    model = make_model()
    opt, before = join(node, model, momentum(model), offload_optimizer=True), weights(model)
    opt.param_groups[0]["lr"] = 0.0
    train_to(1, model, opt)
    assert_identical(weights(model), before)


@pytest.mark.parametrize("options", [{"delay_optimizer_step": True}, {"use_local_updates": True}], ids=str)
@alone
def test_the_version_moves_with_delayed_and_local_steps_and_not_otherwise(node, options):
    model = make_model()
    opt, seen = join(node, model, target_batch_size=NEVER, **options), set()
    stock_optimizer, release = opt._stock.opt, threading.Event()
    if "delay_optimizer_step" in options:
        stock_optimizer.register_step_pre_hook(lambda *_: release.wait(PATIENCE) and None)

    def step(size):
        before = weights(model), opt.state_version, opt.local_epoch
        loss_of(model, 0, 4).backward()
        opt.step(batch_size=size)
        opt.zero_grad()
        change = differ(weights(model), before[0]), opt.local_epoch != before[2]
        assert opt.state_version == before[1] + any(change)
        seen.add(change)
        return change[0]

    step(1), step(NEVER)
    release.set()
    eventually(lambda: step(1))
    if "delay_optimizer_step" in options:
        assert seen == {(False, False), (False, True), (True, False)}
    else:
        assert seen == {(True, False), (True, True)}


@alone
def test_a_late_peer_loads_the_state_at_the_right_rate_and_one_that_differs_is_told(node):
    model, late = make_model(0), make_model(1)
    first = join(node, model, scheduler=halving)
    train_to(4, model, first)
    through = {"peer": collabopt.Peer(first.addresses, client_mode=True), "scheduler": halving}
    second = join(node, late, join_only=True, **through)
    assert_identical(model, late)
    assert_identical(first.state_dict(), second.state_dict())
    assert (second.local_epoch, second.state_version, second.param_groups[0]["lr"]) == (4, 1, 0.0025)
    assert second.addresses == []
    second.shutdown()

    before = processes_of()
    for error, words, other, options in [
        (MismatchError, r"0\.weight is \[1, 6\] here and \[16, 6\] in the run", make_model(width=1), {}),
        (MismatchError, "other state or options", make_model(2), {"scheduler": None}),
        (RunNotFoundError, "Check run_id", make_model(2), {"run_id": "typo", "join_only": True}),
    ]:
        untouched = weights(other)
        with pytest.raises(error, match=words):
            join(node, other, **through | options)
        assert_identical(weights(other), untouched)
    eventually(lambda: processes_of() == before)


@alone
def test_bad_options_states_and_batches_change_nothing(node):
    model = with_buffers(0)
    with closed_port() as nobody:
        for error, words, options in [
            (ConfigError, "no dot", {"run_id": "a.b"}),
            (ConfigError, "grad_compression", {"codec": "fp16"}),
            (ConfigError, "Did you mean averaging_timeout", {"averaging_timout": 1}),
            (ConfigError, "either peer", {"peer": None}),
            (ConfigError, "target_batch_size=0", {"target_batch_size": 0}),
            (ConfigError, "another process", {"averager_opts": {"reuse_tensors": True}}),
            (ConfigError, "hivemind refuses.*nonsense", {"averager_opts": {"nonsense": 1}}),
            (NetworkError, "collabopt doctor", {"peer": collabopt.Peer(f"{nobody}/p2p/{unknown_peer_id()}")}),
        ]:
            with pytest.raises(error, match=words):
                join(node, model, **options)
    with pytest.raises(ConfigError, match="offloads float32 weights alone"):
        join(node, make_model().bfloat16(), delay_optimizer_step=True)
    eventually(lambda: not processes_of())

    opt = join(node, model)
    saved = opt.state_dict()
    for words, state in [
        ("not a HivemindOptimizer's", adam(model).state_dict()),
        ("upgrade", {**saved, "hivemind_format": 2}),
        ("epoch is damaged", {**saved, "epoch": -1}),
        (r"0\.bias", {**saved, "weights": {**saved["weights"], "0.bias": torch.zeros(1)}}),
        ("other state", {**saved, "optimizer": {**saved["optimizer"], "state": {}}}),
    ]:
        with pytest.raises(StateError, match=words):
            opt.load_state_dict(state)
    (loss_of(model, 0, 8) * math.nan).backward()
    opt.step(batch_size=8)
    assert_identical(opt.state_dict(), saved)
    assert opt.state_version == 0


@alone
def test_a_long_step_keeps_followers_informed_and_ctrl_c_waits_for_it_once(node):
    model, release, calls = make_model(), threading.Event(), []
    optimizer = adam(model)
    opt = join(node, model, optimizer)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert {os.getpgid(child.pid) == os.getpgrp() for child in processes_of()} == {False}  # out of its reach
    optimizer.register_step_pre_hook(lambda *_: release.wait(PATIENCE) and None)

    def interrupt():
        calls.append(threading.current_thread())
        if len(calls) == 2:
            release.set()
            raise KeyboardInterrupt

    with while_waiting(interrupt), pytest.raises(KeyboardInterrupt):
        feed(model, opt, 0, 8)
    assert calls == [threading.current_thread()] * 2
    assert (opt.local_epoch, opt.state_version) == (1, 1)
    train_to(2, model, opt)

    def twice():
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        raise KeyboardInterrupt

    release.clear()
    with while_waiting(twice), pytest.raises(KeyboardInterrupt):
        feed(model, opt, 0, 8)
    release.set()
    assert not opt.is_alive()
    eventually(lambda: not processes_of())


@alone
def test_its_processes_end_with_it_and_it_ends_with_them(node):
    from collabopt.integrations.hivemind.stock import DHT

    model = make_model()
    options = {"run_id": "run", "target_batch_size": 8}
    gc.disable()
    try:
        opt = HivemindOptimizer(model, adam(model), peer=collabopt.Peer(), **options)
        train_to(1, model, opt)
        assert len(processes_of()) == 4
        del opt
        eventually(lambda: not processes_of())
    finally:
        gc.enable()

    opt = HivemindOptimizer(model, adam(model), peer=collabopt.Peer(), **options)
    next(child for child in processes_of() if child.name() == "p2pd").kill()
    eventually(lambda: not opt.is_alive())
    with pytest.raises(NetworkError, match=r"DHT.* has ended"):
        feed(model, opt, 0, 8)
    assert not processes_of()

    gc.collect()  # or hivemind's own fork would, which is not safe
    dht = DHT(host_maddrs=[LOOPBACK], nat_port_map=False, start=True)
    try:
        users = processes_of()
        opt = HivemindOptimizer(model, adam(model), dht=dht, **options)
        (processes_of() - users).pop().kill()
        eventually(lambda: not opt.is_alive())
        for words in "has ended, with status -9", "has been shut down":
            with pytest.raises(NetworkError, match=words):
                feed(model, opt, 0, 8)
        assert processes_of() == users and opt.state_dict()["epoch"] == 0
    finally:
        dht.shutdown()
    eventually(lambda: not processes_of())


SCRIPT = """
import multiprocessing, sys, torch, collabopt
multiprocessing.set_start_method("spawn")
model = torch.nn.Linear(1, 1)
sgd = torch.optim.SGD(model.parameters())
opt = collabopt.HivemindOptimizer(model, sgd, peer=collabopt.Peer(), run_id="run", target_batch_size=1)
model(torch.ones(1)).backward()
opt.step(batch_size=1)
print(opt.local_epoch, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_script_under_spawn_that_ends_or_is_killed_leaves_no_process(killed):
    with running(sys.executable, "-c", SCRIPT, cwd=ROOT) as script:
        assert script.stdout.readline() == "1\n", script.stderr.read()
        children = psutil.Process(script.pid).children(recursive=True)
        assert len(children) >= 4
        script.kill() if killed else script.stdin.close()
        assert script.wait(PATIENCE) == (-signal.SIGKILL if killed else 0)
        eventually(lambda: all(map(has_ended, children)))


def rounds_of_three(folder):
    """By the stock peers' own logs."""
    return min(
        (folder / f"{peer}.log").read_text().count("Averaged gradients with 3 peers") for peer in (0, 1)
    )


@on_ranks(world=2)
def test_a_node_trains_with_two_stock_peers_and_its_ranks_are_equal_after_every_step(node):
    place = [None, None]
    if node.rank == 1:
        folder = Path(node._cleanup.enter_context(tempfile.TemporaryDirectory()))
        swarm = node._cleanup.enter_context(running(sys.executable, "-m", stock.__name__, folder, cwd=ROOT))
        place = [folder, swarm.stdout.readline().split()]
        assert place[1], swarm.stderr.read()
    dist.broadcast_object_list(place, 1)
    folder, addresses = place

    model, start = node.wrap(make_model(seed=5)), make_model()
    options = {"peer": collabopt.Peer(addresses), "scheduler": stock.decay, **stock.RUN, **stock.quick()}
    opt = node.join(model, stock.make_adam(model.parameters()), inner=HivemindOptimizer, **options)
    assert_identical(model.module, start)
    (folder / "go").touch()
    delayed = 0
    for step in itertools.count():
        before, version, epoch = weights(model), opt.state_version, opt.local_epoch
        node.feed(model, opt, step, 8)
        node.assert_equal([weights(model), opt.state_version, opt.local_epoch, opt.param_groups[0]["lr"]])
        if differ(weights(model), before):
            assert opt.state_version > version
            delayed += opt.local_epoch == epoch  # hivemind has averaged the weights in the background
        if all(node.gather(rounds_of_three(folder) >= 3 and delayed > 0)):
            break
        time.sleep(stock.PAUSE)

    theirs = make_model()
    theirs.load_state_dict(torch.load(folder / "0.pt"))
    ours, its, first = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (model, theirs, start))
    assert (ours - its).norm() < (ours - first).norm()
    assert loss_of(model.module, 0, 1024) < loss_of(start, 0, 1024)
    print(f"{step + 1} steps, {opt.local_epoch} epochs, {delayed} delayed changes")
    opt.shutdown()
    dist.barrier()
