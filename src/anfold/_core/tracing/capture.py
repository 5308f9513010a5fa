"""Runs a function once under a trace, and makes a variant of what it did."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from anfold._core.differentiation.tape import Edge, Tracked, now
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Value
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType
from anfold._core.runtime.arrays import Array, empty, meta_of
from anfold._core.support.collector import collector_paused
from anfold._core.support.interrupts import InterruptsHeld
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import RandomStorage, Storage
from anfold._core.tracing.arguments import Arguments, stand_in
from anfold._core.tracing.calls import Differentiable
from anfold._core.tracing.effects import Planner
from anfold._core.tracing.guards import Probe, Snapshot
from anfold._core.tracing.handles import Aliasing, Handles, Identities, Places, Replaced
from anfold._core.tracing.subgraphs import Histories, Operand, Subgraph, side_effect_error, subgraph_of, type_of
from anfold._core.tracing.trace import Trace, refusal
from anfold._core.tracing.trees import flatten, unflatten
from anfold._core.tracing.turns import restoring, tracing
from anfold._core.tracing.variant import Tape, Variant
from anfold._core.tracing.watched import Change
from anfold._core.tracing.watcher import may_interrupt


class _IdentityMattersError(Exception):
    """The function may have acted on which very tensor an argument is, which its stand-in hid."""


def capture(
    function: Callable[..., Any], arguments: Arguments, use_stand_ins: bool, undo: list[Callable[[], object]]
) -> Variant:
    """Trace `function`, leaving everything as it was but for the lasting state whose removal is added to `undo`."""
    # The collector's callbacks and finalisers would be taken for the traced function's doing.
    with tracing.lock, InterruptsHeld(may_interrupt), collector_paused():
        with contextlib.suppress(_IdentityMattersError):
            return _capture(function, arguments, use_stand_ins, undo)
        return _capture(function, arguments, False, undo)


def _capture(
    function: Callable[..., Any], arguments: Arguments, use_stand_ins: bool, undo: list[Callable[[], object]]
) -> Variant:
    trace = Trace()
    trace.undo = undo
    trace.watcher.roots += [function, *[leaf for leaf in arguments.leaves if not isinstance(leaf, Tensor)]]
    if isinstance(function, FunctionType | partial):
        trace.watcher.expose(function, "the function")
    inputs = [trace.new_input(tensor._type, tensor._device) for tensor in arguments.tensors] if use_stand_ins else []
    given = list(map(stand_in, arguments.tensors, inputs)) if use_stand_ins else arguments.tensors
    trace.floor = now()  # the stand-ins' histories are outside
    for tensor in given:
        tensor._grad_edge()
        trace.remember(tensor)
    places = Places(trace, given)
    planner = Planner(trace, places, inputs)
    stand_ins = {id(tensor) for tensor in given[: len(inputs)]}
    final: list[Change] | None = None

    def settle() -> list[Change]:
        return trace.watcher.settle(lambda tensor: id(tensor) in stand_ins or trace.is_new(tensor))

    def restore() -> None:
        trace.script.recording = False
        for location, _ in settle() if final is None else final:
            location.write(location.before)

    def identify(changes: list[Change]) -> Identities:
        identified = trace.watcher.identified(changes)
        found = Identities(identified, trace.watcher.compares, given)
        if inputs and (found.differ(arguments.tensors) or not stand_ins.isdisjoint(identified)):
            raise _IdentityMattersError
        return found

    with restoring(restore), trace.active():
        try:
            with trace.watcher.watching():
                result = _call(function, arguments, given)
        except Exception:
            identify(settle())
            raise
        changes = settle()
        identities = identify(changes)
        if labels := trace.watcher.changed_in_branch():
            raise refusal(f"changing {labels[0]} in a branch of cond", "Return the new value, or write into a tensor")
        replaced = _replaced(trace, changes)
        for tensor in [tensor for each in replaced for tensor in each.tensors]:
            trace.note(tensor)
        planner.plan(result, changes)
        histories = Histories(trace, [output.edge for output in planner.outputs])
        planner.check_leaves()
        subgraph = _subgraph(trace, planner.outputs, histories)
        if histories.followed and (late := _labelled(settle()) - _labelled(changes)):
            raise side_effect_error(f"a change to {min(late)[0]}")
        final = changes
    return _variant(trace, places, planner, subgraph, histories, arguments.tensors, inputs, replaced, identities)


def _call(function: Callable[..., Any], arguments: Arguments, given: Sequence[Tensor]) -> Any:
    tensors = iter(given)
    leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in arguments.leaves]
    args, kwargs = unflatten(arguments.structure, iter(leaves))
    result = function(*args, **kwargs)
    after: list[Any] = []
    if flatten((args, kwargs), after) != arguments.structure or list(map(id, after)) != list(map(id, leaves)):
        raise refusal("changing a list or dict that was passed as an argument", "Return the new values instead")
    return result


def _replaced(trace: Trace, changes: Sequence[Change]) -> list[Replaced]:
    """A list or tuple that was also edited, or that has another name, has to be the very same one in a later call."""
    fixed = {id(at.container) for at, _ in changes if isinstance(at, Snapshot)}
    if any(isinstance(at, Probe) and isinstance(at.before, list | tuple) for at, _ in changes):
        fixed |= {place for place, count in trace.watcher.occurrences(list, tuple).items() if count > 1}
    return [found for at, new in changes if id(at.before) not in fixed and (found := Replaced.of(at, new))]


def _labelled(changes: Sequence[Change]) -> set[tuple[str, int]]:
    return {(at.label, len(new) if isinstance(at, Snapshot) else id(new)) for at, new in changes}


def _subgraph(trace: Trace, outputs: Sequence[Tracked], histories: Histories) -> Subgraph:
    outputs = [Tracked(x.value, x.edge if histories.leaves_trace(x.edge) else None) for x in outputs]
    if any(output.edge for output in outputs):
        with trace.watcher.watching():  # hooks and custom backwards are traced now
            return subgraph_of(trace, outputs)
    graph = trace.emit.finish([trace.own(output.value) for output in outputs])
    return Subgraph(graph, list(graph.inputs))


def _variant(
    trace: Trace,
    places: Places,
    planner: Planner,
    subgraph: Subgraph,
    histories: Histories,
    arguments: Sequence[Tensor],
    inputs: Sequence[Value],
    replaced: Sequence[Replaced],
    identities: Identities,
) -> Variant:
    effects, ports, anchors = planner.effects, subgraph.ports, places.of_cells()
    read = set(subgraph.operands)
    origins = [origin for origin, value in trace.inputs.items() if value in read and origin not in trace.written]
    storages = [*trace.written, *[origin for origin in origins if isinstance(origin, Storage)]]
    scalars = [origin for origin in origins if isinstance(origin, int)]
    constants = [origin for origin in origins if isinstance(origin, Array)]
    operands: list[Operand] = [*map(trace.inputs.__getitem__, storages), *inputs]
    operands += [*map(trace.inputs.__getitem__, scalars), *map(trace.inputs.__getitem__, constants), *ports]
    graph, tape = subgraph.over(operands), None
    edges: list[Edge | None] = [output.edge for output in planner.outputs]
    if ports:
        new_leaves = [port for port, edge in enumerate(ports) if edge[0].order > trace.floor]
        followed = [output for output, edge in enumerate(edges) if histories.leaves_trace(edge)]
        tape = Tape(Differentiable(graph, len(ports)), places.of_histories(ports), new_leaves, followed)
    advanced = trace.watcher.unrepeatable()
    return Variant(
        graph=graph if tape is None else tape.function.graph,
        state=[anchors[storage] for storage in storages],
        scalars=scalars,
        constants=constants + [_unread(type_of(port)) for port in ports],
        guards=trace.watcher.guards([each.location for each in replaced]),
        script=trace.script,
        aliasing=Aliasing(trace, places, len(inputs), effects.written + [place for place, _, _ in effects.assigned]),
        identities=identities,
        handles=Handles(trace, places, arguments, len(inputs), replaced),
        effects=effects,
        tape=tape,
        draws=any(isinstance(storage, RandomStorage) for storage in trace.written),
        single_use=f"it draws from or writes to {advanced}" if advanced else trace.single_use,
        freed=[output for output, edge in enumerate(edges) if histories.is_freed(edge)],
    )


def _unread(type: TensorType) -> Array:
    """An array that takes the room of one element, whatever its shape."""
    element = empty(meta_of(type.dtype, Layout((), ())))
    return Array(element.buffer, 0, meta_of(type.dtype, Layout((), ()).broadcast(known(type.shape))))
