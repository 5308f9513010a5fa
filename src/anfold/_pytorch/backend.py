"""`torch.compile(model, backend="anfold")`, which finds this through the package's entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anfold._core.runtime.memory import pool, trim_heap
from anfold._core.tracing.jit import jit


def compile_graph_module(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None
) -> Callable[..., Any]:
    """The graph that PyTorch has captured is a function like any other. `mode` is a hint that changes nothing."""
    pool.release()  # what an earlier graph has left may not fit this one, and PyTorch needs room to build its guards
    trim_heap()
    return jit(module.forward)
