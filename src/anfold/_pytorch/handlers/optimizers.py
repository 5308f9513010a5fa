"""The stock optimisers, `zero_grad`, clipping and unscaling, each as one call whatever the number of tensors.

An optimiser's `step` still runs, with its hooks, its closure and any subclass. It asks `_init_group` for the tensors
of each group. Inside a jitted call that puts the whole update off and finds none, so nothing is left for it to do.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import anfold
from anfold._core.ir.dtypes import float32, float64, widened
from anfold._core.ops.composites.updates import (
    AdagradUpdate,
    AdamUpdate,
    AdamwUpdate,
    Advance,
    OptimizerUpdate,
    RmspropUpdate,
    SgdUpdate,
)
from anfold._core.tensor.dispatch import apply_all
from anfold._core.tensor.handle import Tensor
from anfold._pytorch import private
from anfold._pytorch.arguments import PLAIN
from anfold._pytorch.devices import target_for
from anfold._pytorch.matching.session import Session, handles
from anfold._pytorch.pending.deferred import Slot
from anfold._pytorch.pending.lists import as_counters
from anfold._pytorch.refusals import RefusedError, StaleError
from anfold._pytorch.translating.translation import NumberInput, SyntheticCall, Translation

Group = dict[str, Any]


class Stock(NamedTuple):
    """One of PyTorch's optimisers."""

    function: str  # the name of the function in its module that `step` calls with the lists
    lists: int  # how many `_init_group` fills
    nothing: Any  # what `_init_group` returns if it finds no tensor
    update: Callable[[Group], OptimizerUpdate]
    settings: Callable[[Group], Sequence[Any]]  # the numbers that the update takes after the weight decay


def _decays(group: Group) -> bool:
    return bool(group["weight_decay"] != 0)


STOCK: dict[Any, Stock] = {
    torch.optim.Adam: Stock(
        "adam",
        6,
        False,
        lambda g: (AdamwUpdate if g["decoupled_weight_decay"] else AdamUpdate)(g["maximize"], _decays(g), g["amsgrad"]),
        lambda g: (g["lr"], *g["betas"], g["eps"]),
    ),
    torch.optim.SGD: Stock(
        "sgd",
        3,
        False,
        lambda g: SgdUpdate(g["maximize"], _decays(g), g["momentum"] != 0, g["dampening"] != 0, g["nesterov"]),
        lambda g: (g["lr"], g["momentum"], g["dampening"]),
    ),
    torch.optim.RMSprop: Stock(
        "rmsprop",
        6,
        False,
        lambda g: RmspropUpdate(g["maximize"], _decays(g), g["momentum"] > 0, g["centered"]),
        lambda g: (g["lr"], g["alpha"], g["eps"], g["momentum"]),
    ),
    torch.optim.Adagrad: Stock(
        "adagrad",
        4,
        (False, False),
        lambda g: AdagradUpdate(g["maximize"], _decays(g)),
        lambda g: (g["lr"], g["lr_decay"], g["eps"]),
    ),
}


def _scalar(value: NumberInput | Tensor) -> Tensor:
    return value.tensor if isinstance(value, NumberInput) else value.reshape(()).to(float64)


def _update(
    update: OptimizerUpdate,
    translation: Translation,
    gradients: Sequence[Tensor],
    states: Sequence[Sequence[Tensor]],
    counts: Sequence[NumberInput | Tensor],
    settings: Sequence[NumberInput | Tensor],
    scale: Tensor | None,
    found_inf: Tensor | None,
    is_fused: bool,
) -> None:
    """Translate one group's update.

    `states` has a list for the parameters and one for each slot but the count. One count may stand for all.
    """
    scalars, slots = [*map(_scalar, settings)], ("parameter", *update.slots)
    translation.call.is_silent = is_fused  # PyTorch's fused updates leave the versions as they are
    skips = None if found_inf is None else found_inf.reshape(()) == 1
    advanced = [count.tensor + 1 if isinstance(count, NumberInput) else count + 1 for count in counts]
    for place, (gradient, *state) in enumerate(zip(gradients, *states)):
        if scale is not None:
            unscaled = (gradient / scale.reshape(())).to(gradient._dtype)
            gradient.copy_(unscaled if skips is None else anfold.where(skips, gradient, unscaled))
        if counts:
            state.insert(slots.index("step"), advanced[place % len(counts)])
        for slot, old, new in zip(slots, state, apply_all(Advance(update), *state, gradient, *scalars)):
            written, value = (counts[place % len(counts)], old) if slot == "step" else (old, new)
            if isinstance(written, Tensor):
                written._assign(value if skips is None else anfold.where(skips, written, value), "step")


