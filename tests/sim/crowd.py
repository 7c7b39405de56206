"""A large swarm, to measure what coordinating it takes."""

from typing import NamedTuple

from tests.sim.recipe import SLOTS, Recipe
from tests.sim.world import World

REDUCERS = 32
ROUND_SECONDS = 10.0
BATCHES_A_ROUND = 4
DATA_FRAMES = ("part", "data")


class Load(NamedTuple):
    """A round's worth, at a coordinator that does not train. Only the CPU time includes its reducing."""

    messages: float
    heartbeats: float
    bytes_sent: float
    bytes_received: float
    cpu_seconds: float
    round_seconds: float
    hand_over_seconds: float
    """From killing the coordinator until every survivor follows a successor."""


def measure(peers, rounds=2):
    recipe = Recipe(target=4 * BATCHES_A_ROUND * peers, most_peers=peers)
    with World(recipe=recipe, chunk=max(peers * SLOTS // REDUCERS, 128)) as world:
        coordinator = world.add(assists=True)
        world.until(lambda: coordinator.roster)
        for _ in range(peers):
            world.add(batch_seconds=ROUND_SECONDS / BATCHES_A_ROUND, delay=0.025)
            world.run(0.02)
        world.train()
        began, coordinator.loop.metered = world.now, True
        world.frames.clear()
        world.train(rounds)
        seconds, cpu_seconds = world.now - began, coordinator.loop.cpu_seconds
        frames = [f for f in world.frames if coordinator.name in (f.sender, f.receiver)]
        frames = [frame for frame in frames if frame.name not in DATA_FRAMES]
        heartbeats = sum(frame.name == "ping" for frame in frames)
        sent = sum(frame.size for frame in frames if frame.sender == coordinator.name)
        totals = len(frames) - heartbeats, heartbeats, sent, sum(f.size for f in frames) - sent

        world.kill(coordinator)
        hand_over = world.until(lambda: all(node.roster[0] != coordinator.name for node in world.live))
        world.train()
        return Load(*(total / rounds for total in (*totals, cpu_seconds, seconds)), hand_over)
