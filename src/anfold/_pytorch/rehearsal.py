"""Asks PyTorch what a call gives, by making it once on made-up tensors.

Our functions may differ from PyTorch's in the strides and dtypes of their results, and accept calls that it refuses.
Strides matter, since they decide whether a later `view` works and whether `reshape` aliases. PyTorch has no rule for
them that can be asked (its meta kernels differ from the CPU's), so the first call of each *kind* is rehearsed. A kind
leaves out the sizes: it has the function, the dtypes, ranks and orders of strides, and the options.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.types import TensorType
from anfold._core.tensor.devices import MemoryFormat
from anfold._core.tensor.handle import Tensor, has_edge
from anfold._pytorch import private
from anfold._pytorch.memory import OUR_DTYPES, THEIR_DTYPES
from anfold._pytorch.twins import Deferred

MOST_KINDS = 16_384
LARGEST_AXIS = 8  # an int beyond it is taken for a size or a value, and not for an axis


class Expected(NamedTuple):
    """One result of PyTorch's."""

    dtype: DType | None
    requires_grad: bool
    order: Ints | None  # of its axes in memory, unless that is row-major


class RefusedError(Exception):
    """PyTorch raised in the rehearsal, be it for the kind of call or for the made-up values."""

    def __init__(self, kind: Hashable) -> None:
        super().__init__("it refused a trial call")
        self.kind = kind


known: dict[Hashable, Sequence[Expected | None]] = {}


def kinds_of(operands: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            _tensor_kind(each._type, each._layout, has_edge(each))
            if (cls := type(each)) is Tensor
            else (each if -LARGEST_AXIS <= each <= LARGEST_AXIS else range)
            if cls is int
            else kinds_of(each)
            if cls is tuple or cls is list
            else (cls, each)
            if cls in _OPTIONS
            else cls
            for each in operands
        ]
    )


_OPTIONS = frozenset({bool, str, DType, MemoryFormat})


@functools.lru_cache(maxsize=8192)
def _tensor_kind(type: TensorType, layout: Layout | None, followed: bool) -> str:
    """A string, which remembers its hash."""
    extents = [min(extent, 2) for extent in type.shape]
    strides = layout and (layout.order(), layout.is_dense(), [min(stride, 2) for stride in layout.strides])
    return f"{type.dtype.name} {extents} {strides} {followed}"


def rehearse(
    kind: Hashable, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequence[Expected | None]:
    """Zeros are valid indices. What refuses them, such as a division or a factorisation, gets a second try."""
    state = torch.get_rng_state()
    options = {key: each for key, each in kwargs.items() if key not in ("generator", "out")}
    try:
        with private.without_hooks():
            for fill in (torch.Tensor.zero_, _make_regular):
                try:
                    result = func(*_made_up(args, fill), **{key: _made_up(each, fill) for key, each in options.items()})
                except Exception:
                    continue
                is_empty = isinstance(result, torch.Tensor) and not result.numel()  # as from `nonzero`
                if not is_empty or fill is _make_regular:
                    return learn(kind, result)
            raise RefusedError(kind)
    finally:
        with private.without_hooks():
            if not torch.equal(state, torch.get_rng_state()):
                torch.set_rng_state(state)


def _make_regular(tensor: torch.Tensor) -> None:
    """Ones, and for matrices of floats a diagonal that makes them positive definite."""
    tensor.fill_(1)
    if tensor.ndim > 1 and tensor.is_floating_point():
        tensor.diagonal(0, -2, -1).fill_(2)


def _made_up(value: Any, fill: Callable[[torch.Tensor], object]) -> Any:
    if isinstance(value, tuple | list):
        members = [_made_up(member, fill) for member in value]
        return members if isinstance(value, list) else tuple(members)
    if type(value) is slice:
        return slice(*_made_up((value.start, value.stop, value.step), fill))
    if not isinstance(value, torch.Tensor):
        return value
    if type(value) is Deferred:
        twin = value._twin
        dtype, layout, followed = THEIR_DTYPES[twin._dtype], twin._logical_layout(), twin.requires_grad
    else:
        dtype, layout, followed = value.dtype, Layout(tuple(value.shape), value.stride()), value.requires_grad
    memory = torch.empty(Layout(*layout[:2]).span()[1] if layout.size else 0, dtype=dtype)
    if type(value) is Deferred or dtype.is_floating_point:
        fill(memory.as_strided(*layout[:2]))
    else:  # counts, such as those of a packed sequence, which PyTorch does not check
        memory.copy_(value.as_strided(memory.shape, (1,)))
    if followed and torch.is_grad_enabled():
        memory.add_(torch.zeros((), dtype=dtype, requires_grad=True))  # no leaf, so that it may be written
    return memory.as_strided(*layout[:2])


def learn(kind: Hashable, result: Any) -> Sequence[Expected | None]:
    if len(known) >= MOST_KINDS:
        known.clear()
    results = result if isinstance(result, tuple | list) else [result]
    expected = known[kind] = [_expected(each) if isinstance(each, torch.Tensor) else None for each in results]
    return expected


def _expected(result: torch.Tensor) -> Expected:
    shape, strides = result.shape, result.stride()
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    plain = order == sorted(order) or 0 in shape or 0 in strides
    followed = result.requires_grad and torch.is_grad_enabled()
    return Expected(OUR_DTYPES.get(result.dtype), followed, None if plain else tuple(order))


def conformed(result: Any, expected: Expected | None, operands: Sequence[Any]) -> Any:
    """Our result with PyTorch's strides. Raises `NotImplementedError` if it differs in more."""
    if expected is None or type(result) is not Tensor or result._foreign is not None:
        return result
    dtype, requires_grad, order = expected
    if result._type.dtype is not dtype or has_edge(result) is not requires_grad:
        raise NotImplementedError("its result has another dtype, or another need of a gradient")
    if order is None and result._layout is None:
        return result
    if (result._piece is None or result._view is not None) and _shares(result, operands):
        return result
    if result._view is not None:
        result = Tensor._wrap(result._read(), result._edge)
    result._layout = _dense(result._shape, order)
    return result


@functools.lru_cache(maxsize=4096)
def _dense(shape: Ints, order: Ints | None) -> Layout | None:
    layout = Layout.dense(shape, order if order and len(order) == len(shape) else None)
    return None if layout.is_row_major() else layout


def _shares(result: Tensor, operands: Sequence[Any]) -> bool:
    base = None if result._piece is None else result._base  # a slot's is known without making its storage
    for each in operands:
        if type(each) is Tensor and (
            each._storage is result._storage if base is None else each is base or each._base is base
        ):
            return True
        if type(each) in (tuple, list) and _shares(result, each):
            return True
    return False
