"""A simulated swarm, and the faults that can befall it. Everything follows from one seed.

with World(seed=1) as world:
    first, second, third = world.start(3)
    crash = world.after(first, "commit", world.kill)
    world.train(rounds=3)
    assert crash.fired
"""

import logging
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from itertools import count, pairwise, product
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from collabopt.protocol.framing import MAGIC, Kind
from tests.sim.directory import Directory
from tests.sim.loop import Timeline, Violation
from tests.sim.network import Internet
from tests.sim.node import Node
from tests.sim.recipe import Recipe
from tests.sim.referee import Referee

STEP = 0.1
HICCUP = 3.0
"""A shorter freeze is no silence, and excuses no split."""

# Where each limit that a tiny model would never reach is read.
LIMITS = {
    "chunk": ["protocol.spec.MIN_CHUNK"],
    "snapshot_chunk": ["swarm.replica.SNAPSHOT_CHUNK", "swarm.sync.download.SNAPSHOT_CHUNK"],
    "opening_bytes": ["swarm.allreduce.mesh.OPENING_BYTES"],
    "slowest_carrier": ["swarm.sync.pull.SLOWEST_CARRIER"],
    "one_donor_values": ["swarm.sync.download.ONE_DONOR_VALUES"],
    "spare_bytes": ["swarm.history.SPARE_BYTES"],
    "catch_up": ["swarm.history.CATCH_UP_BYTES", "swarm.history.CATCH_UP_BYTES_A_VALUE"],
    "backlog_bytes": ["optim.engine.replica.BACKLOG_BYTES"],
    "worthwhile": ["swarm.coordinator.groups.WORTHWHILE"],
    "audit_epochs": ["optim.engine.core.SMALL_AUDIT_EPOCHS"],
}


class Frame(NamedTuple):
    at: float
    sender: str
    receiver: str
    name: str
    """A message's type, or "data", "ping" or "preamble"."""
    size: int


@dataclass
class Trigger:
    sender: Node | None
    action: object
    skip: int
    times: float
    fired: int = 0
    fired_at: float | None = None


def frame_name(parts):
    if parts[0].startswith(MAGIC):
        return "preamble"
    if parts[0][0] != Kind.MESSAGE:
        return Kind(parts[0][0]).name.lower()
    body = parts[1]  # a map whose first key is "type", and then a short string
    return body[7 : 7 + (body[6] & 31)].decode()


