"""PyTorch's fused kernels for attention on a GPU, as two foreign nodes: one forward and one backward.

A trial call shows which of its operators PyTorch chooses and what it gives that. The forward node keeps the results
that the backward operator asks for, so nothing is computed twice.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.nn import functional as F

from anfold._core.differentiation.mode import autocast_mode
from anfold._core.functions import api
from anfold._core.ir import dtypes
from anfold._core.ir.emitter import Gradients, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.layout import Ints, Layout, inverse_order
from anfold._core.ir.types import TensorType, Types
from anfold._core.tensor.dispatch import apply_all
from anfold._core.tensor.handle import Tensor
from anfold._pytorch import private
from anfold._pytorch.devices import Draw, Gpu
from anfold._pytorch.memory import OUR_DTYPES
from anfold._pytorch.pending.paths import Modes
from anfold._pytorch.refusals import FAILED_TRIAL, RefusedError
from anfold._pytorch.translating.foreign import TorchWork
from anfold._pytorch.translating.translation import SyntheticCall, Translation
from anfold._pytorch.translating.trials import Spec, in_modes, made_up

ALIGNMENT = 16  # bytes, of each row of an operand

# One name for each thing that the operators have several for.
_NAMES = {
    "output": "out",
    "log_sumexp": "logsumexp",
    "rng_state": "philox_seed",
    "unused": "philox_offset",
    "attn_mask": "attn_bias",
    "grad_out_": "grad_out",
}
_OPERANDS, _SEEDS = ("query", "key", "value", "attn_bias"), ("philox_seed", "philox_offset")
_hidden_scores: dict[tuple[Any, torch.dtype], float] = {}  # what PyTorch adds to a hidden score, by the kernel


class Options(NamedTuple):
    """The arguments that are no tensors."""

    rate: float
    is_causal: bool
    scale: float | None
    shares_heads: bool


class KernelResult(NamedTuple):
    """A result of the forward operator."""

    name: str
    dtype: torch.dtype
    order: Ints  # of its axes in memory, in which the node gives them


class Kernel(NamedTuple):
    """An operator and its arguments, without any size."""

    op: Any
    arguments: tuple[tuple[str, Any], ...]  # those that are no tensors
    results: tuple[KernelResult, ...]  # that the forward node gives, the output first
    seeds: tuple[tuple[Ints, torch.dtype, torch.device], ...]  # as the operator gives them outside a capture
    is_efficient: bool  # the efficient kernel wants its bias aligned and at full size, and can give it a gradient
    dtype: torch.dtype  # of its operands
    features: int  # to which PyTorch pads the queries, keys and values, or else 0
    hidden: float  # what it adds to a score that a mask of bools hides


class Choice(NamedTuple):
    """What PyTorch does for one call. `call` takes the operands, `sizes` and the series of the draw."""

    op: Any
    call: SyntheticCall
    sizes: Ints
    draw: Draw | None


class _ComposedError(Exception):
    """PyTorch has no kernel for the call."""


class _KernelWatch(private.DispatchMode):  # type: ignore[misc]
    """Notes the call of a fused operator."""

    op: Any = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.bmm.default:
            raise _ComposedError
        returned = func(*args, **kwargs or {})
        if func.name().startswith("aten::_scaled_dot_product"):
            defaults, results = private.schema_of(func)
            self.op, self.arguments = func, _renamed(defaults | dict(zip(defaults, args)) | (kwargs or {}))
            self.results = _renamed(dict(zip(results, returned)))
        return returned


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    return {_NAMES.get(name, name): value for name, value in values.items()}


def _call(op: Any, values: dict[str, Any]) -> Any:
    return op(**{name: values.get(_NAMES.get(name, name)) for name in private.schema_of(op)[0]})


def choose(target: Gpu, forms: Sequence[Any], options: Options) -> Choice | None:
    """Find the kernel that PyTorch would use, or None if it would compose this attention of other ops.

    Each of the `forms` has an operand's dtype, shape and strides, and whether it requires grad.
    """
    _settle_priorities(target)
    modes = Modes(torch.is_grad_enabled(), torch.float32, private.autocast_state())
    return _choose(target, modes, tuple(forms), options, private.attention_switches())


@functools.cache
def _settle_priorities(target: Gpu) -> None:
    """PyTorch puts its kernels in the order that suits the GPU when it first chooses one."""
    with contextlib.suppress(RuntimeError):
        private.choose_attention(*[target.zeros(8, torch.float32).view(1, 1, 1, 8)] * 3)


@functools.lru_cache(maxsize=4096)
def _choose(target: Gpu, modes: Modes, forms: tuple[Any, ...], options: Options, switches: Hashable) -> Choice | None:
    specs: list[Any] = [form and Spec(form[0], Layout(tuple(form[1]), form[2]), form[3]) for form in forms]

    def attempt(watch: Any) -> None:
        with in_modes(modes, target.theirs.type):
            q, k, v, mask = [spec and made_up(target, False, spec) for spec in specs]
            rate, is_causal, scale, shares = options
            with watch:
                F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal, scale=scale, enable_gqa=shares)

    try:
        with target.drawing(None):
            attempt(watch := _KernelWatch())
    except _ComposedError:
        return None
    except Exception:
        raise RefusedError(FAILED_TRIAL) from None
    if watch.op is None:  # as for an empty operand
        return None
    given, returned = watch.arguments, watch.results
    if any(given[name].shape[:-1] != form[1][:-1] for name, form in zip(_OPERANDS[:3], forms)):
        raise RefusedError("PyTorch reshapes its operands")
    names = ["out"]
    if modes.grad and any(form and form[3] for form in forms):
        names += ["logsumexp", *_SEEDS] if options.rate else ["logsumexp"]
    layouts = [Layout(tuple(returned[name].shape), returned[name].stride()) for name in names]
    query, is_boolean = given["query"], forms[3] and forms[3][0] is torch.bool
    if is_boolean and (watch.op, query.dtype) not in _hidden_scores:  # the made-up mask hides all
        _hidden_scores[watch.op, query.dtype] = given["attn_bias"][(0,) * given["attn_bias"].ndim].item()
    kernel = Kernel(
        watch.op,
        tuple([(name, value) for name, value in given.items() if name not in _OPERANDS]),
        tuple([KernelResult(name, _signed(returned[name]).dtype, each.order()) for name, each in zip(names, layouts)]),
        tuple([(tuple(x.shape), x.dtype, x.device) for x in map(returned.get, _SEEDS) if x is not None]),
        "efficient" in watch.op.name(),
        query.dtype,
        query.shape[-1] if query.shape[-1] != forms[0][1][-1] else 0,
        _hidden_scores[watch.op, query.dtype] if is_boolean else -math.inf,
    )
    sizes = tuple([extent for each in layouts for extent in each.permute(each.order()).shape])
    draw = Draw(lambda: attempt(contextlib.nullcontext())) if options.rate else None
    return Choice(watch.op, _call_of(kernel), sizes, draw)


@functools.lru_cache(maxsize=256)
def _call_of(kernel: Kernel) -> SyntheticCall:
    return SyntheticCall("scaled_dot_product_attention", functools.partial(_attend, kernel))


def _signed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int64) if tensor.dtype is torch.uint64 else tensor


def _attend(kernel: Kernel, translation: Translation, given: Sequence[Any], sizes: Ints, series: int | None) -> Tensor:
    """What `scaled_dot_product_attention` gives. Casts and the mask's conversion are ours, so they fuse."""
    dtype, (*operands, mask) = OUR_DTYPES[kernel.dtype], given
    features, saved = operands[2]._shape[-1], [x._storage for x in given if x is not None and x._dtype is dtype]
    with autocast_mode(None):
        operands = [x.to(dtype) for x in operands]
        if kernel.features:
            operands = [api.cat([x, x.new_zeros(*x._shape[:-1], kernel.features - x._shape[-1])], -1) for x in operands]
        if mask is not None:
            is_boolean = mask._dtype is dtypes.bool_
            bias = api.where(mask, 0.0, kernel.hidden) if is_boolean else mask
            is_lowered = is_boolean or translation.modes.autocast
            operands.append(bias.to(dtype) if is_lowered else bias)
        orders = tuple([x._logical_layout().order() for x in given[:3]])
        op = _forward_op(translation.target, kernel, orders, None if series is None else operator.index(series))
        out = apply_all(op, *operands, sizes=sizes)[0]
        order = kernel.results[0].order
        result = translation.fresh(out.permute(inverse_order(order))[..., :features], order)
    if result.requires_grad:
        translation.call.saves, translation.call.saved = True, [*saved, result._storage]
    return result


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if a kernel can read it as it lies, and else a copy that it can."""
    grain, (*outer, width) = ALIGNMENT // tensor.itemsize, tensor.shape
    if tensor.stride(-1) == 1 and not (tensor.data_ptr() % ALIGNMENT or any(s % grain for s in tensor.stride()[:-1])):
        return tensor
    return tensor.new_empty(*outer, -(-width // grain) * grain)[..., :width].copy_(tensor)


def _values_for(kernel: Kernel, order: Ints, operands: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The forward operator's arguments, by name.

    cuDNN lays its result out as the queries are, and PyTorch keeps a plan for it that knows only the operands' strides.
    So the queries must lie in the `order` that they had in the trial call.
    """
    query, key, value, *rest = operands
    if Layout(tuple(query.shape), query.stride()).order() != order:
        query = query.permute(order).contiguous().permute(inverse_order(order))
    values = dict(kernel.arguments) | dict(zip(_OPERANDS, map(_aligned, (query, key, value))))
    for bias in rest:
        if kernel.is_efficient:
            bias = _aligned(bias.expand(*bias.shape[:-1], key.shape[-2])).expand(*query.shape[:-1], -1)
        values["attn_bias"] = bias if bias.stride(-1) == 1 else _aligned(bias)
    return values


