"""A round's time and memory as the model grows tenfold."""

from functools import partial
from statistics import median

from benchmarks.crew import Crew
from benchmarks.figures import at_most, megabytes, seconds, table
from benchmarks.sections.memory import allowance_target, plain_peak
from benchmarks.systems.ours import Ours, lockstep
from benchmarks.workloads import Synthetic

LIMIT = 600
PEERS = 2
SIZES = [25_000_000, 250_000_000]


def _measure_size(parameters):
    workload = partial(Synthetic, parameters=parameters)
    with Crew() as crew:
        crew.start(Ours, workload, **lockstep(PEERS))
        duration = median(crew.rounds(4)[1:])
        peak = max(worker.peak_bytes() for worker in crew.workers)
    return {"parameters": parameters, "seconds": duration, "bytes": peak - plain_peak(workload)}


def measure(quick):
    return [_measure_size(size // 10 if quick else size) for size in SIZES]


def render(result):
    rows = [
        [f"{row['parameters'] / 1e6:g} million", seconds(row["seconds"]), megabytes(row["bytes"])]
        for row in result
    ]
    return table(["Parameters", "Round", "Peak memory above plain training"], rows)


def targets(result):
    small, large = result
    growth = large["parameters"] / small["parameters"]
    for key, name in [("seconds", "time"), ("bytes", "memory")]:
        what = f"Growth of a round's {name} with a model {growth:g} times the size"
        yield at_most(what, large[key] / small[key], growth, "{:.1f} times")
    yield allowance_target(large["parameters"], large["bytes"])
