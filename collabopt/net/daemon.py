"""The libp2p daemon, p2pd, as a child process, and the key file that its peer id comes from."""

import asyncio
import logging
import os
import socket
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_der_private_key

from collabopt._util.files import FileLock, atomic_write
from collabopt._util.forks import not_inherited
from collabopt.errors import ConfigError, NetworkError
from collabopt.net import hivemind_adapter
from collabopt.net.addresses import Address
from collabopt.net.platforms import cannot_run
from collabopt.net.settings import PeerConfig

log = logging.getLogger(__name__)

# The start of libp2p's PrivateKey message: the key's type, then the tag and length of its bytes.
_ED25519 = b"\x08\x01\x12\x40"
_RSA = b"\x08\x00\x12"
_LARGEST_FILE = 16 * 1024
# A killed process holds its lock until the kernel has taken it apart.
_LOCK_TRIES, _LOCK_PAUSE = 20, 0.05


@dataclass(frozen=True, repr=False)
class Identity:
    """A key, and the lock that keeps a second peer from using its file."""

    key: bytes
    origin: str
    lock: FileLock | None = None

    @classmethod
    async def acquire(cls, path: Path | None) -> Self:
        """The key in `path`, which is made if missing; without a path, a key for this process only."""
        if path is None:
            return cls(_new_key(), "a key made for this process")
        path = path.expanduser().absolute()
        try:
            key = _read_or_create(path)
            lock = FileLock(path)
        except OSError as error:
            raise ConfigError(
                f"The identity file {path} cannot be used: {error.strerror}. "
                "Give identity_path a file that this user can read, or create."
            ) from None
        try:
            await _take(lock, path)
        except BaseException:
            lock.close()
            raise
        return cls(key, f"the identity file {path}", lock)

    def release(self) -> None:
        if self.lock is not None:
            self.lock.close()


async def _take(lock: FileLock, path: Path) -> None:
    with suppress(OSError):  # Some network file systems cannot lock, and the key is still good.
        for _ in range(_LOCK_TRIES):
            if lock.take():
                return
            await asyncio.sleep(_LOCK_PAUSE)
        raise ConfigError(
            f"The identity file {path} is in use by another running peer. "
            "Stop that peer, or give this one an identity_path of its own."
        )


def _new_key() -> bytes:
    key = Ed25519PrivateKey.generate()
    return _ED25519 + key.private_bytes_raw() + key.public_key().public_bytes_raw()


