"""`vmap`: calls a function once, on tensors that each stand for all samples."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from anfold._core.differentiation.mode import grad_mode
from anfold._core.differentiation.tape import Tracked
from anfold._core.functions.joining import cat
from anfold._core.ops.batching.mapped import only_where
from anfold._core.runtime.arrays import Array
from anfold._core.support.errors import error
from anfold._core.tensor.backward import tensor_of
from anfold._core.tensor.batching import Level
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage
from anfold._core.transforms.trees import Structure, flatten, unflatten

RANDOMNESS = ("error", "different", "same")


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that applies `func` to each slice of its arguments, and stacks the results, without a loop.

    `in_dims` gives the axis to slice along: one int for all tensors, or a tuple with an entry for each positional
    argument, which may be nested as that argument is. None means that all samples share the argument, as they do each
    keyword argument. `out_dims` says in the same way where the results get their new axis. A random op is an "error",
    or gives each sample "different" numbers or the "same", as `randomness` says. With `chunk_size`, only that many
    samples are computed at a time, which takes less memory.
    """
    if not callable(func):
        raise error(TypeError, "vmap", f"expected a function, got {type(func).__name__}")
    if randomness not in RANDOMNESS:
        raise error(RuntimeError, "vmap", f"randomness must be one of {RANDOMNESS}, got {randomness!r}")
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise error(ValueError, "vmap", f"chunk_size must be None or an int above 0, got {chunk_size!r}")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        structure = flatten(args, leaves)
        dims = _dims_of(tuple(in_dims) if type(in_dims) is list else in_dims, structure, "in_dims", "arguments")
        wholes = {place: _samples_first(leaves[place], dim) for place, dim in enumerate(dims) if dim is not None}
        size = _size_of(list(wholes.values()))

        def call(samples: dict[int, Tensor]) -> Any:
            given = (samples.get(place, leaf) for place, leaf in enumerate(leaves))
            return func(*unflatten(structure, given), **kwargs)

        step, chunks = chunk_size or size, []
        for start in range(0, size, step):
            parts = {place: whole[start : start + step] for place, whole in wholes.items()} if step < size else wholes
            level, last = Level(min(step, size - start), randomness), start + step >= size
            made, placed, results = _run(level, call, parts, leaves, out_dims, randomness == "same" and not last)
            chunks.append(results)
        return unflatten(made, map(_joined, zip(*chunks), placed))

    return mapped


def _dims_of(dims: Any, structure: Structure, name: str, what: str) -> list[int | None]:
    """An axis or None for each leaf. `dims` is nested as `structure` is, but one entry may stand for a whole branch."""

    def spread(dims: Any, inner: Structure) -> Iterator[int | None]:
        if dims is None or type(dims) is int:
            yield from [dims] if inner is None else (dim for member in inner[2] for dim in spread(dims, member))
        elif inner and inner[1] is None and isinstance(dims, tuple | list) and len(dims) == len(inner[2]):
            yield from (dim for pair in zip(dims, inner[2]) for dim in spread(*pair))
        elif inner and inner[1] is not None and isinstance(dims, dict) and set(dims) == set(inner[1]):
            keys = [*inner[1], *[None] * (len(inner[2]) - len(inner[1]))]  # a dict's attributes follow its entries
            yield from (dim for key, member in zip(keys, inner[2]) for dim in spread(dims.get(key), member))
        else:
            raise error(
                ValueError, "vmap", f"{name} must be ints or None, nested as the {what} are, but {dims!r} is not"
            )

    return list(spread(dims, structure))


def _samples_first(leaf: object, dim: int) -> Tensor:
    if not isinstance(leaf, Tensor):
        raise error(ValueError, "vmap", f"cannot map over a {type(leaf).__name__}. Give it None in in_dims")
    if not -leaf.ndim <= dim < leaf.ndim:
        raise error(ValueError, "vmap", f"in_dims names axis {dim} of a tensor of shape {list(leaf._shape)}")
    return leaf.movedim(dim, 0) if dim else leaf


def _size_of(wholes: Sequence[Tensor]) -> int:
    sizes = [whole._shape[0] for whole in wholes]
    if not sizes:
        raise error(ValueError, "vmap", "there is no tensor to map over among the positional arguments")
    if len(set(sizes)) > 1 or not sizes[0]:
        raise error(ValueError, "vmap", f"all mapped axes must have the same size, above 0, got {sizes}")
    return sizes[0]


