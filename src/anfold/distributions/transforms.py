"""Invertible functions that know how much they stretch space, for `TransformedDistribution`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from anfold._core.functions import api
from anfold._core.functions.api import Size, Tensor
from anfold._core.support.errors import error
from anfold.distributions import constraints
from anfold.distributions.utils import _sum_rightmost
from anfold.nn.functional import logsigmoid

__all__ = ["AffineTransform", "ComposeTransform", "ExpTransform", "SigmoidTransform", "TanhTransform", "Transform"]


class Transform:
    """A function from `domain` to `codomain`. A subclass gives `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1` it remembers its last argument and result, so that inverting that very result is exact.
    """

    bijective: Any = False
    domain: Any
    codomain: Any

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise error(ValueError, type(self).__name__, f"cache_size must be 0 or 1, got {cache_size}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = (None, None)

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        """The function's value at `x`."""
        if not self._cache_size:
            return self._call(x)
        pair = self._cached_x_y = self._cached_x_y if x is self._cached_x_y[0] else (x, self._call(x))
        return pair[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        pair = self._cached_x_y = self._cached_x_y if y is self._cached_x_y[1] else (self._inverse(y), y)
        return pair[0]

    @property
    def inv(self) -> Transform:
        """The inverse function."""
        return _InverseTransform(self)

    @property
    def event_dim(self) -> int:
        """How many of the last axes the function treats as one event."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise error(ValueError, type(self).__name__, "has one event_dim in its domain and another in its codomain")
        return int(self.domain.event_dim)

    @property
    def sign(self) -> Any:
        """1 where a function of single numbers rises, and -1 where it falls."""
        raise error(NotImplementedError, type(self).__name__, "has no sign")

    def with_cache(self, cache_size: int = 1) -> Transform:
        """The same function with this `cache_size`."""
        if cache_size == self._cache_size:
            return self
        new = object.__new__(type(self))
        vars(new).update(vars(self))
        Transform.__init__(new, cache_size)
        return new

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """For each event of `x`, whose image is `y`: the logarithm of the factor by which volumes grow there."""
        raise NotImplementedError

    def forward_shape(self, shape: Sequence[int]) -> Size:
        """The shape of the result, for an argument of `shape`."""
        return Size(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        """The shape of the inverse's result, for an argument of `shape`."""
        return Size(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _InverseTransform(Transform):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self._forward, self.bijective = transform, transform.bijective
        self.domain, self.codomain = transform.codomain, transform.domain

    def _call(self, x: Tensor) -> Tensor:
        return self._forward._inv_call(x)

    @property
    def inv(self) -> Transform:
        return self._forward

    @property
    def sign(self) -> Any:
        return self._forward.sign

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self._forward.with_cache(cache_size).inv

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._forward.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self._forward.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self._forward.forward_shape(shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _InverseTransform) and self._forward == other._forward

    def __repr__(self) -> str:
        return f"{self._forward}.inv"


class ComposeTransform(Transform):
    """The functions in `parts`, one after the other."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [part.with_cache(cache_size) if cache_size else part for part in parts]
        self.bijective = all(part.bijective for part in parts)
        taken = given = 0  # the fewest event axes that give each part as many as it needs
        for part in parts:
            lacking = max(part.domain.event_dim - given, 0)
            taken, given = taken + lacking, given + lacking + part.codomain.event_dim - part.domain.event_dim
        self.domain = constraints._widened(parts[0].domain, taken) if parts else constraints.real
        self.codomain = constraints._widened(parts[-1].codomain, given) if parts else constraints.real

    def __call__(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda value, part: part(value), self.parts, x)

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    @property
    def sign(self) -> Any:
        return math.prod(part.sign for part in self.parts)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self if cache_size == self._cache_size else ComposeTransform(self.parts, cache_size)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms, event_dim = [], self.domain.event_dim
        for count, part in enumerate(self.parts, 1):
            image, spare = y if count == len(self.parts) else part(x), event_dim - part.domain.event_dim
            terms.append(_sum_rightmost(part.log_abs_det_jacobian(x, image), spare))
            x, event_dim = image, part.codomain.event_dim + spare
        return functools.reduce(operator.add, terms) if terms else api.zeros_like(x)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return functools.reduce(lambda found, part: part.forward_shape(found), self.parts, Size(shape))

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return functools.reduce(lambda found, part: part.inverse_shape(found), reversed(self.parts), Size(shape))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComposeTransform) and self.parts == other.parts

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"


class AffineTransform(Transform):
    """`loc + scale * x`, which treats the last `event_dim` axes as one event."""

    bijective = True

    def __init__(self, loc: Tensor | float, scale: Tensor | float, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = constraints._widened(constraints.real, event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    @property
    def sign(self) -> Any:
        return self.scale.sign() if isinstance(self.scale, Tensor) else (self.scale > 0) - (self.scale < 0)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale if isinstance(self.scale, Tensor) else x.new_full((), self.scale)
        return _sum_rightmost(scale.abs().log().expand(self.forward_shape(x.shape)), self.event_dim)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return api.broadcast_shapes(shape, *[x.shape for x in (self.loc, self.scale) if isinstance(x, Tensor)])

    inverse_shape = forward_shape

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AffineTransform):
            return False
        pairs = ((self.loc, other.loc), (self.scale, other.scale))
        return all(a is b or bool(same.all() if isinstance(same := a == b, Tensor) else same) for a, b in pairs)


class _Rising(Transform):
    """A rising function of one real number, without parameters."""

    bijective = True
    domain = constraints.real
    sign = 1

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and (other is self or type(self).__module__ == __name__)


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    """`sigmoid(x)`, kept clear of 0 and 1 so that it can be inverted."""

    codomain = constraints.unit_interval

    def _inside(self, y: Tensor) -> Tensor:
        limits = api.finfo(y.dtype)
        return y.clamp(limits.tiny, 1 - limits.eps)

    def _call(self, x: Tensor) -> Tensor:
        return self._inside(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return self._inside(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class TanhTransform(_Rising):
    """`tanh(x)`. It rounds to 1 or -1 for a large x, so use `cache_size=1` to score its own samples."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (math.log(2) - x + logsigmoid(2 * x)) * 2  # log(1 - y * y), but finite where y has rounded to 1