@functools.cache
def _update_with(update: OptimizerUpdate) -> SyntheticCall:
    return SyntheticCall("Optimizer.step", functools.partial(_update, update), varying=True)


def update_group(session: Session, stock: Stock, optimizer: Any, group: Group, init_group: Callable[..., Any]) -> bool:
    """Put off the update of a group of parameters, and say whether that was possible."""
    for is_last in (False, True):
        try:
            _record_update(session, stock, optimizer, group, init_group)
        except StaleError as stale:
            if not is_last:
                session.read(str(stale))
        except RefusedError:
            break
        else:
            return True
    return False


def _record_update(
    session: Session, stock: Stock, optimizer: Any, group: Group, init_group: Callable[..., Any]
) -> None:
    piece, update = session.piece, stock.update(group)
    if group.get("differentiable") or not PLAIN.issuperset(map(type, group["params"])):
        raise RefusedError
    parameters, gradients = _with_gradients(session, group["params"])
    if not parameters:
        return
    names, states = [name for name in update.slots if name != "step"], []
    counts: Sequence[Any] = ()
    counters: list[torch.Tensor] = []
    if update.slots:
        states = _states_of(optimizer, parameters)
    if type(update) is SgdUpdate:
        counts = _start_momentum(parameters, states) if update.slots else ()
        counts = counts if "step" in update.slots else ()
    else:
        if not all(states):
            _make_state(stock, optimizer, group, init_group, [p for p, state in zip(parameters, states) if not state])
        counts = counters = [*map(operator.itemgetter("step"), states)]
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    is_beside = (group.get("fused") or group.get("capturable")) and target_for(parameters[0].device).queues
    counters = [] if is_beside or found_inf is not None else counters  # only those that the host may advance
    cells = as_counters(counters) if counters else None
    if cells or (counters and all(map(_is_on_host, counters))):
        numbers = cells.ids if cells else frozenset(map(id, counters))
        if not (piece.counter_ids.isdisjoint(numbers) and piece.known.keys().isdisjoint(numbers)):
            raise StaleError("an optimiser steps again")
        counts = cells.values() if cells else [*map(torch.Tensor.item, counters)]
        counts = counts[:1] if counts.count(counts[0]) == len(counts) else counts
    else:
        counters = []
    lists = [parameters, *[[*map(operator.itemgetter(name), states)] for name in names]]
    settings = (group["weight_decay"], *stock.settings(group))
    arguments = (gradients, lists, counts, settings, scale, found_inf, bool(group.get("fused")))
    step = session.advance(_update_with(update), arguments)
    if counters:
        piece.counters.append((step.depth, counters, cells))
        piece.counter_ids.update(numbers)
    if piece.snapshots:
        session.finish_writes(step)


def _states_of(optimizer: Any, parameters: Sequence[torch.Tensor]) -> list[dict[str, Any]]:
    """The state of each parameter. `optimizer.state[parameter]` is slow, since a tensor is hashed in Python."""
    if len(optimizer.state) == len(parameters) and all(map(operator.is_, optimizer.state, parameters)):
        return [*optimizer.state.values()]
    by_id = dict(zip(map(id, optimizer.state), optimizer.state.values()))
    return [by_id.get(id(each)) or optimizer.state[each] for each in parameters]


def _is_on_host(counter: Any) -> bool:
    return type(counter) is torch.Tensor and counter.is_cpu


