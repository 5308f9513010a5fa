"""Guards: the Python values that a trace depended on, laid out so that checking them costs next to nothing."""

from __future__ import annotations

import enum
import operator
import reprlib
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np

from anfold._core.tensor.handle import Tensor


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING = _Missing()
_TENSOR_FIELDS = frozenset(Tensor.__annotations__)

Reader = Callable[[Any, Any, Any], Any]  # such as `dict.get` or `getattr`: a holder, a key and a default


class Probe(NamedTuple):
    """One entry of a dict, or one attribute, with the value that it had before the trace."""

    reader: Reader
    holder: Any
    key: Any
    before: Any
    label: str

    def read(self) -> Any:
        try:
            return self.reader(self.holder, self.key, MISSING)
        except ValueError:  # an empty closure cell
            return MISSING

    def write(self, value: Any) -> None:
        if self.reader is dict.get:
            self.holder.pop(self.key, None) if value is MISSING else operator.setitem(self.holder, self.key, value)
        else:
            delattr(self.holder, self.key) if value is MISSING else setattr(self.holder, self.key, value)


class Snapshot(NamedTuple):
    """The members of a list, set or deque, or the keys of a dict, before the trace."""

    container: Any
    before: list[Any]
    label: str
    ordered: bool = True  # off for an object's attributes

    def read(self) -> list[Any]:
        return list(self.container)

    def changed(self) -> bool:
        return len(self.container) != len(self.before) or not all(map(same, self.container, self.before))

    def write(self, members: list[Any]) -> None:
        if isinstance(self.container, dict):  # probes write its entries, so only their order is left
            for key in filter(self.container.__contains__, members):
                self.container[key] = self.container.pop(key)
            return
        self.container.clear()
        (self.container.update if isinstance(self.container, set) else self.container.extend)(members)


class Gauge(NamedTuple):
    """State that can be read but not put back, such as the bytes of a NumPy array."""

    read: Callable[[], object]
    before: object
    label: str


class _Identity:
    """Equal only for the very same object, which it keeps alive so that its address is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def fingerprint(value: Any) -> object:
    """Equal for two values only if no code can tell them apart. Floats compare by their bits."""
    kind: Any = type(value)
    if kind in (int, bool, str, bytes, range, MethodType, BuiltinMethodType) or value is None:
        return kind, value
    if kind is float:
        return kind, struct.pack("d", value)
    if isinstance(value, tuple):
        return kind, *map(fingerprint, value)
    if kind is slice:
        return kind, fingerprint((value.start, value.stop, value.step))
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if kind.__module__.startswith("anfold.") and kind.__hash__ not in (None, object.__hash__):
        return _Identity(value) if isinstance(value, Tensor) else (kind, value)
    return _Identity(value)


def same(first: Any, second: Any) -> bool:
    return first is second or fingerprint(first) == fingerprint(second)


def members_of(value: object) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def user_attributes(tensor: Tensor) -> list[str]:
    """The names of the attributes that the user has put on a tensor."""
    attributes = vars(tensor)
    return [] if _TENSOR_FIELDS.issuperset(attributes) else [name for name in attributes if name not in _TENSOR_FIELDS]


def is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return isinstance(value, int | float | str | bytes | enum.Enum | _Missing | None)


def shown(value: Any) -> str:
    if isinstance(value, int | float | str | _Missing | None):
        return reprlib.repr(value)
    return f"a {type(value).__name__}"


class Guards:
    def __init__(self, probes: Iterable[Probe], snapshots: Iterable[Snapshot], gauges: Iterable[Gauge]) -> None:
        self._probes, self._snapshots, self._gauges = list(probes), list(snapshots), list(gauges)
        self._containers = [snapshot.container for snapshot in self._snapshots]
        self._lengths = [len(snapshot.before) for snapshot in self._snapshots]
        self._sequences = [each.container for each in self._snapshots if each.ordered and each.before]
        self._groups = []
        for reader in dict.fromkeys(probe.reader for probe in self._probes):
            _, holders, keys, _, _ = zip(*[probe for probe in self._probes if probe.reader is reader])
            self._groups.append((reader, holders, keys))
        self._passed: list[Any] | None = None  # the very objects that were last found right

    def hold(self) -> bool:
        if list(map(len, self._containers)) != self._lengths:
            return False
        for read, before, _ in self._gauges:
            if read() != before:
                return False
        try:
            found = list(chain.from_iterable(self._sequences))
            for reader, holders, keys in self._groups:
                found += map(reader, holders, keys, repeat(MISSING))
        except ValueError:
            return self.failure() is None
        if self._passed is None or not all(map(operator.is_, found, self._passed)):
            if self.failure() is not None:
                return False
            self._passed = found
        return True

    def failure(self) -> str | None:
        """What has changed since the trace, if anything."""
        for probe in self._probes:
            if not same(now := probe.read(), probe.before):
                before, after = shown(probe.before), shown(now)
                return f"{probe.label} changed from {before} to {'another one' if after == before else after}"
        for snapshot in self._snapshots:
            if snapshot.changed():
                return f"the members of {snapshot.label} changed"
        for read, reading, label in self._gauges:
            if read() != reading:
                return f"the state of {label} changed"
        return None
