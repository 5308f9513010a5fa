"""Ways to fill a parameter. Each works in place, records no gradient, and returns the tensor."""

import math
from typing import Any

from anfold import special
from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions import api
from anfold._core.ir import dtypes
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "orthogonal_", "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance steady through `nonlinearity`. `param` is the slope of a leaky ReLU."""
    if nonlinearity == "leaky_relu":
        if isinstance(param, bool) or not isinstance(param, int | float | None):
            raise error(ValueError, "calculate_gain", f"the slope must be a number, got {param!r}")
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise error(ValueError, "calculate_gain", f"unsupported nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor, op: str = "init") -> tuple[int, int]:
    if tensor.ndim < 2:
        raise error(ValueError, op, f"fan in and fan out need at least 2 dimensions, got {list(tensor.shape)}")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


@grad_mode(False)
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    """Fill `tensor` with numbers drawn evenly from [`a`, `b`), by `generator` if there is one."""
    return tensor.uniform_(a, b, generator=generator)


@grad_mode(False)
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    """Fill `tensor` with normal numbers of this `mean` and standard deviation `std`."""
    return tensor.normal_(mean, std, generator=generator)


@grad_mode(False)
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill `tensor` with the number `val`."""
    return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    """Fill `tensor` with ones."""
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill `tensor` with zeros."""
    return constant_(tensor, 0)


@grad_mode(False)
def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Any = None
) -> Tensor:
    """Fill `tensor` from the normal distribution of `mean` and `std`, restricted to the values from `a` to `b`."""
    if a > b:
        raise error(RuntimeError, "trunc_normal_", f"expected a <= b, got {a} and {b}")
    side = -1 if a + b > 2 * mean else 1  # mirrored into the lower tail, where probabilities keep their precision
    low, high = sorted(math.erfc(side * (mean - bound) / (std * math.sqrt(2))) / 2 for bound in (a, b))
    even = api.empty_like(tensor, dtype=dtypes.float64).uniform_(low, high, generator=generator)
    return tensor.copy_((special.ndtri(even) * (side * std) + mean).clamp(a, b))


@grad_mode(False)
def eye_(tensor: Tensor) -> Tensor:
    """Fill the matrix `tensor` with ones on its diagonal and zeros elsewhere."""
    if tensor.ndim != 2:
        raise error(ValueError, "eye_", f"expected 2 dimensions, got {list(tensor.shape)}")
    return tensor.copy_(api.eye(*tensor.shape, device=tensor.device))


@grad_mode(False)
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fill a convolution's weight so that it passes the input channels of each of its `groups` through unchanged."""
    if tensor.ndim not in (3, 4, 5) or tensor.shape[0] % groups:
        raise error(ValueError, "dirac_", f"expected filters for {groups} group(s), got {list(tensor.shape)}")
    outputs, inputs, *window = tensor.shape
    centre = (..., *[extent // 2 for extent in window])
    tensor.zero_()[centre] = api.eye(outputs // groups, inputs, device=tensor.device).repeat(groups, 1)
    return tensor


def _xavier_deviation(op: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(1, sum(_calculate_fan_in_and_fan_out(tensor, op))))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Fill a weight of [outputs, inputs, ...] uniformly, with deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_deviation("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Fill a weight of [outputs, inputs, ...] normally, with deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0, _xavier_deviation("xavier_normal_", tensor, gain), generator)


def _kaiming_deviation(op: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor, op)))
    if mode.lower() not in fans:
        raise error(ValueError, op, f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(1, fans[mode.lower()]))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    """Fill a weight of [outputs, inputs, ...] uniformly, with the deviation that `kaiming_normal_` explains."""
    bound = math.sqrt(3) * _kaiming_deviation("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    """Fill a weight of [outputs, inputs, ...] normally, with deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`.

    With `mode="fan_in"` the fan is the inputs times the kernel's elements, which preserves the variance of activations.
    With "fan_out" it is the outputs times those, which preserves the variance of gradients.
    """
    return normal_(tensor, 0, _kaiming_deviation("kaiming_normal_", tensor, a, mode, nonlinearity), generator)


@grad_mode(False)
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    """Fill `tensor` with a random matrix whose rows, or columns if fewer, are orthogonal and of length `gain`.

    All axes after the first count as one.
    """
    rows, columns = _calculate_fan_in_and_fan_out(tensor, "orthogonal_")[0], tensor.shape[0]
    shape = sorted((rows, columns))
    basis = api.empty(shape, dtype=dtypes.float64, device=tensor.device).normal_(generator=generator)
    # Modified Gram-Schmidt. Finished vectors are masked rather than sliced off, so every step has the same shapes.
    places = api.arange(shape[0], device=tensor.device)[:, None]
    for place in range(shape[0]):
        unit = basis[place] / basis[place].square().sum().sqrt()
        basis = basis - (basis * unit).sum(1, keepdim=True) * (places > place) * unit
    basis = basis / basis.square().sum(1, keepdim=True).sqrt() * gain
    return tensor.copy_((basis if columns <= rows else basis.t()).reshape(tensor.shape))
