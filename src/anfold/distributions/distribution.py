"""What every distribution has: its shapes, its interface and the checks of its arguments."""

from collections.abc import Sequence
from typing import Any, Self

from anfold._core.functions.api import Size, Tensor
from anfold._core.ir.extents import broadcast_shapes
from anfold._core.ops.primitives.logic import Require
from anfold._core.support.errors import error
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.grad_modes import no_grad
from anfold._core.tensor.public import public
from anfold.distributions.constraints import Constraint
from anfold.distributions.utils import lazy_property

__all__ = ["Distribution"]


class _ConstraintError(ValueError):
    """A parameter or a sample is outside its set."""


@public
def _require(holds: Tensor, caller: str, message: str, x: Tensor | None = None) -> Tensor:
    """`x`, after a check inside the program. Reading `holds` instead would cut a jitted step in two."""
    check = Require(_ConstraintError, caller, message.replace("{", "(").replace("}", ")"))
    return apply(check, holds if x is None else x, holds)


class Distribution:
    """A batch of `batch_shape` distributions, over events of `event_shape`.

    Samples have the shape `sample_shape + batch_shape + event_shape`. A subclass names the set of each parameter in
    `arg_constraints`, and that of its samples in `support`. Anything outside them raises ValueError, unless
    `validate_args` is False.
    """

    has_rsample: Any = False
    has_enumerate_support: Any = False
    arg_constraints: Any = {}
    support: Any = None
    _validate_args = __debug__

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            for name, value in self._given_parameters().items():
                constraint = self.arg_constraints[name]
                _require(constraint.check(value), type(self).__name__, f"expected {name} to satisfy {constraint}")

    def _given_parameters(self) -> dict[str, Tensor]:
        """The parameters, apart from those that would have to be derived from others first."""
        lazy = {name for name in self.arg_constraints if isinstance(getattr(type(self), name, None), lazy_property)}
        return {name: getattr(self, name) for name in self.arg_constraints if name in vars(self) or name not in lazy}

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Choose whether distributions that are not given `validate_args` check their arguments."""
        if value not in (True, False):
            raise error(ValueError, "set_default_validate_args", f"expected True or False, got {value!r}")
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Size:
        """The axes along which the parameters differ."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one distribution of the batch."""
        return self._event_shape

    def _lacks(self, what: str) -> NotImplementedError:
        return error(NotImplementedError, type(self).__name__, f"has no {what}")

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        """The same distribution with its batch broadcast to `batch_shape`. A subclass may pass its new `_instance`."""
        raise self._lacks("expand")

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value, or NaN where there is no single one."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element of an event."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The root of the variance."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw `sample_shape` events from each distribution of the batch. They carry no gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """`sample`, as a differentiable function of the parameters. It exists where `has_rsample` is true."""
        raise self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the probability, of each event in `value`."""
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a sample that is at most `value`."""
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The quantiles at the probabilities in `value`."""
        raise self._lacks("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible event along a new first axis. Without `expand`, the batch axes have size one."""
        raise self._lacks("enumerate_support")

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _enumerated(self, events: Tensor, expand: bool) -> Tensor:
        events = events.reshape(len(events), *[1] * len(self._batch_shape), *self._event_shape)
        return events.expand(self._extended_shape([len(events)])) if expand else events

    def _for_sampler(self, name: str, constraint: Constraint) -> Tensor:
        """A parameter for a sampler that checks it too. A program may run checks in any order, so ours must feed it."""
        x: Tensor = getattr(self, name).detach()
        message = f"expected {name} to satisfy {constraint}"
        return _require(constraint.check(x), type(self).__name__, message, x) if self._validate_args else x

    def _check_sample(self, value: Tensor) -> None:
        if self._validate_args:
            self._validate_sample(value)

    def _validate_sample(self, value: Tensor) -> None:
        name, shape, support = type(self).__name__, self._extended_shape(), self.support
        if not isinstance(value, Tensor):
            raise error(ValueError, name, f"the value must be a tensor, got {type(value).__name__}")
        events = value.shape[max(value.ndim - len(self._event_shape), 0) :]
        if events != self._event_shape or broadcast_shapes(value.shape, shape) is None:
            wanted = f"a batch of {list(self._batch_shape)} with events of {list(self._event_shape)}"
            raise error(ValueError, name, f"a value of {list(value.shape)} does not fit {wanted}")
        if support is not None:
            _require(support.check(value), name, f"expected the value to be within the support, {support}")

    def _get_checked_instance(self, cls: type, _instance: Self | None = None) -> Self:
        """The object for `cls.expand` to fill in, which cannot know what a subclass's constructor adds."""
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            raise self._lacks(f"expand of its own, which a subclass of {cls.__name__} with its own __init__ needs")
        return object.__new__(type(self)) if _instance is None else _instance

    def _reshaped(self, new: Self, batch_shape: Sequence[int]) -> Self:
        """How `expand` ends."""
        new._batch_shape, new._event_shape = Size(batch_shape), self._event_shape
        new._validate_args = self._validate_args
        return new

    def __repr__(self) -> str:
        held = {name: value for name, value in self._given_parameters().items() if name in vars(self)}
        shown = (f"{name}: {x.item() if x.numel() == 1 else x.shape}" for name, x in held.items())
        return f"{type(self).__name__}({', '.join(shown)})"


class _Parametric(Distribution):
    """A distribution that holds nothing but the parameters in `arg_constraints`."""

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))
        new = self._get_checked_instance(ours, _instance)
        for name, value in self._given_parameters().items():
            setattr(new, name, value.expand((*batch_shape, *value.shape[len(self._batch_shape) :])))
        return self._reshaped(new, batch_shape)
