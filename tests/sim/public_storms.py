"""A public run drawn from a seed, whose faults never end, and the referees of its liveness and goodput.

Each is played twice, without and with one odd peer. Ten seeds in a row share the first of these and differ
in the odd peer, which nearly halves the cost.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from random import Random
from typing import NamedTuple

from benchmarks.liars import OF_CARRIERS, PROVEN, UNPROVEN, Liars
from collabopt.codecs.base import BLOCK_ALIGNMENT
from tests.sim.loop import Violation
from tests.sim.mischief import HABITS, ROBUST_HABITS, Mischief
from tests.sim.public import PublicWorld, peer_id
from tests.sim.recipe import SLOTS, Recipe

SEEDS_A_SETTING = 10
FIRST_GROUPED_SEED = 1_000_000
"""From here on volunteers reduce and carry, and the odd peer may do that dishonestly."""
FIRST_CARRIED_SEED = 2_000_000
"""From here on they only carry, for an organiser whose downlink is the faster."""
GOODPUT = 0.8
LOOKS = {10: 0.85, 20: 0.82, 40: GOODPUT}
"""After so many rounds, a storm ends if it has kept this share. Only the last look can fail it, and by then
a few incidents of about one round each no longer decide."""
STALL_ROUNDS, STALL_SECONDS = 5, 15.0
"""No pause between commits may be longer than both together."""
LANE_HABITS = tuple(f"{lie}_lane" for lie in PROVEN + UNPROVEN)
IGNORED_ROUNDS = 8
MOST_NEWCOMERS = 9
BATCH = 4
REACHES = ["outbound", "outbound", "closed", "open"]


class StormViolation(Violation):
    """`kind` is "safety", "stall", "goodput" or "ignored"."""

    def __init__(self, kind, what, habits=()):
        super().__init__(what)
        self.kind, self.habits = kind, habits

    def __reduce__(self):
        return type(self), (self.kind, str(self), self.habits)


@dataclass(frozen=True)
class Setting:
    number: int
    recipe: Recipe
    admission: str
    volunteers: int
    batch_seconds: float
    rate: float
    """Bytes a second, of an ordinary volunteer's upload."""
    round_seconds: float
    """Roughly."""
    deputy: str | None
    churn_rounds: int | None
    grouped: bool

    @property
    def carried(self):
        return self.number >= FIRST_CARRIED_SEED // SEEDS_A_SETTING


class Baseline(NamedTuple):
    looks: list[tuple[float, int]]
    """The time of each, and the samples until then."""
    usual_frames: Counter
    round_seconds: float


class Outcome(NamedTuple):
    world: PublicWorld
    fired: Counter
    goodput: float


def draw_setting(number):
    random = Random(f"public setting {number}")
    choice = random.choice
    volunteers, values = choice([2, 2, 3, 3, 4]), choice([3_000, 3_000, 8_000, 26_000])
    if grouped := number >= FIRST_GROUPED_SEED // SEEDS_A_SETTING:
        volunteers, values = choice([5, 6, 7]), choice([11_000, 19_000])
    transfer_seconds, batch_seconds = choice([0.1, 0.4, 0.4, 1.5, 1.5, 6]), choice([0.5, 1.0, 1.5])
    shared = {
        "aggregator": choice(["centered_clip", "centered_clip", "clip", "mean"]),
        "codec": choice(["none"] * 5 + ["auto", "auto", "int8"]),
        "min_peers": choice([1, 1, min(volunteers - 1, 3)]),
        "most_peers": volunteers + MOST_NEWCOMERS + 3,
        "values": values,
    }
    if random.random() < 0.25:
        recipe = Recipe(fragments=choice([1, 1, 2]), turn=2, delay=choice([0, 1]), **shared)
    else:
        recipe = Recipe(target=2 * BATCH * volunteers, overlap=random.random() < 0.2, **shared)
    size = (values + recipe.most_peers * SLOTS) * (1 if recipe.codec == "int8" else 4)
    return Setting(
        number=number,
        recipe=recipe,
        admission=choice(["open", "token"]),
        volunteers=volunteers,
        batch_seconds=batch_seconds,
        rate=max(size / transfer_seconds, 4000),
        round_seconds=2 * batch_seconds + (5 if grouped else 2) * transfer_seconds,
        deputy=choice([None] * 6 + ["follows", "trains"]),
        churn_rounds=choice([None, 5, 10]),
        grouped=grouped,
    )


