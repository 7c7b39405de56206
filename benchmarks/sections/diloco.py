"""Held-out loss against bytes for DiLoCo and SparseLoCo, beside plain PyTorch on all the peers' batches.

The peers' engines, codecs and reducing are the package's own. They run in one process, with no network.
"""

import asyncio
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.figures import at_least, at_most, megabytes, table
from benchmarks.workloads import muon_and_adamw
from collabopt.optim.batch import BatchSize
from collabopt.optim.diloco import SPARSE_CODEC
from collabopt.optim.diloco.method import DiLoCoMethod
from collabopt.optim.engine.core import Engine
from collabopt.optim.optimizer_list import as_one
from collabopt.protocol.contact import Contact
from collabopt.protocol.records import Plan, Seat
from collabopt.swarm.allreduce.chunks import as_bytes, codec_for
from collabopt.swarm.allreduce.combine import Combiner, Input
from collabopt.swarm.history import Cost, Entry, result_digest
from collabopt.tasks.data.corpus import Corpus, next_byte_loss
from collabopt.tasks.data.text import read_text
from collabopt.tasks.transformer import ByteTransformer

LIMIT = 3600
PEERS, BATCH_SIZE, WARM_UP, HELD_OUT_SAMPLES, QUICK_STEPS = 4, 4, 50, 1024, 150


class Size(NamedTuple):
    """A model, and how long it trains."""

    width: int
    layers: int
    steps: int
    rate_factor: float


class Recipe(NamedTuple):
    """With no `sync_every` it is plain PyTorch, and with no Muon `momentum` it is AdamW alone."""

    rate: float = 0.01
    momentum: float | None = 0.8
    beta1: float = 0.7
    weight_decay: float = 0.1
    sync_every: int = 0
    codec: str = "int4"
    outer: tuple[float, float] = (0.8, 0.6)
    aggregator: str = "mean"
    liar: bool = False


ADAMW, MUON = "AdamW; fp32 every step", "Muon; fp32 every step"
OFTEN, RARELY = "DiLoCo, Muon; `int4` every 15", "DiLoCo, Muon; `int4` every 150"
SPARSE = "SparseLoCo, Muon; every 15"
_SPARSE = Recipe(rate=0.014, momentum=0.9, sync_every=15, codec=SPARSE_CODEC, outer=(0.65, 0.0))
MAIN = {
    ADAMW: Recipe(rate=0.007, momentum=None),
    MUON: Recipe(rate=0.015, momentum=0.9),
    OFTEN: Recipe(rate=0.015, momentum=0.9, sync_every=15, outer=(0.8, 0.5)),
    RARELY: Recipe(sync_every=150),
    SPARSE: _SPARSE,
}
VARIANTS = {
    "The same under `centered_clip`": _SPARSE._replace(aggregator="centered_clip"),
    "The same, and one peer of the four lies": _SPARSE._replace(aggregator="centered_clip", liar=True),
}
SMALL, LARGE = "133,000 parameters", "1.26 million parameters"
SIZES = {SMALL: Size(64, 2, 1200, 1.0), LARGE: Size(128, 6, 300, 0.5)}
RUNS = [
    *((SMALL, name, seed) for name in MAIN for seed in range(3)),
    *((SMALL, name, 0) for name in VARIANTS),
    *((LARGE, name, 0) for name in MAIN),
]


def _optimizers(model, size, recipe):
    rate = recipe.rate * size.rate_factor
    return muon_and_adamw(model, rate, recipe.momentum, recipe.beta1, recipe.weight_decay)


def _schedule(size, optimizer):
    return LambdaLR(optimizer, lambda n: min((n + 1) / WARM_UP, (size.steps - n) / (size.steps - WARM_UP)))


