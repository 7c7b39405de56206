"""`Peer` as a program meets it: its options, joining, identity, and its daemon's life and death."""

import os
import pickle
import signal
import socket
import stat
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from collabopt import ConfigError, NetworkError, Peer
from collabopt.net import hivemind_adapter
from collabopt.net.daemon import Daemon
from collabopt.peer import handle_of
from tests.net.contract.networks import (
    LOOPBACK,
    closed_port,
    free_address,
    frozen,
    has_ended,
    ids,
    listed,
    running,
    unknown_peer_id,
)
from tests.support.swarms import eventually

ID = "12D3KooWKmSCbPQnwSZVHZBXRuDSorbwTcgBy8zHPE9xfL3eJx5j"
ADDRESS = f"/ip4/127.0.0.1/tcp/4001/p2p/{ID}"


@pytest.fixture
def start():
    with ExitStack() as peers:
        yield lambda *args, **options: peers.enter_context(Peer(*args, **options))


def daemons():
    return {child for child in psutil.Process().children() if child.name() == "p2pd"}


def daemon_of(peer):
    return psutil.Process(handle_of(peer).connect().host._daemon._process.pid)


def assert_they_meet(first, second):
    one, other = handle_of(first).connect(), handle_of(second).connect()
    one.run(one.directory.announce("run", one.transport.contact))
    assert ids(one) <= other.run(listed(other, "run"))


def test_a_peer_starts_on_first_use_on_loopback_and_stops_for_good():
    before, threads = daemons(), threading.active_count()
    peer = Peer()
    assert (daemons(), threading.active_count()) == (before, threads)

    (address,) = peer.addresses
    (daemon,) = daemons() - before
    (listener,) = (c.laddr for c in daemon.net_connections())
    assert address == f"/ip4/127.0.0.1/tcp/{listener.port}/p2p/{peer.peer_id}"
    assert listener.ip == "127.0.0.1"
    assert "-natPortMap=0" in daemon.cmdline()
    folder = handle_of(peer).connect().host._control.path.parent

    peer.shutdown()
    peer.shutdown()
    eventually(lambda: has_ended(daemon) and not folder.exists())
    with pytest.raises(NetworkError, match="has been shut down"):
        peer.start()


def test_dropping_the_last_reference_stops_the_peer_after_its_farewells():
    peer = Peer().start()
    daemon, connection, heard = daemon_of(peer), handle_of(peer).connect(), []

    async def farewell():
        heard.append(await connection.directory.runs())

    connection.on_close(farewell)
    connection.on_close(farewell)()
    del peer
    eventually(lambda: has_ended(daemon))
    assert heard == [[]]
    with pytest.raises(NetworkError, match="has been shut down"):
        connection.run(farewell())


def test_it_listens_on_every_interface_only_if_an_initial_peer_is_elsewhere():
    def hosts(initial_peer):
        return [address.host for address in handle_of(Peer(initial_peer)).config.listen_addresses]

    assert hosts(ADDRESS) == hosts(f"/dns4/localhost/tcp/4001/p2p/{ID}") == ["127.0.0.1"]
    assert hosts(f"/ip4/192.0.2.1/tcp/4001/p2p/{ID}") == ["0.0.0.0"]


