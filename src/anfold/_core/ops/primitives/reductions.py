"""The reduction family, scans and sorting."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from anfold._core.ir.dtypes import extremes, float_limits, int64
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.layout import Ints, inverse_order
from anfold._core.ir.op import Arrays, Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.movement import Flip


class Reduction(Op):
    """Combines the elements along `axes`, which are sorted, with the loop function `function`."""

    axes: Ints
    keep: bool
    function: ClassVar[str]
    reference: ClassVar[Callable[..., Any]]

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        dtype, shape = inputs[0]
        kept = [1 if axis in self.axes else n for axis, n in enumerate(shape) if self.keep or axis not in self.axes]
        return (TensorType(dtype, tuple(kept)),)

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        (x,) = inputs
        wide = x.astype(np.float64) if x.dtype.kind == "f" else x
        return [type(self).reference(wide, self.axes, keepdims=self.keep)]

    def spread(self, result: Term) -> Term:
        """A term of the result's shape, made ready to broadcast against the operand."""
        return result if self.keep else result.unsqueeze(*self.axes)


class Sum(Reduction):
    function = "add"
    linear = True
    reference = np.sum

    def backward(self, use: Use) -> Gradients:
        return [self.spread(use.dout).broadcast(use.inputs[0].shape)]


class Prod(Reduction):
    function = "mul"
    reference = np.prod

    def backward(self, use: Use) -> Gradients:
        """Each element gets the product of the others. That is `out / x`, unless `out` has lost what they were."""
        operands = [use.inputs[0], self.spread(use.out), self.spread(use.dout)]
        return use.emit.cond(use.emit(AllNormal(), use.out), self._by_division, self._by_scans, operands)

    def _by_division(self, emit: Emitter, x: Term, out: Term, dout: Term) -> list[Term]:
        return [(dout.widen() * (out.widen() / x.widen())).cast(x.dtype)]

    def _by_scans(self, emit: Emitter, x: Term, out: Term, dout: Term) -> list[Term]:
        """The product of the elements before each one times that of those after it."""
        order = [axis for axis in range(x.rank) if axis not in self.axes] + list(self.axes)
        moved, last = x.widen().permute(order), x.rank - len(self.axes)
        rows = moved.reshape((*moved.shape[:last], x.count(self.axes)))
        flip = Flip((last,))
        others = _product_before(rows, last) * emit(flip, _product_before(emit(flip, rows), last))
        return [(dout.widen() * others.reshape(moved.shape).permute(inverse_order(order))).cast(x.dtype)]


class AllNormal(Composite):
    """Whether no element is zero, subnormal, infinite or NaN."""

    differentiable = False

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        size, limits = inputs[0].call("abs"), float_limits(inputs[0].dtype)
        normal = (size >= float(limits.smallest_normal)) & (size <= float(limits.max))
        return [(~normal).cast(int64).sum(range(size.rank)).eq(0)]