class PublicStorm:
    """All that honest peers do is drawn apart from the world, so the odd peer changes none of it."""

    def __init__(self, world, setting):
        self.world, self.setting = world, setting
        self._random = Random(f"volunteers {setting.number}")
        self._arrivals = {}
        self._newcomers = 0

    def open(self):
        world, setting = self.world, self.setting
        world.internet.segment_seconds = 0.1
        rate = setting.rate * self._random.choice([1, 2] if setting.grouped else [setting.volunteers, 30])
        world.add_organiser(up=rate, down=rate * (5 if setting.carried else 1))
        if setting.deputy:
            follows = setting.deputy == "follows"
            world.add_deputy(follows=follows, up=rate, down=rate, batch_seconds=setting.batch_seconds)
        for _ in range(setting.volunteers):
            self._arrive()
        world.run(2 * setting.round_seconds + 2)
        self.began = world.now
        if setting.churn_rounds:
            self._churn_later()

    def volunteer_options(self, random):
        choice, setting = random.choice, self.setting
        return {
            "batch": BATCH,
            "batch_seconds": setting.batch_seconds * choice([0.8, 1, 1, 1.3]),
            "reach": choice(["open"] * 3 + ["outbound", "closed"] if setting.grouped else REACHES),
            "up": setting.rate * choice([1, 1, 2]),
            "down": setting.rate * choice([1, 4, 10]),
            "delay": choice([0.005, 0.02, 0.06]),
            "loss": choice([0, 0, 0, 0.01]),
            "lag": choice([0, 0, 0.005]),
            "skew": choice([0, 0, 60, -60]),
        }

    def _arrive(self):
        self._arrivals[self.world.add_volunteer(**self.volunteer_options(self._random))] = self.world.now

    def _churn_later(self):
        gap = self.setting.churn_rounds * self.setting.round_seconds
        self.world.timeline.call_later(gap * self._random.uniform(0.5, 1.5), self._churn)

    def _churn(self):
        del self._arrivals[node := self._random.choice(list(self._arrivals))]
        getattr(self.world, self._random.choice(["leave", "kill", "unplug"]))(node)
        self._arrive()
        self._newcomers += 1
        if self._newcomers < MOST_NEWCOMERS:
            self._churn_later()

    def run(self, seconds):
        """Liveness is judged while the faults last."""
        world, end = self.world, self.world.now + seconds
        limit = STALL_ROUNDS * self.setting.round_seconds + STALL_SECONDS
        while world.now < end:
            world.run(min(limit / 4, end - world.now + 1e-9))
            if (pause := world.longest_pause(self.began)) > limit:
                raise StormViolation("stall", f"at {world.now:.3f} s: no commit for {pause:.0f} s")

    def check_nobody_honest_is_banned(self):
        for event in self.world.events("banned"):
            if not self.world.nodes[event.peer].odd:
                raise StormViolation("safety", f"{event.peer} is honest, and was banned: {event.cause}")

    def check_nobody_is_ignored(self):
        """An honest volunteer counts, or has been told why not."""
        world = self.world
        for node, arrived in self._arrivals.items():
            commits = world.history(arrived)
            counted = any(node.name in commit.samples for commit in commits[-IGNORED_ROUNDS:])
            if len(commits) > 2 * IGNORED_ROUNDS and not counted and not world.told(node):
                what = f"{node} has no part in {IGNORED_ROUNDS} rounds, and is not told"
                raise StormViolation("ignored", f"at {world.now:.3f} s: {what}")


@contextmanager
def _judged(habits):
    """Gives every violation a kind, and the odd peer's habits."""
    try:
        yield
    except AssertionError as error:
        kind, habits = getattr(error, "kind", "safety"), getattr(error, "habits", ()) or habits
        raise StormViolation(kind, str(error) or repr(error), habits) from error.__cause__


