"""Every message of the wire format. A stream's first message says what the stream is for."""

from typing import Annotated, Literal

from pydantic import Field

from collabopt.protocol.contact import Contact, PeerId
from collabopt.protocol.credentials import MAX_RUN_FILE_BYTES, Denial, Proof, Revocations, Signature, Terms
from collabopt.protocol.leases import Lease, WantLease
from collabopt.protocol.news import (
    MAX_CAUSE,
    Figures,
    Health,
    Means,
    MemberNews,
    Profile,
    Prospect,
    RoundNews,
)
from collabopt.protocol.records import (
    MAX_LANES,
    MAX_MEMBERS,
    MAX_SECONDS,
    Count,
    Digest,
    Head,
    Hyperparameters,
    Key,
    Plan,
    Record,
    Samples,
    SampleWeight,
    Seat,
    Seconds,
    Whole,
)
from collabopt.protocol.rows import MAX_EVIDENCE, MAX_GAPS, PAGE_ROWS, Rows, Time
from collabopt.protocol.spec import MAX_PIECES, RunSpec, Text

MAX_NEWS = 256
MAX_PROBE_BYTES = 2 << 20

Rate = Annotated[float, Field(gt=0, le=1e13)]
Square = Annotated[float, Field(ge=0, le=1e100)]
Level = Annotated[float, Field(ge=0, le=1e39)]
Standing = Literal["holding", "idle", "founding", "joining"]
Duty = Literal["none", "carry", "reduce"]
"""The most that a run asks of volunteers who accept connections."""
Lane = Annotated[int, Field(ge=0, lt=MAX_LANES)]
MAX_CARRIERS = 32
MAX_SUSPECTS = 2
Donors = Annotated[tuple[Contact, ...], Field(fail_fast=True, max_length=8)]


# In an owned run, before anything else


class Hello(Record):
    """Both sides send it, straight after the preamble."""

    type: Literal["hello"] = "hello"
    terms: Terms | None
    """None from a peer that has yet to fetch the run file."""
    proof: Proof | None
    revocations: Count
    """The number of the sender's list."""


class Verdict(Record):
    """The answer to a `Hello`, with the sender's revocations if they are the newer."""

    type: Literal["verdict"] = "verdict"
    denial: Denial | None
    revocations: Revocations | None


class WantRunFile(Record):
    type: Literal["want_run_file"] = "want_run_file"


class SignedRunFile(Record):
    type: Literal["run_file"] = "run_file"
    terms: Terms
    content: Annotated[bytes, Field(max_length=MAX_RUN_FILE_BYTES)]


# Finding the coordinator


class Ask(Record):
    """Who coordinates? A peer that is looking too keeps a junior asker waiting until it knows."""

    type: Literal["ask"] = "ask"
    contact: Contact
    seniority: Count
    lost: PeerId | None
    """The coordinator that the asker no longer hears. Only fresh word from it makes it an answer."""
    leading: bool
    """The asker coordinates a group of its own, and looks for others to merge with."""


class Answer(Record):
    type: Literal["answer"] = "answer"
    coordinator: Contact | None
    alone: bool = True
    spec: Digest | None = None
    asker_dialable: bool = True
    stranded: Count = 0
    """The untrusted peers that reach the answerer, and lately could not reach its coordinator."""


# The control stream, from a member


class Audit(Record):
    """The digest of a replica's state at one commit."""

    head: Head
    digest: Digest


class Progress(Record):
    """Where a member stands. Each one replaces the last."""

    type: Literal["progress"] = "progress"
    commits_seen: Count
    """Commits received on this stream: a report that crossed one on the wire is out of date."""
    head: Head
    standing: Standing
    """A founding or joining member has no history yet. An idle one has stopped following it."""
    samples: Samples = 0
    due: bool = False
    """Whether it counts towards `min_peers` for calling the round."""
    batch_samples: Samples = 0
    batch_seconds: Seconds = 0.0
    audit: Audit | None = None
    backlogged: bool = False
    """From a trusted peer: its model is so far behind that it might have to drop further commits."""


