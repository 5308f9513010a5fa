"""Our tensors and plain data, in the place of the calls that the pickle of a PyTorch file asks for."""

from __future__ import annotations

import argparse
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anfold._core.functions import api
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Layout
from anfold._core.support.settings import MAX_ELEMENTS, MAX_RANK
from anfold._core.tensor.handle import Tensor
from anfold.serialization._pickles import STORAGE, Call
from anfold.serialization._structure import MAX_NESTING, Placement, Unreadable, tensor_from

_KINDS = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_KINDS |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_STORAGE_TYPES = {
    f"{module}.{kind}Storage": dtypes.dtype_named(name)
    for kind, name in _KINDS.items()
    for module in ("torch", "torch.cuda")
}
_DTYPES = {f"torch.{dtype.name}": dtype for dtype in dtypes.ALL}


class StorageId(NamedTuple):
    """How a pickle refers to a storage of `size` elements."""

    key: str
    dtype: DType
    size: int
    device: str

    @classmethod
    def of(cls, call: Call) -> StorageId:
        match call.arguments:
            case ("storage", type() as kind, str(key), str(device), int(size), *view) if size >= 0 and not any(view):
                return cls(key, _STORAGE_TYPES[vars(kind)["name"]], size, device)
        raise ValueError("it refers to something that is not a whole storage")

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Builder:
    """Builds what `unpickle` gave. `read` gives a storage's bytes, after checking that the file holds as many."""

    def __init__(self, read: Callable[[StorageId], bytes], place: Placement, big_endian: bool) -> None:
        self._read, self._place, self._big_endian = read, place, big_endian
        self._built: dict[int, Any] = {}  # by the id of each part of the tree, so that what was shared is shared
        self._storages: dict[str, tuple[StorageId, Tensor]] = {}

    def build(self, part: Any, depth: int = 0) -> Any:
        value = self._value(part, depth)
        if isinstance(value, StorageId):
            raise Unreadable("holds a bare storage, which Anfold has no object for")
        return value

    def _value(self, part: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise Unreadable(f"contains itself, or is nested more than {MAX_NESTING} deep")
        if not isinstance(part, list | tuple | set | frozenset | dict | Call | type):
            return part
        if id(part) not in self._built:
            self._built[id(part)] = self._new_value(part, depth + 1)
        return self._built[id(part)]

    def _new_value(self, part: Any, depth: int) -> Any:
        if isinstance(part, type):
            if (name := vars(part)["name"]) not in _DTYPES:
                raise Unreadable(f"holds the class or function {name} itself, which is not plain data")
            return _DTYPES[name]
        if isinstance(part, dict):
            return {self.build(key, depth): self.build(entry, depth) for key, entry in part.items()}
        if isinstance(part, Call):
            return self._call(part, depth)
        return type(part)([self.build(entry, depth) for entry in part])

    def _call(self, call: Call, depth: int) -> Any:
        name, arguments = call.name, call.arguments
        if name == STORAGE:
            return StorageId.of(call)
        if name == _WITH_ATTRIBUTES:  # the arguments are a call, the class of its result, and attributes
            function, _, inner, attributes = arguments
            made = self._call(function(*inner), depth + 1)
            return _with_attributes(made, self.build(attributes, depth))
        if name in _TENSORS:
            return self._tensor(self._value(arguments[0], depth), *[self.build(each, depth) for each in arguments[1:]])
        if name == _EMPTY_ARRAY:
            return _array_from_state(*self.build(call.state, depth))
        if name in _FROM_OTHER_DEVICES:
            return self._from_other_device(*[self.build(each, depth) for each in arguments])
        made = _PLAIN[name](*[self.build(each, depth) for each in arguments])
        for key, entry in call.entries:
            made[self.build(key, depth)] = self.build(entry, depth)
        return made if call.state is None else _with_state(made, self.build(call.state, depth))

    def _tensor(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        _: Any = (),
        flags: Any = (),
    ) -> Tensor:
        if not isinstance(storage, StorageId):
            raise ValueError("a tensor has no storage")
        layout = _checked(Layout(tuple(shape), tuple(strides), offset), storage)
        if requires_grad and not storage.dtype.is_floating_point:
            raise ValueError(f"a tensor of {storage.dtype.name} requires grad")
        if storage.key not in self._storages:
            self._storages[storage.key] = storage, self._owner(storage, layout)
        first, owner = self._storages[storage.key]
        if first != storage:
            raise ValueError(f"the storage {storage.key} has two types")
        tensor = owner if owner._logical_layout() == layout else _view(owner, layout)
        return (tensor.neg() if dict(flags).get("neg") else tensor).detach().requires_grad_(bool(requires_grad))

    def _from_other_device(self, data: Any, dtype: Any, device: Any, requires_grad: Any) -> Tensor:
        """A device without storages, such as a TPU, saves a copy of each tensor on the CPU or as a NumPy array."""
        tensor = tensor_from(data, str(device)) if isinstance(data, np.ndarray) else data
        if not isinstance(tensor, Tensor) or not isinstance(dtype, DType) or not isinstance(device, str):
            raise ValueError("a tensor of another device lacks its elements, dtype or device")
        return _parameter(self._place(tensor.to("cpu", dtype), device), requires_grad, None)

    def _owner(self, storage: StorageId, layout: Layout) -> Tensor:
        """All of a storage's elements. Where its first tensor has them all that is no view, and so updates in place."""
        elements = np.frombuffer(self._read(storage), f"u{storage.dtype.itemsize}", storage.size)
        elements = (elements.byteswap() if self._big_endian else elements).view(storage.dtype.numpy)
        if layout.size != storage.size or not layout.size or not layout.is_dense():
            layout = Layout.dense((storage.size,))
        byte_strides = [stride * elements.itemsize for stride in layout.strides]
        array = np.lib.stride_tricks.as_strided(elements, layout.shape, byte_strides, writeable=False)
        return _with_layout(self._place(tensor_from(array, storage.key), storage.device), layout)


def _checked(layout: Layout, storage: StorageId) -> Layout:
    shape, strides, offset = layout
    whole = all(type(number) is int and 0 <= number <= MAX_ELEMENTS for number in (*shape, *strides, offset))
    if not whole or not len(shape) == len(strides) <= MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError("a tensor has an impossible shape, strides or offset")
    if layout.size and layout.span()[1] > storage.size:
        raise ValueError(f"a tensor of shape {list(shape)} lies outside its storage of {storage.size} elements")
    return layout


def _with_layout(tensor: Tensor, layout: Layout) -> Tensor:
    tensor._layout = None if layout == Layout.dense(layout.shape) else layout
    return tensor


def _view(owner: Tensor, layout: Layout) -> Tensor:
    """The elements of `owner`'s storage that `layout` picks."""
    shape, strides, offset = layout
    if not layout.size:
        return _with_layout(owner.new_empty(shape), layout)
    axes = sorted(
        (axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1), key=lambda a: -strides[a]
    )
    x = owner.permute(owner._logical_layout().order()).view(-1)[offset : layout.span()[1]]
    for axis in axes:  # split the last axis into this one and the span of those that follow
        extent, stride = shape[axis], strides[axis]
        rest = x.shape[-1] - (extent - 1) * stride
        x = x.unflatten(-1, (extent, rest)) if rest == stride else x.unfold(-1, rest, stride)
    x = x[..., 0].permute([axes.index(axis) for axis in sorted(axes)])
    x = x.view([extent if axis in axes else 1 for axis, extent in enumerate(shape)])
    return _with_layout((x if x.shape == shape else x.expand(shape)).detach(), layout)


def _parameter(data: Any, requires_grad: Any, hooks: Any, attributes: Any = None) -> Tensor:
    if not isinstance(data, Tensor) or (requires_grad and not data.is_floating_point()):
        raise ValueError("a parameter has no tensor that suits it")
    return _with_attributes(data.detach().requires_grad_(bool(requires_grad)), attributes)


def _with_attributes(tensor: Any, attributes: Any) -> Tensor:
    """Only the user's are kept: none can stand in for a part of the tensor itself."""
    if not isinstance(tensor, Tensor):
        raise ValueError("it gives a tensor's attributes to something else")
    for name, value in (attributes[0] if isinstance(attributes, tuple) else attributes or {}).items():
        if not name.startswith("_") and not hasattr(Tensor, name):
            setattr(tensor, name, value)
    return tensor


def _with_state(made: Any, state: Any) -> Any:
    if isinstance(made, np.dtype):
        return made.newbyteorder(state[1])
    if isinstance(made, argparse.Namespace):
        vars(made).update(state)
    elif isinstance(made, OrderedDict):
        vars(made).update({name: value for name, value in state.items() if not hasattr(made, name)})
    else:
        raise ValueError(f"it gives attributes to a {type(made).__name__}")
    return made


def _numpy_dtype(code: str, *_: object) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcSU]\d{1,6}", code):
        raise Unreadable(f"holds NumPy data of the type {code!r}, which is neither numbers nor text")
    return np.dtype(code)


