"""Remembers what has been found out about a list of tensors, for as long as nothing about them changes.

A step asks the same dozen questions about each parameter, gradient and piece of an optimiser's state, and a model has
hundreds of them. PyTorch reads its answers from a few small objects in C++. While those hold the same bytes the answers
are the same too, and NumPy compares the bytes of a whole list in the time of one question.

Nothing here knows what any byte means. On import, each kind of change that matters is tried, and has to show.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from anfold._pytorch.arguments import PLAIN
from anfold._pytorch.private.autograd import has_had_hooks
from anfold._pytorch.private.modes import in_no_mode
from anfold._pytorch.private.tensors import address_of, exchange_contents, is_in_memory, is_view, memory_of

T = TypeVar("T")

MOST_AXES = 5  # PyTorch keeps a longer shape in another object, which an imprint does not cover
MOST_LISTS = 512  # are remembered; each group of an optimiser has three or four

_MEMORY = np.ctypeslib.as_array((ctypes.c_uint64 * (1 << 54)).from_address(8))  # all of it but the first word
_block_size = getattr(ctypes.CDLL(None), "malloc_size" if sys.platform == "darwin" else "malloc_usable_size")
_block_size.argtypes, _block_size.restype = [ctypes.c_void_p], ctypes.c_size_t


def memory_as(dtype: Any, step: int) -> np.ndarray[Any, Any]:
    """The process's memory as an array with an element at every `step` bytes. Only index it with `places`."""
    return np.ndarray((_MEMORY.nbytes // step - 1024,), dtype, _MEMORY, strides=(step,))


def places(addresses: Sequence[int], step: int) -> np.ndarray[Any, Any]:
    return (np.array(addresses, np.intp) - 8) // step


def _objects_of(nbytes: int) -> np.ndarray[Any, Any]:
    return memory_as(f"V{nbytes}", 8)


def _word_of_autograd_data() -> int:
    """Find the word of a tensor's object in C++ that points to its flags and its `.grad`, once it has any."""
    tensor = torch.empty(1, device="cpu")
    words = places([address_of(tensor)], 8) + np.arange(_IMPLEMENTATIONS.itemsize // 8)
    before = _MEMORY[words]
    tensor.requires_grad_()
    changed = np.flatnonzero(_MEMORY[words] != before)
    if len(changed) != 1 or before[changed[0]]:
        raise ImportError("a tensor's data for autograd cannot be found")
    return int(changed[0])


def _autograd_data(implementations: Sequence[int]) -> list[int]:
    return [*filter(None, _MEMORY[places(implementations, 8) + _AUTOGRAD_WORD].tolist())]


class Imprint:
    """The bytes of the objects behind some tensors, reference counts included. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        implementations = [*map(address_of, tensors)]
        # Each kind of object is pointed to by an earlier kind, so it is only read if it is known to be there still.
        kinds = [
            (_TENSORS, [*map(id, tensors)]),
            (_IMPLEMENTATIONS, implementations),
            (_AUTOGRAD_DATA, _autograd_data(implementations)),
            (_STORAGES, [*map(memory_of, tensors)]),
            (_REFERENCE_COUNTS, [*map(id, map(torch.Tensor.untyped_storage, tensors))]),  # of the storages in Python
        ]
        parts = [(objects, places(addresses, 8)) for objects, addresses in kinds if addresses]
        self._parts = [(objects, where, objects[where].tobytes()) for objects, where in parts]

    def is_unchanged(self) -> bool:
        """The caller must hold tensors with the ids of those that this was taken from."""
        for objects, where, contents in self._parts:  # noqa: SIM110  # a generator would take longer than a short list
            if objects[where].tobytes() != contents:
                return False
        return True


def _is_covered(tensor: torch.Tensor) -> bool:
    """Whether an imprint shows every change to it. A view takes its flag from its base, and hooks lie in a dict."""
    return (
        type(tensor) in PLAIN
        and is_in_memory(tensor)
        and tensor.ndim <= MOST_AXES
        and not is_view(tensor)
        and not has_had_hooks(tensor)
    )


class _Last:
    """The last call of a function on a list. It is replaced whole, so threads never see half of it."""

    call: tuple[Sequence[int], Imprint | None, Any] = (), None, None  # the tensors' ids, their imprint, the result


@functools.lru_cache(maxsize=MOST_LISTS)
def _last_for(function: Any, first: int, count: int) -> _Last:
    return _Last()


def remembered(function: Callable[[Sequence[Any]], T]) -> Callable[[Sequence[Any]], T]:
    """Call a function of a list of tensors only if they have changed since it last gave something other than None.

    It must not look at their elements, their versions or their attributes in Python, and must not give a tensor.
    A list gets an imprint when it comes a second time, since many never do.
    """

    @functools.wraps(function)
    def recall(tensors: Sequence[Any]) -> Any:
        ids = [*map(id, tensors)]
        last = _last_for(function, ids[0], len(ids))
        earlier, imprint, result = last.call
        if earlier != ids or result is None:
            imprint = None
        elif imprint is not None and imprint.is_unchanged():
            return result
        else:
            imprint = Imprint(tensors) if all(map(_is_covered, tensors)) else None
        result = function(tensors)
        last.call = ids, imprint, result
        return result

    return recall


_CHANGES: list[Callable[[Any], object]] = [
    lambda x: x,
    lambda x: x.detach(),
    lambda x: x.untyped_storage(),
    lambda x: x.requires_grad_(False),
    lambda x: x.register_hook(print),
    lambda x: x.register_post_accumulate_grad_hook(print),
    lambda x: setattr(x, "grad", x.new_zeros(x.shape)),
    lambda x: setattr(x, "data", x.detach()[..., :1]),
    lambda x: setattr(x, "data", x.detach().transpose(-1, -2)),
    lambda x: x.untyped_storage().resize_(4096).nbytes(),
    lambda x: x.detach().numpy().size,
    lambda x: exchange_contents(x, x.new_zeros(x.shape)),
]
if hasattr(torch.Tensor, "grad_dtype"):
    _CHANGES.append(lambda x: setattr(x, "grad_dtype", torch.float64))


def _shows(change: Callable[[Any], object]) -> bool:
    tensors = [torch.zeros([2] * MOST_AXES, dtype=torch.float32, device="cpu", requires_grad=True)]
    imprint = Imprint(tensors)
    is_steady = imprint.is_unchanged()
    _held = change(tensors[0])
    return is_steady and not imprint.is_unchanged()


with in_no_mode():
    _samples = [torch.empty(1, device="cpu", requires_grad=True) for _ in range(8)]  # some blocks have room to spare
    _TENSORS, _REFERENCE_COUNTS = _objects_of(torch.Tensor.__mro__[1].__basicsize__), _objects_of(8)
    _IMPLEMENTATIONS = _objects_of(min(map(_block_size, map(address_of, _samples))))
    _STORAGES = _objects_of(min(map(_block_size, map(memory_of, _samples))))
    _AUTOGRAD_WORD = _word_of_autograd_data()
    _AUTOGRAD_DATA = _objects_of(min(map(_block_size, _autograd_data([*map(address_of, _samples)]))))
    if not all(map(_shows, _CHANGES)):
        raise ImportError("a tensor's bytes do not show whether it has changed")
