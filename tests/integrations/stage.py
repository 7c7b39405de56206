"""Fresh processes that already hold the frameworks.

Accelerate keeps its state in globals, so every script needs a process of its own. Importing the frameworks
takes many times longer than a script does, so one process imports them, and forks the rest.
"""

import gc
import importlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from tests.net.contract.networks import free_port
from tests.support.swarms import PATIENCE

PRELOADED = ("tests.integrations.scripts", "peft", "collabopt.net.host")


class Job(NamedTuple):
    function: str
    arguments: dict
    environment: dict


def process(function, **arguments):
    """A call of a function in this package, such as "scripts.train"."""
    return [Job(function, arguments, {})]


def node(function, ranks=2, **arguments):
    """The same call on each rank, in the environment that torchrun would give it."""
    port = free_port()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return [Job(function, arguments, {**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in range(ranks)]


class Stage:
    def __init__(self):
        self._parent = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def run(self, *groups):
        """All jobs at once. Gives what each has returned, or fails with the first that does."""
        with TemporaryDirectory() as folder:
            jobs = [job for group in groups for job in group]
            self._parent.submit(_fork_all, jobs, folder).result()
            return [torch.load(f"{folder}/{number}", weights_only=False) for number in range(len(jobs))]

    def close(self):
        self._parent.shutdown()


def _fork_all(jobs, folder):
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # or each child's collector would copy most of this process's memory
    fork, running = multiprocessing.get_context("fork"), {}
    try:
        for number, job in enumerate(jobs):
            child = fork.Process(target=_perform, args=(job, f"{folder}/{number}"))
            child.start()
            running[child.sentinel] = child, f"{folder}/{number}"
        while running:
            ended = wait(running, PATIENCE)
            assert ended, f"{len(running)} of {len(jobs)} processes hang"
            for child, path in map(running.pop, ended):
                child.join()
                assert child.exitcode == 0, torch.load(path) if os.path.exists(path) else child.exitcode
    finally:
        for child, _ in running.values():
            child.kill()
            child.join()


def _perform(job, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update({name: str(value) for name, value in job.environment.items()})
    try:
        torch.save(pkgutil.resolve_name(f"{__package__}.{job.function}")(**job.arguments), path)
    except BaseException:
        torch.save(traceback.format_exc(), path)
        raise
