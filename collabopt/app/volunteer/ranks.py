"""A node's other ranks, as child processes that cannot outlive the command.

The command's own process is the leader, so the token, the display and Ctrl-C all stay with it. A child reads
its assignment from a pipe, and ends when that pipe closes.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from tempfile import gettempdir

import msgpack
import torch
import torch.distributed as dist

from collabopt._util.files import ScratchFolder
from collabopt._util.torch_private import nccl_aborter
from collabopt.app.runs import Job, parse_run_file
from collabopt.app.volunteer.feeds import Feed, LeadersFeed, serve_follower
from collabopt.app.volunteer.priority import session_lowered
from collabopt.app.volunteer.trainer import Assignment, Trainer
from collabopt.errors import CollaboptError
from collabopt.node.faults import NodeError
from collabopt.optim.ddp.optimizer import DDPOptimizer

_READY = b"ready\n"
_WATCHDOG = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0"}
"""At an error in NCCL, torch's watchdog would hold everything up for a minute, to write a dump."""


class Followers:
    """They start at once, so that they load the model while the leader does."""

    def __init__(
        self, assignments: Sequence[Assignment], cleanup: ExitStack, feed: Feed | None = None
    ) -> None:
        """They draw from the leader's `feed`, or else each from a stream of its own."""
        self._cleanup = cleanup
        folder = ScratchFolder(Path(gettempdir()), "collabopt-ranks-")
        cleanup.callback(folder.remove)
        self._store = folder.path / "store"
        self._children: list[subprocess.Popen[bytes]] = []
        self._abort: Callable[[], object] | None = None
        self._aborting = threading.Lock()
        self._aborted = False
        cleanup.callback(self.stop)
        for assignment in assignments:
            self._start(assignment, feed)

    def _start(self, assignment: Assignment, feed: Feed | None) -> None:
        near, far = Pipe()
        passed = [] if feed is None else [far.fileno()]
        # -P, or a file in the working folder could stand in for a module.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._store), *map(str, passed)],
            pass_fds=passed,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._children.append(child)
        far.close()
        if feed is not None:
            threading.Thread(
                target=serve_follower, args=(feed, near), name="collabopt-feed", daemon=True
            ).start()
        assert child.stdin is not None
        with suppress(BrokenPipeError):  # `meet` reports it
            child.stdin.write(msgpack.packb(assignment.model_dump(), default=str))

    def meet(self, leader: Assignment) -> None:
        """Form the process group, once every rank has shown that it can train."""
        for rank, child in enumerate(self._children, 1):
            assert child.stdout is not None
            if (answer := child.stdout.read()) != _READY:
                cause = answer.decode(errors="replace") or f"It exited with status {child.wait()}."
                raise NodeError(f"Rank {rank} could not start. {cause}")
        _form_group(leader, self._store)
        self._cleanup.callback(self._leave_group)
        if leader.device.startswith("cuda"):
            self._abort = nccl_aborter(dist.group.WORLD, torch.device(leader.device))
        for child in self._children:
            threading.Thread(target=self._watch, args=[child], name="collabopt-rank", daemon=True).start()

    def guard(self, local: torch.optim.Optimizer) -> None:
        """A local step comes before the next meeting, and must not take half a sum for the gradient."""

        def check(*_: object) -> None:
            if self._aborted:
                raise NodeError("A rank has died while the gradients were summed. Start the command again.")

        local.register_step_pre_hook(check)

    def _watch(self, child: "subprocess.Popen[bytes]") -> None:
        child.wait()
        self._abort_collectives()

    def _abort_collectives(self) -> None:
        """gloo notices that a rank has gone. NCCL would wait ten minutes for it, deaf to signals."""
        with self._aborting:
            abort, self._abort = self._abort, None
            if abort is not None:
                self._aborted = True
                abort()

    def _leave_group(self) -> None:
        self.stop()  # first, so that no collective is left waiting
        dist.destroy_process_group()

    def stop(self) -> None:
        self._abort_collectives()
        while self._children:
            with self._children.pop() as child:
                child.kill()


def _form_group(assignment: Assignment, store: Path) -> None:
    """On loopback alone: the ranks trust whatever connects to them."""
    for backend in ("GLOO", "NCCL"):
        os.environ[f"{backend}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # At an error or a timeout the watchdog ends a follower, and leaves the leader to save and to say why.
    # So a collective is cut short only once a rank has died, which the next meeting shows.
    os.environ.update(_WATCHDOG, TORCH_NCCL_ASYNC_ERROR_HANDLING="3" if assignment.rank else "0")
    # Meetings go through gloo, where a dead rank is an error and a signal is heard.
    backend = "cpu:gloo,cuda:nccl" if assignment.device.startswith("cuda") else "gloo"
    with _stdout_on_stderr():  # some builds of gloo announce themselves there
        dist.init_process_group(backend, store.as_uri(), rank=assignment.rank, world_size=assignment.ranks)


@contextmanager
def _stdout_on_stderr() -> Iterator[int]:
    """Gives a descriptor for the real stdout."""
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        yield real
    finally:
        os.dup2(real, 1)
        os.close(real)


def _follow(store: Path, feed: Feed | None) -> None:
    logging.getLogger("collabopt._util.progress").setLevel(logging.ERROR)  # The terminal is the leader's.
    leader = open(0, "rb", buffering=0)  # noqa: SIM115
    assignment = Assignment(**msgpack.Unpacker(leader).unpack())

    def end_with_leader() -> None:
        leader.read()
        os._exit(0)

    threading.Thread(target=end_with_leader, daemon=True).start()
    with _stdout_on_stderr() as answer:
        try:
            run = parse_run_file(assignment.run_file, "the run file")
            job = Job(run, data=assignment.data, max_download=assignment.max_download)
            trainer = Trainer(job, assignment, feed)
        except CollaboptError as error:
            os.write(answer, str(error).encode())
            return
        os.write(answer, _READY)
    os.dup2(2, 1)  # closes the pipe, which ends the answer
    _form_group(assignment, store)
    kind, options = job.method()
    with suppress(CollaboptError, KeyboardInterrupt):  # the leader has the same error, and shows it
        opt = DDPOptimizer(job.shared(trainer.model), trainer.optimizer, inner=kind, **options)
        while True:
            trainer.step(opt)


if __name__ == "__main__":
    with session_lowered():
        _follow(Path(sys.argv[1]), LeadersFeed(int(sys.argv[2])) if sys.argv[2:] else None)
    os._exit(1)  # A process group whose leader has gone may never finish closing.
