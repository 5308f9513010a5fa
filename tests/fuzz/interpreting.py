"""Puts the reference interpreter in the place of `jit`'s compiled programs."""

import contextlib
from unittest import mock

from anfold._core.backends.reference.backend import REFERENCE
from anfold._core.runtime.backend import Compilation
from anfold._core.runtime.device import CPU

_COMPILING = ("anfold._core.tracing.recording", "anfold._pytorch.running.endings", "anfold._pytorch.running.segments")


def _program(graph, metas, donated=None, *hints, **named_hints):
    """It works on the CPU's arrays, and writes donated ones in place."""
    request = Compilation(graph, metas, donated or {}, [CPU] * len(graph.outputs), False, lambda each: each.graph)
    return REFERENCE.backend.compile(request)


@contextlib.contextmanager
def interpreted():
    with contextlib.ExitStack() as stack:
        for module in _COMPILING:
            stack.enter_context(mock.patch(f"{module}.compile_graph", _program))
        yield
