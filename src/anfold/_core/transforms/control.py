"""`cond`: a branch on the value of a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from anfold._core.functions.exchange import number_of
from anfold._core.ir.dtypes import bool_
from anfold._core.support.errors import error
from anfold._core.tensor.batching import Batched
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.recording import COND
from anfold._core.transforms.mapping import select_branches


def cond(
    pred: Tensor | bool, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """`true_fn(*operands)` if `pred`, a tensor of one boolean, is true, and else `false_fn(*operands)`.

    Only the branch that is taken runs. Under `jit` this reads `pred`, which even `fullgraph=True` allows.
    Under `vmap`, if `pred` differs between the samples, both branches run, and each sample takes its own results.
    """
    if not callable(true_fn) or not callable(false_fn):
        raise error(TypeError, "cond", "both branches must be callable")
    if not isinstance(operands, tuple | list):
        raise error(TypeError, "cond", f"operands must be a tuple or a list, got {type(operands).__name__}")
    if isinstance(pred, Tensor):
        if pred._dtype is not bool_ or pred._type.size != 1:
            raise error(RuntimeError, "cond", f"the condition must be one element of dtype bool, got {pred._type}")
        if type(pred._read()) is Batched:
            return select_branches(pred.reshape(()), true_fn, false_fn, operands)
        pred = number_of(pred, COND)
    elif not isinstance(pred, bool):
        raise error(TypeError, "cond", f"the condition must be a tensor or a bool, got {type(pred).__name__}")
    return (true_fn if pred else false_fn)(*operands)
