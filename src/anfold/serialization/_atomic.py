"""Replacing a file whole or not at all, and clearing away what killed attempts have left."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

PREFIX = ".anfold-save-"
STALE_SECONDS = 3600  # where a lock proves nothing, a draft that has not grown for this long counts as abandoned


def replace(target: Path, write: Callable[[Path], None]) -> None:
    """Put at `target` the file that `write` makes at the path which it is given."""
    for scratch in target.parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(scratch)
    with _scratch_folder(target.parent) as scratch:
        draft = scratch / "draft"
        draft.touch()  # shows the permissions that a new file gets, which the writer may not follow
        permissions = (target if target.exists() else draft).stat().st_mode
        write(draft)
        _sync(draft)
        draft.chmod(permissions)
        draft.replace(target)
    with contextlib.suppress(OSError):  # not every file system can do this for a folder
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _own_prefix() -> str:
    """It names the host, because some cluster file systems keep locks for each host apart."""
    return f"{PREFIX}{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder that stays locked while it is in use. The system drops the lock however the process ends."""
    while True:
        scratch = Path(tempfile.mkdtemp(prefix=_own_prefix(), dir=parent))
        try:
            with contextlib.ExitStack() as held:
                try:
                    _lock(held, scratch)
                except (BlockingIOError, FileNotFoundError):  # another save has taken it for abandoned
                    continue
                yield scratch
                return
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _lock(held: contextlib.ExitStack, scratch: Path) -> bool:
    """Lock a scratch folder until `held` closes. False if its file system has no locks, and an error if it is taken."""
    path = scratch / "lock"
    file = held.enter_context(path.open("ab"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
        raise FileNotFoundError(path)
    return True


def _remove_if_abandoned(scratch: Path) -> None:
    if scratch.is_symlink() or scratch.stat().st_uid != os.geteuid():
        return
    changes = [path.stat().st_mtime for path in scratch.iterdir() if path.name != "lock"]
    is_stale = time.time() - max(changes or [scratch.stat().st_mtime]) > STALE_SECONDS
    if is_stale or scratch.name.startswith(_own_prefix()):
        with contextlib.ExitStack() as held:
            if not (_lock(held, scratch) or is_stale):
                return
            shutil.rmtree(scratch, ignore_errors=True)
        scratch.rmdir()  # on NFS the open lock file has kept it
