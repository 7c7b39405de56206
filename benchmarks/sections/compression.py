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


def train(steps, seed=0, **options):
    """The held-out loss after each peer has taken `steps` steps, and the bytes that a peer has sent."""
    with Crew() as crew:
        crew.start(Ours, partial(Text, batch_size=BATCH_SIZE, seed=seed, horizon=steps), **options)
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
    return {codec: train(10 if quick else STEPS, codec=codec, **lockstep(PEERS)) for codec in CODECS}


def render(result):
    rows = [
        [f"`{codec}`", f"{run['loss']:.3f}", *against(run, result["none"])] for codec, run in result.items()
    ]
    return table(["Codec", "Held-out loss", *AGAINST], rows)


def targets(result):
    for codec in ("int8", "int4"):
        excess = result[codec]["loss"] / result["none"]["loss"] - 1
        yield at_most(f"Held-out loss with `{codec}`, against fp32", excess, 0.02, "{:+.1%}")


def plot(result, axes):
    for codec, run in result.items():
        axes.plot(run["bytes"] / 1e6, run["loss"], "x" if codec == "bf16" else "o", label=codec)
    axes.set(
        title="Codecs at equal samples", xlabel="MB sent by a peer", ylabel="held-out loss", xscale="log"
    )
    axes.legend()