def _with_gradients(session: Session, parameters: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
    """The parameters that have a gradient, and their gradients. A pending one is given as its slot."""
    if pending := session.grads.all_pending(parameters):
        return [*parameters], pending
    gradients = session.grads.of(parameters)
    found = [each for each in gradients if each is not None]
    if any(type(each) is not Slot and each.layout is not torch.strided for each in found):
        raise RefusedError
    return [each for each, gradient in zip(parameters, gradients) if gradient is not None], found


def _start_momentum(parameters: Sequence[torch.Tensor], states: Sequence[dict[str, Any]]) -> list[float]:
    """Give new momenta zeros, and say which are old. Undampened, zeros have the effect of PyTorch's first step."""
    counts = [float(state.get("momentum_buffer") is not None) for state in states]
    for parameter, state, count in zip(parameters, states, counts):
        if not count:
            state["momentum_buffer"] = torch.zeros_like(parameter)
    return counts


def _make_state(
    stock: Stock, optimizer: Any, group: Group, init_group: Any, parameters: Sequence[torch.Tensor]
) -> None:
    """Have PyTorch make the state of these parameters. It only does so if they have a `.grad`, so each is lent one."""
    real = [each.grad for each in parameters]
    try:
        for each in parameters:
            each.grad = each.detach()
        init_group(optimizer, {**group, "params": parameters}, *[[] for _ in range(stock.lists)])
    finally:
        for each, gradient in zip(parameters, real):
            each.grad = gradient


def zero_grad(session: Session, owner: Any, set_to_none: bool = True) -> None:
    """Drop the gradients of an optimiser's parameters, or of a module's."""
    if not set_to_none or private.is_replica(owner):  # PyTorch warns of a replica
        raise RefusedError
    if isinstance(owner, torch.nn.Module):
        parameters = private.parameters_of(owner)
    else:
        parameters = [*itertools.chain.from_iterable([group["params"] for group in owner.param_groups])]
    if not PLAIN.issuperset(map(type, parameters)):
        raise RefusedError
    if parameters:
        session.grads.set(session.piece.step.depth, parameters, [None] * len(parameters))


def _clip(translation: Translation, gradients: Sequence[Tensor], largest: NumberInput, order: str) -> Tensor:
    if translation.complex.intersection(map(id, gradients)):
        raise RefusedError
    norms = [anfold.linalg.vector_norm(each, float(order)) for each in gradients]
    norm = translation.fresh(anfold.linalg.vector_norm(anfold.stack(norms), float(order)))
    factor = (largest.tensor.to(norm._dtype) / (norm + 1e-6)).clamp(max=1.0)
    for each in gradients:
        each.mul_(factor)
    return norm


_CLIP = SyntheticCall("clip_grad_norm_", _clip, varying=True)


def clip(
    session: Session,
    parameters: Sequence[Any],
    max_norm: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: Any = None,
) -> Any:
    """Put off `clip_grad_norm_`. The norm's order goes into the key as text, or it would count as a varying number."""
    if error_if_nonfinite or not PLAIN.issuperset(map(type, parameters)) or isinstance(max_norm, torch.Tensor):
        raise RefusedError
    piece = session.piece
    _, gradients = _with_gradients(session, parameters)
    try:
        step = session.advance(_CLIP, (gradients, float(max_norm), repr(float(norm_type))))
    except StaleError:
        raise RefusedError from None
    norm = piece.built(step.outcome)
    if piece.snapshots:
        session.finish_writes(step)
    return norm


def _unscale(translation: Translation, gradients: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    if translation.complex.intersection(map(id, gradients)) or not gradients:
        raise RefusedError
    if any(x._dtype is not float32 or x._type.size != 1 for x in (found_inf, inverse)):
        raise RefusedError
    if translation.modes.grad and any(each.requires_grad for each in gradients):
        raise RefusedError
    are_finite = anfold.stack([each.isfinite().all() for each in gradients]).all()
    found_inf.copy_(anfold.where(are_finite, found_inf, 1.0))
    for each in gradients:
        each.copy_(each.to(widened(each._dtype)) * inverse.reshape(()))


_UNSCALE = SyntheticCall("GradScaler.unscale_", _unscale)


@handles(private.UNSCALE_EACH)
def _unscale_each(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if kwargs:
        raise RefusedError
    session.record(_UNSCALE, args)
