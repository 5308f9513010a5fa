"""Which functions autocast runs in which precision. The lists are PyTorch's, and go by the function's name."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from anfold._core.differentiation.mode import Autocast, autocast_mode, mode
from anfold._core.ir.dtypes import HALVES, DType, float32
from anfold._core.ops.primitives.arithmetic import Cast
from anfold._core.runtime.device import Device, common_device
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_PRODUCTS = """addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d einsum
    inner linear lstm matmul matrix_power mm multi_dot prelu rnn_relu rnn_tanh scaled_dot_product_attention tensordot
    vecdot"""
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits cdist cosine_embedding_loss cross_entropy
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss nll_loss poisson_nll_loss prod
    smooth_l1_loss soft_margin_loss triplet_margin_loss"""
_FULL_ON_CPU = """adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d gru max_pool3d nanquantile quantile trace"""
_FULL_ON_GPU = """acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm interpolate
    layer_norm log log10 log1p log2 log_softmax logsumexp matrix_norm norm normalize pow reciprocal renorm rms_norm
    rsqrt sinh softmax softmin softplus sum tan vector_norm"""
_WIDEST_ON_GPU = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add vdot"


class _Lists(NamedTuple):
    """The functions that run in the autocast dtype, in float32, and in their widest operand's dtype."""

    lowered: frozenset[str]
    full: frozenset[str]
    widest: frozenset[str]


def _lists(*names: str) -> _Lists:
    return _Lists(*(frozenset(each.split()) for each in names))


_LISTS = {
    "cpu": _lists(_PRODUCTS, f"{_LOSSES} {_FULL_ON_CPU}", "index_copy"),
    "cuda": _lists(f"{_PRODUCTS} addmv addr gru mv", f"{_LOSSES} {_FULL_ON_GPU}", _WIDEST_ON_GPU),
}
_ELIGIBLE = HALVES | {float32}


def _eligible(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        for each in value if type(value) in (list, tuple) else (value,):  # type: ignore[attr-defined]
            if isinstance(each, Tensor) and each._dtype in _ELIGIBLE:
                yield each


def cast_floats(value: Any, dtype: DType, device: Device) -> Any:
    """A tensor, or those in a list or tuple, as `dtype` if they are on that device and autocast applies to them."""
    if type(value) in (list, tuple):
        return type(value)(cast_floats(each, dtype, device) for each in value)
    if isinstance(value, Tensor) and value._dtype in _ELIGIBLE - {dtype} and value._device is device:
        return apply(Cast(dtype), value)
    return value


def autocasting(function: F) -> F:
    """For a function on one of the lists that is not `public`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if mode.autocast is None:
            return function(*args, **kwargs)
        return call_autocast(mode.autocast, function.__name__, function, args, kwargs)

    return cast("F", call)


def call_autocast(state: Autocast, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a public function under autocast, which is off inside: how the function is composed must not matter."""
    tensors = list(_eligible([*args, *kwargs.values()]))
    device = common_device([tensor._device for tensor in tensors])
    lower, dtype = state.dtype_on(device.name), None
    if lower is not None and kwargs.get("out") is None and kwargs.get("dtype") is None:
        lists = _LISTS[device.name]
        if name in lists.lowered:
            dtype = lower
        elif name in lists.full or (name in lists.widest and len({tensor._dtype for tensor in tensors}) > 1):
            dtype = float32
    with autocast_mode(None):
        if dtype is not None:
            args = cast_floats(args, dtype, device)
            kwargs = {key: cast_floats(value, dtype, device) for key, value in kwargs.items()}
        return function(*args, **kwargs)
