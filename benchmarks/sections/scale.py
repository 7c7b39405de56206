"""What the organiser's link carries once volunteers reduce and carry, beside what `create` estimates.

To measure some rows alone: python -m benchmarks.sections.scale [--quick] ROW...
"""

import sys
import time
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from statistics import fmean
from unittest.mock import patch

import torch

from benchmarks.crew import Crew
from benchmarks.figures import at_most, seconds, table
from benchmarks.sections.volunteers import (
    PARAMETERS,
    STEP_SECONDS,
    Agreeing,
    Follower,
    Run,
    measure_rows,
)
from collabopt.app.volunteer.costs import Crowd, Line, estimate
from collabopt.optim.base import OptimizerHandle
from collabopt.optim.state.tree import size_of
from collabopt.peer import handle_of
from collabopt.swarm.coordinator.arranging import EARNING_ROUNDS
from collabopt.swarm.sync.donor import Donor

LIMIT = 600
RATE, GRADIENT_BYTES = 50, 4 * PARAMETERS
REDUCERS = {"alone": "the organiser", "groups": "volunteers"}
CARRIED = "the organiser, and volunteers carry"


class Organiser(Follower):
    duty, line = "reduce", Line(RATE, RATE)

    def join(self, **options):
        handle_of(self.peer).enlist_volunteers(self.duty)
        super().join(**options)

    def state_bytes(self):
        return size_of(OptimizerHandle(self.optimizer).method.state.export())

    def estimates(self, volunteers, reachable):
        """With the organiser reducing alone, and in groups."""
        layouts, theirs = OptimizerHandle(self.optimizer).method.spec.layouts, Line(RATE, RATE)
        crowds = (Crowd(volunteers, n * (self.duty == "reduce"), n, theirs) for n in (0, reachable))
        return [estimate(layouts, self.state_bytes(), self.line, crowd)._asdict() for crowd in crowds]

    def donated(self, workers):
        """Follow until that many have counted. Returns the states' worth that it has donated meanwhile."""
        links, serve, handle = [], Donor.serve, OptimizerHandle(self.optimizer)
        with patch.object(
            Donor, "serve", lambda donor, link, first: links.append(link) or serve(donor, link, first)
        ):
            while len(self.optimizer.last_round.samples) < workers:
                handle.follow(0.2)
        return sum(link.bytes_sent for link in links) / self.state_bytes()


class AtHome(Organiser):
    """As under `reducers: trusted`."""

    duty, line = "carry", Line(20, 200)


class Distinct(Agreeing):
    """Each builds other weights, so it must download the organiser's."""

    def __init__(self, index):
        super().__init__(index)
        torch.manual_seed(index)
        for parameter in self.model.parameters():
            torch.nn.init.normal_(parameter)


@contextmanager
def _run(reachable, behind_nat=0, workload=Distinct, organiser=Organiser, **options):
    with Crew() as crew:
        run = Run(crew, workload, {"aggregator": "centered_clip", **options}, organiser)
        volunteers = run.connect(reachable, up=RATE, down=RATE) + run.connect(
            behind_nat, nat=True, up=RATE, down=RATE
        )
        run.organiser.host.shape(**organiser.line._asdict())
        yield run, volunteers


def _span(run, rounds):
    """From the commit that has just come."""
    host = run.organiser.host
    ends, before = [run.organiser.events[-1].at], host.traffic()
    ends += [run.await_commits(1) for _ in range(rounds)]
    sent, received = ((new - old) / rounds for new, old in zip(host.traffic(), before, strict=True))
    period = fmean(later - earlier for earlier, later in pairwise(ends))
    return {"seconds": period, "sent": sent / GRADIENT_BYTES, "received": received / GRADIENT_BYTES}


