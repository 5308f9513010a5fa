"""The gather and scatter families. Their indices are int64 and in range, because they come from `CheckIndex`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anfold._core.ir.dtypes import HALVES, INTEGERS, float32, int64
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, differ, known, product
from anfold._core.ir.graph import producer
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.op import Arrays, Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.arithmetic import Cast
from anfold._core.ops.primitives.logic import Require
from anfold._core.ops.primitives.movement import Movement
from anfold._core.ops.primitives.reductions import matches
from anfold._core.support.errors import OutOfRangeError, error

COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
OUT_OF_RANGE = "index {value} is out of range for size {0}"


class IndexRule(NamedTuple):
    """What an op demands of the indices in one of its operands."""

    operand: int
    caller: str
    extent: int
    wrap: bool = False  # whether negative ones count from the end
    ignored: int | None = None  # one that is allowed although it picks nothing

    def enforce(self, indices: NDArray[Any]) -> None:
        """Raise what the op would raise."""
        bad = (indices >= self.extent) | (indices < -self.extent * self.wrap)
        if self.ignored is not None:
            bad &= indices != self.ignored
        if bad.any():
            raise error(OutOfRangeError, self.caller, OUT_OF_RANGE.format(self.extent, value=indices[bad][0]))


class ChecksIndices(Composite):
    """An op that raises for an index out of range. It says which, so that `jit` can raise that without running it."""

    has_effect = True

    def index_rule(self, inputs: Types, sizes: Shape) -> IndexRule:
        raise NotImplementedError


class CheckIndex(ChecksIndices):
    """Indices into an axis whose extent is the one size, as int64. With `wrap`, negative ones count from the end."""

    caller: str
    wrap: bool

    def index_rule(self, inputs: Types, sizes: Shape) -> IndexRule:
        return IndexRule(0, self.caller, known(sizes)[0], self.wrap)

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        dtype, shape = inputs[0]
        if dtype not in INTEGERS:
            raise error(OutOfRangeError, self.caller, f"expected integer indices, got {dtype.name}")
        if sizes[0] == 0 and 0 not in shape:
            raise error(OutOfRangeError, self.caller, "cannot index an axis of size 0")
        return (TensorType(int64, shape),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        index, extent = inputs[0].cast(int64), sizes[0]
        valid = (index >= (0 - extent if self.wrap else 0)) & (index < extent)
        index = emit(Require(OutOfRangeError, self.caller, OUT_OF_RANGE), index, valid, sizes=sizes)
        return [(index < 0).select(index + extent, index) if self.wrap else index]


class Indexed(Op):
    """Addresses `axis` of a table by an index.

    With `along`, the index has the table's rank and extents on all other axes, and each of its elements picks one
    element. Without, each picks a whole slice, and the index's axes take the place of `axis`.
    """

    axis: int
    along: bool

    def picked_type(self, table: TensorType, index: TensorType) -> TensorType:
        before, after = table.shape[: self.axis], table.shape[self.axis + 1 :]
        shape = (*before, *(index.shape[self.axis : self.axis + 1] if self.along else index.shape), *after)
        if index.dtype is not int64 or (self.along and differ(index.shape, shape)):
            raise self.refuse(f"an index of {index} does not fit axis {self.axis} of {table}")
        return TensorType(table.dtype, shape)

    def places(self, table: Ints, index: NDArray[Any]) -> tuple[Any, ...]:
        """The NumPy index of the picked elements."""
        if not self.along:
            return (*[slice(None)] * self.axis, index)
        grid = np.indices(index.shape, sparse=True)
        return (*grid[: self.axis], index, *grid[self.axis + 1 :])

    def align(self, table: Layout, index: Layout) -> tuple[Layout, Layout]:
        """The lowering: both operands over the picked shape. The table's axis zero stands still at index zero."""
        if self.along:
            return table.replace_axis(self.axis, [(index.shape[self.axis], 0)]), index
        spread = table.replace_axis(self.axis, [(extent, 0) for extent in index.shape])
        strides = (0,) * self.axis + index.strides + (0,) * (len(table.shape) - self.axis - 1)
        return spread, Layout(spread.shape, strides, index.offset)


class Gather(Indexed):
    """`gather(table, index)`"""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (self.picked_type(*inputs),)

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        table, index = inputs
        return [table[self.places(table.shape, index)]]

    def backward(self, use: Use) -> Gradients:
        table, index = use.inputs
        total = use.emit(
            Scatter(self.axis, self.along, "add"), use.emit.full(table.type, 0).widen(), use.dout.widen(), index
        )
        return total.cast(table.dtype), None

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        """Pick first and widen then: a table must be in memory, and a wide copy of it is then never stored."""
        table, index = inputs
        node, moves = producer(table), []
        while node and isinstance(node.op, Movement):
            moves.append(node)
            node = producer(node.inputs[0])
        if not (node and isinstance(node.op, Cast) and node.inputs[0].dtype in HALVES and table.dtype is float32):
            return None
        narrow: Term = node.inputs[0]
        for move in reversed(moves):
            narrow = table.emit(move.op, narrow, sizes=move.sizes)
        return [table.emit(self, narrow, index).widen()]