class Join(Record):
    """Opens a control stream. An assistant has no spec and no progress."""

    type: Literal["join"] = "join"
    contact: Contact
    incarnation: Count
    """Tells a member that reconnects from another process with the same key."""
    spec: RunSpec | None
    min_peers: Annotated[int, Field(ge=1, le=MAX_MEMBERS)]
    progress: Progress | None
    profile: Profile = Profile()
    key: Key = b""
    duty: Duty = "none"


class Ready(Record):
    type: Literal["ready"] = "ready"
    attempt: Count
    samples: Samples
    hyperparameters: Hyperparameters
    figures: Means = Field(default_factory=dict)
    sample_weight: SampleWeight = 1.0
    fingerprint: Digest | None = None
    """Of the gradient of the member's very first batch."""


class Evidence(Record):
    """What a robust reducer saw of one contribution. Each is a sum over its chunks, so reports add up."""

    sent: Square
    """The squared norm."""
    kept: Square
    """The same, after clipping."""
    agreement: Annotated[float, Field(ge=-1e100, le=1e100)]
    """The inner product with the mean of the others', all clipped."""


class Cut(Record):
    """A reducer went on without a contributor, for these chunks: the rest of its share."""

    peer: PeerId
    start: Count
    stop: Count
    cause: Annotated[str, Field(max_length=MAX_CAUSE)]
    late: bool = False
    bad_input: bool = False
    by: PeerId | None = None
    """The volunteer on whose word it rests, if no trusted reducer saw it."""


class Sealed(Record):
    """In a round in groups, before each chunk of the result: the trusted reducer's signature over it."""

    type: Literal["sealed"] = "sealed"
    signature: Signature
    carrier: Signature | None = None
    """A volunteer's, over what it passes on."""


class Complaint(Record):
    """A member has to leave the volunteer that reduces one of its lanes, or a volunteer its lane."""

    type: Literal["complaint"] = "complaint"
    attempt: Count
    lane: Lane
    chunk: Count
    received: tuple[Digest, Sealed] | None = None
    """The chunk that was not the trusted reducer's, if that is why."""
    lacks: PeerId | None = None
    """From a volunteer: the contributor that it cannot go on without."""
    of: PeerId | None = None
    """From the trusted reducer: the member that has come to it for that lane, whether or not it says so."""
    receipt: Signature | None = None
    """The volunteer's, for a chunk that it has then left out."""


class Done(Record):
    type: Literal["done"] = "done"
    attempt: Count
    digest: Digest | None
    rates: Annotated[dict[PeerId, Rate], Field(max_length=MAX_MEMBERS)]
    """Bytes a second at which each contributor's opening burst reached this reducer."""
    evidence: Annotated[dict[PeerId, Evidence], Field(max_length=MAX_MEMBERS)] = Field(default_factory=dict)
    lag: Seconds = 0.0
    """In groups, how much later the last lane ended than a typical one."""
    cuts: Annotated[tuple[Cut, ...], Field(fail_fast=True, max_length=MAX_MEMBERS * (MAX_LANES + 1))] = ()
    held: Annotated[dict[PeerId, Seconds], Field(max_length=MAX_MEMBERS)] = Field(default_factory=dict)
    """How long this reducer waited for each contributor while most of the others were ahead.

    From a listener of a carried round, how long its last lane alone went on beyond the commit and the plan.
    """


