"""Top-k with decay and a mean among senders, on real peers against plain PyTorch, and as a method."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from collabopt import CollaborativeOptimizer, DiLoCo
from collabopt.app.demo.settings import DemoSettings
from collabopt.app.runs.training import build_engine
from collabopt.codecs import TopK
from collabopt.optim.exchange import Extras, exchange_for
from collabopt.optim.exchange.base import Vector, VectorSource
from tests.app.test_run_files import parse, refusal
from tests.codecs.codec_cases import noise, round_trip
from tests.support.swarms import together

SHAPES = [(70,), (130, 2, 70), (3, 5), (64, 64)]
SIZES = [1, 2, 5]
RUN = "version: {}\nname: sparse\ntask: byte-lm\nmethod: sparseloco\n"


def tile_order():
    _, cube, _, square = parts = torch.arange(70 + 130 * 140 + 15 + 4096).split([70, 130 * 140, 15, 4096])
    matrix = cube.view(130, 140)
    tiles = [matrix[row : row + 64, column : column + 64] for row in (0, 64) for column in (0, 64)]
    pieces = [*tiles, square, parts[0], matrix[:128, 128:], matrix[128:], parts[2]]
    return torch.cat([piece.flatten() for piece in pieces])


def gradient(peer, step):
    """In 64ths, so that sums are exact and rounding cannot change which values are the largest."""
    numel = len(tile_order())
    return (noise(numel, 100 * peer + step) + noise(numel, 999)).mul(64).round() / 64


def reference(codec, rounds):
    order = tile_order()
    weights, residuals = torch.zeros(len(order)), torch.zeros(len(SIZES), len(order))
    sizes = torch.tensor(SIZES)[:, None]
    for step in range(rounds):
        residuals = codec.decay * residuals + torch.stack([gradient(peer, step)[order] for peer in range(3)])
        sent = torch.stack([round_trip(codec, residual) for residual in residuals])
        residuals -= sent
        weights[order] -= (sizes * sent).sum(0) / (sizes * (sent != 0)).sum(0).clamp(min=1)
    return weights


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DiLoCo, {"sync_every": 1, "outer_optimizer": partial(torch.optim.SGD, lr=1)}),
        (CollaborativeOptimizer, {"target_batch_size": 1}),
    ],
)
def test_real_peers_follow_the_published_rule(swarm, kind, options):
    codec = TopK(16, "senders", decay=0.5)
    first = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)

    def train(peer):
        model = copy.deepcopy(first)
        inner = torch.optim.SGD(model.parameters(), lr=1)
        opt = swarm.join(model, inner, kind, codec=codec, min_peers=3, **options)
        for step in range(3):
            for weight, part in zip(
                model, gradient(peer, step).split([p.numel() for p in model]), strict=True
            ):
                weight.grad = part.view_as(weight)
            opt.step(batch_size=SIZES[peer])
        assert opt.local_epoch == 3
        return parameters_to_vector(model).detach()

    ours, expected = together(train, range(3)), reference(codec, 3)
    assert all(torch.equal(weights, ours[0]) for weights in ours)
    # A result has eight bits, and under DiLoCo their rounding can swap two values that nearly tie.
    assert ((ours[0] - expected).abs() > 0.15).sum() <= 0.02 * expected.count_nonzero()
    assert ((ours[0] - reference(TopK(16, "senders"), 3)).abs() > 0.15).sum() > 0.3 * expected.count_nonzero()


@pytest.mark.parametrize("mean", ["all", "senders"])
def test_the_residual_decays_and_follows_the_peers_weight_only_in_a_mean_of_all(mean):
    codec, values = TopK(8, mean, decay=0.5), noise(500)
    exchange = exchange_for(codec, "mean", [values.shape], Extras(0, 0), values.device)
    source, expected = VectorSource(lambda: Vector(values, 1.0, values[:0]), lambda: False), 0.0
    for planned, counted in [(1.0, 1.0), (0.25, 0.25), (0.25, 0.5)]:
        contribution = exchange.contribution(source, planned)
        with pytest.raises(StopIteration):
            contribution.begin([], None).send(None)
        sent = torch.empty_like(values)
        codec.decode(contribution.encode(exchange.layout.chunks[0][0]), sent)
        contribution.reweigh(counted / planned)
        exchange.committed([], contribution)
        expected = 0.5 * (expected + (values - sent) * (counted if mean == "all" else 1))
        torch.testing.assert_close(exchange.memory["residual"], expected)


def outer_numbers(method):
    numbers = dict(zip(method.hyperparameter_names(), method.forecast(1)[0], strict=True))
    return [numbers[f"The outer {name} in parameter group 0"] for name in ("lr", "momentum")]


@pytest.mark.parametrize(
    ("text", "codec"),
    [
        (RUN.format(1), TopK(160, "senders", 0.88)),
        (RUN.format(2), TopK(160, "senders", 0.88)),
        (RUN.format(2) + "codec: topk:k=32,mean=senders", TopK(32, "senders")),
    ],
)
def test_a_run_file_gets_the_recipe(text, codec):
    method = build_engine(parse(text), nn.Linear(2, 2)).method
    assert (method.settings.codec, method.settings.sync_every) == (codec, 15)
    assert outer_numbers(method) == [0.65, 0]


@pytest.mark.parametrize("codec", ["int4", "topk", "powersgd"])
def test_another_codec_is_refused(codec):
    message = refusal(RUN.format(2) + f"codec: {codec}")
    assert "line 5: The method sparseloco cannot work with the codec" in message
    assert "choose the method diloco" in message


def test_the_demo_knows_the_method():
    assert DemoSettings(method="sparseloco").section.options()["codec"] == TopK(160, "senders", 0.88).name


@pytest.mark.parametrize(
    ("version", "section", "expected"),
    [
        (1, "diloco", [0.7, 0.9]),
        (2, "diloco", [0.8, 0.6]),
        (2, "{name: diloco, outer_momentum: 0.9}", [0.8, 0.9]),
    ],
)
def test_dilocos_outer_step_follows_the_files_version(version, section, expected):
    run = parse(RUN.format(version).replace("sparseloco", section))
    assert outer_numbers(build_engine(run, nn.Linear(2, 2)).method) == expected
