"""Every name that we take from hivemind. Importing this module loads hivemind and torch, so do it late."""

import asyncio
import hashlib
import logging
import math
import multiprocessing
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, Self

import msgpack
import torch.multiprocessing

from collabopt.net.addresses import KNOWN_IDS, Address, is_peer_id, peer_id_bytes, peer_id_text
from collabopt.net.records import DhtEntry, DhtValue
from collabopt.net.storage import Limits, RecordStore, StoredValue


@contextmanager
def _process_left_as_found() -> Iterator[None]:
    strategy = torch.multiprocessing.get_sharing_strategy()  # type: ignore[no-untyped-call]
    warning_name = logging.getLevelName(logging.WARNING)
    make_lock = multiprocessing.Lock
    # hivemind makes locks as it loads. The default context's would fix the start method and, under spawn,
    # start a resource tracker. Nothing is forked to make these.
    multiprocessing.Lock = multiprocessing.get_context("fork").Lock
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        multiprocessing.Lock = make_lock
        logging.addLevelName(logging.WARNING, warning_name)
        torch.multiprocessing.set_sharing_strategy(strategy)  # type: ignore[no-untyped-call]


with _process_left_as_found():
    import hivemind
    from google.protobuf.message import DecodeError
    from hivemind.dht.node import DHTNode
    from hivemind.dht.routing import DHTID
    from hivemind.dht.storage import DictionaryDHTValue
    from hivemind.p2p import P2PContext, PeerID
    from hivemind.proto import dht_pb2
    from hivemind.proto import p2pd_pb2 as daemon_messages
    from hivemind.utils.multiaddr import Multiaddr
    from hivemind.utils.serializer import MSGPackSerializer
    from hivemind.utils.timed_storage import ValueWithExpiration

__all__ = ["DAEMON_PATH", "DhtNode", "daemon_messages", "key_id", "pack_address", "unpack_address"]

DAEMON_PATH = Path(hivemind.__file__).parent / "hivemind_cli" / "p2pd"

_ID_BYTES = 20
_MOST_NEIGHBOURS = 20
_ROLL_CALL_PERIOD, _ROLL_CALL_A_PEER = 0.1, 0.002
"""A roll call lists every connection, so a node with many has fewer."""
_MOST_KEYS_SOUGHT = 64
_LONGEST_NAME = 512
"""More than any peer id. Decoding one takes time by the square of its length."""
_HANDED_OVER_BYTES = 128 << 10

_CALLER: ContextVar[str | None] = ContextVar("caller", default=None)
"""Whose request this task answers. hivemind does not tell its storage who writes."""

_peer_named = lru_cache(maxsize=KNOWN_IDS)(PeerID.from_base58)

ConnectedPeers = Callable[[], Awaitable[set[bytes]]]


def pack_address(text: str) -> bytes:
    """Raises `ValueError` if it is no multiaddress."""
    return bytes(Multiaddr(text).to_bytes())


def unpack_address(packed: bytes) -> Address | None:
    """None for the kinds of address that we do not use."""
    try:
        return Address.parse(str(Multiaddr(packed)))
    except (ValueError, LookupError):
        return None


def key_id(key: bytes) -> int:
    """Where the DHT files a key."""
    return int.from_bytes(hashlib.sha1(key, usedforsecurity=False).digest())


class Caller(Protocol):
    """Requests with one reply each, which is how DHT nodes talk."""

    async def call(self, peer_id: str, name: str, request: bytes) -> bytes: ...

    async def serve(self, name: str, handler: Callable[[str, bytes], Awaitable[bytes]]) -> None: ...


class _P2P:
    """What a `DHTNode` uses of hivemind's `P2P`. That class cannot outlive its daemon, and this one can."""

    def __init__(self, peer_id: str, calls: Caller) -> None:
        self.peer_id = PeerID.from_base58(peer_id)
        self.before_reply: asyncio.Future[Callable[[], Awaitable[None]]] = asyncio.Future()
        """Set once the node is whole. hivemind serves before that, and a restarted peer is called at once."""
        self._calls = calls

    async def add_protobuf_handler(self, name: str, handler: Any, request_type: Any, **_: Any) -> None:
        async def answer(remote: str, request: bytes) -> bytes:
            await (await asyncio.shield(self.before_reply))()
            context = P2PContext(name, self.peer_id, _peer_named(remote))
            message = request_type.FromString(request)
            if request_type is dht_pb2.FindRequest and len(message.keys) > _MOST_KEYS_SOUGHT:
                raise ValueError("it asks for too many keys")
            _CALLER.set(remote)
            return bytes((await handler(message, context)).SerializeToString())

        await self._calls.serve(name, answer)

    async def call_protobuf_handler(self, peer: Any, name: str, request: Any, reply_type: Any) -> Any:
        return reply_type.FromString(await self._calls.call(str(peer), name, request.SerializeToString()))