class Bisect(Composite):
    """`bisect(edges, values)`: how many edges are below each value, or with `right` not above it.

    The edges are sorted, and are a vector or have a row for each row of the values.
    """

    right: bool
    differentiable = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(int64, inputs[1].shape),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        edges, values = inputs
        (length,), pick = known(edges.shape[-1:]), Gather(edges.rank - 1, edges.rank > 1)
        count = emit.full(TensorType(int64, values.shape), 0)
        for level in reversed(range(length.bit_length())):
            trial = (count + 2**level).call("minimum", length)
            edge = emit(pick, edges, trial - 1)
            count = (edge > values if self.right else edge >= values).select(count, trial)
        return [count]


class Scatter(Indexed):
    """`scatter(base, updates, index)`: `base` with each update combined into its place, in row-major order.

    `combine` is one of COMBINERS, or empty to replace.
    """

    combine: str

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        base, updates, index = inputs
        expected = self.picked_type(base, index)
        if updates.dtype is not base.dtype or differ(updates.shape, expected.shape):
            raise self.refuse(f"expected updates of {expected}, got {updates}")
        return (base,)

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        base, updates, index = inputs
        return [_combined(base.copy(), self.places(base.shape, index), updates, self.combine)]

    def in_float32(self, inputs: Sequence[Term], sizes: Shape) -> Term | None:
        """The result with one rounding, if it sums or multiplies in half precision: in bfloat16, 256 + 1 is 256."""
        (base, updates, index), axis = inputs, self.axis
        if base.dtype not in HALVES or self.combine not in ("add", "mul"):
            return None
        emit, (extent, count) = base.emit, known([base.shape[axis], product(index.shape)])
        if self.along or count >= extent:
            return emit(self, base.widen(), updates.widen(), index).cast(base.dtype)
        # Few slices of a large table: only those are widened, and updates of one place share the total of the last.
        places, gather, replace = index.reshape((count,)), Gather(axis, False), Scatter(axis, False, "")
        if 0 < count * count <= extent:  # comparing all pairs is less work than clearing a table of the places
            slots = places.unsqueeze(1).eq(places).select(emit.iota(count), 0).reduce("amax", [1])
        else:
            latest = emit(Scatter(0, False, ""), emit.full(TensorType(int64, (extent,)), 0), emit.iota(count), places)
            slots = emit(Gather(0, False), latest, places)
        touched = emit(gather, base, places).widen()
        totals = emit(self, touched, updates.widen().reshape(touched.shape), slots)
        return emit(replace, base, emit(gather, totals, slots).cast(base.dtype), places)

    def backward(self, use: Use) -> Gradients:
        (base, updates, index), emit, dout = use.inputs, use.emit, use.dout

        def pick(table: Term) -> Term:
            return emit(Gather(self.axis, self.along), table, index)

        def put(combine: str, into: Term, values: Term) -> Term:
            return emit(Scatter(self.axis, self.along, combine), into, values, index)

        if self.combine == "add":
            return dout, pick(dout), None
        if not self.combine:
            return put("", dout, emit.full(updates.type, 0)), pick(dout), None
        if self.combine == "mul":
            base, updates, dout = base.widen(), updates.widen(), dout.widen()
            zero = updates.eq(0)
            safe = zero.select(1, updates)
            other_zeros = pick(put("add", emit.full(base.type, 0), zero.cast(base.dtype))) - zero.cast(base.dtype)
            others = (other_zeros > 0).select(0, pick(dout * put("mul", base, safe)) / safe)
            dbase = dout * put("mul", emit.full(base.type, 1), updates)
            return dbase.cast(use.out.dtype), others.cast(use.out.dtype), None
        stayed, won = matches(base, use.out), matches(updates, pick(use.out))
        wide = dout.widen()  # half precision cannot count many ties
        share = (wide / put("add", stayed.cast(wide.dtype), won.cast(wide.dtype))).cast(base.dtype)
        return stayed.select(share, 0), won.select(pick(share), 0), None


class Update(Op):
    """`update(base, updates)`: a scatter whose places are those that `view`, with the sizes, picks from `base`."""

    view: Movement
    combine: str

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        base, updates = inputs
        (expected,) = self.view.infer((base,), sizes)
        if updates.dtype is not base.dtype or differ(updates.shape, expected.shape):
            raise self.refuse(f"expected updates of {expected}, got {updates}")
        return (base,)

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        base, updates = inputs
        (places,) = self.view.evaluate([np.arange(base.size).reshape(base.shape)], known(sizes))
        return [_combined(base.flatten(), (places,), updates, self.combine).reshape(base.shape)]

    def in_float32(self, inputs: Sequence[Term], sizes: Shape) -> Term | None:
        """The result with one rounding, if half-precision updates may meet in one place."""
        base, updates = inputs
        if base.dtype in HALVES and self.combine and self.view.overlapping_axes(updates.rank, known(sizes)):
            return base.emit(self, base.widen(), updates.widen(), sizes=sizes).cast(base.dtype)
        return None

    def backward(self, use: Use) -> Gradients:
        kept = use.dout
        if not self.combine:
            kept = use.emit(self, kept, use.emit.full(use.inputs[1].type, 0), sizes=use.sizes)
        return kept, use.emit(self.view, use.dout, sizes=use.sizes)


def _combined(base: NDArray[Any], places: tuple[Any, ...], updates: NDArray[Any], combine: str) -> NDArray[Any]:
    if combine:
        COMBINERS[combine].at(base, places, updates)
    else:
        base[places] = updates
    return base
