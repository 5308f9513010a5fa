"""The pairs of a jitted call: each PyTorch tensor that it uses has a *twin*, which is one of our tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from anfold._core.differentiation.tape import Edge
from anfold._core.functions import api
from anfold._core.ir.dtypes import DType
from anfold._core.runtime.arrays import Array
from anfold._core.runtime.device import CPU
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.recording import Recording
from anfold._pytorch import private
from anfold._pytorch.memory import OUR_DTYPES, THEIR_DTYPES, LentBuffer, LentStorage, Spares, geometry, is_shared

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_AS_THEY_ARE = frozenset({int, float, bool, str, type(None), type(...)})
_FORMATS = {getattr(torch, each.name): each for each in (*api.memory_format, *api.layout)}


class Deferred(torch.Tensor):
    """A result inside a jitted call. It has no memory, and turns into an ordinary tensor before PyTorch gets it."""

    _twin: Tensor
    _hand_back: Any = None  # and still None for what compiled code gives back of a tensor that it has kept

    def as_subclass(self, cls: Any) -> Any:
        """No mode is shown this call."""
        _make_real(self)
        return self.as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only where the call's own mode is not, as in another thread."""
        _make_real((args, kwargs))
        return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, past the point at which PyTorch would have recorded a gradient."""
        followed = torch.is_grad_enabled() and func is not torch.ops.aten.detach.default
        if followed and any(each._twin.requires_grad for each in _deferred_in((args, kwargs))):
            message = (
                f"compiled code called {func} on a pending tensor that requires grad. Call it in autograd.Function"
            )
            raise error(RuntimeError, "jit", message)
        return cls.__torch_function__(func, types, args, kwargs)


def _deferred_in(value: Any) -> list[Deferred]:
    if isinstance(value, tuple | list | dict):
        return [each for member in (value.values() if type(value) is dict else value) for each in _deferred_in(member)]
    return [value] if type(value) is Deferred else []


def _make_real(arguments: Any) -> None:
    for tensor in _deferred_in(arguments):
        if type(tensor) is Deferred and tensor._hand_back is None:
            raise error(RuntimeError, "jit", "compiled code has kept a pending tensor. Call it in autograd.Function")
        if type(tensor) is Deferred:
            tensor._hand_back("code that jit does not see uses a tensor")
        if type(tensor) is Deferred:
            raise error(RuntimeError, "jit", "this tensor comes from a call that failed, and has no value")


class Twins:
    """Holds the real tensors that it has met, so that their ids stay theirs, and the deferred ones only weakly."""

    def __init__(self, recording: Recording, hand_back: Callable[[str], None]) -> None:
        self.of_real: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self.deferred: list[weakref.ref[Deferred]] = []
        self.storages: dict[int, list[LentStorage]] = {}  # by the address of PyTorch's storage
        self.sources: dict[Edge, torch.Tensor] = {}  # where our tape ends and PyTorch's history begins
        self.with_grad: dict[int, tuple[torch.Tensor, Tensor]] = {}  # real tensors whose `.grad` is now their twin's
        self.shown_gradients: dict[int, Any] = {}  # of those; kept, since an optimiser asks for each several times
        self.unversioned: dict[int, Tensor] = {}  # what `.data` has given of real tensors
        self.spares = Spares()
        self._recording, self._hand_back = recording, hand_back

    def ours(self, value: Any) -> Any:
        """An argument as our functions take it. Raises `NotImplementedError` for one that only PyTorch can use."""
        kind = type(value)
        if kind is Deferred:
            if value._hand_back is not self._hand_back:
                raise NotImplementedError("a tensor of another call")
            return value._twin
        if kind in _AS_THEY_ARE:
            return value
        if kind in PLAIN:
            pair = self.of_real.get(id(value))
            return pair[1] if pair else self._twin_of(value)
        if kind is list or kind is tuple:
            return kind([self.ours(member) for member in value])
        if kind is slice:
            return slice(self.ours(value.start), self.ours(value.stop), self.ours(value.step))
        if isinstance(value, tuple | list):
            return self.ours(tuple(value) if isinstance(value, tuple) else list(value))
        if kind is torch.device and value.type == "cpu":
            return "cpu"
        if kind in (torch.dtype, torch.memory_format, torch.layout) and (
            found := OUR_DTYPES.get(value) or _FORMATS.get(value)
        ):
            return found
        if isinstance(value, torch.Tensor | Tensor) or kind.__module__.partition(".")[0] == "torch":
            raise NotImplementedError(kind.__name__ if isinstance(value, torch.Tensor | Tensor) else str(value))
        return value

    def theirs(self, value: Any) -> Any:
        """A result of our functions as PyTorch would give it."""
        if type(value) is Tensor:
            known = value._foreign and value._foreign()
            return self._deferred(value) if known is None else known
        if type(value) in _AS_THEY_ARE and type(value) is not str:
            return value
        if isinstance(value, tuple | list):
            members = [self.theirs(member) for member in value]
            return members if isinstance(value, list) else tuple(members)
        if type(value) is DType:
            return THEIR_DTYPES[value]
        raise NotImplementedError(f"a result of type {type(value).__name__}")

    def _deferred(self, twin: Tensor) -> Deferred:
        if twin._device is not CPU:
            raise NotImplementedError(str(twin._device))
        dtype, shape = twin._type
        strides = twin._layout and twin._layout.strides
        tensor: Deferred = private.memoryless(Deferred, shape, strides, dtype=THEIR_DTYPES[dtype])
        tensor._twin, tensor._hand_back = twin, self._hand_back
        twin._foreign = reference = weakref.ref(tensor)
        self.deferred.append(reference)
        return tensor

    def _twin_of(self, tensor: torch.Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            raise NotImplementedError(f"a tensor on {tensor.device}" if not tensor.is_cpu else "a tensor's layout")
        meta, layout, nbytes = geometry(tensor.dtype, tensor.shape, tensor.stride())
        twin = object.__new__(Tensor)
        twin._storage, twin._type, twin._edge = self._storage_for(tensor, meta, nbytes), meta.type, None
        twin._layout, twin._foreign = layout, weakref.ref(tensor)
        self.of_real[id(tensor)] = tensor, twin
        if tensor.requires_grad:
            self.follow(tensor, twin)
        return twin

    def follow(self, tensor: torch.Tensor, twin: Tensor) -> None:
        """Let the twin of a real tensor require grad."""
        twin._become_leaf()
        assert twin._edge is not None
        self.sources[twin._edge] = tensor

    def _storage_for(self, tensor: torch.Tensor, meta: Any, nbytes: int) -> LentStorage:
        """Tensors on the very same elements share one. Those that only overlap are pinned, as if NumPy had them."""
        memory, address = tensor.untyped_storage(), tensor.data_ptr()
        siblings, pinned = self.storages.setdefault(memory.data_ptr(), []), is_shared(tensor, memory)
        for other in siblings:
            source = other.source
            start, found = source.data_ptr(), geometry(source.dtype, source.shape, source.stride())
            if start == address and found.meta is meta:
                return other
            if start < address + nbytes and address < start + found.nbytes:
                pinned = True
                self._pin(other)
        storage = LentStorage(Array(LentBuffer(tensor, address, nbytes), 0, meta))
        storage.source, storage.unversioned, storage.value.buffer.pins = tensor, 0, int(pinned)
        siblings.append(storage)
        return storage

    def _pin(self, storage: LentStorage) -> None:
        if type(storage.value) is not Array:
            self._recording.run("a tensor overlaps one that was written")
        if not storage.value.buffer.pins:
            if not storage.is_sole_owner():
                storage.claim()
            storage.value.buffer.pins = 1

    def is_untouched(self, tensor: Any) -> bool:
        """Whether this is a real tensor that no pending op reads or writes."""
        return (
            type(tensor) in PLAIN
            and tensor.layout is torch.strided
            and tensor.untyped_storage().data_ptr() not in self.storages
        )

    def grad_owner(self, tensor: torch.Tensor) -> Tensor:
        """The twin of a tensor, which from now on holds its `.grad`."""
        twin: Tensor = self.ours(tensor)
        if type(tensor) is not Deferred and id(tensor) not in self.with_grad:
            twin._grad = self.ours(tensor.grad)
            self.with_grad[id(tensor)] = tensor, twin
        return twin
