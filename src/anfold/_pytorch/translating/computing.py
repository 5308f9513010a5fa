"""Translates a call of one of PyTorch's tensor functions into a call of ours at the same path."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from anfold._core.functions import api
from anfold._core.ir import dtypes
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import result_dtype
from anfold._pytorch import private
from anfold._pytorch.arguments import mapped, members_of
from anfold._pytorch.devices import target_for
from anfold._pytorch.memory import OUR_DTYPES, THEIR_DTYPES
from anfold._pytorch.pending.paths import Fixed
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.translating.functions import FACTORISATIONS, OURS, THRESHOLDS, result_type
from anfold._pytorch.translating.translation import NumberInput, Translation, dense_layout, is_cut_off
from anfold._pytorch.translating.trials import Trial, TrialResult, try_out

MOST_KINDS = 16_384
LARGEST_AXIS = 8  # an int beyond it is taken for a size or a value, and not for an axis

T: Any = torch.Tensor
_FORMATS = {getattr(torch, each.name): each for each in (*api.memory_format, *api.layout)}
_THEIR_OPTIONS = (torch.dtype, torch.memory_format, torch.layout, torch.device)
_OPTIONS = frozenset({bool, str, *_THEIR_OPTIONS})
_NORMS = (torch.nn.functional.batch_norm, torch.batch_norm, torch.nn.functional.instance_norm)
_trials: dict[Hashable, Trial] = {}


def with_ours(translation: Translation, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What `func` would give, with its strides and dtypes."""
    if func in _SPECIAL:
        return _SPECIAL[func](translation, func, *args, **kwargs)
    if func not in OURS or (func in FACTORISATIONS and not translation.target.queues):
        raise RefusedError
    if kwargs.get("out") is not None:
        return _store(translation, kwargs["out"], with_ours(translation, func, args, {**kwargs, "out": None}))
    return call_ours(translation, func, args, {name: each for name, each in kwargs.items() if name != "out"})


def call_ours(translation: Translation, func: Any, args: Sequence[Any], kwargs: dict[str, Any], **hints: Any) -> Any:
    """Call our function for `func`. The first call of each kind is also tried in PyTorch, to learn from its results.

    The `hints` are keywords that only our function gets.
    """
    operands = members_of((args, kwargs), Tensor)
    if translation.complex and not translation.complex.isdisjoint(map(id, operands)):
        raise RefusedError("complex numbers")
    if kwargs.get("pin_memory") or (func in _UNTRIED and translation.target.queues and len(operands) > 1):
        raise RefusedError
    kind = (func, translation.modes, translation.target, _kinds_of([*args, *kwargs.values()]), *kwargs)
    trial = _trials.get(kind)
    specs = None if trial else translation.specs((args, kwargs))
    convert = functools.partial(_converted, translation, func, operands)
    ours, options = mapped((args, kwargs), (NumberInput, *_THEIR_OPTIONS), convert)
    if options.get("device") is not None:
        options["device"] = convert(torch.device(kwargs["device"]))
    result = OURS[func](*ours, **options, **hints)
    if trial is None:  # only now, since a call that draws or needs values must not be tried
        if len(_trials) >= MOST_KINDS:
            _trials.clear()
        trial = _trials[kind] = try_out(func, specs, translation.modes, translation.target)
    if func in _NORMS:
        translation.call.uncounted = [each._storage for each in operands[1:]]
    return _conformed(translation, func, result, trial, operands)


def _converted(translation: Translation, func: Any, operands: Sequence[Tensor], value: Any) -> Any:
    if type(value) is NumberInput:
        dtype = result_dtype([*operands, value.example])
        if not dtype.is_floating_point:
            return value.tensor.to(dtypes.int64).to(dtype)
        return value.tensor.to(dtype if func in THRESHOLDS else dtypes.widened(dtype))
    if type(value) is torch.device:
        if target_for(value) is not translation.target:
            raise RefusedError(f"it gives a tensor on {value}", harmless=True)
        return translation.device.name
    if found := OUR_DTYPES.get(value) or _FORMATS.get(value):
        return found
    raise RefusedError(str(value))


def _kinds_of(operands: Iterable[Any]) -> tuple[Any, ...]:
    """A kind of call leaves out the sizes. It has the dtypes, the ranks, the orders of strides and the options."""
    return tuple(
        [
            _tensor_kind(each._type, each._layout, each._grad_edge() is not None)
            if (cls := each.__class__) is Tensor
            else (operator.index(each) if -LARGEST_AXIS <= each <= LARGEST_AXIS else range)
            if cls is int
            else _kinds_of(each)
            if cls is tuple or cls is list or cls is torch.Size
            else (cls, each)
            if cls in _OPTIONS
            else (cls, each.example)
            if cls is NumberInput
            else cls
            for each in operands
        ]
    )


