"""A run drawn from a seed: some swarm, a few seconds of faults, and then a calm in which it must recover."""

from collections import Counter
from random import Random

from tests.sim.recipe import Recipe
from tests.sim.world import World

STORM_SECONDS = 7.0
RECOVERY_SECONDS = 35.0
"""Too short for a stall that only a minute's patience would end."""
RECOVERY_PHASES = ("ask", "answer", "join", "roster", "sync", "pin", "manifest", "want", "fetch", "logged")
ROUND_PHASES = ("call", "ready", "start", "part", "data", "data", "done", "commit", "commit", "commit")
# No split history may come of these.
CLEAN_FAULTS = ("kill", "kill", "unplug", "leave", "cut", "cut", "hiccup", "join", "nan", "pause", "clock")
SPLITTING_FAULTS = ("freeze", "lid", "partition", "partition", "one_way", "partial", "wipe")


def draw_recipe(random):
    shared = {
        "codec": random.choice(["none"] * 7 + ["int8", "topk", "powersgd:rank=1"]),
        "min_peers": random.choice([1, 1, 1, 2]),
    }
    if random.random() < 0.2:
        fragments, delay, alpha = random.choice([1, 2]), random.choice([0, 1]), random.choice([0.0, 0.5])
        return Recipe(fragments=fragments, turn=2, delay=delay, alpha=alpha, **shared)
    return Recipe(target=random.choice([12, 20, 28]), overlap=random.random() < 0.3, **shared)


def draw_limits(random):
    return {
        "chunk": random.choice([256, 1024, 1024]),
        "snapshot_chunk": random.choice([1024, 8192]),
        "one_donor_values": random.choice([0, 1 << 20]),
        "spare_bytes": random.choice([0, 1 << 20]),
        "backlog_bytes": random.choice([0, 1 << 20]),
        "audit_epochs": random.choice([2, 16]),
    }


class Storm:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.fired = Counter()
        self._calm_at = 0.0
        self._kinds = CLEAN_FAULTS + SPLITTING_FAULTS * self.random.choice([0, 2])

    def run(self):
        world, random = self.world, self.random
        self.add(reach="outbound" if random.random() < 0.05 else "open", assists=random.random() < 0.15)
        world.run(random.choice([0, 0.5, 0.5]))
        for _ in range(random.choice([1, 2, 2, 3, 3, 4])):
            self.add()
            world.run(random.choice([0, 0, 0.2]))
        for kind in random.choices(self._kinds, k=random.randint(2, 5)):
            world.timeline.call_later(random.uniform(0, STORM_SECONDS - 2), self._aim, kind)
        world.run(STORM_SECONDS)
        world.until(lambda: world.now > self._calm_at)
        world.disarm()
        while len(world.trainers) < world.recipe.min_peers:
            self.add(assists=False)
        if not any(node.host.reach == "open" for node in world.live):
            self.add(reach="open")
        world.train(within=RECOVERY_SECONDS)
        for node in world.live:
            world.leave(node)
        world.run(2.0)

    def add(self, **given):
        choice = self.random.choice
        options = {
            "assists": choice([False] * 11 + [True]),
            "reach": choice(["open"] * 7 + ["outbound", "outbound", "closed"]),
            "batch": choice([3, 4, 8]),
            "batch_seconds": choice([0.6, 0.8, 0.8, 1.5]),
            "delay": choice([0.001, 0.01, 0.01, 0.06]),
            "up": choice([5e4, 1e6, 1e7]),
            "jitter": choice([0.1, 2.0]),
            "lag": choice([0, 0.005, 0.05]),
            "skew": choice([0, 0, 60, -3600]),
        }
        self.world.add(**options | given)

    def _aim(self, kind):
        """Strike now, or when a message next shows that the swarm is at some phase."""
        world, random = self.world, self.random
        if random.random() < 0.7:
            self._lie_in_wait(kind, ROUND_PHASES)
        elif world.live:
            self._strike(kind, world.coordinator or world.live[0])

    def _lie_in_wait(self, kind, phases):
        phase, skip = self.random.choice(phases), self.random.choice([0, 0, 1, 3])
        self.world.after(None, phase, lambda sender: self._strike(kind, sender), skip=skip)

    def _strike(self, kind, node):
        world, random = self.world, self.random
        if not node.alive or random.random() < 0.25:
            node = random.choice(world.live or [node])
        others = [other for other in world.live if other is not node]
        if not node.alive or not others:
            return
        self.fired[kind] += 1
        if random.random() < 0.4:  # a second blow, during the recovery from this one
            self._lie_in_wait(random.choice(self._kinds), RECOVERY_PHASES)
        seconds = random.choice([random.uniform(0.5, 6), random.uniform(4, 9)])
        match kind:
            case "kill" | "unplug" | "leave":
                getattr(world, kind)(node)
                if random.random() < 0.5:
                    seconds = random.uniform(2, 4) if kind == "leave" else random.choice([0.01, 1, 3])
                    world.timeline.call_later(self._lasting(seconds), self._restart, node)
            case "cut":
                world.cut(node, random.choice(others))
            case "hiccup":
                world.freeze(node, self._lasting(random.uniform(0.01, 1)))
            case "freeze" | "lid":
                world.freeze(node, self._lasting(seconds), lid=kind == "lid")
            case "partition" | "one_way":
                side = [node, *random.sample(others, random.randrange(len(others)))]
                rest = [other for other in others if other not in side]
                world.partition(side, rest, self._lasting(seconds), one_way=kind == "one_way")
            case "partial":
                world.partition([node], [random.choice(others)], self._lasting(seconds))
            case "join" if len(world.nodes) < world.recipe.most_peers - 3:
                world.timeline.call_later(0, self.add)
            case "nan":
                node.bad_batches += 2
            case "pause":
                node.pause = seconds
            case "clock":
                node.skew += random.choice([-3600, -60, 60, 3600])
            case "wipe":
                world.wipe_directory()

    def _restart(self, node):
        if node.host.state == "up":
            self.world.kill(node)
        self.world.restart(node, moved=self.random.random() < 0.3)

    def _lasting(self, seconds):
        self._calm_at = max(self._calm_at, self.world.now + seconds + 1)
        return seconds


def simulate(seed, *, verbose=False):
    """Raises `Violation`, or returns the storm that the swarm came through."""
    random = Random(f"setting {seed}")
    recipe, limits = draw_recipe(random), draw_limits(random)
    with World(seed, recipe, verbose=verbose, **limits) as world:
        world.note(f"{recipe} {limits}")
        storm = Storm(world)
        storm.run()
    return storm
