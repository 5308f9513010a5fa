"""Adadelta and RAdam."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anfold._core.ir.dtypes import widened
from anfold._core.ops.composites.adaptive_updates import AdadeltaUpdate, RadamUpdate, RadamwUpdate
from anfold._core.ops.composites.updates import OptimizerUpdate
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, convert
from anfold.optim._first_order import Group, _FirstOrder
from anfold.optim.optimizer import ParamsT


class Adadelta(_FirstOrder):
    """`p -= lr * d`, where `d = g * sqrt(u + eps) / sqrt(v + eps)` (Zeiler 2012).

    g is the gradient plus `weight_decay * p`. v and u are running averages of the squares of g and of the earlier d,
    which keep the fraction `rho` of themselves at each step. `Adam` explains the other arguments.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 <= rho <= 1:
            raise error(ValueError, "Adadelta", f"rho must be between 0 and 1, got {rho}")
        settings = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)
        super().__init__(
            params, **settings, maximize=maximize, capturable=capturable, foreach=foreach, differentiable=differentiable
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for slots in self.state.values():
            if isinstance(slot := slots.get("acc_delta"), Tensor):
                slots["acc_delta"] = convert(slot, widened(slot.dtype))

    def _plan(self, group: Group, maximize: bool, decays: bool) -> tuple[OptimizerUpdate, Sequence[Operand]]:
        return AdadeltaUpdate(maximize, decays), (group["lr"], group["rho"], group["eps"])


class RAdam(_FirstOrder):
    """Adam with a warm-up of its own (Liu et al. 2020).

    The first few steps, while the average of squares is too noisy to divide by, follow the corrected average of the
    gradient alone. Later ones are Adam's, times a factor that rises to one. `Adam` explains the arguments.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise error(ValueError, "RAdam", f"betas must be two numbers in [0, 1), got {betas}")
        super().__init__(
            params,
            **dict(lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay, maximize=maximize, foreach=foreach),
            **dict(capturable=capturable, decoupled_weight_decay=decoupled_weight_decay, differentiable=differentiable),
        )

    def _plan(self, group: Group, maximize: bool, decays: bool) -> tuple[OptimizerUpdate, Sequence[Operand]]:
        kind = RadamwUpdate if group["decoupled_weight_decay"] else RadamUpdate
        return kind(maximize, decays), (group["lr"], *group["betas"], group["eps"])
