"""Convolution and pooling over any number of spatial axes, as contractions and reductions of sliding windows.

Operands have PyTorch's shapes, [batch, channels, space...]. The expansions work with the channels last, so results
lie in memory that way, and a network stays channels-last from its first convolution on.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.ir.dtypes import FLOATS, extremes, int32
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Extent, Shape, known
from anfold._core.ir.layout import Ints
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.contraction import Contract
from anfold._core.ops.primitives.indexing import Update
from anfold._core.ops.primitives.movement import Dense, DenseRows, Flip, Slice, Windows, pad
from anfold._core.ops.primitives.reductions import matches

MOST_PHASES = 16  # of a transposed convolution; each is planned and launched on its own
FEW_CHANNELS = 8  # a product with fewer columns leaves lanes of a vector idle
MANY_CHANNELS = 32  # filters with as many input channels are worth a copy in which those come last
WINDOWS_GROWTH = 4  # how many times the size of a transposed convolution's operand its stored windows may have


class Sliding(NamedTuple):
    """How a window moves along each spatial axis."""

    stride: Ints
    padding: tuple[tuple[int, int], ...]  # before and after
    dilation: Ints

    def positions(self, space: Shape, window: Shape) -> Shape:
        return tuple(
            (extent + sum(padding) - (length - 1) * dilation - 1) // stride + 1
            for extent, length, stride, padding, dilation in zip(space, window, *self)
        )

    def live_taps(self, space: Shape, window: Shape) -> tuple[list[range], "Sliding"]:
        """The taps along each axis that meet more than padding, and how a window of only those slides.

        On a map of one pixel, eight of the nine taps of a 3 by 3 filter would only ever multiply zeros.
        """
        taps, padding = [], []
        counts = known(self.positions(space, window))
        for extent, length, count, stride, (before, after), dilation in zip(known(space), known(window), counts, *self):
            first = max(0, -(((count - 1) * stride - before) // dilation))
            end = min(length, (extent - 1 + before) // dilation + 1)
            first, end = (first, end) if first < end else (0, length)
            taps.append(range(first, end))
            padding.append((before - first * dilation, after - (length - end) * dilation))
        return taps, self._replace(padding=tuple(padding))

    def padded(self, x: Term, fill: float = 0) -> Term:
        """A channels-last tensor with its padding, and with its channels next to each other in memory."""
        return x.emit(DenseRows(), pad(x, dict(enumerate(self.padding, 1)), fill, dense=True))

    def view(self, window: Shape) -> tuple[Windows, Shape]:
        sizes = tuple(itertools.chain.from_iterable(zip(window, self.stride, self.dilation)))
        return Windows(tuple(range(1, len(window) + 1))), sizes

    def windows(self, x: Term, window: Shape, fill: float = 0) -> Term:
        """[batch, space..., channels] as [batch, positions..., window..., channels]."""
        op, sizes = self.view(window)
        return _move(x.emit(op, self.padded(x, fill), sizes=sizes), len(window) + 1, -1)


def _move(x: Term, axis: int, place: int) -> Term:
    order = [other for other in range(x.rank) if other != axis % x.rank]
    order.insert(place % x.rank, axis % x.rank)
    return x.permute(order)


def _channels_last(x: Term) -> Term:
    return _move(x.widen(), 1, -1)


def _by_group(x: Term, groups: int) -> Term:
    """[..., channels] as [groups, ..., channels of a group]."""
    return _move(x.reshape((*x.shape[:-1], groups, x.shape[-1] // groups)), -2, 0)


def _convolve(x: Term, weight: Term, sliding: Sliding) -> Term:
    """Convolve a channels-last `x` with a weight of [groups, window..., in, out], both counted within a group."""
    emit, (groups, *window, inputs, outputs) = x.emit, known(weight.shape)
    windows, rank = sliding.windows(x, tuple(window)), len(window)
    if inputs == 1 and groups > 1:
        # Depthwise: there is nothing to contract but the window, so the vector lanes run over the channels.
        taps = emit(Dense(), _move(weight, 0, -3)).reshape((*window, groups, outputs))
        result = (windows.unsqueeze(windows.rank) * taps).sum(range(rank + 1, 2 * rank + 1))
    else:
        result = _move(emit(Contract(1, rank + 1), _by_group(windows, groups), weight), 0, -2)
    return result.reshape((*result.shape[:-2], groups * outputs))


def _only(weight: Term, taps: Sequence[range]) -> Term:
    """Some taps of a weight of [out, in, window...]."""
    for axis, some in enumerate(taps, 2):
        if len(some) != weight.shape[axis]:
            weight = weight.slice(axis, some.start, len(some))
    return weight


class Convolving(Composite):
    """Convolution and its two transposes. Each is bilinear, and its gradients are the other two."""

    sliding: Sliding
    groups: int

    def grouped(self, weight: Term) -> Term:
        """[out, in, window...] as [groups, window..., in, out]."""
        weight = _move(weight, 1, -1)
        if known(weight.shape)[-1] >= MANY_CHANNELS:  # products then pack it by vectors, forward and backward
            weight = weight.emit(DenseRows(), weight)
        return _move(weight.widen().reshape((self.groups, weight.shape[0] // self.groups, *weight.shape[1:])), 1, -1)

    def forward(self, x: Term, weight: Term) -> Term:
        return x.emit(Convolution(self.sliding, self.groups), x, weight)

    def to_input(self, dout: Term, weight: Term, x: Term) -> Term:
        return x.emit(ConvolutionInput(self.sliding, self.groups), dout, weight, sizes=x.shape[2:])

    def to_weight(self, x: Term, dout: Term, weight: Term) -> Term:
        return x.emit(ConvolutionWeight(self.sliding, self.groups), x, dout, sizes=weight.shape[2:])


class Convolution(Convolving):
    """`convolution(x, weight[, bias])`. The caller has checked that the shapes fit."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        x, weight = inputs[:2]
        if x.dtype not in FLOATS or any(other.dtype is not x.dtype for other in inputs):
            raise self.refuse(f"expected floats of one dtype, got {', '.join(t.dtype.name for t in inputs)}")
        space = self.sliding.positions(x.shape[2:], weight.shape[2:])
        return (TensorType(x.dtype, (x.shape[0], weight.shape[0], *space)),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, weight, *bias = inputs
        taps, sliding = self.sliding.live_taps(x.shape[2:], weight.shape[2:])
        result = _convolve(_channels_last(x), self.grouped(_only(weight, taps)), sliding)
        return [_move(result + bias[0].widen() if bias else result, -1, 1).cast(x.dtype)]

    def backward(self, use: Use) -> Gradients:
        (x, weight, *bias), dout = use.inputs, use.dout
        dx = self.to_input(dout, weight, x) if use.wants[0] else None
        dweight = self.to_weight(x, dout, weight) if use.wants[1] else None
        return dx, dweight, *[dout.sum((0, *range(2, x.rank))) for _ in bias]


class _Phase(NamedTuple):
    """What reaches the input positions that leave one remainder modulo the stride, along one axis."""

    taps: range  # of the window
    padding: tuple[int, int]  # of the gradient, for a convolution of stride one with those taps reversed
    dilation: int


class ConvolutionInput(Convolving):
    """`convolution_input(dout, weight)`, the transposed convolution. The sizes are the result's spatial extents.

    Each remainder modulo the stride is a convolution of its own, so no work goes into multiplying by zeros. Where those
    would be many, or too narrow to fill a vector, one product gives every window, and the windows are added up.
    """

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        dout, weight = inputs
        return (TensorType(dout.dtype, (dout.shape[0], weight.shape[1] * self.groups, *sizes)),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        taps, sliding = self.sliding.live_taps(sizes, inputs[1].shape[2:])
        if sliding != self.sliding and self.sliding.positions(sizes, inputs[1].shape[2:]) == inputs[0].shape[2:]:
            return [emit(ConvolutionInput(sliding, self.groups), inputs[0], _only(inputs[1], taps), sizes=sizes)]
        dout, weight = _channels_last(inputs[0]), self.grouped(inputs[1]).transpose()
        space, strides = known(sizes), self.sliding.stride
        _, *window, depth, channels = known(weight.shape)
        narrow = channels < FEW_CHANNELS <= depth and math.prod(window) * channels <= WINDOWS_GROWTH * depth
        if narrow or math.prod(strides) > MOST_PHASES:
            return [_move(self._by_windows(dout, weight, space), -1, 1).cast(inputs[0].dtype)]
        counts = [-(-extent // stride) for extent, stride in zip(space, strides)]
        shape = (dout.shape[0], *counts, inputs[1].shape[1] * self.groups)
        phases = [self._phases(axis, count, dout, weight) for axis, count in enumerate(counts)]
        # One padded copy of the gradient serves every phase.
        widest = [(max(0, *[p.padding[0] for p in axis]), max(0, *[p.padding[1] for p in axis])) for axis in phases]
        padded = pad(dout, dict(enumerate(widest, 1)), dense=True)
        parts = [self._part(padded, widest, weight, phase, shape) for phase in itertools.product(*phases)]
        # The phases interleave: each position gets an axis for the remainder behind it.
        parts = [part.unsqueeze(*range(2, 2 * len(space) + 1, 2)) for part in parts]
        for axis, stride in reversed(list(enumerate(strides, 1))):
            parts = [emit.concat(parts[i : i + stride], 2 * axis) for i in range(0, len(parts), stride)]
        result = parts[0].reshape((shape[0], *map(operator.mul, counts, strides), shape[-1]))
        for axis, extent in enumerate(space, 1):
            result = result.slice(axis, 0, extent)
        return [_move(result, -1, 1).cast(inputs[0].dtype)]

    def _by_windows(self, dout: Term, weight: Term, space: Ints) -> Term:
        emit, rank, (_, *window, _, channels) = dout.emit, len(space), known(weight.shape)
        # [groups, batch, positions..., window..., channels of a group]
        windows = emit(Contract(1, 1), _by_group(dout, self.groups), _move(weight, -2, 1))
        covered = [
            (count - 1) * stride + (length - 1) * dilation + 1
            for count, length, stride, _, dilation in zip(known(dout.shape[1:-1]), window, *self.sliding)
        ]
        zeros = emit.full(TensorType(dout.dtype, (self.groups, dout.shape[0], *covered, channels)), 0)
        add, sizes = Update(Windows(tuple(range(2, rank + 2))), "add"), self.sliding.view(tuple(window))[1]
        total = _move(emit(add, zeros, _move(windows, -1, rank + 2), sizes=sizes), 0, -2)
        margins = [
            (-before, extent + before - length)
            for extent, length, (before, _) in zip(space, covered, self.sliding.padding)
        ]
        return pad(total.reshape((*total.shape[:-2], self.groups * channels)), dict(enumerate(margins, 1)))

    def _phases(self, axis: int, count: int, dout: Term, weight: Term) -> list[_Phase]:
        stride, (before, _), dilation = list(zip(*self.sliding))[axis]
        length, positions = known([weight.shape[axis + 1], dout.shape[axis + 1]])
        period, phases = stride // math.gcd(stride, dilation), []
        for remainder in range(stride):
            hits = [tap for tap in range(length) if (remainder + before - tap * dilation) % stride == 0]
            if not hits:
                phases.append(_Phase(range(0), (0, 0), 1))
                continue
            highest, lowest = ((remainder + before - tap * dilation) // stride for tap in (hits[0], hits[-1]))
            padding = (-lowest, count + highest - positions)
            phases.append(_Phase(range(hits[0], length, period), padding, period * dilation // stride))
        return phases

    def _part(
        self, padded: Term, widest: Sequence[tuple[int, int]], weight: Term, phase: Sequence[_Phase], shape: Shape
    ) -> Term:
        if not all(each.taps for each in phase):
            return padded.emit.full(TensorType(padded.dtype, shape), 0)
        axes = tuple(range(1, len(phase) + 1))
        sizes = tuple(n for each in phase for n in (each.taps.start, len(each.taps), each.taps.step))
        taps = padded.emit(Flip(axes), padded.emit(Slice(axes, ()), weight, sizes=sizes))
        trim = tuple((each.padding[0] - most[0], each.padding[1] - most[1]) for each, most in zip(phase, widest))
        return _convolve(padded, taps, Sliding((1,) * len(phase), trim, tuple(each.dilation for each in phase)))

    def backward(self, use: Use) -> Gradients:
        (dy, weight), dout = use.inputs, use.dout
        ddy = self.forward(dout, weight) if use.wants[0] else None
        return ddy, self.to_weight(dout, dy, weight) if use.wants[1] else None


class ConvolutionWeight(Convolving):
    """`convolution_weight(x, dout)`, the gradient of the weight. The sizes are the window's extents."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        x, dout = inputs
        return (TensorType(x.dtype, (dout.shape[1], x.shape[1] // self.groups, *sizes)),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        taps, sliding = self.sliding.live_taps(inputs[0].shape[2:], sizes)
        if sliding != self.sliding:
            live = emit(ConvolutionWeight(sliding, self.groups), *inputs, sizes=tuple(map(len, taps)))
            zeros = emit.full(TensorType(live.dtype, (*live.shape[:2], *sizes)), 0)
            places = tuple(n for some in taps for n in (some.start, len(some), 1))
            return [Slice(tuple(range(2, live.rank)), ()).write_back(zeros, live, places)]
        x, dout, rank = _channels_last(inputs[0]), _channels_last(inputs[1]), len(sizes)
        windows, dout = self.sliding.windows(x, sizes), emit(DenseRows(), dout)
        if x.shape[-1] == self.groups > 1:
            spread = dout.reshape((*dout.shape[:-1], *[1] * rank, self.groups, dout.shape[-1] // self.groups))
            total = (windows.unsqueeze(windows.rank) * spread).sum(range(rank + 1))
            result = total.permute((rank, rank + 1, *range(rank)))
        elif all(length == 1 for length in known(sizes)):  # as for a linear layer, it lies in the weight's own order
            left = _move(_by_group(dout, self.groups), -1, 1)
            result = emit(Contract(1, rank + 1), left, _by_group(windows, self.groups))
        else:
            left = _by_group(windows, self.groups).permute((0, *range(rank + 2, 2 * rank + 3), *range(1, rank + 2)))
            total = emit(Contract(1, rank + 1), left, _by_group(dout, self.groups))
            result = total.permute((0, rank + 2, rank + 1, *range(1, rank + 1)))
        return [result.reshape((dout.shape[-1], x.shape[-1] // self.groups, *sizes)).cast(inputs[0].dtype)]

    def backward(self, use: Use) -> Gradients:
        (x, dy), dout = use.inputs, use.dout
        return self.to_input(dy, dout, x) if use.wants[0] else None, self.forward(x, dout) if use.wants[1] else None


class Pooling(Composite):
    window: Ints
    sliding: Sliding

    @property
    def taps(self) -> range:
        """The axes of `Sliding.windows` that run through a window."""
        return range(len(self.window) + 1, 2 * len(self.window) + 1)

    def pooled_shape(self, x: TensorType) -> Shape:
        return (*x.shape[:2], *self.sliding.positions(x.shape[2:], self.window))

    def spread(self, pooled: Term) -> Term:
        """A tensor of the result's shape, made ready to broadcast against the windows."""
        return _channels_last(pooled).unsqueeze(*self.taps)

    def overlap_add(self, windows: Term, x: Term) -> Term:
        """The gradient of `x`, given that of its windows."""
        emit, rank, padding = x.emit, len(self.window), self.sliding.padding
        space: list[Extent] = [extent + sum(amounts) for extent, amounts in zip(x.shape[2:], padding)]
        windows = windows.broadcast((*windows.shape[: rank + 1], *self.window, x.shape[1]))
        zeros = emit.full(TensorType(windows.dtype, (x.shape[0], *space, x.shape[1])), 0)
        view, sizes = self.sliding.view(self.window)
        total = emit(Update(view, "add"), zeros, _move(windows, -1, rank + 1), sizes=sizes)
        inside = tuple(n for extent, (before, _) in zip(x.shape[2:], padding) for n in (before, extent, 1))
        return _move(emit(Slice(view.axes, ()), total, sizes=inside), -1, 1).cast(x.dtype)


class SumPool(Pooling):
    linear = True

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(inputs[0].dtype, self.pooled_shape(inputs[0])),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        total = self.sliding.windows(_channels_last(inputs[0]), self.window).sum(self.taps)
        return [_move(total, -1, 1).cast(inputs[0].dtype)]

    def backward(self, use: Use) -> Gradients:
        return [self.overlap_add(self.spread(use.dout), use.inputs[0])]


class MaxPool(Pooling):
    """The greatest value of each window, and the int32 row-major place in the window where it first occurs."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        shape = self.pooled_shape(inputs[0])
        return TensorType(inputs[0].dtype, shape), TensorType(int32, shape)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x = _move(inputs[0], 1, -1)  # comparing is exact in any precision, so the padded copy need not be wider
        windows = self.sliding.windows(x, self.window, extremes(x.dtype)[0])
        greatest = windows.reduce("amax", self.taps, keep=True)
        hit = matches(windows, greatest)
        if any(before for before, _ in self.sliding.padding):  # padding must not win a tie with a real -inf
            inside = emit.full(TensorType(int32, (1, *x.shape[1:-1], 1)), 1)
            hit = hit & self.sliding.windows(inside, self.window).eq(1)
        place = hit.select(self._places(emit), extremes(int32)[1]).reduce("amin", self.taps)
        return _move(greatest.reshape(place.shape), -1, 1), _move(place, -1, 1)

    def backward(self, use: Use) -> Gradients:
        hit = self.spread(use.outputs[1]).eq(self._places(use.emit))
        return [self.overlap_add(hit.select(self.spread(use.dout), 0), use.inputs[0])]

    def _places(self, emit: Emitter) -> Term:
        return emit.iota(math.prod(self.window)).cast(int32).reshape((*self.window, 1))
