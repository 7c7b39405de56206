"""Where the time between two commits goes: what it shows of the links, and who is charged for it."""

from collections import deque
from collections.abc import Iterable, Mapping
from math import inf
from statistics import median_low

from collabopt.protocol.messages import Delivered, Excluded
from collabopt.protocol.records import MAX_SECONDS, Head, Plan
from collabopt.swarm.coordinator import planner
from collabopt.swarm.coordinator.attempt import Attempt, Delivery
from collabopt.swarm.coordinator.goodput import NEGLIGIBLE_SECONDS, ReducerRate
from collabopt.swarm.coordinator.member_state import FREE_ROUNDS, MemberState
from collabopt.swarm.coordinator.members import MemberTable
from collabopt.swarm.coordinator.monitor import RoundMonitor
from collabopt.swarm.coordinator.pacing import Pacing
from collabopt.swarm.coordinator.seating import Seating
from collabopt.swarm.coordinator.volunteers import Volunteers
from collabopt.swarm.environment import now
from collabopt.swarm.rpc.probe import Bandwidth

SLACK_SECONDS, SLACK_OF_ROUND, LONGEST_ROUND_TRIP = 0.8, 0.08, 0.5
"""An untrusted member may be late by the first, that much of a round, and two round trips."""
BEARABLE_GOODPUT = 0.9
"""Of what the run would make without a member, it must make so much with it."""
TOLD_ROUNDS = 6
"""One that follows so many rounds and counts in none is told, though it may cost too little to sit out."""
LOSS_MEMORY = 0.7
"""Uploading first takes up to twice as long, so it pays once half of the attempts lose a contributor."""


