"""Worker processes, each on a host of its own, and the waits on them.

A worker holds one object and runs its methods on request. Workers are forked from a parent that has
imported torch and nothing of any system under test, so one starts in milliseconds and shares no state.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from benchmarks import namespaces
from benchmarks.testnet import Network

PATIENCE = 180.0
PR_SET_PDEATHSIG = 1


class BenchmarkError(Exception):
    """A measurement could not be made."""


class OverdueError(BenchmarkError):
    """What was awaited did not come, though no worker has failed."""


@dataclass(frozen=True)
class Place:
    """What a worker knows of where it is."""

    index: int
    address: str
    report: Callable  # sends an event to `Worker.events`


class Worker:
    """The parent's end of one worker."""

    def __init__(self, index, host, folder, kind, arguments):
        self.index, self.host = index, host
        self.events, self.replies = [], []
        self.killed = False
        self._signalled = set()
        self.line, theirs = multiprocessing.Pipe()
        self._log = folder / f"{host.name}.log"
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(theirs, folder, kind, arguments)
        )
        self._process.start()
        theirs.close()

    def ask(self, method, /, *arguments, **options):
        """Start a method. Its result is appended to `replies`."""
        self.line.send((method, arguments, options))

    def signal(self, number):
        """Signal the worker and all its descendants, as when a whole machine dies or sleeps."""
        self.killed |= number == signal.SIGKILL
        for process in self._family():
            self._signalled.add(process.pid)
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def peak_bytes(self):
        """The most resident memory that the worker has held, plus that of each of its daemons."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._family())
        return sum(int(text.split("VmHWM:")[1].split()[0]) * 1024 for text in statuses if "VmHWM:" in text)

    def cpu_seconds(self):
        """What the worker and its daemons have used so far, in the kernel too."""
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    def receive(self):
        try:
            kind, value = self.line.recv()
        except (EOFError, ConnectionError):
            kind, value = "error", "It ended without a word."
        if kind == "error":
            raise BenchmarkError(f"{self.host.name} failed.\n{value}\n{self.last_words()}")
        (self.events if kind == "event" else self.replies).append(value)

    def last_words(self):
        lines = self._log.read_text(errors="replace").splitlines()[-8:] if self._log.exists() else []
        return "".join(f"  {self.host.name}: {line}\n" for line in lines)

    def stop(self):
        self.signal(signal.SIGKILL)
        self._process.join()
        self.line.close()
        for pid in self._signalled:  # hivemind's shared tensors are files, which a killed process leaves
            for path in Path("/dev/shm").glob(f"torch_{pid}_*"):
                path.unlink(missing_ok=True)

    def _family(self):
        try:
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _serve(self, line, folder, kind, arguments):
        os.setsid()
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with open(self._log, "w") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        try:
            namespaces.enter(self.host.namespace)
            place = Place(self.index, self.host.address, lambda event: line.send(("event", event)))
            actor = kind(place, *arguments)
            while True:
                method, arguments, options = line.recv()
                line.send(("reply", getattr(actor, method)(*arguments, **options)))
        except Exception:
            line.send(("error", traceback.format_exc()))


class Crew:
    """A test network and the workers on it. Leaving the `with` block ends them all."""

    def __enter__(self):
        self.workers = []
        with ExitStack() as cleanup:
            self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench")))
            self.network = cleanup.enter_context(Network())
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add(self, kind, *arguments, delay=0.0, nat=False):
        """Start a worker that holds `kind(place, *arguments)`, on a new host."""
        worker = Worker(
            len(self.workers), self.network.add_host(delay=delay, nat=nat), self._folder, kind, arguments
        )
        self._cleanup.callback(worker.stop)
        self.workers.append(worker)
        return worker

    def start(self, kind, *arguments, count, delay=0.0, **options):
        """Start `count` peers and join them into one run, over links whose rates are not limited yet."""
        print(f"  {count} peers: {kind.__name__} {options}", file=sys.stderr, flush=True)
        first, *others = [self.add(kind, *arguments, delay=delay) for _ in range(count)]
        [self.addresses] = self.call("connect", [], on=[first])
        self.call("connect", self.addresses, on=others)
        self._options = options
        if kind.FOUNDER_FIRST:
            self.call("join", on=[first], **options)
        self.call("join", on=others if kind.FOUNDER_FIRST else self.workers, **options)

    def join_late(self, kind, *arguments):
        worker = self.add(kind, *arguments)
        self.call("connect", self.addresses, on=[worker])
        self.call("join", on=[worker], **self._options)
        return worker

    def shape(self, rates):
        """Limit each worker's link to its rate in Mbit/s, both ways. None leaves a link as it is."""
        for worker, rate in zip(self.workers, rates, strict=True):
            worker.host.shape(up=rate, down=rate)

    def ask(self, method, /, *arguments, **options):
        for worker in self.workers:
            worker.ask(method, *arguments, **options)

    def call(self, method, /, *arguments, on=None, patience=PATIENCE, **options):
        """Run a method on all workers at once, or on those named, and return their results."""
        workers = self.workers if on is None else on
        for worker in workers:
            worker.ask(method, *arguments, **options)
        self.until(lambda: all(worker.replies for worker in workers), f"{method}() to return", patience)
        return [worker.replies.pop() for worker in workers]

    def until(self, condition, what, patience=PATIENCE, period=1.0):
        """Receive from the workers until `condition()` holds, or fail and say `what` was awaited."""
        if not self.within(patience, condition, period):
            words = "".join(worker.last_words() for worker in self.workers)
            raise OverdueError(f"Waited {patience:.0f} s in vain for {what}.\n{words}")

    def within(self, seconds, condition, period=1.0):
        """Whether `condition()` came to hold in time. It is tried after each message and every `period`."""
        deadline = time.monotonic() + seconds
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            living = {worker.line: worker for worker in self.workers if not worker.killed}
            for line in wait(list(living), min(left, period)):
                living[line].receive()
        return True

    def rounds(self, count, patience=PATIENCE):
        """Run rounds one at a time. Each lasts from the first worker's start to the last one's end."""
        spans = [self.call("round", patience=patience) for _ in range(count)]
        return [max(end for _, end in span) - min(start for start, _ in span) for span in spans]

    def await_commits(self, count, on=None):
        """Wait until each free-running trainer has reported `count` more rounds."""
        goals = {worker: len(worker.events) + count for worker in on or self.workers}
        self.until(lambda: all(len(w.events) >= goal for w, goal in goals.items()), f"{count} more rounds")