class FusedAttention(TorchWork):
    """`(query, key, value[, bias])` gives the kernel's results. The sizes are their shapes, one after the other."""

    kernel: Kernel
    orders: tuple[Ints, ...]  # in which the axes of the first three operands lie, and so those of their gradients
    series: int | None  # of its draws

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        return self.series is not None

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        rest = iter(sizes)
        return tuple(
            [
                TensorType(OUR_DTYPES[dtype], tuple([next(rest) for _ in order]))
                for _, dtype, order in self.kernel.results
            ]
        )

    def count_results(self) -> int:
        return len(self.kernel.results)

    def compute(self, operands: list[torch.Tensor], shapes: Sequence[Ints]) -> Sequence[torch.Tensor]:
        kernel, target = self.kernel, cast("Gpu", self.target)
        with contextlib.nullcontext() if self.series is None else target.drawing(self.series):
            returned = _call(kernel.op, _values_for(kernel, self.orders[0], operands))
        results = _renamed(dict(zip(private.schema_of(kernel.op)[1], returned)))
        return [_signed(results[name]).permute(order) for name, _, order in kernel.results]

    def backward(self, use: Use) -> Gradients:
        with_bias = any(use.wants[3:])
        op = _backward_op(self.target, self.kernel, self.orders, with_bias)
        found = use.emit.apply(op, [use.dout, *use.outputs, *use.inputs])
        gradients = [gradient.permute(inverse_order(order)) for gradient, order in zip(found, self.orders)]
        return [*gradients, *[found[3].sum_to(bias.shape) if with_bias else None for bias in use.inputs[3:]]]


