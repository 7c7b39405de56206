"""The coordinator's side of a round: call, plan, then commit or abort. `phases` has the transitions.

Handlers only record and send. Whoever owns this calls `advance` after any event.
"""

from collections.abc import Collection
from functools import cache, partial
from itertools import islice
from math import inf
from statistics import median_high

from collabopt._util.backoff import backoff
from collabopt.protocol.messages import (
    Abort,
    Call,
    Commit,
    Complaint,
    Cut,
    Done,
    Drop,
    Failed,
    Ready,
    Reroute,
    Start,
)
from collabopt.protocol.news import Phase, Prospect
from collabopt.protocol.records import SMALL_RUN, Head, Plan, Seat
from collabopt.protocol.spec import RunSpec
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.coordinator import planner
from collabopt.swarm.coordinator.attempt import Attempt, Backlog
from collabopt.swarm.coordinator.groups import ALIKE
from collabopt.swarm.coordinator.journal import pooled
from collabopt.swarm.coordinator.loading import LOADERS
from collabopt.swarm.coordinator.member_state import UNMEASURED, MemberState
from collabopt.swarm.coordinator.members import MemberTable, can_vouch
from collabopt.swarm.coordinator.penalties import DELAY_SHARE
from collabopt.swarm.coordinator.robust import RobustPolicy, cap, weight_of
from collabopt.swarm.coordinator.seating import Seating
from collabopt.swarm.coordinator.tallies import send_tallies
from collabopt.swarm.coordinator.timing import RoundTimer
from collabopt.swarm.coordinator.volunteers import Volunteers
from collabopt.swarm.environment import now
from collabopt.swarm.phases import ROUND, RoundPhase, transition
from collabopt.swarm.rpc.link import short
from collabopt.swarm.rpc.probe import Bandwidth

MAX_GRACE = 600.0
CAPPED_SHARE = 0.75
"""If the cap on claims leaves less of the target, the round gathers once more."""
WELCOME_ROUNDS = 2
"""A newcomer that is nearly level is awaited for as long as its samples would save in so many rounds."""
SPOILT_SECONDS = 0.8
"""The least that an untrusted member is charged for spoiling an attempt, or for being dropped from one."""


