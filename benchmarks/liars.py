"""Volunteers that reduce dishonestly. Each runs the real relay, and signs what it has altered."""

import asyncio
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch

from collabopt.codecs.base import BLOCK_ALIGNMENT
from collabopt.protocol.messages import Sealed
from collabopt.protocol.records import digest_of
from collabopt.swarm.allreduce import signatures
from collabopt.swarm.allreduce.carried import CarriedAllReduce, LaneFeed
from collabopt.swarm.allreduce.chunks import as_bytes, as_tensor, codec_for
from collabopt.swarm.allreduce.relay import Relay

PROVEN = ("everywhere", "hugely", "one_block", "to_some", "forges", "omits", "withholds")
UNPROVEN = ("stalls", "ignores", "evades", "starves")
"""These look like a broken link or a busy machine, so they cost a volunteer only the work of reducing."""
OF_CARRIERS = ("to_some", "starves")
"""All that a volunteer can do which only passes results on."""


class Liars(ExitStack):
    """`lies` maps a peer's id to what it does, and `told` counts the chunks in which each has done so."""

    def __init__(self):
        super().__init__()
        self.lies, self.told = {}, Counter()

    def __enter__(self):
        super().__enter__()
        begin, begin_carrying = Relay.__init__, CarriedAllReduce.__init__

        def begin_lying(relay, *args):
            begin(relay, *args)
            if (lie := self.lies.get(relay._mesh.me)) is not None:
                getattr(self, f"_{lie}")(relay)

        def begin_carrying_falsely(exchange, *args):
            begin_carrying(exchange, *args)
            if (lie := self.lies.get(exchange._mesh.me)) in OF_CARRIERS:
                for feed in exchange._feeds.values():
                    feed._chunks = exchange._layout.chunks_in(exchange.plan.codec)[0]
                    feed._signer = exchange._signer
                    getattr(self, f"_{lie}")(feed)

        self.enter_context(patch.object(Relay, "__init__", begin_lying))
        self.enter_context(patch.object(CarriedAllReduce, "__init__", begin_carrying_falsely))
        return self

    def _alter(self, relay, change):
        combine = relay._combine

        def altered(chunk, inputs):
            values = _decoded(chunk.codec, combine(chunk, inputs), chunk.numel)
            self.told[relay._mesh.me] += change(chunk, values) is not None
            return as_bytes(codec_for(chunk.codec).encode_result(values))

        relay._combine = altered

    def _everywhere(self, relay):
        self._alter(relay, lambda _, values: values.neg_())

    def _hugely(self, relay):
        self._alter(relay, lambda _, values: values.mul_(-1e6))

    def _one_block(self, relay):
        first = relay._chunks[relay._share.start]
        self._alter(relay, lambda chunk, values: values[:BLOCK_ALIGNMENT].neg_() if chunk == first else None)

    def _evades(self, relay):
        self._everywhere(relay)
        relay._show = lambda link, audit: None

    def _withholds(self, relay):
        async def withhold(link, offload):
            self.told[relay._mesh.me] += 1

        relay._reduce = withhold

    def _stalls(self, relay):
        """It withholds, and says that it is at work."""

        async def stall(position):
            self.told[relay._mesh.me] += 1
            await asyncio.Event().wait()

        relay._take = stall

    def _take(self, relay, change):
        take = relay.reducer.take

        async def taken(position):
            inputs = await take(position)
            self.told[relay._mesh.me] += 1
            victims = [each for each in inputs if each.seat.contact.id not in self.lies]
            victim = victims[relay._plan.parent.epoch % len(victims)]
            return change(relay._chunks[relay._share[position]], inputs, victim)

        relay.reducer.take = taken

    def _omits(self, relay):
        self._take(relay, lambda _, inputs, victim: [each for each in inputs if each is not victim])

    def _ignores(self, relay):
        """It omits, and gives no receipts."""
        self._omits(relay)
        relay.reducer._on_taken = None

    def _forges(self, relay):
        """It has a contributor seem to have sent an outlier."""

        def forge(chunk, inputs, victim):
            values = _decoded(victim.codec, victim.payload, chunk.numel) * -1000
            forged = victim._replace(payload=as_bytes(codec_for(victim.codec).encode(values)))
            return [forged if each is victim else each for each in inputs]

        self._take(relay, forge)

    def _deceives(self, liar, link):
        """About one listener in three."""
        deceived = (sum(link.remote.encode()) + liar._plan.parent.epoch) % 7 < 2
        self.told[liar._mesh.me] += (deceived := deceived and link.remote not in self.lies)
        return deceived

    def _serve(self, relay, answer):
        """`answer(frames)` is what some listeners get, in place of a chunk of the result."""
        if isinstance(relay, LaneFeed):

            def send(link, position):
                frames = relay._results[position]
                for frame in (
                    answer(relay._share[position], *frames) if self._deceives(relay, link) else frames
                ):
                    link.send(frame)

            relay._send = send
            return
        reducer = relay.reducer

        def publish(*frames):
            reducer._results.append(frames)
            index = relay._share[len(reducer._results) - 1]
            for link in reducer._listeners:
                for frame in answer(index, *frames) if self._deceives(relay, link) else frames:
                    link.send(frame)

        reducer.publish = publish

    def _to_some(self, relay):
        def falsify(index, seal, result):
            chunk = relay._chunks[index]
            false = as_bytes(
                codec_for(chunk.codec).encode_result(-_decoded(chunk.codec, result, chunk.numel))
            )
            statement = signatures.carried(relay._plan, index, digest_of([false]), seal.signature)
            return Sealed(signature=seal.signature, carrier=relay._signer.sign(statement)), false

        self._serve(relay, falsify)

    def _starves(self, relay):
        self._serve(relay, lambda *_: ())


def _decoded(codec, payload, numel):
    values = torch.empty(numel)
    codec_for(codec).decode(as_tensor(payload), values)
    return values