@contextmanager
def opened(setting, *, verbose=False):
    """The storm at the moment from which it is judged, when the odd peer is yet to come."""
    # A chunk costs more to simulate than its bytes do, so a gradient is one, or in some settings three.
    values = setting.recipe.values + setting.recipe.most_peers * SLOTS
    chunk = values // 3 + 1 if setting.deputy or setting.number % 3 == 0 else values
    options = {"chunk": chunk}
    if setting.grouped:  # although so few would gain nothing by it
        options = {
            "chunk": BLOCK_ALIGNMENT,
            "duty": "carry" if setting.carried else "reduce",
            "worthwhile": inf,
        }
        if setting.number % 3 == 0:  # so that several carriers share out a state
            options["snapshot_chunk"] = 16 << 10
    world = PublicWorld(
        setting.number, setting.recipe, admission=setting.admission, verbose=verbose, **options
    )
    with _judged(()), world:
        world.note(f"{setting}")
        storm = PublicStorm(world, setting)
        storm.open()
        yield storm


def play_baseline(storm):
    world = storm.world
    with _judged(()):
        while len(commits := world.history(storm.began)) < max(LOOKS):
            storm.run(storm.setting.round_seconds)
        storm.check_nobody_is_ignored()
        world.check_roles()
    looks = [(commits[n - 1].at, sum(map(world.real_samples, commits[:n]))) for n in LOOKS]
    usual = Counter(frame.name for frame in world.frames if frame.sender not in world.trusted)
    return Baseline(looks, usual, (looks[-1][0] - storm.began) / max(LOOKS))


def draw_habits(setting, random):
    choices = HABITS if setting.recipe.aggregator == "mean" else HABITS + ROBUST_HABITS
    if setting.carried:
        choices += tuple(f"{lie}_lane" for lie in OF_CARRIERS) * 2
    elif setting.grouped:
        choices += ("withholds_lane", "starves_lane") if setting.recipe.aggregator == "mean" else LANE_HABITS
    return tuple(dict.fromkeys(random.choices(choices, k=random.choice([1, 1, 2]))))


def play_odd_peer(storm, baseline, seed):
    world, random = storm.world, Random(f"odd peer {seed}")
    habits = draw_habits(storm.setting, random)
    with _judged(habits), Liars() as liars:
        options = storm.volunteer_options(random) | ({"reach": "open"} if storm.setting.grouped else {})
        odd = world.add_volunteer(peer_id("odd"), odd=True, **options)
        mischief = Mischief(world, odd, random, baseline.usual_frames, baseline.round_seconds)
        for habit in habits:
            # From the start, or once it has earned some trust.
            after = random.choice([0, 0, 2 * baseline.round_seconds])
            if habit in LANE_HABITS:
                liars.lies[odd.name] = habit.removesuffix("_lane")
            else:
                world.timeline.call_later(after, mischief.take_up, habit)
        for (at, samples), enough in zip(baseline.looks, LOOKS.values(), strict=True):
            storm.run(at - world.now)
            if (goodput := world.span(storm.began).samples / samples) >= enough:
                break
        else:
            what = f"the run made {goodput:.0%} of the samples that it makes without the odd peer"
            raise StormViolation("goodput", f"at {world.now:.3f} s: {what}")
        storm.check_nobody_is_ignored()
        storm.check_nobody_honest_is_banned()
        world.check_roles()
    return Outcome(world, mischief.fired + Counter(lane=liars.told.total()), goodput)


@lru_cache(maxsize=1)
def _baseline(setting):
    try:
        with opened(setting) as storm:
            return play_baseline(storm)
    except StormViolation as violation:
        return violation


def simulate_public(seed, *, verbose=False):
    """Raises `StormViolation`, or returns the outcome. With no habits, it needed no odd peer to fail."""
    baseline = _baseline(setting := draw_setting(seed // SEEDS_A_SETTING))
    with opened(setting, verbose=verbose) as storm:
        if isinstance(baseline, StormViolation):
            play_baseline(storm)
            raise baseline
        return play_odd_peer(storm, baseline, seed)
