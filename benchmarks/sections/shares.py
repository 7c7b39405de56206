"""How reducers' shares find a slow link, and follow it when it changes."""

from functools import partial

from benchmarks.crew import Crew
from benchmarks.figures import Target, seconds, table
from benchmarks.systems.ours import Ours, lockstep
from benchmarks.workloads import Synthetic

LIMIT = 240
PEERS, ROUNDS, SETTLING_ROUNDS = 4, 5, 3
# How far from the best share, which is 0 for the slow link and equal for the others, counts as settled.
TOLERANCE = 0.05
SLOW, FAST = 25, 200
PHASES = {
    "The fourth link is slow from the start": (FAST, FAST, FAST, SLOW),
    "It recovers": (FAST, FAST, FAST, FAST),
    "The first link turns slow": (SLOW, FAST, FAST, FAST),
}


def measure(quick):
    result = {}
    with Crew() as crew:
        crew.start(Ours, partial(Synthetic, parameters=500_000 if quick else 1_250_000), **lockstep(PEERS))
        for phase, rates in PHASES.items():
            crew.shape(rates)
            result[phase] = [
                {"seconds": crew.rounds(1)[0], "shares": crew.call("share")} for _ in range(ROUNDS)
            ]
    return result


def _unsettled_rounds(rounds, rates):
    """How many rounds pass before the shares are near the best, and stay there."""
    best = [(rate == FAST) / rates.count(FAST) for rate in rates]
    errors = [max(abs(a - b) for a, b in zip(one["shares"], best, strict=True)) for one in rounds]
    return max((number for number, error in enumerate(errors, start=1) if error > TOLERANCE), default=0)


def render(result):
    def cell(one):
        return " ".join(f"{100 * share:.0f}" for share in one["shares"]) + f"<br>{seconds(one['seconds'])}"

    rows = [[phase, *map(cell, rounds)] for phase, rounds in result.items()]
    return table(["Links", *(f"Round {number + 1}" for number in range(ROUNDS))], rows)


def targets(result):
    for phase, rates in PHASES.items():
        count = _unsettled_rounds(result[phase], rates)
        measured = f"after {count}" if count < ROUNDS else f"not in {ROUNDS}"
        goal = f"after {SETTLING_ROUNDS} rounds at most"
        yield Target(f"Shares settle: {phase.lower()}", goal, measured, count <= SETTLING_ROUNDS)
