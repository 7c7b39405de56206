"""The share of their time that DiLoCo peers spend computing on slow links."""

from functools import partial
from statistics import mean

from benchmarks.crew import BenchmarkError, Crew
from benchmarks.figures import at_least, table
from benchmarks.systems import torchft
from benchmarks.systems.ours import Ours
from benchmarks.workloads import Synthetic

LIMIT = 600
PEERS, RATE, SYNC_EVERY = 4, 25, 80
PARAMETERS, STEP_SECONDS = 3_000_000, 0.05
STREAMING = {"fragments": 4, "fragment_sync_delay": 15}
OURS = {"method": "DiLoCo", "min_peers": PEERS}
HEADLINE = "collabopt, streaming, `int4`"
LONG_STEPS = f"{HEADLINE}, steps of 200 ms"
SETTINGS = {
    HEADLINE: (Ours, {**OURS, **STREAMING, "codec": "int4"}),
    LONG_STEPS: (Ours, {**OURS, "fragments": 4, "fragment_sync_delay": 4, "codec": "int4"}, 0.2),
    "collabopt, blocking, fp32": (Ours, {**OURS, "codec": "none"}),
    "torchft, streaming, fp32": (torchft.Torchft, {"peers": PEERS, **STREAMING}),
    "torchft, blocking, fp32": (torchft.Torchft, {"peers": PEERS}),
}


def _computing(system, options, step_seconds=STEP_SECONDS, *, scale):
    workload = partial(
        Synthetic, parameters=PARAMETERS // scale, step_seconds=step_seconds / scale, layers=12
    )
    with Crew() as crew:
        crew.start(system, workload, count=PEERS, sync_every=SYNC_EVERY, **options)
        crew.shape([RATE] * PEERS)
        share = mean(crew.call("computing", warm_up=SYNC_EVERY, count=2 * SYNC_EVERY))
        # A system that skipped its rounds would look fast.
        if (epochs := crew.call("epoch")) != [3 * options.get("fragments", 1)] * PEERS:
            raise BenchmarkError(f"{system.__name__} did not commit every round: the peers are at {epochs}.")
    return share


def measure(quick):
    torchft.install()
    return {name: _computing(*setting, scale=5 if quick else 1) for name, setting in SETTINGS.items()}


def render(result):
    return table(
        ["DiLoCo", "Time spent computing"], [[name, f"{share:.1%}"] for name, share in result.items()]
    )


def targets(result):
    for name, step in [(HEADLINE, 50), (LONG_STEPS, 200)]:
        what = f"Time spent computing, streaming DiLoCo with `int4`, steps of {step} ms"
        yield at_least(what, result[name], 0.97, "{:.1%}")


def plot(result, axes):
    names = [name.replace("`", "").replace(", ", "\n", 1) for name in result]
    colours = ["C0" if name.startswith("collabopt") else "C3" for name in names]
    axes.bar_label(axes.barh(names, [100 * share for share in result.values()], color=colours), fmt=" %.0f%%")
    axes.invert_yaxis()
    axes.set(title=f"DiLoCo on {RATE} Mbit/s links", xlabel="% of the time spent computing", xlim=(0, 112))
