"""Calls that Anfold lacks, as nodes of the graph. The program calls PyTorch on tensors over its own memory."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anfold._core.ir.emitter import Gradients, Use, Zero
from anfold._core.ir.extents import Shape
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.primitives.control import Foreign
from anfold._core.tensor.dispatch import apply_all
from anfold._core.tensor.handle import Tensor
from anfold._pytorch import private
from anfold._pytorch.arguments import mapped, members_of, tensors_in
from anfold._pytorch.devices import Target
from anfold._pytorch.memory import THEIR_DTYPES, geometry
from anfold._pytorch.pending.paths import Modes, name_of
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.translating.computing import note_saved
from anfold._pytorch.translating.functions import FACTORISATIONS
from anfold._pytorch.translating.translation import NumberInput, Translation
from anfold._pytorch.translating.trials import Spec, check_on_host, check_types_follow, in_modes, try_out

T: Any = torch.Tensor
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_ALSO = frozenset({T.real.__get__, T.imag.__get__, T.T.__get__, T.mT.__get__, T.H.__get__, T.mH.__get__})
_NEVER = FACTORISATIONS.union(
    {T.cpu, T.cuda, T.pin_memory, T.record_stream, T.as_strided, torch.as_strided, T.detach_, T.requires_grad_}
)

Compute = Callable[[list[torch.Tensor]], Sequence[torch.Tensor | None]]


class TorchWork(Foreign):
    """A node whose results PyTorch computes. They are then copied into the program's memory."""

    target: Target

    @property
    def lender(self) -> Any:
        return self.target.lender

    def compute(self, operands: list[torch.Tensor], shapes: Sequence[Ints]) -> Sequence[torch.Tensor | None]:
        """The results, which have these shapes. None stands for zeros."""
        raise NotImplementedError

    def count_results(self) -> int:
        raise NotImplementedError

    def bind_at(self, types: Types, layouts: Sequence[Layout]) -> Callable[[Sequence[int]], None]:
        forms = [
            (THEIR_DTYPES[type.dtype], layout.span()[1] * type.dtype.itemsize if layout.size else 0, *layout[:2])
            for type, layout in zip(types, layouts)
        ]
        first, device = len(types) - self.count_results(), self.target.theirs
        shapes = [layout.shape for layout in layouts[first:]]

        def run(addresses: Sequence[int]) -> None:
            with private.without_hooks(), private.without_autocast(), torch.inference_mode(False), torch.no_grad():
                tensors = [private.tensor_at(at, device, *form) for at, form in zip(addresses, forms)]
                for memory, result in zip(tensors[first:], self.compute(tensors[:first], shapes), strict=True):
                    memory.zero_() if result is None else memory.copy_(result)

        return run


class TorchCall(TorchWork):
    """Any call of PyTorch's. Its gradient is another such node, and so on to any order."""

    label: str
    function: Compute
    results: Types
    reads: bool  # whether the host waits for the device on the way

    @property
    def waits(self) -> bool:  # type: ignore[override]
        return self.reads

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return self.results

    def count_results(self) -> int:
        return len(self.results)

    def compute(self, operands: list[torch.Tensor], shapes: Sequence[Ints]) -> Sequence[torch.Tensor | None]:
        return self.function(operands)

    def backward(self, use: Use) -> Gradients:
        flows = [not isinstance(dout, Zero) for dout in use.douts]
        results = tuple([term.type for term, wanted in zip(use.inputs, use.wants) if wanted])
        function = functools.partial(_gradients, self.function, tuple(use.wants), flows)
        op = TorchCall(self.target, f"the gradient of {self.label}", function, results, self.reads)
        found = iter(use.emit.apply(op, [*use.inputs, *[dout for dout, flow in zip(use.douts, flows) if flow]]))
        return [next(found) if wanted else None for wanted in use.wants]


class _Function:
    """One call of PyTorch's, as a function from real tensors to real tensors: its results, and what it writes to."""

    def __init__(self, func: Any, arguments: Any, written: Sequence[int], modes: Modes) -> None:
        self._func, self._arguments, self._written, self._modes = func, arguments, written, modes
        self._specs: list[Spec] = members_of(arguments, Spec)

    def __call__(self, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = [*map(_as_expected, operands, self._specs)]
        for place in self._written:
            tensors[place] = tensors[place].clone()
        rest = iter(tensors)
        args, kwargs = mapped(self._arguments, Spec, lambda _: next(rest))
        if self._modes.autocast:
            with in_modes(self._modes._replace(grad=torch.is_grad_enabled()), tensors[0].device.type):
                returned = self._func(*args, **kwargs)
        else:
            returned = self._func(*args, **kwargs)
        results = [*tensors_in(returned), *[tensors[place] for place in self._written]]
        return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]


