"""`backward()`, `.grad` and hooks on tensors, inside a jitted call.

A backward is put off like any other call. Hooks and custom functions are the user's Python, which has to run every
time, so it goes in stretches: one call that reaches the next of these *stops*, then that Python, and so on. Whatever
lies behind a history of PyTorch's own is left to its engine.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch.utils.hooks import RemovableHandle

from anfold._core.differentiation.engine import leading_to
from anfold._core.differentiation.mode import grad_mode
from anfold._core.differentiation.tape import Edge, Leaf, TapeNode, Tracked
from anfold._core.ir.graph import Node, Value
from anfold._core.ops.primitives.movement import Movement
from anfold._core.runtime.arrays import Array
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage
from anfold._pytorch import private
from anfold._pytorch.deferred import PLAIN, Deferred, RefusedError, Slot
from anfold._pytorch.history import FREED
from anfold._pytorch.memory import is_unchanged
from anfold._pytorch.paths import Fixed, Input
from anfold._pytorch.piece import StaleError
from anfold._pytorch.second_runs import SecondRun
from anfold._pytorch.session import Session, handles
from anfold._pytorch.tracer import Call, CallEntry
from anfold._pytorch.translation import Own, Translation
from anfold._pytorch.walking import Walk, repeat, to_repeat

T: Any = torch.Tensor
_GRAD_FN = T.grad_fn.__get__
Frontier: TypeAlias = list[tuple[torch.Tensor, Any]]  # tensors, each with a gradient that has yet to go back from it

# The gradient in a frontier where a custom function has given None. PyTorch still goes on from there, and calls hooks.
NO_GRADIENT = ...

# What a tensor says of its history


@handles(*[getattr(T, name).__get__ for name in ("requires_grad", "is_leaf", "retains_grad", "grad_fn")])
def _flag(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if type(args[0]) is Deferred:
        return session.record(func, args)
    if func == _GRAD_FN:
        _wait_for_writes(session, args[0])
    return func(*args)


def _wait_for_writes(session: Session, tensor: torch.Tensor) -> None:
    """A write gives the views of a tensor new nodes, and a hook must not be left on an old one."""
    if session.piece.written and private.is_view(tensor) and session.piece.concerns([tensor], True):
        session.read("the history of a view is used after a write")
        _ = tensor.grad_fn  # PyTorch only makes the new node when it is asked for it


@handles(T.requires_grad.__set__, T.requires_grad_)
def _set_flag(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, piece = args[0], session.piece
    if type(tensor) is Deferred:
        return session.record(func, args, kwargs)
    before, result = tensor.requires_grad, func(*args, **kwargs)
    if tensor.requires_grad != before and piece.concerns([tensor], False):
        try:
            if not piece.is_only_input_in_storage(tensor):  # the flag of a view follows that of its base
                raise RefusedError("it has views")
            session.record(T.requires_grad_, (tensor, not before))
        except RefusedError:
            tensor.requires_grad_(before)  # PyTorch sets it again once the pending calls have run
            raise
    return result


@handles(T.grad.__get__)
def _get_grad(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return gradient_of(session, args[0])


def gradient_of(session: Session, tensor: torch.Tensor) -> torch.Tensor | None:
    if type(tensor) is Deferred:
        return tensor._gradient
    (gradient,) = session.grads.of([tensor])
    return session.piece.handle(gradient) if type(gradient) is Slot else gradient


@handles(T.grad.__set__, T.grad.__delete__)
def _set_grad(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    set_gradient(session, args[0], args[1] if args[1:] else None)


def set_gradient(session: Session, tensor: torch.Tensor, gradient: Any) -> None:
    is_pending = type(gradient) is Deferred
    if gradient is not None:
        fits = (is_pending or type(gradient) in PLAIN) and gradient is not tensor
        if not fits or (gradient.shape, gradient.dtype, gradient.device) != (tensor.shape, tensor.dtype, tensor.device):
            raise RefusedError
    if type(tensor) is Deferred:
        tensor._gradient = gradient
    elif type(tensor) in PLAIN and (not is_pending or gradient._paths is session.paths):
        session.grads.set(session.piece.step.depth, [tensor], [gradient._slot if is_pending else gradient])
    else:
        raise RefusedError


# Hooks


class Hook:
    """A hook on a deferred tensor. If that tensor's history goes to PyTorch, this is registered in its place."""

    def __init__(self, function: Callable[[torch.Tensor], Any]) -> None:
        functions = self._functions = collections.OrderedDict[int, Any]()
        self.handle = RemovableHandle(functions)
        functions[self.handle.id] = function
        self.has_run = False  # in the backward that is under way, which PyTorch's engine may have to finish

    def __call__(self, gradient: torch.Tensor) -> Any:
        function = self._functions.get(self.handle.id)
        return None if self.has_run or function is None else function(gradient)


