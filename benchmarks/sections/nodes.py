"""Inside a node: collectives in a quiet step, buckets against single tensors, and a shard's memory."""

import time
from contextlib import ExitStack
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.crew import Crew
from benchmarks.figures import at_least, at_most, megabytes, seconds, table
from benchmarks.systems.gloo import GlooRank

LIMIT = 300
TENSORS, VALUES = 1000, 1000
WIDTH, LAYERS = 512, 16
KINDS = {
    "wrapped": "DDP wrapper",
    "unwrapped": "No wrapper",
    "shard_optimizer": "`shard_optimizer=True`",
    "fsdp": "`fully_shard`",
}
COLLECTIVES = ("all_gather", "all_reduce", "broadcast", "reduce", "isend", "irecv")


class Rank(GlooRank):
    def buckets(self, tensors):
        from collabopt import average_gradients
        from collabopt.node.buckets import broadcast
        from collabopt.node.ranks import Ranks

        parameters = [nn.Parameter(torch.randn(VALUES)) for _ in range(tensors)]
        for parameter in parameters:
            parameter.grad = torch.randn(VALUES)
        ranks = Ranks.of(None, torch.device("cpu"))

        def broadcast_each():
            for work in [dist.broadcast(p.detach(), 0, async_op=True) for p in parameters]:
                work.wait()

        def average_each():
            for work in [dist.all_reduce(p.grad.div_(ranks.size), async_op=True) for p in parameters]:
                work.wait()

        return {
            "Broadcast of weights": [_timed(broadcast_each), _timed(lambda: broadcast(ranks, parameters, 0))],
            "`average_gradients`": [_timed(average_each), _timed(lambda: average_gradients(parameters))],
        }

    def node(self, kind, width):
        from torch.distributed.fsdp import fully_shard

        from collabopt import DDPOptimizer, Peer
        from collabopt.node.placement import local

        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
        if kind == "fsdp":
            fully_shard(model)
        elif kind == "wrapped":
            model = nn.parallel.DistributedDataParallel(model)
        options = {"run_id": kind, "target_batch_size": 1000, "shard_optimizer": kind == "shard_optimizer"}
        with DDPOptimizer(model, torch.optim.AdamW(model.parameters()), peer=Peer(), **options) as optimizer:
            model(torch.randn(1, width)).sum().backward()
            optimizer.step(batch_size=1000)
            with ExitStack() as spies:
                spied = [mock.patch.object(dist, name, wraps=getattr(dist, name)) for name in COLLECTIVES]
                calls = list(map(spies.enter_context, spied))
                optimizer.step(batch_size=1)
            moments = [local(t) for state in optimizer.state.values() for t in state.values() if t.ndim]
            return sum(call.call_count for call in calls), sum(moment.nbytes for moment in moments)


def _timed(work, repeats=5):
    times = []
    for _ in range(repeats):
        dist.barrier()
        started = time.perf_counter()
        work()
        dist.barrier()
        times.append(time.perf_counter() - started)
    return median(times)


def measure(quick):
    result = {}
    for ranks in (2, 4):
        with Crew() as crew:
            crew.start(Rank, count=ranks, peers=ranks)
            buckets = crew.call("buckets", TENSORS // (10 if quick else 1))[0]
            kinds = {}
            for kind in KINDS:
                collectives, held = zip(*crew.call("node", kind, WIDTH // (8 if quick else 1)), strict=True)
                kinds[kind] = {"collectives": max(collectives), "largest": max(held), "all": sum(held)}
        result[str(ranks)] = {"buckets": buckets, "kinds": kinds}
    return result


def render(result):
    times = [
        [name, ranks, seconds(each), seconds(ours), f"{each / ours:.1f}"]
        for ranks, row in result.items()
        for name, (each, ours) in row["buckets"].items()
    ]
    kinds = [
        [
            title,
            max(row["kinds"][kind]["collectives"] for row in result.values()),
            *(megabytes(row["kinds"][kind]["largest"]) for row in result.values()),
        ]
        for kind, title in KINDS.items()
    ]
    memory = [f"Most AdamW state on one of {ranks} ranks" for ranks in result]
    return "\n\n".join(
        [
            table(
                [f"{TENSORS:,} tensors", "Ranks", "One call a tensor", "In buckets", "Times as fast"], times
            ),
            table(["Node", "Collectives in a step without a round", *memory], kinds),
        ]
    )


def targets(result):
    for name in result["2"]["buckets"]:
        gain = min(each / ours for each, ours in (row["buckets"][name] for row in result.values()))
        yield at_least(f"{name} in a node, against one call a tensor", gain, 5, "{:.1f} times as fast")
    calls = max(kind["collectives"] for row in result.values() for kind in row["kinds"].values())
    yield at_most("Collectives in a node's step without a round", calls, 1, "{}")
    kinds = result["4"]["kinds"]
    share = max(kinds[kind]["largest"] for kind in ("shard_optimizer", "fsdp")) / kinds["wrapped"]["all"]
    yield at_most("Optimizer state on one of 4 sharded ranks", share, 0.25, "{:.1%}")
