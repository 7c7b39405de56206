"""Sending one chunk for each that arrives, to one peer after another.

Where all reduce equal shares, each receives as many chunks as it sends. So arrivals can clock the sends, as
in a pairwise exchange, and no link holds more than a few chunks. That needs no acknowledgement and no
exact rate. Sent all at once, the flows overrun the routers' queues, and the round waits for the unluckiest.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from heapq import heappop, heappush
from math import ceil

from collabopt._util.tasks import Signal
from collabopt.net.interfaces import Bytes
from collabopt.protocol.messages import Message
from collabopt.swarm.rpc.link import Link

QUEUE_SECONDS = 0.015
"""What is under way beyond a round trip and one chunk. It must fit a router's queue."""
STALL_SECONDS = 0.2
"""With the time of two windows, the longest that a chunk waits for an arrival."""
RESULT_LAG = 1.5
"""A reducer's next inputs go before its results, or it would have nothing to send while they travel."""


class Pacer:
    """`peers` are in the order in which they are served. Frames for any other go at once.

    `pace` is about the seconds that a chunk takes.
    """

    def __init__(self, peers: Sequence[str] = (), pace: float = 1.0) -> None:
        self._places = {peer: place for place, peer in enumerate(peers)}
        self._pace = pace
        self._window = 1 + QUEUE_SECONDS / pace
        self._unanswered = 0
        """The chunks sent, less those received."""
        self._overdraft = 1
        self._queue: list[tuple[float, int, Link, Message | Bytes]] = []
        self._queued: Counter[Link] = Counter()
        self._sent: Counter[Link] = Counter()
        self._stall: asyncio.TimerHandle | None = None
        self._released = Signal()

    def opened(self, link: Link) -> None:
        """The window also spans the mean round trip, of which this link to a reducer gives its part."""
        if link.remote in self._places:
            self._window += link.round_trip / len(self._places) / self._pace
            self._release()

    def send(self, link: Link, frame: Message | Bytes, lag: float = 0.0) -> None:
        if (place := self._places.get(link.remote)) is None:
            link.send(frame)
            return
        if not self._queue:  # a result is about to be queued for the other listeners too
            asyncio.get_running_loop().call_soon(self._release)
        self._queued[link] += 1
        heappush(self._queue, (self._queued[link] + lag, place, link, frame))

    def received(self, link: Link) -> None:
        if link.remote in self._places:
            self._unanswered -= 1
            self._release()

    def _release(self, on_overdraft: int = 0) -> None:
        count = min(max(ceil(self._window) - self._unanswered, on_overdraft), len(self._queue))
        for _ in range(count):
            *_, link, frame = heappop(self._queue)
            link.send(frame)
            self._sent[link] += 1
        self._unanswered += count
        if count and self._stall is not None:
            self._stall.cancel()
            self._stall = None
        if count:
            self._released.notify()
        if self._queue and self._stall is None:
            patience = STALL_SECONDS + 2 * self._window * self._pace
            self._stall = asyncio.get_running_loop().call_later(patience, self._on_stall)

    def _on_stall(self) -> None:
        """A peer is slow, or has nothing to send. A few such stalls end all pacing."""
        self._release(self._overdraft)
        self._overdraft *= 2

    async def flushed(self, link: Link) -> None:
        await self._released.until(lambda: self._sent[link] == self._queued[link])

    def close(self) -> None:
        """What is queued goes now, and so does all that follows."""
        self._places = {}
        self._release(len(self._queue))
