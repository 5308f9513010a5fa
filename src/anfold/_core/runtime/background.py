"""The end of a jitted call's program, which the workers run while Python goes on.

Only work that cannot fail is left to them, and only on memory that no other library shares. So it is enough to `wait`
before anything takes an array's address or asks who else holds it.
"""

import atexit
import os
import threading
from collections.abc import Callable

unfinished: list[Callable[[], None]] = []  # at most one; it returns when its work is done, and keeps its memory alive
_lock = threading.RLock()
_allowed = True


def start(begin: Callable[[], None], finish: Callable[[], None]) -> None:
    """`finish` must do no harm if it is called twice, or without `begin`: Ctrl-C may come between any two lines."""
    with _lock:
        wait()
        unfinished.append(finish)
        begin()
        if not _allowed:
            wait()


def wait() -> None:
    with _lock:
        if unfinished:
            unfinished[0]()
            unfinished.clear()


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
