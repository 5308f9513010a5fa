"""The arguments of a jitted function: what picks a trace, and what stands in for tensors while tracing."""

from typing import Any, NamedTuple

import numpy as np

from anfold._core.differentiation.mode import mode
from anfold._core.differentiation.tape import Leaf
from anfold._core.ir.graph import Value
from anfold._core.ir.layout import Layout
from anfold._core.runtime.device import CPU
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import defaults
from anfold._core.tracing.guards import fingerprint, shown, user_attributes
from anfold._core.tracing.trace import Outer
from anfold._core.tracing.trees import Structure, flatten

CIRCUMSTANCES = ("the grad mode", "the default dtype", "the structure of the arguments", "autocast")  # begin a key
HISTORIES = ("without requires_grad", "that is a leaf with requires_grad", "with a history")


class Arguments(NamedTuple):
    structure: Structure  # of the pair of positional and keyword arguments
    leaves: list[Any]
    tensors: list[Tensor]
    key: tuple[Any, ...]


def take_apart(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    key: list[Any] = [mode.grad, defaults.dtype, structure, mode.autocast]
    tensors = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            attributes = [(name, fingerprint(getattr(leaf, name))) for name in user_attributes(leaf)]
            key.append(
                (
                    type(leaf),
                    leaf._type,
                    leaf._device,
                    history_kind(leaf),
                    leaf._layout and _strides(leaf._layout),
                    *attributes,
                )
            )
        elif isinstance(leaf, np.ndarray):
            key.append((leaf.dtype, leaf.shape, leaf.tobytes()))
        else:
            key.append(fingerprint(leaf))
    return Arguments(structure, leaves, tensors, tuple(key))


def history_kind(tensor: Tensor) -> int:
    """A place in `HISTORIES`."""
    edge = tensor._grad_edge()
    return 0 if edge is None else 1 if isinstance(edge[0], Leaf) else 2


def _strides(layout: Layout) -> tuple[int, ...] | None:
    return None if layout.is_row_major() else layout.strides


def difference(old: tuple[Any, ...], new: Arguments) -> str:
    """In words, how `new` differs from the arguments that had the key `old`."""
    place = next((place for place, (before, after) in enumerate(zip(old, new.key)) if before != after), 2)
    if place < len(CIRCUMSTANCES):
        return f"{CIRCUMSTANCES[place]} changed"
    place -= len(CIRCUMSTANCES)
    leaf = new.leaves[place]
    if not isinstance(leaf, Tensor):
        plain = isinstance(leaf, int | float | str | None)
        return f"argument {place} is now {shown(leaf) if plain else f'another {type(leaf).__name__}'}"
    strides = leaf._layout and _strides(leaf._layout)
    where = "" if leaf._device is CPU else f"on {leaf._device} "
    laid_out = f" and strides {list(strides)}" if strides else ""
    return f"argument {place} is now a {leaf._type} {where}{HISTORIES[history_kind(leaf)]}{laid_out}"


def stand_in(tensor: Tensor, value: Value) -> Tensor:
    """A handle on `value` that has of `tensor` only what its key says, and its hooks and gradient."""
    proxy = type(tensor)._wrap(value)
    if tensor._layout is not None and _strides(tensor._layout):
        proxy._layout = tensor._layout._replace(offset=0)
    if (edge := tensor._grad_edge()) is not None:
        if isinstance(edge[0], Leaf):
            proxy._become_leaf()
        else:
            proxy._edge = (Outer((), edge[0].types), edge[1])
        assert proxy._edge is not None
        proxy._edge[0].hooks = edge[0].hooks
    vars(proxy).update({name: getattr(tensor, name) for name in ("_grad", *user_attributes(tensor))})
    return proxy