class World(logging.Handler):
    def __init__(self, seed=0, recipe=None, *, verbose=False, errors_expected=False, duty="none", **limits):
        super().__init__()
        self.duty = duty
        self.random, self.recipe = Random(seed), recipe or Recipe()
        self.timeline = Timeline()
        self.internet = Internet(self.timeline, self.random)
        self.internet.tap = self._tap
        self.directory = Directory(self.internet, delay=0.1)
        self.referee = Referee(self)
        self.nodes, self.frames, self.warnings = {}, [], []
        self.errors_expected, self._verbose, self._limits = errors_expected, verbose, limits
        self._triggers, self._everyone = {}, []
        self._names = (f"{letter}{number or ''}" for number in count() for letter in "abcdefghijklmnop")

    def __enter__(self):
        self._exits = ExitStack()
        for name, value in self._limits.items():
            for place in LIMITS[name]:
                self._exits.enter_context(patch(f"collabopt.{place}", value))
        logger = logging.getLogger("collabopt")
        self._exits.enter_context(patch.multiple(logger, handlers=[self], propagate=False))
        self._exits.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.DEBUG if self._verbose else logging.WARNING)
        return self

    def __exit__(self, *_):
        with self._exits:
            self._triggers, self._verbose = {}, False
            for node in self._everyone:
                node.host.stop("unplugged")
                node.loop.end()

    # What happens

    @property
    def now(self):
        return self.timeline.now

    @property
    def live(self):
        return [node for node in self.nodes.values() if node.alive and node.error is None]

    @property
    def trainers(self):
        return [node for node in self.live if node.engine]

    @property
    def commits(self):
        return list(self.referee.commits.values())

    @property
    def coordinator(self):
        """The one that most members follow."""
        leaders = Counter(node.roster[0] for node in self.live if node.roster)
        return self.nodes[leaders.most_common(1)[0][0]] if leaders else None

    def sent(self, name, *, by=None, to=None, since=0.0):
        return [
            frame
            for frame in self.frames
            if frame.name == name and frame.at >= since
            if (by is None or frame.sender == by.name) and (to is None or frame.receiver == to.name)
        ]

    def longest_pause(self, since):
        """Between two commits, or between the last and now."""
        times = [since, *(commit.at for commit in self.commits if commit.at > since), self.now]
        return max(later - earlier for earlier, later in pairwise(times))

    def warned(self, words):
        """The names of the peers that have."""
        return {name for name, message in self.warnings if words in message}

    def fingerprint(self):
        return sha256(repr((self.frames, list(self.referee.commits))).encode()).hexdigest()

    def note(self, what):
        if self._verbose:
            print(f"{self.now:9.3f}  {what}")

    def emit(self, record):
        name = self.timeline.running and self.timeline.running.name
        self.note(f"{name}: {record.getMessage()}")
        if record.levelno >= logging.ERROR:
            self.timeline.fail(f"{name}: {record.getMessage()}", record.exc_info and record.exc_info[1])
        elif record.levelno >= logging.WARNING:
            self.warnings.append((name, record.getMessage()))

    def _tap(self, stream, parts):
        name, sender = frame_name(parts), stream.host.id
        if name == "probe":
            stream.probes = stream.far.probes = True
        name = "probe" if stream.probes and name == "data" else name
        self.frames.append(Frame(self.timeline.now, sender, stream.remote, name, sum(map(len, parts))))
        if self._verbose and name not in ("ping", "preamble"):
            self.note(f"    {sender} > {stream.remote} {name}")
        for trigger in self._triggers.get(name, ()):
            if trigger.fired < trigger.times and (trigger.sender is None or trigger.sender.name == sender):
                trigger.skip -= 1
                if trigger.skip < 0:
                    trigger.fired, trigger.fired_at = trigger.fired + 1, self.now
                    trigger.action(stream, parts)
                    return
        stream.transmit(parts)

    # Letting time pass

    def run(self, seconds):
        self.timeline.run(seconds)

    def until(self, condition, within=120.0):
        """Returns how long it took."""
        began = self.now
        while not condition():
            if self.now - began > within:
                heads = {node: (node.engine and node.head.epoch, node.roster) for node in self.live}
                raise Violation(f"at {self.now:.3f} s: still waiting after {within} s, with {heads}")
            self.run(STEP)
        return self.now - began

    def train(self, rounds=1, within=120.0):
        """Until there is one group, and all its trainers have had a seat in that many new rounds."""
        since = self.now

        def whole():
            live, trainers = self.live, self.trainers
            head = trainers[0].head
            if any(len(n.roster) != len(live) for n in live) or any(n.head != head for n in trainers):
                return False
            for _ in range(rounds):
                commit = self.referee.commits.get(head.id)
                if (
                    commit is None
                    or commit.at <= since
                    or not all(commit.plan.seat_of(n.name) for n in trainers)
                ):
                    return False
                head = commit.plan.parent
            return True

        return self.until(whole, within)

    # Peers

    def add(self, name=None, **options):
        if options.get("reach", "open") != "open" and not self._has_meeting_point():
            self.referee.splits_excused = True
        node = Node(self, name or next(self._names), **options)
        self.note(f"START {node} {options}")
        self.nodes[node.name] = node
        self._everyone.append(node)
        return node

    def add_needed(self, **options):
        """A peer whose `min_peers` counts everyone, so that it has a seat however slow its link."""
        node = self.add(**options)
        node.engine.replica.min_peers = len(self.trainers)
        return node

    def start(self, peers, **options):
        """A swarm that has trained one round. Its first peer coordinates."""
        nodes = [self.add(**options)]
        self.until(lambda: nodes[0].roster)
        nodes += [self.add(**options) for _ in range(peers - 1)]
        self.train()
        return nodes

    def restart(self, node, *, moved=False):
        """A new process with the same key and no state, at the same address unless it has `moved`."""
        return self.add(node.name, **node.options | {"address": None if moved else node.host.address})

    def _has_meeting_point(self):
        rosters = [node.roster for node in self.live if node.roster]
        known = [node for node in self.live if all(node.name in roster for roster in rosters) and node.roster]
        return any(node.host.reach == "open" for node in known)

    def _gone(self, node, how):
        self.note(f"{how.upper()} {node}")
        if any(other.host.reach != "open" for other in self.live) and not self._has_meeting_point():
            self.referee.splits_excused = True

    # Faults

    def kill(self, node):
        node.die("killed")
        self._gone(node, "kill")

    def unplug(self, node):
        node.die("unplugged")
        self._gone(node, "unplug")

    def leave(self, node):
        node.leave()
        self._gone(node, "leave")

    def freeze(self, node, seconds, *, lid=False):
        """As SIGSTOP does. Under a closed `lid`, the network and the monotonic clock stop too."""
        if node.loop.frozen:
            return
        self.note(f"FREEZE {node} for {seconds:.2f} s{', lid closed' * lid}")
        self.referee.splits_excused |= seconds > HICCUP
        node.loop.frozen = True
        self.timeline.call_later(seconds, node.loop.thaw, seconds if lid else 0.0)
        if lid:
            self._block(_both_ways([node], [n for n in self.nodes.values() if n is not node]), seconds)

    def partition(self, side, other_side, seconds, *, one_way=False):
        self.note(f"PARTITION {side} {'>' if one_way else '|'} {other_side} for {seconds:.2f} s")
        self.referee.splits_excused = True
        self._block(_paths(side, other_side) if one_way else _both_ways(side, other_side), seconds)

    def _block(self, paths, seconds):
        self.internet.block(paths)
        self.timeline.call_later(seconds, self.internet.unblock, paths)

    def cut(self, node, other):
        self.note(f"CUT {node} from {other}")
        node.host.reset(other.name)

    def wipe_directory(self):
        self.note("WIPE the directory")
        self.referee.splits_excused = True
        self.directory.wipe()

    def instead_of(self, sender, name, action, *, skip=0, times=1):
        """Call `action(stream, parts)` in place of sending a frame of that name. With no sender, anyone's."""
        trigger = Trigger(sender, action, skip, times)
        self._triggers.setdefault(name, []).append(trigger)
        return trigger

    def after(self, sender, name, fault, **when):
        """Call `fault(sender)` as soon as such a frame has left it."""

        def action(stream, parts):
            stream.transmit(parts)
            fault(self.nodes[stream.host.id])

        return self.instead_of(sender, name, action, **when)

    def disarm(self):
        self._triggers = {}


def _paths(senders, receivers):
    return [(a.name, b.name) for a, b in product(senders, receivers)]


def _both_ways(side, other_side):
    return _paths(side, other_side) + _paths(other_side, side)
