"""Custom `autograd.Function`s inside a jitted call, reentrant checkpoints among them. Their ops are put off too."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from anfold._core.differentiation.tape import TapeNode, Tracked
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.jit import Jitted
from anfold._pytorch import private
from anfold._pytorch.arguments import is_among, tensors_in
from anfold._pytorch.handlers.backward import Frontier
from anfold._pytorch.handlers.gradients import NO_GRADIENT
from anfold._pytorch.matching.session import Session, handles
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.pending.paths import Input
from anfold._pytorch.pending.piece import Piece
from anfold._pytorch.refusals import CUT_OFF, RefusedError
from anfold._pytorch.translating.translation import Name, SyntheticCall, Translation

WATCHED_CALLS = 3  # the first calls of a forward or a backward show whether it calls an extension module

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
        self._results: Sequence[Any] = ()  # the shape, dtype and device of each result that is a tensor
        self._followed: Sequence[int] = ()  # the places of the results that have a history

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    def _has_gradient(self, result: torch.Tensor) -> bool:
        dtype = result.dtype
        return (dtype.is_floating_point or dtype.is_complex) and not is_among(result, self.non_differentiable)

    def _given_out(self, result: torch.Tensor, args: Sequence[Any], has_gradient: bool) -> torch.Tensor:
        """What the user gets for a result of `forward`.

        An argument that is returned keeps its own history, and a result without a gradient loses any that it has.
        """
        is_argument = is_among(result, args)
        if has_gradient or not result.requires_grad:
            return result.view_as(result) if is_argument and not is_among(result, self.dirty_tensors) else result
        if is_argument:
            return result.detach()
        return result.detach_() if result._base is None else result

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
        """Call the function's `backward` inside one that is put off. `onward` has a tensor for each argument."""
        saved, frontier = self.to_save, []
        if issubclass(self._function, CheckpointFunction):
            with contextlib.suppress(RefusedError):
                self.to_save = session.record(_AFTER, (saved, [each for each in douts if each is not None]))
        with session, torch.no_grad():
            for tensor, gradient in zip(onward, self._backward(functools.partial(_watched, session), douts)):
                if tensor is not None and gradient is None:
                    frontier.append((tensor, NO_GRADIENT))
                elif tensor is not None:
                    fits = gradient.shape == tensor.shape
                    frontier.append((tensor, gradient if fits else gradient.sum_to_size(tensor.shape)))
        self.to_save = saved if retain else ()
        if saved and not retain and self in session.piece.stops:
            vars(self).clear()  # or the program would have to compute the pending tensors that it still holds
        return frontier

    def attach(self, inputs: Sequence[Any], outputs: Sequence[Any], broken: str | None = None) -> Any:
        """Give real results a node of PyTorch's, whose backward is the custom function's."""
        return _node_class(getattr(self, "_function", None)).apply([self, outputs, broken], *inputs)


@functools.lru_cache(maxsize=256)
def _node_class(function: Any) -> Any:
    def forward(node: Any, held: list[Any], *inputs: Any) -> Any:
        node.context, outputs, node.broken = held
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
        node.context.to_save = node.saved_tensors if node.saves else ()  # a second backward may not ask for them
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
    if key in _calls_extension or (is_watched and not isinstance(outer, _ExtensionWatch | None)):
        with private.without_top_mode(session):
            session.read(reason)
            return session.in_pytorch(function, *args, **kwargs)
    if not is_watched:
        return function(*args, **kwargs)
    try:
        sys.setprofile(_ExtensionWatch(session, key, reason))
        return function(*args, **kwargs)
    finally:
        sys.setprofile(outer)