@pytest.mark.parametrize(
    "pasted",
    [ADDRESS, [f"'{ADDRESS}'"], [f' "{ADDRESS}" '], [f"{ADDRESS}\r\n"], f"['{ADDRESS}', “{ADDRESS}”]"],
)
def test_an_address_is_accepted_as_it_was_pasted(pasted):
    assert [str(address) for address in handle_of(Peer(pasted)).config.initial_peers] == [ADDRESS]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initial_peers": "127.0.0.1:4001"}, "full form is /ip4/127.0.0.1/tcp/4001/p2p/PEER_ID"),
        ({"initial_peers": ["my.host:4001"]}, "full form is /dns4/my.host/tcp/4001/p2p/PEER_ID"),
        ({"initial_peers": "/ip4/127.0.0.1/tcp/4001"}, "no peer id.*/p2p/PEER_ID"),
        ({"initial_peers": ADDRESS[:-3]}, "cut short or mistyped"),
        ({"initial_peers": ADDRESS.replace("4001", "70000")}, "70000 is not a port"),
        ({"initial_peers": ADDRESS.replace("127.0.0.1", "my.host")}, "a name goes after /dns4/"),
        ({"initial_peers": 4001}, "not a multiaddress"),
        ({"host_maddrs": "/dns4/my.host/tcp/1"}, "belongs in announce_maddrs"),
        ({"announce_maddrs": LOOPBACK}, "definite host and port"),
        ({"client_mode": True, "host_maddrs": LOOPBACK}, "accepts no connections"),
        ({"startup_timeout": 0}, "startup_timeout=0"),
        ({"inital_peers": ADDRESS}, "Did you mean initial_peers"),
    ],
)
def test_a_wrong_option_is_refused_with_the_remedy(options, message):
    with pytest.raises(ConfigError, match=message):
        Peer(**options)


def test_one_live_initial_peer_is_enough(start):
    live = start()
    with closed_port() as dead:
        assert_they_meet(live, start([f"{dead}/p2p/{unknown_peer_id()}", f" '{live.addresses[0]}'\n"]))


def test_with_only_dead_initial_peers_it_fails_with_a_cause_for_each(start):
    taken_over = start().addresses[0].rpartition("/")[0] + f"/{unknown_peer_id()}"
    before = daemons()
    with closed_port() as dead, pytest.raises(NetworkError) as failure:
        Peer([f"{dead}/p2p/{ID}", taken_over], startup_timeout=2.5).start()
    assert str(failure.value).splitlines()[1:3] == [
        f"  {dead}/p2p/{ID}: connection refused",
        f"  {taken_over}: a peer with another id answers there",
    ]
    assert daemons() == before


def test_it_waits_aloud_for_a_peer_that_starts_10_s_late_and_one_that_replies_after_25_s(
    start, tmp_path, caplog
):
    # One test, so that the two waits overlap. The sleeps are the faults.
    place = {"host_maddrs": free_address(), "identity_path": tmp_path / "key"}
    with Peer(**place) as earlier_life:
        (late_address,) = earlier_life.addresses
    slow = start()
    with ThreadPoolExecutor() as pool:
        with frozen(daemon_of(slow)):
            after_late, after_slow = pool.submit(start, late_address), pool.submit(start, slow.addresses)
            time.sleep(10)
            assert not after_late.done()
            late = start(**place)
            time.sleep(15)
            assert not after_slow.done()
        assert_they_meet(late, after_late.result())
        assert_they_meet(slow, after_slow.result())
    assert "Waiting for an initial peer" in caplog.text
    assert f"{late_address}: connection refused" in caplog.text
    assert f"{slow.addresses[0]}: it does not reply" in caplog.text


def test_shutdown_from_another_thread_ends_the_wait():
    before = daemons()
    with closed_port() as dead, ThreadPoolExecutor() as pool:
        peer = Peer(f"{dead}/p2p/{ID}", startup_timeout=1000)
        starting = pool.submit(peer.start)
        eventually(lambda: daemons() - before)
        peer.shutdown()
        with pytest.raises(NetworkError, match="has been shut down"):
            starting.result()
    eventually(lambda: daemons() == before)


def test_an_identity_file_serves_one_live_peer_at_a_time(start, tmp_path):
    path = tmp_path / "new folder" / "key"
    first = start(identity_path=path)
    peer_id = first.peer_id
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    first.shutdown()
    second = Peer(identity_path=path)
    with running(sys.executable, "-c", PROGRAM, path, free_address()) as program:
        assert program.stdout.readline().strip().endswith(peer_id)
        with pytest.raises(ConfigError, match=f"{path} is in use"):
            second.start()
    with second:
        assert second.peer_id == peer_id


