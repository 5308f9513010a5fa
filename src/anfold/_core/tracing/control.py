"""`cond`: a branch on the value of a tensor."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from anfold._core.differentiation.tape import Tracked, eager
from anfold._core.ir.dtypes import bool_
from anfold._core.ir.graph import Graph
from anfold._core.ops.primitives.control import Cond
from anfold._core.runtime.arrays import Array, on_host
from anfold._core.support.errors import error
from anfold._core.tensor.backward import tensor_of
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage
from anfold._core.tracing.guards import same
from anfold._core.tracing.subgraphs import Operand, Subgraph, subgraph_of, term_of
from anfold._core.tracing.trace import Trace, recording, refusal, running_trace
from anfold._core.tracing.trees import flatten, unflatten


def cond(
    pred: Tensor | bool, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """`true_fn(*operands)` if `pred`, a tensor of one boolean, is true, and else `false_fn(*operands)`.

    Only the branch that is taken runs. Under `jit` both are traced, and must return tensors of the same types.
    """
    if not callable(true_fn) or not callable(false_fn):
        raise error(TypeError, "cond", "both branches must be callable")
    if not isinstance(operands, tuple | list):
        raise error(TypeError, "cond", f"operands must be a tuple or a list, got {type(operands).__name__}")
    if isinstance(pred, Tensor):
        if pred._dtype is not bool_ or pred._type.size != 1:
            raise error(RuntimeError, "cond", f"the condition must be one element of dtype bool, got {pred._type}")
        if trace := running_trace():
            return _traced(trace, pred, _Branch(trace, true_fn, operands), _Branch(trace, false_fn, operands))
        pred = bool(on_host(cast("Array", pred._read())).item())
    elif not isinstance(pred, bool):
        raise error(TypeError, "cond", f"the condition must be a tensor or a bool, got {type(pred).__name__}")
    return (true_fn if pred else false_fn)(*operands)


class _Branch:
    def __init__(self, parent: Trace, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        self.trace = Trace(parent)
        self.leaves: list[Any] = []
        with self.trace.active(), parent.watcher.branch():
            self.structure = flatten(function(*operands), self.leaves)
            self.results = [leaf._tracked() for leaf in self.leaves if isinstance(leaf, Tensor)]
            for tensor, before, _ in self.trace.changed.values():
                if tensor._storage is not before.storage or (tensor._base is None and tensor._edge != before.edge):
                    raise refusal("changing the history or .data of an outer tensor in a branch", "Return a new one")

    def subgraph(self, written: Sequence[Storage]) -> Subgraph:
        """Its operands are the enclosing trace's values, and ports."""
        with recording(self.trace):
            subgraph = subgraph_of(
                self.trace, self.results + [Tracked(self.trace.read(storage)) for storage in written]
            )
        return subgraph.seen_from_parent(self.trace)


def _traced(trace: Trace, pred: Tensor, first: _Branch, second: _Branch) -> Any:
    alike = (
        isinstance(x, Tensor) if isinstance(y, Tensor) else same(x, y) for x, y in zip(first.leaves, second.leaves)
    )
    if first.structure != second.structure or not all(alike):
        raise error(RuntimeError, "cond", "both branches must return the same structure, differing only in tensors")
    written = list(first.trace.written | second.trace.written)
    subgraphs = first.subgraph(written), second.subgraph(written)
    operands: list[Operand] = list(dict.fromkeys(subgraphs[0].operands + subgraphs[1].operands))
    graphs: list[Graph] = [subgraph.over(operands) for subgraph in subgraphs]
    results = eager.emit(Cond(*graphs), [Tracked(pred._read()).reshape(()), *map(term_of, operands)])
    for storage, result in zip(written, results[len(first.results) :]):
        trace.write(storage, result.value)
    followed = (x.edge is not None or y.edge is not None for x, y in zip(first.results, second.results))
    tensors = (tensor_of(result if keep else Tracked(result.value)) for result, keep in zip(results, followed))
    return unflatten(first.structure, (next(tensors) if isinstance(x, Tensor) else x for x in first.leaves))
