"""Schedules that move between two rates along a cosine."""

import itertools
import math
from typing import Any, Literal

from anfold.optim.lr_scheduler._base import LRScheduler
from anfold.optim.optimizer import Optimizer


def _fall(progress: float) -> float:
    """Half a cosine wave, from 1 at the start to 0 at the end."""
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Falls to `eta_min` in `T_max` epochs along half a cosine wave (Loshchilov and Hutter 2017)."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._require(T_max > 0, f"T_max must be positive, got {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Builds on the current rates, so that it combines with other changes to them."""
        if self._is_initial:
            return self._rates()
        before, now = _fall((self.last_epoch - 1) / self.T_max), _fall(self.last_epoch / self.T_max)
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # at the bottom there is nothing to scale
            return [rate + (first - self.eta_min) * now for rate, first in zip(self._rates(), self.base_lrs)]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [self.eta_min + (rate - self.eta_min) * _fall(self.last_epoch / self.T_max) for rate in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Falls along a cosine and starts again. The first period has `T_0` epochs, the next `T_mult` times as many."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            self._require(isinstance(value, int) and value > 0, f"{name} must be a positive integer, got {value}")
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [self.eta_min + (rate - self.eta_min) * _fall(self.T_cur / self.T_i) for rate in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Set the rates of the next epoch, or of the one given, which may be a fraction."""
        self._refuse_in_trace()
        if epoch is None:
            epoch, place, period = self.last_epoch + 1, self.T_cur + 1, self.T_i
        else:
            self._require(epoch >= 0, f"epoch must not be negative, got {epoch}")
            place, period = epoch, self.T_0
        while place >= period:
            place, period = place % period if self.T_mult == 1 else place - period, period * self.T_mult
        self.last_epoch, self.T_cur, self.T_i = math.floor(epoch), place, period
        self._set_rates(self.get_lr())

    def _rewind(self) -> None:
        super()._rewind()
        self.T_cur -= 1

    def _jump_to(self, epoch: int) -> None:
        self.step(epoch)


class OneCycleLR(LRScheduler):
    """Rises to `max_lr` and falls far below its start, with momentum moving the other way (Smith and Topin 2019)."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | list[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.85,
        max_momentum: float | list[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        counts = [epochs, steps_per_epoch] if total_steps is None else [total_steps]
        valid = all(isinstance(count, int) and count > 0 for count in counts)
        self._require(valid, "give total_steps, or both epochs and steps_per_epoch, as positive integers")
        self._require(0 <= pct_start <= 1, f"pct_start must be in [0, 1], got {pct_start}")
        self._require(anneal_strategy in ("cos", "linear"), f"unknown anneal_strategy {anneal_strategy!r}")
        self.use_beta1 = "betas" in optimizer.defaults
        has_momentum = self.use_beta1 or "momentum" in optimizer.defaults
        self._require(has_momentum or not cycle_momentum, "cycle_momentum needs an optimizer with momentum or betas")
        self.total_steps = math.prod(count or 0 for count in counts)
        self.cycle_momentum, self._anneal_func_type = cycle_momentum, anneal_strategy
        self._schedule_phases = _phases(self.total_steps, pct_start, three_phase)
        given = {"max_lr": max_lr}
        if cycle_momentum:
            given |= {"max_momentum": max_momentum, "base_momentum": base_momentum}
        columns = {name: self._per_group(name, value) for name, value in given.items()}
        for number, group in enumerate(optimizer.param_groups if last_epoch == -1 else []):
            group.update({name: column[number] for name, column in columns.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Sets the momentum too."""
        self._require(self.last_epoch <= self.total_steps, f"stepped more than its total_steps of {self.total_steps}")
        start = 0.0
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        progress = (self.last_epoch - start) / (phase["end_step"] - start) if phase["end_step"] != start else 1.0
        left = _fall(progress) if self._anneal_func_type == "cos" else 1 - progress

        def between(group: dict[str, Any], what: str) -> float:
            first, last = group[phase[f"start_{what}"]], group[phase[f"end_{what}"]]
            return float(last + (first - last) * left)

        for group in self.optimizer.param_groups if self.cycle_momentum else []:
            if self.use_beta1:
                group["betas"] = (between(group, "momentum"), *group["betas"][1:])
            else:
                group["momentum"] = between(group, "momentum")
        return [between(group, "lr") for group in self.optimizer.param_groups]


def _phases(steps: int, rising_share: float, three_phase: bool) -> list[dict[str, Any]]:
    """Each phase's last step, and the keys of the group's settings that it moves between."""
    top = rising_share * steps - 1
    corners = [(0.0, "initial_lr", "max_momentum"), (top, "max_lr", "base_momentum")]
    corners += [(2 * top, "initial_lr", "max_momentum")] * three_phase + [(steps - 1, "min_lr", "max_momentum")]
    return [
        dict(end_step=end[0], start_lr=start[1], end_lr=end[1], start_momentum=start[2], end_momentum=end[2])
        for start, end in itertools.pairwise(corners)
    ]