class Rounds:
    """One attempt at a time, until one commits."""

    def __init__(
        self,
        table: MemberTable,
        seating: Seating,
        volunteers: Volunteers,
        signer: signatures.Signer,
        me: str,
        first_attempt: int,
    ) -> None:
        self._table = table
        self._seating = seating
        self._volunteers = volunteers
        self._signer = signer
        self._me = me
        self._number = first_attempt
        self._attempt: Attempt | None = None
        self._last: Attempt | None = None
        """Committed. Its result may still be on its way through volunteers."""
        self._failures = 0
        self._not_before = 0.0
        self._retry_paid_at = -inf
        self._backlog = Backlog()
        self._robust = RobustPolicy(table, now())
        self.timer = RoundTimer(table, seating, volunteers)

    # Events

    def on_ready(self, member: MemberState, ready: Ready) -> None:
        attempt = self._current(member, ready.attempt)
        if attempt and attempt.phase is RoundPhase.CALLING and member not in attempt.ready:
            attempt.ready[member], attempt.ready_at[member] = ready, now()
            member.revise(samples=ready.samples, due=member.due and ready.samples > 0)

    def on_done(self, member: MemberState, done: Done) -> None:
        for each in self._attempt, self._last:
            if each and each.plan and each.number == done.attempt and member in each.seats:
                if each.plan.carried and each.seats[member].group:
                    each.waits[member] = dict(islice(done.held.items(), 1))
                elif each.seats[member].reduces:
                    each.held_in_lanes[member] = done.held
        attempt = self._current(member, done.attempt)
        if attempt and attempt.phase is RoundPhase.EXCHANGING and member not in attempt.done:
            attempt.done[member], attempt.done_at[member] = done, now()
        elif member.receiving == done.attempt:
            self.timer.delivered(member, done.digest)

    def on_complaint(self, member: MemberState, complaint: Complaint) -> None:
        if member.id == self._me and complaint.of is not None:
            member = self._table.members.get(complaint.of, member)
        for attempt in self._attempt, self._last:
            if attempt and attempt.number == complaint.attempt and member in attempt.seats:
                self._volunteers.note_complaint(attempt, member, complaint, now())
        leaves = complaint.lacks is None and complaint.receipt is None
        if leaves and (attempt := self._current(member, complaint.attempt)):
            # If its stream never opened, nothing else would stop the volunteer waiting for it.
            for other, seat in attempt.seats.items() if member in attempt.seats else ():
                if seat.reduces == (attempt.seats[member].group, complaint.lane) and other is not member:
                    other.link.send(Drop(attempt=attempt.number, peer=member.id))

    def on_reroute(self, reroute: Reroute) -> None:
        """From our own member, which is the trusted reducer of a round in groups."""
        for attempt in self._attempt, self._last:
            if attempt and attempt.plan and attempt.number == reroute.attempt:
                self._volunteers.note_reroute(attempt, reroute, now())
                seat = attempt.plan.seat_of(reroute.reducer)
                news = reroute.model_copy(update={"evidence": ""})
                for each in attempt.plan.members_of(seat.reduces[0]) if seat and seat.reduces else ():
                    if member := attempt.seated(each.contact.id):
                        member.link.send(news)

    def on_failed(self, member: MemberState, failed: Failed) -> None:
        if member.receiving == failed.attempt:
            self.timer.delivered(member, None)
        if (attempt := self._current(member, failed.attempt)) is None or member in attempt.done:
            return
        culprit = self._table.members.get(failed.culprit or member.id)
        if member.trusted and culprit is not None:
            self._table.blame(member, culprit, bad_input=failed.bad_input, at=now())
        if not (attempt.reduces(member) or failed.bad_input) and (
            not member.trusted or self._can_lose(member)
        ):
            self._go_on_without(attempt, member, failed.cause)
            return
        if culprit is not None and failed.late:
            culprit.doubt(now())
        if (lost := next((m for m in attempt.seats if m.id == failed.culprit), None)) is not None:
            self._table.charge(lost, max(now() - attempt.called_at, SPOILT_SECONDS), now())
            self.timer.note_loss()
        self.abort(failed.cause, lost or member, refuse=failed.bad_input)

    def on_left(self, member: MemberState) -> None:
        if member.receiving is not None:
            self.timer.delivered(member, None)
        if (attempt := self._attempt) is None or member not in attempt.members:
            return
        if attempt.reduces(member) and member not in attempt.done:
            del attempt.claimed[member]
            self.abort("it has gone", member)
        else:
            self._go_on_without(attempt, member, "it has gone")

    def _current(self, member: MemberState, number: int) -> Attempt | None:
        attempt = self._attempt
        return attempt if attempt and attempt.number == number and member in attempt.members else None

    def _can_lose(self, member: MemberState) -> bool:
        """Without waiting for a reducer to say whether it has all of this member's chunks."""
        attempt = self._attempt
        if attempt is None or attempt.plan is None:
            return True
        return attempt.layout.robust or attempt.plan.upload_first or not attempt.seats[member].samples

    def _go_on_without(self, attempt: Attempt, member: MemberState, cause: str) -> None:
        """The reducers know whether its chunks had all come, and whether they can do without the rest."""
        del attempt.claimed[member]
        member.link.send(Abort(cause=cause[:1024], alone=True))
        if attempt.plan is None:
            attempt.ready.pop(member, None)
        elif (seat := attempt.seats[member]).samples:
            for each in dict.fromkeys([*attempt.plan.reducers_of(0), *attempt.plan.reducers_of(seat.group)]):
                if (reducer := attempt.seated(each.contact.id)) in attempt.members and reducer is not None:
                    reducer.link.send(Drop(attempt=attempt.number, peer=member.id))

    def abort(self, cause: str, culprit: MemberState | None = None, *, refuse: bool = False) -> None:
        """With `refuse`, the culprit must drop its contribution."""
        if (attempt := self._attempt) is None:
            return
        self._attempt = None
        self.timer.aborted(attempt)
        self._backlog = attempt.backlog_after(now(), culprit)
        if culprit is None:
            self._table.journal.note("retried", None, "", cause, now())
        else:
            self._table.note("retried", culprit, cause, now())
            cause = f"{short(culprit.id)}: {cause}"
        for member in attempt.members:
            member.link.send(Abort(cause=cause[:1024], discard=refuse and member is culprit))
        if refuse and culprit is not None:
            culprit.revise(samples=0, due=False)
        self._seating.review_soon()
        self._failures += 1
        if self._failures > 3:
            self._not_before = now() + backoff(self._failures, 0.02, 2.0)

    # For watchers

    def awaited(self) -> list[MemberState]:
        return self._attempt.awaited() if self._attempt else self.timer.awaited()

    def prospect(self, head: Head | None, spec: RunSpec | None) -> Prospect:
        eligible = self._table.eligible(head, now()) if head else []
        members = [member for member in eligible if not self._table.is_outlier(member, now())]
        phase: Phase = "gathering" if eligible else "paused"
        if self._attempt is not None:
            phase = "exchanging" if self._attempt.plan else "calling"
        return Prospect(
            phase=phase,
            samples=sum(member.samples for member in members),
            target=spec.target_samples if spec else 0,
            due=sum(member.due for member in members),
            min_peers=self._table.min_peers(),
        )

    # Decisions

    @property
    def seated(self) -> Collection[MemberState]:
        """Until there is a plan an untrusted member can lose its seat, or the plan would wait for it."""
        if (attempt := self._attempt) is None:
            return ()
        return attempt.members if attempt.plan else {member for member in attempt.members if member.trusted}

    @property
    def period(self) -> float:
        """About the seconds of the round under way, which may be far shorter than the last."""
        plan = self._attempt.plan if self._attempt else None
        return self._seating.gathering + plan.seconds if plan else self.timer.period

    def may_count(self, peer: str) -> bool:
        """Of one that has gone, even if it is back: its chunks may have come before."""
        attempt = self._attempt
        if attempt is None or attempt.plan is None or self._table.members.get(peer) in attempt.seats:
            return False
        seat = attempt.plan.seat_of(peer)
        return bool(seat and seat.samples)

    def overdue(self) -> list[MemberState]:
        return self._attempt.overdue(now()) if self._attempt else []

    def advance(self, head: Head, spec: RunSpec) -> bool:
        """Take whatever step is due. True if that was a commit."""
        if self._attempt and self._attempt.parent != head:
            self.abort("a longer history has appeared")
        attempt = self._attempt
        self._seating.prober.note_links_free(not (attempt or self.timer.awaited()))
        if attempt is None:
            self._collect(head, spec)
            return False
        if attempt.plan is None:
            for member in [member for member in attempt.members if member.left_out]:
                self._go_on_without(attempt, member, "it has lost its seat")
        self._pass_over_suspects(attempt)
        if attempt is self._attempt:
            self._stop_waiting(attempt)
        if attempt is not self._attempt or attempt.awaited():
            return False
        if attempt.plan is None:
            self._start(attempt, spec)
            return False
        return self._commit(attempt, attempt.plan, spec.target_samples)

    def _pass_over_suspects(self, attempt: Attempt) -> None:
        """They stay members, and count again once heard. One that `min_peers` needs is waited for."""
        if not (suspects := [m for m in attempt.members if m.suspected]) or not attempt.awaited():
            return
        others = self._table.eligible(attempt.parent, now())
        if sum(member.trains for member in others) < self._table.min_peers():
            return
        for member in suspects:
            # A reducer that has reported may yet hold results that it has not sent.
            if attempt.reduces(member) or not (member in attempt.done or self._can_lose(member)):
                self.abort("it is silent", member)
                return
            if member not in attempt.done:
                self._go_on_without(attempt, member, "it is silent")

    def _stop_waiting(self, attempt: Attempt) -> None:
        table, stragglers = self._table, attempt.stragglers(now()) or self._silent_in_a_crowd(attempt)
        if attempt.plan is None and len(attempt.members) - len(stragglers) < table.min_peers():
            stragglers = []
        waited_until = min(now(), attempt.answers_due()) if stragglers else now()
        for member in stragglers:
            member.stalled = True
            if member.trusted:
                table.bench(member, now())
            if attempt.plan is None and not attempt.backlog.excuses(member, now()):
                since = max(attempt.ready_at.values(), default=attempt.called_at)
                table.charge(member, max(waited_until - since, SPOILT_SECONDS), now())
            self._go_on_without(attempt, member, "it did not answer in time")
        if (plan := attempt.plan) is None:
            return
        if now() > attempt.started_at + 2 * (plan.seconds + plan.slack):
            self._retry_if_overdue(attempt, plan)
        elif now() >= self._retry_paid_at:
            self._retry_if_quicker(attempt, plan)

    def _retry_if_quicker(self, attempt: Attempt, plan: Plan) -> None:
        """A slow link may have had its seat only for want of others, who have come since."""
        seating, offers = self._seating, attempt.offers()
        uploads = (seconds for m, seconds in seating.unwanted.items() if m in offers and m in attempt.members)
        left = attempt.started_at + min(max(uploads, default=0.0), plan.seconds) - now()
        if left > 2 * seating.seconds_without + plan.slack and attempt.awaited():
            others = self._table.eligible(attempt.parent, now())
            if any(member.trains and member not in attempt.seats for member in others):
                # Or one that comes and goes could have an attempt given up in every round.
                self._retry_paid_at = now() + (now() - attempt.called_at) / DELAY_SHARE
                self.abort("peers on quicker links have come, and a new attempt will end sooner")

    def _retry_if_overdue(self, attempt: Attempt, plan: Plan) -> None:
        """Reducers wait for a contributor that the quorum needs, which a new attempt may not."""
        left = [member for member in attempt.offers() if member in attempt.members]
        if len(left) <= plan.quorum and not all(member.trusted for member in left):
            spare = [m for m in self._table.eligible(attempt.parent, now()) if m.due and m not in left]
            if len(left) + len(spare) > self._table.min_peers():
                self.abort("it is overdue, and a new attempt need not wait for the same peers")

    def _silent_in_a_crowd(self, attempt: Attempt) -> list[MemberState]:
        """Among hundreds, one has always just lost its line, and each round would wait out the slack."""
        if len(attempt.members) <= SMALL_RUN:
            return []
        if self._failures and attempt.called_at < attempt.backlog.until:  # aborted uploads hide heartbeats
            return []
        if attempt.plan is None:
            awaited = attempt.awaited()
        else:
            awaited = [m for m in attempt.members if m not in attempt.done and self._can_lose(m)]
        silent = [m for m in awaited if not m.trusted and self._seating.is_silent(m, attempt.slack / 2)]
        if with_lanes := {m for m in silent if attempt.plan and attempt.seats[m].reduces}:
            # To take a lane over in vain would cost more than the wait.
            spared = with_lanes.difference(attempt.volunteers_left())
            silent = [m for m in silent if m not in spared]
        few = len(silent) <= len(attempt.members) // SMALL_RUN  # or our own line is the cause
        return silent if few and (attempt.plan is not None or silent == awaited) else []

    def _collect(self, head: Head, spec: RunSpec) -> None:
        members, min_peers = self._table.eligible(head, now()), self._table.min_peers()
        counted, quorum = {member: member.samples for member in members}, 0
        if (layout := spec.layout_after(head.epoch)).robust:
            counted, quorum = self._robust.count(members, head, spec, now())
        due = sum(member.due for member in counted)
        enough = sum(counted.values()) >= max(spec.target_samples, 1) and due >= max(min_peers, quorum)
        self.timer.monitor.note_gathering(head, spec, counted, max(min_peers, quorum))
        if not enough or now() < self._not_before:
            send_tallies(counted, head, spec.target_samples, min_peers)
        elif not self.timer.holds_call() and not self._seating.prober.holds_call():
            self._number += 1
            most = cap([member.samples for member in counted if member.samples])
            batches = [
                (
                    samples if member.trusted else min(samples, most * weight_of(member)),
                    member.progress.batch_seconds,
                )
                for member, samples in counted.items()
                if member.progress
            ]
            grace = min(planner.grace(batches, now() - self.timer.began), MAX_GRACE)
            claimed = {member: max(member.samples, member.due) for member in counted}
            # A link on which no answer is ever in time must not keep the run from its only contributors.
            slack = self.timer.slack(counted) * 2 ** min(self._failures // 3, 5)
            # Whoever had the last result last begins its batch last, and would miss round after round.
            usual = [member.counted for member in counted if member.counted]
            extra = {
                member: min(planner.extra_grace(member.counted, usual, self.timer.period), grace)
                for member in counted
                if member.counted and not member.samples
            }
            self._attempt = Attempt(
                self._number,
                head,
                fragment=head.epoch % len(spec.layouts),
                layout=layout,
                claimed=claimed,
                called_at=now(),
                grace=grace,
                slack=slack,
                extra_grace=extra,
                backlog=self._backlog,
                due=frozenset(member for member in counted if member.due),
            )
            self._seating.prober.note_links_free(False)
            call = partial(Call, attempt=self._number, parent=head.id)
            plain = call(grace=grace)
            for member in counted:
                member.link.send(call(grace=grace + extra[member]) if member in extra else plain)

    def _start(self, attempt: Attempt, spec: RunSpec) -> None:
        table, offers = self._table, attempt.offers()
        self.timer.answered(attempt)
        trusted = sorted((m for m in attempt.members if m.trusted), key=lambda m: m not in offers)
        settings = (attempt.ready[member].hyperparameters for member in trusted)
        hyperparameters = next((values for values in settings if len(values) == spec.hyperparameters), None)
        short_of_samples = sum(offers.values()) < spec.target_samples or len(offers) < table.min_peers()
        granted = offers
        if attempt.layout.robust and not short_of_samples:
            granted = self._robust.granted(offers, now())
            # An offer far below its claim lowers the cap on all the others.
            short_of_samples = (
                not self._failures and sum(granted.values()) < CAPPED_SHARE * spec.target_samples
            )
        for member, ready in attempt.ready.items():
            if ready.samples < attempt.claimed[member] and (short_of_samples or not ready.samples):
                table.charge(member, max(now() - attempt.called_at, SPOILT_SECONDS), now())
        if short_of_samples:
            self.abort("too little is left for a round")
        elif hyperparameters is None or not can_vouch(attempt.members) or self._me not in table.members:
            self.abort("no trusted member could keep the result")
        else:
            self._volunteers.review(self._last, now())
            parties = self._parties(attempt, granted)
            given = self._seating.conditions(attempt.layout, len(offers), 1)
            upload_first = self.timer.loses_contributors and _can_upload_first(attempt, parties)
            arrangement = None
            # The coordinator is first, and its word as the reducer needs no second peer's.
            if (
                not upload_first
                and next(iter(parties.values())).may_reduce
                and next(iter(parties)).id == self._me
            ):
                reducers = sum(party.may_reduce for party in parties.values())
                arrangement = self._volunteers.arranger.arrange(
                    attempt.parent, parties, attempt.layout, given, reducers, now()
                )
            self._seating.gain = arrangement.gain if arrangement else 1.0
            if arrangement is None:  # a carrier must not be cut off for the work that it has been given
                guests = min(table.guests(now()), LOADERS)
                parties |= {
                    m: p._replace(guests=guests) for m, p in parties.items() if now() < m.carries_until
                }
            try:
                plan, attempt.slowest_link, attempt.guest_seconds = planner.plan(
                    attempt.parent,
                    list(parties.values()),
                    given,
                    min_peers=table.min_peers(),
                    upload_first=upload_first,
                    arrangement=arrangement,
                    download_seconds=self.timer.download_seconds,
                    attempt=attempt.number,
                    hyperparameters=hyperparameters,
                    slack=attempt.slack,
                    norm_limit=None
                    if any(m.trusted for m in granted)
                    else self._robust.norm_limit(attempt.fragment),
                )
            except ValueError:
                self.abort("the history cannot grow")
            else:
                self._send_plan(attempt, plan)

    def _parties(self, attempt: Attempt, granted: dict[MemberState, int]) -> dict[MemberState, planner.Party]:
        """All that the planner needs to know of the members. It changes nothing."""
        table = self._table
        listeners = {*attempt.members, *table.nearly_there(attempt.parent, now())}
        untrusted = [member for member in granted if not member.trusted]
        reducers = {
            member
            for member in table.members.values()
            if (member in attempt.ready or member.progress is None) and table.may_reduce(member, now())
            if member.id == self._me or all(other.reaches.get(member.id) for other in untrusted)
        } or {table.members[self._me]}
        others = [reducer.id for reducer in reducers if reducer.id != self._me]
        listeners = {m for m in listeners if m.trusted or all(m.reaches.get(other) for other in others)}
        members = [member for member in table.members.values() if member in listeners or member in reducers]
        speeds = self.timer.speeds.estimates([member.id for member in members])
        sample_weights = {member: attempt.ready[member].sample_weight for member in granted}
        if attempt.layout.robust:
            sample_weights = self._robust.sample_weights(granted, sample_weights, now())
        measured = [member.probed for member in granted if all(member.probed)]
        usual = Bandwidth(*map(median_high, zip(*measured or [UNMEASURED], strict=True)))
        if attempt.layout.adapts:
            usual = UNMEASURED  # a slow link gets a coarser codec, and no more time
        return {
            m: planner.Party(
                m.open_contact or m.join.contact,
                m.trusted,
                speed,
                _allowed_link(m, usual) if m in granted else m.bandwidth,
                granted.get(m, 0),
                m in listeners,
                m in reducers,
                m.downloads_awaited(attempt.parent),
                sample_weights.get(m, 1.0),
                m.join.key,
                is_silent=self._seating.is_silent(m, attempt.slack / 2),
            )
            for m, speed in zip(members, speeds, strict=True)
        }

    def _send_plan(self, attempt: Attempt, plan: Plan) -> None:
        attempt.phase = transition(ROUND, attempt.phase, RoundPhase.EXCHANGING)
        attempt.plan, attempt.started_at = plan, now()
        self.timer.monitor.note_plan(plan)
        attempt.seats = {self._table.members[seat.contact.id]: seat for seat in plan.seats}
        for member in (member for member in attempt.members if member not in attempt.seats):
            member.link.send(Abort(cause="it has no part in the plan", alone=True))
        attempt.claimed = {member: attempt.claimed.get(member, 0) for member in attempt.seats}
        attempt.fetching = {m for m in attempt.seats if m.progress and m.head != attempt.parent}
        attempt.welcome = WELCOME_ROUNDS * self.timer.period / (len(attempt.offers()) + 1)
        self._send_starts(attempt, plan)

    def _send_starts(self, attempt: Attempt, plan: Plan) -> None:
        table, duplicates = self._table, attempt.duplicates()
        lags, carriers = table.someone_lags(attempt.parent, now()), table.carriers(attempt.parent, now())
        if table.duty != "none" and len(plan.seats) > SMALL_RUN:
            attempt.excerpted = {member for member in attempt.members if not member.trusted}
        attempt.on_probation = self._volunteers.on_probation(attempt) if plan.volunteers_reduce else set()
        attempt.pace = self.timer.pacing.pace(plan, attempt.layout)
        whole = cache(partial(Start, plan=plan, pace=attempt.pace))  # packed once
        for member in attempt.members:
            start = partial(Start, plan=plan.excerpt(member.id)) if member in attempt.excerpted else whole
            if member.id == self._me and plan.volunteers_reduce:
                start = partial(Start, plan=plan, brief=self._volunteers.brief(attempt, plan))
            if member in attempt.on_probation:
                start = partial(start, on_probation=True)
            keep_log = lags and (member.trusted or member in carriers)
            member.link.send(start(keep_log=keep_log, duplicates=duplicates.get(member, 0)))

    def _commit(self, attempt: Attempt, planned: Plan, target: int) -> bool:
        table, digest = self._table, attempt.agreed_digest()
        for member, done in attempt.done.items():
            if member.trusted and attempt.seats[member].listens and done.digest != digest:
                table.bench(member, now())
        holders = (m for m, done in attempt.done.items() if done.digest == digest and m in attempt.members)
        if digest is None or not can_vouch(holders):
            self.abort(
                "members received different results"
                if digest is None
                else "no trusted member holds the result"
            )
            return False
        cuts = attempt.cuts()
        amended = tuple(attempt.amended_seat(member, each) for member, each in cuts.items())
        left = (
            planned.samples
            + sum(seat.samples for seat in amended)
            - sum(attempt.seats[m].samples for m in cuts)
        )
        # Among equals, a mean is of the whole target.
        exact = not attempt.layout.robust and all(member.trusted for member in attempt.seats)
        spoilt = left < max(target if exact else min(target, planned.samples) / 2, 1)
        for member, each in cuts.items():
            if not (seen := [cut for cut in each if cut.by is None]):
                continue  # a volunteer's word costs it nothing
            self._note_cut(attempt, member, seen)
            if spoilt:
                table.charge(member, max(now() - attempt.called_at, SPOILT_SECONDS), now())
            else:
                self.timer.note_cut(attempt, member, SPOILT_SECONDS)
        if spoilt:
            self.abort("too few of its samples are left")
            return False
        plan = planned.amended(amended)
        self._volunteers.review(self._last, now())  # for complaints that came after this plan
        self._attempt, self._last, self._failures = None, attempt, 0
        culprit = next((m for m in attempt.reroutes if m not in attempt.lacked and not cuts), None)
        self._backlog = attempt.backlog_after(now(), culprit) if attempt.reroutes else Backlog()
        granted = {member: seat.samples for member, seat in zip(attempt.seats, plan.seats, strict=True)}
        figures = pooled((granted.get(m, 0), ready.figures) for m, ready in attempt.ready.items())
        self._send_commits(attempt, plan, amended, digest, figures)
        table.committed(plan, plan.head_after(digest), now())
        self._volunteers.committed(attempt, plan, cuts, now())
        self.timer.committed(attempt, plan, digest, figures)
        reports = [done.evidence for member, done in attempt.done.items() if attempt.reduces(member)]
        if any(reports):
            claims = {member: samples for member, samples in attempt.claims().items() if granted[member]}
            if plan.volunteers_reduce:  # only what the audits have covered
                claims = {member: samples for member, samples in claims.items() if member.id in reports[0]}
            self._robust.judge(claims, reports, attempt.fragment, now())
        return True

    def _send_commits(
        self,
        attempt: Attempt,
        plan: Plan,
        amended: tuple[Seat, ...],
        digest: bytes,
        figures: dict[str, float],
    ) -> None:
        commit = partial(Commit, attempt=attempt.number, digest=digest, figures=figures)
        if self._table.duty != "none":
            statement = signatures.committed(plan.outline, digest, figures)
            commit = partial(commit, signature=self._signer.sign(statement))
        whole = commit(amended=amended)  # packed once
        for member in attempt.members:
            if amended and member in attempt.excerpted:
                member.link.send(commit(amended=plan.concerning(member.id, amended), whole=plan.summary))
            else:
                member.link.send(whole)
            member.commits_sent += 1

    def _note_cut(self, attempt: Attempt, member: MemberState, cuts: list[Cut]) -> None:
        if member in attempt.members:
            del attempt.claimed[member]
            member.stalled = True
            member.link.send(
                Abort(cause=cuts[0].cause, alone=True, discard=any(cut.bad_input for cut in cuts))
            )
        if any(cut.bad_input for cut in cuts):
            self._table.bench(member, now())
        if any(cut.late for cut in cuts):
            member.doubt(now())


def _allowed_link(member: MemberState, usual: Bandwidth) -> Bandwidth:
    """One whose poor probe is doubted, or that has had none, gets the time of a link like the others'."""
    if member.trusted:
        return member.probed
    hoped = (min(rate or inf, like / ALIKE) for rate, like in zip(member.bandwidth, usual, strict=True))
    return Bandwidth(*map(max, member.probed, hoped))


def _can_upload_first(attempt: Attempt, parties: dict[MemberState, planner.Party]) -> bool:
    """It takes a single reducer, which a run of equals should not be brought down to."""
    single = sum(party.may_reduce for party in parties.values()) == 1 or not all(m.trusted for m in parties)
    return single and not attempt.layout.robust and len(attempt.layout.phases) == 1
