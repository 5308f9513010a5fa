"""Activation functions."""

import warnings

from anfold._core.functions import api
from anfold._core.ir.dtypes import DType
from anfold._core.ir.op import Op
from anfold._core.ops.composites import activations
from anfold._core.ops.composites.activations import Gelu, Silu
from anfold._core.ops.formula import Formula
from anfold._core.ops.primitives.arithmetic import Relu
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import arranged_like, evaluate
from anfold.nn.functional._checks import check_choice, check_floats, check_tensors, composed, number

__all__ = [
    "celu", "elu", "elu_", "gelu", "glu", "gumbel_softmax", "hardshrink", "hardsigmoid", "hardswish", "hardtanh",
    "hardtanh_", "leaky_relu", "leaky_relu_", "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6", "relu_",
    "selu", "sigmoid", "silu", "softmax", "softmin", "softplus", "softshrink", "softsign", "tanh", "tanhshrink",
    "threshold",
]  # fmt: skip

# The constants that give SELU a fixed point at mean zero and variance one (Klambauer et al., 2017).
SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
RELU = Relu()


def _activate(
    name: str, op: Op | type[Formula], input: Tensor, *numbers: float, inplace: bool = False, floats: bool = True
) -> Tensor:
    if not (isinstance(input, Tensor) and input._type.dtype.is_floating_point):
        (check_floats if floats else check_tensors)(name, input)
        if not input._dtype.is_signed and min(numbers, default=0) < 0:
            raise error(RuntimeError, name, f"the numbers {list(numbers)} do not fit a tensor of {input._dtype.name}")
    operands = [number(value, input) for value in numbers] if numbers else ()
    result = apply(op if isinstance(op, Op) else op(input._dtype), input, *operands)
    if inplace:
        return input._assign(result, name)
    return result if input._layout is None else arranged_like(result, [input])


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)` of each element. With `inplace`, the result overwrites `input`."""
    return _activate("relu", RELU, input, inplace=inplace, floats=False)


def relu_(input: Tensor) -> Tensor:
    """`relu` in place: sets the negative elements of `input` to 0."""
    return relu(input, True)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Each element clamped to [0, 6]. With `inplace`, the result overwrites `input`."""
    return _activate("relu6", activations.hardtanh, input, 0, 6, inplace=inplace, floats=False)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, and `negative_slope * x` elsewhere. With `inplace`, the result overwrites `input`."""
    return _activate("leaky_relu", activations.leaky_relu, input, negative_slope, inplace=inplace)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`leaky_relu` in place: multiplies the negative elements of `input` by `negative_slope`."""
    return leaky_relu(input, negative_slope, True)


@autocasting
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """A leaky ReLU whose slope is the tensor `weight`: one element, or one for each channel along axis 1."""
    check_floats("prelu", input, weight)
    if weight.ndim > 1 or weight.numel() not in (1, *input.shape[1:2]):
        given = f"a weight of {list(weight.shape)} for an input of {list(input.shape)}"
        raise error(RuntimeError, "prelu", f"expected one slope or one for each channel, got {given}")
    shape = () if weight.numel() == 1 else (weight.numel(), *[1] * (input.ndim - 2))
    return evaluate(activations.leaky_relu, input, reshaped(weight, shape))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere. With `inplace`, the result overwrites `input`."""
    return _activate("elu", activations.elu, input, alpha, 1, 1, inplace=inplace)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`elu` in place: sets each negative element x of `input` to `alpha * (exp(x) - 1)`."""
    return elu(input, alpha, True)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere. `inplace` overwrites `input`."""
    if alpha == 0:
        raise error(RuntimeError, "celu", "alpha must not be zero")
    return _activate("celu", activations.elu, input, alpha, 1, 1 / alpha, inplace=inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`1.0507 * elu(x, alpha=1.6733)`, which keeps mean 0 and variance 1. `inplace` overwrites `input`."""
    return _activate("selu", activations.elu, input, SELU_ALPHA, SELU_SCALE, 1, inplace=inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the standard normal distribution function at x.

    With `approximate="tanh"` it is `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) / 2`.
    """
    check_choice("gelu", "approximate", approximate, ("none", "tanh"), RuntimeError)
    return _activate("gelu", Gelu(approximate == "tanh"), input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)` of each element, also called swish. With `inplace`, the result overwrites `input`."""
    return _activate("silu", Silu(), input, inplace=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))` of each element. With `inplace`, the result overwrites `input`."""
    return _activate("mish", activations.mish, input, inplace=inplace)


