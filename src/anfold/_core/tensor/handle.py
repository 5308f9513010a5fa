"""`Tensor`: a mutable handle on an immutable value. `dispatch.py` applies ops to it, and `views.py` makes its views."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, Self, cast

from anfold._core.compiler.eager import copy_into
from anfold._core.differentiation import tape
from anfold._core.differentiation.mode import Pending, grad_mode, mode, run_pending, untraced
from anfold._core.differentiation.tape import Edge, Leaf, Tracked, compacted, edge_of, owned
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.types import TensorType
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.runtime.arrays import Array, ArrayMeta
from anfold._core.runtime.device import Device
from anfold._core.support.errors import error
from anfold._core.tensor.storage import (
    SHARED_WRITE,
    Storage,
    ViewStep,
    has_windows,
    look_through,
    steps_between,
    write_through,
    writing,
)

if TYPE_CHECKING:
    from anfold._core.functions.methods import Methods
else:
    Methods = object  # `methods` adds the PyTorch-shaped functions, which need this class first


class _FilledIn:
    """An attribute that a tensor lacks while it is only a slot, and gets when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        if (piece := tensor._piece) is not None:
            piece.fill_in(tensor)
        elif self._name not in vars(tensor):
            raise AttributeError(self._name)
        return getattr(tensor, self._name)


