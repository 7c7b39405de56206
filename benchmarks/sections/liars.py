"""What two of eight reducers do to a real run's loss by lying, and how soon they are stopped."""

import sys
from contextlib import suppress
from functools import partial
from math import inf

from benchmarks.crew import Crew
from benchmarks.figures import Target, at_most, table
from benchmarks.liars import UNPROVEN, Liars
from benchmarks.sections.scale import Organiser as Enlisting
from benchmarks.sections.volunteers import Run, Volunteer, measure_rows
from benchmarks.workloads import Text
from collabopt import AdmissionError
from collabopt.optim.base import OptimizerHandle
from collabopt.peer import handle_of
from collabopt.swarm.coordinator import groups
from collabopt.swarm.record import RunRecord

LIMIT = 900
VOLUNTEERS, BATCH_SIZE, HONEST_ROUNDS, ROUNDS, HELD_OUT_SAMPLES = 8, 4, 5, 80, 512
ROWS = {
    "honest": "Nobody lies",
    "everywhere": "They flip the sign of all that they reduce",
    "one_block": "They flip one block",
    "to_some": "They pass on a false result to some listeners",
    "withholds": "They withhold their results",
    "forges": "They forge a contributor's input",
    "omits": "They say that a contributor sent nothing",
    "stalls": "They withhold, and pass for a busy machine",
    "ignores": "They leave a contributor out, and pass for a broken link",
}


class Organiser(Enlisting):
    def join(self, **options):
        groups.WORTHWHILE = inf  # on these links the organiser alone would be as quick
        handle_of(self.peer).keep_record(record := RunRecord())
        self._record = record
        super().join(**options)

    def watch(self, rounds):
        """Returns the last round's reducers."""
        while self.epoch() < rounds:
            OptimizerHandle(self.optimizer).follow(0.2)
        return list(self.optimizer.last_round.shares)

    def stopped(self):
        """By peer, whether it was banned or barred, and in which round since the lies began."""
        events = [note for note in self._record.notes() if hasattr(note, "kind")]
        stopped = {e.peer: e for e in events if e.kind == "banned" or e.cause.startswith("as a reducer")}
        return {peer: (event.kind, event.epoch + 1 - HONEST_ROUNDS) for peer, event in stopped.items()}


class Liar(Volunteer):
    def train_lying(self, lie, rounds):
        with Liars() as liars, suppress(AdmissionError):
            liars.lies[self.peer.peer_id] = lie
            self.train_until(rounds)


def _train(lie, rounds):
    options = {"target_batch_size": VOLUNTEERS * BATCH_SIZE, "aggregator": "centered_clip", "min_peers": 5}
    with Crew() as crew:
        run = Run(crew, partial(Text, batch_size=BATCH_SIZE, horizon=rounds), options, Organiser)
        run.join(volunteers := run.connect(VOLUNTEERS, kind=Liar))
        ids = crew.call("peer_id", on=volunteers)
        # This model has fewer lanes than there are volunteers, and only one with a lane can lie.
        for volunteer in volunteers:
            volunteer.ask("train_until", HONEST_ROUNDS)
        [reducers] = crew.call("watch", HONEST_ROUNDS, on=[run.organiser])
        names = [] if lie == "honest" else reducers[:2]
        for volunteer, name in zip(volunteers, ids, strict=True):
            volunteer.ask("train_lying", lie if name in names else None, rounds)
        crew.call("watch", rounds, on=[run.organiser], patience=LIMIT)
        [stopped] = crew.call("stopped", on=[run.organiser])
        [loss] = crew.call("held_out_loss", HELD_OUT_SAMPLES, on=[run.organiser])
    return {
        "loss": loss,
        "liars": [stopped.pop(name, None) for name in names],
        "honest_stopped": len(stopped),
    }


def measure(quick, rows=ROWS):
    result = {}
    for lie in dict.fromkeys(["honest", *rows]):
        result[lie] = _train(lie, 12 if quick else ROUNDS)
        print(f"  {lie}: {result[lie]}", file=sys.stderr, flush=True)
    return result


def render(result):
    def fate(stopped):
        if stopped is None:
            return "not stopped"
        return f"{'banned' if stopped[0] == 'banned' else 'barred from reducing'} in round {stopped[1]}"

    clean = result["honest"]["loss"]
    rows = [
        [
            ROWS[lie],
            f"{row['loss']:.3f}",
            f"{row['loss'] / clean - 1:+.1%}",
            ", ".join(map(fate, row["liars"])),
        ]
        for lie, row in result.items()
    ]
    return table(["Case", "Held-out loss", "Excess", "Each liar"], rows)


def targets(result):
    excess = max(row["loss"] for row in result.values()) / result["honest"]["loss"] - 1
    rounds = max((each[1] if each else inf for row in result.values() for each in row["liars"]), default=0)
    fates = [each for lie, row in result.items() if lie not in UNPROVEN for each in row["liars"]]
    banned = sum(bool(each) and each[0] == "banned" for each in fates)
    honest = sum(row["honest_stopped"] for row in result.values())
    yield at_most("Two of eight reducers lie: the worst excess loss", excess, 0.05, "{:+.1%}")
    yield at_most("Rounds until each of them is stopped", rounds, 20, "{:.0f}")
    yield Target(
        "Those that are banned, unless they pass for a fault",
        "all",
        f"{banned} of {len(fates)}",
        banned == len(fates),
    )
    yield Target("Honest reducers that are stopped", "none", str(honest), not honest)


if __name__ == "__main__":
    measure_rows("liars", __doc__)
