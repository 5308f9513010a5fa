"""Work of a jitted call that the workers do while Python goes on: the end of its program, or a head start on it.

Neither raises. The first uses no memory that another library shares, and the second reads only what its call would have
read later. So it is enough to `wait` before anything takes an array's address or asks who else holds it.
"""

import atexit
import os
import threading
from collections.abc import Callable

unfinished: list[Callable[[], None]] = []  # at most one; it returns once the workers rest, and keeps their memory alive
_lock = threading.RLock()
_allowed = True


def start(begin: Callable[[], None], finish: Callable[[], None]) -> None:
    """`finish` must do no harm if it is called twice, or without `begin`: Ctrl-C may come between any two lines.

    With the `finish` of the work that is under way, `begin` adds to that work.
    """
    with _lock:
        if finish not in unfinished:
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
