"""The demo's processes: starting them, hearing from them, and leaving none behind.

Each runs its module for as long as the demo lasts, through `python -m` this with FOLDER MODULE ARGUMENTS...
"""

import os
import runpy
import selectors
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from collabopt.app.demo.events import THE_END, Crashed, Event, Latch, parse, report, wait_at
from collabopt.errors import CollaboptError

SILENCE_SECONDS = 300.0
_LOG_LINES = 3
GRACE_SECONDS = 3.0
"""For a process to leave in good order, once the demo has ended."""
_MAX_CAUSE = 400


def describe_exit(status: int) -> str:
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


@dataclass
class _Process:
    name: str
    popen: subprocess.Popen[bytes]
    log: Path
    unread: bytes = b""
    causes: list[str] = field(default_factory=list)

    def failure(self) -> CollaboptError:
        last_words = self.log.read_text(errors="replace").strip().splitlines()[-_LOG_LINES:]
        status = describe_exit(self.popen.returncode)
        lines = dict.fromkeys(self.causes or last_words)
        return CollaboptError("\n".join([f"The demo cannot go on: its {self.name} {status}.", *lines]))


class Supervisor:
    """Each runs until the block is left. One that ends sooner has failed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: list[_Process] = []
        self._pipes = selectors.DefaultSelector()
        self._end = Latch(folder, THE_END)

    def start(self, name: str, module: str, *words: object) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TMPDIR": str(self._folder),
            "CUDA_VISIBLE_DEVICES": "",  # They train on the CPU, and torch would still open the card.
            "OMP_NUM_THREADS": "1",  # The processes outnumber most machines' cores.
        }
        log = self._folder / f"{name}.log"
        with log.open("wb") as stderr:
            popen = subprocess.Popen(
                [sys.executable, *arguments(self._folder, module, *words)],
                cwd=self._folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,  # Ctrl-C is for the demo to handle.
            )
        self._processes.append(process := _Process(name, popen, log))
        assert popen.stdout is not None
        self._pipes.register(popen.stdout, selectors.EVENT_READ, process)

    def events(self) -> Iterator[tuple[str, Event]]:
        """Each event with its process's name, without end. Raises when a process fails, or all are silent."""
        heard = time.monotonic()
        while time.monotonic() - heard < SILENCE_SECONDS:
            # Looked for before reading, so that a process's last words are in by the time that it is blamed.
            ended = [process for process in self._processes if process.popen.poll() is not None]
            for process, event in self._read():
                heard = time.monotonic()
                if isinstance(event, Crashed):
                    process.causes.append(event.cause)
                else:
                    yield process.name, event
            if ended:
                raise ended[0].failure()
        raise CollaboptError(
            f"The demo has made no progress for {SILENCE_SECONDS:.0f} s. "
            "Try smaller settings, or a machine that is less busy."
        )

    def _read(self) -> list[tuple[_Process, Event]]:
        events = []
        for pipe, _ in self._pipes.select(0.1):
            process: _Process = pipe.data
            if not (data := os.read(pipe.fd, 1 << 16)):
                self._pipes.unregister(pipe.fileobj)
            *lines, process.unread = (process.unread + data).split(b"\n")
            events += [(process, event) for event in map(parse, lines) if event is not None]
        return events

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end.open()
        # A node's ranks are not our children, but its pipe stays open until the last of them has gone.
        deadline = time.monotonic() + 2 * GRACE_SECONDS
        while self._pipes.get_map() and time.monotonic() < deadline:
            self._read()
        self._pipes.close()
        for process in self._processes:
            with process.popen:
                process.popen.kill()


def arguments(folder: Path, module: str, *words: object) -> list[str]:
    """What follows `python`, or torchrun's own flags."""
    return ["-m", "collabopt.app.demo.processes", str(folder), module, *map(str, words)]


def main(folder: Path, module: str) -> NoReturn:
    ended = threading.Event()

    def leave() -> NoReturn:
        # A demo that was killed cannot remove its folder, so its processes do.
        if ended.wait(0.1):
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)  # No module here ends by itself unless it has failed.

    def follow_the_demo() -> None:
        wait_at(folder, THE_END)
        ended.set()
        signal.pthread_kill(main_thread, signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        leave()

    main_thread = threading.get_ident()
    signal.signal(signal.SIGTERM, _stop)
    try:
        threading.Thread(target=follow_the_demo, daemon=True).start()
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except BaseException as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with suppress(OSError):
            traceback.print_exc()
            report(Crashed(cause=_explain(error)[:_MAX_CAUSE]))
    finally:
        leave()


def _stop(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one would cut the clean-up short.
    raise SystemExit("It was sent SIGTERM.")


def _explain(error: BaseException) -> str:
    if isinstance(error, CollaboptError | SystemExit):
        return str(error)
    return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    _, _folder, _module, *sys.argv[1:] = sys.argv
    main(Path(_folder), _module)
