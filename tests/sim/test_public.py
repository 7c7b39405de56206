"""The evidence that the instruments of public storms work: lossy links, invented messages and replays."""

import asyncio
from random import Random

import pytest

from collabopt.protocol.contact import Contact
from collabopt.protocol.framing import parse_message
from collabopt.protocol.messages import Call, Ready
from tests.sim.fuzz import MESSAGES, Fuzzer
from tests.sim.loop import Loop, Timeline
from tests.sim.network import Host, Internet
from tests.sim.public_storms import FIRST_GROUPED_SEED, StormViolation, simulate_public


@pytest.mark.parametrize("model", MESSAGES, ids=lambda model: model.__name__)
def test_every_message_can_be_invented_and_is_well_formed(model):
    fuzzer = Fuzzer(Random(0), lambda: ["a", "b"])
    for _ in range(20):
        message = fuzzer.record(model)
        assert parse_message(message.packed) == message


def test_invented_messages_mostly_name_the_live_attempt():
    fuzzer = Fuzzer(Random(0), lambda: ["a"])
    fuzzer.see(call := fuzzer.record(Call).model_copy(update={"attempt": 4711}))
    assert 40 < sum(fuzzer.record(Ready).attempt == call.attempt for _ in range(100)) < 100


def seconds_to_send(data, loss):
    timeline, received = Timeline(), []
    internet, loop = Internet(timeline, Random(0)), Loop(timeline, "both", 0, lambda: 0.0)
    near, far = Host(internet, "near", loss=loss), Host(internet, "far")

    async def talk():
        streams = asyncio.Queue()
        await far.listen("talk", streams.put_nowait)
        (await near.open(Contact(id="far", addresses=(far.address,)), "talk")).write(data)
        received.extend([await (await streams.get()).read(len(data)), timeline.now])

    loop.create_task(talk())
    timeline.run(1000)
    assert received[0] == data
    return received[1]


def test_loss_costs_time_and_no_bytes():
    data = Random(0).randbytes(1 << 20)
    clean, some, heavy = (seconds_to_send(data, loss) for loss in (0.0, 0.01, 0.3))
    assert 5 * clean < some < heavy / 4


@pytest.mark.parametrize("seed", [2, FIRST_GROUPED_SEED + 171], ids=["open", "tokens in groups"])
def test_a_public_seed_replays_exactly(seed):
    def outcome(seed):
        try:
            return simulate_public(seed).world.fingerprint()
        except StormViolation as violation:
            return str(violation)

    assert outcome(seed) == outcome(seed)
