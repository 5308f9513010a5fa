"""Custom `autograd.Function`s and gradient checkpoints, inside a jitted call. The ops in them are put off as usual."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction, get_device_states, set_device_states

from anfold._core.differentiation.tape import Leaf, TapeNode, Tracked
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage
from anfold._core.tracing.jit import Jitted
from anfold._pytorch import private
from anfold._pytorch.deferred import Deferred, RefusedError, Slot, tensors_in
from anfold._pytorch.gradients import Frontier, add_hook
from anfold._pytorch.history import Versions
from anfold._pytorch.paths import Fixed, Input
from anfold._pytorch.session import Session, handles
from anfold._pytorch.translation import Name, Own, Translation

WATCHED_CALLS = 3  # of a function's forward, and of its backward, which show whether it calls an extension module

_calls: collections.Counter[Any] = collections.Counter()
_calls_extension: set[Any] = set()


class Context(FunctionCtx):
    """The `ctx` of a custom function that was applied inside a jitted call."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[torch.Tensor, ...] = ()
    non_differentiable: tuple[torch.Tensor, ...] = ()
    materialize_grads = True

    def __init__(self, function: Any, needs_input_grad: tuple[bool, ...]) -> None:
        self._function, self.needs_input_grad = function, needs_input_grad
        self._results: Sequence[Any] = ()  # the shape, dtype and device of each that is a tensor
        self._followed: Sequence[int] = ()  # the places of those that have a history

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    def _backward(self, call: Callable[..., Any], douts: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
        given = dict(zip(self._followed, douts))
        gradients = [given.get(place) for place in range(len(self._results))]
        for place, form in enumerate(self._results):
            if gradients[place] is None and form and self.materialize_grads:
                gradients[place] = torch.zeros(form[0], dtype=form[1], device=form[2])
        function, count = self._function, len(self.needs_input_grad)
        results = call(
            function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp, self, *gradients
        )
        results = results if isinstance(results, tuple) else (results,)
        if len(results) < count or any(each is not None for each in results[count:]):
            message = f"returned an incorrect number of gradients (expected {count}, got {len(results)})"
            raise RuntimeError(f"function {function.__name__}Backward {message}")
        return tuple([each if need else None for each, need in zip(results, self.needs_input_grad)])

    def run_backward(self, session: Session, douts: Sequence[Any], onward: Sequence[Any], retain: bool) -> Frontier:
        """In a backward that is put off. `onward` has a tensor for each argument that a gradient goes on from."""
        saved, frontier = self.to_save, []
        if issubclass(self._function, CheckpointFunction):
            with contextlib.suppress(RefusedError):
                self.to_save = session.record(_AFTER, (saved, [each for each in douts if each is not None]))
        with session, torch.no_grad():
            for tensor, gradient in zip(onward, self._backward(functools.partial(_watched, session), douts)):
                if tensor is not None and gradient is not None:
                    fits = gradient.shape == tensor.shape
                    frontier.append((tensor, gradient if fits else gradient.sum_to_size(tensor.shape)))
        self.to_save = saved if retain else ()
        if saved and not retain and self in session.piece.stops:
            vars(self).clear()  # what it holds would be computed for nothing
        return frontier

    def attach(
        self, inputs: Sequence[Any], outputs: Sequence[torch.Tensor], broken: str | None, watched: Versions
    ) -> None:
        """Give real results a node of PyTorch's, whose backward is the custom function's."""
        _node_class(getattr(self, "_function", None)).apply([self, outputs, broken, watched], *inputs)


@functools.lru_cache(maxsize=256)
def _node_class(function: Any) -> Any:
    def forward(node: Any, held: list[Any], *inputs: Any) -> Any:
        node.context, outputs, node.broken, node.watched = held
        node.set_materialize_grads(False)
        node.save_for_backward(*node.context.to_save)
        node.saves = bool(node.context.to_save)
        node.mark_dirty(*node.context.dirty_tensors)
        node.context.to_save = node.context.dirty_tensors = node.context.non_differentiable = ()
        return tuple(outputs)

    @private.hidden_from_compile
    def backward(node: Any, *douts: torch.Tensor | None) -> Any:
        if node.broken:
            raise RuntimeError(node.broken)
        node.watched.check()
        node.context.to_save = node.saved_tensors if node.saves else ()  # asking would raise in a second backward
        try:
            compiles = issubclass(function, CheckpointFunction) and not torch.is_grad_enabled()
            return None, *node.context._backward(_compiled_call if compiles else _call, douts)
        finally:
            node.context.to_save = ()

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(getattr(function, "__name__", "Function"), (torch.autograd.Function,), methods)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


_compiled_call = Jitted(_call, check=False, quiet=True)


def _watched(session: Session, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a forward or a backward. An extension module reads its tensors unseen, so they must be real before that."""
    key = getattr(function, "__code__", function)
    reason = f"{getattr(function, '__qualname__', 'a custom function')} calls an extension module"
    _calls[key] += 1
    outer, is_watched = sys.getprofile(), _calls[key] <= WATCHED_CALLS
    if key in _calls_extension or (is_watched and not isinstance(outer, _Watch | None)):
        with private.without_top_mode(session):
            session.read(reason)
            return session.in_pytorch(function, *args, **kwargs)
    if not is_watched:
        return function(*args, **kwargs)
    try:
        sys.setprofile(_Watch(session, key, reason))
        return function(*args, **kwargs)
    finally:
        sys.setprofile(outer)


class _Watch:
    """A profiler that runs what is pending before each call of a function in C that is not Python's or PyTorch's."""

    def __init__(self, session: Session, key: Any, reason: str) -> None:
        self._session, self._key, self._reason = session, key, reason

    def __call__(self, frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and private.is_from_extension(function) and private.is_on_top(self._session):
            _calls_extension.add(self._key)
            with private.without_top_mode(self._session):
                self._session.read(self._reason)


class _Stop(TapeNode):
    """A custom function on the tape."""

    def __init__(self, translation: Translation, inputs: Sequence[Any], outputs: Sequence[Tensor], saved: Any) -> None:
        edges = [None if each is None else each._grad_edge() for each in inputs]
        super().__init__(edges, tuple([each._type for each in outputs]))
        self.number, self.origin = len(translation.stops), translation.call
        self.saved: list[Name] = [translation.names[id(each)] for each in saved]


def _attach(translation: Translation, inputs: Sequence[Any], outputs: Sequence[Tensor], saved: Any) -> Any:
    """The results get their history in place, except those that are real or have one already."""
    if translation.complex.intersection(map(id, [*inputs, *outputs])):
        raise RefusedError("complex numbers")
    stop, results = _Stop(translation, inputs, outputs, saved), list[Tensor]()
    for index, twin in enumerate(outputs):
        name = translation.names[id(twin)]
        is_new = type(name) is not Input and name not in translation.views and twin._edge is None
        if isinstance(name, Slot) and name in translation.views and twin._edge is None:
            twin._base, twin._cut_off = None, True
            translation.attached.add(name)
        elif not is_new:
            twin = translation.fresh(twin.detach(), twin._logical_layout().order())
        twin._edge = stop, index
        results.append(twin)
    translation.stops.append(stop)
    translation.call.saves, translation.call.saved = bool(saved), [each._storage for each in saved]
    return tuple(results)


def _after(translation: Translation, saved: Sequence[Any], douts: Sequence[Tensor]) -> Any:
    """What a checkpoint has saved, as new values. Its second forward would otherwise be merged with the first."""
    results = []
    for twin in saved:
        if twin is not None and twin._dtype.is_floating_point and id(twin) not in translation.complex:
            late = Tracked(twin._read()).after(*[Tracked(dout._read()) for dout in douts])
            twin = translation.fresh(Tensor._wrap(late.value, twin._grad_edge()), twin._logical_layout().order())  # type: ignore[attr-defined]
        results.append(twin)
    return tuple(results)


_ATTACH, _AFTER = Own("autograd.Function.apply", _attach), Own("checkpoint", _after)


def apply(session: Session, function: Any, args: Sequence[Any]) -> Any:
    """`function.apply(*args)`. The session is off PyTorch's stack."""
    forward, setup = private.methods_of(function)
    if setup is not None and forward.__defaults__:  # `setup_context` gets those too
        bound = inspect.signature(forward).bind(*args)
        bound.apply_defaults()
        args = bound.args
    with session:
        needs = tuple([isinstance(each, torch.Tensor) and each.requires_grad for each in args])
        context, piece = Context(function, needs), session.piece
        with torch.no_grad():
            if setup is not None:
                returned = _watched(session, forward, *args)
                setup(context, tuple(args), returned)
            else:
                returned = _watched(session, forward, context, *args)
    results = [*returned] if isinstance(returned, tuple) else [returned]
    if not any(needs):
        return returned
    if not torch.is_grad_enabled():
        with session:  # an argument that is returned must not bring its history along
            results = [x.detach() if any(x is y for y, need in zip(args, needs) if need) else x for x in results]
        return tuple(results) if isinstance(returned, tuple) else results[0]
    context._results = [isinstance(x, torch.Tensor) and (x.shape, x.dtype, x.device) for x in results]
    context._followed = [
        place
        for place, form in enumerate(context._results)
        if form
        and (form[1].is_floating_point or form[1].is_complex)
        and not any(results[place] is each for each in context.non_differentiable)
    ]
    inputs = [each if need else None for each, need in zip(args, needs)]
    outputs = [results[place] for place in context._followed]
    with session, torch.no_grad():  # an argument that is returned as it is keeps its own history
        kept = [each for each in args if not any(each is dirty for dirty in context.dirty_tensors)]
        outputs = [x.view_as(x) if any(x is each for each in kept) else x for x in outputs]
    try:
        if context.dirty_tensors or (piece is not session.piece and Deferred not in map(type, outputs)):
            raise RefusedError
        outputs = session.record(_ATTACH, (inputs, outputs, [*tensors_in(context.to_save)]))
        context.non_differentiable = ()
        session.piece.stops.append(context)
    except RefusedError:
        session.read(f"{function.__name__}.apply runs in PyTorch")
        outputs = session.in_pytorch(_node_class(function).apply, [context, outputs, None, Versions(())], *inputs)
    for place, output in zip(context._followed, outputs):
        results[place] = output
    return tuple(results) if isinstance(returned, tuple) else results[0]


@handles(torch.Tensor.view_as)
def _view_as(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """When a custom function that PyTorch applies returns its argument, C++ makes this call and adds the history."""
    if private.is_applying_function() and type(args[0]) is not Deferred:
        return func(*args, **kwargs)
    return session.record(func, args, kwargs)


# Checkpoints that are not reentrant


def _open(translation: Translation, device: torch.device | None) -> Fixed:
    """`device` decides that of a piece that starts here."""
    is_outermost = translation.checkpoint is None
    if is_outermost:
        translation.checkpoint = translation.step.depth
        translation.before_checkpoint = len(translation.writes)
        translation.checkpoint_calls, translation.older = [], {*translation.owners}
    return Fixed(is_outermost)


def _save_inputs(translation: Translation, inputs: Collection[Storage]) -> None:
    """PyTorch saves a checkpoint's inputs in the place of what is computed inside it."""
    calls = {*translation.checkpoint_calls}
    custom = {each for stop in translation.stops if type(stop) is _Stop for each in stop.origin.saved}
    for storage in {each for call in calls for each in call.saved} - custom:  # a `ctx` holds the very tensors
        if storage not in translation.older and type(translation.owners.get(storage)) is not Input:
            translation.savers.pop(storage, None)
    for call in calls:
        call.saved = call.saved_itself = [*inputs, *[each for each in call.saved if each in translation.savers]]
    for storage in inputs:
        translation.savers.setdefault(storage, []).extend(calls)


def _close(translation: Translation, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor | None:
    """If the checkpoint has written to a real tensor, gives the one at whose gradient PyTorch would run it again.

    That is the last on the way to its results for which something is saved.
    """
    written, number = translation.writes[translation.before_checkpoint :], translation.checkpoint
    translation.checkpoint = None
    _save_inputs(translation, {each._storage for each in inputs}.difference(written))
    if Input not in [type(translation.owners.get(storage)) for storage in written]:
        return None
    twins = {each._edge[0]: each for each in translation.twins.values() if each._edge is not None}
    waiting: set[Any] = {edge[0] for each in results if (edge := each._grad_edge())} if results else {*twins}
    while waiting:
        waiting.remove(node := max(waiting, key=lambda each: each.order))
        if type(node) is not Leaf and node in twins and node.origin.checkpoint == number and node.origin.saves:
            return twins[node]
        waiting.update(edge[0] for edge in node.edges if edge)
    return None


_OPEN, _CLOSE = Own("checkpoint", _open), Own("checkpoint", _close)


def checkpoint(session: Session, function: Any, keeps_draws: bool, args: Any, kwargs: Any) -> Iterator[None]:
    """What PyTorch runs round a checkpoint's forward. Backward computes its ops again, without running its Python.

    PyTorch's second run also repeats what the function writes, such as running statistics. If there is any such
    write, a hook therefore calls the function once more, for its writes alone.
    """
    devices = [each for each in tensors_in(args) if each.device.type == "cuda"]
    draws = (torch.get_rng_state(), *get_device_states(*devices)) if keeps_draws else None
    lower = [torch.autocast(kind, dtype) for kind, dtype in private.autocast_state()]
    is_outermost, piece, writes = None, session.piece, session.writes
    with private.without_top_mode(session), contextlib.suppress(RefusedError):
        is_outermost = session.record(_OPEN, (), {"device": devices[0].device if devices else None})

    def again(_: torch.Tensor) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(draws[1] if draws else [], bool(draws)))
            for each in lower:
                stack.enter_context(each)
            if draws:
                torch.set_rng_state(draws[0])
                set_device_states(draws[1], draws[2], device_type="cuda") if draws[1] else None
            function(*args, **kwargs)

    try:
        yield
    finally:
        results = [*tensors_in(private.result_of_checkpoint())]
        if is_outermost and piece is session.piece:
            with private.without_top_mode(session), contextlib.suppress(RefusedError):
                inputs = [each for each in args if type(each) is Deferred or id(each) in piece.known]
                last = session.record(_CLOSE, (inputs, [each for each in results if type(each) is Deferred]))
                if last is not None:
                    add_hook(session, last, again)
        elif is_outermost is not False and session.writes > writes:  # a read has cut it
            for result in [each for each in results if not each.is_leaf][:1]:
                result.register_hook(again)  # type: ignore[no-untyped-call]
