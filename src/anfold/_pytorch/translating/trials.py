"""Asks PyTorch what a call does, by making it once on made-up tensors.

Our functions may differ from PyTorch's in the strides and dtypes of their results, and accept calls that it refuses.
Strides matter, since they decide whether a later `view` works and whether `reshape` aliases. PyTorch has no rule for
them that can be asked, nor for what a call saves for backward, so the first call of each *kind* is tried out.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anfold._core.ir.layout import Ints, Layout
from anfold._pytorch import private
from anfold._pytorch.arguments import mapped, members_of, tensors_in
from anfold._pytorch.devices import HOST, Target
from anfold._pytorch.pending.paths import Modes
from anfold._pytorch.refusals import DRAWS, FAILED_TRIAL, NEEDS_VALUES, RefusedError

MOST_ELEMENTS_ON_HOST = 1 << 24  # of the operands of a GPU's call that is tried on the CPU first

_META = torch.device("meta")
_ACTING = ("assert", "batch_norm", "moving_avg")  # the last two write statistics, and no version counter shows that
_NAMESPACES_WITH_EFFECTS = ("c10d", "_c10d", "profiler", "symm_mem", "fsdp")


class Spec:
    """A tensor as PyTorch would see it, without its elements."""

    __slots__ = ("dtype", "layout", "requires_grad")

    def __init__(self, dtype: torch.dtype, layout: Layout, requires_grad: bool) -> None:
        self.dtype, self.layout, self.requires_grad = dtype, layout, requires_grad


class TrialResult(NamedTuple):
    spec: Spec
    order: Ints | None  # of its axes in memory, unless that is row-major
    base: int | None  # the operand whose memory it shares


class Trial(NamedTuple):
    """What a call has done. Its tensors are counted through the operands and then the results."""

    returned: Any  # with a `Spec` for each tensor
    results: Sequence[TrialResult]
    written: Sequence[int]
    saved: Sequence[int]
    saved_itself: Sequence[int]  # those of them that it has saved as they are, and not as a view
    saves: bool  # whether it has saved anything for backward, be it none of these tensors
    saves_number: bool  # as `x * 2` does, which hooks on saved tensors do not see


class WithHistory(torch.autograd.Function):
    """Gives a tensor a history that leads to `source`, and sends the gradient there as it is."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


@contextlib.contextmanager
def in_modes(modes: Modes, device: str) -> Iterator[None]:
    lower = dict(modes.autocast).get(device)
    with (
        private.without_hooks(),
        torch.inference_mode(False),
        torch.set_grad_enabled(modes.grad),
        torch.autocast(device, lower, lower is not None, cache_enabled=False),
    ):
        yield


def try_out(func: Callable[..., Any], arguments: Any, modes: Modes, device: Target, backward: bool = False) -> Trial:
    """Make a call on made-up tensors, and note what it has done.

    They are zeros, which are valid indices. A call that refuses those, such as a division, gets a second try with
    regular matrices. With `backward`, a call is refused too if it gives an operand a sparse gradient.
    """
    specs = members_of(arguments, Spec)
    if device.queues and any(map(_may_index, specs)) and not all(spec.layout.size for spec in specs):
        raise RefusedError("an operand is empty")  # it has no element 0, and a failed check would end the GPU's context
    with in_modes(modes, device.theirs.type), device.trying():
        for regular in (False, True):
            with contextlib.suppress(Exception):
                tensors = mapped(arguments, Spec, functools.partial(made_up, device, regular))
                return _observed(func, tensors, device.theirs, backward)
    raise RefusedError(FAILED_TRIAL)


def _may_index(spec: Spec) -> bool:
    return bool(spec.layout.size) and not (spec.dtype.is_floating_point or spec.dtype.is_complex)


def check_on_host(func: Callable[..., Any], arguments: Any, modes: Modes) -> None:
    """Refuse a call whose integers may not be zeros, as pivots may not. Where a CPU raises, a GPU ends its context."""
    specs = members_of(arguments, Spec)
    if any(map(_may_index, specs)) and sum(spec.layout.size for spec in specs) <= MOST_ELEMENTS_ON_HOST:
        try:
            with in_modes(modes._replace(grad=False), HOST.type):
                args, kwargs = mapped(arguments, Spec, functools.partial(made_up, Target(HOST), False))
                func(*args, **kwargs)
        except NotImplementedError:  # it has no kernel for a CPU
            pass
        except Exception:
            raise RefusedError(FAILED_TRIAL) from None