class _Storage:
    """A `RecordStore`, as what hivemind's protocol uses of its `DHTLocalStorage`."""

    def __init__(self, records: RecordStore, own_id: str) -> None:
        self._records = records
        self._own_id = own_id

    def store(self, key: int, value: bytes, expiry: float) -> bool:
        return self._records.put(
            StoredValue(key, None, value, expiry, _CALLER.get() or self._own_id), time.time()
        )

    def store_subkey(self, key: int, subkey: Any, value: Any, expiry: float) -> bool:
        """A record under a peer's id is taken from that peer alone, or one writer could pose as a crowd."""
        writer = _CALLER.get() or self._own_id
        name = subkey[:_LONGEST_NAME].partition("#")[0] if isinstance(subkey, str) else ""
        if not isinstance(value, bytes) or (writer not in (name, self._own_id) and is_peer_id(name)):
            return False
        hash(subkey)  # One that cannot be a dictionary's key must fail its writer, and not every reader.
        record = StoredValue(
            key, MSGPackSerializer.dumps(subkey), value, expiry, writer, announces=name == writer
        )
        return self._records.put(record, time.time())

    def get(self, key: int) -> Any:
        if not (records := self._records.get(key, time.time())):
            return None
        if records[0].subkey is None:
            return ValueWithExpiration(records[0].value, records[0].expiry)
        dictionary = DictionaryDHTValue()
        for record in records:
            dictionary.store(MSGPackSerializer.loads(record.subkey), record.value, record.expiry)
        return ValueWithExpiration(dictionary, dictionary.latest_expiration_time)

    def items(self) -> Iterator[tuple[int, Any]]:
        """What hivemind may hand over to a node that it has just met: the newest keys, up to a limit."""
        room = _HANDED_OVER_BYTES
        for key in self._records.newest_keys():
            if (room := room - sum(record.size for record in self._records.get(key, time.time()))) < 0:
                return
            if (item := self.get(key)) is not None:
                yield key, item


