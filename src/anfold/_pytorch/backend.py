"""`torch.compile(model, backend="anfold")`, which finds this through the package's entry point."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anfold._core.runtime.memory import pool, trim_heap
from anfold._core.tracing.foreign import finders
from anfold._core.tracing.jit import Jitted
from anfold._pytorch import private

_last_calls: weakref.WeakKeyDictionary[Any, list[Jitted]] = weakref.WeakKeyDictionary()  # by what was compiled


def compile_graph_module(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None
) -> Callable[..., Any]:
    """The graph that PyTorch has captured is a function like any other. `mode` is a hint that changes nothing."""
    pool.release()  # what an earlier graph has left may not fit this one, and PyTorch needs room to build its guards
    trim_heap()
    private.use_plain_checkpoints(module)
    jitted = Jitted(module.forward, check=False)

    def run(*args: Any) -> Any:
        if found := private.running_compiled_call():
            function, is_first = found
            _last_calls[function] = [jitted] if is_first else [*_last_calls.get(function, ()), jitted]
        return jitted(*args)

    return run


def _last_call_of(compiled: object) -> Sequence[Jitted]:
    function = private.compiled_function(compiled)
    return () if function is None else _last_calls.get(function, ())


finders.append(_last_call_of)
