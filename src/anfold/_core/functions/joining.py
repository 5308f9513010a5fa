"""Joining tensors, and splitting one into views."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from anfold._core.functions.exchange import tolist
from anfold._core.functions.shapes import atleast_1d, atleast_2d, atleast_3d, expand, viewed_as
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.layout import Ints
from anfold._core.ops.primitives.movement import Concat, Slice, Split, Stack, Unbind
from anfold._core.tensor.arguments import (
    Dims,
    axis_of,
    check_choice,
    check_limits,
    check_rank,
    check_same_dtype,
    integer,
    integers,
    refuse,
    tensors_of,
    with_extent,
)
from anfold._core.tensor.building import flattened, repeated, reshaped
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert, promote_types
from anfold._core.tensor.public import public
from anfold._core.tensor.views import views

__all__ = [
    "block_diag", "cartesian_prod", "cat", "chunk", "column_stack", "concat", "concatenate", "dsplit", "dstack",
    "hsplit", "hstack", "meshgrid", "row_stack", "split", "split_with_sizes", "stack", "tensor_split", "unbind",
    "vsplit", "vstack",
]  # fmt: skip

MAX_PARTS = 2**24  # each part is a Python object of several hundred bytes


def _promoted(tensors: Sequence[Tensor]) -> list[Tensor]:
    dtype = functools.reduce(promote_types, [tensor._type.dtype for tensor in tensors_of(tensors)])
    return [convert(tensor, dtype) for tensor in tensors]


@public
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join `tensors` along their existing axis `dim`. Their other sizes must agree."""
    promoted = _promoted(tensors)
    parts = [part for part in promoted if part._shape != (0,)]  # an empty vector joins anything
    if not parts:
        return apply(Concat(0), *promoted)
    for part in parts:
        check_rank(part, 1)
    axis = axis_of(dim, len(parts[0]._shape))
    check_limits(with_extent(parts[0]._shape, axis, sum(sum(part._shape[axis : axis + 1]) for part in parts)))
    return apply(Concat(axis), *parts)


concat = concatenate = cat


@public
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join `tensors` of one shape along a new axis, which becomes axis `dim` of the result."""
    parts = _promoted(tensors)
    shape = parts[0]._shape
    for place, part in enumerate(parts):
        if part._shape != shape:
            raise refuse(
                f"expected equal shapes, got {list(shape)} at entry 0 and {list(part._shape)} at entry {place}"
            )
    check_limits((len(parts), *shape))
    return apply(Stack(axis_of(dim, len(shape) + 1)), *parts)


@public
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join `tensors` side by side: along axis 1, or end to end if they are vectors."""
    parts = atleast_1d(tensors_of(tensors))
    return cat(parts, 0 if len(parts[0]._shape) == 1 else 1)


@public
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join `tensors` along axis 0. A vector counts as one row."""
    return cat(atleast_2d(tensors_of(tensors)), 0)


@public
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join `tensors` along axis 2, after `atleast_3d` of each."""
    return cat(atleast_3d(tensors_of(tensors)), 2)


@public
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join `tensors` along axis 1. A vector counts as one column."""
    return cat([x if len(x._shape) > 1 else reshaped(x, (x._type.size, 1)) for x in tensors_of(tensors)], 1)


row_stack = vstack


@public
def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with `tensors` as blocks down its diagonal, and zeros elsewhere. A vector counts as one row."""
    blocks = atleast_2d(_promoted(tensors))
    width, start, rows = sum(block._shape[1] for block in blocks), 0, []
    for block in blocks:
        check_rank(block, 0, 2)
        height, after = block._shape[0], start + block._shape[1]
        left, right = (repeated(0, block._dtype, (height, gap), block) for gap in (start, width - after))
        rows.append(cat([left, block, right], 1))
        start = after
    return cat(rows)


@public
def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = None) -> tuple[Tensor, ...]:
    """Coordinate grids: each of n vectors, broadcast along its own axis of an n-dimensional grid.

    Vector k runs along axis k. `indexing="xy"` swaps the first two axes, and "ij" is the default.
    """
    check_choice(indexing, "indexing", (None, "ij", "xy"))
    vectors = tensors_of(tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors)
    check_same_dtype(*vectors)
    for vector in vectors:
        check_rank(vector, 0, 1)
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis]._type.size for axis in axes]
    return tuple(
        expand(viewed_as(vector, with_extent((1,) * len(axes), axis, shape[axis])), shape)
        for vector, axis in zip(vectors, axes)
    )


@public
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """Every choice of one element from each vector, as the rows of a matrix. One vector alone is returned as it is."""
    for vector in tensors:
        check_rank(vector, 1, 1)
    return tensors[0] if len(tensors) == 1 else stack([flattened(grid) for grid in meshgrid(*tensors)], 1)


def _split_axis(x: Tensor, dim: int) -> tuple[int, int]:
    shape = x._shape
    if not shape:
        check_rank(x, 1)
    axis = axis_of(dim, len(shape))
    return axis, shape[axis]


