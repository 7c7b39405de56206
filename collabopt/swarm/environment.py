"""Everything outside a member that it depends on. Time is the running event loop's."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from collabopt.net.interfaces import Directory, Transport


@dataclass(frozen=True)
class Environment:
    transport: Transport
    directory: Directory
    random: random.Random = field(default_factory=random.Random)
    wall_clock: Callable[[], float] = time.time
    """Only ever compared with itself: unlike the loop's clock, it runs on while a lid is closed."""
    offload: Callable[[Callable[[], Any]], Awaitable[Any]] = asyncio.to_thread
    """Runs work that would keep the loop from its heartbeats."""


def now() -> float:
    return asyncio.get_running_loop().time()
