"""Threads take turns at tracing and at each jitted function. A forked child inherits no other thread's turn."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator


class Turn:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        _turns.add(self)


_turns: weakref.WeakSet[Turn] = weakref.WeakSet()
_restorers: list[Callable[[], object]] = []  # of the thread that is tracing, outermost first

tracing = Turn()  # a trace puts stand-ins into optimisers, which no other trace must meet


@contextlib.contextmanager
def restoring(restore: Callable[[], object]) -> Iterator[None]:
    """Call `restore` when this part of a trace ends, or in a forked child where it never will. It may run twice."""
    _restorers.append(restore)
    try:
        yield
    finally:
        try:
            restore()
        finally:
            _restorers.remove(restore)


def _end_other_threads_turns() -> None:
    abandoned = [turn for turn in _turns if not _is_free(turn)]
    for turn in abandoned:
        turn.lock = threading.RLock()
    while tracing in abandoned and _restorers:
        _restorers.pop()()


def _is_free(turn: Turn) -> bool:
    if free := turn.lock.acquire(blocking=False):
        turn.lock.release()
    return free


os.register_at_fork(after_in_child=_end_other_threads_turns)
