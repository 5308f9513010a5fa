"""Running averages of a model's weights: equal ones (SWA, Izmailov et al. 2018) and exponential ones (EMA)."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions import api
from anfold._core.ir import dtypes
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.nn.modules.batchnorm import _BatchNorm
from anfold.nn.modules.module import Module
from anfold.optim.lr_scheduler import LRScheduler
from anfold.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

AverageOne: TypeAlias = Callable[[Tensor, Tensor, Tensor | int], Tensor]
AverageAll: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor | int], None]


@grad_mode(False)
def _moved(average: Tensor, current: Tensor, divisor: Tensor | float) -> Tensor:
    """In this form a constant, such as a buffer of positions, stays exactly as it is. A mask has no average."""
    if average.dtype is dtypes.bool_:
        return current
    moved: Tensor = average + (current - average) / divisor
    return api.where(current == average, current, moved)  # infinities too


def _in_place(combine: AverageOne) -> AverageAll:
    @grad_mode(False)
    def update(averages: Sequence[Tensor], currents: Sequence[Tensor], count: Tensor | int) -> None:
        for average, current in zip(averages, currents, strict=True):
            average.copy_(combine(average, current, count))

    return update


def get_swa_avg_fn() -> AverageOne:
    """A function of an average, a new tensor and how many are in the average, that gives the mean of them all."""
    return lambda average, current, count: _moved(average, current, count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> AverageOne:
    """A function of an average, a new tensor and a count that gives `decay * average + (1 - decay) * new`."""
    if not 0 <= decay <= 1:
        raise error(ValueError, "get_ema_avg_fn", f"decay must be in [0, 1], got {decay}")
    divisor = 1 / (1 - decay) if decay < 1 else math.inf
    return lambda average, current, count: _moved(average, current, divisor)


def get_swa_multi_avg_fn() -> AverageAll:
    """As `get_swa_avg_fn`, but the function takes lists of tensors, and updates the averages in place."""
    return _in_place(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageAll:
    """As `get_ema_avg_fn`, but the function takes lists of tensors, and updates the averages in place."""
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model`, as `module` and on `device` if given, whose parameters are running averages of the model's.

    They are equal averages, unless `avg_fn` or `multi_avg_fn` gives another kind: see `get_ema_avg_fn` and
    `get_ema_multi_avg_fn`. Buffers are averaged too if `use_buffers`, and otherwise copied.
    """

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: AverageOne | None = None,
        multi_avg_fn: AverageAll | None = None,
        use_buffers: bool = False,
    ) -> None:
        if avg_fn is not None and multi_avg_fn is not None:
            raise error(AssertionError, "AveragedModel", "give only one of avg_fn and multi_avg_fn")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", api.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers
        self._unrounded: dict[int, Tensor] = {}  # by their places, the averages of half-precision tensors in float32

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the averaged module."""
        return self.module(*args, **kwargs)

    @grad_mode(False)
    def update_parameters(self, model: Module) -> None:
        """Take the present weights of `model` into the averages. The first call copies them."""
        averaged, copied = (_pairs(self.module, model, kind) for kind in ("parameters", "buffers"))
        if self.use_buffers:
            averaged, copied = averaged + copied, []
        if int(self.n_averaged):
            self._average(averaged)
        else:
            copied += averaged
        for own, current in copied:
            own.copy_(current)
        self.n_averaged.add_(1)

    def _average(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        update = self.multi_avg_fn or _in_place(self.avg_fn or get_swa_avg_fn())
        groups = defaultdict(list)
        for place, (own, current) in enumerate(pairs):
            average = self._widened(place, own) if own.dtype in dtypes.HALVES else own
            groups[average.device, average.dtype].append((average, current.to(average)))
        for (device, _), group in groups.items():
            averages, currents = map(list, zip(*group))
            update(averages, currents, self.n_averaged.to(device))
        for place, (own, _) in enumerate(pairs):
            if own.dtype in dtypes.HALVES:
                own.copy_(self._unrounded[place])

    def _widened(self, place: int, own: Tensor) -> Tensor:
        """In half precision, an average's small steps would round to nothing. What else was written to it wins."""
        kept = self._unrounded.get(place, own).to(own.device, dtypes.float32)
        self._unrounded[place] = api.where(kept.to(own.dtype) == own, kept, own.float())
        return self._unrounded[place]


def _pairs(averaged: Module, model: Module, kind: str) -> list[tuple[Tensor, Tensor]]:
    own, theirs = ([tensor.detach() for tensor in getattr(module, kind)()] for module in (averaged, model))
    if [tensor.shape for tensor in own] != [tensor.shape for tensor in theirs]:
        raise error(ValueError, "update_parameters", f"the model's {kind} differ in number or shape from the averages")
    return list(zip(own, theirs))


@grad_mode(False)
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Set the running statistics of the batch norms in `model` to their means over one pass of `loader`.

    A batch is the model's input, or a list or tuple that begins with it. It is moved to `device`, if given.
    """
    momenta = {module: module.momentum for module in model.modules() if isinstance(module, _BatchNorm)}
    if not momenta:
        return
    modes = {module: module.training for module in model.modules()}
    try:
        model.train()
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        for batch in loader:
            inputs = batch[0] if isinstance(batch, list | tuple) else batch
            model(inputs if device is None else inputs.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        for module, mode in modes.items():
            module.training = mode


class SWALR(LRScheduler):
    """Moves each rate to `swa_lr` in `anneal_epochs`, along a cosine or a line as `anneal_strategy` says, and stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | list[float],
        anneal_epochs: int = 10,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._require(anneal_strategy in ("cos", "linear"), f"unknown anneal_strategy {anneal_strategy!r}")
        valid = isinstance(anneal_epochs, int) and anneal_epochs >= 0
        self._require(valid, f"anneal_epochs must be an integer of at least 0, got {anneal_epochs}")
        for group, rate in zip(optimizer.param_groups, self._per_group("swa_lr", swa_lr)):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _left(self, epoch: int) -> float:
        """The share of the way that remains."""
        progress = max(epoch, 0) / self.anneal_epochs
        return (1 + math.cos(math.pi * progress)) / 2 if self._anneal_strategy == "cos" else 1 - progress

    def get_lr(self) -> list[float]:
        """Builds on the current rates, so that it takes over from wherever another schedule has left them."""
        epoch, goals = self.last_epoch, [group["swa_lr"] for group in self.optimizer.param_groups]
        if epoch >= self.anneal_epochs:
            return goals
        if self._is_initial:
            return self._rates()
        ratio = self._left(epoch) / self._left(epoch - 1)
        return [goal + (rate - goal) * ratio for rate, goal in zip(self._rates(), goals)]
