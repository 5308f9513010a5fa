"""`backward()` and `autograd.grad` inside a jitted call.

A backward is put off like any other call. Hooks and custom functions are the user's Python, which has to run every
time, so it goes in stretches: one call that reaches the next of these *stops*, then that Python, and so on. Whatever
lies behind a history of PyTorch's own is left to its engine.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from anfold._pytorch import private
from anfold._pytorch.arguments import PLAIN
from anfold._pytorch.handlers.gradients import NO_GRADIENT, Hook, call_hook, flag_of, gradient_of, set_gradient
from anfold._pytorch.handlers.second_runs import SecondRun
from anfold._pytorch.handlers.stretches import GRAD, PULL_BACK
from anfold._pytorch.matching.session import Session, handles
from anfold._pytorch.memory import is_unchanged
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.pending.paths import Fixed, Input
from anfold._pytorch.refusals import RefusedError, StaleError

T: Any = torch.Tensor
Frontier: TypeAlias = list[tuple[torch.Tensor, Any]]  # tensors, each with a gradient that has yet to go back from it


def _listed(tensors: Any, count: int | None = None) -> list[Any]:
    if tensors is None and count is not None:
        return [None] * count
    return [tensors] if isinstance(tensors, torch.Tensor) else [*tensors]


def _notice_foreign_writes(session: Session) -> None:
    """Refuse to put a backward off if NumPy has written to an input, since it would only see the old copy."""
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
    checkpoints, *gradients = session.record(GRAD, args)
    for second_run in _second_runs(session, checkpoints):
        second_run.run(session)
    return tuple(gradients)


def _second_runs(session: Session, checkpoints: Sequence[tuple[int, bool]]) -> list[SecondRun]:
    """Take the second runs of the checkpoints that a backward has entered.

    One that is not needed again is removed from the piece, or the program would have to compute its arguments.
    """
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
    if not all(flag_of(session, T.is_leaf.__get__, (each,), {}) for each in inputs):
        raise RefusedError("one of its inputs is no leaf")  # PyTorch would turn on `retain_grad` for it
    inputs = [*{id(each): each for each in inputs}.values()]
    gradients = _gradients(session, roots, seeds, inputs, retain, False, True)
    return _accumulate(session, [pair for pair in zip(inputs, gradients) if pair[1] is not None])


def _go_backward(session: Session, frontier: Frontier, retain: bool) -> None:
    """Put off one stretch after another, with the user's Python between them, and leave the rest to PyTorch."""
    theirs: Frontier = []
    passed: dict[Hook, int] = {}
    under_way = [True]
    cause, piece = "a tensor has a hook or a history of PyTorch's", session.piece
    try:
        while frontier and all(type(tensor) is Deferred for tensor, _ in frontier):
            try:
                step = session.advance(PULL_BACK, (*zip(*frontier), retain, tuple(passed.values())))
            except (RefusedError, StaleError) as refusal:
                cause = str(refusal)
                break
            reached, rest, checkpoints, stop = step.outcome
            frontier, stop = [*piece.built(rest)], piece.built(stop)
            context = stop and piece.stops[stop[0]]
            second_runs = _second_runs(session, checkpoints.value)
            theirs += _hand_to_leaves(session, *reached)
            while second_runs:
                second_runs.pop(0).run_once(session, under_way)
            if type(context) is Hook:
                number, (gradient,), (tensor,) = stop
                frontier.append((tensor, call_hook(session, context, gradient)))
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


def _hand_to_leaves(
    session: Session, leaves: Sequence[Slot | Input], gradients: Sequence[Any], places: Fixed
) -> Frontier:
    """Add to the `.grad` of each leaf. Gives those real tensors, with their gradients, that need more than that."""
    piece, theirs, sums = session.piece, Frontier(), Frontier()
    inputs = [*map(piece.inputs.__getitem__, places.value)]
    if inputs and session.grads.start(piece.step.depth, inputs, gradients):  # parameters without a `.grad`, as a rule
        return theirs
    for name, slot in zip(leaves, gradients):
        if type(name) is Slot:
            if slot and flag_of(session, T.requires_grad.__get__, (leaf := piece.handle(name),), {}):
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
        gradient = functools.reduce(lambda gradient, hook: call_hook(session, hook, gradient), before, gradient)
        with session, torch.no_grad():
            gradient = torch.empty_like(tensor).copy_(gradient)  # a copy, since a hook may have kept the gradient
        _accumulate(session, [(tensor, gradient)])
        with session, torch.no_grad():
            for hook in after:
                hook(tensor)