def _every_step(model, sources, size, recipe):
    """Returns the bytes that a peer would send to average these gradients in fp32."""
    optimizers = _optimizers(model, size, recipe)
    schedules = [_schedule(size, optimizer) for optimizer in optimizers]
    for _ in range(size.steps):
        next_byte_loss(model, torch.cat([next(source) for source in sources])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in optimizers + schedules:
            each.step()
        model.zero_grad()
    return size.steps * 2 * (PEERS - 1) / PEERS * 4 * sum(p.numel() for p in model.parameters())


def _engine(model, size, recipe):
    settings = DiLoCoMethod.Settings(
        run_id="benchmark",
        batch_size_per_step=BATCH_SIZE,
        min_peers=PEERS,
        codec=recipe.codec,
        aggregator=recipe.aggregator,
        max_grad_norm=1.0,
        join_only=False,
        sync_every=recipe.sync_every,
        fragments=1,
        fragment_sync_delay=0,
        fragment_update_alpha=0.0,
    )
    rate, momentum = recipe.outer
    outer = partial(torch.optim.SGD, lr=rate, momentum=momentum, nesterov=momentum > 0)
    inner = as_one(_optimizers(model, size, recipe))
    engine = Engine(DiLoCoMethod(model, inner, partial(_schedule, size), settings, outer_optimizer=outer))
    engine.replica.arrived(True)
    return engine


async def _at_once(work):
    return work()


def _lie(chunk):
    """Huge values, always in the same places, so that what gets through adds up."""
    return codec_for(chunk.codec).encode(1e3 * (torch.arange(chunk.numel) % 32 == 0))


async def _round(engines, liar):
    """Commit one round, in which the peers reduce the chunks in turn. Returns the bytes that a peer sends."""
    offers = [engine.replica.seal() for engine in engines]
    seats = [
        Seat(contact=Contact(id=f"peer{number}"), samples=offer.samples, share=1, listens=True)
        for number, offer in enumerate(offers)
    ]
    head, hyperparameters = engines[0].shared.head, offers[0].hyperparameters
    plan = Plan(parent=head, attempt=0, seats=tuple(seats), hyperparameters=hyperparameters)
    parts = [offer.contribution(plan.fraction_of(seat)) for offer, seat in zip(offers, seats, strict=True)]
    for part in parts:
        await part.begin([], _at_once)
    magnitudes = [await part.magnitude(_at_once) for part in parts]
    results, sent = [], 0
    for number, chunk in enumerate(engines[0].method.spec.layout_after(head.epoch).chunks[0]):
        payloads, codec = [part.encode(chunk) for part in parts], codec_for(chunk.codec)
        if liar and chunk.section == 0:
            payloads[-1] = _lie(chunk)
        each = zip(seats, payloads, magnitudes, strict=True)
        values = Combiner().values(chunk, [Input(s, chunk.codec, as_bytes(p), m) for s, p, m in each])
        result = codec.encode_result(values)
        if chunk.aggregator == "mean" and codec.lossy:
            parts[number % PEERS].note_loss(chunk, values, result)
        results.append(as_bytes(result))
        sent += (mean(map(len, payloads)) + len(result)) * (PEERS - 1) / PEERS
    entry = Entry(plan, result_digest([results]), [results], Cost())
    for engine, part in zip(engines, parts, strict=True):
        engine.replica.commit(entry, part)
    return sent


def _locally(models, sources, size, recipe):
    engines, sent = [_engine(model, size, recipe) for model in models], 0
    for _ in range(size.steps):
        waiting = []
        for model, source, engine in zip(models, sources, engines, strict=True):
            model.zero_grad()
            next_byte_loss(model, next(source)).backward()
            if next(step := engine.step(BatchSize(BATCH_SIZE, BATCH_SIZE)), None):
                waiting.append(step)
        if waiting:
            sent += asyncio.run(_round(engines, recipe.liar))
            assert [next(step, None) for step in waiting] == [None] * PEERS
    assert engines[0].shared.applied.epoch * recipe.sync_every == size.steps
    return sent


def train(size, recipe, seed):
    corpus = Corpus(read_text())
    sources = [corpus.batches(BATCH_SIZE, seed=f"{seed}-{peer}") for peer in range(PEERS)]
    models = [ByteTransformer(size.width, size.layers, seed=seed) for _ in sources]
    if recipe.sync_every:
        sent = _locally(models, sources, size, recipe)
    else:
        sent = _every_step(models[0], sources, size, recipe)
    return {"loss": corpus.held_out_loss(models[0], HELD_OUT_SAMPLES), "bytes": sent}


def measure(quick):
    result = {}
    for model, name, seed in RUNS:
        if not quick or (model, seed) == (SMALL, 0):
            size = SIZES[model]._replace(steps=QUICK_STEPS) if quick else SIZES[model]
            run = train(size, (MAIN | VARIANTS)[name], seed)
            result.setdefault(model, {}).setdefault(name, []).append(run)
    return result


def _excess(runs, baseline):
    """On the seeds that `runs` has."""
    return mean(run["loss"] for run in runs) / mean(run["loss"] for run in baseline[: len(runs)]) - 1


def _saving(runs, baseline):
    return baseline[0]["bytes"] / mean(run["bytes"] for run in runs)


def render(result):
    columns = [
        "Held-out loss, by seed",
        "Against AdamW",
        "Against Muon",
        "Sent by a peer",
        "Times fewer bytes",
    ]

    def row(name, rows):
        runs = rows[name]
        return [
            name,
            ", ".join(f"{run['loss']:.3f}" for run in runs),
            *(f"{_excess(runs, rows[baseline]):+.1%}" for baseline in (ADAMW, MUON)),
            megabytes(mean(run["bytes"] for run in runs)),
            f"{_saving(runs, rows[ADAMW]):,.0f}",
        ]

    tables = (table([model, *columns], [row(name, rows) for name in rows]) for model, rows in result.items())
    return "\n\n".join(tables)


def targets(result):
    rows = result[SMALL]
    for name, baseline, goal in [(RARELY, ADAMW, 1000), (OFTEN, MUON, 100), (SPARSE, ADAMW, 450)]:
        saving, excess = _saving(rows[name], rows[baseline]), _excess(rows[name], rows[baseline])
        yield at_least(f"{name}: fewer bytes", saving, goal, "{:,.0f} times")
        yield at_most(f"{name}: loss against every-step {baseline.split(';')[0]}", excess, 0.02, "{:+.1%}")