class Reroute(Record):
    """The trusted reducer takes a volunteer's lane over. The coordinator passes that on to the group."""

    type: Literal["reroute"] = "reroute"
    attempt: Count
    reducer: PeerId
    fault: Literal["failed", "evaded", "lied"]
    """The second is a failure with an audit unanswered."""
    cause: Annotated[str, Field(max_length=MAX_CAUSE)]
    evidence: Annotated[str, Field(max_length=MAX_EVIDENCE // 2)] = ""
    withheld: bool = False
    """It owed a result, and its stream brought only heartbeats."""


class Reach(Record):
    """Whether an untrusted member can connect to a trusted one."""

    type: Literal["reach"] = "reach"
    peer: PeerId
    reached: bool


class Failed(Record):
    type: Literal["failed"] = "failed"
    attempt: Count
    culprit: PeerId | None
    bad_input: bool
    cause: Text
    late: bool = False


# The control stream, from the coordinator


class Roster(Record):
    """The members by seniority, which is the order of succession. The first one is the welcome."""

    type: Literal["roster"] = "roster"
    members: Annotated[tuple[Contact, ...], Field(fail_fast=True, max_length=MAX_MEMBERS)]
    trainers: Count
    spec: RunSpec | None = None
    """For an assistant, which has none of its own."""
    untrusted: Annotated[tuple[PeerId, ...], Field(fail_fast=True, max_length=MAX_MEMBERS)] = ()
    paused: bool = False
    """In an owned run: no trusted member could keep the next commit, so no round is called."""
    quick: bool = False
    """The trusted members' links are quick, so a short silence shows that one has gone."""
    duty: Duty = "none"
    whole: bool = True
    """Otherwise it lists no untrusted member."""


class Refusal(Record):
    type: Literal["refusal"] = "refusal"
    cause: Literal["not_leading", "full", "mismatch", "identity", "seats", "busy", "banned"]
    spec: RunSpec | None = None


class Sync(Record):
    """The run stands at `head`, which the donors hold. With no head, nobody holds the run."""

    type: Literal["sync"] = "sync"
    head: Head | None
    donors: Donors
    overrules: Head | None = None
    """Your own head, which is further on but has no trusted peer behind it."""
    carriers: Annotated[tuple[Contact, ...], Field(fail_fast=True, max_length=MAX_CARRIERS)] = ()
    """Volunteers that pass on the state and the commits, so that the donors send each only once."""
    keys: Annotated[tuple[Key, ...], Field(fail_fast=True, max_length=9)] = ()
    """The coordinator's and the donors'. What a carrier gives must be signed with one."""


class Resync(Record):
    """Your state has drifted from the donors', at the same commit: take theirs."""

    type: Literal["resync"] = "resync"
    donors: Donors


class Tally(Record):
    """What the other members hold for the round after `epoch`. Sent when the target is near."""

    type: Literal["tally"] = "tally"
    epoch: Count
    samples: Count
    due: Count
    min_peers: Count


class Call(Record):
    type: Literal["call"] = "call"
    attempt: Count
    parent: Digest
    grace: Seconds


class Brief(Record):
    """What only the trusted reducer of a round in groups is told."""

    suspects: Annotated[tuple[PeerId, ...], Field(fail_fast=True, max_length=MAX_SUSPECTS)]
    """Volunteers that it audits in this round for certain."""
    lane_seconds: Seconds
    """What its link would need for a whole lane that it took over."""


class Start(Record):
    type: Literal["start"] = "start"
    plan: Plan
    keep_log: bool
    """Someone is catching up, and will want the recent commits."""
    duplicates: Count = 0
    """How many other members have the receiver's `fingerprint`."""
    brief: Brief | None = None
    on_probation: bool = False
    """You have a strike or a dispute, so you must account for your lane: see `Receipt` and `Working`."""
    pace: Annotated[float, Field(ge=1e-9, le=MAX_SECONDS)] | None = None
    """Send a chunk for each that arrives, which should be once in about so many seconds."""


class Commit(Record):
    type: Literal["commit"] = "commit"
    attempt: Count
    digest: Digest
    figures: Figures = Field(default_factory=dict)
    amended: Annotated[tuple[Seat, ...], Field(fail_fast=True, max_length=MAX_MEMBERS)] = ()
    """The seats of the contributors that were cut off."""
    whole: Whole | None = None
    """For a member that holds an excerpt of the plan."""
    signature: Signature | None = None
    """Where volunteers carry, the coordinator's, which they pass on with the commit."""


class Delivered(Record):
    """Most members have the result, so if a lane of yours is late, its volunteer is the cause."""

    type: Literal["delivered"] = "delivered"
    attempt: Count


class Drop(Record):
    """To the reducers: expect nothing more from this contributor."""

    type: Literal["drop"] = "drop"
    attempt: Count
    peer: PeerId


class Abort(Record):
    type: Literal["abort"] = "abort"
    cause: Text
    discard: bool = False
    """Your contribution was refused: do not offer it again."""
    alone: bool = False
    """The attempt goes on without you."""


class Excluded(Record):
    """You have no seat for now."""

    type: Literal["excluded"] = "excluded"
    kind: Literal["outlier", "delay", "link", "reducing"]
    cause: Text
    follows: bool = True
    """Otherwise you are sent no commits either, until the next `Sync`."""


class Ranked(Record):
    """Now and then: your credit in the run's record, over all your visits, and your place by it."""

    type: Literal["ranked"] = "ranked"
    samples: Count
    rank: Count
    helpers: Count
    notice: Annotated[str, Field(max_length=MAX_CAUSE)] = ""
    """Why your work does not count just now."""


class Noted(Record):
    """To trusted members: new events and names for their records."""

    type: Literal["noted"] = "noted"
    rows: Rows
    filled: bool = False
    """The coordinator has learnt of rounds that it lacked."""


class Bye(Record):
    """A member that leaves of its own accord sends it too, with no successor."""

    type: Literal["bye"] = "bye"
    successor: Contact | None


# Data streams


class Part(Record):
    """From a member to a reducer: my chunks of this phase follow, and I await your results."""

    type: Literal["part"] = "part"
    plan: Digest
    phase: Count
    lane: Lane | None = None
    of_group: bool = False
    """The chunks are a group's results, from the volunteer that reduces this lane."""


STANDBY = Part(plan=bytes(16), phase=0)
"""From a member to its coordinator: this stream is for the parts of plans to come."""


class Resume(Record):
    """Opens a lane at the trusted reducer. Each side names the first chunk that it wants."""

    type: Literal["resume"] = "resume"
    chunk: Count


class Signed(Record):
    """In a lane, before each of a contributor's chunks."""

    type: Literal["signed"] = "signed"
    signature: Signature


class Receipt(Record):
    """From a volunteer on probation, for each chunk that it takes. It may then not leave that one out."""

    type: Literal["receipt"] = "receipt"
    chunk: Count
    signature: Signature


class Working(Record):
    """From a volunteer on probation to the trusted reducer, after each heartbeat until its last result."""

    type: Literal["working"] = "working"


class Reduced(Record):
    """From a volunteer to the trusted reducer, before each chunk of its group's result."""

    type: Literal["reduced"] = "reduced"
    absent: Annotated[tuple[Count, ...], Field(fail_fast=True, max_length=MAX_MEMBERS)]
    """The places, among the group's contributors, of those that it went without."""
    inputs: Digest
    signature: Signature


class Show(Record):
    """An audit. The volunteer repeats it, and for each input to that chunk sends `Shown` and those pieces."""

    type: Literal["show"] = "show"
    chunk: Count
    pieces: Annotated[tuple[Count, ...], Field(fail_fast=True, min_length=1, max_length=MAX_PIECES)]


class Shown(Record):
    """All that a contributor has signed of one chunk."""

    type: Literal["shown"] = "shown"
    digests: Annotated[tuple[Digest, ...], Field(fail_fast=True, max_length=MAX_PIECES)]
    """Of each piece."""
    magnitude: Level
    signature: Signature


class Magnitude(Record):
    """In a robust run, before a contributor's chunks: the root mean square of its whole vector."""

    type: Literal["magnitude"] = "magnitude"
    value: Level


class Probe(Record):
    """From the coordinator, which times it: data of `down` bytes follows, and you answer with `up` bytes."""

    type: Literal["probe"] = "probe"
    down: Annotated[int, Field(ge=0, le=MAX_PROBE_BYTES)]
    up: Annotated[int, Field(ge=0, le=MAX_PROBE_BYTES)]


# State streams


class Bridge(Record):
    """To the coordinator: pass the rest of this stream on to a member that I cannot dial."""

    type: Literal["bridge"] = "bridge"
    to: PeerId


class Pin(Record):
    """Keep a snapshot for as long as this stream is open, and describe it."""

    type: Literal["pin"] = "pin"
    head: Head | None = None
    """From a carrier: the snapshot that a newcomer has pinned, or none at all."""


class Manifest(Record):
    type: Literal["manifest"] = "manifest"
    head: Head
    header: bytes
    digests: Annotated[tuple[Digest, ...], Field(fail_fast=True)]
    signature: Signature | None = None
    """Where volunteers carry, the donor's."""


class Want(Record):
    type: Literal["want"] = "want"
    index: Count


class Fetch(Record):
    """Send the commits that follow this head. A carrier sends the chunks that I `Want` of the first."""

    type: Literal["fetch"] = "fetch"
    after: Head
    bare: bool = False
    """With each result's digests in place of its chunks. A carrier too then sends the commits."""


class Carry(Record):
    """To a volunteer: pass on the chunks that I `Want` of this donor's snapshot."""

    type: Literal["carry"] = "carry"
    donor: PeerId
    head: Head | None
    """With none, send the `Manifest` of the newest that you hold."""


class Logged(Record):
    """One commit. The chunks of its result follow."""

    type: Literal["logged"] = "logged"
    plan: Plan
    digest: Digest
    figures: Figures = Field(default_factory=dict)
    chunks: Annotated[tuple[Digest, ...], Field(fail_fast=True)] = ()
    signature: Signature | None = None


class LogEnd(Record):
    type: Literal["log_end"] = "log_end"
    outcome: Literal["complete", "trimmed", "forked"]


# The run's record


class Compare(Record):
    """Between a trusted member and its coordinator. Each side then sends the pages that the other lacks."""

    type: Literal["compare"] = "compare"
    notes: Digest
    """Of the sender's events and names."""
    head: Head | None = None
    """The run's, from the coordinator."""
    gaps: Annotated[tuple[tuple[Count, Count], ...], Field(fail_fast=True, max_length=MAX_GAPS)] = ()
    """Between which epochs the sender knows no plan of that history."""


class Page(Record):
    """Rows of a record. Between trusted peers, an empty one is the last."""

    type: Literal["page"] = "page"
    rows: Rows = ()
    dropped: Annotated[
        tuple[Annotated[str, Field(max_length=160)], ...], Field(fail_fast=True, max_length=PAGE_ROWS)
    ] = ()
    """For a watcher: the keys of rows that are no more."""


# A watcher's stream


class Look(Record):
    """The coordinator sends any `Page`s and a `View`, and another member an `Answer` that names it."""

    type: Literal["look"] = "look"


class View(Record):
    type: Literal["view"] = "view"
    term: Count
    """Tells this coordinator's serial numbers and clock from another's."""
    at: Count
    head: Head | None
    prospect: Prospect
    health: Health = Health()
    fragments: Annotated[int, Field(ge=1, le=1024)] = 1
    """They take turns, and the round of each counts the same samples again."""
    members: Annotated[tuple[MemberNews, ...], Field(fail_fast=True, max_length=MAX_MEMBERS)]
    """The coordinator is first."""
    expected: Annotated[tuple[PeerId, ...], Field(fail_fast=True, max_length=MAX_MEMBERS)]
    """The last coordinator's members that have yet to come over."""
    rounds: Annotated[tuple[RoundNews, ...], Field(fail_fast=True, max_length=MAX_NEWS)]
    """Those that this stream has not yet carried."""
    clock: Time = 0.0
    """The coordinator's wall clock."""
    record: Page = Page()
    """The last of the changes that bring the watcher's rows up to `head`."""

    @property
    def last_serial(self) -> int:
        return max([0, *(each.serial for each in self.rounds)])


Message = (
    Hello
    | Verdict
    | WantRunFile
    | SignedRunFile
    | Ask
    | Answer
    | Join
    | Progress
    | Ready
    | Done
    | Complaint
    | Reroute
    | Reach
    | Failed
    | Roster
    | Refusal
    | Sync
    | Resync
    | Tally
    | Call
    | Start
    | Commit
    | Delivered
    | Drop
    | Abort
    | Excluded
    | Ranked
    | Noted
    | Bye
    | Part
    | Resume
    | Signed
    | Receipt
    | Working
    | Reduced
    | Show
    | Shown
    | Sealed
    | Magnitude
    | Probe
    | Bridge
    | Pin
    | Manifest
    | Want
    | Fetch
    | Carry
    | Logged
    | LogEnd
    | Compare
    | Page
    | WantLease
    | Lease
    | Look
    | View
)
