"""What one odd, untrusted peer does for as long as a storm lasts.

It is a real member whose frames are changed on their way out, so it keeps up with any change of protocol.
"""

import asyncio
from collections import Counter
from contextlib import closing, suppress

import numpy

from collabopt.errors import CollaboptError
from collabopt.protocol.framing import MAX_MESSAGE_BYTES, parse_message
from collabopt.protocol.messages import Ready
from collabopt.swarm.rpc.link import PeerError
from collabopt.swarm.run_file import visiting
from tests.sim.fuzz import MESSAGES, Fuzzer
from tests.sim.owned import framed
from tests.sim.recipe import RUN_ID
from tests.sim.world import frame_name

HABITS = (
    *("slow_upload", "slow_download", "lossy", "freezes", "reconnects"),
    *("withholds", "delays", "drips", "lies", "lies", "babbles", "babbles", "opens_streams"),
)
ROBUST_HABITS = ("boasts", "poisons")
"""`mean` has no defence against a false weight or gradient."""
SLOWEST = 1000
"""Bytes a second."""
NOT_MESSAGES = ("ping", "preamble", "data")


class Mischief:
    """`usual` counts the frames that honest volunteers send, by name. A round takes `round_seconds`."""

    def __init__(self, world, node, random, usual, round_seconds):
        self.fired = Counter()
        self._world, self._node, self._random = world, node, random
        self._usual, self._round_seconds = usual, round_seconds
        self._robust = world.recipe.aggregator != "mean"
        self._fuzzer = Fuzzer(random, lambda: list(world.nodes))
        self._rules = {}
        self._kinds_sent = {}
        self._held_until, self._dripping_until, self._muted = {}, {}, set()
        self._pass_on, world.internet.tap = world.internet.tap, self._tap

    def take_up(self, habit):
        self._world.note(f"HABIT {habit}")
        getattr(self, f"_{habit}")()

    # Its link and its process

    def _slow_upload(self):
        self._node.host.up = max(self._node.host.up / self._random.choice([3, 10, 50]), SLOWEST)
        self.fired["slow_upload"] += 1

    def _slow_download(self):
        self._node.host.down = max(self._node.host.down / self._random.choice([3, 10, 50]), SLOWEST)
        self.fired["slow_download"] += 1

    def _lossy(self):
        self._node.host.loss = self._random.choice([0.05, 0.15, 0.3])
        self.fired["lossy"] += 1

    def _freezes(self):
        seconds = self._random.choice([1, 4, 12])
        gap = seconds + self._random.choice([1, 3]) * self._round_seconds
        self._every(gap, "freezes", lambda: self._world.freeze(self._node, seconds))

    def _reconnects(self):
        gap = self._random.choice([0.2, 1, 3]) * self._round_seconds
        self._every(gap, "reconnects", lambda: self._world.cut(self._node, self._world.organiser))

    def _boasts(self):
        self._node.boast = self._random.choice([3, 1000])
        self._node.batch *= self._node.boast
        self.fired["boasts"] += 1

    def _every(self, seconds, habit, act):
        def again():
            self.fired[habit] += 1
            act()
            self._every(seconds, habit, act)

        self._world.timeline.call_later(seconds * self._random.uniform(0.2, 1.8), again)

    # Frames that it owes

    def _withholds(self):
        def withhold(stream, parts):
            if frame_name(parts) == "data":  # or the next chunk would pass for this one: a false gradient
                self._muted.add(stream)

        self._rule("withholds", self._usual_name(), withhold)

    def _delays(self):
        seconds = self._random.choice([0.5 * self._round_seconds, 2 * self._round_seconds, 4, 9, 50])

        def delay(stream, parts):
            self._held_until[stream] = max(self._held_until.get(stream, 0), self._world.now + seconds)
            self._send(stream, parts)

        self._rule("delays", self._usual_name(), delay)

    def _drips(self):
        pieces, gap = self._random.choice([4, 30]), self._random.choice([0.4, 1.5])

        def drip(stream, parts):
            data, at = b"".join(parts), max(self._held_until.get(stream, 0), self._world.now)
            size = len(data) // pieces + 1
            for start in range(0, len(data), size):
                at += gap
                self._world.timeline.call_at(at, _transmit, stream, [data[start : start + size]])
            self._held_until[stream] = self._dripping_until[stream] = at

        self._rule("drips", self._usual_name(), drip)

    def _lies(self):
        choice, constant, lie = self._random.random(), self._random.random() < 0.5, {}

        def tell(stream, parts):
            message = parse_message(parts[1])
            fields = [name for name in type(message).model_fields if name != "type"]
            if isinstance(message, Ready) and not self._robust:
                fields = [name for name in fields if name not in ("samples", "sample_weight")]
            if fields:
                field = fields[int(choice * len(fields))]
                if not (constant and lie):
                    lie[field] = getattr(self._fuzzer.altered(message, field), field)
                    self._world.note(f"LIE in {message.type}: {lie!r:.200}")
                message = message.model_copy(update=lie)
            self._send(stream, framed(message))

        self._rule("lies", self._usual_name(but="data"), tell)

    def _poisons(self):
        value = self._random.choice([0.0, -1.0, 1e30, numpy.nan])

        def poison(stream, parts):
            size = len(parts[1])
            values = numpy.full(size // 4 + 1, value, numpy.float32)
            self._send(stream, [parts[0], values.tobytes()[:size]])

        self._rule("poisons", "data", poison)

    def _usual_name(self, but=None):
        """Mostly one that is sent in every round."""
        names = sorted(self._usual.keys() - {"ping", "preamble", but})
        return self._random.choices(names, [min(self._usual[name], 60) for name in names])[0]

    def _rule(self, habit, name, act):
        self._rules[name] = habit, self._random.choice([1, 1, 0.5, 0.2]), act
        self._world.note(f"RULE {habit} {name}, with chance {self._rules[name][1]}")

    # Frames that nobody asked for

    def _babbles(self):
        def babble():
            if streams := [stream for stream in self._node.host.streams if stream in self._kinds_sent]:
                stream = self._random.choice(streams)
                # Most messages end a stream at once. Those that belong on it reach further in.
                kinds = list(self._kinds_sent[stream]) if self._random.random() < apt else MESSAGES
                self._send(stream, framed(self._invented(kinds)))

        apt = self._random.choice([0, 0.8, 1])
        self._every(self._random.choice([0.15, 0.5, 2]) * self._round_seconds, "babbles", babble)

    def _opens_streams(self):
        favourite = self._random.choice([MESSAGES, [self._random.choice(MESSAGES)]])

        async def visit():
            target = self._world.nodes[self._random.choice(sorted(self._world.trusted))]
            with suppress(PeerError, CollaboptError, TimeoutError):
                async with (
                    visiting(RUN_ID, self._world.environments[self._node.name]) as connections,
                    asyncio.timeout(2 * self._round_seconds),
                ):
                    with closing(await connections.open(target.host.contact)) as link:
                        link.send(self._invented(favourite))
                        while True:
                            await link.next_frame(max_data=MAX_MESSAGE_BYTES)
                            link.send(self._invented(MESSAGES))

        gap = self._random.choice([0.3, 1]) * self._round_seconds
        self._every(gap, "opens_streams", lambda: self._node.loop.create_task(visit()))

    def _invented(self, kinds):
        message = self._fuzzer.message(kinds)
        if isinstance(message, Ready) and not self._robust:
            message = message.model_copy(update={"samples": 0})
        self._world.note(f"INVENTED {message!r:.300}")
        return message

    # The wire

    def _tap(self, stream, parts):
        own = stream.host is self._node.host
        if not own and stream.remote != self._node.name:
            self._pass_on(stream, parts)
            return
        name = frame_name(parts)
        if name not in NOT_MESSAGES:
            self._fuzzer.see(message := parse_message(parts[1]))
            if own and name not in ("hello", "verdict"):
                self._kinds_sent.setdefault(stream, {})[type(message)] = None
        if not own:
            self._pass_on(stream, parts)
        elif name == "ping":  # it stays alive, whatever it holds back
            if self._world.now > self._dripping_until.get(stream, -1):
                self._pass_on(stream, parts)
        elif (
            name in self._rules and stream not in self._muted and self._random.random() < self._rules[name][1]
        ):
            habit, _, act = self._rules[name]
            self.fired[habit] += 1
            act(stream, parts)
        else:
            self._send(stream, parts)

    def _send(self, stream, parts):
        """In order, behind whatever is held back on that stream."""
        if stream in self._muted:
            return
        if (until := self._held_until.get(stream, -1)) >= self._world.now:
            self._world.timeline.call_at(until, _transmit, stream, [bytes(part) for part in parts])
        else:
            self._pass_on(stream, parts)


def _transmit(stream, parts):
    if stream in stream.host.streams:
        stream.transmit(parts)
