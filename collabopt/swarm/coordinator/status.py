"""The coordinator's side of being watched. A watcher has no seat, and no round ever waits for it."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping
from math import inf
from weakref import WeakKeyDictionary

from collabopt.protocol.messages import Look, Page, Ranked, View
from collabopt.protocol.news import MAX_CAUSE, MemberNews, State
from collabopt.protocol.records import MAX_MEMBERS, Head
from collabopt.protocol.rows import PAGE_ROWS, Credit, Row, in_pages
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.coordinator.member_state import MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.rounds import Rounds
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.link import Link, drain
from collabopt.swarm.timeouts import PATIENCE, TICK

VIEWS_PER_SECOND, BYTES_PER_SECOND = 10, 64 << 10
"""For all strangers together, and again for all other watchers: more of them only slow one another."""
LINE_SHARE, FREE_SECONDS, LONGEST_WAIT = 0.04, 5.0, 20.0
"""Of our line, what one untrusted watcher gets; how far it may run ahead; and the most for one answer."""
MAX_WATCHERS = 256
"""Of each of the two kinds. They must leave the members enough of the run's streams."""
MAX_LOOK_BYTES = 64
RANKING_SECONDS, RANKED_AT_ONCE = 3.0, 100
"""A larger run's members are told more rarely."""


class StatusServer:
    """Sends views to watchers, at a bounded rate."""

    def __init__(
        self,
        table: MemberTable,
        rounds: Rounds,
        term: int,
        spec: Callable[[], RunSpec | None],
        awaited: Callable[[], Collection[str]],
    ) -> None:
        self._table, self._rounds, self._term, self._spec, self._awaited = table, rounds, term, spec, awaited
        self._turns = {known: asyncio.Lock() for known in (False, True)}
        self._not_before = dict.fromkeys(self._turns, 0.0)
        self._paid_at: dict[str, float] = {}
        self._links: dict[Link, bool] = {}
        self._closed = False

    async def admit(self, link: Link) -> None:
        """Answer the `Look` that opened this stream, and each one after it."""
        known, seen = link.trusted or link.grant is not None, 0
        if list(self._links.values()).count(known) >= MAX_WATCHERS:
            return
        self._links[link] = known
        held: dict[str, Row] = {}
        try:
            while not self._closed:
                if (early := self._too_early(link.remote)) > 0:
                    await asyncio.sleep(early + TICK / 8)
                async with self._turns[known]:
                    if self._too_early(link.remote) > 0:  # another of its streams has gone first
                        continue
                    await asyncio.sleep(self._not_before[known] - now())
                    link.send(sent := self._next(held, seen))
                    cost = max(1 / VIEWS_PER_SECOND, len(sent.packed) / BYTES_PER_SECOND)
                    self._not_before[known] = now() + cost
                    if not link.trusted:
                        self._charge(link.remote, len(sent.packed))
                await drain(link)
                if isinstance(sent, View):
                    seen = max(seen, sent.last_serial)
                    await asyncio.sleep(TICK)
                    await link.receive(Look, limit=MAX_LOOK_BYTES, patience=PATIENCE)
        finally:
            del self._links[link]

    def _too_early(self, peer: str) -> float:
        return self._paid_at.get(peer, -inf) - FREE_SECONDS - now()

    def _charge(self, peer: str, size: int) -> None:
        """By peer, since each new stream is sent the whole record."""
        self._paid_at = {other: at for other, at in self._paid_at.items() if at > now()}
        seconds = min(size / (LINE_SHARE * self._rounds.timer.line_rate), LONGEST_WAIT)
        self._paid_at[peer] = self._paid_at.get(peer, now()) + seconds

    async def keep_ranking(self) -> None:
        """Tell each member that trains of its credit, if that has changed."""
        table, told = self._table, WeakKeyDictionary[MemberState, Ranked]()
        while True:
            await asyncio.sleep(RANKING_SECONDS * max(len(table.members) / RANKED_AT_ONCE, 1))
            rows, totals = table.journal.record.shown(table.best_head(), table.members)
            totals = {peer: samples for peer, samples in totals.items() if samples}
            totals |= {row.person.id: row.samples for row in rows if isinstance(row, Credit)}
            ordered, spec = sorted(totals.values()), self._spec()
            for member in (member for member in table.members.values() if member.trains):
                ranked = Ranked(
                    samples=totals.get(member.id, 0) // (len(spec.layouts) if spec else 1),
                    rank=len(ordered) - bisect_right(ordered, totals.get(member.id, 0)) + 1,
                    helpers=len(ordered) + (member.id not in totals),
                    notice=table.notice(member, now())[:MAX_CAUSE],
                )
                if told.get(member) != ranked:
                    told[member] = ranked
                    member.link.send(ranked)

    def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.close()

    def _next(self, held: dict[str, Row], seen: int) -> Page | View:
        """A page of the record's changes, or the view if the last of them fit in it. Updates `held`."""
        table = self._table
        shown, credit = table.journal.record.shown(table.best_head(), table.members)
        rows = {row.key: row for row in shown}
        changed = [row for key, row in rows.items() if (old := held.get(key)) is not row and old != row]
        dropped = [key for key in held if key not in rows]
        first = tuple(changed) if len(changed) <= PAGE_ROWS else next(in_pages(changed))
        if len(dropped) > PAGE_ROWS:
            first = ()  # or the watcher would hold more rows than it allows
        page = Page(rows=first, dropped=tuple(dropped[:PAGE_ROWS]))
        for key in page.dropped:
            del held[key]
        held.update((row.key, row) for row in page.rows)
        is_last = len(page.rows) + len(page.dropped) == len(changed) + len(dropped)
        return self._view(seen, page, credit) if is_last else page

    def _view(self, seen: int, page: Page, credit: Mapping[str, int]) -> View:
        table, rounds, journal = self._table, self._rounds, self._table.journal
        head, spec, waited_for = (
            table.best_head(),
            self._spec(),
            set(rounds.awaited() or rounds.timer.monitor.laggards()),
        )
        return View(
            term=self._term,
            at=journal.stamp(now()),
            head=head,
            prospect=rounds.prospect(head, spec),
            health=rounds.timer.monitor.health(),
            fragments=len(spec.layouts) if spec else 1,
            members=tuple(
                self._news_of(m, head, credit[m.id], m in waited_for) for m in table.members.values()
            ),
            expected=tuple(self._awaited())[:MAX_MEMBERS],
            rounds=tuple(news for news in journal.rounds if news.serial > seen),
            clock=journal.record.now(),
            record=page,
        )

    def _news_of(self, member: MemberState, head: Head | None, samples: int, awaited: bool) -> MemberNews:
        up, down = (
            seen or probed
            for seen, probed in zip(self._rounds.timer.speeds.measured(member.id), member.probed, strict=True)
        )
        if member.left_out:
            up, down = member.probed
        return MemberNews(
            id=member.id,
            profile=member.join.profile,
            state=self._state_of(member, head),
            trains=member.trains,
            trusted=member.trusted,
            dialable=bool(member.dialable),
            up=up,
            down=down,
            samples=samples,
            batch_seconds=member.progress.batch_seconds if member.progress else 0.0,
            loss=member.loss,
            awaited=awaited,
            notice=self._table.notice(member, now())[:MAX_CAUSE],
        )

    def _state_of(self, member: MemberState, head: Head | None) -> State:
        if member.progress is None:
            return "assisting"
        if member.stands("idle"):
            return "idle"
        if self._table.notice(member, now()):
            return "excluded"
        if not self._table.is_near(member, head):
            return "loading"
        return "training" if member.join.profile.trains else "following"
