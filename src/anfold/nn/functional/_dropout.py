"""Dropout of single elements and of whole channels."""

import math

from anfold._core.functions import api
from anfold._core.ir import dtypes
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites import activations
from anfold._core.support.errors import error
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import arranged_like
from anfold.nn.functional._activations import SELU_ALPHA, SELU_SCALE
from anfold.nn.functional._checks import check_floats, check_probability, check_tensors, composed, number

__all__ = ["alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d"]


def kept_mask(input: Tensor, shape: Ints, p: float) -> Tensor:
    """True where an element stays, on the device of `input`."""
    return api.rand(shape, dtype=dtypes.float32, device=input.device) >= p


def _drop(op: str, input: Tensor, p: float, training: bool, inplace: bool, shared_axes: int = 0) -> Tensor:
    """Dropout in which all elements along the last `shared_axes` axes are kept or dropped together."""
    check_tensors(op, input)
    check_probability(op, p)
    if not training or p == 0:
        return input
    check_floats(op, input)
    shape = input._shape[: input.ndim - shared_axes] + (1,) * shared_axes
    result = apply(
        activations.dropout(input._dtype),
        input,
        kept_mask(input, shape, p),
        number(1 / (1 - p) if p < 1 else 0, input),
    )
    return input._assign(result, op) if inplace else arranged_like(result, [input])


def _spatial_axes(op: str, input: Tensor, ranks: tuple[int, ...], axes: int) -> int:
    check_tensors(op, input)
    if input.ndim not in ranks:
        raise error(RuntimeError, op, f"expected {' or '.join(map(str, ranks))} dimensions, got {list(input.shape)}")
    return axes


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """If `training`, zero each element with probability `p` and divide the others by `1 - p`.

    With `inplace`, the result overwrites `input`.
    """
    return _drop("dropout", input, p, training, inplace)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Like `dropout`, but zeroes whole channels of [batch, channels, length]. The batch axis is optional."""
    return _drop("dropout1d", input, p, training, inplace, _spatial_axes("dropout1d", input, (2, 3), 1))


@composed
def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Like `dropout`, but zeroes whole channels. The first two axes always count as batch and channels."""
    return _drop("dropout2d", input, p, training, inplace, _spatial_axes("dropout2d", input, (2, 3, 4), input.ndim - 2))


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Like `dropout`, but zeroes whole channels of [batch, channels, depth, height, width]. The batch is optional."""
    return _drop("dropout3d", input, p, training, inplace, _spatial_axes("dropout3d", input, (4, 5), 3))


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout for SELU networks, if `training`. With `inplace`, the result overwrites `input`.

    Each element becomes SELU's lower limit with probability `p`; a scale and shift then restore mean 0 and variance 1.
    """
    if not training or not 0 < p < 1:
        return _drop("alpha_dropout", input, p, training, inplace)
    check_floats("alpha_dropout", input)
    floor = -SELU_ALPHA * SELU_SCALE
    dropped = api.where(kept_mask(input, input._shape, p), input, floor)
    result = (dropped - p * floor) / math.sqrt((1 - p) * (1 + p * floor**2))
    return input._assign(result, "alpha_dropout") if inplace else result