@functools.lru_cache(maxsize=8192)
def _tensor_kind(type: TensorType, layout: Layout | None, followed: bool) -> str:
    """What of a tensor belongs to the kind of a call. It is a string, since a string remembers its hash."""
    extents = [min(2, extent) for extent in type.shape]
    strides = layout and (layout.order(), layout.is_dense(), [min(2, stride) for stride in layout.strides])
    return f"{type.dtype.name} {extents} {strides} {followed}"


def _conformed(translation: Translation, func: Any, result: Any, trial: Trial, operands: Sequence[Tensor]) -> Any:
    """Give our function's results the strides and the classes that PyTorch's had in the trial."""
    if type(result) is not Tensor and not isinstance(result, tuple | list):
        if type(result) not in (bool, int, type(None), dtypes.DType):
            raise RefusedError(f"a result of type {type(result).__name__}")
        translation.call.saves |= trial.saves
        return Fixed(THEIR_DTYPES.get(result, result))
    tensors = members_of([result], Tensor)
    expected: Sequence[TrialResult] = trial.results
    if len(tensors) != len(expected):  # as for `unbind`, whose results are alike however many there are
        expected = [*expected[:1]] * len(tensors)
    rest = iter(zip(tensors, expected))
    result = mapped(result, Tensor, lambda _: _like(translation, *next(rest), operands))
    note_saved(translation, trial, [*operands, *members_of([result], Tensor)])
    if isinstance(result, tuple):
        return (result_type(func) or tuple)(result)
    return result


def note_saved(translation: Translation, trial: Trial, tensors: Sequence[Tensor]) -> None:
    call = translation.call
    call.saves |= trial.saves
    call.saves_number |= trial.saves_number
    call.saved = [*call.saved, *[tensors[place]._storage for place in trial.saved if place < len(tensors)]]
    itself = [tensors[place] for place in trial.saved_itself if place < len(tensors)]
    call.saved_itself = [*call.saved_itself, *[each._storage for each in itself if translation.is_owner(each)]]


def _like(translation: Translation, twin: Tensor, expected: TrialResult, operands: Sequence[Tensor]) -> Tensor:
    if id(twin) in translation.names:
        return twin
    dtype = OUR_DTYPES.get(expected.spec.dtype)
    if twin._dtype is not dtype and dtype in dtypes.HALVES and not twin._shape:  # a varying number has widened it
        twin = twin.to(dtype)
    if twin._dtype is not dtype or (twin._grad_edge() is not None) is not expected.spec.requires_grad:
        raise RefusedError("its result has another dtype, or another need of a gradient")
    if twin._storage in translation.owners:
        return twin
    if twin._view is not None:
        return translation.fresh(twin, expected.order)
    twin._layout = dense_layout(twin._shape, expected.order)
    return twin


def _store(translation: Translation, out: Any, result: Any) -> Tensor:
    if type(out) is not Tensor or type(result) is not Tensor or out._type != result._type:
        raise RefusedError("out= of another shape or dtype")
    if result.requires_grad or (translation.modes.grad and out.requires_grad):
        raise RefusedError("out= with a gradient")
    return out.copy_(result)


# The calls that take more than swapping the function


def _flag(translation: Translation, func: Any, tensor: Tensor) -> Fixed:
    name = func.__self__.__name__
    if name == "grad_fn" and not tensor.is_leaf:
        raise RefusedError
    if is_cut_off(tensor) and translation.twins[translation.owners[tensor._storage]]._edge is None:
        raise RefusedError  # PyTorch asks a view's first base, which need not be the tensor that has the history
    requires_grad = tensor.requires_grad or is_cut_off(tensor)
    return Fixed({"requires_grad": requires_grad, "is_leaf": tensor.is_leaf, "retains_grad": False}.get(name))


def _set_flag(translation: Translation, func: Any, tensor: Tensor, requires_grad: bool = True) -> Tensor | None:
    translation.check_outside_checkpoint(tensor._storage)
    if requires_grad != tensor.requires_grad and any(translation.twins[x]._base is tensor for x in translation.views):
        raise RefusedError("it has views")  # which keep the history that they have, and are only made at the end
    if tensor._cut_off or (not tensor.is_leaf and not requires_grad) or not tensor._dtype.is_floating_point:
        if requires_grad or tensor.requires_grad:
            raise RefusedError
    elif requires_grad and not tensor.requires_grad:
        translation.follow(tensor)
    elif not requires_grad:
        tensor.requires_grad_(False)
    return tensor if func is T.requires_grad_ else None


def _detach_(translation: Translation, func: Any, tensor: Tensor) -> Tensor:
    if tensor.requires_grad or translation.names[id(tensor)] in (*translation.views, *translation.kinds):
        raise RefusedError  # PyTorch refuses a view, which any real tensor may be
    return tensor


