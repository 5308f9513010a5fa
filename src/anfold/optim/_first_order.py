"""Optimisers whose step is one elementwise update of each parameter and its slots.

`foreach`, `fused` and `capturable` choose between implementations in PyTorch. Here every update is fused and can be
compiled, so any value of them is already satisfied.

The slots of a half-precision parameter are float32: in float16 the square of a gradient of 1e-4 is zero, and in
bfloat16 a running average that keeps 0.999 of itself never moves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anfold._core.differentiation.mode import grad_mode, untraced, without_grad
from anfold._core.ir.dtypes import float32, float64, widened
from anfold._core.ops.composites.updates import (
    AdagradUpdate,
    AdamUpdate,
    AdamwUpdate,
    OptimizerUpdate,
    RmspropUpdate,
    SgdUpdate,
)
from anfold._core.ops.primitives.arithmetic import Where
from anfold._core.support.errors import error
from anfold._core.tensor.building import repeated
from anfold._core.tensor.dispatch import apply, apply_all, apply_in_place
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, constant, convert
from anfold._core.tensor.storage import writing
from anfold.optim.optimizer import Optimizer, ParamsT

Group = dict[str, Any]

_NOT_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay", "initial_accumulator_value")
_SLOTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "grad_avg", "sum")


class _FirstOrder(Optimizer):
    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        name = type(self).__name__
        if defaults["differentiable"]:
            raise error(NotImplementedError, name, "differentiable=True is not supported")
        for key in _NOT_NEGATIVE:
            if not defaults.get(key, 0) >= 0:
                raise error(ValueError, name, f"{key} must not be negative, got {defaults[key]}")
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Slots that were saved in half precision, as PyTorch saves them, go on in float32."""
        super().__setstate__(state)
        for group in self.param_groups:
            for parameter in group["params"]:
                slots = self.state.get(parameter, {})
                for name in _SLOTS:
                    if isinstance(slot := slots.get(name), Tensor):
                        slots[name] = convert(slot, widened(slot.dtype))

    def _plan(self, group: Group, maximize: bool, decays: bool) -> tuple[OptimizerUpdate, Sequence[Operand]]:
        """The update for a group, and its settings."""
        raise NotImplementedError

    def _first_value(self, slot: str, group: Group, state: dict[str, Any]) -> float:
        return 0.0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, after calling `closure` if there is one."""
        loss = None if closure is None else grad_mode(True)(closure)()
        self._step_unless(None)
        return loss

    def _can_skip_unread(self) -> bool:
        """Whether `_step_unless` does all that `step` does, which a subclass or a wrapper may have added to."""
        return getattr(self.step, "__func__", None) is _FirstOrder.step

    def _step_unless(self, skipped: Tensor | None) -> None:
        """Update, but leave everything as it is if `skipped` holds, which is not read."""
        with writing:  # so that Ctrl-C in a jitted call cannot come between two parameters
            for group in self.param_groups:
                without_grad(self._update, group, skipped)

    def _update(self, group: Group, skipped: Tensor | None) -> None:
        update, numbers = self._plan(group, bool(group["maximize"]), bool(group["weight_decay"] != 0))
        settings, names = tuple(map(_as_setting, (group["weight_decay"], *numbers))), update.slots
        for parameter in group["params"]:
            if (grad := parameter._grad) is None:
                continue
            try:
                state = (parameter, *map(self.state[parameter].__getitem__, names)) if names else (parameter,)
            except KeyError:
                state = (parameter, *self._new_slots(parameter, names, group))
            if skipped is None:
                apply_in_place(update, "step", len(state), *state, grad, *settings)
                continue
            for old, new in zip(state, apply_all(update, *state, grad, *settings)):
                old._assign(apply(Where(), skipped._placed(old._device), old, new), "step")

    def _new_slots(self, parameter: Tensor, names: Sequence[str], group: Group) -> list[Tensor]:
        state = self.state[parameter]
        values = {name: self._first_value(name, group, state) for name in names if name not in state}
        # Made at once even under `jit`, so that the first step is like all others.
        with untraced():
            for name, value in values.items():
                dtype, shape = (float32, ()) if name == "step" else (widened(parameter._dtype), parameter._shape)
                state[name] = repeated(value, dtype, shape, parameter)
        return [state[name] for name in names]


def _as_setting(number: Operand) -> Tensor:
    return convert(number.reshape(()), float64) if isinstance(number, Tensor) else constant(number, float64)


class SGD(_FirstOrder):
    """Stochastic gradient descent: `p -= lr * g`, where g is the gradient plus `weight_decay * p`.

    With `momentum`, a buffer b starts as the first g and then becomes `momentum * b + (1 - dampening) * g`. The step
    uses b in the place of g, or `g + momentum * b` if `nesterov`.

    `params` are tensors, or dicts of "params" and that group's own settings. `maximize` negates the gradient. `foreach`
    and `fused` change nothing, and `differentiable=True` is not supported.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise error(ValueError, "SGD", "nesterov needs a positive momentum and zero dampening")
        settings = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(
            params, **settings, maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused
        )

    def _plan(self, group: Group, maximize: bool, decays: bool) -> tuple[OptimizerUpdate, Sequence[Operand]]:
        momentum, dampening = group["momentum"], group["dampening"]
        update = SgdUpdate(maximize, decays, bool(momentum != 0), bool(dampening != 0), bool(group["nesterov"]))
        return update, (group["lr"], momentum, dampening)

    def _first_value(self, slot: str, group: Group, state: dict[str, Any]) -> float:
        return float(slot == "step" and "momentum_buffer" in state)  # a buffer without a count has seen a step


