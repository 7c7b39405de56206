"""One suite over Trainer, Accelerate and Lightning, with real peers and ranks."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import collabopt
from tests.codecs.codec_cases import needs_cuda
from tests.integrations.stage import node, process
from tests.integrations.task import (
    FRAMEWORKS,
    Net,
    Recipe,
    held_out_loss,
    make_data,
    make_optimizer,
    make_scheduler,
    plain_training,
)
from tests.support.reference import assert_identical

METHODS = {
    "gradients": {"target_batch_size": 32},
    "diloco": {"inner": collabopt.DiLoCo, "sync_every": 3},
}


@pytest.fixture(params=FRAMEWORKS)
def recipe(request, tmp_path):
    return Recipe(request.param, tmp_path)


def alone(recipe, **changes):
    return process("scripts.train", recipe=replace(recipe, **changes))


def on_two_ranks(recipe, **changes):
    return node("scripts.train", recipe=replace(recipe, **changes))


def assert_close(weights, reference):
    torch.testing.assert_close(weights, reference, rtol=1e-4, atol=1e-6)


def test_a_peer_equals_plain_pytorch_on_uneven_batches(stage, recipe):
    """The mean is clipped, the schedule follows the rounds, and training ends with the last of them."""
    recipe = replace(recipe, samples=27, rounds=4, clip=0.05, swarm={"target_batch_size": 18})
    (outcome,) = stage.run(alone(recipe))
    rounds = [[(0, 24)], [(24, 27), (0, 16)], [(16, 27), (0, 8)], [(8, 27)]]
    assert_close(outcome.weights, plain_training(recipe, rounds))
    assert (outcome.epoch, outcome.batches) == (4, 12)
    assert list(outcome.last_round.samples.values()) == [19]
    if recipe.framework != "accelerate":
        assert not outcome.alive
        assert (outcome.logs[-1]["round"], outcome.logs[-1]["peers"]) == (4, 1)


def test_the_frameworks_accumulation_counts_every_sample(stage, recipe):
    """The data ends one batch into a step. Accelerate halves that step's gradient, as without a swarm."""
    samples = 32 if recipe.framework == "accelerate" else 40
    recipe = replace(recipe, samples=samples, accumulate=2, rounds=3, swarm={"target_batch_size": samples})
    (outcome,) = stage.run(alone(recipe))
    assert_close(outcome.weights, plain_training(recipe, [[(0, samples)]] * 3))
    assert list(outcome.last_round.samples.values()) == [samples]


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_the_loss_is_reported_without_accumulations_divisor_or_a_scalers_factor(stage, framework, tmp_path):
    """The rate is 0 in the first round of the warm-up, so every batch meets the first weights."""
    recipe = Recipe(framework, tmp_path, accumulate=2, rounds=3, swarm={"target_batch_size": 32})
    plain, scaled = stage.run(alone(recipe), alone(recipe, precision="scaled", folder=tmp_path / "scaled"))
    inputs, labels = make_data(recipe.seed, recipe.samples)
    for outcome, counted in (plain, slice(0, 32)), (scaled, slice(16, 48)):
        expected = Net(recipe)(inputs[counted], labels[counted])["loss"].item()
        assert outcome.rounds[0].figures == {"loss": pytest.approx(expected, rel=1e-5)}