def made_up(device: Target, regular: bool, spec: Spec) -> torch.Tensor:
    shape, strides, _ = spec.layout
    regular = regular and not (device.queues and _may_index(spec))
    memory = device.zeros(Layout(shape, strides).span()[1] if spec.layout.size else 0, spec.dtype)
    tensor = (memory.fill_(1) if regular else memory).as_strided(shape, strides).detach()
    if regular and tensor.ndim > 1 and tensor.is_floating_point():  # which makes matrices positive definite
        tensor.diagonal(0, -2, -1).fill_(2)
    if spec.requires_grad:  # and it is no leaf, so that it may be written
        with torch.enable_grad():
            tensor = WithHistory.apply(torch.zeros((), requires_grad=True), [tensor])  # type: ignore[no-untyped-call]
    return tensor


def _observed(func: Callable[..., Any], arguments: Any, device: torch.device, backward: bool) -> Trial:
    operands, saved = members_of(arguments, torch.Tensor), list[torch.Tensor]()
    before = [(private.version(each), each.shape, each.stride(), each.data_ptr()) for each in operands]
    itself = list[int]()

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        itself.extend([place for place, each in enumerate(operands) if each is tensor])
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        returned = func(*arguments[0], **arguments[1])
    if any(old[1:] != (each.shape, each.stride(), each.data_ptr()) for old, each in zip(before, operands)):
        raise RefusedError
    tensors = tensors_in(returned)
    if any(each.device.type != device.type for each in tensors):
        raise RefusedError
    saves_number = not saved and private.have_saved_anything([each.grad_fn for each in tensors])
    if backward and (roots := [each for each in tensors if each.requires_grad]):
        inputs, seeds = [each for each in operands if each.requires_grad], [*map(torch.zeros_like, roots)]
        gradients = torch.autograd.grad(roots, inputs, seeds, allow_unused=True)
        if any(each is not None and each.layout is not torch.strided for each in gradients):
            raise RefusedError
    memories = [*map(private.memory_of, operands + tensors)]
    specs = [
        Spec(each.dtype, Layout(tuple(each.shape), each.stride()), each.requires_grad and torch.is_grad_enabled())
        for each in tensors
    ]
    firsts = [memories.index(memory) for memory in memories[len(operands) :]]
    kept, rest = {*map(private.memory_of, saved)}, iter(specs)
    return Trial(
        mapped(returned, torch.Tensor, lambda _: next(rest)),
        [TrialResult(spec, _order(spec.layout), at if at < len(operands) else None) for spec, at in zip(specs, firsts)],
        [place for place, each in enumerate(operands) if private.version(each) != before[place][0]],
        [place for place, memory in enumerate(memories) if memory in kept],
        itself,
        bool(saved),
        saves_number,
    )


def _order(layout: Layout) -> Ints | None:
    shape, strides, _ = layout
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    return None if order == sorted(order) or 0 in shape or 0 in strides else tuple(order)


class _OnlyComputing(private.DispatchMode):  # type: ignore[misc]
    """Stops a call before any op of it that draws random numbers, checks values or acts on the world."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RefusedError(DRAWS)
        if func.namespace.startswith(_NAMESPACES_WITH_EFFECTS) or any(word in func.name() for word in _ACTING):
            raise RefusedError
        return func(*args, **kwargs or {})


def check_types_follow(func: Callable[..., Any], arguments: Any) -> None:
    """Refuse a call unless the types of its results follow from those of its operands, and it only computes them.

    That is so if PyTorch can make it on tensors that have no elements.
    """

    def without_elements(spec: Spec) -> torch.Tensor:
        return torch.empty_strided(*spec.layout[:2], dtype=spec.dtype, device=_META)

    try:
        with private.without_hooks(), torch.no_grad():
            args, kwargs = mapped(arguments, Spec, without_elements)
            with _OnlyComputing():
                func(*args, **kwargs)
    except RefusedError:
        raise
    except Exception:
        raise RefusedError(NEEDS_VALUES) from None
