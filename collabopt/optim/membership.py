"""An engine's member of a run, on a peer's network thread, as blocking code sees it."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar

from collabopt.errors import ConfigError, NetworkError
from collabopt.optim.engine.core import Engine
from collabopt.optim.engine.method import Waits
from collabopt.peer import Connection
from collabopt.swarm.member import Member
from collabopt.swarm.replica import Snapshot

log = logging.getLogger(__name__)

INTERRUPT_CHECK = 0.2
"""A wait on a lock misses an interrupt that was delivered to another thread, or only simulated."""
LEAVING_SECONDS = 5.0
FIRST_WORD_SECONDS, NEXT_WORD_SECONDS = 2.0, 30.0

_while_waiting: ContextVar[Callable[[], object]] = ContextVar("while_waiting", default=lambda: None)


@contextmanager
def while_waiting(callback: Callable[[], object]) -> Iterator[None]:
    """Have this thread's waits for the swarm call back, at least every 0.2 s. It may raise, to end one."""
    token = _while_waiting.set(callback)
    try:
        yield
    finally:
        _while_waiting.reset(token)


def keep_waiting() -> None:
    """For a wait on this thread to call every 0.2 s. It may raise, to end the wait."""
    _while_waiting.get()()


class Membership:
    def __init__(self, connection: Connection, run_id: str, engine: Engine, *, may_found: bool) -> None:
        if connection.gate is not None and run_id != connection.gate.run.name:
            raise ConfigError(
                f"This peer was invited to run {connection.gate.run.name!r}, and run_id is {run_id!r}. "
                "Pass run_id=peer.run_id, or make a plain Peer for another run."
            )
        self._connection, self._run_id, self._engine = connection, run_id, engine
        self._pid = os.getpid()
        self._member: Member | None = None
        self._may_found, self._left = may_found, False
        self._unregister: Callable[[], None] = lambda: None
        self._network_thread: threading.Thread | None = None

    def start(self) -> None:
        self._unregister = self._connection.on_close(self._lose_peer)
        self._connection.run(self._start())

    async def _start(self) -> None:
        await self._connection.make_way()
        env = self._connection.environment
        self._network_thread = threading.current_thread()
        self._member = Member(self._run_id, self._engine.mailbox, env, may_found=self._may_found)
        try:
            await self._member.start()
        except ConfigError:
            raise ConfigError(
                f"This peer is in run {self._run_id!r} already, through another optimizer. "
                "Call shutdown() on that one first, or make another Peer."
            ) from None

    async def _lose_peer(self) -> None:
        gone = "This optimizer's peer has been shut down. Make a new Peer, and a new optimizer on it."
        self._engine.mailbox.fail(NetworkError(gone))
        await self._leave()

    async def _leave(self) -> None:
        if self._member is not None:
            await self._member.stop()
        self._left = True
        self._unregister()

    def stop(self) -> None:
        """Safe from any thread, and in a finalizer."""
        if os.getpid() != self._pid:
            return
        self._engine.mailbox.fail(NetworkError("This optimizer has been shut down. Make a new one."))
        if self._left:
            return  # the peer stopped first, and took the member with it
        leaving = self._leave()
        try:
            left = asyncio.run_coroutine_threadsafe(leaving, self._connection.loop)
        except RuntimeError:  # the loop has closed meanwhile
            leaving.close()
            return
        # Bounded, since the collector may have interrupted a thread that holds a lock which the loop needs.
        if threading.current_thread() is not self._network_thread:
            wait([left], LEAVING_SECONDS)

    def adopt(self, snapshot: Snapshot) -> None:
        async def adopt() -> None:
            assert self._member is not None
            self._member.adopt(snapshot)

        self._connection.run(adopt())

    def refresh(self) -> bool:
        assert self._member is not None
        download = asyncio.run_coroutine_threadsafe(self._member.refresh(), self._connection.loop)
        try:
            with self._engine.mailbox.errands.refused():
                while not wait([download], INTERRUPT_CHECK).done:
                    self._engine.raise_error()
                    keep_waiting()
            self._engine.raise_error()
            return download.result()
        finally:
            with suppress(RuntimeError):  # the loop has closed meanwhile
                download.cancel()

    def drive(self, work: Waits) -> None:
        """Run the work, blocking where it waits, and say what a long wait is for."""
        lock = self._engine.place.lock
        reason, next_word = None, 0.0
        with closing(work):
            for condition in work:
                while True:
                    with lock:
                        ready = lock.wait_for(condition, INTERRUPT_CHECK)
                        before, reason = reason, reason if ready else self._engine.reason_to_wait()
                    keep_waiting()
                    if ready:
                        break
                    if before is None:
                        next_word = max(next_word, time.monotonic() + FIRST_WORD_SECONDS)
                    elif reason is not None and time.monotonic() >= next_word:
                        log.warning("Run %r: waiting for %s", self._run_id, reason)
                        next_word = time.monotonic() + NEXT_WORD_SECONDS
