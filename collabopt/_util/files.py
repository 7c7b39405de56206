"""Atomic writes, locks that end with their process, and private folders that do not pile up."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from collabopt._util.forks import not_inherited

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_path(target: Path, *, private: bool = False, replace: bool = True) -> Iterator[Path]:
    """A path at which to make a file or a folder. It becomes `target` once it is whole and on the disk.

    Only this user can read a `private` file. Any other gets the mode of the file that it replaces, or else
    the umask's. Without `replace`, a file that exists is kept, even if another process has only just made it.
    What is inside a folder keeps its modes.
    """
    scratch = ScratchFolder(target.parent, ".collabopt-saving-")
    try:
        draft = scratch.path / "draft"
        yield draft
        if draft.is_file():
            (plain := scratch.path / "plain").touch()
            mode = 0o600 if private else stat.S_IMODE((target if target.is_file() else plain).stat().st_mode)
            _sync(draft)
            with suppress(OSError):  # some file systems have no modes
                draft.chmod(mode)
        else:
            for path in (*draft.rglob("*"), draft):
                (_sync if path.is_file() else sync_folder)(path)
        if replace:
            draft.replace(target)
        else:
            _link(draft, target)
    finally:
        scratch.remove()
    sync_folder(target.parent)


def atomic_write(target: Path, content: bytes, *, private: bool = False, replace: bool = True) -> None:
    with atomic_path(target, private=private, replace=replace) as draft:
        draft.write_bytes(content)


def _link(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except OSError:  # it exists, or this file system has no hard links
        if not target.exists():
            draft.replace(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # not every file system can
        _sync(path)


class FileLock:
    """An exclusive lock on an existing file or folder. The kernel drops it however the process ends."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        not_inherited(self)

    def fileno(self) -> int:
        return self._descriptor

    def take(self) -> bool:
        """False if someone else holds it."""
        import fcntl  # Late, since this module must load on Windows.

        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class ScratchFolder:
    """A folder that only this user can enter. Making one removes those that killed processes left."""

    def __init__(self, parent: Path, prefix: str) -> None:
        sweep(parent, prefix)
        # Another process's sweep can take a new folder before we have locked it.
        while not self._claim(Path(tempfile.mkdtemp(prefix=prefix, dir=parent))):
            pass

    def _claim(self, path: Path) -> bool:
        try:
            lock = FileLock(path)
        except FileNotFoundError:
            return False
        try:
            ours = lock.take() and path.exists()
        except OSError:  # This file system has no locks, so nobody sweeps it either.
            ours = True
        if ours:
            self.path, self._lock = path, lock
        else:
            lock.close()
        return ours

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def sweep(parent: Path, prefix: str) -> None:
    for path in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            if path.lstat().st_uid != os.getuid():
                continue
            with closing(FileLock(path)) as lock:
                if lock.take():  # An orphaned daemon may remove its socket meanwhile.
                    shutil.rmtree(path, ignore_errors=True)
