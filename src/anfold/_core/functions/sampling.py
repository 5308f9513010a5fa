"""Random tensors. Every argument is checked before the generator moves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, Unpack

import numpy as np

from anfold._core.functions.creation import Options, created, like
from anfold._core.functions.generators import Generator, draw
from anfold._core.ir.dtypes import DType, Kind, extremes, float16, float32, float64, int64, widened
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.races import CheckedWeights, Speeds, Winner
from anfold._core.ops.primitives.indexing import Bisect
from anfold._core.ops.primitives.logic import Require
from anfold._core.ops.primitives.random import PRECISION, Draw, Normal, RandomBits, Uniform
from anfold._core.ops.primitives.reductions import Argsort
from anfold._core.runtime.device import Device
from anfold._core.tensor.arguments import Dims, check_floating, check_rank, integer, joint_shape, refuse, shape_of
from anfold._core.tensor.building import BadElementError, require, stretched
from anfold._core.tensor.devices import MemoryFormat, arranged, resolve_device
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, convert, defaults, result_dtype
from anfold._core.tensor.public import public

__all__ = [
    "bernoulli", "multinomial", "normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "randperm",
]  # fmt: skip

LOW_63_BITS = 2**63 - 1
LARGEST_HALF = 65504
CHECKED_WEIGHTS = CheckedWeights(
    Require(BadElementError, "multinomial", "weights must be finite and not negative, with a positive sum in each row")
)

Source: TypeAlias = Callable[[Draw, Ints], Tensor]


def _source(generator: Generator | None, device: Device) -> Source:
    return lambda op, shape: draw(op, shape, generator, device)


def _source_for(generator: Generator | None, options: Options) -> Source:
    return _source(generator, resolve_device(options.get("device")))


def _floats(kind: type[Uniform | Normal], shape: Ints, source: Source) -> Callable[[DType], Tensor]:
    def make(dtype: DType) -> Tensor:
        if not dtype.is_floating_point:
            raise refuse(f"expected a floating-point dtype, got {dtype.name}", NotImplementedError)
        return source(kind(dtype), shape)

    return make


def _integers(low: int, high: int, shape: Ints, source: Source) -> Callable[[DType], Tensor]:
    low, high = integer(low, "low"), integer(high, "high")

    def make(dtype: DType) -> Tensor:
        least, most = _whole_numbers(dtype) if dtype.kind is not Kind.FLOAT else extremes(int64)
        if dtype is float16:  # the only float whose range is less than that of int64
            least, most = -LARGEST_HALF, LARGEST_HALF
        if not least <= low < high <= most + 1:
            raise refuse(f"expected low < high, both within the range of {dtype.name}, got {low} and {high}")
        span, exact = high - low, _whole_numbers(dtype)
        limits = None if exact[0] <= low and high - 1 <= exact[1] else _limits(low, high, dtype)
        if limits and limits[0] > limits[1]:
            raise refuse(f"{dtype.name} has no number from {low} to below {high}")
        # Taking a remainder favours small numbers by span / 2**63, so a wide span is scaled from the top bits instead.
        bits = source(RandomBits(int64), shape)
        offsets = (bits & LOW_63_BITS).fmod(span) if span < 2**31 else _high_product(bits, span)
        numbers = convert(offsets + low if low else offsets, dtype)
        return numbers.clamp(*limits) if limits else numbers

    return make


def _limits(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the greatest number of a floating dtype in [low, high), out of which rounding may carry a draw."""
    with np.errstate(over="ignore"):
        ends = np.array([low, high], np.float64).astype(dtype.numpy)
        inner = np.nextafter(ends, np.array([math.inf, -math.inf], dtype.numpy))
    least = float(ends[0] if float(ends[0]) >= low else inner[0])
    greatest = float(ends[1] if float(ends[1]) < high else inner[1])
    return least, greatest


def _high_product(bits: Tensor, span: int) -> Tensor:
    """The upper half of the unsigned 128-bit product, as int64."""
    if span == 2**64:
        return bits
    half = 2**32 - 1

    def upper(x: Tensor) -> Tensor:
        return (x >> 32) & half

    middle = upper(bits) * (span & half) + upper((bits & half) * (span & half))
    return upper(bits) * (span >> 32) + upper(middle) + upper((bits & half) * (span >> 32) + (middle & half))


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """The range in which `dtype` holds every whole number."""
    low, high = (-(2 ** PRECISION[dtype]), 2 ** PRECISION[dtype]) if dtype.is_floating_point else extremes(dtype)
    return int(low), int(high)


