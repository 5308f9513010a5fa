"""The ops of a graph after layout: every value is flat memory, and every op says how it walks its operands."""

import math
from typing import ClassVar

from anfold._core.ir.dtypes import DType
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composites.recurrence import Recurrence
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.indexing import Gather, Scatter, Update
from anfold._core.ops.primitives.reductions import Reduction


class Physical(Op):
    interned = False


class Loop(Physical):
    """`op` at each point of a domain, which is the shape of all of `views`: where each operand is read.

    The result is row-major over the domain. For a reduction it lacks `axes`. A scan runs along `axes`. A scatter or
    update gives its first operand, changed at the first view, and must take `axes` in order since they may collide.
    Where the last operand is an index, it moves the first view by `pitch` elements for each step.
    """

    op: Op
    dtype: DType
    views: tuple[Layout, ...]
    axes: Ints = ()
    pitch: int = 0

    interned = True  # so a loop that layers repeat is examined once, and equal kernels are found by identity
    domain: ClassVar[Ints]
    label: ClassVar[str]
    is_pointwise: ClassVar[bool]  # each element of the result can be computed on its own, wherever it is needed
    writes_in_place: ClassVar[bool]
    stored_operands: ClassVar[int]  # how many, from the first, must be in memory rather than computed beside this op
    in_order: ClassVar[Ints]  # for each operand, the size of the value that it would read whole and in order, or -1

    def __post_init__(self) -> None:
        op = self.op
        combine = op.combine if isinstance(op, (Scatter, Update)) else None
        vars(self).update(
            has_effect=op.has_effect,
            domain=self.views[0].shape,
            label=f"{op.name}_{combine}" if combine else op.name,
            is_pointwise=isinstance(op, (Elementwise, Gather)),
            writes_in_place=combine is not None,
            stored_operands=int(isinstance(op, (Gather, Scatter, Update))),
            in_order=tuple([view.size if is_identity(view, view.size) else -1 for view in self.views]),
        )

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        if self.writes_in_place:
            return inputs[:1]
        if isinstance(self.op, PartialReduction):
            return (flat(self.dtype, self.pitch * self.columns),)
        dropped = self.axes if isinstance(self.op, Reduction) else ()
        return (flat(self.dtype, math.prod([n for axis, n in enumerate(self.domain) if axis not in dropped])),)

    @property
    def columns(self) -> int:
        """How many results each strip of a partial reduction has. Zero for any other op."""
        return math.prod(self.domain[len(self.axes) :]) if isinstance(self.op, PartialReduction) else 0


class PartialReduction(Physical):
    """As the op of a `Loop`, whose `axes` are its first ones: `function` down the columns, for each strip of rows.

    The result has a row for each strip, and the loop's `pitch` says how many there are. Which rows make up a strip is
    the kernel's choice. So this can join a kernel that has other work to do on the same rows, such as reducing each.
    """

    function: str


class Assemble(Physical):
    """Its operands, each at its place. This costs nothing: the kernels that compute them store them there."""

    places: tuple[Layout, ...]

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (flat(inputs[0].dtype, sum(place.size for place in self.places)),)


class Opaque(Physical):
    """`op`, which runs as a routine of its own, on operands of these layouts. Its results are row-major."""

    op: Op
    views: tuple[Layout, ...]
    results: Types
    sizes: Ints = ()

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        return self.op.has_effect

    @property
    def may_fail(self) -> bool:
        return self.op.may_fail

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return tuple(flat(result.dtype, result.size) for result in self.results)


class Looped(Op):
    """A recurrence that the backend runs as a loop."""

    loop: Recurrence

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return self.loop.infer(inputs, sizes)


class Strided(Physical):
    """A result of the graph: the tensor that lies in its operand at `layout`."""

    layout: Layout

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(inputs[0].dtype, self.layout.shape),)


class Fused(Physical):
    """One kernel. `body` holds loops over `domain`, or over what is left of it without `axes`, or over one point."""

    label: str
    body: Graph
    domain: Ints
    axes: Ints

    def __post_init__(self) -> None:
        vars(self)["has_effect"] = any(node.op.has_effect for node in self.body.nodes)

    @property
    def is_pointwise(self) -> bool:
        return all(node.op.is_pointwise for node in self.body.nodes if isinstance(node.op, Loop))

    @property
    def overwritten(self) -> int | None:
        """The operand into whose memory the last result goes, if the kernel ends in a scatter."""
        last = self.body.nodes[-1]
        if isinstance(last.op, Loop) and last.op.writes_in_place:
            return self.body.inputs.index(last.inputs[0])
        return None

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return tuple(value.type for value in self.body.outputs)


def flat(dtype: DType, size: int) -> TensorType:
    return TensorType(dtype, (size,))


def is_identity(view: Layout, size: int) -> bool:
    """Whether `view` reads all of a value of `size` elements, in order."""
    return view.offset == 0 and view.size == size and view.is_row_major()
