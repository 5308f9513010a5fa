"""The inside of `torch.utils.checkpoint`, and the checkpoints that `torch.compile` has captured."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils import checkpoint

_GENERATOR = "_checkpoint_without_reentrant_generator"
CHECKPOINT = checkpoint, f"{_GENERATOR}_impl" if hasattr(checkpoint, f"{_GENERATOR}_impl") else _GENERATOR
_signature = functools.cache(inspect.signature)


class CheckpointCall(NamedTuple):
    args: Sequence[Any]  # the positional arguments of its function
    again: Callable[[], object] | None  # calls that function again. None if it is known to do nothing but compute
    repeats_draws: bool
    ends_early: bool


def checkpoint_call(original: Any, args: Any, kwargs: Any) -> CheckpointCall | None:
    """Read the arguments of a checkpoint. Gives None if one of its options is only known to PyTorch's own."""
    bound = _signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given, ends_early = bound.arguments, checkpoint._enable_checkpoint_early_stop
    if given["context_fn"] is not checkpoint.noop_context_fn or given["debug"]:
        return None
    again = (
        None if type(given["fn"]) is _Captured else functools.partial(given["fn"], *given["args"], **given["kwargs"])
    )
    ends_early = given.get("early_stop", True) if ends_early is None else ends_early
    return CheckpointCall(given["args"], again, given["preserve_rng_state"], ends_early)


def use_plain_checkpoints(graph: Any) -> None:
    """Replace the captured checkpoints of a graph with ordinary ones, since the operator does not repeat draws."""
    for module in graph.modules():
        nodes = [node for node in getattr(getattr(module, "graph", None), "nodes", ()) if node.op == "call_function"]
        for node in nodes:
            if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                buffers = [place for place, each in enumerate(node.args[1:]) if "_buffers_" in str(each)]
                node.target, node.kwargs = plain_checkpoint, {"buffers": buffers}
                module.recompile()


class _Captured(functools.partial[Any]):
    """A function that `torch.compile` has captured, which has its arguments already."""

    def __call__(self, /, *_: Any, **__: Any) -> Any:
        return super().__call__()


def plain_checkpoint(function: Callable[..., Any], *args: Any, buffers: Sequence[int]) -> Any:
    """Checkpoint a captured function. Its modules' `buffers` are not saved as arguments, since it may write to them."""
    watched = [each for place, each in enumerate(args) if place not in buffers]
    return checkpoint.checkpoint(_Captured(function, *args), *watched, use_reentrant=False)
