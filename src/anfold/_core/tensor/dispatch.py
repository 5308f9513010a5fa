"""The dispatch that every op goes through: it gives the op to `jit` or `vmap` if one is active, and else runs it."""

from __future__ import annotations

from collections.abc import Sequence

from anfold._core.compiler.eager import run
from anfold._core.differentiation import tape
from anfold._core.differentiation.mode import mode
from anfold._core.differentiation.tape import apply_now, edge_of
from anfold._core.ir.extents import Shape
from anfold._core.ir.op import Op
from anfold._core.runtime.arrays import Array
from anfold._core.support.interrupts import resume, waiting
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage, has_windows, writing


def apply(op: Op, *operands: Tensor, sizes: Shape = ()) -> Tensor:
    """`apply_all` for an op with one result. Most eager ops come this way, so it takes short cuts."""
    trace = mode.trace
    if trace is not None and (deferred := trace.defer(op, operands, sizes)):
        return deferred[0]  # type: ignore[no-any-return]
    if trace is not None:
        return apply_all(op, *operands, sizes=sizes)[0]
    edges, values = [], []
    for x in operands:
        edges.append(x._edge if x._base is None else x._grad_edge())
        value = x._storage.value
        values.append(value if x._view is None and type(value) is Array else x._read())
    results, entry = apply_now(op, values, sizes, edges if any(edges) and mode.grad and op.differentiable else None)
    return Tensor._wrap(results[0], None if entry is None else edge_of(entry, 0))


def apply_all(op: Op, *operands: Tensor, sizes: Shape = ()) -> list[Tensor]:
    """The results of an op, which goes on the tape if an operand requires grad."""
    trace = mode.trace
    if trace is not None and (deferred := trace.defer(op, operands, sizes)):
        return deferred
    edges = [operand._grad_edge() for operand in operands]
    results, entry = tape.apply(op, [operand._read() for operand in operands], sizes, edges)
    return [Tensor._wrap(result, edge_of(entry, index)) for index, result in enumerate(results)]


def apply_in_place(op: Op, name: str, written: int, *operands: Tensor, sizes: Shape = ()) -> None:
    """Assign the results of `op` to its first `written` operands, in their own memory if nothing else can read it."""
    targets, trace = operands[:written], mode.trace
    if waiting:  # a loop of nothing but writes would never let a signal's handler run
        resume()
    with writing:
        if not (mode.grad and any(map(has_edge, operands))) and _are_whole(targets):
            if trace is not None:
                if not trace.overwrite(op, operands, sizes):
                    results, _ = trace.apply(op, [operand._read() for operand in operands], sizes, None)
                    for target, result in zip(targets, results):
                        target._storage.write(result)
                return
            others = [operand._read() for operand in operands[written:]]
            storages = [target._storage for target in targets]
            if len(set(storages)) == written and all(map(_may_overwrite, storages)):
                run(op, [storage.value for storage in storages] + others, sizes, tuple(range(written)))
                for storage in storages:
                    storage.version += 1
                return
        elif trace is None and written == 1 and _overwrite_view(op, name, operands, sizes):
            return
        for target, tensor in zip(targets, apply_all(op, *operands, sizes=sizes)):
            target._assign(tensor, name)


def _overwrite_view(op: Op, name: str, operands: Sequence[Tensor], sizes: Shape) -> bool:
    """Run `op` in the memory of its first operand, if that is a view without gaps and no gradient follows the write."""
    target, storage = operands[0], operands[0]._storage
    if (mode.grad and any(map(Tensor._grad_edge, operands))) or has_windows(target._view):
        return False
    target._check_writable(name)
    others = [operand._read() for operand in operands[1:]]
    if not _may_overwrite(storage):
        return False
    part = target._read()
    if part.buffer is not storage.value.buffer or not part.meta.dense:
        return False
    run(op, [part, *others], sizes, (0,))
    storage.version += 1
    return True


def has_edge(tensor: Tensor) -> bool:
    """Whether a tensor requires grad. One that is only a slot stays so."""
    return (tensor._grad_edge() if tensor._piece is None else tensor._slot[1]) is not None


def _are_whole(tensors: Sequence[Tensor]) -> bool:
    """Whether the elements of each tensor are its storage's, each in a place of its own."""
    for tensor in tensors:
        if tensor._view is not None or (tensor._layout is not None and tensor._repeated_axes()):
            return False
    return True


def _may_overwrite(storage: Storage) -> bool:
    return type(storage.value) is Array and storage.value.meta.dense and storage.is_sole_owner()