def _place_hook(translation: Translation, tensor: Tensor) -> None:
    translation.check_outside_checkpoint()
    edge, maker = tensor._grad_edge(), translation.views.get(translation.names[id(tensor)])  # type: ignore[arg-type]
    if edge is None or id(tensor) in translation.complex:
        raise RefusedError
    if maker is not None and len(maker.slots) > 1:
        raise RefusedError("a gradient of any of the views that one call has made would reach the hook")
    if tensor._base is not None:  # PyTorch drops the hooks of a view when its memory is written
        translation.frozen.add(tensor._storage)
    translation.stops.append(edge)


_PLACE_HOOK = Own("register_hook", _place_hook)


@handles(T.register_hook)
def _register_hook(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, function = *args, *kwargs.values()
    if type(tensor) is not Deferred:
        _wait_for_writes(session, tensor)
        return session.in_pytorch(func, tensor, function)
    session.record(_PLACE_HOOK, (tensor,))
    session.piece.stops.append(hook := Hook(function))
    return hook.handle


def _hooked(session: Session, hook: Callable[[torch.Tensor], Any], gradient: Any) -> Any:
    with session, torch.no_grad():
        result = hook(gradient)
    if result is None:
        return NO_GRADIENT if gradient is None else gradient
    if gradient is None:
        raise RuntimeError("can't replace a None gradient with a non-None value")
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"expected Variable, but hook returned '{type(result).__name__}'")
    if (result.shape, result.dtype) != (gradient.shape, gradient.dtype):
        raise RuntimeError("a hook has changed the size or the type of a gradient")
    return result


# A stretch of a backward, on twins