class DhtNode:
    """hivemind's `DHTNode`, which holds the routing table and serves others, and single requests to its like.

    Its own `get` and `store` judge every expiry by this machine's clock and wait out each silent node, so
    `Dht` does the searching. Requests raise `ConnectionError`, also for a reply that makes no sense.
    """

    def __init__(self, node: Any, connected_peers: ConnectedPeers) -> None:
        self._connected_peers = connected_peers
        self._last_roll_call, self._roll_call_period = -math.inf, _ROLL_CALL_PERIOD
        self._protocol = node.protocol
        self._protocol.p2p.before_reply.set_result(self.forget_departed)
        self._table = node.protocol.routing_table
        self._as_sender = dht_pb2.NodeInfo()
        self.peer_id = str(node.peer_id)
        self.records = RecordStore(Limits())
        self._protocol.storage = _Storage(self.records, self.peer_id)
        # A cache may drop anything, and this one takes nothing.
        self._protocol.cache = _Storage(RecordStore(Limits(record=0)), self.peer_id)
        self._update_table = self._protocol.update_routing_table
        self._protocol.update_routing_table = self._meet

    @classmethod
    async def create(
        cls, peer_id: str, calls: Caller, connected_peers: ConnectedPeers, *, client_mode: bool
    ) -> Self:
        # hivemind would draw the id from `random`, whose state is the host program's.
        node_id = DHTID(key_id(peer_id_bytes(peer_id)))
        return cls(
            await DHTNode.create(_P2P(peer_id, calls), node_id, client_mode=client_mode), connected_peers
        )

    @property
    def is_member(self) -> bool:
        return bool(self._as_sender.node_id)

    def set_member(self, member: bool) -> None:
        """A member gives its node id in every message, and so enters others' tables. A client does not."""
        node_id = self._protocol.node_id.to_bytes() if member else b""
        self._as_sender = self._protocol.node_info = dht_pb2.NodeInfo(node_id=node_id)

    def neighbours(self) -> dict[str, int]:
        """The routing table, as node ids by peer id."""
        return {str(peer): int(node) for node, peer in self._table.uid_to_peer_id.items()}

    def forget(self, peer_id: str) -> None:
        for node in [node for node, peer in self._table.uid_to_peer_id.items() if peer == peer_id]:
            del self._table[node]

    async def _meet(self, node_id: Any, peer: Any, responded: bool = True) -> None:
        """A peer has one place in the table, however many node ids it claims."""
        if responded and node_id is not None and self._table.get(peer_id=peer) not in (None, node_id):
            del self._table[self._table.get(peer_id=peer)]
        await self._update_table(node_id, peer, responded=responded)

    async def forget_departed(self) -> None:
        """Drop the neighbours whose connection has ended, so that no search is sent to wait for them.

        One that is still running enters the table again with its next request.
        """
        if time.monotonic() - self._last_roll_call < self._roll_call_period:
            return
        self._last_roll_call = time.monotonic()
        neighbours = list(self._table.uid_to_peer_id.items())
        with suppress(ConnectionError):
            connected = await self._connected_peers()
            self._roll_call_period = max(_ROLL_CALL_PERIOD, _ROLL_CALL_A_PEER * len(connected))
            for node, peer in neighbours:
                if peer.to_bytes() not in connected and node in self._table:
                    del self._table[node]

    async def ping(self, peer_id: str) -> float:
        """The time on the node's wall clock."""
        return float((await self._request(peer_id, "rpc_ping", dht_pb2.PingRequest)).dht_time)

    async def find(self, peer_id: str, keys: Sequence[int]) -> tuple[list[DhtValue], dict[str, int]]:
        """What the node holds under each key, and the nodes that it knows near the first."""
        packed = [key.to_bytes(_ID_BYTES) for key in keys]
        results = (await self._request(peer_id, "rpc_find", dht_pb2.FindRequest, keys=packed)).results
        if len(results) != len(keys):
            raise ConnectionError("its reply does not fit the request")
        pairs = zip(results[0].nearest_peer_ids[:_MOST_NEIGHBOURS], results[0].nearest_node_ids, strict=False)
        near = {peer_id_text(peer[:64]): int.from_bytes(node[:_ID_BYTES]) for peer, node in pairs}
        return [_stored(result) for result in results], near

    async def store(self, peer_id: str, key: int, writes: Sequence[DhtEntry]) -> bool:
        """Whether the node took every write."""
        reply = await self._request(
            peer_id,
            "rpc_store",
            dht_pb2.StoreRequest,
            keys=[key.to_bytes(_ID_BYTES)] * len(writes),
            subkeys=[msgpack.packb(write.subkey) for write in writes],
            # Packed once more, as hivemind's own `get` expects of any value.
            values=[msgpack.packb(write.value) for write in writes],
            expiration_time=[write.expiry for write in writes],
            in_cache=[False] * len(writes),
        )
        return all(reply.store_ok)

    async def _request(self, peer_id: str, method: str, request_type: Any, **fields: Any) -> Any:
        if peer_id == self.peer_id:
            context = P2PContext(method, self._protocol.p2p.peer_id, self._protocol.p2p.peer_id)
            return await getattr(self._protocol, method)(request_type(**fields), context)
        peer = _peer_named(peer_id)
        request = request_type(peer=self._as_sender, **fields)
        try:
            reply = await getattr(self._protocol.get_stub(peer), method)(request)
        except DecodeError:
            raise ConnectionError("its reply cannot be read") from None
        if len(reply.peer.node_id) != _ID_BYTES:
            raise ConnectionError("it accepts no connections from others")
        await self._protocol.update_routing_table(DHTID.from_bytes(reply.peer.node_id), peer)
        return reply


def _stored(result: Any) -> DhtValue:
    if result.type == dht_pb2.FOUND_REGULAR:
        return DhtValue(blocked_until=result.expiration_time)
    if result.type != dht_pb2.FOUND_DICTIONARY:
        return DhtValue()
    # Read by hand: hivemind's dictionary type would drop what has expired by our clock.
    try:
        _, _, items = msgpack.unpackb(msgpack.unpackb(result.value).data, strict_map_key=False)
        entries = (
            DhtEntry(subkey, _unwrapped(value), float(expiry))
            for subkey, value, expiry in items
            if isinstance(subkey, str)
        )
        return DhtValue(tuple(entries))
    except (ValueError, TypeError, AttributeError, msgpack.UnpackException):
        return DhtValue()


def _unwrapped(value: Any) -> bytes:
    """Empty for a value that is not ours, so that one of those does not spoil its neighbours."""
    try:
        inner = msgpack.unpackb(value)
    except (ValueError, TypeError, msgpack.UnpackException):
        return b""
    return inner if isinstance(inner, bytes) else b""