class FusedAttentionGradient(TorchWork):
    """Takes the output's gradient, and then the forward node's results and operands."""

    kernel: Kernel
    orders: tuple[Ints, ...]
    with_bias: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        operands = inputs[1 + len(self.kernel.results) :]
        types = [TensorType(x.dtype, tuple([x.shape[axis] for axis in o])) for x, o in zip(operands, self.orders)]
        scores = (*operands[0].shape[:-1], operands[1].shape[-2])
        return (*types, TensorType(operands[3].dtype, scores)) if self.with_bias else tuple(types)

    def count_results(self) -> int:
        return 3 + self.with_bias

    def compute(self, operands: list[torch.Tensor], shapes: Sequence[Ints]) -> Sequence[torch.Tensor]:
        kernel, (gradient, *rest) = self.kernel, operands
        values = _values_for(kernel, self.orders[0], rest[len(kernel.results) :])
        values |= {name: x.permute(inverse_order(order)) for (name, _, order), x in zip(kernel.results, rest)}
        values["grad_out"] = _aligned(gradient.contiguous()).permute(inverse_order(kernel.results[0].order))
        values |= {"max_q": values["query"].shape[-2], "max_k": values["key"].shape[-2]}
        values["grad_input_mask"] = [True, True, True, self.with_bias]
        for name, (shape, dtype, device) in zip(_SEEDS, kernel.seeds):
            if name not in values:
                values[name] = torch.empty(shape, dtype=dtype, device=device)
            elif device.type == "cpu" and not torch.cuda.is_current_stream_capturing():
                values[name] = values[name].cpu()
            else:
                values[name] = values[name].view(dtype)
        backward = getattr(torch.ops.aten, f"{kernel.op.name().removeprefix('aten::')}_backward").default
        gradients = _call(backward, values)
        return [*map(torch.permute, gradients, self.orders), *gradients[3 : 3 + self.with_bias]]


# A plan is only used again for the same instances.
_forward_op = functools.lru_cache(maxsize=256)(FusedAttention)
_backward_op = functools.lru_cache(maxsize=256)(FusedAttentionGradient)
