"""Marks in the GPU's queue of work, to wait for and to time."""

from __future__ import annotations

import weakref
from typing import Any

from anfold._core.backends.cuda import driver
from anfold._core.differentiation.mode import run_pending
from anfold._core.support.errors import error

# The driver's events that no `Event` holds any more, by GPU and flags. A finaliser cannot call the driver to free them.
_spare: weakref.WeakKeyDictionary[driver.Gpu, dict[int, list[Any]]] = weakref.WeakKeyDictionary()


def _check_no_stream(op: str, stream: object) -> None:
    if stream is not None:
        raise error(NotImplementedError, op, "stream is not supported: all work runs on one stream")


class Event:
    """A mark that the GPU passes once it has done the work that was queued before `record`.

    Only with `enable_timing` does it note when. With `blocking`, `synchronize` sleeps instead of spinning.
    `interprocess` and `external` are not supported.
    """

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> None:
        if interprocess or external:
            raise error(NotImplementedError, "Event", "interprocess=True and external=True are not supported")
        self._timed, self._blocking = bool(enable_timing), bool(blocking)
        self._handle: Any = None  # made by the first `record`, so that until then no GPU is needed

    def record(self, stream: None = None) -> None:
        """Put the mark after all work so far. Inside `jit` that work is run first, as at any read."""
        _check_no_stream("record", stream)
        run_pending("Event.record")
        gpu = driver.gpu()
        with driver.lock:
            if self._handle is None:
                names = gpu.api.CUevent_flags
                flags = (
                    names.CU_EVENT_DISABLE_TIMING * (not self._timed) | names.CU_EVENT_BLOCKING_SYNC * self._blocking
                )
                spare = _spare.setdefault(gpu, {}).setdefault(flags, [])
                self._handle = spare.pop() if spare else gpu.call("cuEventCreate", flags)
                weakref.finalize(self, spare.append, self._handle)
            gpu.call("cuEventRecord", self._handle, gpu.stream)

    def query(self) -> bool:
        """Whether the GPU has passed the mark. True if it was never recorded."""
        return self._handle is None or driver.gpu().has_passed(self._handle)

    def synchronize(self) -> None:
        """Wait until the GPU has passed the mark."""
        if self._handle is not None:
            driver.gpu().call("cuEventSynchronize", self._handle)

    def wait(self, stream: None = None) -> None:
        """Make later work wait for the mark, which on the one stream it does anyway."""
        _check_no_stream("wait", stream)

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this mark to `end_event`. The GPU must have passed both."""
        for event in (self, end_event):
            if not event._timed or event._handle is None:
                raise error(ValueError, "elapsed_time", "both events must have enable_timing=True, and be recorded")
        if not (self.query() and end_event.query()):
            raise error(RuntimeError, "elapsed_time", "the GPU has not passed both events yet. Call synchronize first")
        return float(driver.gpu().call("cuEventElapsedTime", self._handle, end_event._handle))

    def __reduce__(self) -> Any:
        raise error(TypeError, "Event", "cannot be copied or pickled")  # a copy could outlive the mark that it shares