class RoundTimer:
    """Also follows each result to the untrusted listeners, whom its commit has not waited for."""

    def __init__(self, table: MemberTable, seating: Seating, volunteers: Volunteers) -> None:
        self._table = table
        self._volunteers = volunteers
        self._seating = seating
        self.speeds = planner.Speeds()
        self.pacing = Pacing()
        self.monitor = RoundMonitor(table, self.speeds)
        self.began = now()
        """When the last commit was."""
        self.download_seconds: float | None = None
        """What the last results took, if they had the links to themselves."""
        self._line_rates = deque([inf], maxlen=ReducerRate.MEMORY)
        self._delivery: Delivery | None = None
        self._delivered_at = now()
        self._waits: dict[MemberState, tuple[float, float]] = {}
        """For each member alone, since the last commit: all the seconds, and those that were excused."""
        self._retrying = self._exchanging = self._losses = 0.0

    def slack(self, members: Iterable[MemberState]) -> float:
        round_trip = min(max(member.join.profile.round_trip for member in members), LONGEST_ROUND_TRIP)
        seconds = SLACK_SECONDS + SLACK_OF_ROUND * self.period
        return min(seconds + 2 * round_trip, MAX_SECONDS / 64)

    @property
    def period(self) -> float:
        """About the seconds of a round."""
        return self._seating.gathering + self._exchanging

    @property
    def line_rate(self) -> float:
        """Our bytes a second, or `inf` if no recent exchange was long enough to show them."""
        return next((rate for rate in reversed(self._line_rates) if rate < inf), inf)

    @property
    def loses_contributors(self) -> bool:
        return self._losses > 0.5

    def note_loss(self) -> None:
        self._losses = LOSS_MEMORY * self._losses + 1 - LOSS_MEMORY

    def aborted(self, attempt: Attempt) -> None:
        self._retrying += now() - attempt.called_at
        self.monitor.note_abort(attempt)

    def answered(self, attempt: Attempt) -> None:
        """The grace is for a batch under way, so it excuses only a member that then has samples."""
        # One other volunteer's answer is too little to go by, since it could be late on purpose.
        if (culprit := attempt.backlog.culprit) and len(attempt.excused()) > 1:
            self._table.charge(culprit, attempt.cleared_at() - attempt.called_at - attempt.grace, now())
        if len(attempt.ready_at) > 1:
            *_, before, at = attempt.ready_at.values()
            member = next(reversed(attempt.ready_at))
            if member in attempt.ready and not attempt.backlog.excuses(member, at):
                excused = attempt.called_at + attempt.grace if attempt.ready[member].samples else before
                self._table.charge(member, at - max(before, excused), now())
                if member not in attempt.due:  # or it is only ending the batch that the call found
                    self._note_wait(member, at - before, at - excused)

    def note_cut(self, attempt: Attempt, member: MemberState, at_least: float) -> None:
        """A member that has merely gone has cost nothing, unless the reducers were left waiting."""
        if (held := _held(attempt).get(member.id, 0.0)) or member.id in self._table.members:
            self._table.charge(member, max(held, at_least), now())

    def committed(self, attempt: Attempt, plan: Plan, digest: bytes, figures: dict[str, float]) -> None:
        self._end_delivery()
        if plan is attempt.plan:
            self._losses *= LOSS_MEMORY
        else:
            self.note_loss()
        self.pacing.record(plan, attempt.layout, now() - attempt.started_at, paced=attempt.pace is not None)
        if attempt.pace is None:
            seated = {member.id for member in attempt.seats}
            self.speeds.record(
                {m.id: {k: v for k, v in d.rates.items() if k in seated} for m, d in attempt.done.items()}
            )
        self._note_in_journal(attempt, plan, plan.head_after(digest), figures)
        self._seating.note_gathering(max(attempt.started_at - self._delivered_at - self._retrying, 0.0))
        self._settle_accounts(attempt, plan)
        self._charge_the_idle(attempt, plan)
        self.began, self._retrying = now(), 0.0
        self._exchanging = plan.seconds
        self._table.penalties.round_seconds = self.period

        listeners = [member for member in attempt.members if attempt.seats[member].listens]
        arrivals = sorted(attempt.done_at[m] for m in listeners if m in attempt.done)
        pending = dict.fromkeys(m for m in listeners if m not in attempt.done)
        self._delivery = Delivery(attempt, plan, plan.head_after(digest), digest, now(), pending, arrivals)
        for member in listeners:
            member.receiving = attempt.number
            if member in attempt.done:
                self._note_received(self._delivery, member, attempt.done[member].digest)
        if not pending:
            self._end_delivery()

    def _settle_accounts(self, attempt: Attempt, plan: Plan) -> None:
        """Credit goes by samples, and by no more than a typical member's, so that a lie buys no patience."""
        table, usual = self._table, median_low(seat.samples for seat in plan.seats if seat.samples)
        period, seconds = self._seating.gathering + now() - attempt.started_at, now() - self.began
        waits = self._take_waits(attempt, plan)
        # As with seats, or a few on quick links could have the run to themselves.
        absent = sum(table.sits_out(member, now()) for member in table.members.values())
        most_remain = plan.contributors > absent + 2
        for member, seat in zip(attempt.seats, plan.seats, strict=True):
            if not seat.samples or member.trusted or seat.missed:
                continue
            part = seat.samples / plan.samples
            waited, excused = waits.get(member, (0.0, 0.0))
            if seconds - waited + NEGLIGIBLE_SECONDS >= BEARABLE_GOODPUT * (1 - part) * seconds:
                saved = period * min(part, usual / plan.samples) - max(excused - NEGLIGIBLE_SECONDS, 0.0)
                table.penalties.credit(member.account, max(saved, 0.0) / 2)
                member.excess = None
            elif plan.contributors > table.min_peers():
                self._note_excess(member, max(excused - part * seconds, 0.0), may_charge=most_remain)
        for member in table.members.values():
            if table.sits_out(member, now()):
                member.excess = None

    def _note_excess(self, member: MemberState, seconds: float, *, may_charge: bool) -> None:
        """Seats go by estimates. One whose waits outweigh its samples after all pays for excused ones too."""
        if may_charge and member.excess is not None:  # a review of the seats has kept it
            self._table.charge(member, member.excess + seconds, now(), habitual=True)
            seconds = 0.0
        member.excess = seconds

    def _take_waits(self, attempt: Attempt, plan: Plan) -> dict[MemberState, tuple[float, float]]:
        """Those since the last commit, with the one for this round's last upload."""
        last_up, held_alone = _furthest(_held(attempt))
        if laggard := attempt.seated(last_up):
            seat = attempt.seats[laggard]
            # `auto` is there to let slow uplinks count, and a carrier's upload shares its link with its lane.
            if seat.codec == plan.codec and not (plan.carried and seat.reduces):
                self._note_wait(laggard, held_alone, now() - attempt.upload_due(laggard, plan))
        waits, self._waits = self._waits, {}
        return waits

    def _note_wait(self, member: MemberState, seconds: float, overdue: float) -> None:
        """The run has waited so long for that member alone, and ended up so far behind the grace or plan."""
        waited, excused = self._waits.get(member, (0.0, 0.0))
        self._waits[member] = waited + seconds, excused + max(seconds - max(overdue, 0.0), 0.0)

    def _charge_the_idle(self, attempt: Attempt, plan: Plan) -> None:
        """Where the reducers' links set the pace, a member that only takes results slows the rest."""
        table = self._table
        counted = {seat.contact.id for seat in plan.seats if seat.samples and not seat.missed}
        # A volunteer's word costs a member nothing.
        counted |= {member.id for member, cuts in attempt.cuts().items() if all(cut.by for cut in cuts)}
        followers = [
            member
            for member in table.members.values()
            if member.trains and not member.trusted and table.is_fed(member, now())
            if table.is_near(member, plan.parent)
        ]
        fed = counted.union(member.id for member in followers)
        seconds = plan.seconds - attempt.guest_seconds
        table.result_seconds = seconds / max(len(fed), 1)
        cost = min(table.result_seconds, seconds - attempt.slowest_link)
        for member in followers:
            member.idle_rounds = 0 if member.id in counted else member.idle_rounds + 1
            if member.idle_rounds > FREE_ROUNDS:
                table.charge(member, cost, now())
            if member.idle_rounds == TOLD_ROUNDS and table.is_fed(member, now()):
                cause = f"none of its batches has been in time for the last {TOLD_ROUNDS}"
                member.link.send(Excluded(kind="link", cause=cause))

    # The result's way to the listeners

    def delivered(self, member: MemberState, digest: bytes | None) -> None:
        """It has the result with that digest, or with `None` has given up on it."""
        delivery = self._delivery
        if delivery is None or member not in delivery.pending:
            member.receiving, member.told_head = None, "nothing"
            return
        del delivery.pending[member]
        self._note_received(delivery, member, digest)
        if not delivery.pending and delivery.waited_since is not None and delivery.arrivals:
            planned = delivery.attempt.started_at + delivery.plan.seconds
            since = max(delivery.waited_since, delivery.arrivals[-1])
            self._note_late(delivery, member, max(since, planned))
            if not delivery.attempt.seats[member].group:
                self._note_wait(member, now() - since, now() - planned)
        if digest is not None:
            delivery.arrivals.append(now())
            delivery.attempt.done_at[member] = now()
        if not delivery.pending:
            self._end_delivery()
        elif len(delivery.arrivals) >= 2 * len(delivery.pending):
            self._tell_the_late(delivery)

    @staticmethod
    def _tell_the_late(delivery: Delivery) -> None:
        if delivery.plan.has_many_groups and delivery.told_at is None:
            delivery.told_at, news = now(), Delivered(attempt=delivery.attempt.number)
            for other in delivery.pending:
                other.link.send(news)

    def _note_late(self, delivery: Delivery, member: MemberState, since: float) -> None:
        """If volunteers served it, they may be the cause, so the trusted reducer will see for itself."""
        if not (group := delivery.attempt.seats[member].group):
            self._table.charge(member, now() - since, now())
        elif now() - since > delivery.plan.slack / 2 and not delivery.is_late_as_a_whole(group):
            member.send_direct()

    @staticmethod
    def _note_received(delivery: Delivery, member: MemberState, digest: bytes | None) -> None:
        member.receiving = None
        if (ready := delivery.attempt.ready.get(member)) and ready.samples:
            member.worked_at = now()  # it has been waiting for this, however long, and was not idle
        if digest != delivery.digest:
            member.told_head = "nothing"
            return
        delivery.holders.add(member)
        if member.head == delivery.plan.parent:
            # Waiting for its report would keep a far member out of every call.
            member.revise(head=delivery.head, samples=0, due=False)
            member.told_head = delivery.head

    def awaited(self) -> list[MemberState]:
        if (delivery := self._delivery) is not None and now() > delivery.deadline():
            self._tell_the_late(delivery)  # which gives them time to leave their volunteers
        if delivery is not None and now() > delivery.deadline():
            if delivery.waited_since is not None and delivery.half_at is not None:
                since = max(delivery.waited_since, delivery.arrivals[-1]) + delivery.shared_seconds()
                for member in delivery.pending:
                    self._note_late(delivery, member, since)
            for member in delivery.pending:
                # One that was fetching an earlier result too has shown nothing of its link.
                if not delivery.attempt.seats[member].group and member not in delivery.attempt.fetching:
                    member.doubted.set()
            self._end_delivery()
        return list(self._delivery.pending) if self._delivery else []

    def holds_call(self) -> bool:
        """Asked when a call is due."""
        if not self.awaited() or self._delivery is None:
            return False
        self._delivery.waited_since = self._delivery.waited_since or now()
        return True

    def _end_delivery(self) -> None:
        """Now the exchange's length is known, and with it what the reducers can move."""
        delivery, self._delivery = self._delivery, None
        if delivery is None:
            return
        attempt, plan = delivery.attempt, delivery.plan
        arrivals = {
            m: at for m, at in attempt.done_at.items() if m in attempt.members and attempt.seats[m].listens
        }
        ends = arrivals | dict.fromkeys(delivery.pending, now())
        self.monitor.note_exchange(attempt, plan, held := _held(attempt), ends)
        self._delivered_at = max([self.began, *delivery.arrivals[-1:]])
        seconds = max(max(delivery.half_at or now(), self.began) - attempt.started_at, 1e-3)
        last_up, held_alone = _furthest(held)
        last_down = _furthest({m.id: at - attempt.started_at for m, at in ends.items()})
        for peer, alone in (last_up, held_alone), last_down:
            if alone > plan.seconds / 4 and (member := self._table.members.get(peer)):
                member.believe_probe()
        # Under a plan in groups, a laggard could have another cut off to hide behind.
        whole = plan is attempt.plan or (plan.lanes and (seat := plan.seat_of(last_up)) and not seat.missed)
        if (laggard := self._table.members.get(last_up)) is not None and whole:
            late = min(held_alone, self.began - attempt.upload_due(laggard, plan))
            self._table.charge(laggard, late, now())
            if late > max(plan.seconds, SLACK_SECONDS) / 2:
                laggard.doubted.set()
        given = self._seating.conditions(attempt.layout, sum(seat.samples > 0 for seat in plan.seats), 1)
        for member, at in arrivals.items():
            if member in delivery.holders and (seat := plan.seat_of(member.id)) and not seat.missed:
                moved = (
                    given.sizes[seat.codec].contribution * bool(seat.samples),
                    given.sizes[plan.codec].contribution,
                )
                member.note_rates(Bandwidth(*(size / max(at - attempt.started_at, 1e-3) for size in moved)))
        self._line_rates.append((seconds > attempt.slack / 2 and given.reducer_rate) or inf)
        served = {m.id: max(at, self.began) - attempt.started_at for m, at in arrivals.items()}
        if plan.lanes:
            self._volunteers.arranger.note_exchange(attempt, plan, seconds, held_alone)
        elif (
            not plan.upload_first
            and self._seating.shows_rates(attempt.layout)
            and (rate := planner.reducer_rate(plan, given, served, now() - attempt.started_at))
        ):
            self._seating.reducer_rate.record(
                rate,
                slow_link=attempt.slowest_link > 0.6 * seconds,
                held_up=held_alone > seconds / 2 or plan is not attempt.plan or attempt.guest_seconds > 0,
            )
        download = max((delivery.half_at or now()) - self.began, 0.0) + plan.stagger / 2
        self.download_seconds = download if plan.upload_first else None
        self._seating.review_soon()

    # For watchers

    def _note_in_journal(self, attempt: Attempt, plan: Plan, head: Head, figures: dict[str, float]) -> None:
        for member, ready in attempt.ready.items():
            member.loss = ready.figures["loss"].value if "loss" in ready.figures else member.loss
        seated = {member.id: member.join.profile for member in attempt.seats}
        self._table.journal.note_round(
            plan, head, seated, now(), figures=figures, **self.monitor.note_commit(attempt, plan)
        )


def _furthest(seconds: Mapping[str, float]) -> tuple[str, float]:
    """The peer with the most, and how many more it has than the next."""
    first, second, *_ = *sorted(seconds.items(), key=lambda item: -item[1]), ("", 0.0), ("", 0.0)
    return first[0], first[1] - second[1]


def _held(attempt: Attempt) -> dict[str, float]:
    """By contributor, the longest that any reducer waited for it."""
    held: dict[str, float] = {}
    for done in (done for member, done in attempt.done.items() if attempt.reduces(member)):
        for peer, seconds in done.held.items():
            held[peer] = max(held.get(peer, 0.0), seconds)
    return held
