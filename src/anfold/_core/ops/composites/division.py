"""Division that rounds to a whole number, and its remainders."""

from collections.abc import Callable

from anfold._core.ir.emitter import Term
from anfold._core.ops.composites.rerouting import Reroute
from anfold._core.ops.formula import Formula, detached, formula
from anfold._core.ops.primitives.logic import Require


class DivisionByZeroError(ZeroDivisionError, RuntimeError):
    """Integer division by zero. PyTorch raises the second base class."""


def _division(caller: str, finish: Callable[[Term, Term], Term]) -> type[Formula]:
    """`finish`, after refusing an integer divisor of zero in the name of `caller`."""

    def steps(x: Term, y: Term) -> Term:
        if not y.dtype.is_floating_point:
            y = y.emit(Require(DivisionByZeroError, caller, "ZeroDivisionError: integer division by zero"), y, y.ne(0))
        return finish(x, y)

    steps.__name__ = f"checked_{caller}{finish.__name__}"
    return formula(steps, has_effect=True)


def _rounded_up(rest: Term, y: Term) -> Term:
    """Whether division towards zero, which left `rest`, went past the floor."""
    return rest.ne(0) & (rest < 0).ne(y < 0)


def _floor(x: Term, y: Term) -> Term:
    if not x.dtype.is_floating_point:
        return x.call("quotient", y) - _rounded_up(x.call("fmod", y), y).cast(x.dtype)
    # The floor of x / y is wrong where that rounds up to a whole number, so take the exact remainder off first.
    fixed, divisor = detached(x), detached(y)
    rest, plain = fixed.call("fmod", divisor), fixed / divisor
    whole = ((fixed - rest) / divisor - _rounded_up(rest, divisor).cast(x.dtype)).call("round")
    result = divisor.eq(0).select(plain, whole.eq(0).select(whole.call("copysign", plain), whole))
    return x.ne(x).select(x, y.ne(y).select(y, result))  # which also gives the operands their gradient of zero


def _trunc(x: Term, y: Term) -> Term:
    return (x / y).call("trunc") if x.dtype.is_floating_point else x.call("quotient", y)


def _floor_rest(x: Term, y: Term) -> Term:
    rest = x.call("fmod", y)
    rest = _rounded_up(rest, y).select(rest + y, rest)
    # The gradient of fmod has the rounded x / y in it, which can be one off the quotient that left this rest.
    return x.emit(Reroute(), rest, x - detached(_floor(x, y)) * y) if x.dtype.is_floating_point else rest


def _trunc_rest(x: Term, y: Term) -> Term:
    return x.call("fmod", y)


floor_divide = _division("floor_divide", _floor)
rounded_div = {"floor": _division("div", _floor), "trunc": _division("div", _trunc)}
remainder = _division("remainder", _floor_rest)
fmod = _division("fmod", _trunc_rest)
