"""Random numbers inside a jitted call. They are PyTorch's own, and its generator moves when the function asks for them.

Most draws need only the sizes of their operands. Those are made at once, and the result is an input of the program.
On a GPU dropout draws inside the program. Draws that follow each other in the generator form a *series*, and the piece
notes the state at which each series starts. So a new seed, another draw or a checkpoint's replay cuts nothing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.nn import functional as F

from anfold._core.ir import dtypes
from anfold._core.ir.extents import Shape
from anfold._core.ir.layout import Ints, Layout, inverse_order
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composites import activations
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import arranged_like
from anfold._pytorch import private
from anfold._pytorch.arguments import PLAIN, tensors_in
from anfold._pytorch.devices import Draw, Gpu, target_for
from anfold._pytorch.handlers.checkpoints import drawing
from anfold._pytorch.handlers.masks import keep_mask
from anfold._pytorch.matching.session import Session, handles
from anfold._pytorch.pending.deferred import Deferred
from anfold._pytorch.refusals import DRAWS, RefusedError
from anfold._pytorch.translating.foreign import TorchWork
from anfold._pytorch.translating.translation import NumberInput, SyntheticCall, Translation
from anfold.nn.functional._checks import number

T: Any = torch.Tensor


def strides_of(tensor: torch.Tensor) -> Ints:
    return tensor._slot.strides if type(tensor) is Deferred else tensor.stride()


def _like(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """An empty tensor with the shape, strides and dtype of one that may be deferred."""
    return torch.empty_strided(tensor.shape, strides_of(tensor), dtype=tensor.dtype, device=device or tensor.device)


def check_usual(*tensors: Any) -> None:
    """Refuse a call before it draws, if the modes or the operands would make us leave it to PyTorch afterwards."""
    if not private.is_usual():
        private.unusual_modes(Session, None, None)
    for each in tensors:
        if type(each) is not Deferred and (type(each) not in PLAIN or not private.has_storage(each)):
            raise RefusedError(type(each).__name__)


@handles(torch.rand, torch.randn, torch.randint, torch.randperm)
@drawing
def _draw(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    raise RefusedError


@handles(torch.rand_like, torch.randn_like, torch.randint_like)
@drawing
def _draw_like(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not args or len(tensors_in((args, kwargs))) != 1:
        raise RefusedError
    check_usual(args[0])
    return func(_like(args[0]), *args[1:], **kwargs)


@handles(T.normal_, T.uniform_, T.bernoulli_, T.exponential_, T.random_, T.geometric_, T.log_normal_, T.cauchy_)
@drawing
def _fill(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if type(tensor) is not Deferred or 0 in tensor._slot.strides or len(tensors_in((args, kwargs))) != 1:
        raise RefusedError
    device = tensor.device
    default = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
    generator = kwargs.get("generator") or default
    state = generator.get_state()
    try:
        return session.record(T.copy_, (tensor, func(_like(tensor), *args[1:], **kwargs)))
    except RefusedError:
        generator.set_state(state)  # PyTorch draws again, and the order of its numbers depends on the real tensor
        raise


@handles(torch.normal)
@drawing
def _normal(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Handle a tensor of means with one spread. PyTorch draws numbers round zero for it, and then adds the means."""
    if len(args) != 2 or kwargs or type(args[0]) is not Deferred or isinstance(args[1], torch.Tensor):
        raise RefusedError(harmless="out" not in kwargs)
    with session:
        if args[0].requires_grad or not args[0].is_contiguous():
            raise RefusedError
    noise = _like(args[0]).normal_(0, args[1])
    with session:
        return noise + args[0]


def record_draw(session: Session, target: Gpu, call: SyntheticCall, args: Sequence[Any], draw: Draw) -> Any:
    """Put off a call that makes this draw. It gets the number of its series after `args`."""
    if session.piece.step.parent is None and (reason := target.obstacle()):  # a generator has no state in a capture
        raise RefusedError(reason)
    state, piece = target.generator_state(), session.piece
    series = next(reversed(piece.series), -1) + (state != piece.after_draws)
    result = session.record(call, (*args, series))
    session.piece.series.setdefault(series, state)
    session.in_pytorch(target.skip, draw)
    session.piece.after_draws = target.generator_state()
    return result


class _Dropping(NamedTuple):
    """All but the sizes that decides how a GPU's threads share out the numbers for a dropout."""

    dtype: torch.dtype
    order: Ints  # of the tensor's axes in memory
    is_dense: bool
    rate: float
    in_place: bool

    def kept(self, shape: Ints, device: torch.device) -> torch.Tensor:
        """Draw the mask, with its axes in their order in memory.

        No kernel of PyTorch's gives only the mask, so this drops from an empty tensor.
        """
        gaps = 1 if self.is_dense or self.in_place else 2
        like = torch.empty((*shape, gaps), dtype=self.dtype, device=device)[..., 0].permute(inverse_order(self.order))
        kept = like.bernoulli_(1 - self.rate) if self.in_place else torch.native_dropout(like, self.rate, True)[1]
        return kept.permute(self.order)


