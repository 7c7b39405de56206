"""Runs sections one after another, each under its time limit."""

import atexit
import gc
import signal
import sys
import time
from contextlib import contextmanager
from importlib import import_module

import psutil
import torch

from benchmarks import page, sections
from benchmarks.crew import BenchmarkError
from benchmarks.testnet import NamespaceError

BUSY_PERCENT = 25


@contextmanager
def _time_limit(seconds):
    def expire(*_):
        raise BenchmarkError(f"It did not finish within its limit of {seconds} s.")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def _prepare_to_fork():
    torch.set_num_threads(1)
    import_module("torch._dynamo")  # or each worker's first optimizer would spend seconds on it
    gc.freeze()  # or each worker's collector would copy every inherited page
    atexit.register(gc.unfreeze)


def run(names, *, quick):
    """Measure these sections and print them. Unless `quick`, keep the results. Returns those that failed."""
    _prepare_to_fork()
    failed = []
    for name in names:
        section = sections.load(name)
        busy = name in sections.TIMED and psutil.cpu_percent(interval=1.5) > BUSY_PERCENT
        print(
            f"{name}: measuring{', though the machine is busy' if busy else ''}", file=sys.stderr, flush=True
        )
        started = time.monotonic()
        try:
            with _time_limit(section.LIMIT):
                result = section.measure(quick)
        except (BenchmarkError, NamespaceError) as error:
            print(f"{name} failed: {error}", file=sys.stderr, flush=True)
            failed.append(name)
            continue
        if not quick:
            page.store(name, result, busy=busy)
        print(f"\n## {name} ({time.monotonic() - started:.0f} s)\n\n{section.render(result)}\n")
        print(page.target_table({name: result}), end="\n\n", flush=True)
    if not quick:
        page.write()
    return failed
