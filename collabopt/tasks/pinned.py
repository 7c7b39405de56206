"""Files that an owner pins by size and SHA-256, fetched over https from public addresses only."""

import hashlib
import http.client
import ipaddress
import os
import re
import socket
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import urljoin, urlsplit

from pydantic import field_validator

from collabopt.config import Config
from collabopt.errors import ConfigError, NetworkError
from collabopt.tasks.downloads import Download, cache_folder
from collabopt.tasks.fields import ByteCount, Word

MAX_REDIRECTS = 5
PATIENCE = 60.0
SLOWEST_RATE = 10_000
"""Bytes a second, on average. A server that drips slower than this is given up."""

_GLOBAL_IPV6 = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        # These forms carry an IPv4 address, which is where the packets end up.
        inner = (
            ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        )
        return is_public(str(inner)) if inner else ip in _GLOBAL_IPV6 and ip.is_global
    return ip.is_global and not ip.is_multicast


def _check_url(url: str) -> str:
    if len(url) > 4096 or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("an address has up to 4096 ASCII characters, and %20 for a space")
    parts = urlsplit(url)
    if parts.scheme != "https" or not parts.hostname or parts.port == 0:
        raise ValueError("it must begin with https:// and a host. A run file cannot name a local file")
    if "@" in parts.netloc:
        raise ValueError("it cannot hold a user name or password, since every volunteer reads it")
    return url


class PinnedFile(Config):
    url: str
    sha256: Word
    size: ByteCount

    @field_validator("url")
    @classmethod
    def _is_https(cls, url: str) -> str:
        return _check_url(url)

    @field_validator("sha256")
    @classmethod
    def _is_a_digest(cls, digest: str) -> str:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise ValueError("give the 64 hexadecimal digits that sha256sum prints")
        return digest

    @property
    def name(self) -> str:
        """Never unquoted, so it holds no slash."""
        return urlsplit(self.url).path.rpartition("/")[2].strip(".") or "data"

    def download(self) -> Download:
        cached = (cache_folder() / self.sha256).is_file()
        return Download(self.name, str(urlsplit(self.url).hostname), self.size, cached, self._fetch)

    def copy_in(self, own: Path) -> Path:
        """The volunteer's copy: the file itself, or the one of this name in their folder."""
        path = own / self.name if own.is_dir() else own
        if not self._is(path):
            raise ConfigError(
                f"{path} is missing, or is not the {self.name} that the run pins ({self.size} bytes, SHA-256 "
                f"{self.sha256}). Give --data a folder with the run's files, or leave it out to fetch them."
            )
        return path

    def _is(self, path: Path) -> bool:
        try:
            if not path.is_file() or path.stat().st_size != self.size:
                return False
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256
        except OSError:
            return False

    def _fetch(self) -> Path:
        path = cache_folder() / self.sha256
        if self._is(path):
            return path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
                draft = Path(scratch, "draft")
                with draft.open("wb") as file, _opened(self.url) as response:
                    self._receive(response, file)
                if not self._is(draft):
                    raise ValueError(f"it is not the file of {self.size} bytes whose SHA-256 the run pins")
                os.replace(draft, path)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # An HTTPException can quote the server, whose words must not drive a terminal.
            cause = repr(error) if isinstance(error, http.client.HTTPException) else error
            raise NetworkError(
                f"Cannot fetch {self.url}: {cause}. If you have a copy, give it with --data."
            ) from None
        return path

    def _receive(self, response: http.client.HTTPResponse, file: IO[bytes]) -> None:
        received, start = 0, time.monotonic()
        while piece := response.read1(min(1 << 20, self.size + 1 - received)):
            received += len(piece)
            if received > self.size:
                raise ValueError(f"it is longer than the {self.size} bytes that the run pins")
            if time.monotonic() - start > PATIENCE + received / SLOWEST_RATE:
                raise ValueError("the server sends it too slowly")
            file.write(piece)


@contextmanager
def _opened(url: str) -> Iterator[http.client.HTTPResponse]:
    for _ in range(MAX_REDIRECTS + 1):
        parts = urlsplit(url)
        host, port = str(parts.hostname), parts.port or 443
        with closing(http.client.HTTPSConnection(host, port)) as connection:
            with _connect(host, port) as plain:
                connection.sock = ssl.create_default_context().wrap_socket(plain, server_hostname=host)
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", target, headers={"User-Agent": "collabopt"})
            with connection.getresponse() as response:
                if response.status == 200:
                    yield response
                    return
                if response.status not in (301, 302, 303, 307, 308):
                    raise ValueError(f"the server answered with status {response.status}")
                try:
                    url = _check_url(urljoin(url, response.getheader("Location", "")))
                except ValueError:
                    raise ValueError("it redirects to something that is not an https address") from None
    raise ValueError(f"it redirects more than {MAX_REDIRECTS} times")


def _connect(host: str, port: int) -> socket.socket:
    """To the very address that was checked: a second look-up could give another."""
    addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if private := [address for address in addresses if not is_public(address)]:
        raise ValueError(f"{host} is at {private[0]}, and a run may only fetch from public addresses")
    failure = OSError(f"{host} has no address")
    for address in addresses[:4]:
        try:
            return socket.create_connection((address, port), PATIENCE)
        except OSError as error:
            failure = error
    raise failure