class DropoutMask(TorchWork):
    """The elements that dropout keeps. The sizes are its shape."""

    dropping: _Dropping
    series: int
    has_effect = True

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(dtypes.bool_, sizes),)

    def count_results(self) -> int:
        return 1

    def compute(self, operands: list[torch.Tensor], shapes: Sequence[Ints]) -> Sequence[torch.Tensor]:
        with cast("Gpu", self.target).drawing(self.series):
            return [self.dropping.kept(shapes[0], self.target.theirs)]


_mask_op = functools.lru_cache(maxsize=256)(DropoutMask)  # a plan is only used again for the same instance


@functools.lru_cache(maxsize=256)
def _mask_call(dropping: _Dropping) -> SyntheticCall:
    def draw(translation: Translation, beside: Tensor, sizes: Ints, series: int) -> Tensor:
        kept = apply(_mask_op(translation.target, dropping, operator.index(series)), sizes=sizes)
        return translation.fresh(kept.permute(inverse_order(dropping.order)), dropping.order)

    return SyntheticCall("dropout", draw)


@functools.lru_cache(maxsize=4096)
def _mask_draw(
    target: Gpu, shape: Ints, strides: Ints, dtype: torch.dtype, *options: Any
) -> tuple[SyntheticCall, Ints, Draw]:
    layout = Layout(tuple(shape), strides)
    dropping = _Dropping(dtype, layout.order(), layout.is_dense(), *options)
    sizes = layout.permute(dropping.order).shape
    return _mask_call(dropping), sizes, Draw(functools.partial(dropping.kept, sizes, target.theirs))


def kept_of(session: Session, beside: Any, shape: Ints, strides: Ints, dtype: Any, rate: float, in_place: bool) -> Any:
    """Draw the elements that dropout keeps of a tensor of this kind, on the device of `beside`."""
    target = target_for(beside.device)
    if isinstance(target, Gpu):
        call, sizes, draw = _mask_draw(target, shape, strides, dtype, rate, in_place)
        return record_draw(session, target, call, (beside, sizes), draw)
    return keep_mask(shape, _dense_strides(shape, strides), 1 - rate)


def _drop(translation: Translation, x: Tensor, kept: Tensor, scale: NumberInput) -> Tensor:
    if not x._dtype.is_floating_point or id(x) in translation.complex:
        raise RefusedError
    translation.call.saves = True
    return arranged_like(apply(activations.dropout(x._dtype), x, kept, number(scale.tensor, x)), [x])


_DROP = SyntheticCall("dropout", _drop, varying=True)


def _dropout(session: Session, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if type(p) not in (int, float) or not 0 <= p <= 1:
        raise RefusedError
    if not (training and p):
        return input
    check_usual(input)
    if p == 1 or not input.numel() or not input.dtype.is_floating_point:
        raise RefusedError
    kept = kept_of(session, input, input.shape, strides_of(input), input.dtype, p, inplace)
    result = put_off(session, _DROP, (input, kept, 1 / (1 - p)), lambda: input * kept * (1 / (1 - p)))
    if inplace:
        with session:
            return input.copy_(result)
    return result


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: Ints, strides: Ints) -> Ints:
    return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()


def put_off(session: Session, call: SyntheticCall, args: Sequence[Any], otherwise: Callable[[], Any]) -> Any:
    """Record a call whose numbers have been drawn. If it is refused, `otherwise` computes it from those numbers."""
    try:
        return session.record(call, args)
    except RefusedError:
        with session:
            return otherwise()


@handles(F.dropout)
@drawing
def _functional_dropout(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _dropout(session, *args, **kwargs)


@handles(torch.dropout, torch.dropout_)
@drawing
def _raw_dropout(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = {"training" if name == "train" else name: each for name, each in kwargs.items()}
    return _dropout(session, *args, **options | {"inplace": func is torch.dropout_})


@handles(torch.feature_dropout, torch.feature_dropout_)
@drawing
def _channel_dropout(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs or args[0].ndim < 2 or not args[0].numel() or not (args[2] and 0 < args[1] < 1):
        raise RefusedError
    input, p, _ = args
    check_usual(input)
    shape = (*input.shape[:2], *[1] * (input.ndim - 2))
    noise = torch.feature_dropout(torch.ones(shape, dtype=input.dtype, device=input.device), p, True)
    with session:
        return input * noise if func is torch.feature_dropout else input.mul_(noise)


@handles(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
@drawing
def _recurrent(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run stacked layers with dropout one by one. On a CPU, PyTorch drops from each layer's results with time first."""
    if kwargs or type(args[3]) is not bool or not (args[4] > 1 and args[5] and args[6]):
        return session.record(func, args, kwargs)
    x, first, weights, has_biases, layers, p, _, is_bidirectional, batch_first = args
    if target_for(x.device).queues:
        raise RefusedError(DRAWS)
    count, directions, lasts = len(weights) // layers, 1 + is_bidirectional, []
    with session:
        x = x.transpose(0, 1) if batch_first else x
        for layer in range(layers):
            states = [each.narrow(0, layer * directions, directions) for each in tensors_in(first)]
            own = weights[layer * count : (layer + 1) * count]
            x = torch.dropout(x.contiguous(), p, True) if layer else x
            given = states if func is torch.lstm else states[0]
            x, *last = func(x, given, own, has_biases, 1, 0.0, True, is_bidirectional, False)
            lasts.append(last)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*lasts))
