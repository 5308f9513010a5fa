"""Puts the reference interpreter in the place of `jit`'s compiled programs."""

from unittest import mock

from anfold._core.backends.reference.backend import REFERENCE
from anfold._core.runtime.backend import Compilation
from anfold._core.runtime.device import CPU
from anfold._core.tracing import recording


def _program(graph, metas, donated=None, repeated=False):
    """It works on the CPU's arrays, and writes donated ones in place."""
    request = Compilation(graph, metas, donated or {}, [CPU] * len(graph.outputs), repeated, lambda each: each.graph)
    return REFERENCE.backend.compile(request)


def interpreted():
    return mock.patch.object(recording, "compile_graph", _program)
