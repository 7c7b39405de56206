"""Peak memory above plain training: with the defaults, with each option, and around a download."""

from functools import partial

import torch

from benchmarks.crew import Crew
from benchmarks.figures import at_most, megabytes, table
from benchmarks.systems.ours import Ours, lockstep
from benchmarks.systems.trainer import Trainer
from benchmarks.workloads import Synthetic

LIMIT = 1500
PEERS, ROUNDS = 2, 4
DEFAULTS = "The defaults"
SETTINGS = {
    **{f'`codec="{name}"`': {"codec": name} for name in ["fp16", "int8", "int4", "topk", "powersgd"]},
    "`overlap=True`": {"overlap": True},
    "`offload_optimizer=True`": {"offload_optimizer": True},
}


def plain_peak(workload):
    with Crew() as crew:
        worker = crew.add(Trainer, workload)
        crew.call("steps", 2)
        return worker.peak_bytes()


def allowance_target(parameters, above_plain):
    allowance = (2.5 * 4 * parameters + 200e6) / 1e6
    what = f"Memory above plain training, {parameters / 1e6:g} million parameters"
    return at_most(what, above_plain / 1e6, allowance, "{:,.0f} MB")


def _peak(workers):
    return max(worker.peak_bytes() for worker in workers)


def measure(quick):
    parameters = 5_000_000 if quick else 50_000_000
    workload = partial(Synthetic, parameters=parameters, optimizer=torch.optim.AdamW)
    peaks = {}
    with Crew() as crew:
        crew.start(Ours, workload, **lockstep(PEERS))
        crew.rounds(ROUNDS)
        peaks[DEFAULTS] = _peak(crew.workers)
        newcomer = crew.join_late(Ours, workload)
        peaks["Serving a download"] = _peak(crew.workers[:PEERS])
        peaks["Downloading"] = _peak([newcomer])
    for name, options in SETTINGS.items():
        with Crew() as crew:
            crew.start(Ours, workload, **lockstep(PEERS), **options)
            crew.rounds(ROUNDS)
            peaks[name] = _peak(crew.workers)
    with Crew() as crew:
        crew.start(Ours, workload, count=PEERS, min_peers=PEERS, method="DiLoCo", sync_every=1)
        crew.rounds(ROUNDS)
        peaks["`DiLoCo` with its defaults"] = _peak(crew.workers)
    return {"parameters": parameters, "plain": plain_peak(workload), "peaks": peaks}


def render(result):
    weights, peaks = 4 * result["parameters"], result["peaks"]
    rows = [
        [
            name,
            megabytes(peak - result["plain"]),
            "" if name == DEFAULTS else f"{(peak - peaks[DEFAULTS]) / weights:+.1f}",
        ]
        for name, peak in peaks.items()
    ]
    header = ["Setting", "Peak above plain training", "Added to the defaults, in copies of the weights"]
    facts = (
        f"The weights take {megabytes(weights)}, and plain training peaks at {megabytes(result['plain'])}."
    )
    return f"{facts}\n\n{table(header, rows)}"


def targets(result):
    return [allowance_target(result["parameters"], result["peaks"][DEFAULTS] - result["plain"])]
