"""A *piece* is what a jitted call records between two reads. It runs as one program."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from anfold._core.differentiation.mode import Pending
from anfold._core.differentiation.tape import SPARE_BYTES, JittedCall, compacted
from anfold._core.runtime import background
from anfold._core.runtime.arrays import Array, Holder
from anfold._core.runtime.backend import Program
from anfold._core.support.references import held_elsewhere, holds_alone_at
from anfold._core.tensor.storage import Storage
from anfold._core.tracing.numbering import Numbering
from anfold._core.tracing.paths import PathNode
from anfold._core.tracing.recovery import Cause, Recovery, Write

if TYPE_CHECKING:
    from anfold._core.tracing.recording import Recording

_REMOVED: Any = None  # stands in the list of inputs for a moment, while their other holders are counted


class Ending(NamedTuple):
    """What chooses a program besides its path."""

    donated: tuple[tuple[int, int], ...]  # the place of each input that is overwritten, and its new value's number
    alive: tuple[int, ...]  # the numbers of the other results that something still holds

    @property
    def outputs(self) -> list[int]:
        return [number for _, number in self.donated] + list(self.alive)


class Piece(Numbering):
    """It stands in for the `buffer` of each of its pending values, and so has a buffer's `pins` and `nbytes`."""

    pins = nbytes = 0

    def __init__(self, recording: Recording, root: PathNode, call: JittedCall, lock: threading.RLock) -> None:
        super().__init__(root, call, lock)
        self.recording: Recording | None = recording  # None once the call has ended
        self.open = True  # until its outputs are chosen; from then on no result may gain a holder
        self.greatest: dict[int, int] = {}  # by its place, the greatest element of each input that was an index
        # Each write's time and the number of the value that it replaced, which a `Recovery` needs. A storage whose
        # value was an input is in `written`. Any other must not be kept alive, or it would become an output.
        self.written: dict[Storage, tuple[int, int]] = {}
        self.rewritten: list[tuple[weakref.ref[Storage], int, int]] = []
        self._donated: list[Storage] = []
        self._recovery: Recovery | None = None

    def ending(self) -> Ending:
        """Decide what the program must give, and make sure that nothing else can read the arrays that it overwrites."""
        inputs, donated, self.open = self.inputs, {}, False
        self.close()
        for storage, (_, replaced) in self.written.items():
            place = ~replaced
            if inputs[place].meta.dense and place not in donated:
                donated[place] = storage.value.offset
                self._donated.append(storage)
        alive = itertools.filterfalse(set(donated.values()).__contains__, held_elsewhere(self.values))
        ending = Ending(tuple(donated.items()), tuple(sorted(alive)))
        if background.unfinished:  # The last call holds its arrays while it runs, so the count must wait for it.
            background.wait()
        for place in donated:
            if not holds_alone_at(inputs, place) or inputs[place].buffer.pins:
                self._take_from_others(place)
        return ending

    def _take_from_others(self, place: int) -> None:
        """Make the input at `place` safe to overwrite, by giving a copy to all else that holds its memory.

        Often the only others are inputs that are slices of it, as of a ring buffer. Those are copied first, and then
        the whole need not be.
        """
        holder, inputs = Holder(), self.inputs
        holder.value, inputs[place] = inputs[place], _REMOVED
        try:
            for at, other in enumerate(inputs):
                if (
                    other is not _REMOVED
                    and other.buffer is holder.value.buffer
                    and other.meta is not holder.value.meta
                ):
                    low, high = other.meta.byte_span()
                    backend = other.meta.device.backend
                    inputs[at] = Array(backend.allocate(high - low), -low, other.meta)
                    backend.copy(inputs[at].address + low, other.address + low, high - low)
            other = _REMOVED
            if not holder.is_sole_owner():
                holder.claim()
        finally:
            inputs[place] = holder.value

    def run(self, program: Program, ending: Ending, is_last: bool) -> None:
        """Turn the pending values that are alive into real ones. If the program fails, nothing has changed."""
        arrays = program.start(self.inputs) if is_last else program(self.inputs)
        if len(self.written) > len(self._donated):  # a GPU holds back only the writes into donated memory
            program.confirm()
        results: dict[int, Any] = self.values
        for number, array in zip(ending.outputs, arrays):
            value = results[number]
            value.buffer, value.offset, value.meta = array.buffer, array.offset, array.meta
            value.__class__ = Array
        for storage, array in zip(self._donated, arrays):
            storage.value = array
        self._forget()
        if parts := [v for v in map(results.__getitem__, ending.alive) if v.buffer.nbytes > v.meta.nbytes]:
            _copy_small_parts(parts)

    def abandon(self, cause: Cause) -> None:
        """Give up the program, unless it has run. What is still pending gets its value when it is first used."""
        self.open = False
        self.close()
        if self.values and self._recovery is None:
            histories = {storage: [Write(*write)] for storage, write in self.written.items()}
            for reference, time, replaced in self.rewritten:
                if (storage := reference()) is not None and type(storage.value) is Pending:
                    histories.setdefault(storage, []).append(Write(time, replaced))
            alive: list[int] = []
            self._recovery = recovery = Recovery(self.node, self.inputs, alive, cause)
            for storage, writes in histories.items():
                storage.value = self.value(recovery.add_storage(writes, storage.value.offset), storage.value.meta)
            alive += [number for number in held_elsewhere(self.values) if number < self.node.count]
        self._forget()

    def _forget(self) -> None:
        self.written, self.rewritten, self._donated, self.values, self.inputs = {}, [], [], {}, []

    def settle(self, value: Pending, reason: str) -> None:
        """Make a value of this piece real. Any thread may ask."""
        if (recording := self.recording) is not None:
            recording.run(reason, self)
        with self._lock:
            if type(value) is Pending:
                self.abandon(Cause.INTERRUPTED)  # in case a second Ctrl-C has kept the call from doing so
                assert self._recovery is not None
                _become(value, self._recovery.take(value.offset))


def _become(value: Any, array: Array) -> None:
    value.buffer, value.offset, value.meta, value.__class__ = array.buffer, array.offset, array.meta, Array


def _copy_small_parts(parts: Sequence[Array]) -> None:
    """Copy results that would keep a much larger buffer alive. Those that fill most of one together stay in it."""
    used: collections.Counter[object] = collections.Counter()
    for part in parts:
        used[part.buffer] += part.meta.nbytes
    for part in parts:
        if part.buffer.nbytes > 2 * used[part.buffer] + SPARE_BYTES:
            copy = compacted(part)
            part.buffer, part.offset, part.meta = copy.buffer, copy.offset, copy.meta
