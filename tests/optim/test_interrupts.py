"""Ctrl-C can come between any two calls. These are the places where it would leave the most behind."""

import sys

import pytest

from collabopt.optim.base import OptimizerHandle
from tests.optim.kinds import every_kind
from tests.support.reference import assert_identical, feed, loss_of, make_model
from tests.support.swarms import eventually, in_background

# The profiler's event, the function that it is in, and one of that function's callers.
PLACES = {
    "holding the lock": ("c_return", "__enter__", "_settle"),
    "letting go of it to wait": ("c_return", "wait", "_drive"),
    "counted and not added": ("call", "add", "_take_batch"),
    "off the queue and not applied": ("c_return", "take", "_apply_due"),
    "about to apply": ("call", "_apply_all", "_apply_due"),
}


def interrupted(call, event, function, caller):
    def profile(frame, kind, argument):
        if (kind, frame.f_code.co_name) == (event, function):
            if function == "wait" and argument.__name__ != "_release_save":
                return
            if caller in (frame.f_back.f_code.co_name, frame.f_back.f_back.f_code.co_name):
                raise KeyboardInterrupt  # which also ends the profiling

    sys.setprofile(profile)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_the_optimizer_goes_on_and_its_replica_stays_identical(swarm, place):
    other, opt = (swarm.join(make_model(), target_batch_size=8, batch_size_per_step=8) for _ in range(2))
    feed(opt.model, opt, 0, 8)
    loss_of(opt.model, 1, 8).backward()
    interrupted(opt.step, *place)
    assert all(parameter.grad is None for parameter in opt.model.parameters())

    def go_on():
        while opt.local_epoch < 4:
            feed(opt.model, opt, 2, 8)

    in_background(go_on).result(60)
    eventually(lambda: other._engine.shared.head.epoch == opt.local_epoch)
    other._step(None)
    assert_identical(opt.model, other.model)
    assert all(parameter.isfinite().all() for parameter in opt.model.parameters())


@every_kind
def test_a_step_called_again_after_an_interrupt_counts_nothing(swarm, options):
    opt = swarm.join(make_model(), min_peers=2, **options)
    loss_of(opt.model, 0, 8).backward()
    interrupted(opt.step, "call", "wait_for", "_drive")
    waiting = in_background(opt.step)
    late = swarm.join(make_model(1), **options)
    feed(late.model, late, 1, 12)
    waiting.result(60)
    assert opt.last_round.samples == {opt.peer_id: 8, late.peer_id: 12}


@pytest.mark.parametrize("function", ["__enter__", "wait"])
def test_a_peer_that_only_follows_is_left_with_a_free_lock(swarm, function):
    handle = OptimizerHandle(swarm.join(make_model(), target_batch_size=8))
    interrupted(lambda: handle.follow(0.1), "c_return", function, "await_commit")
    assert not handle.engine.shared.lock._is_owned()
