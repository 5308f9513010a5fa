"""Asks PyTorch's engine about the backward that is running, and a leaf about its hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anfold._pytorch.private.tensors import has_storage

_C: Any = torch._C

_remove_batch = torch._remove_batch_dim
running_backward = _C._current_graph_task_id
keeps_graph = _C._autograd._get_current_graph_task_keep_graph  # whether the running backward has `retain_graph`


class WantedInputs:
    """Tells which inputs of a node the running backward goes on to. That is all, unless it was given `inputs`."""

    def __init__(self, node: Any) -> None:
        self._node, self._unwanted = node, 0
        self._wanted = -1 if torch.autograd._is_checkpoint_valid() else 0  # type: ignore[no-untyped-call]

    def any_of(self, inputs: int) -> bool:
        """`inputs` has a bit for each. PyTorch is slow to answer, so it is asked about as few as possible."""
        while not inputs & self._wanted and (unknown := inputs & ~self._unwanted):
            bit = unknown & -unknown
            if _will_run(self._node.next_functions[bit.bit_length() - 1][0]):
                self._wanted |= bit
            else:
                self._unwanted |= bit
        return bool(inputs & self._wanted)


def _will_run(node: Any) -> bool:
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # which it raises for the leaves that `autograd.grad` has been asked about, and no others
        return True


def have_saved_anything(nodes: list[Any]) -> bool:
    """Whether any of these nodes of PyTorch's graph, or any behind them, holds a saved tensor."""
    while nodes:
        if (node := nodes.pop()) is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
            names = [name.removeprefix("_raw") for name in dir(node) if name.startswith("_raw_saved_")]
            if any(isinstance(getattr(node, name), torch.Tensor) for name in names):
                return True
            nodes += [each for each, _ in node.next_functions]
    return False


def for_each_in_batch(function: Callable[[Sequence[Any]], Sequence[Any]], douts: Sequence[Any]) -> Sequence[Any]:
    """`function(douts)`. With `is_grads_batched`, each of them stands for several, which are then taken in turn."""
    if all(each is None or has_storage(each) or each.layout is not torch.strided for each in douts):
        return function(douts)
    level = _C._vmapmode_increment_nesting() - 1
    _C._vmapmode_decrement_nesting()
    count = next(len(_remove_batch(each, level, 0, 0)) for each in douts if each is not None and not has_storage(each))
    wholes = [each if each is None else _remove_batch(each, level, count, 0) for each in douts]
    rows = [function([each if each is None else each[place] for each in wholes]) for place in range(count)]
    return [None if each[0] is None else torch._add_batch_dim(torch.stack(each), 0, level) for each in zip(*rows)]


def hooks_of(leaf: Any) -> tuple[list[Any], list[Any]]:
    """A leaf's hooks: those that see its gradient, and those that are called once its `.grad` has that."""
    return [*(leaf._backward_hooks or {}).values()], [*(leaf._post_accumulate_grad_hooks or {}).values()]


def has_had_hooks(tensor: Any) -> bool:
    return tensor._backward_hooks is not None or tensor._post_accumulate_grad_hooks is not None


def is_bare_leaf(tensor: Any) -> bool:
    """Whether its gradient has only to become its `.grad`. False need not mean that it has a hook."""
    is_leaf = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    return is_leaf and tensor._use_count() == 1 and not has_gradient_hooks(tensor)


def has_gradient_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks) or not has_only_tensor_hooks(leaf)


def has_only_tensor_hooks(leaf: Any) -> bool:
    """False if the node that accumulates its gradient has work of its own. That only lives while something holds it.

    A hook in C++, such as those of `DistributedDataParallel`, cannot be seen, so in a process group any holder counts.
    """
    if getattr(leaf, "grad_dtype", None) not in (None, leaf.dtype):
        return False
    if leaf._use_count() == 1:
        return True
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    return not _has_others(node.register_hook(_no_hook)) | _has_others(node.register_prehook(_no_hook))


def _no_hook(*gradients: Any) -> None:
    pass


def _has_others(handle: Any) -> bool:
    """Whether a node has hooks beside the one of this handle. A new handle is the only way to see them."""
    with handle:
        return len(handle.hooks_dict_ref()) > 1