class _ExtensionWatch:
    """A profiler that runs what is pending before each call of a function in C that is not Python's or PyTorch's."""

    def __init__(self, session: Session, key: Any, reason: str) -> None:
        self._session, self._key, self._reason = session, key, reason

    def __call__(self, frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and private.is_from_extension(function) and private.is_on_top(self._session):
            _calls_extension.add(self._key)
            with private.without_top_mode(self._session):
                self._session.read(self._reason)


class _Stop(TapeNode):
    """A custom function on the tape. A backward that is put off stops here, so that its Python can run."""

    def __init__(self, translation: Translation, inputs: Sequence[Any], outputs: Sequence[Tensor], saved: Any) -> None:
        edges = [None if each is None else each._grad_edge() for each in inputs]
        super().__init__(edges, tuple([each._type for each in outputs]))
        self.number, self.origin = len(translation.stops), translation.call
        self.saved: list[Name] = [translation.names[id(each)] for each in saved]


def _attach(translation: Translation, inputs: Sequence[Any], outputs: Sequence[Tensor], saved: Any) -> Any:
    """Put a custom function on the tape. A result that is real, or has a history already, is replaced by a copy."""
    if translation.complex.intersection(map(id, [*inputs, *outputs])):
        raise RefusedError("complex numbers")
    if any(each is not None and each._grad_edge() is None for each in inputs):
        raise RefusedError(CUT_OFF)
    if saved:  # a context holds the very tensors, which the program cannot compute again
        translation.check_outside_checkpoint()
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
    """Give what a reentrant checkpoint has saved as new values, or its two forwards would be merged."""
    results = []
    for twin in saved:
        if twin is not None and twin._dtype.is_floating_point and id(twin) not in translation.complex:
            late = Tracked(twin._read()).after(*[Tracked(dout._read()) for dout in douts])
            twin = translation.fresh(Tensor._wrap(late.value, twin._grad_edge()), twin._logical_layout().order())  # type: ignore[attr-defined]
        results.append(twin)
    return tuple(results)


_ATTACH, _AFTER = SyntheticCall("autograd.Function.apply", _attach), SyntheticCall("checkpoint", _after)


def apply(session: Session, function: Any, args: Sequence[Any]) -> Any:
    """`function.apply(*args)`. The session is off PyTorch's stack."""
    forward, setup = private.methods_of(function)
    if setup is not None and forward.__defaults__:  # `setup_context` also gets the arguments that were left out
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
    places = [place for place, each in enumerate(results) if isinstance(each, torch.Tensor)]
    is_followed = any(needs) and torch.is_grad_enabled()
    with session, torch.no_grad():
        context._results = [isinstance(x, torch.Tensor) and (x.shape, x.dtype, x.device) for x in results]
        context._followed = [place for place in places if is_followed and context._has_gradient(results[place])]
        for place in places:
            results[place] = context._given_out(results[place], args, place in context._followed)
    if context._followed:
        inputs = [each if need else None for each, need in zip(args, needs)]
        outputs = _with_history(session, piece, context, inputs, [results[place] for place in context._followed])
        for place, output in zip(context._followed, outputs):
            results[place] = output
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _with_history(session: Session, piece: Piece, context: Context, inputs: Any, outputs: Any) -> Sequence[Any]:
    """Make the custom function the history of its results. Its forward has begun in `piece`."""
    in_pytorch = functools.partial(context.attach, inputs, outputs)
    try:
        if context.dirty_tensors or (piece is not session.piece and Deferred not in map(type, outputs)):
            raise RefusedError
        attached = session.record(_ATTACH, (inputs, outputs, tensors_in(context.to_save)))
    except RefusedError:
        session.read(f"{context._function.__name__}.apply runs in PyTorch")
        return session.in_pytorch(in_pytorch)  # type: ignore[no-any-return]
    context.non_differentiable = ()
    session.piece.stops.append(context)
    if session.checkpoint is not None:
        session.checkpoint.note_original(session.piece.step.parent, in_pytorch, attached)
    return attached  # type: ignore[no-any-return]


@handles(torch.Tensor.view_as)
def _view_as(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Let PyTorch make the view that its C++ asks for when a custom function returns its argument."""
    if private.is_applying_function() and type(args[0]) is not Deferred:
        return func(*args, **kwargs)
    return session.record(func, args, kwargs)