def _as_expected(tensor: torch.Tensor, spec: Spec) -> Any:
    """The operand with the strides and the dtype that it would have had in PyTorch."""
    if type(spec) is _NumberSpec:
        return spec.kind(tensor.item())
    _, layout = geometry(spec.dtype, *spec.layout[:2])
    if tensor.stride() != layout.strides and (layout.is_dense() or spec.dtype.is_complex):
        strides = Layout.dense(layout.shape, layout.order()).strides
        if tensor.stride() != strides:
            tensor = tensor.new_empty_strided(layout.shape, strides).copy_(tensor)
    return torch.view_as_complex(tensor) if spec.dtype.is_complex else tensor


class _NumberSpec(Spec):
    def __init__(self, kind: type) -> None:
        self.kind = kind


def _gradients(
    compute: Compute, wants: Sequence[bool], flows: Sequence[bool], operands: list[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    """The operands are those of the call and then the gradients of its results. The call is made again for this."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [each.requires_grad_() if wanted else each for each, wanted in zip(operands, wants)]
        results = [each for each, flow in zip(compute(inputs), flows) if flow]
        roots = [pair for pair in zip(results, operands[len(wants) :]) if pair[0] is not None and pair[0].requires_grad]
        wanted = [each for each, wanted in zip(inputs, wants) if wanted]
        if not roots:
            return [None] * len(wanted)
        outputs, seeds = zip(*roots)
        return torch.autograd.grad(outputs, wanted, seeds, create_graph=is_differentiated, allow_unused=True)


def in_pytorch(translation: Translation, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What `func` would give, if it only computes results whose types follow from its operands'."""
    if not (isinstance(func, (*_BUILT_IN, *private.OPERATORS)) or func in _ALSO) or func in _NEVER:
        raise RefusedError
    given, target = members_of((args, kwargs), (Tensor, NumberInput)), translation.target
    operands = [each for each in given if type(each) is Tensor]
    if not operands or (target.queues and len(given) > len(operands)):
        raise RefusedError
    if (
        "device" in kwargs
        or members_of(args, torch.device)
        or kwargs.get("out") is not None
        or kwargs.get("requires_grad")
    ):
        raise RefusedError
    specs = translation.specs((args, kwargs))
    if func is not torch.ctc_loss or target.queues:  # it reads its lengths, which decide no type
        check_types_follow(func, specs)
    if target.queues:
        check_on_host(func, specs, translation.modes)
    trial, waits = target.watched(lambda: try_out(func, specs, translation.modes, target, backward=True))
    waits |= name_of(func).startswith("torch.linalg")  # the solvers also wait in ways that PyTorch does not report
    if not (trial.results or trial.written) or members_of([trial.returned], (int, float, str)):
        raise RefusedError
    template = mapped(
        (args, kwargs),
        (Tensor, NumberInput),
        lambda each: _NumberSpec(type(each.example)) if type(each) is NumberInput else translation.specs(each),
    )
    written = [next(at for at, each in enumerate(given) if each is operands[n]) for n in trial.written]
    forms = [geometry(result.spec.dtype, *result.spec.layout[:2]) for result in trial.results]
    results: list[TensorType] = [type for type, _ in forms] + [operands[n]._type for n in trial.written]
    op = TorchCall(target, name_of(func), _Function(func, template, written, translation.modes), tuple(results), waits)
    twins = apply_all(op, *[each.tensor if type(each) is NumberInput else each for each in given])
    translation.foreign.append((op.label, sum([twin.numel() for twin in twins])))
    for number, twin in zip(trial.written, twins[len(forms) :]):
        operands[number]._assign(twin, op.label)
    for number, (result, (_, layout)) in enumerate(zip(trial.results, forms)):
        twin, base = twins[number], None if result.base is None else operands[result.base]
        if result.base in trial.written and base is not None:
            twins[number] = base
            continue
        twin._layout = Layout.dense(layout.shape, layout.order()) if base is None else layout
        if not result.spec.requires_grad:
            twin._edge = None
        if result.spec.dtype.is_complex:
            translation.complex.add(id(twin))
        if base is not None:  # the program has a copy, which is as good as a view until one of the two is written
            translation.frozen.update((base._storage, twin._storage))
            translation.copied_views.add(id(twin))
            translation.originals[twin._storage] = translation.originals.get(base._storage, base._storage)
    note_saved(translation, trial, [*operands, *twins])
    rest = iter(twins)
    return mapped(trial.returned, Spec, lambda _: next(rest))
