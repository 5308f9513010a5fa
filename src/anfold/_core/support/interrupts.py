"""Keeps signal handlers, and so Ctrl-C, out of work that must not be seen half done."""

import importlib
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

Handler: TypeAlias = Callable[[int, FrameType | None], object]

_signal = importlib.import_module("_signal")  # `signal` wraps these in conversions that cost far more than they do
_NUMBERS = range(1, 32)  # all but the real-time signals

waiting: dict[int, Handler] = {}  # by their signal's number, the handlers that have been held back
_holds: list["InterruptsHeld"] = []


class InterruptsHeld:
    """Inside, Python's signal handlers wait: for the end of the block, or for `resume` or `deliver`.

    With `busy`, they wait only if the signal comes while that gives true, and otherwise run at once. Only the main
    thread runs handlers, so in any other this does nothing.
    """

    def __init__(self, busy: Callable[[], bool] = lambda: True) -> None:
        self._busy = busy
        self._owner: FrameType | None = None
        self._relays: dict[int, _Relay] = {}

    def __enter__(self) -> None:
        if _in_main_thread():
            self._owner = sys._getframe(1)
            for number in itertools.compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS))):
                if type(handler := _signal.getsignal(number)) is not _Relay:
                    self._relays[number] = relay = _Relay(handler)
                    _signal.signal(number, relay)
            _holds.append(self)

    def __exit__(self, *exception: object) -> None:
        if self._owner is not None:
            self._end()
            if waiting:
                resume(sys._getframe(1))

    def _end(self) -> None:
        self._owner = None
        _holds.remove(self)
        for number, relay in self._relays.items():
            if _signal.getsignal(number) is relay:  # or the block has set a handler of its own
                _signal.signal(number, relay.handler)


class _Relay:
    """Takes the place of a handler during a hold."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        waiting[number] = self.handler
        resume(frame)


_BORDERS = {InterruptsHeld.__enter__.__code__, InterruptsHeld.__exit__.__code__}


def _is_held(frame: FrameType | None) -> bool:
    """A hold counts only while its function runs: a handler that was set inside it may have cut its end short."""
    stack = {each for each, _ in traceback.walk_stack(frame)}
    if any(each.f_code in _BORDERS for each in stack):
        return True
    return any(hold._owner in stack and hold._busy() for hold in _holds)


def resume(frame: Any = None) -> None:
    """Run the handlers that are `waiting`, unless they are still held back. They may raise."""
    frame = frame or sys._getframe(1)
    while waiting and _in_main_thread() and not _is_held(frame):
        number = next(iter(waiting), 0)
        if handler := waiting.pop(number, None):
            handler(number, frame)


def deliver() -> None:
    """Let a waiting Ctrl-C through, even during a hold. Call this where an exception does no harm.

    The user's own handlers go on waiting, since they might look at the tensors that are being computed.
    """
    for number, handler in list(waiting.items()) if waiting and _in_main_thread() else ():
        if handler is _signal.default_int_handler:
            del waiting[number]
            raise KeyboardInterrupt


def _in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _release_in_child() -> None:
    """The thread that would have ended a hold may not exist here."""
    waiting.clear()
    while _holds:
        _holds[-1]._end()


os.register_at_fork(after_in_child=_release_in_child)