def _rounds(quick, reachable, behind_nat, organiser=Organiser, rounds=14):
    count = reachable + behind_nat
    options = {"organiser": organiser, "target_batch_size": 1, "min_peers": count}
    with _run(reachable, behind_nat, **options) as (run, volunteers):
        [estimated] = run.crew.call("estimates", count, reachable, on=[run.organiser])
        began = time.monotonic()
        run.join(volunteers)
        joined = time.monotonic() - began
        run.organiser.ask("follow")
        for volunteer in volunteers:
            volunteer.ask("train")
        run.await_commits(1)
        alone = _span(run, EARNING_ROUNDS - 1)
        run.await_commits(2)
        return {
            "alone": alone,
            "groups": _span(run, 3 if quick else rounds),
            "joined": joined,
            "estimated": estimated,
        }


def _newcomers(quick):
    with _run(4, workload=partial(Agreeing, optimizer=torch.optim.AdamW), target_batch_size=16) as (
        run,
        volunteers,
    ):
        run.set_to_work(volunteers)
        run.crew.call("follow", 2 if quick else 5, on=[run.organiser])
        run.organiser.ask("donated", 8)
        for newcomer in run.connect(4, nat=True, up=RATE, down=RATE):
            run.set_to_work([newcomer])
            run.wait(1.0)
        run.crew.until(lambda: run.organiser.replies, "the newcomers to count")
        return run.organiser.replies.pop()


ROWS = {
    "eight": partial(_rounds, reachable=8, behind_nat=0, rounds=40),  # audits are drawn by chance
    "sixteen": partial(_rounds, reachable=8, behind_nat=8),
    "carried": partial(_rounds, reachable=8, behind_nat=0, organiser=AtHome),
    "newcomers": _newcomers,
}
LABELS = {
    "eight": "8, all reachable",
    "sixteen": "16, half behind NAT",
    "carried": "8, for an organiser at home",
}


def measure(quick, rows=ROWS):
    result = {}
    for name in rows:
        result[name] = ROWS[name](quick)
        print(f"  {name}: {result[name]}", file=sys.stderr, flush=True)
    return result


def render(result):
    def cells(span, estimated):
        traffic = estimated["round_bytes"] / GRADIENT_BYTES
        return [
            seconds(span["seconds"]),
            seconds(estimated["round_seconds"] + STEP_SECONDS),
            f"{span['sent']:.1f} + {span['received']:.1f}",
            f"{traffic:.1f}",
        ]

    runs = {name: row for name, row in result.items() if name in LABELS}
    rows = [
        [
            LABELS[name],
            CARRIED if (name, key) == ("carried", "groups") else reducers,
            *cells(row[key], estimated),
        ]
        for name, row in runs.items()
        for (key, reducers), estimated in zip(REDUCERS.items(), row["estimated"], strict=True)
    ]
    header = [
        "Volunteers",
        "Reducers",
        "A round",
        "Estimated",
        "Gradients that the organiser sends + receives",
    ]
    lines = [
        f"With {LABELS[name]}, all have joined after {seconds(row['joined'])}, where "
        f"{seconds(row['estimated'][1]['join_seconds'])} is estimated."
        for name, row in runs.items()
    ]
    if "newcomers" in result:
        lines.append(f"For four newcomers, the organiser sends {result['newcomers']:.2f} times its state.")
    return "\n".join([table([*header, "Estimated"], rows), "", *lines])


def targets(result):
    traffic = {
        name: row["groups"]["sent"] + row["groups"]["received"]
        for name, row in result.items()
        if name in LABELS
    }
    if eight := result.get("eight"):
        span = eight["groups"]
        yield at_most("A round of 8 volunteers, every link 50 Mbit/s", span["seconds"], 2.5, "{:.1f} s")
        yield at_most(
            "Its gradients on the organiser's link, each way",
            max(span["sent"], span["received"]),
            3,
            "{:.1f}",
        )
    if {"eight", "sixteen"} <= traffic.keys():
        ratio = traffic["sixteen"] / traffic["eight"]
        yield at_most("The organiser's traffic with 16 volunteers, beside 8", ratio, 1.5, "{:.2f} times")
    if "newcomers" in result:
        yield at_most(
            "States that the organiser sends for four newcomers", result["newcomers"], 1.5, "{:.2f}"
        )


if __name__ == "__main__":
    measure_rows("scale", __doc__)
