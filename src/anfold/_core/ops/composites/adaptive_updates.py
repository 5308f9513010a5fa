"""The updates of Adadelta and RAdam."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ops.composites.updates import OptimizerUpdate, _average, _scale

LEAST_WINDOW = 5  # steps in the average of squares, up to which its variance is too large to correct; as in PyTorch


class AdadeltaUpdate(OptimizerUpdate):
    """Settings: rate, rho, epsilon."""

    @property
    def slots(self) -> tuple[str, ...]:
        return "step", "square_avg", "acc_delta"

    def move(self, slots: dict[str, Term], grad: Term, settings: Sequence[Term]) -> Term:
        rate, rho, epsilon = settings
        floor = epsilon.cast(grad.dtype)
        square = slots["square_avg"] = _average(slots["square_avg"], grad * grad, rho)
        delta = (slots["acc_delta"] + floor).sqrt() / (square + floor).sqrt() * grad
        slots["acc_delta"] = _average(slots["acc_delta"], delta * delta, rho)
        return _scale(delta, rate)


class RadamUpdate(OptimizerUpdate):
    """Settings: rate, the two betas, epsilon."""

    @property
    def slots(self) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq"

    def move(self, slots: dict[str, Term], grad: Term, settings: Sequence[Term]) -> Term:
        (rate, beta1, beta2, epsilon), step = settings, slots["step"]
        mean = slots["exp_avg"] = _average(slots["exp_avg"], grad, beta1)
        square = slots["exp_avg_sq"] = _average(slots["exp_avg_sq"], grad * grad, beta2)
        faded = beta2.call("pow", step)
        # How many steps a plain average would span to vary as much as that of the squares: in the end, and by now.
        limit = 2 / (1 - beta2) - 1
        window = limit - 2 * step * faded / (1 - faded)
        trust = (window - 4) * (window - 2) * limit / ((limit - 4) * (limit - 2) * window)
        plain = _scale(mean, rate / (1 - beta1.call("pow", step)))
        adaptive = _scale(plain, (trust * (1 - faded)).sqrt()) / (square.sqrt() + epsilon.cast(grad.dtype))
        return (window > LEAST_WINDOW).select(adaptive, plain)


class RadamwUpdate(RadamUpdate):
    decoupled = True
