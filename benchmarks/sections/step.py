"""The cost of a step that starts no round, against two bare passes over the gradients."""

import time
from functools import partial
from statistics import median

import torch

from benchmarks.crew import Crew
from benchmarks.figures import at_most, seconds, table
from benchmarks.systems.ours import Ours
from benchmarks.workloads import Synthetic

LIMIT = 180
TENSORS = 10
REPEATS = {100_000: 2000, 25_000_000: 200}


class Stepper(Ours):
    def costs(self, repeats):
        totals = [torch.zeros_like(gradient) for gradient in self.work.gradients]

        def two_passes():
            torch.stack([gradient.sum() for gradient in self.work.gradients]).isfinite().all().item()
            torch._foreach_add_(totals, self.work.gradients)

        def timed(work):
            started = time.perf_counter()
            work()
            return time.perf_counter() - started

        self.work.backward()
        pairs = [(timed(two_passes), timed(self.optimizer.step)) for _ in range(repeats)]
        return {"passes": median(pair[0] for pair in pairs), "step": median(pair[1] for pair in pairs)}


def measure(quick):
    result = []
    for parameters, repeats in REPEATS.items():
        parameters //= 10 if quick else 1
        with Crew() as crew:
            workload = partial(Synthetic, parameters=parameters, layers=TENSORS)
            crew.start(Stepper, workload, count=2, target_batch_size=10**6)
            [costs] = crew.call("costs", repeats, on=crew.workers[1:])
        result.append({"parameters": parameters, **costs})
    return result


def render(result):
    rows = [[f"{row['parameters']:,}", seconds(row["passes"]), seconds(row["step"])] for row in result]
    return table(["Parameters, in ten tensors", "Two passes", "`step()`"], rows)


def targets(result):
    for row in result:
        what = f"A step's cost beyond two passes, {row['parameters']:,} parameters"
        yield at_most(what, 1000 * (row["step"] - row["passes"]), 0.2, "{:.2f} ms")
