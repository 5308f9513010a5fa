"""New tensors with the elements of another: reversed, rolled, repeated, or cut to a triangle."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Unpack

from anfold._core.functions.creation import Options, created
from anfold._core.functions.exchange import number_of
from anfold._core.functions.joining import stack
from anfold._core.functions.selection import coordinates, true_places_of_count
from anfold._core.functions.shapes import diagonal, transpose
from anfold._core.ir.dtypes import INTEGERS, bool_, int64
from anfold._core.ops.primitives.indexing import CheckIndex, Gather, Scatter
from anfold._core.ops.primitives.movement import Concat, Flip
from anfold._core.tensor.arguments import (
    Dims,
    axes_of,
    axis_of,
    check_rank,
    integer,
    integers,
    refuse,
    shape_of,
    with_extent,
)
from anfold._core.tensor.building import flattened, fresh, iota, repeated, require, reshaped, sliced, stretched
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, convert
from anfold._core.tensor.public import public

__all__ = [
    "diag", "diag_embed", "diagflat", "flip", "fliplr", "flipud", "repeat_interleave", "roll", "rot90", "tile", "trace",
    "tril", "tril_indices", "triu", "triu_indices",
]  # fmt: skip


@public
def flip(input: Tensor, *dims: Dims) -> Tensor:
    """A copy with the order of the elements reversed along each of `dims`."""
    axes = axes_of(dims, len(input._shape))
    return apply(Flip(tuple(sorted(axes))), input) if axes and input._shape else fresh(input)


@public
def fliplr(input: Tensor) -> Tensor:
    """A copy with the columns, axis 1, in reverse order."""
    check_rank(input, 2)
    return flip(input, 1)


@public
def flipud(input: Tensor) -> Tensor:
    """A copy with the rows, axis 0, in reverse order."""
    check_rank(input, 1)
    return flip(input, 0)


@public
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy turned by `k` quarter turns, from the first of the two `dims` towards the second."""
    check_rank(input, 2)
    axes, turns = axes_of(dims, len(input._shape)), integer(k, "k") % 4
    if len(axes) != 2:
        raise refuse(f"expected two dims, got {list(dims)}")
    flipped = flip(input, ((), axes[1:], axes, axes[:1])[turns])
    return transpose(flipped, *axes) if turns % 2 else flipped


@public
def roll(input: Tensor, shifts: Dims, dims: Dims | None = None) -> Tensor:
    """A copy with the elements moved by `shifts` along `dims`, wrapping round. Without `dims`, as if flattened."""
    amounts, named = integers(shifts, "a shift"), () if dims is None else integers(dims, "dim")
    if len(amounts) != (len(named) or 1):
        raise refuse(f"shifts and dims must have one length, got {list(amounts)} and {list(named)}")
    x = input if named and input._shape else flattened(input)
    for amount, dim in zip(amounts, named or (0,)):
        axis = axis_of(dim, len(x._shape))
        extent = x._shape[axis]
        if extent and (cut := -amount % extent):
            x = apply(Concat(axis), sliced(x, axis, cut, extent - cut), sliced(x, axis, 0, cut))
    return fresh(x, input._shape)


@public
def repeat(input: Tensor, *repeats: Dims) -> Tensor:
    """Copies of the whole tensor laid end to end, `repeats[k]` of them along axis k. Extra counts add leading axes."""
    counts = shape_of(repeats)
    if len(counts) < len(input._shape):
        raise refuse(f"expected a count for each dimension of {list(input._shape)}, got {list(counts)}")
    pairs = list(zip(counts, (1,) * (len(counts) - len(input._shape)) + input._shape))
    apart = tuple(n for count, extent in pairs for n in ((extent,) if count == 1 else (1, extent)))
    spread = tuple(n for count, extent in pairs for n in ((extent,) if count == 1 else (count, extent)))
    return fresh(stretched(reshaped(input, apart), spread), tuple(count * extent for count, extent in pairs))


@public
def tile(input: Tensor, *dims: Dims) -> Tensor:
    """Like `Tensor.repeat`, with the counts `dims`. Leading axes that have no count are not repeated."""
    counts = shape_of(dims)
    return repeat(input, (1,) * (len(input._shape) - len(counts)) + counts)


def _owners(counts: Tensor, total: int | None) -> Tensor:
    """Each place of `counts`, as often as it says."""
    if counts._dtype not in INTEGERS or len(counts._shape) != 1:
        raise refuse(f"repeats must be an int or a vector of integers, got {counts._type}")
    counts = require(counts, counts >= 0, "repeat_interleave", "repeats cannot be negative, got {value}")
    found = counts.sum()
    if total is None:
        total = number_of(found, "repeat_interleave")
    require(found, found == total, "repeat_interleave", "the repeats sum to {value}, not to output_size")
    # The owner of a place is the number of runs that have ended by then.
    (total,), ones = shape_of(total), repeated(1, int64, counts._shape, counts)
    ends = apply(
        Scatter(0, False, "add"), repeated(0, int64, (total + 1,), counts), ones, counts.cumsum(0).clamp(0, total)
    )
    owners = sliced(ends, 0, 0, total).cumsum(0)
    return apply(CheckIndex("repeat_interleave", False), owners.clamp_max(counts._shape[0] - 1), sizes=counts._shape)


