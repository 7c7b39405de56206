"""The times that several parts of the protocol must agree on, in seconds."""

TICK = 0.5
"""Between heartbeats on a quiet link."""
CROWD_TICK = 1.0
"""The same, to and from an untrusted member of a large run."""
SILENCE = 5.0
"""Without a byte, after which a peer counts as gone."""
QUICK_TICK, QUICK_SILENCE = 0.25, 1.5
"""The heartbeat and the silence, among trusted members whose links are quick and have been steady."""
LONGEST_SILENCE = 15.0
"""The silence, on a link that has stalled before."""
SUSPICION = 1.0
"""Without a byte on a quick link, after which rounds go on without a member, though it has not gone."""
TRUSTED_SLACK = 10.0
"""How much later than an untrusted member a trusted one may be. It may have to gather a sharded model."""
PATIENCE = 60.0
"""For which heartbeats excuse a peer from sending what it owes."""
RECENT_ROUNDS, RECENT_SECONDS = 3, 2.0
"""A member that is no further behind than either is nearly there."""
