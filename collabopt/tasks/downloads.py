"""A file that a run needs, known by its size before any of it is fetched."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path


@dataclass(frozen=True)
class Download:
    """A file of `size` bytes from `source`. `fetch` brings it to this machine, and gives its path."""

    name: str
    source: str
    size: int
    cached: bool
    fetch: Callable[[], Path] = field(repr=False, compare=False)


def cache_folder() -> Path:
    return user_cache_path("collabopt") / "data"


def in_units(size: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
