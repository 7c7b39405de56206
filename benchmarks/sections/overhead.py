"""What a round costs beyond its batches, when the model is too small for bytes to matter."""

from functools import partial

from benchmarks.crew import Crew
from benchmarks.figures import at_least, seconds, table
from benchmarks.systems.hivemind import Hivemind
from benchmarks.systems.ours import Ours
from benchmarks.workloads import Synthetic

LIMIT = 180
PEERS, STEP_SECONDS, BATCH_SECONDS = 4, 0.01, 0.1
TARGET = round(PEERS * BATCH_SECONDS / STEP_SECONDS)
WORKLOAD = partial(Synthetic, parameters=100_000, step_seconds=STEP_SECONDS)


def period(crew, rounds, on=None):
    """The mean time from one commit to the next, over the coming rounds."""
    crew.await_commits(rounds + 1, on)
    first, *_, last = crew.workers[0].events[-rounds - 1 :]
    return (last.at - first.at) / (last.epoch - first.epoch)


def _beyond_batches(system, rounds, **options):
    with Crew() as crew:
        crew.start(system, WORKLOAD, count=PEERS, target_batch_size=TARGET, **options)
        crew.ask("train")
        crew.await_commits(3)
        return period(crew, rounds) - BATCH_SECONDS


def measure(quick):
    return {
        "ours": _beyond_batches(Ours, 10 if quick else 60),
        "hivemind": _beyond_batches(Hivemind, 3 if quick else 12, peers=PEERS),
    }


def render(result):
    rows = [["collabopt", seconds(result["ours"])], ["hivemind", seconds(result["hivemind"])]]
    return table(["System", "Time per round beyond the 0.1 s of batches"], rows)


def targets(result):
    ratio = result["hivemind"] / result["ours"]
    return [at_least("Round overhead, hivemind's over ours", ratio, 20, "{:.1f} times")]