def _run(
    level: Level,
    call: Callable[[dict[int, Tensor]], Any],
    wholes: dict[int, Tensor],
    arguments: Sequence[Any],
    out_dims: Any,
    rewind: bool,
) -> tuple[Structure, list[int | None], list[Any]]:
    """The structure of the result, and its leaves' axes and values. `rewind` lets the next chunk draw the same."""
    terms, leaves = {place: whole._tracked() for place, whole in wholes.items()}, list[Any]()
    with level.opened():
        samples = {place: tensor_of(level.wrap(term)) for place, term in terms.items()}
        before = {place: (sample._storage, sample._edge) for place, sample in samples.items()}
        structure = flatten(call(samples), leaves)
        single = structure is None and isinstance(out_dims, tuple) and len(out_dims) == 1
        dims = _dims_of(out_dims[0] if single else out_dims, structure, "out_dims", "results")
        results = [_leaving(level, leaf, dim) for leaf, dim in zip(leaves, dims)]
        written = [
            (wholes[place], level.unwrap(Tracked(storage.read(), samples[place]._edge)), samples[place]._edge != edge)
            for place, (storage, edge) in before.items()
            if storage.version
        ]
        if any(isinstance(result, Tracked) and result.edge for result in results):
            level.refuse_hooks()
        states: dict[Storage, Array] = dict(level.generators) if rewind else {}
    for storage, state in states.items():
        storage.write(state)
    for whole, term, followed in written:
        with grad_mode(followed):
            _write_back(whole, tensor_of(term), arguments)
    return structure, dims, [leaf if dim is None else tensor_of(term) for leaf, dim, term in zip(leaves, dims, results)]


def _leaving(level: Level, leaf: object, dim: int | None) -> Any:
    if dim is None:
        if isinstance(leaf, Tensor) and level.holds(leaf._read()):
            raise error(ValueError, "vmap", "out_dims is None for a result that differs between the samples")
        return None
    if not isinstance(leaf, Tensor):
        raise error(ValueError, "vmap", f"the function must return tensors, got a {type(leaf).__name__}")
    if not -leaf.ndim - 1 <= dim <= leaf.ndim:
        raise error(IndexError, "vmap", f"out_dims names axis {dim} of a result that has {leaf.ndim + 1} in all")
    return level.unwrap(leaf._tracked())


def _write_back(whole: Tensor, new: Tensor, arguments: Sequence[Any]) -> None:
    """The function has written to its argument."""
    if sum(isinstance(other, Tensor) and other._storage is whole._storage for other in arguments) > 1:
        raise error(RuntimeError, "vmap", "the function writes to an argument that shares its memory with another")
    whole._assign(new, "vmap")


def _joined(parts: Sequence[Any], dim: int | None) -> Any:
    if dim is None:
        return parts[0]
    whole = parts[0] if len(parts) == 1 else cat(parts)
    return whole.movedim(0, dim) if dim else whole


def select_branches(pred: Tensor, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any) -> Any:
    """`cond` for a batched predicate."""

    def run(branch: Callable[..., Any], taken: Tensor) -> tuple[Structure, list[Any]]:
        given, results = list[Any](), list[Any]()
        structure = flatten(tuple(operands), given)
        guarded = [_with_gradient_where(taken, x) if isinstance(x, Tensor) and x._grad_edge() else x for x in given]
        return flatten(branch(*unflatten(structure, iter(guarded))), results), results

    (structure, first), (other, second) = run(true_fn, pred), run(false_fn, ~pred)
    alike = (isinstance(a, Tensor) and isinstance(b, Tensor) and a._type == b._type for a, b in zip(first, second))
    if structure != other or not all(alike):
        raise error(RuntimeError, "cond", "under vmap, both branches must give tensors of the same types, nested alike")
    return unflatten(structure, (a.where(pred, b) for a, b in zip(first, second)))


def _with_gradient_where(taken: Tensor, x: Tensor) -> Tensor:
    return tensor_of(cast("Tracked", only_where(taken._tracked(), x._tracked())))