class Tensor(Methods):
    """A multi-dimensional array that can record how it was computed."""

    _storage: Storage = _FilledIn()  # type: ignore[assignment]
    _type: TensorType
    _edge: Edge | None = _FilledIn()  # type: ignore[assignment]  # None unless it requires grad; see `_grad_edge`
    _view: ViewStep | None = None  # leads from the storage's value to this tensor's
    _layout: Layout | None = None  # PyTorch's strides, which only decide what aliases; None if row-major from zero
    _base: Tensor | None = None  # for a view, the tensor whose history it follows
    _base_edge: Edge | None = None  # that history when `_edge` was derived from it
    _cached: tuple[int, Any, Any] = (-1, None, None)  # a version of the storage, and where this view's value is then
    _grad: Tensor | None = None
    _former_leaf: Edge | None = None  # its history before it stopped requiring grad, with the hooks on it
    _piece: Any = None  # of a jitted call, for as long as the tensor is only `_slot` there: see `tracing/numbering.py`
    _slot: tuple[int, int | None]
    _meta: ArrayMeta
    _cut_off: bool = False  # a view, taken under `no_grad`, of a tensor whose history it therefore does not follow

    def __init_subclass__(cls) -> None:
        owner = next((base for base in cls.__mro__ if "__torch_function__" in vars(base)), Tensor)
        if not issubclass(Tensor, owner) or hasattr(cls, "__torch_dispatch__"):
            raise error(NotImplementedError, cls.__name__, "cannot define __torch_function__ or __torch_dispatch__")
        _share_attribute_names(cls)

    @classmethod
    def _wrap(cls, value: Array, edge: Edge | None = None) -> Self:
        """A tensor with a storage of its own."""
        tensor = object.__new__(cls)
        tensor._storage = Storage(value if type(value) is Pending else owned(value))
        tensor._type = value.type
        tensor._edge = edge
        return tensor

    @classmethod
    def _alias(cls, other: Tensor) -> Self:
        """Another handle on the elements of `other`, which does not require grad."""
        tensor = object.__new__(cls)
        tensor._storage, tensor._type, tensor._edge = other._storage, other._type, None
        if other._view is not None or other._layout is not None:
            tensor._view, tensor._layout, tensor._cached = other._view, other._layout, other._cached
        return tensor

    def _share(self, other: Tensor) -> None:
        """Become a handle on the elements of `other`."""
        if self._piece is not None:
            self._piece.fill_in(self)
        self._storage, self._type, self._view, self._layout = other._storage, other._type, other._view, other._layout
        self._base, self._cut_off, self._cached = None, False, other._cached

    @property
    def _shape(self) -> Ints:
        return self._type.shape  # type: ignore[return-value]

    @property
    def _dtype(self) -> DType:
        return self._type.dtype

    @property
    def _device(self) -> Device:
        return (self._storage.value.meta if self._piece is None else self._meta).device

    def _placed(self, device: Device) -> Tensor:
        """This tensor if it is on that device, and else a copy there."""
        source = self._device
        if source is device:
            return self
        op, trace = Transfer(device, source), mode.trace  # applied as in `dispatch.py`, which needs this class first
        if trace is not None and (deferred := trace.defer(op, (self,), ())):
            return deferred[0]  # type: ignore[no-any-return]
        edge = self._grad_edge()
        (value,), entry = tape.apply(op, [self._read()], (), [edge])
        return Tensor._wrap(value, None if entry is None else edge_of(entry, 0))

    def _logical_layout(self) -> Layout:
        return self._layout or _row_major(self._type.shape)

    def _read(self) -> Array:
        storage = self._storage
        version, whole = storage.version, storage.value
        if type(whole) is not Array:
            whole = storage.read()
        if self._view is None:
            return whole
        seen, where, what = self._cached
        if seen == version:
            if where is whole.meta and type(whole) is Array:
                return Array(whole.buffer, whole.offset + what[0], what[1])
            if not whole.buffer.pins:  # or NumPy may have written since the copy was made
                if where is None:
                    return what  # type: ignore[no-any-return]
                if (trace := mode.trace) is not None and (piece := trace.piece).identity is where and piece.open:
                    return piece.values[what]  # type: ignore[no-any-return]
        steps = steps_between(None, self._view)
        if mode.trace is not None and type(whole) is Array and all(step.place is None for step in steps):
            with untraced():  # as if the last value had been remembered, so that both give the same program
                value = look_through(Tracked(whole), steps).value
        else:
            value = look_through(Tracked(whole), steps).value
        self._remember(version, whole, value)
        return value

    def _remember(self, version: int, whole: Array, value: Array) -> None:
        """Note a view's value without holding it, which would bar writes in place and make it a program's output."""
        if type(value) is Pending:
            self._cached = (version, value.buffer.identity, value.offset)
        elif value.buffer is whole.buffer:
            self._cached = (version, whole.meta, (value.offset - whole.offset, value.meta))
        else:
            self._cached = (version, None, value)

    def _grad_edge(self) -> Edge | None:
        base = self._base
        if base is not None and base._edge is not self._base_edge and self._leads_from(base, True):
            with grad_mode(True):
                derived = look_through(base._tracked(), steps_between(base._view, self._view))
            self._edge, self._base_edge = derived.edge, base._edge
        return self._edge

    def _leads_from(self, base: Tensor, followed: bool) -> bool:
        """Whether this view's steps still start at `base`, which `.data =` or `t_()` may have pointed elsewhere.

        If they do not but the elements are still shared, no gradient can be `followed` between the two.
        """
        if base._storage is not self._storage:
            return False
        step = self._view
        while step is not base._view and step is not None:
            step = step.parent
        if step is not base._view and followed:
            message = "this view's base has changed its shape in place since, so its gradient cannot be followed"
            raise error(RuntimeError, "view", f"{message}. Take the view again")
        return step is base._view

    def _tracked(self) -> Tracked:
        edge = self._grad_edge()
        return Tracked(self._read(), edge)

    def _set_grad_edge(self, edge: Edge | None) -> None:
        old, self._edge = self._edge, edge
        if old is not None and edge is None:
            self._former_leaf = old if isinstance(old[0], Leaf) else None
        if old is not None and edge is not None and old[0].retained and not isinstance(old[0], Leaf):
            moved = [pair for pair in old[0].retained if pair[1]() is self]
            old[0].retained = tuple(pair for pair in old[0].retained if pair[1]() is not self)
            edge[0].retained += tuple((edge[1], owner) for _, owner in moved)

    def _become_leaf(self) -> None:
        """Freezing a tensor for a while loses neither its hooks nor its place in earlier results' histories."""
        self._set_grad_edge(None)
        edge = former = self._former_leaf
        if former is None or former[0].types != (self._type,):
            edge = (Leaf(weakref.ref(self), (self._type,)), 0)
            edge[0].hooks = () if former is None else former[0].hooks
        self._base, self._edge = None, edge

    def _is_leaf(self) -> bool:
        edge = self._grad_edge()
        return edge is None or isinstance(edge[0], Leaf)

    def _check_changeable(self, op: str) -> None:
        """Refuse a change that no gradient could account for."""
        base = self if self._base is None else self._base
        if base._cut_off and mode.grad and base._edge is None:
            message = "this view was taken under no_grad(), so its base's gradient would miss the write"
            raise error(RuntimeError, op, f"{message}. Take it and write to it in the same mode")
        edge = base._edge
        if edge is not None and mode.grad and isinstance(edge[0], Leaf):
            raise error(
                RuntimeError,
                op,
                "a leaf tensor that requires grad, or a view of one, is being used in an in-place operation. "
                "Do it under no_grad(), or on a clone",
            )

    def _repeated_axes(self) -> list[int]:
        """The axes along which all elements are one and the same, as after `expand`."""
        if self._layout is None or 0 in self._shape:
            return []
        return [axis for axis, stride in enumerate(self._layout.strides) if not stride and self._shape[axis] > 1]

    def _check_writable(self, op: str) -> None:
        self._check_changeable(op)
        if self._repeated_axes():
            raise error(RuntimeError, op, "several elements of the written tensor share one place. Clone it first")

    def _assign(self, source: Tensor, op: str) -> Self:
        """Take on the elements of `source`, which has the same type: how every in-place op called `op` ends."""
        self._check_writable(op)
        base, storage = self if self._base is None else self._base, self._storage
        followed = mode.grad and (base._edge is not None or source._grad_edge() is not None)
        if base is not self and not self._leads_from(base, followed):
            base = self
        if followed:
            storage.will_follow()
        with writing:
            if not followed and self._view is not None and self._write_in_place(source):
                return self
            new = source._tracked()
            if followed and new.edge is not None and new.edge[0].retained:  # a leaf's node is its alone
                new = cast("Tracked", new.after())
            if base is not self:
                new = write_through(base._tracked(), steps_between(base._view, self._view), new)
            whole = new.value
            if base._view is not None:
                whole = write_through(Tracked(storage.read()), steps_between(None, base._view), Tracked(whole)).value
            storage.write(whole)
            if followed:
                base._set_grad_edge(new.edge)
        return self

    def _write_in_place(self, source: Tensor) -> bool:
        """Copy straight into a view's elements, if nothing else reads them or if that is what was asked for."""
        storage = self._storage
        pinned = storage.read().buffer.pins
        if has_windows(self._view) or (mode.trace is not None and not pinned):
            return False
        if mode.trace is None and source._storage is storage and _are_one(self._read(), source._read()):
            return True  # as at the end of `x[i] += 1`
        run_pending(SHARED_WRITE)
        with untraced():
            new = source._read()
            if new.buffer.pins or new.buffer is storage.value.buffer:
                new = compacted(new)
            if not pinned and not (storage.is_sole_owner() and storage.value.meta.dense):
                return False
            target = self._read()
        if target.buffer is not storage.value.buffer:
            return False
        copy_into(target, new)
        storage.version += 1
        return True


def _are_one(first: Array, second: Array) -> bool:
    return first.buffer is second.buffer and first.offset == second.offset and first.meta is second.meta


def _share_attribute_names(cls: type[Tensor]) -> None:
    """CPython keeps attributes in compact form only under the names that a class's first instances have used."""
    first = object.__new__(cls)
    for name in Tensor.__annotations__:
        object.__setattr__(first, name, None)


_share_attribute_names(Tensor)
_row_major = functools.lru_cache(maxsize=4096)(Layout.dense)
