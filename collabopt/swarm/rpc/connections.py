"""A member's links to other peers, and the one failure detector that watches them all.

A peer is alive while any bytes come from it. Heartbeats share a connection with tensors and may queue
behind them for seconds, but then the tensors are arriving. Silence is counted in ticks of our own loop,
so time that this process spent frozen is never held against another. The silence that a peer is allowed
grows with the stalls that it has come back from, as on a lossy link or a busy machine.

To give a peer up is costly if it is alive, so a single stall makes that slow. To suspect it costs one round,
so that stays quick: rounds go on without a suspected member, and a suspected coordinator is asked about.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from math import inf

from collabopt._util.tasks import Signal, Tasks
from collabopt.admission.gate import REASONS
from collabopt.net.interfaces import Stream
from collabopt.protocol.contact import Contact
from collabopt.protocol.framing import HEADER, ProtocolError, VersionError, protocol_name
from collabopt.swarm.environment import Environment, now
from collabopt.swarm.rpc.handshake import Handshake
from collabopt.swarm.rpc.link import Link, PeerError, WireLink, short
from collabopt.swarm.timeouts import (
    CROWD_TICK,
    LONGEST_SILENCE,
    PATIENCE,
    QUICK_SILENCE,
    QUICK_TICK,
    SILENCE,
    SUSPICION,
    TICK,
)

log = logging.getLogger(__name__)

HEARTBEATS_BYTES = 4 * HEADER.size
MAX_STREAMS_PER_PEER = 64
MAX_STREAMS = 8192
GREETINGS_A_SECOND = 50
"""To pass on revocations. A thousand at once would hold up the loop for seconds."""
ACQUAINTANCE_SECONDS = 5.0
"""Until a peer's quick heartbeats have been heard for so long, nothing shows that its link is steady."""
STALL_MULTIPLE, STALL_HALF_LIFE = 8, 60.0
SUSPICION_MULTIPLE = 3
"""Of a peer's longest stall. Each false suspicion is such a stall, so they cannot follow one another."""


class OtherVersionError(PeerError):
    """The peer is alive, and speaks another version of the wire format."""


@dataclass
class _Watch:
    accepted: bool
    received: int = 0
    peer_quiet: float = 0.0
    link_quiet: float = 0.0
    turn: int = 0
    """Spreads the rarer heartbeats over the ticks."""


@dataclass
class _Stalls:
    """One peer's recent gaps between bytes."""

    longest: float = 0.0
    """Beyond a heartbeat's interval, and fading."""
    quiet: float = 0.0
    missed: float = 0.0
    """The part of `quiet` in which a heartbeat was due."""
    excused_until: float = -inf

    def pass_time(self, seconds: float) -> None:
        self.longest *= 0.5 ** (seconds / STALL_HALF_LIFE)

    def allowed(self, *, quick: bool) -> float:
        if self.longest > QUICK_TICK / 2:
            return min(SILENCE + STALL_MULTIPLE * self.longest, LONGEST_SILENCE)
        return QUICK_SILENCE if quick else SILENCE

    def suspicious(self, at_least: float) -> float:
        return max(at_least, SUSPICION_MULTIPLE * self.longest)


