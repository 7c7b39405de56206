"""A simulated run that has an owner, and storms in one."""

import time
from dataclasses import replace
from random import Random
from unittest.mock import patch

from collabopt.admission import Charter, Gate, OwnerKey, RevocationList, Token
from collabopt.admission.keys import KEY_BYTES, is_signed
from collabopt.protocol.framing import HEADER, Kind, parse_message
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.environment import Environment
from tests.sim.recipe import RUN_ID
from tests.sim.seeds import Storm, draw_limits, draw_recipe
from tests.sim.world import World, frame_name

RUN_FILE = b"task: simulated\n"
DAY = 86_400
LEADERS_ONLY = {"answer", "roster", "sync", "resync", "call", "start", "commit", "abort"}
SIGNED_BY_LEADERS = {
    "manifest": signatures.pinned,
    "logged": lambda logged: signatures.committed(logged.plan, logged.digest, logged.figures),
}
"""Others may pass these on. With each, what is signed."""


class Shameless(Gate):
    """The gate of a peer that does not bow out when its own credentials are bad."""

    def own_fault(self, at):
        return None


class Pretender(Shameless):
    """It also does all that a trusted peer would."""

    trusted = True


class OwnedWorld(World):
    """Its first peer is the owner. Throughout, only trusted peers may have any effect but their gradients."""

    def __init__(self, seed=0, *args, admission="open", **options):
        super().__init__(seed, *args, **options)
        self._secrets = Random(f"secrets {seed}")
        """Groups are drawn by token, so a replay needs the same ones."""
        self.key = OwnerKey(self._secrets.randbytes(KEY_BYTES))
        self.charter = Charter.sign(self.key, RUN_ID, RUN_FILE, admission=admission)
        self.revocations = RevocationList(self.charter.run)
        self.gates, self.trusted, self.pretenders = {}, set(), set()
        self._leaders_secrets = set()
        self._dawn = time.time()
        # A commit that reached only contributors is given up.
        self.referee.splits_excused = True

    def __enter__(self):
        super().__enter__()
        self._exits.enter_context(patch("tests.sim.node.Environment", self._environment))
        return self

    def __exit__(self, error, *rest):
        super().__exit__(error, *rest)
        if error is None:
            self.check_roles()

    def _environment(self, host, *rest):
        env = Environment(host, *rest)
        return replace(env, gate=self.gates[host.id], wall_clock=lambda: self._dawn + env.wall_clock())

    def _tap(self, stream, parts):
        name, sender = frame_name(parts), stream.host.id
        if sender in self.trusted:
            self._leaders_secrets.add(self.nodes[sender].member._env.secret)
        elif name in SIGNED_BY_LEADERS and sender not in self.pretenders:
            message = parse_message(parts[1])
            signed = SIGNED_BY_LEADERS[name](message), message.signature or b""
            if not any(is_signed(signatures.Signer(s).public, *signed) for s in self._leaders_secrets):
                self.timeline.fail(f"{sender} has sent a {name} that no trusted peer signed")
        super()._tap(stream, parts)

    def check_roles(self):
        leaders = {frame.sender for frame in self.frames if frame.name in LEADERS_ONLY}
        assert leaders - self.pretenders <= self.trusted
        for commit in self.commits:
            if not self.pretenders.issuperset(commit.holders):
                seats = commit.plan.seats
                assert {seat.contact.id for seat in seats if seat.share} <= self.trusted
                assert {seat.contact.id for seat in seats if seat.listens} & self.trusted
                assert self.duty == "reduce" or not commit.plan.volunteers_reduce
                assert self.duty != "none" or not commit.plan.lanes
                assert commit.coordinator is None or commit.coordinator in self.trusted

    def token(self, role="contributor", lifetime=DAY, **options):
        """Its lifetime counts from the present, in virtual time."""
        lifetime += self._dawn + self.now - time.time()
        with patch("secrets.token_bytes", self._secrets.randbytes):
            return Token.issue(self.key, RUN_ID, role=role, lifetime=lifetime, **options)

    def add(self, name=None, *, trusted=False, token=None, gate=None, **options):
        """A name that is known comes back with its token, and with nothing else."""
        name, first = name or next(self._names), not self.gates
        if name in self.gates and gate is None:
            token = token or self.gates[name].token
        elif trusted or first:
            token = token or self.token("trusted")
        if gate is None:
            owner = next(iter(self.nodes.values()), None)
            knows = token is not None and token.role == "trusted"
            anchors = (owner.host.contact,) if owner else ()
            gate = Gate(self.charter.run, token, charter=self.charter if knows else None, anchors=anchors)
        self.gates[name] = gate
        if isinstance(gate, Pretender):
            self.pretenders.add(name)
        elif gate.trusted:
            self.trusted.add(name)
        return super().add(name, **options)

    def revoke(self, token, *, telling):
        self.revocations.revoke(self.key, [token.id])
        assert self.gates[telling.name].revocations.learn(self.revocations.signed)

    def lie(self, node, name, times=float("inf"), **fields):
        """Have the node's messages of that name carry these fields."""

        def rewrite(stream, parts):
            stream.transmit(framed(parse_message(parts[1]).model_copy(update=fields)))

        return self.instead_of(node, name, rewrite, times=times)

    def goes_on(self, *nodes, rounds=3, within=120.0):
        """Until these hold one history, in which each has had samples in that many new rounds."""
        since = self.now

        def counted(node):
            return sum(
                c.at > since and node.name in c.samples and nodes[0].name in c.holders for c in self.commits
            )

        return self.until(
            lambda: all(counted(node) >= rounds and node.head == nodes[0].head for node in nodes), within
        )


def framed(message):
    return [HEADER.pack(Kind.MESSAGE, len(message.packed)), message.packed]


def reason_to_wait(node):
    return node.engine.reason_to_wait() or ""


class OwnedStorm(Storm):
    """A third of the peers are trusted. The calm has at least one that trains and can be reached."""

    def add(self, **given):
        super().add(**{"trusted": self.random.random() < 0.33} | given)

    def run(self):
        world, train = self.world, self.world.train

        def train_with_a_leader(**options):
            if not any(node.name in world.trusted and node.host.reach == "open" for node in world.trainers):
                self.add(trusted=True, assists=False, reach="open")
            # Honest contributors may have been blamed for the storm, and sit out for a while.
            train(within=2 * options["within"])

        world.train = train_with_a_leader
        super().run()


def simulate_owned(seed, *, verbose=False):
    random = Random(f"setting {seed}")
    recipe, limits = replace(draw_recipe(random), most_peers=10), draw_limits(random)
    if recipe.codec in ("none", "int8"):
        recipe = replace(recipe, aggregator=random.choice(["mean", "clip", "centered_clip"]))
    with OwnedWorld(seed, recipe, verbose=verbose, **limits) as world:
        storm = OwnedStorm(world)
        storm.run()
    return storm