def _read_or_create(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        atomic_write(path, _new_key(), private=True, replace=False)
    with path.open("rb") as file:
        key = file.read(_LARGEST_FILE)
    if not _is_key(key):
        raise ConfigError(
            f"The identity file {path} does not hold a libp2p private key (Ed25519 or RSA). "
            "Restore it, or name a file that does not exist yet to get a new identity."
        )
    return key


def _is_key(content: bytes) -> bool:
    try:
        if content.startswith(_ED25519):
            secret, public = content[4:36], content[36:]
            return Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw() == public
        if content.startswith(_RSA):
            load_der_private_key(content[len(_RSA) + 2 :], password=None)  # after a two-byte length
            return True
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    return False


RELAY_PROTOCOL = "/libp2p/circuit/relay/0.2.0/hop"

_START_TIMEOUT = 30.0
_STOP_GRACE = 0.3
_ENVIRONMENT = {
    # Otherwise two daemons share a port without a word, and peers that dial each other at the same
    # moment get one TCP connection on which both speak as the client.
    "LIBP2P_TCP_REUSEPORT": "false",
    "GOLOG_LOG_FMT": "nocolor",
}


def daemon_flags(config: PeerConfig, listen: Sequence[Address]) -> dict[str, object]:
    """Initial peers are not among them: the daemon would exit if they were late."""
    flags: dict[str, object] = {
        # With this set, the daemon exits as soon as the control connection that `Calls` holds is gone.
        "idleTimeout": "20s",
        "natPortMap": int(config.upnp),
        # DHT nodes name each other by peer id alone, and libp2p's own DHT turns those into addresses.
        "dhtServer" if listen else "dhtClient": 1,
        # The default limit would cut connections that an outbound-only peer cannot be reached without.
        "connManager": 1,
        "connLo": 2048,
        "connHi": 4096,
        # Not with forceReachabilityPublic: the relay with the wide limits would then start at once, and in
        # half of all starts be replaced for good by the daemon's built-in one, which passes 128 KiB.
        "relay": int(config.use_relay),
        "relayService": int(config.use_relay),
        "autonat": int(config.use_relay),
    }
    flags.update({"hostAddrs": _joined(listen)} if listen else {"noListenAddrs": 1})
    if config.announce_maddrs:
        flags["announceAddrs"] = _joined(config.announce_maddrs)
    if config.use_auto_relay:
        flags.update(autoRelay=1, trustedRelays=_joined(config.initial_peers))
    return flags


def _joined(addresses: Iterable[Address]) -> str:
    return ",".join(map(str, addresses))


class ListenError(NetworkError):
    """The daemon could bind none of its addresses."""


class Daemon:
    """One life of the daemon."""

    def __init__(self, process: subprocess.Popen[bytes], output: socket.socket) -> None:
        self._process = process
        self._output = output
        self._last_words = ""
        self._ready: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        output.setblocking(False)
        asyncio.get_running_loop().add_reader(output.fileno(), self._read_output)

    @classmethod
    async def start(cls, control_path: Path, key: bytes, flags: dict[str, object]) -> Self:
        """Returns once the daemon listens at `control_path`, whose folder must be private."""
        key_path = control_path.with_name("key")
        control_path.unlink(missing_ok=True)
        key_path.write_bytes(key)
        try:
            daemon = cls(*_spawn({**flags, "listen": f"/unix{control_path}", "id": key_path}))
            try:
                await daemon._wait_until_ready()
            except BaseException:
                await daemon.stop()
                raise
        finally:
            key_path.unlink(missing_ok=True)
        return daemon

    async def stop(self) -> None:
        try:
            self._process.terminate()  # so that it can give back its router ports
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_GRACE):
                    while self._process.poll() is None:
                        await asyncio.sleep(0.005)
        finally:
            self._process.kill()
            self._process.wait()
            self._close_output()

    async def _wait_until_ready(self) -> None:
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                ready = await self._ready
        except TimeoutError:
            raise _cannot_run(f"it was not ready after {_START_TIMEOUT:.0f} s") from None
        if ready:
            return
        if "listen" in self._last_words:
            raise ListenError(f"The peer cannot listen: {self._last_words.strip()}\nCheck host_maddrs.")
        raise _cannot_run(f"it exited at once ({self._last_words.strip() or 'with no message'})")

    def _read_output(self) -> None:
        try:
            text = self._output.recv(64 * 1024).decode(errors="replace")
        except BlockingIOError:
            return
        except OSError:
            text = ""
        if text:
            log.debug("p2pd: %s", text.rstrip())
        else:
            self._close_output()
        said = self._last_words + text
        self._last_words = said[-400:]
        if not self._ready.done() and (not text or "Peer ID:" in said):
            self._ready.set_result(bool(text))

    def _close_output(self) -> None:
        if self._output.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._output.fileno())
            self._output.close()


def _spawn(flags: dict[str, object]) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = map(not_inherited, socket.socketpair())
    with theirs:
        try:
            # Popen without preexec_fn runs no Python in the child and needs no SIGCHLD handler.
            process = subprocess.Popen(
                [hivemind_adapter.DAEMON_PATH, *(f"-{name}={value}" for name, value in flags.items())],
                stdin=subprocess.DEVNULL,
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for the host program to handle.
            )
        except OSError as error:
            ours.close()
            raise _cannot_run(error) from None
    return process, ours


def _cannot_run(cause: str | OSError) -> NetworkError:
    return cannot_run(hivemind_adapter.DAEMON_PATH, cause)
