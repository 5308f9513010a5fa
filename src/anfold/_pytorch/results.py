"""Hands a jitted call's tensors back to PyTorch: runs what is pending, and makes each deferred tensor ordinary."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import torch

from anfold._core.differentiation.mode import value_of
from anfold._core.differentiation.tape import Edge, Leaf
from anfold._core.ir.layout import Layout
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.runtime.device import CPU
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage, has_windows, steps_between, with_known_places
from anfold._core.tracing.recording import Recording
from anfold._pytorch import private
from anfold._pytorch.history import Backward, with_history
from anfold._pytorch.memory import THEIR_DTYPES, LentStorage, Spares, lent
from anfold._pytorch.twins import Deferred, Twins


def hand_back(twins: Twins, recording: Recording, floor: int, backward: Backward) -> None:
    """Afterwards PyTorch has all that the call has made, with its aliasing, its history and its `.grad`s.

    The tape has nothing of the call below `floor`.
    """
    twins.shown_gradients.clear()
    deferred = [tensor for reference in twins.deferred if type(tensor := reference()) is Deferred]
    owners = [*twins.with_grad.values(), *[(tensor, tensor._twin) for tensor in deferred]]
    handles = [tensor._twin for tensor in deferred] + [twin._grad for _, twin in owners if twin._grad is not None]
    real = {id(twin): tensor for tensor, twin in twins.of_real.values()}
    handles = _with_bases({id(twin): twin for twin in handles if id(twin) not in real}, real)
    roots = _run_into_new_memory(handles, recording, twins.spares)
    written = [s.source for each in twins.storages.values() for s in each if s.version > s.unversioned]
    torch.autograd.graph.increment_version(written)

    def settle(twin: Tensor, tensor: torch.Tensor) -> torch.Tensor:
        stand = twin._foreign and twin._foreign()
        if type(stand) is Deferred:
            private.become(stand, tensor)
            del stand.__dict__["_twin"], stand.__dict__["_hand_back"]
        real[id(twin)] = tensor = tensor if stand is None else stand
        return tensor

    computed: list[tuple[Edge, torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]] = []
    views = []
    for twin in handles:
        edge = twin._grad_edge()
        if edge is not None and twin._base is not None:
            views.append((twin, twin._base))
        elif edge is None:
            settle(twin, _seen_as(twin, roots))
        elif isinstance(edge[0], Leaf):
            twins.sources[edge] = settle(twin, _seen_as(twin, roots).requires_grad_())
        else:
            computed.append((edge, _seen_as(twin, roots), lambda tensor, twin=twin: settle(twin, tensor)))  # type: ignore[misc]
    with_history(computed, twins.sources, floor, backward)
    for twin, base in views:
        seen = _seen_as(twin, roots)
        settle(twin, real[id(base)].as_strided(seen.shape, seen.stride(), seen.storage_offset()))
    for owner, twin in owners:
        if twin._grad is not None or id(owner) in twins.with_grad:
            owner.grad = None if twin._grad is None else real[id(twin._grad)]


def _with_bases(handles: dict[int, Tensor], real: dict[int, torch.Tensor]) -> list[Tensor]:
    """Adds the bases that views get their history from. A view of all of a base that is gone takes its place."""
    sharing = collections.Counter([twin._storage for twin in handles.values()])
    for twin in list(handles.values()):
        edge, layout = twin._grad_edge(), twin._logical_layout()
        if twin._view is None:
            continue
        twin._view, twin._layout = with_known_places(twin._view, layout)
        alone = sharing[twin._storage] == 1 and type(twin._storage) is not LentStorage
        if alone and layout.is_dense() and layout.size == twin._storage.value.type.size and not has_windows(twin._view):
            twin._share(Tensor._wrap(twin._read()))
            twin._layout = Layout.dense(layout.shape, layout.order())
        elif edge is not None and twin._base is not None and id(twin._base) not in real:
            handles[id(twin._base)] = twin._base
    return list(handles.values())


def _run_into_new_memory(
    handles: Sequence[Tensor], recording: Recording, spares: Spares
) -> dict[Storage, torch.Tensor]:
    """Run what is pending, with a new PyTorch tensor as the place of each storage's value. Gives those tensors."""
    roots, values = dict[Storage, torch.Tensor](), {}
    has_tape = any(twin._grad_edge() for twin in handles)
    try:
        for twin in handles:
            storage = twin._storage
            if type(storage) is LentStorage:
                roots[storage] = storage.source.detach()
            elif storage not in roots:
                value = storage.read()
                if has_tape:  # which keeps its own copy, since PyTorch may not have needed this tensor for backward
                    (value,), _ = recording.apply(Transfer(CPU, CPU), [value], (), None)
                values[storage] = value
                layout = twin._layout if twin._view is None else steps_between(None, twin._view)[0].source
                layout = Layout.dense(value.meta.layout.shape, layout and layout.order())
                roots[storage] = spares.empty(THEIR_DTYPES[value.type.dtype], *layout[:2])
                storage.value = lent(roots[storage])
                storage.write(value)
        recording.run(None)
    except BaseException:
        for storage, value in values.items():
            storage.value = value
        raise
    return roots


def _seen_as(twin: Tensor, roots: dict[Storage, torch.Tensor]) -> torch.Tensor:
    """A tensor on the twin's elements, with no history."""
    root = roots[twin._storage]
    if twin._view is not None:
        shape, strides, offset = twin._logical_layout()
        root = root.as_strided(shape, strides, root.storage_offset() + offset)
    return root.detach()


def keep_what_has_values(twins: Twins) -> None:
    """After a check has failed in a program. A tensor that is left out stays deferred, and raises when it is used."""

    def has_value(twin: Tensor | None) -> bool:
        try:
            return twin is None or (twin._grad_edge() is None and bool(value_of(twin._storage.read(), "jit")))
        except Exception:
            return False

    alive: Sequence[Deferred] = [tensor for reference in twins.deferred if type(tensor := reference()) is Deferred]
    twins.deferred = [each._twin._foreign for each in alive if has_value(each._twin) and has_value(each._twin._grad)]
    twins.with_grad = {key: pair for key, pair in twins.with_grad.items() if has_value(pair[1]._grad)}