@pytest.mark.parametrize("contested", ["port", "identity file"])
def test_a_new_peer_takes_over_from_an_older_one_of_this_process(start, tmp_path, caplog, contested):
    if contested == "port":
        before = after = {"host_maddrs": free_address()}
    else:
        (tmp_path / "link").symlink_to(tmp_path / "key")
        before, after = ({"identity_path": tmp_path / name} for name in ("key", "link"))
    bystander, older = start(host_maddrs=LOOPBACK), start(**before)
    daemon, address = daemon_of(older), older.addresses[0]
    newer = Peer(bystander.addresses, **after)
    assert not has_ended(daemon)
    with newer:
        part = 4 if contested == "port" else -1
        assert newer.addresses[0].split("/")[part] == address.split("/")[part]
        assert_they_meet(newer, bystander)
    assert has_ended(daemon)
    assert f"takes its {contested}" in caplog.text
    with pytest.raises(NetworkError, match=f"replaced by a newer peer.*{contested}"):
        older.start()


def test_only_a_peer_that_has_not_started_can_be_copied(start):
    first = start()
    planned = Peer(first.addresses)
    with pickle.loads(pickle.dumps(planned)) as copied:
        assert_they_meet(first, copied)
        assert copied.addresses[0] in repr(copied)
        with pytest.raises(ConfigError, match="cannot be pickled"):
            pickle.dumps(copied)
    assert repr(planned) == "<Peer that has not started>"


def test_a_damaged_identity_file_is_named_and_left_alone(tmp_path):
    path = tmp_path / "key"
    path.write_text("notes")
    for wrong in path, tmp_path:
        with pytest.raises(ConfigError, match=f"identity file {wrong} "):
            Peer(identity_path=wrong).start()
    assert path.read_text() == "notes"


def test_a_port_that_is_taken_is_named(start):
    taken = start().addresses[0]
    with pytest.raises(NetworkError, match=f"Port {taken.split('/')[4]} is already in use"):
        Peer(host_maddrs=taken).start()


def test_a_free_port_that_another_program_takes_first_is_replaced(start, monkeypatch):
    begin = Daemon.start
    with socket.socket() as rival:

        async def take_the_port(control_path, key, flags):
            monkeypatch.setattr(Daemon, "start", begin)
            rival.bind(("127.0.0.1", int(flags["hostAddrs"].split("/")[4])))
            rival.listen()
            return await begin(control_path, key, flags)

        monkeypatch.setattr(Daemon, "start", take_the_port)
        peer = start()
        assert int(peer.addresses[0].split("/")[4]) != rival.getsockname()[1] > 0
        assert_they_meet(peer, start(peer.addresses))


def test_a_daemon_that_cannot_run_gives_the_remedy(tmp_path, monkeypatch):
    foreign = tmp_path / "p2pd"
    foreign.write_bytes(b"\0 a program for another machine")
    foreign.chmod(0o700)
    monkeypatch.setattr(hivemind_adapter, "DAEMON_PATH", foreign)
    with pytest.raises(NetworkError, match=r"(?s)cannot run on this .*exec format error.*WSL2"):
        Peer().start()
    with monkeypatch.context() as windows, pytest.raises(NetworkError, match="WSL2"):
        windows.setattr(sys, "platform", "win32")
        Peer().start()


def test_a_killed_daemon_is_restarted_and_streams_work_again(start, caplog):
    bootstrap = start()
    peer = start(bootstrap.addresses)
    addresses, victim, other = peer.addresses, handle_of(peer).connect(), handle_of(bootstrap).connect()
    accepted = []

    def greet(stream):
        accepted.append(stream)
        stream.write(b"hello")

    async def is_greeted():
        try:
            stream = await other.transport.open(victim.transport.contact, "/test")
            return await stream.read(5) == b"hello"
        except ConnectionError:
            return False

    victim.run(victim.transport.listen("/test", greet))
    assert other.run(is_greeted())
    for _ in range(2):
        daemon = daemon_of(peer)
        daemon.kill()
        with pytest.raises(ConnectionError):
            victim.run(accepted[-1].read(1))
        eventually(lambda: other.run(is_greeted()))
        assert daemon_of(peer) != daemon
        assert peer.addresses == addresses
        assert_they_meet(peer, bootstrap)
    assert caplog.text.count("is being restarted") == 2


