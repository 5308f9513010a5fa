"""The end of a jitted call's program, which the workers run while Python goes on.

That part cannot fail, and uses no memory that another library shares. So it is enough to `wait` before anything takes
an array's address or asks who else holds it.
"""

import atexit
import os
import threading
from collections.abc import Callable
from typing import NamedTuple


class Work(NamedTuple):
    finish: Callable[[], None]  # returns once the workers rest, and keeps their memory alive until then
    writes: Callable[[object], bool]  # whether they may write to a buffer


unfinished: list[Work] = []  # at most one
_lock = threading.RLock()
_allowed = True


def start(begin: Callable[[], None], work: Work) -> None:
    """`work.finish` must do no harm if it is called twice, or without `begin`: Ctrl-C may come between two lines."""
    with _lock:
        wait()
        unfinished.append(work)
        begin()
        if not _allowed:
            wait()


def wait() -> None:
    with _lock:
        for work in unfinished:
            work.finish()
        unfinished.clear()


def wait_to_read(buffer: object) -> None:
    """Wait only if the workers may write to `buffer`."""
    for work in unfinished:
        if work.writes(buffer):
            wait()


def forbid() -> None:
    """From now on every call finishes its work, since foreign code has an address that it may use at any time."""
    global _allowed
    _allowed = False
    wait()


def _before_fork() -> None:
    _lock.acquire()
    wait()


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
atexit.register(wait)
