"""Schedules that multiply the rate."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from anfold.optim.lr_scheduler._base import LRScheduler, attributes_of
from anfold.optim.optimizer import Optimizer

Lambdas: TypeAlias = Callable[[int], float] | list[Callable[[int], float]]


class _FromFunctions(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Lambdas, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Functions are left out. Of a callable object, its attributes are kept."""
        return super().state_dict() | {"lr_lambdas": list(map(attributes_of, self.lr_lambdas))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state, and keep the functions that this scheduler was made with."""
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"]):
            if attributes:
                vars(function).update(attributes)
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})


class LambdaLR(_FromFunctions):
    """The first rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`."""
        return [rate * function(self.last_epoch) for rate, function in zip(self.base_lrs, self.lr_lambdas)]


class MultiplicativeLR(_FromFunctions):
    """Multiplies the rate by `lr_lambda(epoch)` in every epoch."""

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`."""
        if self._is_initial:
            return self._rates()
        return [rate * function(self.last_epoch) for rate, function in zip(self._rates(), self.lr_lambdas)]


class _Scaling(LRScheduler):
    """Scales the current rate rather than the first, so that it combines with other changes to the rate."""

    def _factor(self, epoch: int) -> float:
        """The rate at `epoch` over the rate before any scheduling."""
        raise NotImplementedError

    def _ratio(self, epoch: int) -> float:
        """The rate at `epoch` over the one before."""
        if epoch == 0:
            return self._factor(0)
        before = self._factor(epoch - 1)
        return self._factor(epoch) / before if before and not self._is_initial else 1.0

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`."""
        return [rate * self._ratio(self.last_epoch) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]


class _Stepwise(_Scaling):
    """A run that resumes at a milestone was saved either after the decay or just before it. Its rates tell which."""

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`."""
        decayed = super().get_lr()
        if not self._is_initial or self.last_epoch <= 0:
            return decayed
        factor = self._factor(self.last_epoch - 1)
        return [
            new if math.isclose(rate, first * factor, rel_tol=1e-6) else rate
            for new, rate, first in zip(decayed, self._rates(), self.base_lrs)
        ]


class StepLR(_Stepwise):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size > 0, f"step_size must be positive, got {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _ratio(self, epoch: int) -> float:
        return self.gamma if epoch and epoch % self.step_size == 0 else 1.0


class MultiStepLR(_Stepwise):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** sum(count for milestone, count in self.milestones.items() if milestone <= epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_Scaling):
    """Multiplies the rate by `gamma` in every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma**epoch

    def _ratio(self, epoch: int) -> float:
        return 1.0 if self._is_initial else self.gamma


class ConstantLR(_Scaling):
    """The rate times `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 < factor <= 1, f"factor must be in (0, 1], got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1.0


class LinearLR(_Scaling):
    """A factor that goes straight from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, f"start_factor must be in (0, 1], got {start_factor}")
        self._require(0 <= end_factor <= 1, f"end_factor must be in [0, 1], got {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.start_factor + (self.end_factor - self.start_factor) * _progress(epoch, self.total_iters)


class PolynomialLR(_Scaling):
    """Falls to zero in `total_iters` epochs, as a power of the share that remains."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return float((1 - _progress(epoch, self.total_iters)) ** self.power)


def _progress(epoch: int, total: int) -> float:
    return min(epoch, total) / total if total else 0.0