class _Backward(Walk):
    def __init__(self, translation: Translation, wanted: Callable[[Edge], bool] = bool) -> None:
        super().__init__(translation, self._saved_by, wanted)
        self._translation, self._calls = translation, list[Call]()
        self._first_node = len(translation.emit.nodes)
        self._again: dict[int, dict[Value, Array]] = {}  # what each checkpoint has computed anew
        self.hooks: dict[TapeNode, list[tuple[int, int]]] = {}  # which result of a node has which stop
        for number, stop in enumerate(translation.stops):
            if type(stop) is tuple:
                self.hooks.setdefault(stop[0], []).append((stop[1], number))

    def start(self, roots: Sequence[Tensor], seeds: Sequence[Any], with_history: bool = False) -> None:
        self._translation.check_outside_checkpoint()
        for root, seed in zip(roots, seeds, strict=True):
            edge = root._grad_edge()
            if edge is None or id(root) in self._translation.complex or (seed is None and root._type.size != 1):
                raise RefusedError
            if seed is NO_GRADIENT:
                self.send(edge, None)
                continue
            seed = root.new_ones(root._shape) if seed is None else seed.to(root._dtype)
            if seed._shape != root._shape:
                raise RefusedError
            self.send(edge, seed._tracked() if with_history else Tracked(seed._read()))

    def enter(self, node: Any) -> None:
        if node.origin.broken:
            raise RefusedError(node.origin.broken.partition(" (")[0])
        if node.origin.is_stale:
            raise RefusedError("a tensor that a checkpoint uses has been written")
        self._calls.append(node.origin)

    def release(self) -> None:
        for call in self._calls:
            if call.is_freed_by_backward:
                call.broken = FREED

    def checkpoints(self) -> Fixed:
        """Those whose values it has needed, each as its number and whether all that it has saved is now freed."""
        numbers, calls = dict.fromkeys([c.checkpoint for c in self._calls if c.saves]), self._translation.saving_calls
        return Fixed(tuple([(n, all(call.broken for call in calls[n])) for n in numbers if n in calls]))

    def saved_again(self) -> list[Storage]:
        """What the calls on its way have saved and its own ops read, which a higher derivative needs in its turn."""
        translation, read = self._translation, set[Value]()
        for value in [value for node in translation.emit.nodes[self._first_node :] for value in node.inputs]:
            read.add(value)
            while value.node is not None and isinstance(value.node.op, Movement):
                read.add(value := value.node.inputs[0])
        return [each for call in self._calls for each in call.saved if translation.term(each.value) in read]

    def _saved_by(self, entry: CallEntry, gradient: Tracked) -> Sequence[Array]:
        """A checkpoint's values are computed again, from operands that wait for the gradient and so are not merged."""
        translation, checkpoint = self._translation, entry.origin.checkpoint
        if checkpoint is None:
            return entry.saved or ()
        values, arrays = [*map(translation.term, entry.saved or ())], self._again.setdefault(checkpoint, {})

        def repeats(node: Node) -> bool:
            return translation.checkpoints.get(node) == checkpoint and not node.op.has_effect

        def kept(value: Value) -> Array:
            array = Tracked(translation.pending(value))
            is_activation = value.node is not None and value.dtype.is_floating_point and value.shape
            return cast("Tracked", array.after(Tracked(gradient.value))).value if is_activation else array.value

        repeat(to_repeat(values, repeats, arrays), arrays, kept)
        return [arrays.get(value) or translation.pending(value) for value in values]


def _gradient_for(translation: Translation, owner: Tensor, gradient: Tracked) -> Tensor:
    """A tensor of its own, which has the strides of `owner` as a `.grad` does."""
    layout = owner._logical_layout()
    result = translation.fresh(
        Tensor._wrap(gradient.value, gradient.edge), layout.order() if layout.is_dense() else None
    )
    if id(owner) in translation.complex:
        translation.complex.add(id(result))
    return result


def _stand_in(translation: Translation, edge: Edge) -> Tensor:
    """A tensor that has nothing but a history, by which a backward finds its way on after a stop."""
    twin = Tensor._wrap(translation.placeholder(edge[0].types[edge[1]]), edge)
    leaf = translation.leaves.get(edge[0])
    if leaf is not None and id(translation.twins[leaf]) in translation.complex:
        raise RefusedError("complex numbers")
    translation.only_history.add(id(twin))
    return twin