class Extreme(Reduction):
    """NaN if any element is. Equal elements share the gradient."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        if any(inputs[0].shape[axis] == 0 for axis in self.axes):
            raise self.refuse(f"cannot reduce axes {list(self.axes)} of the empty {list(inputs[0].shape)}")
        return super().infer(inputs, sizes)

    def backward(self, use: Use) -> Gradients:
        hit = matches(use.inputs[0], self.spread(use.out))
        dout = self.spread(use.dout).widen()  # half precision cannot count many ties
        return [hit.select((dout / hit.cast(dout.dtype).sum(self.axes, keep=True)).cast(use.out.dtype), 0)]


class Amax(Extreme):
    function = "max"
    reference = np.max


class Amin(Extreme):
    function = "min"
    reference = np.min


def matches(x: Term, extreme: Term) -> Term:
    """Where `x` holds its greatest or least value, which is NaN if it has one."""
    return x.eq(extreme) | x.ne(x) if x.dtype.is_floating_point else x.eq(extreme)


class ArgExtreme(Composite):
    """The greatest or least value along an axis, and where it first occurs. Only that place gets the gradient."""

    axis: int
    keep: bool
    greatest: bool

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        (x,), axes = inputs, [self.axis]
        extreme = x.reduce("amax" if self.greatest else "amin", axes, keep=True)
        place = matches(x, extreme).select(self._places(x), extremes(int64)[1]).reduce("amin", axes, self.keep)
        return extreme.reshape(place.shape), place

    def backward(self, use: Use) -> Gradients:
        place, dout = (term if self.keep else term.unsqueeze(self.axis) for term in (use.outputs[1], use.dout))
        return [self._places(use.inputs[0]).eq(place).select(dout, 0)]

    def _places(self, x: Term) -> Term:
        return x.emit.iota(x.shape[self.axis], x.rank - 1 - self.axis)


class SumTo(Composite):
    """Sums over the axes along which the shape given as sizes would be broadcast."""

    linear = True

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(inputs[0].dtype, sizes),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        (x,) = inputs
        target = (1,) * (x.rank - len(sizes)) + known(sizes)
        return [x.sum(axis for axis, extent in enumerate(known(x.shape)) if extent != target[axis]).reshape(sizes)]

    def backward(self, use: Use) -> Gradients:
        return [use.dout.broadcast(use.inputs[0].shape)]

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        return inputs if inputs[0].shape == sizes else None


class Mean(Composite):
    axes: Ints
    keep: bool

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [inputs[0].widen().mean(self.axes, self.keep).cast(inputs[0].dtype)]


class Scan(Op):
    """Every partial result of a reduction along one axis."""

    axis: int
    function: ClassVar[str]
    reference: ClassVar[np.ufunc]

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        (x,) = inputs
        return [self.reference.accumulate(x.astype(np.float64) if x.dtype.kind == "f" else x, self.axis)]

    def sum_from_end(self, x: Term) -> Term:
        flip = Flip((self.axis,))
        return x.emit(flip, x.emit(Cumsum(self.axis), x.emit(flip, x)))


class Cumsum(Scan):
    function = "add"
    linear = True
    reference = np.add

    def backward(self, use: Use) -> Gradients:
        return [self.sum_from_end(use.dout)]


class Cumprod(Scan):
    function = "mul"
    reference = np.multiply

    def backward(self, use: Use) -> Gradients:
        # The gradient at i is (product before i) * t[i], where t[i] = dout[i] + x[i + 1] * t[i + 1]. That recurrence
        # is solved by doubling, which needs no division and so holds to any order when elements are zero.
        x, axis = use.inputs[0].widen(), self.axis
        (length,) = known([x.shape[axis]])

        def ahead(term: Term, by: int) -> Term:
            zeros = use.emit.full(TensorType(x.dtype, (*x.shape[:axis], by, *x.shape[axis + 1 :])), 0)
            return use.emit.concat([term, zeros], axis).slice(axis, by, length)

        total, factor, reach = use.dout.widen(), ahead(x, 1), 1
        while reach < length:
            total, factor, reach = total + factor * ahead(total, reach), factor * ahead(factor, reach), 2 * reach
        return [(_product_before(x, axis) * total).cast(use.out.dtype)]


class RunningMax(Scan):
    function = "max"
    differentiable = False
    reference = np.maximum


def _product_before(x: Term, axis: int) -> Term:
    ones = x.emit.full(TensorType(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :])), 1)
    return x.emit(Cumprod(axis), x.emit.concat([ones, x], axis)).slice(axis, 0, x.shape[axis])


class Argsort(Op):
    """The stable order of the last axis, in which NaN counts as greatest.

    If there are sizes, it gives only some ranks: they are the first, and how many.
    """

    descending: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(int64, (*inputs[0].shape[:-1], sizes[1]) if sizes else inputs[0].shape),)

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        (x,), (first, count) = inputs, sizes or (0, inputs[0].shape[-1])
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return [order[..., first : first + count]]
