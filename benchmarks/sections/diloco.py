"""Held-out loss against bytes for DiLoCo, beside averaging every step's gradients, over three seeds."""

from functools import partial
from statistics import mean

import torch

from benchmarks.crew import Crew
from benchmarks.figures import at_least, at_most, table
from benchmarks.sections.compression import (
    AGAINST,
    BATCH_SIZE,
    HELD_OUT_SAMPLES,
    PARTS,
    PEERS,
    against,
    train,
)
from benchmarks.systems.ours import lockstep
from benchmarks.systems.trainer import Trainer
from benchmarks.workloads import Text

LIMIT = 3600
STEPS, SYNC_EVERY, SEEDS = 1200, 60, 3
DILOCO = {"method": "DiLoCo", "count": PEERS, "min_peers": PEERS, "sync_every": SYNC_EVERY}
LIGHT_MOMENTUM = partial(torch.optim.SGD, lr=1.0, momentum=0.5, nesterov=True)
SPARSE = {"codec": "topk", "outer_optimizer": partial(torch.optim.SGD, lr=1.0)}
BASELINE, DENSE = "Gradients in fp32, every step", "`int4`; outer rate 1, momentum 0.5"
# Each with its number of seeds.
SETTINGS = {
    DENSE: (SEEDS, {"codec": "int4", "outer_optimizer": LIGHT_MOMENTUM}),
    "`topk`; outer rate 1, no momentum": (SEEDS, SPARSE),
    "The same, with `sync_every=6`": (1, {**SPARSE, "sync_every": 6}),
    "fp32; outer rate 1, momentum 0.5": (1, {"codec": "none", "outer_optimizer": LIGHT_MOMENTUM}),
    "`int4`; the default outer rate 0.7, momentum 0.9": (1, {"codec": "int4"}),
}


def _every_step(steps, seeds):
    """Averaging fp32 gradients equals plain PyTorch on all the peers' batches, which is far cheaper."""
    bytes_a_round = train(PARTS, **lockstep(PEERS))["bytes"] / PARTS
    with Crew() as crew:
        for seed in range(seeds):
            crew.add(Trainer, partial(Text, batch_size=BATCH_SIZE, seed=seed, horizon=steps, pooled=PEERS))
        for _ in range(PARTS):
            crew.call("scheduled_steps", steps // PARTS)
        return [
            {"loss": loss, "bytes": steps * bytes_a_round}
            for loss in crew.call("held_out_loss", HELD_OUT_SAMPLES)
        ]


def measure(quick):
    steps, most_seeds = (PARTS * SYNC_EVERY, 1) if quick else (STEPS, SEEDS)
    result = {BASELINE: _every_step(steps, most_seeds)}
    for name, (seeds, options) in SETTINGS.items():
        result[name] = [train(steps, seed, **DILOCO | options) for seed in range(min(seeds, most_seeds))]
    return result


def _mean(runs):
    return {key: mean(run[key] for run in runs) for key in ("loss", "bytes")}


def render(result):
    rows = [
        [
            name,
            ", ".join(f"{run['loss']:.3f}" for run in runs),
            *against(_mean(runs), _mean(result[BASELINE][: len(runs)])),
        ]
        for name, runs in result.items()
    ]
    return table(["Setting", "Held-out loss, by seed", *AGAINST], rows)


def targets(result):
    dense, baseline = _mean(result[DENSE]), _mean(result[BASELINE])
    saving, excess = baseline["bytes"] / dense["bytes"], dense["loss"] / baseline["loss"] - 1
    yield at_least("Bytes of fp32 every step, over those of DiLoCo with `int4`", saving, 400, "{:.0f} times")
    yield at_most("Held-out loss of DiLoCo with `int4`, against fp32 every step", excess, 0.02, "{:+.1%}")
