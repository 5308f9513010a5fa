"""The calls that take more than swapping tensors for twins: gradients, counters, and optimisers' entry points.

Each handler gets the session, PyTorch's function and its arguments. It raises to leave the call to PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

import anfold
from anfold._core.ir.dtypes import float64
from anfold._core.ops.composites.updates import AdamUpdate, AdamwUpdate, Advance
from anfold._core.tensor.handle import Tensor, apply_all
from anfold._core.tensor.promotion import convert
from anfold._pytorch import private
from anfold._pytorch.functions import OURS
from anfold._pytorch.twins import PLAIN, Deferred

if TYPE_CHECKING:
    from anfold._pytorch.session import Session


class FinalError(Exception):
    """Its cause goes to the user. PyTorch must not try the call again, since a part of it has been done."""


SPECIAL: dict[Any, Callable[..., Any]] = {}
T: Any = torch.Tensor


def _handles(*funcs: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        SPECIAL.update(dict.fromkeys(funcs, handler))
        return handler

    return register


# Gradients


@_handles(T.requires_grad.__get__, T.is_leaf.__get__, T.retains_grad.__get__)
def _flag(session: Session, func: Any, tensor: Any) -> Any:
    return getattr(tensor._twin, func.__self__.__name__) if type(tensor) is Deferred else func(tensor)


@_handles(T.grad_fn.__get__)
def _grad_fn(session: Session, func: Any, tensor: Any) -> Any:
    if type(tensor) is not Deferred:
        return func(tensor)
    if not tensor._twin.is_leaf:
        raise NotImplementedError
    return None


@_handles(T.requires_grad.__set__, T.requires_grad_)
def _set_flag(session: Session, func: Any, tensor: Any, requires_grad: bool = True) -> Any:
    if type(tensor) is Deferred:
        tensor._twin.requires_grad_(requires_grad)
        return tensor
    func(tensor, requires_grad)
    if (pair := session.twins.of_real.get(id(tensor))) and pair[1].requires_grad != requires_grad:
        session.twins.follow(*pair) if requires_grad else pair[1].requires_grad_(False)
    return tensor


@_handles(T.grad.__get__)
def _grad(session: Session, func: Any, tensor: Any) -> Any:
    twins = session.twins
    if type(tensor) is not Deferred and id(tensor) not in twins.with_grad:
        return func(tensor)
    return twins.theirs(twins.ours(tensor)._grad)


@_handles(T.grad.__set__, T.grad.__delete__)
def _set_grad(session: Session, func: Any, tensor: Any, gradient: Any = None) -> None:
    twins = session.twins
    if Deferred in (type(tensor), type(gradient)) or id(tensor) in twins.with_grad:
        twins.grad_owner(tensor).grad = twins.ours(gradient)
    else:
        tensor.grad = gradient


@_handles(T.detach_)
def _detach(session: Session, func: Any, tensor: Any) -> Any:
    if _flag(session, T.requires_grad.__get__, tensor):
        raise NotImplementedError
    return tensor


@_handles(T.backward, torch.autograd.backward, torch.autograd.grad)
def _differentiate(session: Session, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Our tape runs backward only if all of the history is on it, and nothing of PyTorch's waits for a gradient."""
    twins = session.twins
    twins.ours((args, list(kwargs.values())))
    if torch.is_anomaly_enabled() or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        raise NotImplementedError("anomaly detection or a process group is on")
    for source in twins.sources.values():
        if not source.is_leaf or private.has_gradient_hooks(source):
            raise NotImplementedError("a tensor has a hook, or a history of PyTorch's")
    if func is torch.autograd.grad:
        return session.call_ours(anfold.autograd.grad, args, kwargs)
    owners = [twins.grad_owner(source) for source in list(twins.sources.values())]
    kwargs["inputs"] = kwargs.get("inputs") or None
    session.call_ours(Tensor.backward if func is T.backward else anfold.autograd.backward, args, kwargs)
    for twin in owners:  # a new gradient has the strides of its tensor
        if twin._layout and twin._grad is not None and twin._grad._foreign is None and twin._layout.is_dense():
            twin._grad._layout = twin._layout
    return None


# What PyTorch does at once, with no read, because nothing pending has a part in it


@_handles(T.item, T.tolist, T.__bool__, T.__int__, T.__float__, T.__index__)
def _read(session: Session, func: Any, tensor: Any) -> Any:
    return func(tensor) if session.twins.is_untouched(tensor) else session.call_ours(OURS[func], (tensor,), {})


@_handles(T.__format__)
def _format(session: Session, func: Any, tensor: Any, spec: str) -> str:
    if type(tensor) is not Deferred or tensor._twin._shape:
        raise NotImplementedError
    return format(_read(session, T.item, tensor), spec)


