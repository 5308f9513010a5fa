"""Schedulers made of others."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from anfold.optim.lr_scheduler._base import LRScheduler
from anfold.optim.lr_scheduler._plateau import ReduceLROnPlateau
from anfold.optim.optimizer import Optimizer


class _Combination(LRScheduler):
    def _adopt(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        self._require(len(schedulers) > 0, "needs at least one scheduler")
        self._attach(optimizer or schedulers[0].optimizer)
        for scheduler in schedulers:
            self._require(not isinstance(scheduler, ReduceLROnPlateau), "cannot pass a metric to ReduceLROnPlateau")
            self._require(scheduler.optimizer is self.optimizer, "all schedulers must belong to the same optimizer")
            self._rates_found += scheduler._rates_found
        self._schedulers = list(schedulers)

    def state_dict(self) -> dict[str, Any]:
        """Its own attributes, and the state of each of its schedulers."""
        return super().state_dict() | {"_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state, which must be of as many schedulers."""
        states = state_dict["_schedulers"]
        self._require(len(states) == len(self._schedulers), f"the state is of {len(states)} schedulers")
        for scheduler, state in zip(self._schedulers, states):
            scheduler._rates_found = ()  # only the whole knows which rates are current
            scheduler.load_state_dict(state)
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})

    def _rewind(self) -> None:
        for scheduler in self._schedulers:
            scheduler._rewind()

    def _jump_to(self, epoch: int) -> None:
        """Only ever to the start, when an enclosing sequence hands over."""
        self._set_rates(group["initial_lr"] for group in self.optimizer.param_groups)
        self._initial_step()


class SequentialLR(_Combination):
    """Hands over from one of `schedulers` to the next at each epoch in `milestones`."""

    def __init__(
        self, optimizer: Optimizer, schedulers: list[LRScheduler], milestones: list[int], last_epoch: int = -1
    ) -> None:
        self._adopt(schedulers, optimizer)
        wanted = len(schedulers) - 1
        self._require(len(milestones) == wanted, f"expected {wanted} milestones, got {len(milestones)}")
        self._milestones, self.last_epoch = list(milestones), 0
        self._rewind()
        self._jump_to(0)
        for _ in range(last_epoch + 1):
            self.step()

    def step(self) -> None:  # type: ignore[override]
        """Step the scheduler whose turn it is."""
        self.last_epoch += 1
        turn = bisect.bisect_right(self._milestones, self.last_epoch)
        if turn and self._milestones[turn - 1] == self.last_epoch:
            self._schedulers[turn]._jump_to(0)
        else:
            self._schedulers[turn].step()
        self._last_lr = self._rates()

    def _restore_rates(self) -> None:
        self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]._restore_rates()

    def _initial_step(self) -> None:
        self._schedulers[bisect.bisect_right(self._milestones, 0)]._initial_step()
        self._last_lr = self._rates()


class ChainedScheduler(_Combination):
    """Steps all of its schedulers, in order."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._adopt(schedulers, optimizer)

    def step(self) -> None:  # type: ignore[override]
        """Step each scheduler."""
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()

    def _restore_rates(self) -> None:
        for scheduler in self._schedulers:
            scheduler._restore_rates()

    def _initial_step(self) -> None:
        for scheduler in self._schedulers:
            scheduler._initial_step()
        self._last_lr = self._rates()
