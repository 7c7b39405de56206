"""A round's time as the swarm grows."""

from functools import partial
from statistics import median

from benchmarks.crew import Crew
from benchmarks.figures import at_least, seconds, table
from benchmarks.sections.links import limit, probing_rounds
from benchmarks.systems.ours import Ours, lockstep
from benchmarks.systems.sockets import connect_all
from benchmarks.workloads import Synthetic

LIMIT = 600
COUNTS, ROUNDS = [2, 4, 8, 16], 7
# Slow enough that the links are the limit, and not the one machine that encrypts for sixteen peers.
RATE, PARAMETERS = 25, 1_000_000


def _time_rounds(crew, warm_up):
    """The median round, and the segments that a peer sends again in one."""
    crew.shape([RATE] * len(crew.workers))
    crew.rounds(warm_up)
    before = sum(worker.host.resent_segments() for worker in crew.workers)
    duration = median(crew.rounds(ROUNDS))
    resent = sum(worker.host.resent_segments() for worker in crew.workers) - before
    return {"seconds": duration, "resent": resent / ROUNDS / len(crew.workers)}


def _measure_count(count, parameters):
    with Crew() as crew:
        crew.start(Ours, partial(Synthetic, parameters=parameters), **lockstep(count))
        ours = _time_rounds(crew, probing_rounds(count))
    with Crew() as crew:
        connect_all(crew, count, parameters)
        tcp = _time_rounds(crew, 1)
    return {"peers": count, "limit": limit(4 * parameters, [RATE] * count), **ours, "tcp": tcp}


def measure(quick):
    return [_measure_count(count, PARAMETERS // 10 if quick else PARAMETERS) for count in COUNTS]


def render(result):
    def cells(timed, least):
        return [f"{seconds(timed['seconds'])} ({least / timed['seconds']:.0%})", f"{timed['resent']:,.0f}"]

    rows = [
        [row["peers"], seconds(row["limit"]), *cells(row, row["limit"]), *cells(row["tcp"], row["limit"])]
        for row in result
    ]
    resent = "Its segments sent again"
    return table(
        ["Peers", "Limit", "collabopt, and its share of the limit", resent, "Plain TCP", resent], rows
    )


def targets(result):
    most = result[-1]
    what = f"{most['peers']} peers, {RATE} Mbit/s: share of the limit"
    return [at_least(what, most["limit"] / most["seconds"], 0.80, "{:.1%}")]