def _array(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    """With the order "K" the data are row-major in `shape`, and the array is that one with its `axes` permuted."""
    if not isinstance(dtype, np.dtype):
        raise ValueError("an array has no dtype")
    data = data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data
    if order == "K":
        return np.frombuffer(data, dtype).reshape(shape).transpose(axes).copy("K")
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy("K")


def _scalar(dtype: Any, data: Any) -> Any:
    is_empty_text = isinstance(dtype, np.dtype) and not dtype.itemsize
    return dtype.type() if is_empty_text else _array(data, dtype, (), "C")[()]


def _array_from_state(version: Any, shape: Any, dtype: Any, column_major: Any, data: Any) -> Any:
    return _array(data, dtype, shape, "F" if column_major else "C")


def _bytes(text: Any = b"", encoding: Any = None) -> bytes:
    """Pickles spell bytes as Latin-1 text. A number would ask for that much memory."""
    return text.encode("latin-1") if isinstance(text, str) else bytes(memoryview(text))


def _from_entries(kind: Callable[[Any], Any]) -> Callable[..., Any]:
    """Only the pickle's own containers are walked, which are no larger than the file."""

    def make(entries: Any = ()) -> Any:
        if not isinstance(entries, list | tuple | dict):
            raise ValueError(f"it makes a container of a {type(entries).__name__}")
        return kind(entries)

    return make


def _device(*arguments: Any) -> Any:
    try:
        return api.device(*arguments)
    except RuntimeError:
        raise Unreadable(f"holds the device {arguments!r}, which Anfold has no name for") from None


_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_FROM_OTHER_DEVICES = (
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
)
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_EMPTY_ARRAY = "numpy._core.multiarray._reconstruct"
_PLAIN: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _bytes,
    "argparse.Namespace": argparse.Namespace,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "builtins.bytes": _bytes,
    "builtins.complex": complex,
    "builtins.frozenset": _from_entries(frozenset),
    "builtins.set": _from_entries(set),
    "collections.Counter": _from_entries(Counter),
    "collections.OrderedDict": _from_entries(OrderedDict),
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array,
    "numpy.dtype": _numpy_dtype,
    "torch.Size": _from_entries(api.Size),
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.device": _device,
}
_ARGUMENTS_ONLY = ("numpy.ndarray", "torch.Tensor", "torch.nn.parameter.Parameter", *_STORAGE_TYPES, *_DTYPES)

ADMITTED = frozenset({*_PLAIN, *_TENSORS, *_FROM_OTHER_DEVICES, _WITH_ATTRIBUTES, _EMPTY_ARRAY, *_ARGUMENTS_ONLY})