@_handles(torch.tensor, torch.as_tensor, torch.empty)
def _from_data(session: Session, func: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.Tensor):
        return session.call_ours(OURS[func], args, kwargs)
    raise NotImplementedError


@_handles(torch.zeros_like)
def _zeros_like(session: Session, func: Any, input: Any, **options: Any) -> Any:
    """An optimiser makes its state so. Its first step is then like all others, and a failure leaves it as new."""
    if type(input) is torch.nn.Parameter and not torch.is_grad_enabled():
        return func(input, **options)
    return session.call_ours(OURS[func], (input,), options)


@_handles(T.add_)
def _count(session: Session, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Optimisers and batch norm count their steps in 0-d tensors, and read them straight away."""
    if not _is_counter(session, tensor) or not all(type(each) is int or _is_counter(session, each) for each in args):
        return session.call_ours(OURS[func], (tensor, *args), kwargs)
    before = tensor.item()
    func(tensor, *args, **kwargs)
    session.recording.on_failure(functools.partial(_reset, tensor, before))
    return tensor


def _is_counter(session: Session, value: Any) -> bool:
    return type(value) in PLAIN and not value.shape and not value.requires_grad and session.twins.is_untouched(value)


def _reset(counter: torch.Tensor, count: float) -> None:
    with private.without_hooks():
        counter.fill_(count)


# Optimisers

# What `_foreach_<name>` does to each tensor, where that is not the method of that name.
_EACH: dict[str, Callable[..., Any]] = {
    "norm": torch.linalg.vector_norm,
    "maximum_": T.clamp_min_,
    "minimum_": T.clamp_max_,
    "maximum": T.clamp_min,
    "minimum": T.clamp_max,
    "pow": torch.pow,
}


@_handles(*[func for func, name in private.FOREACH.items() if name in _EACH or (hasattr(T, name) and name != "max")])
def _foreach(session: Session, func: Any, *args: Any, **kwargs: Any) -> Any:
    """One call for each tensor, which each go to PyTorch or to us as any other call would."""
    name = private.FOREACH[func]
    if name.startswith("addc") and len(args) == 4:
        *args, scalars = args  # type: ignore[assignment]
        kwargs = {"value": scalars.tolist() if isinstance(scalars, torch.Tensor) else scalars}
    elif "scalars" in kwargs or "self" in kwargs:
        raise NotImplementedError
    counts = {len(each) for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)}
    if len(counts) != 1 or 0 in counts:
        raise NotImplementedError
    function, results = _EACH.get(name) or getattr(T, name), []
    try:
        for place in range(counts.pop()):
            options = {key: _entry(each, place) for key, each in kwargs.items()}
            results.append(session.call(function, [_entry(each, place) for each in args], options))
    except Exception as failure:
        raise FinalError from failure
    return args[0] if name.endswith("_") else tuple(results)


def _entry(argument: Any, place: int) -> Any:
    return argument[place] if isinstance(argument, list | tuple) else argument


@_handles(private.FUSED_ADAM, private.FUSED_ADAMW)
def _fused_adam(session: Session, func: Any, *args: Any, **kwargs: Any) -> None:
    kind = AdamUpdate if func is private.FUSED_ADAM else AdamwUpdate
    session.call_ours(functools.partial(_adam, kind), args, kwargs)


def _adam(
    kind: type[AdamUpdate],
    *lists: Sequence[Tensor],
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if grad_scale is not None or found_inf is not None:
        raise NotImplementedError("grad_scale")
    parameters, gradients, means, squares, maxima, steps = lists
    update = Advance(kind(maximize, weight_decay != 0, amsgrad))
    settings = [convert(number, float64) for number in (weight_decay, lr, beta1, beta2, eps)]
    for parameter, gradient, step, *slots in zip(parameters, gradients, steps, means, squares, *[maxima] * amsgrad):
        moved, _, *advanced = apply_all(update, parameter, step, *slots, gradient, *settings)
        for old, new in zip((parameter, *slots), (moved, *advanced)):
            old._assign(new, "step")


@_handles(private.FUSED_SGD)
def _fused_sgd(session: Session, func: Any, *args: Any, **kwargs: Any) -> None:
    session.call_ours(_sgd, args, kwargs)


def _sgd(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    velocities: Sequence[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if grad_scale is not None or found_inf is not None:
        raise NotImplementedError("grad_scale")
    for place, (parameter, gradient) in enumerate(zip(parameters, gradients)):
        push = -gradient if maximize else gradient
        push = push + parameter * weight_decay if weight_decay else push
        if momentum:
            velocity = velocities[place]
            velocity.copy_(push if is_first_step else velocity * momentum + push * (1 - dampening))
            push = push + velocity * momentum if nesterov else velocity
        parameter.sub_(push * lr)