def _count(parts: int) -> int:
    if not 0 < parts <= MAX_PARTS:
        raise refuse(f"the number of parts must be from 1 to {MAX_PARTS:,}, got {parts}")
    return parts


def _parts(x: Tensor, axis: int, lengths: Ints) -> tuple[Tensor, ...]:
    return tuple(views(Split(axis), x, lengths, _split_picks)) if lengths else ()


def _split_picks(op: Split, lengths: Shape) -> list[tuple[Slice, Ints]]:
    pick, starts = Slice((op.axis,), ()), itertools.accumulate(known(lengths), initial=0)
    return [(pick, (start, length, 1)) for start, length in zip(starts, known(lengths))]


@public
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`, of the lengths `split_sizes`, which must add up to its size."""
    (axis, extent), lengths = _split_axis(input, dim), integers(split_sizes, "a size")
    if sum(lengths) != extent or min(lengths, default=0) < 0:
        raise refuse(f"the sizes {list(lengths)} must not be negative and must sum to {extent}, the size of dim {dim}")
    return _parts(input, axis, lengths)


@public
def split(tensor: Tensor, split_size_or_sections: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`: of one length, where the last may be shorter, or of a list of lengths."""
    if isinstance(split_size_or_sections, tuple | list):
        return split_with_sizes(tensor, split_size_or_sections, dim)
    axis, extent = _split_axis(tensor, dim)
    return _parts(tensor, axis, _lengths(extent, integer(split_size_or_sections, "split_size")))


def _lengths(extent: int, size: int) -> Ints:
    if size < 0 or (extent and not size):
        raise refuse(f"cannot split an axis of size {extent} into parts of {size}")
    before_last = _count(-(-extent // size)) - 1 if extent else 0
    return (size,) * before_last + (extent - size * before_last,)


def split_method(input: Tensor, split_size: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`. `split_size` is their length (the last may be shorter), or a list."""
    return split(input, split_size, dim)


@public
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` parts along `dim`, each of `ceil(size / chunks)` slices but perhaps the last."""
    op, lengths = _chunks(input._type.shape, integer(chunks, "chunks"), _split_axis(input, dim)[0])
    return tuple(views(op, input, lengths, _split_picks))


@functools.lru_cache(maxsize=512)
def _chunks(shape: Ints, chunks: int, axis: int) -> tuple[Split, Ints]:
    extent, count = shape[axis], _count(chunks)
    return Split(axis), _lengths(extent, -(-extent // count)) if extent else (0,) * count


@public
def tensor_split(input: Tensor, indices_or_sections: Dims | Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of parts along `dim`: a number of parts whose lengths differ by at most 1, or cut at a list of indices."""
    axis, extent = _split_axis(input, dim)
    cuts: Any = tolist(indices_or_sections) if isinstance(indices_or_sections, Tensor) else indices_or_sections
    if isinstance(cuts, tuple | list):
        bounds = itertools.pairwise((0, *integers(cuts, "an index"), extent))
        return tuple(input[(*[slice(None)] * axis, slice(*pair))] for pair in bounds)
    size, longer = divmod(extent, _count(integer(cuts, "sections")))
    return _parts(input, axis, (size + 1,) * longer + (size,) * (cuts - longer))


def _even_splitter(name: str, rank: int, dim: int, doc: str) -> Callable[[Tensor, Dims], tuple[Tensor, ...]]:
    def split_evenly(input: Tensor, indices_or_sections: Dims) -> tuple[Tensor, ...]:
        check_rank(input, rank)
        axis = min(dim, len(input._shape) - 1)
        if isinstance(indices_or_sections, int) and input._shape[axis] % _count(indices_or_sections):
            raise refuse(f"cannot split an axis of size {input._shape[axis]} into {indices_or_sections} equal parts")
        return tensor_split(input, indices_or_sections, axis)

    split_evenly.__doc__ = doc
    return public(split_evenly, name)


hsplit = _even_splitter("hsplit", 1, 1, doc="`tensor_split` along axis 1, or 0 of a vector. A count must divide it.")
vsplit = _even_splitter("vsplit", 2, 0, doc="`tensor_split` along axis 0. A number of parts must divide its size.")
dsplit = _even_splitter("dsplit", 3, 2, doc="`tensor_split` along axis 2. A number of parts must divide its size.")


@public
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of all slices along `dim`, each without that axis."""
    if not input._shape:
        raise refuse("cannot be applied to a 0-d tensor", IndexError)
    axis, extent = _split_axis(input, dim)
    return tuple(views(Unbind(axis, _count(extent)), input, (), _unbind_picks)) if extent else ()


def _unbind_picks(op: Unbind, sizes: Shape) -> list[tuple[Slice, Ints]]:
    return [(Slice((op.axis,), (op.axis,)), (place, 1, 1)) for place in range(op.count)]
