"""Schedules that move between two rates, along a cosine or a straight line."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from anfold.optim.lr_scheduler._base import LRScheduler, attributes_of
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
        """The rate of each group at `T_cur` in the current period."""
        return [self.eta_min + (rate - self.eta_min) * _fall(self.T_cur / self.T_i) for rate in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Set the rates of the next epoch, or of the one given, which may be a fraction."""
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
        self.T_cur, self.T_i = -1, self.T_0

    def _jump_to(self, epoch: int) -> None:
        self.step(epoch)


class _WithMomentum(LRScheduler):
    """A schedule whose `get_lr` depends on the epoch alone, and sets the momentum, or the first beta, too."""

    def _choose_momentum(self, cycle_momentum: bool) -> None:
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in self.optimizer.defaults
        has_momentum = self.use_beta1 or "momentum" in self.optimizer.defaults
        self._require(has_momentum or not cycle_momentum, "cycle_momentum needs an optimizer with momentum or betas")

    def _set_momentum(self, group: dict[str, Any], momentum: float) -> None:
        if self.use_beta1:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum

    def _restore_rates(self) -> None:
        self._set_rates(self.get_lr())


class CyclicLR(_WithMomentum):
    """Goes from `base_lr` to `max_lr` in `step_size_up` steps and back in `step_size_down`, in cycles (Smith 2017).

    The height stays with `mode="triangular"`, halves in each cycle with `"triangular2"`, and is multiplied by `gamma`
    in each step with `"exp_range"`. Or else `scale_fn` gives its factor, from the number of the cycle or, if
    `scale_mode` is `"iterations"`, of the step. With `cycle_momentum`, momentum moves the other way, from
    `max_momentum` towards `base_momentum`. Rates and momenta are one number, or one for each group.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | list[float],
        max_lr: float | list[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: Literal["cycle", "iterations"] = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.8,
        max_momentum: float | list[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        down = step_size_up if step_size_down is None else step_size_down
        self._require(step_size_up > 0 and down >= 0, f"cannot rise in {step_size_up} steps and fall in {down}")
        self._require(scale_mode in ("cycle", "iterations"), f"unknown scale_mode {scale_mode!r}")
        if scale_fn is None:
            self._require(mode in ("triangular", "triangular2", "exp_range"), f"unknown mode {mode!r}")
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self._choose_momentum(cycle_momentum)
        self.mode, self.gamma, self.scale_mode, self._scale_fn_custom = mode, gamma, scale_mode, scale_fn
        self.total_size = float(step_size_up + down)
        self.step_ratio = step_size_up / self.total_size
        floors, self.max_lrs = self._per_group("base_lr", base_lr), self._per_group("max_lr", max_lr)
        if cycle_momentum:
            self.base_momentums = self._per_group("base_momentum", base_momentum)
            self.max_momentums = self._per_group("max_momentum", max_momentum)
        if last_epoch == -1:
            self._set_rates(floors)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = floors  # another scheduler may have set `initial_lr`
        self._restore_rates()

    def scale_fn(self, x: float) -> float:
        """The factor of the height in cycle, or at step, number `x`."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "exp_range":
            return float(self.gamma**x)
        return float(0.5 ** (x - 1)) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`. It sets the momentum too."""
        finished, steps = divmod(self.last_epoch, self.total_size)
        progress = steps / self.total_size
        height = progress / self.step_ratio if progress <= self.step_ratio else (1 - progress) / (1 - self.step_ratio)
        height *= self.scale_fn(int(finished) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            for group, low, high in zip(self.optimizer.param_groups, self.base_momentums, self.max_momentums):
                self._set_momentum(group, high - (high - low) * height)
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> dict[str, Any]:
        """A function given as `scale_fn` is left out. Of a callable object, its attributes are kept."""
        return super().state_dict() | {"_scale_fn_custom": attributes_of(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state, and keep the `scale_fn` that this scheduler was made with."""
        if attributes := state_dict["_scale_fn_custom"]:
            vars(self._scale_fn_custom).update(attributes)
        super().load_state_dict({**state_dict, "_scale_fn_custom": self._scale_fn_custom})


class OneCycleLR(_WithMomentum):
    """Rises to `max_lr` and falls far below its start, with momentum moving the other way (Smith and Topin 2019).

    The cycle has `total_steps`, or `epochs` times `steps_per_epoch`, and the share `pct_start` of them rise. The rate
    starts at `max_lr / div_factor`, and ends at that over `final_div_factor`. With `three_phase` it first returns to
    its start as fast as it rose. `anneal_strategy` is the shape of each phase. With `cycle_momentum`, momentum goes
    from `max_momentum` to `base_momentum` and back.
    """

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
        self._choose_momentum(cycle_momentum)
        self.total_steps = math.prod(count or 0 for count in counts)
        self._anneal_func_type = anneal_strategy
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
        """The rate of each group at `last_epoch`. It sets the momentum too."""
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
            self._set_momentum(group, between(group, "momentum"))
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