def _alias(translation: Translation, func: Any, tensor: Tensor) -> Tensor:
    """Translate a call that gives the same elements, such as `detach` or `view_as_real`."""
    is_complex = id(tensor) in translation.complex
    if func is torch.view_as_complex:
        try_out(func, translation.specs(([tensor], {})), translation.modes, translation.target)
    elif func is torch.view_as_real:
        maker = translation.views.get(translation.names[id(tensor)])  # type: ignore[arg-type]
        if not is_complex or (maker is not None and maker.func in _CONJUGATING):
            raise RefusedError
    result = tensor.detach() if func in _DETACHING else tensor.view(tensor._shape)
    if func is torch.view_as_complex or (is_complex and func is not torch.view_as_real):
        translation.complex.add(id(result))
    if func == T.data.__get__:
        translation.unversioned.add(id(result))
    return result


def _is_on_host(translation: Translation, twin: Tensor) -> bool:
    """Whether it is a 0-d tensor on the CPU, in a piece for a GPU."""
    kind = translation.kinds.get(translation.names[id(twin)])  # type: ignore[arg-type]
    return kind is not None and kind.device != translation.target.theirs


def _to(translation: Translation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Translate `to`, `cpu`, `cuda` and `type_as`. A device's name or number means PyTorch's device, and never ours."""
    if (
        args
        and type(other := args[0]) is Tensor
        and (_is_on_host(translation, tensor) or _is_on_host(translation, other))
    ):
        if _is_on_host(translation, other) or args[1:] or kwargs:
            raise RefusedError("it gives a tensor on the CPU", harmless=True)
        return translation.fresh(tensor.to(other._dtype))
    if func is T.type_as:
        return call_ours(translation, func, (tensor, *args), kwargs)
    if func is not T.to:
        device = args[0] if args else kwargs.get("device")
        args, kwargs = (func.__name__ if device is None else device,), {}
    if args and type(args[0]) in (str, int):
        args = (torch.device(args[0]), *args[1:])
    return call_ours(translation, T.to, (tensor, *args), kwargs)


def _type(translation: Translation, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs.get("dtype") is not None:
        return call_ours(translation, func, (tensor, *args), kwargs)
    return Fixed(torch.empty(0, dtype=translation.described(tensor)[0], device=translation.target.theirs).type())


# What `_foreach_<name>` does to each tensor, where that is not the method of that name.
_EACH: dict[str, Any] = {
    "norm": torch.linalg.vector_norm,
    "maximum_": T.clamp_min_,
    "minimum_": T.clamp_max_,
    "maximum": T.clamp_min,
    "minimum": T.clamp_max,
    "pow": torch.pow,
}


def _foreach(translation: Translation, func: Any, *args: Any, **kwargs: Any) -> Any:
    name = private.FOREACH[func]
    args = (*args, *[kwargs.pop(each) for each in ("self", "other", "scalar", "scalars") if each in kwargs])
    if name.startswith("addc") and len(args) == 4:
        args, scalars = args[:3], args[-1]
        kwargs = {"value": scalars.unbind() if type(scalars) is Tensor else scalars}
    counts = {len(each) for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)}
    if len(counts) != 1 or 0 in counts:
        raise RefusedError
    if translation.modes.grad and any(each.requires_grad for each in members_of((args, kwargs), Tensor)):
        raise RefusedError("all its results share one history", harmless=not name.endswith("_"))
    function, results = _EACH.get(name) or getattr(T, name), []
    for place in range(counts.pop()):
        operands = [each[place] if isinstance(each, list | tuple) else each for each in (*args, *kwargs.values())]
        options = dict(zip(kwargs, operands[len(args) :]))
        results.append(with_ours(translation, function, operands[: len(args)], options))
    return args[0] if name.endswith("_") else tuple(results)


_CONJUGATING = (T.conj, torch.conj, T.adjoint, torch.adjoint, T.H.__get__, T.mH.__get__)
_DETACHING = (T.detach, torch.detach, T.data.__get__)
_UNTRIED = (torch.repeat_interleave, T.repeat_interleave)  # made-up counts would fail a check that ends a GPU's context
_SPECIAL: dict[Any, Any] = {
    **dict.fromkeys(
        [getattr(T, name).__get__ for name in ("requires_grad", "is_leaf", "retains_grad", "grad_fn")], _flag
    ),
    **dict.fromkeys((T.requires_grad.__set__, T.requires_grad_), _set_flag),
    **dict.fromkeys((*_DETACHING, torch.view_as_real, torch.view_as_complex, torch.ops.aten.alias.default), _alias),
    **dict.fromkeys((T.to, T.cpu, T.cuda, T.type_as), _to),
    T.detach_: _detach_,
    T.type: _type,
    **{f: _foreach for f, name in private.FOREACH.items() if name in _EACH or (hasattr(T, name) and name != "max")},
}