PROGRAM = """
import multiprocessing, select, sys, time
import collabopt

peer = collabopt.Peer(identity_path=sys.argv[1], host_maddrs=sys.argv[2]).start()
multiprocessing.get_context("fork").Process(target=time.sleep, args=[300], daemon=True).start()
print(peer.addresses[0], flush=True)
# One long read would miss a signal that comes just before it, or to another thread.
while not select.select([sys.stdin], [], [], 0.2)[0]:
    pass
"""
ENDINGS = {
    "no shutdown": (lambda program: program.stdin.close(), 0),
    "Ctrl-C": (lambda program: os.killpg(program.pid, signal.SIGINT), -signal.SIGINT),
    "SIGTERM": (lambda program: program.terminate(), -signal.SIGTERM),
    "SIGKILL": (lambda program: program.kill(), -signal.SIGKILL),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_however_a_program_ends_its_forked_worker_keeps_nothing_going(ending, start, tmp_path):
    end, status = ENDINGS[ending]
    key, place = tmp_path / "key", free_address()
    with running(sys.executable, "-c", PROGRAM, key, place) as program:
        address = program.stdout.readline().strip()
        worker, daemon = sorted(psutil.Process(program.pid).children(), key=lambda p: p.name() == "p2pd")
        flags = dict(flag.split("=", 1) for flag in daemon.cmdline()[1:])
        end(program)
        assert program.wait(timeout=60) == status
        assert start(identity_path=key, host_maddrs=place).addresses == [address]
        assert has_ended(daemon)
        assert not os.path.exists(os.path.dirname(flags["-listen"].removeprefix("/unix")))
        if ending.startswith("SIG"):
            assert not has_ended(worker)  # It was there to hold our descriptors, and holds none.


GUEST = """
import asyncio, logging, multiprocessing, os, random, signal, sys, warnings
import numpy, psutil, torch

def settings():
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "start method": multiprocessing.get_start_method(allow_none=True),
        "logging": (logging.root.level, logging.root.handlers[:], logging.getLoggerClass()),
        "level names": [logging.getLevelName(level) for level in range(51)],
        "warnings": (warnings.filters[:], warnings.showwarning),
        "loop policy": type(asyncio.get_event_loop_policy()),
        "environment": dict(os.environ),
        "sharing": torch.multiprocessing.get_sharing_strategy(),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "random": random.getstate(),
        "numpy random": numpy.random.get_state()[1].tobytes(),
        "torch random": torch.get_rng_state().tolist(),
    }

forks = []
os.register_at_fork(before=lambda: forks.append(1))
before = settings()

import collabopt
from collabopt.peer import handle_of
first = collabopt.Peer()
assert "hivemind" not in sys.modules
with first, collabopt.Peer(first.addresses) as second:
    connection = handle_of(second).connect()
    connection.run(connection.directory.announce("run", connection.transport.contact))
    children = psutil.Process().children(recursive=True)
    assert [child.name() for child in children] == ["p2pd", "p2pd"], children
    # So Ctrl-C, which goes to the process group, leaves them running for a program that catches it.
    assert all(os.getpgid(child.pid) != os.getpgid(0) for child in children)
    print("changed:", [name for name, value in settings().items() if value != before[name]], "forks:", forks)
"""


def test_it_is_a_good_guest():
    with running(sys.executable, "-c", GUEST) as program:
        assert program.communicate() == ("changed: [] forks: []\n", "")
