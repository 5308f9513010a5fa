"""What each thread is doing: whether it records gradients, and whether `jit` is putting its ops off."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from anfold._core.ir.dtypes import DType
from anfold._core.ir.extents import Shape
from anfold._core.ir.op import Op
from anfold._core.runtime.arrays import Array
from anfold._core.runtime.autocast import Autocast

if TYPE_CHECKING:
    from anfold._core.differentiation.stretches import Stretch
    from anfold._core.differentiation.tape import Edge, Entry

# The layer above hands its tensors and storages to a trace. This one only passes them on, and never looks inside.
Handle: TypeAlias = Any

# The gradients that were asked for, in order and without an edge, and then those that a `.grad` is to keep.
Found: TypeAlias = "Sequence[tuple[Edge | None, Handle | None]]"

FACTORISATION = "a factorisation can fail"  # the reason for a read that is left out where no read is allowed


class Pending(Array):
    """The result of an op that `jit` has put off. Once that op has run, this very object turns into a plain `Array`.

    So whatever holds it, be it a tensor, the tape or a local variable, holds the real value from then on. Until then
    only its type and device are true: `buffer` is the piece of the recording that made it, `offset` its number there.
    """

    __slots__ = ()
    buffer: Any


class Trace(Protocol):
    """What gets the ops instead of their running at once: the recording of a jitted call, or a level of `vmap`."""

    @property
    def piece(self) -> Any:
        """The ops that have not run yet."""

    @property
    def stretches(self) -> dict[Hashable, Stretch] | None:
        """Those that earlier calls of the function have walked, or None if no op is put off."""

    def apply(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        """Put an op off, and record it on the tape if the operands' edges are given."""

    def defer(self, op: Op, operands: Sequence[Handle], sizes: Shape) -> list[Handle] | None:
        """A quicker `apply`, from tensors to new tensors. None if the op has to take the long way."""

    def replay(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What a `replayable` function gives."""

    def constant(self, shared: Array) -> Handle:
        """A Python number, which `shared` holds, as an operand."""

    def overwrite(self, op: Op, operands: Sequence[Handle], sizes: Shape) -> bool:
        """A quicker `apply` and `write` of each result to the operand in its place. False if it has done nothing."""

    def extend_tape(self) -> None:
        """Make the tape entries that `defer` has left out so far."""

    def backward(self, operands: Sequence[Handle | None], options: Hashable, walk: Callable[[], Found]) -> Found:
        """What `walk` gives: gradients that depend only on the tape, on `operands` and on `options`."""

    def write(self, storage: Handle, value: Array) -> None:
        """Give a storage a new value."""

    def moving(self, site: Hashable, starts: Shape) -> Sequence[bool]:
        """For each start of a slice, whether it is to be an input. `site` is the op, shape, lengths and strides."""

    def run(self, reason: str) -> None:
        """Run the ops that were put off."""


class Mode(threading.local):
    grad: bool = True
    autocast: Autocast | None = None
    outer_autocasts: tuple[Autocast | None, ...] = ()  # what each `with autocast` that is still open goes back to
    trace: Trace | None = None
    call: object = None  # stands for the innermost jitted call that is under way
    detect_anomaly: bool = False
    random_state: Callable[[], Array] | None = None  # gives a state for each draw, in the place of our generators
    constant: Callable[[bytes, DType], Array] | None = None  # gives each number, for a trace that keeps them itself


mode = Mode()


def value_of(value: Array, reason: str) -> Array:
    """`value`, with its elements in memory. If it is pending this is a *read*, which `explain` lists with `reason`."""
    if type(value) is Pending:
        value.buffer.settle(value, reason)
    return value


def run_pending(reason: str) -> None:
    """A read of no value in particular, for an effect that must come after all that this thread has put off."""
    if mode.trace is not None:
        mode.trace.run(reason)


@contextlib.contextmanager
def _switched(field: str, state: object) -> Iterator[None]:
    """If Ctrl-C skips the end of the `with`, the field is set back only when the generator is freed.

    By then the jitted call that it was in may have ended and set all fields back, and the old state must not return.
    """
    before, call = getattr(mode, field), mode.call
    try:
        setattr(mode, field, state)
        yield
    finally:
        if mode.call is call:
            setattr(mode, field, before)


def autocast_mode(state: Autocast | None) -> contextlib.AbstractContextManager[None]:
    return _switched("autocast", state)


def grad_mode(enabled: bool) -> contextlib._GeneratorContextManager[None]:  # a decorator too
    return _switched("grad", enabled)


def without_grad(function: Callable[..., object], /, *args: object) -> None:
    """A call under `grad_mode(False)`, at a tenth of the cost."""
    before = mode.grad
    try:
        mode.grad = False
        function(*args)
    finally:
        mode.grad = before


def traced_by(trace: Trace | None) -> contextlib.AbstractContextManager[None]:
    return _switched("trace", trace)


def untraced() -> contextlib.AbstractContextManager[None]:
    """Inside, ops run at once even in a jitted function."""
    return _switched("trace", None)
