"""An engine's member of a run, on a peer's network thread, as blocking code sees it."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from weakref import WeakValueDictionary, ref

import torch

from collabopt._util.progress import ProgressLine
from collabopt.errors import ConfigError, MismatchError, NetworkError
from collabopt.optim.engine.core import Engine
from collabopt.optim.engine.method import Waits
from collabopt.optim.precision import without_autocast
from collabopt.peer import Connection
from collabopt.protocol.contact import Contact
from collabopt.protocol.leases import Lease, WantLease
from collabopt.protocol.messages import Ranked
from collabopt.protocol.news import MAX_NAME, Profile
from collabopt.swarm.member import Member
from collabopt.swarm.replica import Snapshot

log = logging.getLogger(__name__)

INTERRUPT_CHECK = 0.2
"""A wait on a lock misses an interrupt that was delivered to another thread, or only simulated."""
LEAVING_SECONDS = 5.0
FIRST_WORD_SECONDS, NEXT_WORD_SECONDS = 2.0, 30.0

_latest: "WeakValueDictionary[tuple[int, str], EngineDriver]" = WeakValueDictionary()
"""By the id of the connection, and the run."""
_while_waiting: ContextVar[Callable[[], object]] = ContextVar("while_waiting", default=lambda: None)


@contextmanager
def while_waiting(callback: Callable[[], object]) -> Iterator[None]:
    """Have this thread's waits for the swarm call back, at least every 0.2 s. It may raise, to end one.

    No argument could carry it: a node's leader waits inside the public calls of whatever optimizer it holds.
    """
    token = _while_waiting.set(callback)
    try:
        yield
    finally:
        _while_waiting.reset(token)


def keep_waiting() -> None:
    """For a wait on this thread to call every 0.2 s. It may raise, to end the wait."""
    _while_waiting.get()()


def profile_of(model: torch.nn.Module, ranks: int) -> Profile:
    """What a peer tells watchers about the machine that it trains on."""
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return Profile(device=(f"{ranks} x {name}" if ranks > 1 else name)[:MAX_NAME], trains=ranks > 0)


class EngineDriver:
    """Runs an engine's member on the network thread, and blocks the trainer wherever the engine waits."""

    def __init__(
        self, connection: Connection, run_id: str, engine: Engine, profile: Profile, *, may_found: bool
    ) -> None:
        if connection.gate is not None and run_id != connection.gate.run.name:
            raise ConfigError(
                f"This peer was invited to run {connection.gate.run.name!r}, and run_id is {run_id!r}. "
                "Pass run_id=peer.run_id, or make a plain Peer for another run."
            )
        self._connection = connection
        self._run_id = run_id
        self._engine = engine
        self._profile = profile
        self._pid = os.getpid()
        self._member: Member | None = None
        self._may_found = may_found
        self._left = False
        self._unregister: Callable[[], None] = lambda: None
        self._network_thread: threading.Thread | None = None
        self._progress = ProgressLine()
        driver = ref(self)  # a cycle would keep a model's memory until the collector runs
        engine.method.is_alone = lambda: (own := driver()) is None or own.alone

    @property
    def alone(self) -> bool:
        return len(self.members) <= 1

    @property
    def members(self) -> tuple[Contact, ...]:
        return () if self._member is None else self._member.contacts

    def ranked(self) -> Ranked | None:
        return None if self._member is None else self._member.ranked

    def join(self, held: Snapshot | None) -> None:
        """Until the weights are the run's, which `held` is unless the members have a better history.

        It replaces an older optimizer, as a cell run again needs.
        """
        key = id(self._connection), self._run_id
        if (older := _latest.get(key)) is not None and not older._left:
            older.stop(
                f"was replaced by a newer one, which joined run {self._run_id!r} on the same peer. "
                "To have both, give each a run_id or a Peer of its own."
            )
        _latest[key] = self
        self._unregister = self._connection.on_close(self._lose_peer)
        self._connection.run(self._start(held))
        try:
            self.drive(self._engine.join())
        except MismatchError as error:
            others = [other for each in _latest.valuerefs() if (other := each()) and other is not self]
            if any(other._run_id == self._run_id and not other._left for other in others):
                error.add_note("An older optimizer of this process is in that run. Its shutdown() ends it.")
            raise

    async def _start(self, held: Snapshot | None) -> None:
        await self._connection.stop_serving_run_file()
        env = self._connection.environment
        env = replace(env, profile=self._profile.model_copy(update={"name": env.profile.name}))
        self._network_thread = threading.current_thread()
        self._member = Member(self._run_id, self._engine.replica, env, may_found=self._may_found)
        if held is not None:
            self._member.adopt(held)
        try:
            await self._member.start()
        except ConfigError:
            raise ConfigError(f"This peer is in run {self._run_id!r} already. Make another Peer.") from None

    async def _lose_peer(self) -> None:
        gone = f"This optimizer's peer {self._connection.fate}. Make a new Peer, and a new optimizer on it."
        self._engine.replica.fail(NetworkError(gone))
        await self._leave()

    async def _leave(self, linger: float = 0.5) -> None:
        if self._member is not None:
            await self._member.stop(linger)
        self._left = True
        self._unregister()

    def stop(self, fate: str = "has been shut down. Make a new one.") -> None:
        """Safe from any thread, and in a finalizer."""
        if os.getpid() != self._pid:
            return
        self._engine.replica.fail(NetworkError(f"This optimizer {fate}"))
        if self._left:
            return  # the peer stopped first, and took the member with it
        leaving = self._leave(LEAVING_SECONDS - 1.5)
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

    def note_training(self, trains: bool) -> None:
        """Tell the run, if it is news."""

        async def note() -> None:
            assert self._member is not None
            self._member.note_training(trains)

        if trains != self._profile.trains:
            self._engine.raise_error()
            self._connection.run(note())
            self._profile = self._profile.model_copy(update={"trains": trains})

    def ask_for_lease(self, request: WantLease) -> Future[Lease]:
        """From any thread. It goes on asking until it is cancelled."""
        self._engine.raise_error()
        assert self._member is not None
        asking = self._member.leases.ask(request, self._member.record)
        return asyncio.run_coroutine_threadsafe(asking, self._connection.loop)

    def refresh(self) -> bool:
        assert self._member is not None
        download = asyncio.run_coroutine_threadsafe(self._member.refresh(), self._connection.loop)
        try:
            with self._engine.replica.trainer_calls.refused(), self._progress:
                while not wait([download], INTERRUPT_CHECK).done:
                    self._engine.raise_error()
                    self._show(self._engine.shared.waiting_for or "the run's state")
                    keep_waiting()
            self._engine.raise_error()
            return download.result()
        finally:
            with suppress(RuntimeError):  # the loop has closed meanwhile
                download.cancel()

    def drive(self, work: Waits) -> None:
        """Run the work, blocking where it waits, and say what a long wait is for."""
        with self._interruptible():
            self._drive(work)

    def await_commit(self, at_most: float) -> None:
        """Until one is due to be applied."""
        shared = self._engine.shared
        with self._interruptible(), shared.lock:
            shared.lock.wait_for(lambda: shared.has_due(shared.head.epoch), at_most)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            # It can come between taking a condition's lock and the block that would have freed it.
            with suppress(RuntimeError):
                while True:
                    self._engine.shared.lock.release()
            raise
        except RuntimeError as error:
            # Or where a wait has let go of the lock, which that block then fails to free.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise

    def _drive(self, work: Waits) -> None:
        lock = self._engine.shared.lock
        reason = None
        next_word = 0.0
        with closing(work), without_autocast(), self._progress:
            for condition in work:
                while True:
                    with lock:
                        ready = lock.wait_for(condition, INTERRUPT_CHECK)
                        before, reason = reason, reason if ready else self._engine.reason_to_wait()
                    keep_waiting()
                    if ready:
                        break
                    self._show(reason or f"round {self._engine.shared.head.epoch + 1}")
                    if before is None or self._progress.replaces_log:
                        next_word = max(next_word, time.monotonic() + FIRST_WORD_SECONDS)
                    elif reason is not None and time.monotonic() >= next_word:
                        log.warning("Run %r: waiting for %s", self._run_id, reason)
                        next_word = time.monotonic() + NEXT_WORD_SECONDS

    def _show(self, reason: str) -> None:
        self._progress.show(f"Run {self._run_id!r}: waiting for {reason}")
