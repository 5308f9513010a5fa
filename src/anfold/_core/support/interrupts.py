"""Holds Ctrl-C back from work that must not be left half done."""

import importlib
import os
import sys
import threading
import traceback
from signal import SIGINT
from types import FrameType
from typing import Any

_signal = importlib.import_module("_signal")  # `signal` wraps these in conversions that cost far more than they do


class InterruptsHeld:
    """Inside, the first Ctrl-C waits for the end of the block or for `deliver`. Any later one gets through at once.

    Only the main thread is ever interrupted. Another signal's exception can skip the end of the block and leave this
    installed, so it holds nothing back once the function with the block has ended.
    """

    def __enter__(self) -> None:
        self._seen = self._waiting = False
        self._owner: FrameType | None = sys._getframe(1)
        self._handler: Any = _signal.getsignal(SIGINT)
        self._installed = callable(self._handler) and _in_main_thread()
        if self._installed:
            _signal.signal(SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_inside = any(each is self._owner for each, _ in traceback.walk_stack(sys._getframe()))
        self._waiting, self._seen = is_inside and not self._seen, True
        if not self._waiting:
            self._handler(number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._installed and _signal.getsignal(SIGINT) is self:
            _signal.signal(SIGINT, self._handler)
        self._owner = None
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
