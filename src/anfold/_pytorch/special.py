"""The calls that take more than swapping tensors for twins: gradients, counters, and optimisers' entry points.

Each handler gets the session, PyTorch's function and its arguments. It raises to leave the call to PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

import anfold
from anfold._core.tensor.handle import Tensor
from anfold._pytorch import private
from anfold._pytorch.entry_points import FUSED
from anfold._pytorch.functions import OURS
from anfold._pytorch.memory import LentStorage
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
    gradient = twins.theirs(twins.ours(tensor)._grad)
    if type(tensor) is not Deferred:
        twins.shown_gradients[id(tensor)] = gradient
    return gradient


@_handles(T.grad.__set__, T.grad.__delete__)
def _set_grad(session: Session, func: Any, tensor: Any, gradient: Any = None) -> None:
    twins = session.twins
    if Deferred in (type(tensor), type(gradient)) or id(tensor) in twins.with_grad:
        twins.grad_owner(tensor).grad = twins.ours(gradient)
        twins.shown_gradients.pop(id(tensor), None)
    elif gradient is None:
        twins.spares.drop_gradient(tensor)
    else:
        tensor.grad = gradient


@_handles(T.detach_)
def _detach(session: Session, func: Any, tensor: Any) -> Any:
    if _flag(session, T.requires_grad.__get__, tensor):
        raise NotImplementedError
    return tensor


@_handles(T.view_as)
def _view_as(session: Session, func: Any, *args: Any, **kwargs: Any) -> Any:
    """When a custom function returns its argument, C++ makes this call and gives the result a history."""
    if private.has_forward_gradients() or torch.is_inference_mode_enabled():
        return session.call_same(func, args, kwargs)
    return func(*args, **kwargs)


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
        return session.call_same(func, args, kwargs)
    raise NotImplementedError


@_handles(torch.zeros_like)
def _zeros_like(session: Session, func: Any, input: Any, **options: Any) -> Any:
    """An optimiser makes its state so. Its first step is then like all others, and a failure leaves it as new."""
    if type(input) is torch.nn.Parameter and not torch.is_grad_enabled():
        return func(input, **options)
    return session.call_same(func, (input,), options)


@_handles(torch.zeros)
def _zeros(session: Session, func: Any, *args: Any, **kwargs: Any) -> Any:
    """And its count of steps so."""
    if args == ((),) and not torch.is_grad_enabled() and kwargs.get("out") is None:
        return func(*args, **kwargs)
    return session.call_same(func, args, kwargs)


@_handles(T.add_, T.__iadd__, T.mul_, T.__imul__, T.copy_)
def _count(session: Session, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Optimisers and batch norm count their steps in 0-d tensors, and read them straight away."""
    if not _are_counters(session, [tensor, *[x for x in (*args, *kwargs.values()) if type(x) not in (int, float)]]):
        return session.call_same(func, (tensor, *args), kwargs)
    return func(tensor, *args, **kwargs)


def _are_counters(session: Session, values: Sequence[Any]) -> bool:
    for each in values:
        if type(each) not in PLAIN or each.ndim or not each.is_cpu or each.requires_grad:
            return False
    return bool(values) and all(map(session.twins.is_untouched, values))


@_handles(T.type)
def _type(session: Session, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs.get("dtype") is not None:
        return session.call_same(func, (tensor, *args), kwargs)
    with private.without_subclass_hooks():
        return func(torch.empty(0, dtype=tensor.dtype, device="cpu") if type(tensor) is Deferred else tensor)


@_handles(T.to)
def _to(session: Session, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """A device's name or number means PyTorch's device, and never ours."""
    if args and type(args[0]) in (str, int):
        args = (torch.device(args[0]), *args[1:])
    return session.call_same(func, (tensor, *args), kwargs)


@_handles(private.MASK_IS_LEFT_ALIGNED)
def _rule_out_nested_tensors(session: Session, func: Any, *args: Any) -> bool:
    """`TransformerEncoder` asks this before it finds the other reasons against its nested path."""
    return False


# Writes that PyTorch leaves out of a tensor's version, so that they spoil no backward


@_handles(T.data.__get__)
def _data(session: Session, func: Any, tensor: Any) -> Any:
    alias = session.call_ours(Tensor.detach, (tensor,), {})
    if type(alias._twin._storage) is LentStorage:
        session.twins.unversioned[id(alias._twin)] = alias._twin
    return alias


@_handles(torch.nn.functional.batch_norm)
def _batch_norm(session: Session, func: Any, *args: Any, **kwargs: Any) -> Any:
    storages = [session.twins.ours(each)._storage for each in args[1:3] if each is not None]
    versions = [storage.version for storage in storages]
    result = session.call_same(func, args, kwargs)
    for storage, version in zip(storages, versions):
        if type(storage) is LentStorage:
            storage.unversioned += storage.version - version
    return result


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
    if name == "add_" and not kwargs and type(args[1]) is int and _are_counters(session, args[0]):
        return func(*args)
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


@_handles(*FUSED)
def _fused(session: Session, func: Any, *args: Any, **kwargs: Any) -> None:
    if func is not private.FUSED_SGD and _are_counters(session, args[-1]):  # Adam's steps, which are mostly equal
        args = (*args[:-1], torch.stack(args[-1]).tolist())
    session.call_ours(FUSED[func], args, kwargs)
