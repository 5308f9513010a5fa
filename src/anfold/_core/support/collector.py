"""Keeps Python's cycle collector out of work that makes many objects and frees none."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_pausers: set[int] = set()  # the threads that have switched it off


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Each collection would walk the whole of a growing graph."""
    if not gc.isenabled():
        yield
        return
    try:
        _pausers.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausers.discard(threading.get_ident())


def _resume_in_child() -> None:
    """Other threads do not come along, so they would never switch it on again."""
    if _pausers - {threading.get_ident()}:
        gc.enable()
    _pausers.intersection_update({threading.get_ident()})


os.register_at_fork(after_in_child=_resume_in_child)
