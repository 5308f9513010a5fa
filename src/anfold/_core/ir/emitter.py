"""The interface that gradient rules and expansions are written against.

A rule computes with terms. Their emitter decides what that means: the graph emitter records each op, and the eager
emitter runs it at once. Ops are found by name here because they are declared in the layer above.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from anfold._core.ir.dtypes import DType, Number, bool_, encode, widened
from anfold._core.ir.extents import Extent, Shape, Symbolic, product
from anfold._core.ir.op import REGISTRY, Op
from anfold._core.ir.types import TensorType
from anfold._core.support.errors import error

Operand: TypeAlias = "Term | Number | Symbolic"
Gradients: TypeAlias = "Sequence[Term | None]"
Side: TypeAlias = "Callable[..., Sequence[Term]]"  # of a conditional: takes an emitter and the operands


class UnknownValueError(RuntimeError):
    """A rule needs the value of a term that has none yet, so it can only run on the eager emitter."""


def named(name: str, *attributes: Any) -> Op:
    return REGISTRY[name](*attributes)


class Emitter:
    def emit(self, op: Op, inputs: Sequence[Term], sizes: Shape = ()) -> Sequence[Term]:
        """Record or run one op on real operands."""
        raise NotImplementedError

    def read(self, term: Term) -> NDArray[Any]:
        """The elements of `term`, for a rule that must know them. No gradient flows through what it does with them."""
        raise NotImplementedError

    def branch(self, predicate: Term, if_true: Side, if_false: Side, operands: Sequence[Term]) -> Sequence[Term]:
        """`cond`, on a 0-d predicate and real operands."""
        raise NotImplementedError

    def cond(self, predicate: Term, if_true: Side, if_false: Side, operands: Sequence[Term]) -> Sequence[Term]:
        """`if_true(emit, *operands)` if `predicate`, one boolean, holds, and else `if_false(emit, *operands)`.

        Both sides give terms of the same types, and compute only with the emitter and the terms that they are given.
        """
        if predicate.dtype is not bool_ or predicate.type.size != 1:
            raise error(RuntimeError, "cond", f"the condition must be one boolean, got {predicate.type}")
        return self.branch(predicate.reshape(()), if_true, if_false, [term.real() for term in operands])

    def apply(self, op: Op, inputs: Sequence[Term], sizes: Shape = ()) -> Sequence[Term]:
        """Emit one op. Symbolic zeros pass through a linear op, and become real for any other."""
        if Zero in map(type, inputs):
            if op.linear and all(isinstance(term, Zero) for term in inputs):
                return [Zero(self, result) for result in op.infer(tuple(term.type for term in inputs), sizes)]
            inputs = [term.real() for term in inputs]
        return self.emit(op, inputs, sizes)

    def __call__(self, op: Op, *inputs: Term, sizes: Shape = ()) -> Term:
        """Emit an op with one result."""
        return self.apply(op, inputs, sizes)[0]

    def constant(self, value: Number | Symbolic, dtype: DType) -> Term:
        if isinstance(value, Symbolic):
            return self(named("size", dtype), sizes=(value,))
        return self(named("constant", dtype, encode(value, dtype)))

    def full(self, type: TensorType, value: Number) -> Term:
        return self.constant(value, type.dtype).broadcast(type.shape)

    def iota(self, extent: Extent, axes_after: int = 0) -> Term:
        """0, 1, 2, ... as int64, shaped to broadcast along the axis that has `axes_after` more behind it."""
        return self(named("iota"), sizes=(extent,)).reshape((extent,) + (1,) * axes_after)

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        return parts[0] if len(parts) == 1 else self(named("concat", axis), *parts)


class Term:
    """A typed value with arithmetic. Numbers take the dtype of the term beside them, and shapes broadcast."""

    __slots__ = ("emit", "type")
    emit: Emitter
    type: TensorType

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def real(self) -> Term:
        """This term in a form that a kernel can read."""
        return self

    def lift(self, other: Operand) -> Term:
        return other if isinstance(other, Term) else self.emit.constant(other, self.type.dtype)

    def call(self, name: str, *others: Operand) -> Term:
        """The elementwise op called `name`, on this term and `others`."""
        return self.emit(named(name), self, *map(self.lift, others))

    def __add__(self, other: Operand) -> Term:
        return self if isinstance(other, Zero) else self.call("add", other)

    def __sub__(self, other: Operand) -> Term:
        return self if isinstance(other, Zero) else self.call("sub", other)

    def __mul__(self, other: Operand) -> Term:
        return other * self if isinstance(other, Zero) else self.call("mul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.call("div", other)

    def __radd__(self, other: Number) -> Term:
        return self + other

    def __rmul__(self, other: Number) -> Term:
        return self * other

    def __rsub__(self, other: Number) -> Term:
        return self.lift(other) - self

    def __rtruediv__(self, other: Number) -> Term:
        return self.lift(other) / self

    def __neg__(self) -> Term:
        return self.call("neg")

    def __lt__(self, other: Operand) -> Term:
        return self.call("lt", other)

    def __le__(self, other: Operand) -> Term:
        return self.call("le", other)

    def __gt__(self, other: Operand) -> Term:
        return self.lift(other) < self

    def __ge__(self, other: Operand) -> Term:
        return self.lift(other) <= self

    def __and__(self, other: Operand) -> Term:
        return self.call("bitwise_and", other)

    def __or__(self, other: Operand) -> Term:
        return self.call("bitwise_or", other)

    def __invert__(self) -> Term:
        return self.call("bitwise_not")

    def eq(self, other: Operand) -> Term:
        return self.call("eq", other)

    def ne(self, other: Operand) -> Term:
        return self.call("ne", other)

    def exp(self) -> Term:
        return self.call("exp")

    def log(self) -> Term:
        return self.call("log")

    def sqrt(self) -> Term:
        return self.call("sqrt")

    def select(self, chosen: Operand, other: Operand) -> Term:
        """`chosen` where this condition holds, else `other`. At least one of them is a term."""
        model = chosen if isinstance(chosen, Term) else other
        assert isinstance(model, Term) and self.dtype is bool_
        return self.emit(named("where"), self, model.lift(chosen), model.lift(other))

    def after(self, *earlier: Term) -> Term:
        """This value, for work that must neither start before `earlier` exist nor be shared with earlier work."""
        return self.emit(named("after"), self, *earlier)

    def cast(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else self.emit(named("cast", dtype), self)

    def widen(self) -> Term:
        """As float32 if this is half precision."""
        return self.cast(widened(self.dtype))

    def reshape(self, shape: Iterable[Extent]) -> Term:
        shape = tuple(shape)
        return self if shape == self.shape else self.emit(named("reshape"), self, sizes=shape)

    def broadcast(self, shape: Shape) -> Term:
        return self if shape == self.shape else self.emit(named("broadcast"), self, sizes=shape)

    def permute(self, order: Iterable[int]) -> Term:
        order = tuple(order)
        return self if order == tuple(range(self.rank)) else self.emit(named("permute", order), self)

    def transpose(self) -> Term:
        """Swap the last two axes."""
        return self.permute((*range(self.rank - 2), self.rank - 1, self.rank - 2))

    def unsqueeze(self, *axes: int) -> Term:
        """Add axes of extent one, at these places in the result."""
        extents = iter(self.shape)
        return self.reshape(1 if axis in axes else next(extents) for axis in range(self.rank + len(axes)))

    def slice(self, axis: int, start: Extent, length: Extent, step: Extent = 1) -> Term:
        return self.emit(named("slice", (axis,), ()), self, sizes=(start, length, step))

    def reduce(self, name: str, axes: Iterable[int], keep: bool = False) -> Term:
        axes = tuple(sorted(axes))
        return self.emit(named(name, axes, keep), self) if axes else self

    def sum(self, axes: Iterable[int], keep: bool = False) -> Term:
        return self.reduce("sum", axes, keep)

    def count(self, axes: Iterable[int]) -> Extent:
        return product(self.shape[axis] for axis in axes)

    def mean(self, axes: Sequence[int], keep: bool = False) -> Term:
        return self.sum(axes, keep) / self.count(axes)

    def sum_to(self, shape: Shape) -> Term:
        """Undo the broadcasting of `shape`."""
        return self if shape == self.shape else self.emit(named("sum_to"), self, sizes=shape)

    def __matmul__(self, other: Term) -> Term:
        """The product of the last two axes. The batch axes before them are equal."""
        return self.emit(named("matmul", self.rank - 2, 1), self, other)


class Zero(Term):
    """The absence of a gradient. Arithmetic on it emits nothing; what is added to it has its shape."""

    __slots__ = ()

    def __init__(self, emit: Emitter, type: TensorType) -> None:
        self.emit = emit
        self.type = type

    def real(self) -> Term:
        return self.emit.full(self.type, 0)

    def __add__(self, other: Operand) -> Term:
        return self.lift(other)

    def __sub__(self, other: Operand) -> Term:
        return -self.lift(other)

    def __mul__(self, other: Operand) -> Term:
        if not isinstance(other, Term):
            return self
        return Zero(self.emit, named("mul").infer((self.type, other.type), ())[0])

    __truediv__ = __mul__


class Use(NamedTuple):
    """One application of an op, as its gradient rule sees it."""

    emit: Emitter
    inputs: Sequence[Term]
    sizes: Shape
    outputs: Sequence[Term]
    douts: Sequence[Term]  # a `Zero` for each result that got no gradient, but never for all of them
    wants: Sequence[bool]  # the operands whose gradient will be used

    @property
    def out(self) -> Term:
        return self.outputs[0]

    @property
    def dout(self) -> Term:
        return self.douts[0]

    def recomputed(self, op: Op) -> Sequence[Term]:
        """The outputs, computed again so that the tape need not keep them. In a traced graph this costs nothing."""
        return self.emit.apply(op, self.inputs, self.sizes)
