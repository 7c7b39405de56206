"""Held-out loss against bytes for DiLoCo, beside averaging every step's gradients, over three seeds."""

from functools import partial
from statistics import mean

import torch

from benchmarks.figures import at_least, at_most, table
from benchmarks.sections.compression import AGAINST, PEERS, against, train
from benchmarks.systems.ours import lockstep

LIMIT = 3600
STEPS, SYNC_EVERY, SEEDS = 1200, 60, 3
DILOCO = {"method": "DiLoCo", "count": PEERS, "min_peers": PEERS, "sync_every": SYNC_EVERY}
BASELINE, DENSE = "Gradients in fp32, every step", "DiLoCo, `int4`"
SETTINGS = {
    BASELINE: lockstep(PEERS),
    DENSE: {**DILOCO, "codec": "int4"},
    "DiLoCo, `topk`, outer SGD without momentum": {
        **DILOCO,
        "codec": "topk",
        "outer_optimizer": partial(torch.optim.SGD, lr=1.0),
    },
}


def measure(quick):
    steps, seeds = (2 * SYNC_EVERY, 1) if quick else (STEPS, SEEDS)
    return {
        name: [train(steps, seed, **options) for seed in range(seeds)] for name, options in SETTINGS.items()
    }


def _mean(runs):
    return {key: mean(run[key] for run in runs) for key in ("loss", "bytes")}


def render(result):
    rows = [
        [
            name,
            ", ".join(f"{run['loss']:.3f}" for run in runs),
            *against(_mean(runs), _mean(result[BASELINE])),
        ]
        for name, runs in result.items()
    ]
    return table(["Method", "Held-out loss, by seed", *AGAINST], rows)


def targets(result):
    dense, baseline = _mean(result[DENSE]), _mean(result[BASELINE])
    yield at_least(
        "DiLoCo with `int4` sends fewer bytes", baseline["bytes"] / dense["bytes"], 400, "{:.0f} times"
    )
    yield at_most(
        "Its held-out loss, against fp32 every step", dense["loss"] / baseline["loss"] - 1, 0.02, "{:+.1%}"
    )
