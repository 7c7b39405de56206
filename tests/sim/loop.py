"""Virtual time, with an event loop for each process, so that one can freeze or die while the rest go on."""

import asyncio
from collections import deque
from heapq import heappop, heappush
from itertools import count
from time import thread_time

MAX_CALLS_AT_ONE_INSTANT = 200_000


class Violation(AssertionError):
    """The swarm has broken a promise."""


class Timeline:
    """The one true clock. Events run in order of time, and then of scheduling."""

    def __init__(self):
        self.now = 0.0
        self.running = None
        self._events, self._order = [], count()
        self._violation = None

    def time(self):
        return self.now

    def call_at(self, when, callback, *args):
        heappush(self._events, (when, next(self._order), callback, args))

    def call_later(self, delay, callback, *args):
        self.call_at(self.now + delay, callback, *args)

    def fail(self, what, cause=None):
        """End the run. Raising here would only hand the error to the code under test."""
        if self._violation is None:
            self._violation = Violation(f"at {self.now:.3f} s: {what}")
            self._violation.__cause__ = cause

    def run(self, seconds):
        end, events = self.now + seconds, self._events
        while True:
            if self._violation is not None:
                raise self._violation
            if not events or events[0][0] > end:
                self.now = end
                return
            when, _, callback, args = heappop(events)
            self.now = max(when, self.now)
            callback(*args)


class _Handle:
    __slots__ = ("args", "callback")

    def __init__(self, callback, args):
        self.callback, self.args = callback, args

    def cancel(self):
        self.callback = self.args = None


class _Task(asyncio.Task):
    """A task group cancels in the order of a set, which must not depend on addresses in memory."""

    def __init__(self, coroutine, loop, number):
        self._number = number
        super().__init__(coroutine, loop=loop)

    def __hash__(self):
        return self._number


class Loop(asyncio.AbstractEventLoop):
    """Computing takes no virtual time. What it really takes adds up in `cpu_seconds`, if `metered`."""

    def __init__(self, timeline, name, origin, lag):
        """It wakes `lag()` seconds late, as on a busy machine, and may find several things to do."""
        self.name, self.tasks = name, {}
        self.metered, self.cpu_seconds = False, 0.0
        self._timeline, self._origin, self._lag = timeline, origin, lag
        self._ready, self._overdue = deque(), []
        self._numbers = count()
        self._queued = self._ended = self.frozen = False

    def time(self):
        return self._timeline.now - self._origin

    def call_soon(self, callback, *args, context=None):
        handle = _Handle(callback, args)
        self._enqueue(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        handle = _Handle(callback, args)
        self._set_timer(when, handle)
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **_):
        task = _Task(coroutine, self, next(self._numbers))
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        self._timeline.fail(f"{self.name}: {context['message']}: {context.get('exception')!r}")

    def _set_timer(self, when, handle):
        self._timeline.call_at(when + self._origin, self._ring, when, self._origin, handle)

    def _ring(self, when, origin, handle):
        if handle.callback is None or self._ended:
            return
        if self.frozen:
            self._overdue.append((when, handle))
        elif origin != self._origin:
            self._set_timer(when, handle)
        else:
            self._enqueue(handle)

    def _enqueue(self, handle):
        self._ready.append(handle)
        if not self._queued and not self._ended:
            self._queued = True
            self._timeline.call_later(self._lag(), self.work)

    def work(self):
        began, ready = self.metered and thread_time(), self._ready
        self._timeline.running = self
        asyncio._set_running_loop(self)
        try:
            for _ in range(MAX_CALLS_AT_ONE_INSTANT):
                if not ready or self.frozen:
                    break
                handle = ready.popleft()
                if handle.callback is not None:
                    handle.callback(*handle.args)
            else:
                self._timeline.fail(f"{self.name} spins without waiting for anything")
        finally:
            asyncio._set_running_loop(None)
            self._timeline.running, self._queued = None, False
            if self.metered:
                self.cpu_seconds += thread_time() - began

    def thaw(self, seconds_unnoticed=0.0):
        """As a real loop does, it finds what has arrived and the timers that are due all at once."""
        self.frozen = False
        self._origin += seconds_unnoticed
        overdue, self._overdue = self._overdue, []
        for when, handle in overdue:
            if when <= self.time():
                self._ready.append(handle)
            else:
                self._set_timer(when, handle)
        self.call_soon(lambda: None)

    def end(self):
        """Unwind every task now. Left to the garbage collector, they would unwind at no set time."""
        self._ended, self.frozen = True, False
        for _ in range(100):
            for task in self.tasks:
                task.cancel()
            self.work()
            if not self.tasks:
                return
        self._timeline.fail(f"{self.name} has tasks that cannot be cancelled")
