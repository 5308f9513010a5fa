"""Reading a pickle without running it.

A pickle is a program that imports names and calls them. Here every admitted name stands for a class that only takes
note of what is done to it, so the result is plain containers and `Call`s, and reaches no real class or function.
"""

from __future__ import annotations

import io
import mmap
import pickle
import pickletools
from collections.abc import Container
from typing import Any, ClassVar, Self

STORAGE = "<storage>"  # the name of the call that stands for a persistent id

_OLD_MODULES = {"__builtin__": "builtins", "numpy.core": "numpy._core"}


class ForeignName(Exception):
    """A pickle asks for a name that is not admitted."""


class Call:
    """A call of `name` that a pickle asks for, with the state and the entries that it gives to the result."""

    name: ClassVar[str] = STORAGE
    arguments: tuple[Any, ...]
    state: Any
    entries: list[tuple[Any, Any]]

    def __new__(cls, *arguments: Any) -> Self:
        call = super().__new__(cls)
        call.arguments, call.state, call.entries = arguments, None, []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, program: bytes, admitted: Container[str]) -> None:
        # Python 2 wrote text and bytes alike, and this way either can be had back.
        super().__init__(io.BytesIO(program), encoding="utf-8", errors="surrogateescape")
        self._admitted = admitted
        self.storages: list[Call] = []

    def find_class(self, module: str, name: str) -> type[Call]:
        for old, new in _OLD_MODULES.items():
            module = new + module.removeprefix(old) if module.startswith(old) else module
        if (wanted := f"{module}.{name}") not in self._admitted:
            raise ForeignName(wanted)
        return type("Call", (Call,), {"name": wanted})

    def persistent_load(self, pid: Any) -> Call:
        self.storages.append(Call(*pid))
        return self.storages[-1]


def unpickle(source: io.BytesIO | mmap.mmap, admitted: Container[str]) -> tuple[Any, list[Call]]:
    """The next pickle in `source`, and its persistent ids. A name that it does not call comes as a class."""
    start = source.tell()
    # The unpickler takes memory for whatever length or memo slot a pickle states, so those are checked first.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(source)):  # type: ignore[arg-type]
        if opcode.name.startswith("EXT"):  # it would pass `find_class` by
            raise ForeignName(f"extension code {argument}")
        if opcode.name.endswith("PUT") and int(argument or 0) > count:
            raise ValueError(f"its pickle uses the memo slot {argument} after only {count} steps")
    length = source.tell() - start
    source.seek(start)
    unpickler = _Unpickler(source.read(length), admitted)
    return unpickler.load(), unpickler.storages
