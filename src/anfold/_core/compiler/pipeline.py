"""Compiles a graph: chooses the backend, and runs, prints, disables and verifies its passes."""

import functools
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from anfold._core.backends.registry import backends
from anfold._core.ir.graph import Graph
from anfold._core.ir.printer import format_graph
from anfold._core.ir.verifier import verify_graph
from anfold._core.loops.launches import Plan
from anfold._core.loops.printer import format_plan
from anfold._core.loops.verifier import verify_plan
from anfold._core.ops.lowered.transfer import devices_of_values
from anfold._core.passes.rebinding import ResizedGraph, rebound
from anfold._core.runtime.arrays import ArrayMeta
from anfold._core.runtime.backend import Compilation, Lender, Pass, Program, Refusal
from anfold._core.runtime.device import CPU
from anfold._core.support.collector import collector_paused
from anfold._core.support.errors import error
from anfold._core.support.interrupts import deliver
from anfold._core.support.observers import observers
from anfold._core.support.recipes import is_recording
from anfold._core.support.settings import settings

INPUT = "input"  # names the graph before the first pass


@collector_paused()
def compile_graph(
    graph: Graph,
    metas: Sequence[ArrayMeta],
    donated: Mapping[int, int] | None = None,
    repeated: bool = False,
    blank: frozenset[int] = frozenset(),
    lender: Lender | None = None,
) -> Program:
    """The program that computes `graph` from arrays of these metas.

    `donated` maps inputs to outputs of the same type, by position. Each such output is written into its input's
    elements, after every check has passed, and is returned as that very array. The caller must make sure that no
    two elements of a donated array share a place, and that no other input and no other holder can read them.
    No donated array may lie between the elements of another.
    Any other output may be a view of an input that is not donated, or share a buffer with another output.

    The donated inputs in `blank` are fresh memory for a result, which the graph does not read. They are written as
    early as is convenient, so a call that fails may leave anything in them.

    The program runs on the CPU unless some value is on another device, and then all of it runs there. One that is
    `repeated` is worth specialising and recording. One for a GPU follows the switches of its `lender`, if it has one.
    """
    start, model = time.perf_counter_ns(), graph.model if isinstance(graph, ResizedGraph) else graph
    devices = devices_of_values(model, [meta.device for meta in metas])
    device, *others = dict.fromkeys(devices.values()) or [CPU]
    if others:
        raise error(RuntimeError, "to", f"one program cannot use both {device} and {others[0]}. Go by way of the CPU")
    backend, result_devices = device.backend, [devices.get(value, CPU) for value in model.outputs]
    run = functools.partial(run_passes, backend.passes)
    request = Compilation(graph, metas, donated or {}, result_devices, repeated, run, blank=blank, lender=lender)
    program = backend.compile(request)
    for observer in observers:
        observer.compiled(start, time.perf_counter_ns())
    return program


def run_passes(passes: Sequence[Pass], request: Compilation) -> Any:
    if settings.disabled_passes or settings.print_after:
        _check_names()
    last = next((place for place, each in enumerate(passes, 1) if each.rebinds), 0)
    if not (last and request.repeated):
        return _run(passes, request, _inspected(INPUT, request.graph))

    def lowered(given: Compilation) -> tuple[Plan, tuple[Refusal, ...]]:
        return _run(passes[:last], given, _inspected(INPUT, given.graph)), tuple(given.refusals)

    (plan, request.refusals[:]), _ = rebound(request, lowered)
    return _run(passes[last:], request, plan)


def _run(passes: Sequence[Pass], request: Compilation, ir: Any) -> Any:
    for name, run, off, _ in passes:
        deliver()  # a Ctrl-C that a jitted call has held back
        ir = _inspected(name, (off if off and name in settings.disabled_passes else run)(ir, request))
    return ir


def _inspected(name: str, ir: Graph | Plan) -> Graph | Plan:
    if name in settings.print_after:
        print(f"# after {name}\n{format_graph(ir) if isinstance(ir, Graph) else format_plan(ir)}", file=sys.stderr)
    if settings.verify and not is_recording():
        verify_graph(ir) if isinstance(ir, Graph) else verify_plan(ir)
    return ir


def _check_names() -> None:
    """A name may be that of any backend's pass, since one process can use several devices."""
    passes = [each for backend in backends.values() for each in backend.passes]
    for variable, given, names in (
        ("ANFOLD_DISABLE_PASSES", settings.disabled_passes, [each.name for each in passes if each.off]),
        ("ANFOLD_PRINT_AFTER", settings.print_after, [INPUT, *[each.name for each in passes]]),
    ):
        if unknown := given.difference(names):
            allowed = ", ".join(dict.fromkeys(names))
            raise ValueError(f"{variable} has {', '.join(sorted(unknown))}, and takes only {allowed}")