def _pull_back(
    translation: Translation, roots: Sequence[Tensor], seeds: Sequence[Any], retain: bool, passed: Sequence[int]
) -> Any:
    """Go backward up to the next stop that has not been `passed`.

    Gives the leaves that were reached and their gradients; the frontier that is left; the checkpoints on the way; and
    the stop, if there is one: its number, the gradients that have reached it, and the tensors from which its own
    gradients go on.
    """
    backward, leaves, gradients = _Backward(translation), [], []
    frontier: list[tuple[Tensor, Any]] = []
    stop: Any = None

    def tensor(gradient: Tracked | None) -> Tensor | None:
        return None if gradient is None else Tensor._wrap(gradient.value)

    with grad_mode(False):
        backward.start(roots, seeds)
        for node, douts in backward:
            hooks = [pair for pair in backward.hooks.get(node, ()) if pair[1] not in passed]
            if stop is None and hooks:
                index, number = hooks[0]
                stop, douts[index] = (
                    (Fixed(number), (tensor(douts[index]),), (_stand_in(translation, (node, index)),)),
                    None,
                )
            elif type(node) is Leaf and not hooks:
                leaves.append(leaf := translation.twins[translation.leaves[node]])
                gradients.append(douts[0] and _gradient_for(translation, leaf, douts[0]))
                continue
            elif stop is None:
                backward.enter(node)
                if type(node) is CallEntry:
                    backward.pass_through(node, douts)
                else:
                    onward = tuple([edge and _stand_in(translation, edge) for edge in node.edges])
                    stop = Fixed(node.number), tuple(map(tensor, douts)), onward  # type: ignore[attr-defined]
                continue
            frontier += [(_stand_in(translation, (node, n)), Tensor._wrap(g.value)) for n, g in enumerate(douts) if g]
            if not any(douts):
                frontier.append((_stand_in(translation, (node, 0)), Fixed(NO_GRADIENT)))
    if not retain:
        backward.release()
    return tuple(leaves), tuple(gradients), tuple(frontier), backward.checkpoints(), stop


def _grad(
    translation: Translation, roots: Any, seeds: Any, inputs: Sequence[Tensor], retain: bool, create: bool, unused: bool
) -> Any:
    """`autograd.grad`, where no stop lies on the way. `unused` allows an input that no gradient reaches.

    Gives the checkpoints on the way, and then the gradients.
    """
    targets = [each._grad_edge() for each in inputs]
    if None in targets or not inputs:
        raise RefusedError
    edges = cast("list[Edge]", targets)
    useful = leading_to(edges, filter(None, [root._grad_edge() for root in roots]))
    backward = _Backward(translation, lambda edge: edge[0] in useful or edge in targets)
    found: dict[Edge, Tracked | None] = {}
    with grad_mode(create):
        backward.start(roots, seeds, create)
        for node, douts in backward:
            if node in backward.hooks or (node in useful and type(node) is not CallEntry):
                raise RefusedError("a hook or a custom function lies on its way")
            found.update({(node, index): dout for index, dout in enumerate(douts)})
            if node in useful:
                backward.enter(node)
                backward.pass_through(cast("CallEntry", node), douts)
    if not unused and not all(map(found.get, edges)):
        raise RefusedError
    if not retain:
        backward.release()
    if create:
        translation.call.saves, translation.call.saved = True, backward.saved_again()
    gradients = [(g := found.get(edge)) and _gradient_for(translation, x, g) for x, edge in zip(inputs, edges)]
    return backward.checkpoints(), *gradients


_PULL_BACK, _GRAD = Own("backward", _pull_back), Own("torch.autograd.grad", _grad)

# A whole backward, on deferred tensors


def _listed(tensors: Any, count: int | None = None) -> list[Any]:
    if tensors is None and count is not None:
        return [None] * count
    return [tensors] if isinstance(tensors, torch.Tensor) else [*tensors]


def _notice_foreign_writes(session: Session) -> None:
    """A backward sees what NumPy has written to a saved tensor, and one that is put off would only see a snapshot."""
    piece = session.piece
    if not all(is_unchanged(piece.inputs[index], copy) for index, copy in piece.snapshots.items() if copy.is_cpu):
        raise RefusedError("NumPy or another process has written to a tensor")


def _check_only_ours(session: Session, inputs: Sequence[Any]) -> None:
    """Refuse a backward with chosen inputs if one of them has hooks, or might lie in a history of PyTorch's."""
    for tensor in (*session.piece.inputs, *inputs):
        if type(tensor) in PLAIN and tensor.requires_grad and not tensor.is_leaf:
            raise RefusedError("a tensor has a history of PyTorch's")
    for tensor in inputs:
        if type(tensor) is not Deferred and (type(tensor) not in PLAIN or private.has_gradient_hooks(tensor)):
            raise RefusedError("a tensor has a hook")


