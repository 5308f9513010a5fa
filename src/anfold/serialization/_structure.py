"""Nested state as JSON that names its arrays. docs/checkpoints.md describes the format."""

from __future__ import annotations

import argparse
import base64
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anfold._core.functions import api
from anfold._core.functions.exchange import values_of
from anfold._core.functions.properties import elements_of
from anfold._core.ir.dtypes import ALL, BY_NUMPY, DType
from anfold._core.runtime.arrays import copy_from_numpy
from anfold._core.support.errors import error
from anfold._core.support.foreign import type_name
from anfold._core.tensor.handle import Tensor

MAX_NESTING = 100  # real state is under 10 deep, and this many levels fit Python's stack wherever they are walked

_WIDE_UNSIGNED = {*map(np.dtype, ("uint16", "uint32", "uint64"))}  # NumPy's random state is uint32
_DTYPES = {dtype.name: dtype for dtype in ALL}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}

Path: TypeAlias = tuple[object, ...]
Placement: TypeAlias = Callable[[Tensor, str], Tensor]  # moves a CPU tensor, given the name of the device it was on


class Unreadable(Exception):
    """Its message says what is wrong with a file, and follows the file's name."""


def tensor_from(array: NDArray[Any], name: str) -> Tensor:
    """A copy of elements that came from a file."""
    if array.dtype not in BY_NUMPY:
        raise ValueError(f"the tensor {name!r} has the unsupported dtype {array.dtype}")
    if array.dtype == np.bool_:  # PyTorch takes any byte but zero as true, and our kernels expect 0 or 1
        array = np.asarray(array.view(np.uint8) != 0)
    return Tensor._wrap(copy_from_numpy(array))


class Encoder:
    """Turns state into plain data, and gathers its arrays under the names of their places."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self._first_names: dict[object, str] = {}

    def encode(self, value: object, path: Path = ()) -> Any:
        if len(path) > MAX_NESTING:
            raise error(ValueError, "save", f"the state contains itself, or is nested more than {MAX_NESTING} deep")
        match value:
            case None | bool() | int() | float() | str():
                return value
            case Tensor():
                return self._tensor(value, path)
            case np.ndarray() if value.dtype in BY_NUMPY or value.dtype in _WIDE_UNSIGNED:
                return {"numpy": self._add(value, path)}
            case np.bool_() | np.integer() | np.floating():
                return value.item()
            case Mapping():
                inner = [((*path, key), key, entry) for key, entry in value.items()]
                data = {"dict": [[self.encode(key, place), self.encode(entry, place)] for place, key, entry in inner]}
                versions = getattr(value, "_metadata", None) if isinstance(value, OrderedDict) else None
                return data if versions is None else data | {"metadata": self.encode(versions, (*path, "_metadata"))}
            case argparse.Namespace():  # a reader that does not know the flag gives a dict
                return self.encode(vars(value), path) | {"namespace": True}
            case list() | tuple() | set() | frozenset():
                entries = [self.encode(entry, (*path, number)) for number, entry in enumerate(value)]
                return next(({tag: entries} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), entries)
            case bytes() | bytearray():
                return {"bytes": base64.b64encode(value).decode()}
            case DType():
                return {"dtype": value.name}
            case api.device():
                return {"device": str(value)}
        place = "".join(f"[{key!r}]" for key in path) or "the top"
        advice = "its state_dict()" if hasattr(value, "state_dict") else "tensors, numbers, strings, lists and dicts"
        raise error(
            TypeError, "save", f"cannot store the object at {place} ({type_name(value)}). Save {advice} instead"
        )

    def _tensor(self, tensor: Tensor, path: Path) -> dict[str, Any]:
        """A tied tensor is written under each of its names, for other tools, and read back from the first."""
        name = self._add(values_of(tensor, "save"), path)
        first = self._first_names.setdefault(elements_of(tensor), name)
        return {"tensor": first, "on": str(tensor.device), "requires_grad": tensor.requires_grad}

    def _add(self, array: NDArray[Any], path: Path) -> str:
        name = ".".join(map(str, path)) if path else "tensor"
        while name in self.arrays or name == "__metadata__":
            name += "~"
        self.arrays[name] = np.asarray(array, order="C")
        return name


class Decoder:
    """Rebuilds state. Plain data that no encoder wrote raises a `ValueError` or a `TypeError`.

    It takes each array out of `arrays` as it goes, so that the file's contents are never in memory twice.
    """

    def __init__(self, arrays: dict[str, NDArray[Any]], place: Placement) -> None:
        self._arrays, self._place = arrays, place
        self._tensors: dict[str, Tensor] = {}

    def decode(self, data: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        match data:
            case list():
                return [self.decode(entry, depth + 1) for entry in data]
            case {"tensor": str(name), "on": str(device), "requires_grad": bool(requires_grad)}:
                return self.tensor(name, device).detach().requires_grad_(requires_grad)
            case {"numpy": str(name)}:
                return self._take(name)
            case {"dict": list(pairs), "metadata": dict(versions)}:
                state = OrderedDict(self.decode({"dict": pairs}, depth))
                vars(state)["_metadata"] = self.decode(versions, depth + 1)
                return state
            case {"dict": list(pairs), "namespace": True}:
                return argparse.Namespace(**self.decode({"dict": pairs}, depth))
            case {"dict": list(pairs)}:
                return {self.decode(key, depth + 1): self.decode(entry, depth + 1) for key, entry in pairs}
            case {"bytes": str(text)}:
                return base64.b64decode(text, validate=True)
            case {"dtype": str(name)} if name in _DTYPES:
                return _DTYPES[name]
            case {"device": str(name)}:
                return api.device(name)
            case dict():
                ((tag, entries),) = data.items()
                if tag not in _COLLECTIONS:
                    raise ValueError(f"it has an entry of the unknown kind {tag!r}")
                return _COLLECTIONS[tag](self.decode(entries, depth))
        return data

    def tensor(self, name: str, device: str = "cpu") -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._place(tensor_from(self._take(name), name), device)
        return self._tensors[name]

    def _take(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            raise ValueError(f"it lacks the tensor {name!r}")
        return self._arrays.pop(name)
