"""Norms and extremes of a model's tensors, as one process would find them, however ranks share them."""

import json
import math
from array import array
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn

from collabopt.errors import MismatchError
from collabopt.node.meeting import Meeting, fingerprint
from collabopt.node.metrics_layout import Key, Layout, Spread, Stage
from collabopt.node.metrics_summary import Summary, joined, reduced, summarise
from collabopt.node.ranks import Ranks


@torch.no_grad()
def gradient_metrics(
    model: nn.Module,
    *,
    weights: bool = False,
    optimizer: torch.optim.Optimizer | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> dict[str, float]:
    """The L2 norm, minimum, maximum and mean of the gradients, in total and by parameter.

        loss.backward()
        metrics = gradient_metrics(model)
        print(metrics["total_grad_norm"], metrics.get("grad_max/head.weight"))

    Every rank must call it, with the same options. `"total_grad_norm"` is on every rank. Where tensors are
    spread over a group of ranks, the other keys are on that group's first rank alone.

    Args:
        weights: describe the weights too, as `"total_weight_norm"` and so on.
        optimizer: describe its state too, as `"total_state_exp_avg_norm"` and so on.
        group: ranks that each hold a different part of the model, in a way that its tensors do not show.
    """
    layout = Layout.of(model, weights, optimizer, group)
    summaries = dict(zip(layout.tensors, summarise(list(layout.tensors.values())), strict=True))
    for number, stage in enumerate(layout.stages):
        with stage.ranks.collectively("gradient_metrics()"):
            learnt = _reduce(stage, summaries, fingerprint([weights, optimizer is None]))
        for later in layout.stages[number + 1 :]:
            later.keys += learnt if later.spread is Spread.PIECES else []

    norm = math.sqrt(joined(summary for key, summary in summaries.items() if key.kind == "grad").squares)
    metrics = {"total_grad_norm": norm}
    if all(stage.ranks.rank == 0 for stage in layout.stages):
        metrics |= _named(summaries)
    return metrics


def _reduce(stage: Stage, summaries: dict[Key, Summary], options: int) -> list[Key]:
    """Join the stage's summaries in place. Gives the keys that only other ranks had."""
    ranks, held = stage.ranks, _keys_by_rank(stage.ranks, stage.keys, options)
    first_holder: dict[Key, int] = {}
    for rank, keys in enumerate(held):
        for key in keys:
            first_holder.setdefault(key, rank)
    if stage.spread is Spread.MESH:
        _require_everywhere(ranks, first_holder, held)
    own = set(stage.keys)
    if stage.spread is Spread.OWNERS:
        own = {key for key in own if first_holder[key] == ranks.rank}
    learnt = [key for key in first_holder if key not in summaries]
    if first_holder:
        parts = [summaries[key] if key in own else Summary() for key in first_holder]
        summaries.update(zip(first_holder, reduced(ranks, parts), strict=True))
    return learnt


def _keys_by_rank(ranks: Ranks, keys: list[Key], options: int) -> list[list[Key]]:
    """The names travel only if the ranks' differ. Without this, tables of unlike length would meet."""
    text = json.dumps(keys).encode()
    reports = Meeting(ranks, "compute metrics").hold(lambda: [options, fingerprint(text), len(text)])
    if odd := [rank for rank, report in enumerate(reports) if report[0] != reports[0][0]]:
        raise MismatchError(
            f"gradient_metrics() got other options on {ranks.name(odd[0])} than on {ranks.name(0)}. "
            "Give weights and optimizer on every rank, or on none."
        )
    if len({report[1] for report in reports}) == 1:
        return [keys]
    words = math.ceil(max(report[2] for report in reports) / 8)
    rows = ranks.gather(array("q", text.ljust(8 * words)))
    return [[Key(*key) for key in json.loads(array("q", row).tobytes())] for row in rows]


def _require_everywhere(ranks: Ranks, first_holder: dict[Key, int], held: list[list[Key]]) -> None:
    for rank, keys in enumerate(map(set, held)):
        if missing := next((key for key in first_holder if key not in keys), None):
            raise MismatchError(
                f"The {missing.kind} of {missing.name} has a shard on {ranks.name(first_holder[missing])} "
                f"and none on {ranks.name(rank)}. Build the same model on every rank, and use the same "
                "parameters in each rank's backward pass."
            )


def _named(summaries: dict[Key, Summary]) -> dict[str, float]:
    kinds: dict[str, dict[str, Summary]] = defaultdict(dict)
    for key, summary in summaries.items():
        if summary.size:
            kinds[key.kind][key.name] = summary
    metrics = {}
    for kind, by_name in kinds.items():
        for statistic, value in joined(by_name.values()).statistics().items():
            metrics[f"total_{kind}_{statistic}"] = value
        for name, summary in by_name.items():
            metrics |= {f"{kind}_{statistic}/{name}": v for statistic, v in summary.statistics().items()}
    return metrics
