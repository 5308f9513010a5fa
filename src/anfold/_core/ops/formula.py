"""Formulas: composites that compute each element in several steps, as one kernel, and round it only once."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from anfold._core.ir.dtypes import DType, widened
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.control import StopGradient
from anfold._core.ops.primitives.elementwise import Elementwise


class Formula(Composite):
    """Computes as if on operands of `dtype`, but in float32 if that is half precision. 0-d operands are not rounded."""

    dtype: DType
    steps: ClassVar[Callable[..., Term]]

    def compute(self, *terms: Term) -> Term:
        return type(self).steps(*terms)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        wide = widened(self.dtype)
        result = self.compute(*[(term.cast(self.dtype) if term.rank else term).cast(wide) for term in inputs])
        return [result.cast(self.dtype) if result.dtype is wide else result]


class Promoted(Formula):
    """One primitive, with the conversions of its operands."""

    op: Elementwise

    def compute(self, *terms: Term) -> Term:
        return terms[0].emit(self.op, *terms)


def formula(steps: Callable[..., Term], has_effect: bool = False) -> type[Formula]:
    """Declare the op that is named after `steps` and computes it."""
    return type(steps.__name__, (Formula,), {"steps": steps, "has_effect": has_effect, "__doc__": steps.__doc__})


class Differentiated(Formula):
    """A function of one operand whose derivative is simpler than that of its steps."""

    def slope(self, x: Term, out: Term) -> Term:
        raise NotImplementedError

    def backward(self, use: Use) -> Gradients:
        return [(use.dout.widen() * self.slope(use.inputs[0].widen(), use.out.widen())).cast(self.dtype)]


def detached(x: Term) -> Term:
    return x.emit(StopGradient(), x)
