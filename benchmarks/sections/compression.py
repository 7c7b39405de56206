"""Held-out loss against bytes for every codec, at equal samples."""

from functools import partial
from statistics import mean

from benchmarks.crew import Crew
from benchmarks.figures import at_most, megabytes, table
from benchmarks.systems.ours import Ours, lockstep
from benchmarks.workloads import Text

LIMIT = 2400
PEERS, BATCH_SIZE, STEPS, HELD_OUT_SAMPLES = 4, 4, 400, 1024
PARTS = 10
CODECS = ["none", "fp16", "bf16", "int8", "int4", "topk", "powersgd"]
# Error feedback delays most of a sparse gradient, as momentum does. These also run without momentum.
WITHOUT_MOMENTUM = ["none", "topk", "powersgd"]


def train(steps, seed=0, beta1=0.9, **options):
    """The held-out loss after each peer has taken `steps` steps, and the bytes that a peer has sent."""
    with Crew() as crew:
        crew.start(
            Ours, partial(Text, batch_size=BATCH_SIZE, seed=seed, horizon=steps, beta1=beta1), **options
        )
        # In parts, so that a swarm that has stalled is found long before the section's limit.
        rounds = steps // options.get("sync_every", 1) // PARTS
        sent = sum(mean(crew.call("bytes_sent_in", rounds)) for _ in range(PARTS))
        [loss] = crew.call("held_out_loss", HELD_OUT_SAMPLES, on=crew.workers[:1])
    return {"loss": loss, "bytes": sent}


def against(run, baseline):
    """The cells that compare a run with the uncompressed one."""
    return [
        f"{run['loss'] / baseline['loss'] - 1:+.1%}",
        megabytes(run["bytes"]),
        f"{baseline['bytes'] / run['bytes']:,.1f}",
    ]


AGAINST = ["Against fp32", "Sent by a peer", "Times fewer bytes"]


def measure(quick):
    steps = 10 if quick else STEPS
    return [
        {"codec": codec, "beta1": beta1, **train(steps, beta1=beta1, codec=codec, **lockstep(PEERS))}
        for beta1, codecs in [(0.9, CODECS), (0.0, WITHOUT_MOMENTUM)]
        for codec in codecs
    ]


def _baseline(result, run):
    return next(other for other in result if (other["codec"], other["beta1"]) == ("none", run["beta1"]))


def render(result):
    rows = [
        [
            f"`{run['codec']}`",
            f"{run['beta1']:g}",
            f"{run['loss']:.3f}",
            *against(run, _baseline(result, run)),
        ]
        for run in result
    ]
    return table(["Codec", "AdamW's β₁", "Held-out loss", *AGAINST], rows)


def targets(result):
    for run in result:
        if run["codec"] in ("int8", "int4"):
            excess = run["loss"] / _baseline(result, run)["loss"] - 1
            yield at_most(f"Held-out loss with `{run['codec']}`, against fp32", excess, 0.02, "{:+.1%}")


def plot(result, axes):
    for run in result:
        codec = run["codec"]
        style = f"C{CODECS.index(codec)}" + ("x" if codec == "bf16" else "o" if run["beta1"] else "^")
        label = codec if run["beta1"] else f"{codec}, no momentum"
        axes.plot(run["bytes"] / 1e6, run["loss"], style, label=label)
    axes.set(
        title="Codecs at equal samples", xlabel="MB sent by a peer", ylabel="held-out loss", xscale="log"
    )
    axes.legend(ncols=2, loc="upper right", fontsize="small")
