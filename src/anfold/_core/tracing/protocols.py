"""What modules, optimisers and schedulers tell a trace. Outside a trace, none of this does anything."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from anfold._core.differentiation.mode import mode
from anfold._core.differentiation.tape import Tracked
from anfold._core.runtime.arrays import Array
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.host_scalars import HostScalar
from anfold._core.tracing.guards import Snapshot, same
from anfold._core.tracing.objects import holds_floats
from anfold._core.tracing.trace import Trace, recording, refusal, running_trace
from anfold._core.tracing.turns import restoring
from anfold._core.tracing.watcher import Watcher

F = TypeVar("F", bound=Callable[..., Any])

_MATH_FUNCTIONS = ("sqrt", "exp", "log", "pow", "sin", "cos")
_NOTHING = contextlib.nullcontext()


def note_module(module: object) -> None:
    """The trace depends on every attribute of `module`, and on the entries of those that are plain containers.

    For an optimiser, it depends on the groups of parameters.
    """
    trace: Any = mode.trace
    if trace is not None:
        _expose(trace.watcher, module, type(module).__name__)


def optimizer_step(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, the floats of `optimizer.param_groups` are `HostScalar`s, and `optimizer.state` is state of the trace."""
    trace = running_trace()
    return _NOTHING if trace is None else _traced_step(trace.root, optimizer)


def unwatched(function: F) -> F:
    """Decorates a function that calls none of the user's code, and so is traced several times faster unwatched."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        trace = running_trace()
        if trace is None:
            return function(*args, **kwargs)
        paused = trace.watcher.pause()
        try:
            return function(*args, **kwargs)
        finally:
            trace.watcher.resume(paused)

    return cast("F", call)


_expose = unwatched(Watcher.expose)


def note_new_optimizer(optimizer: object) -> None:
    if trace := running_trace():
        trace.root.new_optimizers.add(optimizer)


def add_slots(optimizer: Any, parameter: Tensor, values: dict[str, float], make: Callable[[str], Tensor]) -> None:
    """Put the tensors that `make` fills with these values into the optimiser's state.

    They are real even in a trace, so that the first step is the same graph as every later one.
    """

    def forget() -> None:
        for name in values:
            optimizer.state[parameter].pop(name, None)
        if not optimizer.state[parameter]:
            del optimizer.state[parameter]

    if trace := running_trace():
        trace.root.undo.append(forget)
    with recording(None):
        optimizer.state[parameter].update({name: make(name) for name in values})
    if trace and optimizer in trace.root.new_optimizers:
        for name, value in values.items():
            optimizer.state[parameter][name].fill_(value)
    elif trace and trace.watcher.may_use(optimizer, "state"):  # emptying what was empty would not have shown
        trace.root.single_use = "it uses an optimizer's state, which was empty"


@contextlib.contextmanager
def writes_kept_if(condition: Tensor) -> Iterator[None]:
    """In a trace: what is written inside to tensors from outside the trace holds only if the 0-d `condition` does."""
    trace = running_trace()
    assert trace is not None
    before = dict(trace.written)
    yield
    for cell, new in list(trace.written.items()):
        if new is not before.get(cell):
            old = before.get(cell) or trace.first_value(cell)
            trace.write(cell, cast("Tracked", Tracked(condition._read()).select(Tracked(new), Tracked(old))).value)


def refuse_in_trace(what: str, advice: str) -> None:
    """Raise if a trace is running, since `what` would happen once instead of on every call."""
    if mode.trace is not None:
        raise refusal(what, advice)


@unwatched
def _stand_ins(trace: Trace, optimizer: Any) -> list[tuple[dict[Any, Any], object, object, object]]:
    """Watch an optimiser, and give each of its numbers as a dict, a key, the number and what is to stand in for it."""
    watcher = trace.watcher
    if optimizer not in trace.new_optimizers:
        watcher.roots.append(optimizer)
    name = type(optimizer).__name__
    watcher.expose(optimizer, name)
    watcher.expose(watcher.probe(dict.get, vars(optimizer), "state", f"{name}.state"), f"{name}.state")
    slots = [entries for entries in (optimizer.state, *optimizer.state.values()) if isinstance(entries, dict)]
    swapped = []
    for entries, kinds in [(group, (float,)) for group in optimizer.param_groups] + [(s, (int, float)) for s in slots]:
        for key, value in entries.items():
            probe = watcher.probes.get((id(entries), key))
            if probe is not None and same(probe.before, value):  # else the traced function itself has set it
                stand_in = _stand_in(trace, entries, key, kinds)
                swapped += [] if stand_in is None else [(entries, key, value, stand_in)]
            elif not isinstance(value, HostScalar):
                watcher.settings.discard((id(entries), key))
    return swapped


@contextlib.contextmanager
def _traced_step(trace: Trace, optimizer: Any) -> Iterator[None]:
    watcher, swapped = trace.watcher, _stand_ins(trace, optimizer)
    stepping, watcher.stepping = watcher.stepping, True
    try:
        for entries, key, _, stand_in in swapped:
            entries[key] = stand_in
        with _NOTHING if stepping or type(optimizer).__module__.startswith("anfold.") else _math_on_host_scalars():
            yield
    finally:
        watcher.stepping = stepping
        for entries, key, value, stand_in in swapped:
            fed = entries.get(key) is stand_in or isinstance(entries.get(key), HostScalar)
            (watcher.settings.add if fed else watcher.settings.discard)((id(entries), key))
            if entries.get(key) is stand_in:
                entries[key] = value
        _accept_slots(watcher, optimizer.state)


def _stand_in(trace: Trace, entries: dict[Any, Any], key: object, kinds: tuple[type, ...]) -> object:
    value = entries[key]
    if isinstance(value, kinds) and not isinstance(value, bool):
        return trace.script.source(entries, key)
    if type(value) in (tuple, list) and holds_floats(value):
        trace.script.call(len, trace.script.source(entries, key)).pinned()
        trace.watcher.snapshots.pop(id(value), None)
        return type(value)(trace.script.source(entries, key, place) for place in range(len(value)))
    return None


@unwatched
def _accept_slots(watcher: Watcher, state: dict[Any, Any]) -> None:
    """Count the real tensors that were made outside the trace as having been there before it."""

    def accept(entries: dict[Any, Any], key: object) -> None:
        if (id(entries), key) not in watcher.probes:
            watcher.probe(dict.get, entries, key, "the optimizer's state")
            empty = Snapshot(entries, [], "the optimizer's state")
            watcher.snapshots.setdefault(id(entries), empty).before.append(key)

    for parameter, slots in state.items():
        for name, slot in slots.items() if isinstance(slots, dict) else ():
            if isinstance(slot, Tensor) and type(slot._storage.value) is Array:
                accept(state, parameter)
                accept(slots, name)


@contextlib.contextmanager
def _math_on_host_scalars() -> Iterator[None]:
    """Hand-written optimisers take `math.sqrt` of their step count, which would otherwise fix that count in the trace.

    The replacements act as the originals on ordinary numbers, so other threads notice nothing.
    """

    def call(function: Callable[..., Any], *operands: Any) -> Any:
        scalar = next((operand for operand in operands if isinstance(operand, HostScalar)), None)
        return function(*operands) if scalar is None else scalar.derive(function, *operands)

    originals = {name: getattr(math, name) for name in _MATH_FUNCTIONS}
    with restoring(lambda: vars(math).update(originals)):
        vars(math).update({name: functools.partial(call, function) for name, function in originals.items()})
        yield
