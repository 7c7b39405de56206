"""Where the network daemon can run. This module loads on every system, so that it can say so."""

import errno
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from collabopt.errors import NetworkError

REINSTALL = "pip install --force-reinstall --no-deps hivemind"
OPEN_FILES = 10240
"""Enough for the largest run, and the most that every macOS allows. Each stream takes a descriptor."""


def require_supported_system() -> None:
    """Call it before importing hivemind or uvloop, which fail on Windows with errors of their own."""
    if sys.platform == "win32":
        raise NetworkError(
            "collabopt's network daemon does not run on native Windows.\n"
            "Install WSL2 (`wsl --install`), and run collabopt inside it."
        )


def allow_many_streams() -> None:
    """For a process that is ours. The usual 1,024 open files would end a run at about 450 volunteers."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (most := min(hard, OPEN_FILES) if hard >= 0 else OPEN_FILES):
        with suppress(ValueError, OSError):  # a sandbox may refuse, and few runs need so many
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def cannot_run(daemon: Path, cause: str | OSError) -> NetworkError:
    """The cause on one line, and the remedy on the next."""
    remedy = (
        f"It runs on Linux and macOS, on x86-64 and arm64, where `{REINSTALL}` restores it. "
        "On Windows, use WSL2."
    )
    if isinstance(cause, OSError):
        if cause.errno == errno.EACCES:
            remedy = f"Run `chmod +x {daemon}`. If that disk is mounted noexec, install collabopt on another."
        elif cause.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE):
            remedy = "Free some memory, or raise the limits on processes and open files (`ulimit -u`, `-n`)."
        cause = os.strerror(cause.errno).lower() if cause.errno else str(cause)
    return NetworkError(
        f"The network daemon {daemon} cannot run on this {platform.system()} {platform.machine()} "
        f"machine: {' '.join(cause.split())}.\n{remedy}"
    )
