"""Holds Ctrl-C back from work that must not be left half done."""

import importlib
import os
import threading
from collections.abc import Callable
from signal import SIGINT
from types import FrameType
from typing import Any

_signal = importlib.import_module("_signal")  # `signal` wraps these in conversions that cost far more than they do


class InterruptsHeld:
    """Inside, the first Ctrl-C waits for the end of the block or for `deliver`. Any later one gets through at once.

    So does one that arrives in a frame that `is_safe`. Only the main thread is ever interrupted.
    """

    def __init__(self, is_safe: Callable[[FrameType | None], bool] = lambda frame: False) -> None:
        self._is_safe = is_safe
        self._seen = self._waiting = False

    def __enter__(self) -> None:
        self._handler: Any = _signal.getsignal(SIGINT)
        self._installed = callable(self._handler) and _in_main_thread()
        if self._installed:
            _signal.signal(SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._waiting, self._seen = not self._seen and not self._is_safe(frame), True
        if not self._waiting:
            self._handler(number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._installed and _signal.getsignal(SIGINT) is self:
            _signal.signal(SIGINT, self._handler)
        if self._waiting:
            self(SIGINT, None)


def deliver() -> None:
    """Let a waiting Ctrl-C through. Call this where an exception does no harm."""
    held = _signal.getsignal(SIGINT)
    if type(held) is InterruptsHeld and held._waiting and _in_main_thread():
        held(SIGINT, None)


def _in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _release_in_child() -> None:
    """The thread that would have ended the block may not exist here."""
    while type(held := _signal.getsignal(SIGINT)) is InterruptsHeld:
        _signal.signal(SIGINT, held._handler)


os.register_at_fork(after_in_child=_release_in_child)
