"""Named Linux network namespaces: making, entering and removing them, and the tools run inside."""

import ctypes
import fcntl
import os
import shutil
import signal
import struct
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

PREFIX = "collabopt"
FOLDER = Path("/run/netns")
PACKAGES = {"ip": "iproute2", "tc": "iproute2", "nft": "nftables"}

CLONE_NEWNET = 0x40000000
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x01, 0x02


class NamespaceError(RuntimeError):
    """A test network could not be built or changed."""


@cache
def why_unavailable():
    """Why this machine cannot build test networks, in words fit for a skipped test, or None if it can."""
    if sys.platform != "linux":
        return "test networks need Linux's network namespaces"
    if os.geteuid() != 0:
        return "test networks need root, to make network namespaces"
    if missing := sorted({package for tool, package in PACKAGES.items() if not shutil.which(tool)}):
        return f"test networks need these packages: {', '.join(missing)}"
    name = unique_name()
    try:
        create(name)
    except NamespaceError as error:
        return f"this machine refuses to make a network namespace: {error}"
    finally:
        remove(name)
    return None


def unique_name():
    """A name that no other network has. It holds the owner's process id, by which `abandoned` judges it."""
    return f"{PREFIX}-{os.getpid()}-{uuid.uuid4().hex[:4]}"


def abandoned():
    """Our namespaces whose owner was killed before it could remove them."""
    names = (path.name for path in FOLDER.glob(f"{PREFIX}-[0-9]*-*"))
    return sorted(name for name in names if not Path("/proc", name.split("-")[1]).exists())


def create(name):
    _tool(["ip", "netns", "add", name])
    ip(name, "link set lo up")


def remove(name):
    """Kill whatever still runs in the namespace, which would otherwise keep it alive, and remove it."""
    if not (FOLDER / name).exists():
        return
    for pid in {int(pid) for pid in _tool(["ip", "netns", "pids", name]).split()} - {os.getpid()}:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    _tool(["ip", "netns", "delete", name])


def enter(name):
    """Move the calling thread, and the threads and processes that it starts from now on, into a namespace."""
    with open(FOLDER / name) as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET):
            raise NamespaceError(f"Cannot enter the namespace {name}: {os.strerror(ctypes.get_errno())}.")


def call(name, function, *args):
    """The result of `function` on a passing thread inside the namespace. Sockets that it opens stay there."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(enter, name).result()
        return thread.submit(function, *args).result()


def ip(name, *commands):
    _tool(["ip", "-netns", name, "-batch", "-"], "\n".join(commands))


def tc(name, *commands):
    _tool(["tc", "-netns", name, "-batch", "-"], "\n".join(commands))


def nft(name, rules):
    _tool(["ip", "netns", "exec", name, "nft", "-f", "-"], rules)


def sysctl(name, key, value):
    call(name, Path("/proc/sys", key.replace(".", "/")).write_text, str(value))


def open_tap(name, device):
    """The descriptor of a new tap device in the namespace. It passes large TCP segments whole."""
    descriptor = call(name, os.open, "/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        request = struct.pack("16sH22x", device.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)
        fcntl.ioctl(descriptor, TUNSETIFF, request)
        fcntl.ioctl(descriptor, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _tool(command, script=""):
    done = subprocess.run(command, input=script + "\n", capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise NamespaceError(f"`{' '.join(command)}` failed: {done.stderr.strip()}\n{script}".strip())
    return done.stdout