@pytest.mark.parametrize("way", ["collaborate", "direct"])
def test_with_a_round_for_each_step_nothing_changes(stage, recipe, way):
    """The framework keeps its own schedule and its own end."""
    recipe = replace(recipe, steps=7, accumulate=2, clip=0.05, swarm={"target_batch_size": 16})
    plain, swarm = stage.run(
        alone(recipe, way="plain", folder=recipe.folder / "plain"), alone(recipe, way=way)
    )
    assert_close(swarm.weights, plain.weights)
    assert swarm.epoch == 7
    assert held_out_loss(recipe, swarm.weights) != held_out_loss(recipe)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("way", ["collaborate", "direct"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_nor_does_anything_change_on_a_gpu(stage, recipe, dtype, way):
    precision = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    recipe = replace(recipe, steps=12, clip=0.05, swarm={"target_batch_size": 8})
    recipe = replace(recipe, device="cuda", precision=precision)
    if way == "direct":
        # As with a fused optimizer, Lightning will not clip, and an overflow moves the others' schedules.
        recipe = replace(recipe, clip=None, loss_factor=1 / 64)
    plain, swarm = stage.run(
        alone(recipe, way="plain", folder=recipe.folder / "plain"), alone(recipe, way=way)
    )
    assert (swarm.devices, swarm.dtypes) == ({"cuda"}, {dtype})
    assert_close(swarm.weights, plain.weights)
    assert held_out_loss(recipe, swarm.weights) < held_out_loss(recipe)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("method", METHODS)
def test_a_peer_on_a_gpu_resumes_bit_for_bit(stage, recipe, method):
    recipe = replace(recipe, device="cuda", rounds=4, save_at=6, swarm=METHODS[method])
    (whole,) = stage.run(alone(recipe))
    (resumed,) = stage.run(alone(recipe, resume_from=6))
    assert_identical(whole.weights, resumed.weights)
    assert (resumed.epoch, resumed.batches, resumed.devices) == (4, whole.batches - 6, {"cuda"})


def test_a_batch_that_overflows_is_left_out(stage, recipe):
    recipe = replace(recipe, precision="scaled", rounds=3, swarm={"target_batch_size": 16})
    (outcome,) = stage.run(alone(recipe))
    rounds = [[(0, 8), (16, 24)], [(24, 40)], [(40, 48), (0, 8)]]
    assert_close(outcome.weights, plain_training(recipe, rounds))


def test_a_node_equals_plain_pytorch_and_resumes_bit_for_bit(stage, recipe):
    """The checkpoint is from the middle of a round."""
    recipe = replace(recipe, samples=48, rounds=5, clip=0.05, save_at=3, swarm={"target_batch_size": 32})
    whole = stage.run(on_two_ranks(recipe))
    rounds = [[(0, 32)], [(32, 48), (0, 16)], [(16, 48)]] * 2
    assert_close(whole[0].weights, plain_training(recipe, rounds[:5]))
    resumed = stage.run(on_two_ranks(recipe, resume_from=3))
    assert_identical(*(rank.weights for rank in whole + resumed))
    assert [(rank.epoch, rank.batches) for rank in resumed] == [(5, 7), (5, 7)]
    assert resumed[0].last_round.epoch == 5
    assert "has changed" not in resumed[0].warnings


def test_diloco_resumes_in_the_middle_of_a_turn(stage, recipe):
    recipe = replace(recipe, samples=32, rounds=3, save_at=4, swarm=METHODS["diloco"])
    (whole,) = stage.run(alone(recipe))
    (resumed,) = stage.run(alone(recipe, resume_from=4))
    assert_identical(whole.weights, resumed.weights)
    assert (whole.batches, resumed.batches, resumed.epoch) == (9, 5, 3)


def test_a_checkpoint_from_before_the_swarm_founds_a_run(stage, recipe):
    recipe = replace(recipe, samples=32, steps=8, save_at=4, swarm={"target_batch_size": 8})
    (plain,) = stage.run(alone(recipe, way="plain"))
    (resumed,) = stage.run(alone(recipe, resume_from=4))
    assert_close(resumed.weights, plain.weights)
    assert resumed.epoch == 4


def test_a_resumed_peer_follows_a_run_that_has_gone_on(stage, recipe, addresses):
    """That run is in a plain loop, and has reached the end, so nothing is added to it."""
    recipe = replace(recipe, samples=32, rounds=6, save_at=4, swarm={"target_batch_size": 8})
    stage.run(alone(recipe))
    model = Net(replace(recipe, seed=1))
    with collabopt.CollaborativeOptimizer(
        torch.nn.ModuleDict({"net": model}) if recipe.framework == "lightning" else model,
        make_optimizer(model),
        peer=collabopt.Peer(addresses),
        run_id="run",
        target_batch_size=8,
        scheduler=partial(make_scheduler, length=6),
    ) as opt:
        for seed in range(6):
            model(*make_data(seed, 8))["loss"].backward()
            opt.step(batch_size=8)
            opt.zero_grad()
        (resumed,) = stage.run(alone(recipe, resume_from=4, initial_peers=addresses))
        assert resumed.epoch == opt.local_epoch == 6
        assert_identical(model, resumed.weights)


def test_a_node_with_our_optimizer_in_place_of_torchs_resumes(stage, recipe):
    """A node drops the first batch after a load, and Accelerate's prepare() makes one load of its own."""
    recipe = replace(recipe, way="direct", samples=64, steps=8, save_at=4, swarm={"target_batch_size": 16})
    whole = stage.run(on_two_ranks(recipe))
    resumed = stage.run(on_two_ranks(recipe, resume_from=4))
    assert_identical(*(rank.weights for rank in resumed))
    assert [rank.epoch for rank in resumed] == [whole[0].epoch - 1] * 2
    assert whole[0].epoch == (8 if recipe.framework == "lightning" else 7)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("way", ["collaborate", "direct"])
def test_a_node_and_a_laptop_learn_together(stage, recipe, addresses, way, method):
    """They differ in seed, data, ranks, accumulation and precision, and both save checkpoints meanwhile."""
    swarm = {**METHODS[method], "min_peers": 2}
    rounds = 24 if method == "gradients" else 8
    recipe = replace(recipe, way=way, swarm=swarm, rounds=rounds, initial_peers=addresses)
    recipe = replace(recipe, samples=300, batch_norm=True, save_at=10)
    leader, follower, laptop = stage.run(
        on_two_ranks(recipe, accumulate=2, folder=recipe.folder / "node"),
        alone(recipe, seed=1, precision="bf16", folder=recipe.folder / "laptop"),
    )
    assert_identical(leader.weights, follower.weights, laptop.weights)
    assert leader.epoch == follower.epoch == laptop.epoch == rounds
    assert leader.last_round.commit == laptop.last_round.commit
    assert len(laptop.last_round.samples) == 2
    assert (leader.dtypes, laptop.dtypes) == ({torch.float32}, {torch.bfloat16})
    at_first = min(held_out_loss(replace(recipe, seed=seed)) for seed in (0, 1))
    assert held_out_loss(recipe, laptop.weights) < 0.5 * at_first
