"""The Jacobian and the Hessian of a function at a point."""

from collections.abc import Callable
from typing import Any

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions.joining import stack
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold._core.transforms.gradients import Evaluation, grad
from anfold._core.transforms.jacobians import by_rows, jacfwd
from anfold._core.transforms.mapping import vmap

__all__ = ["hessian", "jacobian"]


def jacobian(
    func: Callable[..., Any],
    inputs: Tensor | tuple[Tensor, ...],
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian of `func` at `inputs`: for each result and each input, a tensor with the shapes of both.

    With `create_graph` it can be differentiated in its turn. With `strict`, a result that does not depend on an input
    is an error instead of giving zeros. `vectorize` computes all rows at once, which is faster, but needs backward
    functions and hooks that read no value. It also allows the `strategy` "forward-mode", which suits few inputs.
    """
    return _jacobian("jacobian", func, inputs, create_graph, strict, vectorize, strategy)


def hessian(
    func: Callable[..., Any],
    inputs: Tensor | tuple[Tensor, ...],
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The second derivatives of the scalar result of `func` at `inputs`. The rest is as for `jacobian`."""
    gradient = grad(func, _argnums(inputs))
    return _jacobian("hessian", gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)


def _argnums(inputs: object) -> int | tuple[int, ...]:
    return tuple(range(len(inputs))) if isinstance(inputs, tuple) else 0


def _jacobian(
    caller: str, func: Callable[..., Any], inputs: Any, create_graph: bool, strict: bool, vectorize: bool, strategy: str
) -> Any:
    if strategy not in ("reverse-mode", "forward-mode"):
        raise error(ValueError, caller, f"the strategy must be 'reverse-mode' or 'forward-mode', got {strategy!r}")
    if strategy == "forward-mode" and (strict or not vectorize):
        raise error(NotImplementedError, caller, "'forward-mode' needs vectorize=True and strict=False")
    args = inputs if isinstance(inputs, tuple) else (inputs,)
    with grad_mode(create_graph):
        if strategy == "forward-mode":
            return jacfwd(func, _argnums(inputs), randomness="same")(*args)
        call = Evaluation(caller, func, args, _argnums(inputs))
        for output in range(len(call.outputs)) if strict else ():
            for input in range(len(call.inputs)):
                if not call.depends(output, input):
                    raise error(
                        RuntimeError, caller, f"output {output} is independent of input {input}, and strict=True"
                    )
        return by_rows(call, vmap if vectorize else _row_by_row)


def _row_by_row(pull: Callable[..., Any]) -> Callable[..., Any]:
    return lambda basis: [stack(parts) for parts in zip(*map(pull, zip(*basis)))]
