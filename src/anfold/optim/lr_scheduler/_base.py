"""The base class of schedulers."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from anfold._core.support.errors import error
from anfold._core.support.foreign import type_name
from anfold._core.tensor.handle import Tensor
from anfold.optim.optimizer import Optimizer


class LRScheduler:
    """Sets the rate of each parameter group. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`.

    To resume without `load_state_dict`, load the state of `optimizer` and give the last finished epoch as `last_epoch`.
    """

    _is_initial = False  # true during the step that the constructor takes
    _rates_found: tuple[list[float], ...] = ()  # the optimiser's rates before this scheduler, or its parts, set any

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", float(group["lr"]))
            elif "initial_lr" not in group:
                message = f"param_groups[{number}] has no 'initial_lr'. To resume, load the optimizer's state first"
                raise error(KeyError, type(self).__name__, message)
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The rates that were set last."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Set the rates of the next epoch, or of the one given."""
        self._step_count += 1
        if epoch is None:
            self.last_epoch += 1
            self._set_rates(self.get_lr())
        else:
            self._jump_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Every attribute but the optimiser."""
        return {key: value for key, value in vars(self).items() if key not in ("optimizer", "_rates_found")}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state. The current rates are part of the optimiser's state.

        That may have been loaded before this scheduler was made: what the constructor did to the rates is then undone.
        """
        found, self._rates_found = self._rates_found, ()
        overwritten = state_dict.get("_last_lr") in found and self._rates() == self._last_lr
        vars(self).update(state_dict)
        if overwritten:
            self._restore_rates()

    def _restore_rates(self) -> None:
        self._set_rates(self._last_lr)

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise error(TypeError, type(self).__name__, f"expected an Optimizer, got {type_name(optimizer)}")
        self.optimizer = optimizer
        self._last_lr = self._rates()
        self._rates_found += (self._last_lr,)

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            self._is_initial = False

    def _rewind(self) -> None:
        """Go back to before the first epoch."""
        self.last_epoch = -1

    def _jump_to(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._set_rates(self._get_closed_form_lr())

    def _get_closed_form_lr(self) -> list[float]:
        """The rates from `base_lrs` alone. A `get_lr` that builds on the current rates needs this beside it."""
        return self.get_lr()

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = float(rate)  # an int, such as a lambda's 0, would be compiled in as a constant
        self._last_lr = self._rates()

    def _per_group(self, name: str, given: Any) -> list[Any]:
        """One value for each parameter group, from a list of them or a single one."""
        count = len(self.optimizer.param_groups)
        values = list(given) if isinstance(given, list | tuple) else [given] * count
        self._require(len(values) == count, f"{name} needs one value for each of {count} groups, got {len(values)}")
        return values

    def _require(self, condition: bool, message: str) -> None:
        if not condition:
            raise error(ValueError, type(self).__name__, message)


def attributes_of(function: object) -> dict[str, Any] | None:
    """What is saved of a user's callable: the attributes of an object, and nothing of a function or a method."""
    return None if inspect.isroutine(function) or not hasattr(function, "__dict__") else dict(vars(function))
