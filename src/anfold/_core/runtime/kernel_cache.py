"""Object code on disk, so that each kernel is compiled once for a machine.

An entry is named by a hash of all that its code depends on, and starts with a checksum of that name and the code.
Entries appear by an atomic rename. One that is damaged counts as missing, and a cache that cannot be used only costs
time.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
import warnings
from pathlib import Path

from anfold._core.support.settings import cache_folder

MOST_BYTES = 256 << 20  # tens of thousands of kernels; the least recently used go first
WRITES_PER_TRIM = 512
SUFFIX = ".kernel"

_writes = 0


def key_for(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _folder() -> Path:
    return cache_folder() / "kernels"


def _private_folder() -> Path:
    """The cache holds code that we run, so nobody else may be able to put anything there."""
    folder = _folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        warnings.warn(f"the kernel cache {folder} is not used, since other users can write to it", stacklevel=1)
        raise PermissionError(folder)
    return folder


def load(key: str) -> bytes | None:
    try:
        path = _private_folder() / (key + SUFFIX)
        entry = path.read_bytes()
    except OSError:
        return None
    size = hashlib.sha256().digest_size
    if entry[:size] != _checksum(key, entry[size:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return entry[size:]


def store(key: str, code: bytes) -> None:
    global _writes
    with contextlib.suppress(OSError):
        folder = _private_folder()
        if _writes % WRITES_PER_TRIM == 0:
            _trim()
        _writes += 1
        descriptor, temporary = tempfile.mkstemp(SUFFIX, "partial-", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(temporary, folder / (key + SUFFIX))
        except OSError:
            os.unlink(temporary)


def _entries() -> list[tuple[float, int, Path]]:
    """The time of last use, size and path of each entry."""
    found = []
    for path in _folder().glob("*" + SUFFIX):
        with contextlib.suppress(OSError):
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                found.append((status.st_mtime, status.st_size, path))
    return found


def _trim() -> None:
    total = 0
    for _, size, path in sorted(_entries(), reverse=True):
        total += size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def usage() -> tuple[int, int]:
    """How many entries there are, and their bytes."""
    entries = _entries()
    return len(entries), sum(size for _, size, _ in entries)


def clear() -> None:
    for _, _, path in _entries():
        path.unlink(missing_ok=True)