class Connections:
    """Opens and accepts the links of one run."""

    def __init__(
        self,
        run_id: str,
        env: Environment,
        tasks: Tasks,
        on_waking: Callable[[], None],
        on_shut_out: Callable[[BaseException], None],
    ) -> None:
        self.env = env
        self.me = env.transport.contact.id
        self.run_id = env.gate.run.id if env.gate else run_id
        self._protocol = protocol_name(self.run_id)
        self._handshake = Handshake(env.gate, self.me, env.wall_clock, on_shut_out) if env.gate else None
        self._revocations_passed_on = env.gate.revocations.number if env.gate else 0
        # A lookup gives a bounded number of peers, and others must not crowd out the trusted ones.
        self._leaders_topic = f"{self.run_id}\0trusted" if env.gate else run_id
        self.topics = list(dict.fromkeys([self.run_id, self._leaders_topic if env.trusted else self.run_id]))
        """What this peer is listed under in the directory."""
        self._tasks = tasks
        self._on_waking = on_waking
        self._links: dict[WireLink, _Watch] = {}
        self._incoming: Counter[str] = Counter()
        self._last_tick = now(), env.wall_clock()
        self._peers: dict[str, _Stalls] = {}
        self._own = _Stalls()
        self._quick_since: dict[str, float] = {}
        """The members whose links the coordinator has found quick."""
        self._ticked = Signal()
        self._ticks = 0
        self.crowded = False
        """Then heartbeats to and from untrusted peers are rarer, or they would take much of a home line."""

    def note_quick(self, peer_ids: Iterable[str]) -> None:
        self._quick_since = {peer: self._quick_since.get(peer, now()) for peer in peer_ids}

    def _quick_for(self, peer_id: str) -> float:
        return now() - self._quick_since.get(peer_id, inf)

    async def leaders(self) -> list[Contact]:
        """The peers that claim to be fit to coordinate, and those of the invite."""
        listed = await self.env.directory.lookup(self._leaders_topic)
        return list(dict.fromkeys([*self.env.gate.anchors, *listed])) if self.env.gate else listed

    async def open(self, contact: Contact, *, anyone: bool = False, patience: float = 0.0) -> Link:
        """A link to a trusted peer. Whoever is dialled coordinates, reduces or donates, unless `anyone`."""
        stream = await self._open_stream(contact, max(patience, SILENCE))
        link = self._watch(stream, accepted=False)
        try:
            started = now()
            await self._greet(link)
            if not (link.trusted or anyone):
                raise PeerError(contact.id, "it is not a trusted peer")
        except BaseException:
            link.close()
            raise
        link.round_trip = now() - started
        return link

    async def _open_stream(self, contact: Contact, patience: float) -> Stream:
        """The request may queue behind data, or a lost packet, for as long as the peer counts as alive."""

        def is_alive() -> bool:
            if (stalls := self._peers.get(contact.id)) is None:
                return False
            return stalls.quiet < stalls.allowed(quick=False) or now() < stalls.excused_until

        async def keep_time() -> None:
            give_up_at = now() + PATIENCE / 2
            await asyncio.sleep(min(patience, PATIENCE / 2))
            while is_alive() and now() < give_up_at:
                await asyncio.sleep(TICK)
            limit.reschedule(now())

        timer = self._tasks.spawn(keep_time())
        try:
            async with asyncio.timeout(None) as limit:
                return await self.env.transport.open(contact, self._protocol)
        except ConnectionError as error:
            raise PeerError(contact.id, str(error)) from None
        except TimeoutError:
            if not is_alive():
                self._tasks.spawn(self.env.transport.disconnect(contact.id))
            raise PeerError(contact.id, "no answer", silent=True) from None
        finally:
            timer.cancel()

    def _is_heard(self, peer_id: str) -> bool:
        return peer_id in self._peers and self._peers[peer_id].quiet < QUICK_SILENCE

    def suspects(self, peer_id: str, at_least: float = SUSPICION) -> bool:
        """Whether a peer on a quick link has been silent for longer than its past stalls explain."""
        return peer_id in self._quick_since and self.is_silent(peer_id, at_least)

    def is_silent(self, peer_id: str, at_least: float) -> bool:
        """The same, on any link."""
        stalls = self._peers.get(peer_id)
        return stalls is not None and stalls.missed >= stalls.suspicious(at_least)

    async def until_doubted(self, peer_id: str) -> None:
        """Until it would be given up, if another member heard nothing from it either."""
        await self._ticked.until(
            lambda: (
                self.suspects(peer_id, QUICK_SILENCE)
                and self._quick_for(peer_id) >= ACQUAINTANCE_SECONDS
                and now() >= self._peers[peer_id].excused_until
            )
        )

    async def until_heard(self, peer_id: str) -> None:
        await self._ticked.until(lambda: self._is_heard(peer_id))

    def give_up_if_silent(self, peer_id: str) -> None:
        """Another member hears nothing from that peer. If we do not either, our own link is not the cause."""
        if self._quick_for(peer_id) >= ACQUAINTANCE_SECONDS and not self._is_heard(peer_id):
            for link in self._links:
                if link.remote == peer_id and not link.closed:
                    link.give_up("silent, to another member too", silent=True)
            self._tasks.spawn(self.env.transport.disconnect(peer_id))

    def excuse(self, peer_ids: Iterable[str], seconds: float) -> None:
        """Bytes of a stream that was reset are still on their way, unseen, and heartbeats are behind them."""
        for stalls in filter(None, map(self._peers.get, peer_ids)):
            # On a line that a crowd has filled, a live peer's bytes come seconds apart.
            if stalls.quiet < stalls.suspicious(QUICK_SILENCE):
                stalls.excused_until = max(stalls.excused_until, now() + min(seconds, PATIENCE))

    def ping(self, peer_id: str) -> None:
        """Drop the connection to a peer if it is silent. After a partition it would stall for much longer."""

        async def ping() -> None:
            with suppress(PeerError):
                (await self.open(Contact(id=peer_id), anyone=True)).close()

        self._tasks.spawn(ping())

    async def listen(self, serve: Callable[[Link], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
        """Run `serve` on each incoming link, and close the link afterwards."""

        def accept(stream: Stream) -> None:
            if self._incoming[stream.remote] >= MAX_STREAMS_PER_PEER or len(self._links) >= MAX_STREAMS:
                stream.close()
                return
            link = self._watch(stream, accepted=True)
            self._incoming[link.remote] += 1
            self._tasks.spawn(self._serve(link, serve)).add_done_callback(lambda _: self._ended(link))

        return await self.env.transport.listen(self._protocol, accept)

    def _ended(self, link: Link) -> None:
        link.close()
        self._incoming -= Counter([link.remote])

    async def _serve(self, link: WireLink, serve: Callable[[Link], Awaitable[None]]) -> None:
        try:
            with closing(link):
                await self._greet(link)
                await serve(link)
        except PeerError as error:
            log.log(logging.INFO if error.bad_input else logging.DEBUG, "Closed a stream from %s", error)
        except Exception:
            # Whatever a stranger's bytes set off, they must not end this member.
            log.exception("Closed a stream from %s after an unexpected error", short(link.remote))

    async def _greet(self, link: WireLink) -> None:
        try:
            await (self._handshake.greet(link) if self._handshake else link.greet())
        except VersionError as error:
            raise OtherVersionError(link.remote, f"it speaks {error}", bad_input=True) from None
        except ProtocolError as error:
            raise PeerError(link.remote, f"sent {error}", bad_input=True) from None

    def _watch(self, stream: Stream, *, accepted: bool) -> WireLink:
        link = WireLink(stream)
        self._links[link] = _Watch(accepted, turn=len(self._links))
        return link

    def overslept(self) -> bool:
        """Whether this process has been stopped for so long that others may have gone on without it."""
        monotonic, wall = self._last_tick
        judges = (peer for peer in self._quick_since if peer != self.me)
        quick = self.me in self._quick_since and any(
            self._quick_for(j) > ACQUAINTANCE_SECONDS - 1 for j in judges
        )
        witnesses = len(self._quick_since) > 2
        allowed = self._own.suspicious(QUICK_SILENCE) if witnesses else self._own.allowed(quick=True)
        allowed = allowed - QUICK_TICK if quick else SILENCE
        return max(now() - monotonic, self.env.wall_clock() - wall) > min(allowed, SILENCE - 2 * TICK)

    async def keep_watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(tick := QUICK_TICK if self._quick_since else TICK)
                self._own.pass_time(tick)
                if self.overslept():
                    self._on_waking()
                else:  # Others count in whole ticks, so they have seen at least this much.
                    self._own.longest = max(self._own.longest, now() - self._last_tick[0] - 3 * tick)
                self._last_tick = now(), self.env.wall_clock()
                self._tick(tick)
                self._ticked.notify()
                if self._handshake is not None:
                    self._review_credentials(self._handshake)
        finally:
            for link in self._links:
                link.close()

    def _review_credentials(self, handshake: Handshake) -> None:
        handshake.check_own_standing()
        if (number := handshake.gate.revocations.number) > self._revocations_passed_on:
            self._revocations_passed_on = number
            trusted_first = sorted(self._links, key=lambda link: not link.trusted)
            for place, peer in enumerate(dict.fromkeys(link.remote for link in trusted_first)):
                self._tasks.call_later(place / GREETINGS_A_SECOND, self.ping, peer)  # it carries the list
        for link in self._links:
            if denial := handshake.lapsed(link):
                link.give_up(REASONS[denial], silent=False)

    def _tick(self, tick: float) -> None:
        self._links = {link: watch for link, watch in self._links.items() if not link.closed}
        self._ticks += 1
        heard: dict[str, int] = {}
        for link, watch in self._links.items():
            heard[link.remote] = max(heard.get(link.remote, 0), link.bytes_received - watch.received)
        self._peers = {peer: self._peers.get(peer) or _Stalls() for peer in heard}
        for peer, stalls in self._peers.items():
            stalls.pass_time(tick)
            stalls.quiet = 0.0 if heard[peer] else stalls.quiet + tick
            stalls.missed = 0.0
        for link, watch in self._links.items():
            stalls = self._peers[link.remote]
            among_trusted = link.trusted and self.env.trusted
            every = round(CROWD_TICK / tick) if self.crowded and not among_trusted else 1
            if not link.idle and (self._ticks + watch.turn) % every == 0:
                link.ping()
            stalled = link.reading and not link.idle and link.bytes_received == watch.received
            if not stalled or heard[link.remote] > HEARTBEATS_BYTES or now() < stalls.excused_until:
                if heard[link.remote]:
                    stalls.longest = max(stalls.longest, watch.peer_quiet - tick)
                watch.peer_quiet = 0.0
            else:
                # Mere heartbeats on other links may be those of the peer's restart, so they count for half.
                watch.peer_quiet += tick / 2 if stalls.quiet < every * tick else tick
            if self._quick_for(link.remote) > 2 * TICK:  # by now it has heard of the quicker pace too
                stalls.longest = max(stalls.longest, link.longest_gap - tick)
            link.longest_gap = 0.0
            watch.link_quiet = watch.link_quiet + tick if stalled else 0.0
            stalls.missed = max(stalls.missed, min(stalls.quiet, watch.link_quiet) - (every - 1) * tick)
            watch.received, link.frames_this_tick = link.bytes_received, 0
            if link.patience is not None:
                link.patience -= tick
            if watch.peer_quiet >= QUICK_SILENCE and watch.peer_quiet >= stalls.allowed(
                quick=self._quick_for(link.remote) - watch.peer_quiet >= ACQUAINTANCE_SECONDS - QUICK_SILENCE
            ):
                link.give_up(f"silent for {watch.peer_quiet:.2g} s", silent=True)
                # A peer that is heard may still be waiting, behind our own bytes, to hear that this opened.
                if not watch.accepted or link.bytes_received or stalls.quiet >= watch.peer_quiet:
                    self._tasks.spawn(self.env.transport.disconnect(link.remote))
            elif watch.link_quiet >= PATIENCE or (link.patience is not None and link.patience <= 0):
                link.give_up("alive, but not sending what it owes", silent=False)
