"""From a list of samples to a batch of tensors."""

import copy
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from anfold._core.functions import api
from anfold._core.ir.dtypes import float64
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor


def default_convert(data: Any) -> Any:
    """One sample, with tensors in the place of its NumPy arrays and of other libraries' tensors."""
    if isinstance(data, np.ndarray | np.generic):
        return data if data.dtype.kind in "OSU" else api.tensor(data)
    if isinstance(data, Tensor | str | bytes):
        return data
    if hasattr(data, "__dlpack__"):
        return api.from_dlpack(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, Sequence):
        return _sequence_like(data, map(default_convert, data))
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the matching tensors, arrays and numbers of samples that have one structure. Strings stay as they are."""
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray) and first.dtype.kind in "OSU":
        raise error(TypeError, "default_collate", f"cannot make a tensor of arrays of dtype {first.dtype}")
    if isinstance(first, np.ndarray | np.generic) and all(isinstance(x, np.ndarray | np.generic) for x in batch):
        _require_equal("shape", [sample.shape for sample in batch])
        return api.tensor(np.stack(batch))
    if isinstance(first, Tensor) or hasattr(first, "__dlpack__"):
        tensors = [api.as_tensor(default_convert(sample)) for sample in batch]
        _require_equal("shape", [tuple(tensor.shape) for tensor in tensors])
        return api.stack(tensors)
    if isinstance(first, int | float | np.generic):
        return api.tensor(batch, dtype=float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _mapping_like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        _require_equal("length", [len(sample) for sample in batch])
        return _sequence_like(first, map(default_collate, zip(*batch)))
    message = f"samples must hold tensors, arrays, numbers, strings, dicts or lists, got {type(first).__name__}"
    raise error(TypeError, "default_collate", message)


def _require_equal(what: str, values: Sequence[object]) -> None:
    for number, value in enumerate(values):
        if value != values[0]:
            message = f"sample 0 has {what} {values[0]} and sample {number} has {value}. Pad them in a collate_fn"
            raise error(RuntimeError, "default_collate", message)


def _mapping_like(model: Mapping[Any, Any], entries: dict[Any, Any]) -> Mapping[Any, Any]:
    if not isinstance(model, MutableMapping):
        return entries
    result = copy.copy(model)
    result.update(entries)
    return result


def _sequence_like(model: Any, entries: Iterable[Any]) -> Any:
    return type(model)(*entries) if hasattr(model, "_fields") else list(entries)
