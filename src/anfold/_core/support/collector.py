"""Keeps Python's cycle collector out of work that makes many objects and frees none."""

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

LAX_THRESHOLD = 100_000  # new objects that are still alive; a step of a large model has fewer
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


def call_with_lax_collector(function: Callable[..., T], /, *args: Any) -> T:
    """What a jitted call records dies when it returns. To collect before that would only bring on full collections.

    The user's code may make cycles for as long as it likes, so the collector stays on.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < LAX_THRESHOLD:
        return function(*args)
    try:
        gc.set_threshold(LAX_THRESHOLD)
        return function(*args)
    finally:
        if gc.get_threshold()[0] == LAX_THRESHOLD:
            gc.set_threshold(usual)


def _resume_in_child() -> None:
    """Other threads do not come along, so they would never switch it on again."""
    if _pausers - {threading.get_ident()}:
        gc.enable()
    _pausers.intersection_update({threading.get_ident()})


os.register_at_fork(after_in_child=_resume_in_child)
