"""Means and variances that do not cancel, and the normalisations built on them."""

from collections.abc import Sequence

from anfold._core.ir.dtypes import widened
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.layout import Ints
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.movement import Dense


class Moments(Composite):
    """The mean and the biased variance over `axes`, which stay with extent one, in at least float32."""

    axes: Ints

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        dtype, shape = inputs[0]
        return (TensorType(widened(dtype), tuple(1 if a in self.axes else n for a, n in enumerate(shape))),) * 2

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        # The second pass measures the rounding error of the first, so a constant has exactly its value as its mean.
        x = inputs[0].widen()
        return self.about(x, x.mean(self.axes, keep=True))

    def about(self, x: Term, rough: Term) -> Sequence[Term]:
        """The results, from the distances to a value that lies near the mean."""
        offset = x - rough
        error = offset.mean(self.axes, keep=True)
        variance = (offset * offset).mean(self.axes, keep=True) - error * error
        return error.ne(error).select(rough, rough + error), (variance < 0).select(0, variance)

    def backward(self, use: Use) -> Gradients:
        x, mean, (dmean, dvariance) = use.inputs[0], use.outputs[0], use.douts
        count = x.count(self.axes)
        return [((x.widen() - mean) * (dvariance * 2 / count) + dmean / count).broadcast(x.shape).cast(x.dtype)]


def moments_in_stages(x: Term, first: Ints, second: Ints) -> tuple[Term, Term]:
    """The moments over both sets of axes, by merging those of the equal-sized parts that `first` spans."""
    means, variances = x.emit.apply(Moments(first), [x])
    mean, between = x.emit.apply(Moments(second), [means])
    return mean, variances.mean(second, keep=True) + between


class Normalize(Composite):
    """`(x, weight, bias, eps)` gives `(x - mean) / sqrt(variance + eps) * weight + bias`, the mean and the variance.

    The moments are over `axes` and keep them. Weight and bias broadcast against `x`, and may be 0-d constants.
    """

    axes: Ints

    def moments(self, x: Term) -> Sequence[Term]:
        return x.emit.apply(Moments(self.axes), [x])

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[0], *Moments(self.axes).infer(inputs, sizes)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return self.from_moments(inputs, *self.moments(inputs[0]))

    def from_moments(self, inputs: Sequence[Term], mean: Term, variance: Term) -> Sequence[Term]:
        """The results, given the moments of `x`."""
        spread = [self.spread(moment, inputs[0]) for moment in (mean, variance)]
        return mean.emit(Standardize(), *inputs, *spread), mean, variance

    def backward(self, use: Use) -> Gradients:
        x, weight, bias, eps = use.inputs
        (_, mean, variance), (dout, dmean, dvariance) = use.outputs[:3], use.douts[:3]
        dout, gain = dout.widen(), weight.cast(mean.dtype)
        centred, scale = x.widen() - self.spread(mean, x), 1 / (variance + eps.cast(mean.dtype)).sqrt()
        # Axes along which the weight is constant are summed first: the sums then serve all three gradients.
        inner = self.uniform_axes(x.rank)
        plain, weighted = dout.sum(inner, keep=True), (dout * centred).sum(inner, keep=True)
        rest = [axis for axis in self.axes if axis not in inner]
        shift = dmean - (plain * gain).sum(rest, keep=True) * scale
        slope = dvariance * 2 - (weighted * gain).sum(rest, keep=True) * (scale * scale * scale)
        shift, slope = self.per_value(use, shift, slope)
        dx = dout * (gain * scale) + centred * self.spread(slope, x) + self.spread(shift, x)
        dweight, dbias = (weighted * scale).sum_to(weight.shape), plain.sum_to(bias.shape)
        return dx.broadcast(x.shape).cast(x.dtype), dweight.cast(weight.dtype), dbias.cast(bias.dtype), None

    def per_value(self, use: Use, *sums: Term) -> Sequence[Term]:
        """Share backward's sums out among the values that the moments are over."""
        return [total / use.inputs[0].count(self.axes) for total in sums]

    def uniform_axes(self, rank: int) -> Ints:
        """Those of `axes` along which weight and bias never vary."""
        return ()

    def spread(self, statistic: Term, x: Term) -> Term:
        """A value for each set of moments, in the form in which it best broadcasts against `x`."""
        return statistic


class LayerNorm(Normalize):
    pass


class BatchNorm(Normalize):
    """Training-mode batch norm: `axes` are all but axis one, and weight and bias are [channels, 1...]."""

    def uniform_axes(self, rank: int) -> Ints:
        return self.axes


class InstanceNorm(Normalize):
    """`axes` are those from two on, so each sample has its own moments. Weight and bias are [channels, 1...]."""

    def uniform_axes(self, rank: int) -> Ints:
        return self.axes


class GroupNorm(Normalize):
    """On [batch, groups, channels of a group, space...], with `axes` from two on and a weight for each channel."""

    def uniform_axes(self, rank: int) -> Ints:
        return self.axes[1:]

    def moments(self, x: Term) -> Sequence[Term]:
        # By channel first, which suits any order of the axes in memory.
        return moments_in_stages(x, self.axes[1:], self.axes[:1])

    def spread(self, statistic: Term, x: Term) -> Term:
        # With a value for each channel, loops over all of `x` need no boundary between groups.
        return x.emit(Dense(), statistic.broadcast((*x.shape[:3], *statistic.shape[3:])))


class Standardize(Composite):
    """`(x, weight, bias, eps, mean, variance)`: normalisation by given moments, as in evaluation-mode batch norm.

    The gradient of `x` needs nothing of its size.
    """

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, weight, bias, eps, mean, variance = (term.cast(widened(inputs[0].dtype)) for term in inputs)
        return [((x - mean) * (1 / (variance + eps).sqrt() * weight) + bias).cast(inputs[0].dtype)]


class RmsNorm(Composite):
    """`(x, weight, eps)`: divides by the root mean square over the last `count` axes."""

    count: int

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, weight, eps = (term.widen() for term in inputs)
        square = (x * x).mean(range(x.rank - self.count, x.rank), keep=True)
        return [(x * (1 / (square + eps).sqrt()) * weight).cast(inputs[0].dtype)]
