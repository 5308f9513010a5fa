"""Optimisers' updates, each one pass over a parameter. Settings are 0-d float64 operands."""

from collections.abc import Sequence
from typing import ClassVar

from anfold._core.ir.dtypes import float64
from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.types import Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.arithmetic import LayoutLike


class OptimizerUpdate(Composite):
    """`update(parameter, slots..., grad, weight_decay, settings...)` gives the new parameter and slots.

    The slot called `step` is a 0-d count, and the others have the parameter's shape. Arithmetic on settings and
    counts is done in float64 and cast once, so that none of it is repeated for each element.
    """

    maximize: bool
    decays: bool
    differentiable = False
    decoupled: ClassVar[bool] = False  # the decay shrinks the parameter instead of joining the gradient

    @property
    def slots(self) -> tuple[str, ...]:
        raise NotImplementedError

    def move(self, slots: dict[str, Term], grad: Term, settings: Sequence[Term]) -> Term:
        """Advance `slots`, where `step` already counts this update, and give what the parameter loses."""
        raise NotImplementedError

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        shape = inputs[0].shape
        for name, operand in zip((*self.slots, "grad"), inputs[1:]):
            if operand.shape != (() if name == "step" else shape):
                raise self.refuse(f"a parameter of shape {list(shape)} has a {name} of shape {list(operand.shape)}")
        return inputs[: 1 + len(self.slots)]

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        # Counts advance out here, where those of all parameters can share a kernel.
        counts = {place: inputs[place] + 1 for place, name in enumerate(self.slots, 1) if name == "step"}
        return emit.apply(Advance(self), [counts.get(place, term) for place, term in enumerate(inputs)])


class Advance(Composite):
    """An update whose `step` counts it already."""

    update: OptimizerUpdate
    differentiable = False
    standalone = True

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return self.update.infer(inputs, sizes)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        update, given = self.update, dict(zip(self.update.slots, inputs[1:]))
        grad, weight_decay, *settings = inputs[1 + len(given) :]
        parameter = inputs[0].widen()
        dtype = parameter.dtype
        grad = emit(LayoutLike(), inputs[0], grad).cast(dtype)
        grad = -grad if update.maximize else grad
        if update.decays and update.decoupled:
            parameter = parameter * (1 - settings[0] * weight_decay).cast(dtype)
        elif update.decays:
            grad = grad + parameter * weight_decay.cast(dtype)
        slots = {name: slot.cast(float64 if name == "step" else dtype) for name, slot in given.items()}
        moved = (parameter - update.move(slots, grad, settings)).cast(inputs[0].dtype)
        return [moved, *[old if name == "step" else slots[name].cast(old.dtype) for name, old in given.items()]]


def _scale(x: Term, factor: Term) -> Term:
    return x * factor.cast(x.dtype)


def _average(old: Term, new: Term, kept: Term) -> Term:
    return _scale(old, kept) + _scale(new, 1 - kept)


class SgdUpdate(OptimizerUpdate):
    """Settings: rate, momentum, dampening. The first gradient is not dampened, which takes a count of steps."""

    has_momentum: bool
    dampens: bool
    nesterov: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer", "step")[: 1 + self.dampens] if self.has_momentum else ()

    def move(self, slots: dict[str, Term], grad: Term, settings: Sequence[Term]) -> Term:
        rate, momentum, dampening = settings
        if not self.has_momentum:
            return _scale(grad, rate)
        push = _scale(grad, (slots["step"] > 1).select(1 - dampening, 1)) if self.dampens else grad
        velocity = slots["momentum_buffer"] = _scale(slots["momentum_buffer"], momentum) + push
        return _scale(grad + _scale(velocity, momentum) if self.nesterov else velocity, rate)


class AdamUpdate(OptimizerUpdate):
    """Settings: rate, the two betas, epsilon."""

    amsgrad: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 + self.amsgrad]

    def move(self, slots: dict[str, Term], grad: Term, settings: Sequence[Term]) -> Term:
        rate, beta1, beta2, epsilon = settings
        mean = slots["exp_avg"] = _average(slots["exp_avg"], grad, beta1)
        square = slots["exp_avg_sq"] = _scale(slots["exp_avg_sq"], beta2) + _scale(grad, 1 - beta2) * grad
        if self.amsgrad:
            square = slots["max_exp_avg_sq"] = square.call("maximum", slots["max_exp_avg_sq"])
        mean_weight, square_weight = (1 - beta.call("pow", slots["step"]) for beta in (beta1, beta2))
        spread = _scale(square.sqrt(), 1 / square_weight.sqrt()) + epsilon.cast(grad.dtype)
        return _scale(mean, rate / mean_weight) / spread


class AdamwUpdate(AdamUpdate):
    decoupled = True


class RmspropUpdate(OptimizerUpdate):
    """Settings: rate, alpha, epsilon, momentum."""

    has_momentum: bool
    centered: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return ("step", "square_avg") + ("momentum_buffer",) * self.has_momentum + ("grad_avg",) * self.centered

    def move(self, slots: dict[str, Term], grad: Term, settings: Sequence[Term]) -> Term:
        rate, alpha, epsilon, momentum = settings
        square = slots["square_avg"] = _scale(slots["square_avg"], alpha) + _scale(grad, 1 - alpha) * grad
        if self.centered:
            mean = slots["grad_avg"] = _average(slots["grad_avg"], grad, alpha)
            square = square - mean * mean
        direction = grad / (square.sqrt() + epsilon.cast(grad.dtype))
        if self.has_momentum:
            direction = slots["momentum_buffer"] = _scale(slots["momentum_buffer"], momentum) + direction
        return _scale(direction, rate)


class AdagradUpdate(OptimizerUpdate):
    """Settings: rate, the rate's decay, epsilon."""

    @property
    def slots(self) -> tuple[str, ...]:
        return "step", "sum"

    def move(self, slots: dict[str, Term], grad: Term, settings: Sequence[Term]) -> Term:
        rate, rate_decay, epsilon = settings
        total = slots["sum"] = slots["sum"] + grad * grad
        return _scale(grad, rate / (1 + (slots["step"] - 1) * rate_decay)) / (total.sqrt() + epsilon.cast(grad.dtype))