@autocasting
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, a smooth ReLU. It is x itself where `beta * x` exceeds `threshold`."""
    return _activate("softplus", activations.softplus, input, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))` of each element, without overflow for large negative x."""
    return _activate("logsigmoid", activations.logsigmoid, input)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Each element clamped to [`min_val`, `max_val`]. With `inplace`, the result overwrites `input`."""
    if min_val > max_val:
        raise error(ValueError, "hardtanh", f"min_val {min_val} is greater than max_val {max_val}")
    return _activate("hardtanh", activations.hardtanh, input, min_val, max_val, inplace=inplace, floats=False)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`hardtanh` in place: clamps the elements of `input` to [`min_val`, `max_val`]."""
    return hardtanh(input, min_val, max_val, True)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`x / 6 + 1 / 2`, clamped to [0, 1]. With `inplace`, the result overwrites `input`."""
    return _activate("hardsigmoid", activations.hardsigmoid, input, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)` of each element. With `inplace`, the result overwrites `input`."""
    return _activate("hardswish", activations.hardswish, input, inplace=inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where it exceeds `threshold`, and `value` elsewhere. With `inplace`, the result overwrites `input`."""
    return _activate("threshold", activations.threshold, input, threshold, value, inplace=inplace, floats=False)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x where |x| exceeds `lambd`, and 0 elsewhere."""
    return _activate("hardshrink", activations.shrink, input, lambd, 0)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Each element moved towards 0 by `lambd`, stopping at 0."""
    if lambd < 0:
        raise error(RuntimeError, "softshrink", f"lambd must not be negative, got {lambd}")
    return _activate("softshrink", activations.shrink, input, lambd, lambd)


@composed
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)` of each element."""
    return input / (api.abs(input) + 1)


@composed
def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)` of each element."""
    return input - api.tanh(input)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))` of each element."""
    return api.sigmoid(input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""
    return api.tanh(input)


@composed
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    check_floats("glu", input)
    if not input.ndim or input.size(dim) % 2:
        raise error(RuntimeError, "glu", f"cannot halve dimension {dim} of {list(input.shape)}")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def _class_axis(op: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    if dim is not None:
        return dim
    warnings.warn(f"{op}: the implicit choice of a dimension is deprecated. Pass dim", stacklevel=stacklevel)
    return 0 if input.ndim in (0, 1, 3) else 1


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))`, with the sum along `dim`. The input is first converted to `dtype`, if given."""
    return api.softmax(input, _class_axis("softmax", input, dim, _stacklevel), dtype=dtype)


@composed
def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`softmax(-x)` along `dim`, in `dtype` if given: the least score gets the greatest probability."""
    return api.softmax(-input, _class_axis("softmin", input, dim, _stacklevel), dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`x - log(sum(exp(x)))`, with the sum along `dim`. The input is first converted to `dtype`, if given."""
    return api.log_softmax(input, _class_axis("log_softmax", input, dim, _stacklevel), dtype=dtype)


@composed
def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A differentiable sample of a class along `dim`: `softmax((logits + Gumbel noise) / tau)`.

    If `hard`, the result is one-hot and keeps the gradient of the soft sample. `eps` is deprecated and has no effect.
    """
    check_floats("gumbel_softmax", logits)
    if eps != 1e-10:
        warnings.warn("gumbel_softmax: eps is deprecated and has no effect", stacklevel=2)
    noise = -(-api.rand_like(logits, dtype=number(0, logits).dtype).log()).log()
    soft = ((logits + noise) / tau).softmax(dim).to(logits.dtype)
    if not hard:
        return soft
    return api.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach())
