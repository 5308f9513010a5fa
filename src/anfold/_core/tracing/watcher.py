"""Finds the Python state that a trace depends on, by looking at each user function as it is entered."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import pickle
import random
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.frontend.tensor import Tensor
from anfold._core.support.errors import PACKAGE_FOLDER
from anfold._core.tracing.bytecode import Chain, reads_of
from anfold._core.tracing.guards import MISSING, Guards, Probe, Reader, Snapshot, same, user_attributes

_SEQUENCES = (list, set, deque)
_ATOMS = (int, float, str, bytes, type(None), FunctionType, CodeType, type(MISSING))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_APPENDERS = frozenset({"append", "appendleft", "extend", "add"})  # they read nothing of their container
_LIBRARIES = (PACKAGE_FOLDER, os.path.dirname(np.__file__) + os.sep, "<frozen ")
_GENERATED_IN = ("anfold.", "namedtuple_")  # generated constructors have no file, only the name of a module
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_STATELESS_MODULES = sys.stdlib_module_names - {"random"}
_COMPUTED = object()
SEARCH_LIMIT = 1024  # larger containers hold data, not the objects that a function counts in


@functools.cache
def is_user_file(file: str) -> bool:
    if file.startswith(_STANDARD_LIBRARY):
        return "-packages" in file and not file.startswith(_LIBRARIES)
    return not file.startswith(_LIBRARIES)


def is_module(value: object) -> bool:
    return hasattr(type(value), "named_modules")


class Watcher:
    """Remembers values as they are when first seen, which is before the code that names them runs.

    A chain such as `self.config.scale` is followed exactly. An object at the end of one may go anywhere, so it is
    *exposed*: a container is watched whole, and any other object in each attribute that some user code names.
    """

    def __init__(self) -> None:
        self.probes: dict[tuple[int, Any], Probe] = {}
        self.snapshots: dict[int, Snapshot] = {}
        self.strings: set[str] = set()  # the constants of user code, outside optimisers
        self.stepping = False
        self.settings: set[tuple[int, Any]] = set()  # optimisers' numbers, which are either fed anew or not used
        self.roots: list[object] = []  # what certainly outlives the trace, beside globals and classes
        self._arrays: list[tuple[NDArray[Any], bytes, str]] = []
        self._exposed: dict[int, object] = {}
        self._objects: list[tuple[object, str]] = []  # the exposed ones that have attributes
        self._attributes: set[str] = set()
        self._methods: set[str] = set()
        self._lasting: dict[int, object] = {}  # holders that certainly outlive the trace
        self._appended: dict[int, str] = {}  # the attributes of modules that are appended to
        self._read: set[int] = set()
        self._closures: list[tuple[FrameType, dict[str, Any]]] = []
        self._importing: FrameType | None = None
        self._streams: dict[int, tuple[Callable[[], bool], str]] = {}  # whether each has advanced, and its label
        self._entered: set[tuple[CodeType, int]] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        profiler: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if profiler is None or callable(profiler):
                sys.setprofile(profiler)
            else:
                profiler.enable()  # cProfile's, which is no function

    def pause(self) -> bool:
        """Stop watching code that is not the user's, which being watched makes several times slower."""
        watching = sys.getprofile() == self._on_event
        if watching:
            sys.setprofile(None)
        return watching

    def resume(self, paused: bool) -> None:
        if paused:
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            if self._importing is not None or not is_user_file(frame.f_code.co_filename):
                return
            if frame.f_code.co_name == "<module>":  # it runs once, whether traced or not
                self._importing = frame
            elif not frame.f_globals.get("__name__", "").startswith(_GENERATED_IN):
                self._enter(frame)
        elif frame is self._importing and event == "return":
            self._importing = None

    def _enter(self, frame: FrameType) -> None:
        code, variables, namespace = frame.f_code, frame.f_locals, frame.f_globals
        reads, known = reads_of(code), (code, id(namespace)) in self._entered
        if code.co_freevars:
            self._closures.append((frame, {name: variables.get(name, MISSING) for name in code.co_freevars}))
        if not self.stepping:
            self.strings |= reads.strings
        if not known:
            self._entered.add((code, id(namespace)))
            self._lasting[id(namespace)] = namespace
            self._add_names(reads.attributes - self._attributes, reads.methods - self._methods)
        for chain in reads.chains:
            if chain.scope != "global":
                self._follow(variables.get(chain.name), chain, reads.reflects)
            elif not known:
                self._follow(self.probe(dict.get, namespace, chain.name, chain.name), chain, reads.reflects)

    def probe(self, reader: Reader, holder: object, key: Any, label: str) -> Any:
        """Watch one place, and give what it holds now."""
        value = reader(holder, key, MISSING)
        if (id(holder), key) not in self.probes:
            self.probes[id(holder), key] = Probe(reader, holder, key, value, label)
        return value

    def _follow(self, value: Any, chain: Chain, reflects: bool) -> None:
        label, from_module = chain.name, False
        for is_attribute, key in chain.steps:
            if isinstance(value, Tensor):
                value._note()
                if not is_attribute or hasattr(Tensor, key):
                    return
            if is_attribute and key in _APPENDERS and isinstance(value, _SEQUENCES):
                if from_module:
                    self._appended[id(value)] = label.rpartition(".")[2]
                return
            if from_module := is_module(value):
                self.expose(value, label)
            inner = f"{label}.{key}" if is_attribute else _item_label(label, key)
            if is_attribute:
                found = self._attribute(value, key, inner)
            elif type(value) is dict and isinstance(key, int | str):
                found = self.probe(dict.get, value, key, inner)
            else:
                found = _COMPUTED
            if found is _COMPUTED:
                self._add_names({key for is_attribute, key in chain.steps if is_attribute} - self._attributes, set())
                break
            value, label = found, inner
        self._read.add(id(value))
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not label.startswith("."):
            self._streams[id(value)] = (lambda: not self._unreachable({id(value)}), label)
        self.expose(value, label)
        if reflects and not isinstance(value, Tensor | ModuleType) and not callable(value):
            for member, inner in self._watch_attributes(value, label):
                self.expose(member, inner)

    def _attribute(self, owner: object, name: str, label: str) -> Any:
        """Watch where an attribute comes from, without running any code. `_COMPUTED` if code would have to run."""
        if isinstance(owner, _ATOMS) and not isinstance(owner, FunctionType):
            return MISSING
        if isinstance(owner, ModuleType) and owner.__name__ in _STATELESS_MODULES:
            return MISSING
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        home = next((each for each in classes if name in vars(each)), None)
        inherited = MISSING if home is None else vars(home)[name]
        if isinstance(inherited, MemberDescriptorType) and not isinstance(owner, type):
            return self.probe(getattr, owner, name, label)
        if (own := _attributes_of(owner)) is not None and not isinstance(inherited, property):
            if isinstance(owner, ModuleType):
                self._lasting[id(own)] = own
            if (value := self.probe(dict.get, own, name, label)) is not MISSING:
                return value
        if home is None:
            return _COMPUTED
        if is_user_file(getattr(sys.modules.get(home.__module__), "__file__", None) or PACKAGE_FOLDER):
            for each in classes[: classes.index(home) + 1]:
                self._lasting[id(each)] = each
                self.probe(_class_attribute, each, name, label)
        if isinstance(inherited, FunctionType) and is_user_file(inherited.__code__.co_filename):
            return MISSING  # a method, which is looked at when it is entered
        return _COMPUTED if hasattr(inherited, "__get__") else inherited

    def expose(self, value: Any, label: str) -> None:
        pending = [(value, label)]
        while pending:
            value, label = pending.pop()
            if isinstance(value, _ATOMS) or id(value) in self._exposed:
                continue
            if isinstance(value, Tensor):
                names = user_attributes(value)
                pending += [(self.probe(dict.get, vars(value), name, f"{label}.{name}"), label) for name in names]
                continue
            self._exposed[id(value)] = value
            if isinstance(value, dict):
                pending += self._watch_dict(value, label, _item_label)
            elif isinstance(value, (*_SEQUENCES, tuple)):
                if not isinstance(value, tuple):
                    self.snapshots[id(value)] = Snapshot(value, list(value), label)
                pending += [(member, f"{label}[{place}]") for place, member in enumerate(value)]
            elif isinstance(value, np.ndarray):
                self._arrays.append((value, value.tobytes(), label))
            elif isinstance(value, MethodType | BuiltinMethodType):
                pending += [] if isinstance(value.__self__, ModuleType) else [(value.__self__, label)]
            elif isinstance(value, _GENERATORS):
                self._streams[id(value)] = (_notices_draws(value), label)
            elif is_module(value) or hasattr(type(value), "get_last_lr") or isinstance(value, Mapping | Sequence):
                pending += self._watch_attributes(value, label)
            else:
                self._objects.append((value, label))
                pending += self._named_attributes(value, label, self._attributes, self._methods)
                if hasattr(type(value), "add_param_group"):
                    pending.append(self._parameter_groups(value, f"{label}.param_groups"))

    def _watch_attributes(self, owner: object, label: str) -> list[tuple[Any, str]]:
        own = _attributes_of(owner)
        if own is None or id(own) in self._exposed:
            return []
        self._exposed[id(own)] = own
        return self._watch_dict(own, label, "{}.{}".format)

    def _parameter_groups(self, optimizer: object, label: str) -> tuple[Any, str]:
        groups = self.probe(dict.get, vars(optimizer), "param_groups", label)
        for group in groups if isinstance(groups, list) else ():
            self.settings.update((id(group), key) for key, value in group.items() if holds_floats(value))
        return groups, label

    def _watch_dict(self, entries: dict[Any, Any], label: str, join: Callable[..., str]) -> list[tuple[Any, str]]:
        self.snapshots[id(entries)] = Snapshot(entries, list(entries), label)
        labels = {key: join(label, key) for key in entries}
        return [(self.probe(dict.get, entries, key, inner), inner) for key, inner in labels.items()]

    def _add_names(self, attributes: Iterable[str], methods: Iterable[str]) -> None:
        attributes, methods = set(attributes), set(methods)
        self._attributes |= attributes
        self._methods |= methods
        for owner, label in list(self._objects) if attributes or methods else ():
            for value, inner in self._named_attributes(owner, label, attributes, methods):
                self.expose(value, inner)

    def _named_attributes(
        self, owner: object, label: str, attributes: set[str], methods: set[str]
    ) -> list[tuple[Any, str]]:
        own = _attributes_of(owner) or {}
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        names = attributes.intersection([*own, *[name for each in classes[:-1] for name in vars(each)]])
        names |= {name for name in methods.intersection(own) if callable(own[name])}
        found = [(self._attribute(owner, name, f"{label}.{name}"), f"{label}.{name}") for name in sorted(names)]
        return [pair for pair in found if pair[0] is not _COMPUTED]

    def settle(self, is_traced: Callable[[object], bool]) -> None:
        """Find the closure cells, and forget what turns out to have been made during the trace."""
        for frame, values in self._closures:
            for function in gc.get_referents(frame):  # only a finished frame shows its function
                if isinstance(function, FunctionType) and function.__code__ is frame.f_code:
                    for (name, value), cell in zip(values.items(), function.__closure__ or ()):
                        probe = Probe(getattr, cell, "cell_contents", value, name)
                        self.probes.setdefault((id(cell), probe.key), probe)
                    break
        self._closures.clear()
        late = {place for place, probe in self.probes.items() if is_traced(probe.before)}
        self.probes = {place: probe for place, probe in self.probes.items() if place not in late}
        logs = {place for place, name in self._appended.items() if name not in self._attributes} - self._read
        unwatched = {holder for holder, _ in late} | logs
        for place, snapshot in list(self.snapshots.items()):
            if place in unwatched or any(map(is_traced, snapshot.before)):
                del self.snapshots[place]
        changed = {place for (place, _), probe in self.probes.items() if not same(probe.read(), probe.before)}
        changed |= {place for place, snapshot in self.snapshots.items() if snapshot.changed()}
        if passing := self._unreachable(changed - set(self._lasting)):
            self.probes = {place: probe for place, probe in self.probes.items() if place[0] not in passing}
            self.snapshots = {place: each for place, each in self.snapshots.items() if place not in passing}

    def _unreachable(self, places: set[int]) -> set[int]:
        """Those of the objects at `places` that the traced function can no longer get at."""
        pending = deque([*self.roots, *[p.before for p in self.probes.values() if id(p.holder) in self._lasting]])
        seen: set[int] = set()
        while pending and places:
            value = pending.popleft()
            if id(value) in seen or id(value) in self._lasting or isinstance(value, ModuleType | type):
                continue
            seen.add(id(value))
            places.discard(id(value))
            if isinstance(value, FunctionType):
                pending += (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
            elif isinstance(value, Tensor):
                pending.append(vars(value))
            elif type(value).__module__.startswith("anfold._core") and not is_module(value):
                pending.append(getattr(value, "__wrapped__", None))
            elif id(value) in self._exposed or not isinstance(value, list | dict) or len(value) <= SEARCH_LIMIT:
                pending += gc.get_referents(value)
                pending.append(_attributes_of(value))  # from Python 3.13 on, the referents may be only its values
        return places

    def changes(self) -> list[tuple[Probe | Snapshot, Any]]:
        """The watched places that the trace has changed, with what they hold now."""
        found: list[tuple[Probe | Snapshot, Any]] = []
        for snapshot in self.snapshots.values():
            container = snapshot.container
            if isinstance(container, dict):
                added = [key for key in container if (id(container), key) not in self.probes]
                found += [(Probe(dict.get, container, key, MISSING, snapshot.label), container[key]) for key in added]
            elif snapshot.changed():
                found.append((snapshot, list(container)))
        return found + [(probe, probe.read()) for probe in self.probes.values() if not same(probe.read(), probe.before)]

    def advanced_stream(self) -> str | None:
        """The label of an iterator or a random generator of Python's that the trace has drawn from, if any."""
        streams, self._streams = self._streams, {}
        return next((label for advanced, label in streams.values() if advanced()), None)

    def tensors(self) -> Counter[int]:
        """In how many watched places each tensor was found, by its id."""
        places = [probe.before for probe in self.probes.values()]
        places += [x for each in self._exposed.values() if isinstance(each, tuple) for x in each]
        places += [x for each in self.snapshots.values() if not isinstance(each.container, dict) for x in each.before]
        return Counter(id(value) for value in places if isinstance(value, Tensor))

    def guards(self, replaced: Sequence[Probe | Snapshot]) -> Guards:
        """A setting needs no guard, unless the user's own code names it and so may have read it."""
        skipped = {place for place in self.settings if place[1] not in self.strings}
        skipped.update((id(each.holder), each.key) for each in replaced if isinstance(each, Probe))
        probes = [probe for place, probe in self.probes.items() if place not in skipped]
        lists = set(map(id, replaced))
        return Guards(probes, [each for each in self.snapshots.values() if id(each) not in lists], self._arrays)


def holds_floats(value: object) -> bool:
    """Whether this is a float, or several such as Adam's betas."""
    members = value if isinstance(value, tuple | list) else [value]
    return bool(members) and all(isinstance(member, float) for member in members)


def _notices_draws(generator: Any) -> Callable[[], bool]:
    if isinstance(generator, random.SystemRandom):
        return lambda: True
    before = pickle.dumps(generator)
    return lambda: pickle.dumps(generator) != before


def _class_attribute(owner: type, name: str, default: object) -> Any:
    return vars(owner).get(name, default)


def _attributes_of(owner: object) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    return None if isinstance(owner, type) or isinstance(attributes, MappingProxyType) else attributes


def _item_label(label: str, key: object) -> str:
    return f"{label}[{key!r}]" if isinstance(key, int | str) else f"{label}[...]"