class Adam(_FirstOrder):
    """Adam (Kingma and Ba 2015): `p -= lr * m / (sqrt(v) + eps)`.

    m and v are running averages of the gradient and of its square, which keep the fractions `betas` of themselves at
    each step and are corrected for starting at zero. `amsgrad` uses the greatest average of squares so far.
    `weight_decay * p` is added to the gradient, or with `decoupled_weight_decay` acts as in `AdamW`.

    `params` are tensors, or dicts of "params" and that group's own settings. `maximize` negates the gradient.
    `foreach`, `fused` and `capturable` change nothing, and `differentiable=True` is not supported.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise error(ValueError, type(self).__name__, f"betas must be two numbers in [0, 1), got {betas}")
        super().__init__(
            params,
            **dict(lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize),
            **dict(foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused),
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _plan(self, group: Group, maximize: bool, decays: bool) -> tuple[OptimizerUpdate, Sequence[Operand]]:
        kind = AdamwUpdate if group["decoupled_weight_decay"] else AdamUpdate
        return kind(maximize, decays, bool(group["amsgrad"])), (group["lr"], *group["betas"], group["eps"])


class AdamW(Adam):
    """Adam whose weight decay is `p *= 1 - lr * weight_decay` before each step (Loshchilov and Hutter 2019).

    The decay thus stays out of the running averages. `Adam` explains the other arguments.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The state may be one that `Adam` saved."""
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class RMSprop(_FirstOrder):
    """`p -= lr * g / (sqrt(v) + eps)`, where v becomes `alpha * v + (1 - alpha) * g ** 2` at each step.

    g is the gradient plus `weight_decay * p`. If `centered`, the square of the running mean of g is taken from v under
    the root. With `momentum`, the quotients add up in a buffer that decays by that factor, and the step uses the
    buffer. `Adam` explains the other arguments.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings = dict(lr=lr, momentum=momentum, alpha=alpha, eps=eps, centered=centered, weight_decay=weight_decay)
        super().__init__(
            params, **settings, capturable=capturable, foreach=foreach, maximize=maximize, differentiable=differentiable
        )

    def _plan(self, group: Group, maximize: bool, decays: bool) -> tuple[OptimizerUpdate, Sequence[Operand]]:
        update = RmspropUpdate(maximize, decays, bool(group["momentum"] != 0), bool(group["centered"]))
        return update, (group["lr"], group["alpha"], group["eps"], group["momentum"])


class Adagrad(_FirstOrder):
    """`p -= lr * g / (sqrt(s) + eps)`, where s is the sum of all `g ** 2` so far (Duchi et al. 2011).

    g is the gradient plus `weight_decay * p`, and s starts at `initial_accumulator_value`. After t steps, `lr` is
    divided by `1 + t * lr_decay`. `Adam` explains the other arguments.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            **dict(lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay),
            initial_accumulator_value=initial_accumulator_value,
            **dict(foreach=foreach, maximize=maximize, differentiable=differentiable, fused=fused),
        )

    def _plan(self, group: Group, maximize: bool, decays: bool) -> tuple[OptimizerUpdate, Sequence[Operand]]:
        return AdagradUpdate(maximize, decays), (group["lr"], group["lr_decay"], group["eps"])

    def _first_value(self, slot: str, group: Group, state: dict[str, Any]) -> float:
        return float(self.defaults["initial_accumulator_value"]) if slot == "sum" else 0.0
