"""Limited-memory BFGS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions import api
from anfold._core.ir.dtypes import widened
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.optim._line_search import Trial, strong_wolfe
from anfold.optim.optimizer import Optimizer, ParamsT

LEAST_CURVATURE = 1e-10  # a pair with less would make the estimate of the Hessian nearly singular


class LBFGS(Optimizer):
    """Limited-memory BFGS: a quasi-Newton method over all of `params` at once, which must form one group.

    It estimates the curvature from the last `history_size` iterations, and moves `lr` times the resulting direction.
    With `line_search_fn="strong_wolfe"` that is only the first length tried. A `step` ends after `max_iter` iterations
    or `max_eval` calls of its closure (by default 1.25 times as many), once no element of the gradient exceeds
    `tolerance_grad`, or once the loss or the parameters change by less than `tolerance_change`.

    The closure may be jitted. `step` itself cannot be, since it branches on the loss.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if not lr >= 0:
            raise error(ValueError, "LBFGS", f"lr must not be negative, got {lr}")
        if history_size < 1:
            raise error(ValueError, "LBFGS", f"history_size must be positive, got {history_size}")
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A history that was saved in half precision goes on in float32."""
        super().__setstate__(state)
        for history in self.state.values():
            history.update({name: _widen(entry) for name, entry in history.items()})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise error(ValueError, "LBFGS", "takes only one parameter group")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Iterate until a tolerance or a limit is reached. Returns the loss from before the first iteration."""
        (group,) = self.param_groups
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            message = f"line_search_fn must be None or 'strong_wolfe', got {group['line_search_fn']!r}"
            raise error(RuntimeError, "LBFGS", message)
        with grad_mode(False):
            objective = _Objective(group["params"], closure)
            first_loss, grad = objective.evaluate()
            state = self.state[group["params"][0]]
            state.setdefault("n_iter", 0)
            if not _largest(grad) <= group["tolerance_grad"]:
                _iterate(objective, group, state, float(first_loss), grad)
            state["func_evals"] = state.get("func_evals", 0) + objective.evaluations
        return first_loss


def _widen(entry: Any) -> Any:
    if isinstance(entry, list):
        return [_widen(item) for item in entry]
    return entry.to(widened(entry.dtype)) if isinstance(entry, Tensor) else entry


def _as_vector(tensors: list[Tensor]) -> Tensor:
    return api.cat(_widen([tensor.reshape(-1) for tensor in tensors]))


class _Objective:
    """The loss as a function of all parameters in one vector, of float32 at least."""

    def __init__(self, parameters: list[Tensor], closure: Callable[[], Any]) -> None:
        self.parameters, self.closure = parameters, closure
        self.evaluations = 0

    def evaluate(self) -> tuple[Any, Tensor]:
        with grad_mode(True):
            loss = self.closure()
        self.evaluations += 1
        grads = [api.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        return loss, _as_vector(grads)

    def position(self) -> Tensor:
        return _as_vector(self.parameters)

    def move_to(self, position: Tensor) -> None:
        for parameter, part in zip(self.parameters, position.split([p.numel() for p in self.parameters])):
            parameter.copy_(part.view_as(parameter))

    def search(self, start: Trial, direction: Tensor, length: float, budget: int) -> Trial:
        """Move to the best point that a line search finds."""
        origin = self.position()

        def try_length(length: float) -> Trial:
            self.move_to(origin + direction * length)
            loss, grad = self.evaluate()
            return Trial(length, float(loss), grad, float(grad.dot(direction)))

        best = strong_wolfe(try_length, start, length, _largest(direction), budget)
        self.move_to(origin + direction * best.length)
        return best


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max())


def _iterate(objective: _Objective, group: dict[str, Any], state: dict[str, Any], loss: float, grad: Tensor) -> None:
    tolerance = group["tolerance_change"]
    for remaining in reversed(range(group["max_iter"])):
        length = float(group["lr"])
        if state["n_iter"]:
            _remember(state, grad - state["prev_flat_grad"], state["d"] * state["t"], group["history_size"])
        else:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
            length /= max(1.0, float(grad.abs().sum()))
        direction = _direction(state, grad)
        state.update(n_iter=state["n_iter"] + 1, d=direction, t=length, prev_flat_grad=grad, prev_loss=loss)
        slope = float(grad.dot(direction))
        if slope > -tolerance:
            return
        if group["line_search_fn"]:
            budget = group["max_eval"] - objective.evaluations
            state["t"], loss, grad, _ = objective.search(Trial(0.0, loss, grad, slope), direction, length, budget)
        else:
            objective.move_to(objective.position() + direction * length)
            if not remaining:
                return
            result, grad = objective.evaluate()
            loss = float(result)
        if (
            objective.evaluations >= group["max_eval"]
            or _largest(grad) <= group["tolerance_grad"]
            or _largest(direction) * abs(state["t"]) <= tolerance
            or abs(loss - state["prev_loss"]) < tolerance
        ):
            return


def _remember(state: dict[str, Any], change: Tensor, step: Tensor, history_size: int) -> None:
    """Add the last step, and the change in the gradient that it made, to the history."""
    curvature = change.dot(step)
    if float(curvature) > LEAST_CURVATURE:
        for key, entry in (("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature)):
            state[key] = [*state[key], entry][-history_size:]
        state["H_diag"] = curvature / change.dot(change)


def _direction(state: dict[str, Any], grad: Tensor) -> Tensor:
    """The estimate of the inverse Hessian times minus the gradient, by the two-loop recursion."""
    history: list[tuple[Tensor, Tensor, Tensor]] = list(zip(state["old_dirs"], state["old_stps"], state["ro"]))
    direction: Tensor = -grad
    weights: list[Tensor] = []
    for change, step, inverse_curvature in reversed(history):
        weights.append(step.dot(direction) * inverse_curvature)
        direction = direction - change * weights[-1]
    scale: Tensor | float = state["H_diag"]
    direction = direction * scale
    for change, step, inverse_curvature in history:
        direction = direction + step * (weights.pop() - change.dot(direction) * inverse_curvature)
    return direction
