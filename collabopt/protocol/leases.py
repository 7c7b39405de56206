"""The messages by which a run leases parts of its shared data.

The coordinator knows no data. To it a data set is an id and two numbers: each pass visits `shards` shards,
and each of those has up to `parts` parts. Visits are numbered on from pass to pass.
"""

from typing import Annotated, Literal

from pydantic import Field

from collabopt.protocol.records import Count, Record, Samples
from collabopt.protocol.rows import Hex

MAX_HELD = 4
"""The leases that one member may have at a time."""

Amount = Annotated[int, Field(ge=1, le=1 << 40)]


class Usage(Record):
    """How far a member has got with a lease."""

    serial: Count
    used: Samples
    """The samples that it has trained on, as of its last commit."""
    size: Samples | None = None
    """All that the lease has, once they have been read."""
    ends_shard: bool = False


class WantLease(Record):
    """Any lease of the member's that is not in `held` is taken back."""

    type: Literal["want_lease"] = "want_lease"
    data: Hex
    shards: Annotated[int, Field(ge=1, le=1 << 24)]
    parts: Amount
    wanted: Annotated[int, Field(ge=0, le=1 << 40)]
    """Parts. A member that leaves wants none, and only says how far it has got."""
    least: Amount = 1
    """So many are granted even as a pass nears its end, when leases shrink."""
    fragments: Amount = 1
    """How many rounds credit each sample."""
    held: Annotated[tuple[Usage, ...], Field(max_length=MAX_HELD)] = ()
    epoch: Count = 0
    """Of the last commit that `held` takes in."""
    ahead: Samples = 0
    """The samples that it has given as used before a commit held them, to make room for another lease."""


class Lease(Record):
    """The parts from `start` up to `stop` of one visit, but for the first `skip` of their samples."""

    type: Literal["lease"] = "lease"
    serial: Count = 0
    visit: Count = 0
    start: Count = 0
    stop: Count = 0
    skip: Count = 0
    lost: Annotated[tuple[Count, ...], Field(max_length=MAX_HELD)] = ()
    """Those in `held` that are no longer the member's, since it was away."""
