"""Finds the tensors that a function can reach, and takes samples of them that two processes can compare."""

from __future__ import annotations

import collections
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anfold
from anfold._core.tracing.jit import Jitted

MOST_ELEMENTS = 512  # in the sample of one tensor
MOST_MEMBERS = 4096  # a longer list is data, and no state
MOST_OBJECTS = 50_000  # that one search visits, the nearest first

RESULT, PARAMETERS = "the result", "the parameters"

_ATOMS = (str, bytes, int, float, type(None), type, ModuleType, np.ndarray, np.generic)
_MEMBERS_OF_MODULES = ("_parameters", "_buffers", "_modules")


class Sample(NamedTuple):
    """Evenly spaced elements, followed by the root mean square of all of them."""

    values: NDArray[np.float64]
    shape: tuple[int, ...]
    bits: int  # of its dtype, or 64 if that is exact
    group: str  # the tensors that play one role are judged together


def results_of(returned: Any) -> dict[str, Sample]:
    """The tensors, numbers and arrays that a call has returned. Each is a group of its own."""
    samples = {}
    for name, value in _search([(RESULT, returned)]):
        if isinstance(value, int | float | np.ndarray | np.generic) and np.asarray(value).dtype.kind in "biuf":
            value = anfold.tensor(np.asarray(value, np.float32))
        if _is_tensor(value) and (sample := _sample(value, name)):
            samples[name] = sample
    return samples


def state_of(function: Any, args: Any, kwargs: Any) -> dict[str, Sample]:
    """The tensors in the arguments, the closure and the globals of a function, or in a module, with their gradients."""
    roots = _members("", function) if isinstance(function, FunctionType) else [("self", function)]
    samples = {}
    for name, value in _search([*roots, ("arguments", args), ("keywords", kwargs)]):
        if _is_tensor(value):
            group = PARAMETERS if type(value).__name__ == "Parameter" else name.rpartition(".")[2]
            samples[name] = _sample(value, group)
            if value.is_leaf and value.grad is not None:
                samples[f"{name}.grad"] = _sample(value.grad, "the gradients")
    return {name: sample for name, sample in samples.items() if sample}


def _is_tensor(value: Any) -> bool:
    """Other subclasses of PyTorch's tensor may communicate when they are read."""
    torch = sys.modules.get("torch")
    return isinstance(value, anfold.Tensor) or (torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter))


def _sample(tensor: Any, group: str) -> Sample | None:
    """It goes by way of a list, since an array would share the tensor's memory, which changes how it is compiled."""
    if not str(tensor.layout).endswith("strided") or tensor.device.type == "meta" or not tensor.numel():
        return None
    flat, is_exact = tensor.detach().reshape(-1), not tensor.is_floating_point()
    flat = flat.abs() if "complex" in str(flat.dtype) else flat
    chosen = flat[:: (len(flat) - 1) // MOST_ELEMENTS | 1].tolist()
    size = (flat if flat.element_size() == 8 and not is_exact else flat.float()).norm().item() / len(flat) ** 0.5
    bits = 64 if is_exact else 8 * flat.element_size()
    return Sample(np.array([*chosen, size], np.float64), tuple(tensor.shape), bits, group)


def _search(roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each object once, under the shortest name that leads to it."""
    queue, seen = collections.deque(roots), dict[int, Any]()
    while queue and len(seen) < MOST_OBJECTS:
        name, value = queue.popleft()
        if isinstance(value, _ATOMS):
            yield name, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield name, value
            if not _is_tensor(value):
                queue.extend(_members(name, value))


def _members(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Jitted):
        return [(name, value.__wrapped__)]
    if isinstance(value, FunctionType):
        return _variables(value)
    if isinstance(value, MethodType):
        return [(name, value.__self__), (name, value.__func__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), (f"{name}.args", value.args), (f"{name}.keywords", value.keywords)]
    if isinstance(value, dict | list | tuple | collections.deque):
        if len(value) > MOST_MEMBERS:
            return []
        if not isinstance(value, Mapping):
            return [(f"{name}[{place}]", each) for place, each in enumerate([*value])]
        pairs = enumerate([*value.items()])  # an optimiser's state has tensors as keys
        return [(f"{name}.{key}" if type(key) is str else f"{name}[{place}]", each) for place, (key, each) in pairs]
    found = []
    for key, each in [*vars(value).items()] if type(value).__dictoffset__ else ():
        is_flattened = key in _MEMBERS_OF_MODULES and isinstance(each, dict)
        found += _members(name, each) if is_flattened else [(f"{name}.{key}", each)]
    return found


def _variables(function: FunctionType) -> list[tuple[str, Any]]:
    """Those of its closure, and the globals that its code names."""
    names, codes = dict[str, None](), [function.__code__]
    for code in codes:
        names.update(dict.fromkeys(code.co_names))
        codes += filter(inspect.iscode, code.co_consts)
    is_ours = function.__globals__.get("__name__", "").startswith(("anfold.", "torch."))
    found = [(name, function.__globals__[name]) for name in names if name in function.__globals__ and not is_ours]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # it has not been assigned yet
            continue
    return found
