"""Whole Jacobians: a product with each vector of the standard basis, all at once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from anfold._core.functions.creation import eye
from anfold._core.tensor.handle import Tensor
from anfold._core.transforms.gradients import Argnums, Evaluation, chosen_arguments
from anfold._core.transforms.mapping import vmap
from anfold._core.transforms.trees import Structure, flatten, unflatten


def jacrev(
    func: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Callable[..., Any]:
    """A function that gives the Jacobian of `func` for the arguments at `argnums`, by reverse mode.

    It suits few results and many inputs. For each result there is a tensor for each input, whose shape is the result's
    and then the input's. `chunk_size` rows are computed at a time. With `has_aux`, `func` returns its result and
    anything else as a pair, and so does the new function.
    """

    @functools.wraps(func, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = Evaluation("jacrev", functools.partial(func, **kwargs), args, argnums, has_aux)
        jacobian = by_rows(call, functools.partial(vmap, chunk_size=chunk_size))
        return (jacobian, call.aux) if has_aux else jacobian

    return evaluate


def jacfwd(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Callable[..., Any]:
    """As `jacrev`, but by forward mode, which suits few inputs and many results.

    `randomness` says what random ops give to the columns, as it does in `vmap` for the samples.
    """

    @functools.wraps(func, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        in_structure, inputs = chosen_arguments("jacfwd", args, argnums)
        structures: list[Structure] = []

        def column(tangents: list[Tensor]) -> tuple[list[Tensor], Any]:
            call = Evaluation("jacfwd", functools.partial(func, **kwargs), args, argnums, has_aux)
            call.require_tensors(floating=True)
            structures.append(call.out_structure)
            return call.push(tangents), call.aux

        aux_dim = 0 if has_aux and randomness == "different" else None
        columns, aux = vmap(column, 0, (0, aux_dim), randomness)(_basis(inputs))
        blocks = [
            [part.movedim(0, -1).reshape(part._shape[1:] + x._shape) for part, x in zip(_parts(each, inputs), inputs)]
            for each in columns
        ]
        jacobian = _nested(structures[0], in_structure, blocks)
        return (jacobian, aux if aux_dim is None else _first_of_each(aux)) if has_aux else jacobian

    return evaluate


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """A function that gives the second derivatives of `func` for the arguments at `argnums`."""
    return jacfwd(jacrev(func, argnums), argnums)


def by_rows(call: Evaluation, over_rows: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Any:
    """The Jacobian of a call. `over_rows` turns a function for one row into one for all, as `vmap` does."""
    call.require_tensors(floating=True)
    rows = over_rows(lambda cotangents: call.pull(cotangents, True))(_basis(call.outputs))
    blocks = [
        [part.reshape(y._shape + part._shape[1:]) for part in parts]
        for y, parts in zip(call.outputs, zip(*[_parts(each, call.outputs) for each in rows]))
    ]
    return _nested(call.out_structure, call.in_structure, blocks)


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *itertools.accumulate(x._type.size for x in tensors)]


def _basis(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each element of all `tensors` together, tensors like them with a single one, along a first axis."""
    *starts, total = _starts(tensors)
    count = max(total, 1)  # there must be a sample to map over
    return [
        eye(count, dtype=x._dtype, device=x.device)[:, start : start + x._type.size].reshape(count, *x._shape)
        for x, start in zip(tensors, starts)
    ]


def _parts(stacked: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The results for the vectors of `_basis(tensors)`, by the tensor that held the one."""
    return [stacked[start:end] for start, end in itertools.pairwise(_starts(tensors))]


def _nested(outer: Structure, inner: Structure, blocks: Sequence[Sequence[Tensor]]) -> Any:
    return unflatten(outer, (unflatten(inner, iter(row)) for row in blocks))


def _first_of_each(tree: Any) -> Any:
    leaves: list[Any] = []
    return unflatten(flatten(tree, leaves), (leaf[0] for leaf in leaves))