@public
def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each slice along `dim` next to itself, as ab to aabb. Without `dim`, the input is flattened.

    `repeats` is one count, or a tensor with a count per slice, whose sum must then be read unless `output_size` gives
    it. Without `repeats`, the result has each index i `input[i]` times.
    """
    if repeats is None:
        return convert(_owners(input, output_size), input._dtype)
    x = flattened(input) if dim is None or not input._shape else input
    axis = axis_of(dim or 0, len(x._shape))
    extent = x._shape[axis]
    if isinstance(repeats, Tensor):
        if repeats._shape not in ((), (1,), (extent,)):
            raise refuse(f"expected one count or {extent} of them, got the shape {list(repeats._shape)}")
        return apply(Gather(axis, False), x, _owners(stretched(flattened(repeats), (extent,)), output_size))
    (count,) = shape_of(repeats)
    if output_size not in (None, extent * count):
        raise refuse(f"the repeats sum to {extent * count}, not to output_size")
    spread = stretched(reshaped(x, with_extent(x._shape, axis, extent, 1)), with_extent(x._shape, axis, extent, count))
    return fresh(spread, with_extent(x._shape, axis, extent * count))


def _above_diagonal(x: Tensor, offset: int) -> tuple[Tensor, int]:
    """How far each element of the last two axes lies above the main diagonal, and the offset to compare that with."""
    check_rank(x, 2)
    rows, columns = x._shape[-2:]
    return iota(columns, x) - iota(rows, x, 1), min(max(integer(offset, "diagonal"), -rows), columns)


@public
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices of the last two axes with zeros above `diagonal`: 0 is the main one, and 1 the next above."""
    height, limit = _above_diagonal(input, diagonal)
    return input.masked_fill(height > limit, 0)


@public
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices of the last two axes with zeros below `diagonal`: 0 is the main one, and 1 the next above."""
    height, limit = _above_diagonal(input, diagonal)
    return input.masked_fill(height < limit, 0)


@public
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices along the new axes `dim1` and `dim2`, with the last axis of `input` on the diagonal `offset`."""
    check_rank(input, 1)
    axes, side = axes_of((dim1, dim2), len(input._shape) + 1), input._shape[-1] + abs(integer(offset, "offset"))
    batch = iter(input._shape)
    result = repeated(
        0, input._dtype, tuple([side if axis in axes else next(batch) for axis in range(len(input._shape) + 1)]), input
    )
    diagonal(result, offset, *axes).copy_(input)
    return result


@public
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix with the vector `input` on `diagonal`, or that diagonal of the matrix `input`.

    1 is above the main one.
    """
    check_rank(input, 1, 2)
    return diag_embed(input, diagonal) if len(input._shape) == 1 else input.diagonal(diagonal).clone()


@public
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """A matrix with the flattened `input` on the diagonal `offset` above the main one."""
    return diag_embed(flattened(input), offset)


@public
def trace(input: Tensor) -> Tensor:
    """The sum of the diagonal of a matrix."""
    check_rank(input, 2, 2)
    return diagonal(input).sum()


@public
def fill_diagonal_(input: Tensor, fill_value: Operand, wrap: bool = False) -> Tensor:
    """Set the main diagonal to `fill_value`. With `wrap`, that of a tall matrix starts again after a gap of a row."""
    check_rank(input, 2)
    if len(input._shape) > 2 and len(set(input._shape)) > 1:
        raise refuse(f"all dimensions must be of equal size, got {list(input._shape)}")
    if len(input._shape) == 2 and not wrap:
        diagonal(input).fill_(fill_value)
        return input
    rows, *others = (iota(extent, input, len(input._shape) - 1 - axis) for axis, extent in enumerate(input._shape))
    rows = rows % (input._shape[1] + 1) if wrap else rows
    return input.masked_fill_(functools.reduce(operator.and_, [rows == other for other in others]), fill_value)


def _triangle_indices(name: str, cut: Callable[[Tensor, int], Tensor], doc: str) -> Callable[..., Tensor]:
    def indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
        inside = cut(repeated(True, bool_, shape_of((row, col)), None), offset)
        reach = offset if cut is tril else col - row - offset  # half a turn makes an upper triangle a lower one
        count = sum(min(max(place + reach + 1, 0), col) for place in range(row))
        places = true_places_of_count(inside, count)
        return created(lambda dtype: convert(stack(coordinates(places, inside._shape)), dtype), int64, **options)

    indices.__doc__ = doc
    return public(indices, name)


tril_indices = _triangle_indices(
    "tril_indices", tril, doc="The coordinates, as [2, n], that `tril` with `offset` keeps of a `row` by `col` matrix."
)
triu_indices = _triangle_indices(
    "triu_indices", triu, doc="The coordinates, as [2, n], that `triu` with `offset` keeps of a `row` by `col` matrix."
)
