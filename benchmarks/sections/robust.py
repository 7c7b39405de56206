"""What the robust aggregators add to a round's time."""

from functools import partial
from statistics import median

from benchmarks.crew import Crew
from benchmarks.figures import seconds, table
from benchmarks.systems.ours import Ours, lockstep
from benchmarks.workloads import Synthetic

LIMIT = 180
PEERS, PARAMETERS, RATE = 8, 1_000_000, 100
AGGREGATORS = ["mean", "clip", "centered_clip"]


def _measure_rounds(aggregator, parameters):
    with Crew() as crew:
        crew.start(Ours, partial(Synthetic, parameters=parameters), aggregator=aggregator, **lockstep(PEERS))
        unshaped = median(crew.rounds(14)[3:])
        crew.shape([RATE] * PEERS)
        return {"unshaped": unshaped, "shaped": median(crew.rounds(7)[2:])}


def measure(quick):
    return {name: _measure_rounds(name, PARAMETERS // 10 if quick else PARAMETERS) for name in AGGREGATORS}


def render(result):
    def cells(name, link):
        return seconds(result[name][link]), f"{result[name][link] / result['mean'][link] - 1:+.0%}"

    rows = [[f"`{name}`", *cells(name, "unshaped"), *cells(name, "shaped")] for name in result]
    against = "Against the mean"
    return table(["Aggregator", "Round, unshaped", against, f"Round, {RATE} Mbit/s", against], rows)


def targets(result):
    return []