@public
def rand(*size: Dims, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of the shape `size`, drawn evenly from [0, 1) by `generator`, or else by the device's default one."""
    return created(_floats(Uniform, shape_of(size), _source_for(generator, options)), defaults.dtype, **options)


@public
def randn(*size: Dims, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of the shape `size`, drawn from the standard normal distribution by `generator` or the default one."""
    return created(_floats(Normal, shape_of(size), _source_for(generator, options)), defaults.dtype, **options)


@public
def randint(
    low: int = 0, high: Any = None, size: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Whole numbers drawn evenly from [`low`, `high`), as `randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, tuple | list):
        raise refuse(f"size must be a tuple of ints, got {type(size).__name__}", TypeError)
    return created(_integers(low, high, shape_of(size), _source_for(generator, options)), int64, **options)


def _like(x: Tensor, make: Callable[[DType], Tensor], format: MemoryFormat | None, options: Options) -> Tensor:
    arranged(Tensor._alias(x), format, x)  # a format that does not fit must fail before the draw
    return arranged(created(make, x._dtype, **like(x, options)), format, x)


@public
def rand_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    memory_format: MemoryFormat | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`rand` with the shape of `input`, and by default its dtype, device and order of strides."""
    source = _source_for(generator, like(input, options))
    return _like(input, _floats(Uniform, input._shape, source), memory_format, options)


@public
def randn_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    memory_format: MemoryFormat | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`randn` with the shape of `input`, and by default its dtype, device and order of strides."""
    source = _source_for(generator, like(input, options))
    return _like(input, _floats(Normal, input._shape, source), memory_format, options)


@public
def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    memory_format: MemoryFormat | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`randint` in [`low`, `high`) with the shape of `input`, and by default its dtype. A lone bound is `high`."""
    source = _source_for(generator, like(input, options))
    make = _integers(*((0, low) if high is None else (low, high)), input._shape, source)
    return _like(input, make, memory_format, options)


@public
def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The numbers from 0 to `n - 1` in a random order, by default as int64."""
    shape = shape_of([n])

    def make(dtype: DType) -> Tensor:
        if shape[0] - 1 > _whole_numbers(dtype)[1]:
            raise refuse(f"{dtype.name} cannot hold every number below {n}")
        return convert(apply(Argsort(False), _source_for(generator, options)(RandomBits(int64), shape)), dtype)

    return created(make, int64, **options)


def _gaussian(mean: Operand, std: Operand, shape: Ints, dtype: DType, source: Source) -> Tensor:
    if isinstance(std, Tensor):
        std = require(std, std >= 0, "normal", "expects all elements of std >= 0")
    elif isinstance(std, int | float) and not std >= 0:
        raise refuse(f"expects std >= 0, got {std}")
    result_dtype((mean, std))
    return convert(_floats(Normal, shape, source)(widened(dtype)) * std + mean, dtype)


@public
def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal numbers in the shape that `mean` and `std` broadcast to, or of `size` if both are numbers."""
    mean, std = (Tensor._alias(each) if isinstance(each, Tensor) else each for each in (mean, std))
    shapes = [each._shape for each in (mean, std) if isinstance(each, Tensor)]
    if bool(shapes) == (size is not None):
        raise refuse("expected either a tensor for mean or std, or two numbers and a size", TypeError)
    for each in (mean, std):
        options = like(each, options) if isinstance(each, Tensor) else options
    shape = joint_shape(*shapes) if shapes else shape_of(size)
    default = result_dtype((mean, std), floats=not shapes)
    source = _source_for(generator, options)
    return created(lambda dtype: _gaussian(mean, std, shape, dtype, source), default, **options)


def _trials(p: Operand, shape: Ints, source: Source) -> Tensor:
    if isinstance(p, Tensor):
        check_floating(p)
        p = stretched(Tensor._alias(p), shape)
        p = require(p, (p >= 0) & (p <= 1), "bernoulli", "expects every probability to be between 0 and 1")
    elif isinstance(p, int | float) and not 0 <= p <= 1:
        raise refuse(f"expects p to be between 0 and 1, got {p}")
    return source(Uniform(float64 if result_dtype([p]) is float64 else float32), shape) < p


@public
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """Ones and zeros like `input`. Each is 1 with the probability that `input` has there, or `p` if given."""
    return convert(_trials(input if p is None else p, input._shape, _source(generator, input._device)), input._dtype)


@public
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """`num_samples` indices from each row of `input`, drawn in proportion to its weights, which need not sum to 1.

    Without `replacement`, no index is drawn twice from a row.
    """
    check_floating(input)
    check_rank(input, 1, 2)
    count, categories = integer(num_samples, "num_samples"), input._shape[-1]
    if count <= 0 or not categories or (count > categories and not replacement):
        raise refuse(f"cannot draw {count} samples from {categories} categories with replacement={replacement}")
    weights = apply(CHECKED_WEIGHTS, input)
    source = _source(generator, input._device)
    if replacement and count > 1:
        edges = weights.cumsum(-1)
        points = (1 - source(Uniform(float64), (*input._shape[:-1], count))) * edges[..., -1:]
        return apply(Bisect(False), edges, points)
    uniform = source(Uniform(float64), input._shape)
    if count == 1:
        return apply(Winner(), weights, uniform)
    return apply(Argsort(True), apply(Speeds(), weights, uniform), sizes=(0, count))


def _exponential(shape: Ints, source: Source) -> Tensor:
    """Positive numbers with rate one, as float64."""
    return -source(Uniform(float64), shape).clamp_min(2.0**-54).log()


def _redrawn(x: Tensor, make: Callable[[DType], Tensor]) -> Tensor:
    x._check_writable("anfold")
    return x.copy_(make(x._dtype))


@public
def uniform_(
    input: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None, **bounds: float
) -> Tensor:
    """Fill from the interval [a, b), whose ends may also be given as `from` and `to`."""
    low, high = bounds.pop("from", a), bounds.pop("to", b)
    if bounds:
        raise refuse(f"got an unexpected keyword argument {next(iter(bounds))!r}", TypeError)
    if not -math.inf < low <= high < math.inf:
        raise refuse(f"expected finite bounds with from <= to, got {low} and {high}")

    def make(dtype: DType) -> Tensor:
        fractions = _floats(Uniform, input._shape, _source(generator, input._device))(widened(dtype))
        numbers, (least, greatest) = fractions * (high - low) + low, _limits(low, high, dtype)
        return convert(numbers.clamp(least, greatest) if least <= greatest else numbers, dtype)

    return _redrawn(input, make)


@public
def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with normal numbers of this `mean` and standard deviation `std`."""
    return _redrawn(input, lambda dtype: _gaussian(mean, std, input._shape, dtype, _source(generator, input._device)))


@public
def log_normal_(input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with `exp` of normal numbers of this `mean` and standard deviation `std`."""
    source = _source(generator, input._device)
    return _redrawn(input, lambda dtype: _gaussian(mean, std, input._shape, widened(dtype), source).exp())


@public
def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones and zeros, each 1 with the probability `p`, a number or a tensor that broadcasts."""
    return _redrawn(input, lambda dtype: _trials(p, input._shape, _source(generator, input._device)))


@public
def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill from the exponential distribution of the rate `lambd`, whose mean is `1 / lambd`."""
    check_floating(input)
    if not lambd > 0:
        raise refuse(f"expects lambd > 0, got {lambd}")
    return _redrawn(input, lambda dtype: _exponential(input._shape, _source(generator, input._device)) / lambd)


def _random(
    input: Tensor, low: int | None = None, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """`random_()`, `random_(to)` or `random_(from, to)`: fill with whole numbers, by default all that fit."""
    end = _whole_numbers(input._dtype)[1] + 1 if to is None else to
    return _redrawn(input, _integers(low or 0, end, input._shape, _source(generator, input._device)))


@functools.wraps(_random)
def _lone_bound_is_upper(input: Tensor, *bounds: int | None, **options: Any) -> Tensor:
    if len(bounds) + ("low" in options) == 1 and "to" not in options:
        bounds = (0, *bounds) if bounds else (0, options.pop("low"))
    return _random(input, *bounds, **options)


random_ = public(_lone_bound_is_upper, "random_")
