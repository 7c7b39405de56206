"""What the robust aggregators add to a round's time."""

import time
from functools import partial
from statistics import mean, median

from benchmarks.crew import Crew
from benchmarks.figures import seconds, table
from benchmarks.systems.ours import Ours, lockstep
from benchmarks.workloads import Synthetic

LIMIT = 400
PEERS, PARAMETERS, RATE, ROUNDS = 8, 1_000_000, 100, 10
AGGREGATORS = ["mean", "clip", "centered_clip"]
COLUMNS = {
    "cpu": "A peer's CPU time a round",
    "unshaped": "Round, unshaped",
    "shaped": f"Round, {RATE} Mbit/s",
}


class Metered(Ours):
    def cpu_seconds(self):
        return time.process_time()


def _measure_rounds(crew):
    crew.rounds(3)
    before = mean(crew.call("cpu_seconds"))
    unshaped = median(crew.rounds(ROUNDS))
    cpu = (mean(crew.call("cpu_seconds")) - before) / ROUNDS
    crew.shape([RATE] * PEERS)
    return {"cpu": cpu, "unshaped": unshaped, "shaped": median(crew.rounds(7)[2:])}


def measure(quick):
    result, workload = {}, partial(Synthetic, parameters=PARAMETERS // 10 if quick else PARAMETERS)
    for name in AGGREGATORS:
        with Crew() as crew:
            crew.start(Metered, workload, aggregator=name, **lockstep(PEERS))
            result[name] = _measure_rounds(crew)
    return result


def render(result):
    def cell(name, key):
        excess = result[name][key] / result["mean"][key] - 1
        return seconds(result[name][key]) + ("" if name == "mean" else f" ({excess:+.0%})")

    rows = [[f"`{name}`", *(cell(name, key) for key in COLUMNS)] for name in result]
    return table(["Aggregator", *COLUMNS.values()], rows)


def targets(result):
    return []