@handles(torch.autograd.grad)
def _autograd_grad(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    roots, inputs, create = _listed(args[0]), _listed(args[1]), bool(kwargs.get("create_graph"))
    if kwargs.get("is_grads_batched") or kwargs.get("materialize_grads") or torch.is_anomaly_enabled():
        raise RefusedError
    if Deferred not in map(type, roots):
        raise RefusedError
    _check_only_ours(session, [*roots, *inputs])
    _notice_foreign_writes(session)
    retain = create if kwargs.get("retain_graph") is None else bool(kwargs["retain_graph"])
    seeds = _listed(kwargs.get("grad_outputs"), len(roots))
    return _gradients(session, roots, seeds, inputs, retain, create, bool(kwargs.get("allow_unused")))


def _gradients(session: Session, *args: Any) -> tuple[Any, ...]:
    checkpoints, *gradients = session.record(_GRAD, args)
    for second_run in _second_runs(session, checkpoints):
        second_run.run(session)
    return tuple(gradients)


def _second_runs(session: Session, checkpoints: Sequence[tuple[int, bool]]) -> list[SecondRun]:
    """One that is not needed again is let go of, or the program would have to compute the arguments that it holds."""
    kept = session.piece.second_runs
    return [kept.pop(number) if is_freed else kept[number] for number, is_freed in checkpoints if number in kept]


@handles(T.backward, torch.autograd.backward)
def _backward(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    roots, retain = _listed(args[0]), bool(kwargs.get("retain_graph"))
    seeds = _listed(kwargs.get("gradient" if func is T.backward else "grad_tensors"), len(roots))
    if kwargs.get("create_graph") or torch.is_anomaly_enabled() or len(seeds) != len(roots):
        raise RefusedError
    _notice_foreign_writes(session)
    if kwargs.get("inputs") is None:
        return _go_backward(session, [*zip(roots, seeds)], retain)
    if isinstance(kwargs["inputs"], dict) or Deferred not in map(type, roots):
        raise RefusedError
    inputs = kwargs["inputs"] = _listed(kwargs["inputs"])  # which may be a generator, and PyTorch may need it too
    _check_only_ours(session, [*roots, *inputs])
    if not all(_flag(session, T.is_leaf.__get__, (each,), {}) for each in inputs):
        raise RefusedError("one of its inputs is no leaf")  # PyTorch would turn on `retain_grad` for it
    inputs = [*{id(each): each for each in inputs}.values()]
    gradients = _gradients(session, roots, seeds, inputs, retain, False, True)
    return _accumulate(session, [pair for pair in zip(inputs, gradients) if pair[1] is not None])


def _go_backward(session: Session, frontier: Frontier, retain: bool) -> None:
    theirs: Frontier = []
    passed: dict[Hook, int] = {}
    under_way = [True]
    cause, piece = "a tensor has a hook or a history of PyTorch's", session.piece
    try:
        while frontier and all(type(tensor) is Deferred for tensor, _ in frontier):
            try:
                step = session.advance(_PULL_BACK, (*zip(*frontier), retain, tuple(passed.values())))
            except (RefusedError, StaleError) as refusal:
                cause = str(refusal)
                break
            leaves, gradients, rest, checkpoints, stop = step.outcome
            frontier, stop = [*piece.built(rest)], piece.built(stop)
            context = stop and piece.stops[stop[0]]
            second_runs = _second_runs(session, checkpoints.value)
            theirs += _hand_to_leaves(session, leaves, gradients)
            while second_runs:
                second_runs.pop(0).run_once(session, under_way)
            if type(context) is Hook:
                number, (gradient,), (tensor,) = stop
                frontier.append((tensor, _hooked(session, context, gradient)))
                passed[context], context.has_run = number, True
            elif context:
                frontier += context.run_backward(session, *stop[1:], retain)
        if not frontier and all(_needs_no_engine(*pair) for pair in theirs):
            return _run_leaf_hooks(session, theirs)
        session.read(f"backward runs in PyTorch ({cause})")
        session.grads.spares.clear()
        session.in_pytorch(_backward_in_pytorch, [*frontier, *theirs], retain)
    finally:
        under_way.clear()
        for hook in passed:
            hook.has_run = False


def _needs_no_engine(tensor: torch.Tensor, gradient: Any) -> bool:
    return gradient is not NO_GRADIENT and tensor.is_leaf and private.has_only_tensor_hooks(tensor)


class _GivesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        return None


def _backward_in_pytorch(frontier: Frontier, retain: bool) -> None:
    with torch.enable_grad():
        pairs = [(_GivesNone.apply(x), None) if seed is NO_GRADIENT else (x, seed) for x, seed in frontier]  # type: ignore[no-untyped-call]
    tensors, seeds = zip(*pairs)
    torch.autograd.backward(tensors, seeds, retain)


def _hand_to_leaves(session: Session, leaves: Sequence[Slot | Input], gradients: Sequence[Any]) -> Frontier:
    """Add to the `.grad` of each leaf. Gives those real tensors, with their gradients, that need more than that."""
    piece, theirs, sums = session.piece, Frontier(), Frontier()
    if leaves and Slot not in map(type, leaves) and all(gradients):  # nearly always parameters without a `.grad`
        tensors = [piece.inputs[name.index] for name in leaves]  # type: ignore[union-attr]
        if private.are_bare_leaves(tensors) and session.grads.start(piece.step.depth, tensors, gradients):
            return theirs
    for name, slot in zip(leaves, gradients):
        if type(name) is Slot:
            if slot and _flag(session, T.requires_grad.__get__, (leaf := piece.handle(name),), {}):
                sums.append((leaf, piece.handle(slot)))
        elif not (tensor := piece.inputs[name.index]).requires_grad:  # type: ignore[union-attr]
            continue
        elif not tensor.is_leaf or private.has_gradient_hooks(tensor):
            theirs.append((tensor, piece.handle(slot) if slot else NO_GRADIENT))
        elif slot is None or private.is_cut_off(tensor):
            continue
        elif session.grads.of([tensor])[0] is None:
            session.grads.set(piece.step.depth, [tensor], [slot])
        else:
            sums.append((tensor, piece.handle(slot)))
    if sums:
        _accumulate(session, sums)
    return theirs


def _accumulate(session: Session, pairs: Frontier) -> None:
    totals, terms = [], []
    for tensor, gradient in pairs:
        total = gradient_of(session, tensor)
        if total is None:
            set_gradient(session, tensor, gradient)
        else:
            totals.append(total)
            terms.append(gradient)
    with session, torch.no_grad():
        if all(type(total) is Deferred or total.layout is torch.strided for total in totals):
            if totals:
                private.ADD_TO_EACH(totals, terms)
            return
        for tensor, gradient in pairs:
            if tensor.grad is not gradient:
                tensor.grad = gradient + tensor.grad


def _run_leaf_hooks(session: Session, reached: Frontier) -> None:
    totals: dict[int, tuple[torch.Tensor, Any]] = {}
    for tensor, gradient in reached:
        with session, torch.no_grad():
            totals[id(tensor)] = tensor, totals[id(tensor)][1] + gradient if id(tensor) in totals else gradient
    for tensor, gradient in reversed(totals.values()):
        before, after = private.hooks_of(tensor)
        gradient = functools.reduce(lambda gradient, hook: _hooked(session, hook, gradient), before, gradient)
        with session, torch.no_grad():
            gradient = torch.empty_like(tensor).copy_(gradient)  # a copy, since a hook may have kept the gradient
        _accumulate(session, [(tensor, gradient)])
        with session, torch.no_grad():
            for hook in after:
                hook(tensor)
