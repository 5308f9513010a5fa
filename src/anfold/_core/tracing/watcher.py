"""Finds the Python state that a trace depends on, by looking at each user function as it is entered."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from anfold._core.runtime.arrays import Array
from anfold._core.support.errors import PACKAGE_FOLDER
from anfold._core.support.interrupts import deliver
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing import objects
from anfold._core.tracing.bytecode import Chain, Reads, reads_of
from anfold._core.tracing.guards import (
    MISSING,
    Gauge,
    Snapshot,
    user_attributes,
)
from anfold._core.tracing.objects import attributes_of, is_module, is_user_class, is_user_file
from anfold._core.tracing.watched import Change, Watched

_SEQUENCES = (list, set, deque)
_ATOMS = (int, float, str, bytes, type(None), CodeType, type(MISSING))
_APPENDERS = frozenset({"append", "appendleft", "extend", "add"})  # they read nothing of their container
_STATELESS_MODULES = sys.stdlib_module_names - {"random"}
_COMPUTED = object()
_LIBRARY_READS = frozenset({"_Environ.__getitem__", "Queue.get", "SimpleQueue.get"})


class Watcher(Watched):
    """Remembers values as they are when first seen, which is before the code that names them runs.

    A chain such as `self.config.scale` is followed exactly. An object at the end of one may go anywhere, so it is
    *exposed*: a container is watched whole, and any other object in each attribute that some user code names.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stepping = False
        self._objects: list[tuple[object, str]] = []  # the exposed ones that have attributes
        self._methods: set[str] = set()
        self._optional: set[str] = set()
        self._importing: FrameType | None = None
        self._imports: set[str] = set()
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
            if self._importing is not None:
                return
            if not is_user_file(frame.f_code.co_filename):
                if frame.f_code.co_qualname in _LIBRARY_READS:
                    self._enter_library(frame.f_locals)
            elif frame.f_code.co_name == "<module>":  # it runs once, whether traced or not
                self._importing = frame
            elif objects.is_user_frame(frame):
                self._enter(frame)
        elif frame is self._importing and event == "return":
            self._importing = None

    def _enter_library(self, variables: dict[str, Any]) -> None:
        """User code takes from a queue, or looks up an environment variable."""
        owner: Any = variables["self"]
        if "key" not in variables:
            self._generators.append(Gauge(object, None, "a queue"))  # no reading equals the one before
        elif isinstance(key := variables["key"], str):
            self.probe(dict.get, owner._data, owner.encodekey(key), _item_label("os.environ", key))

    def _enter(self, frame: FrameType) -> None:
        deliver()
        code, variables, namespace = frame.f_code, frame.f_locals, frame.f_globals
        reads, known = reads_of(code), (code, id(namespace)) in self._entered
        if code.co_freevars:
            self._closures.append((frame, {name: variables.get(name, MISSING) for name in code.co_freevars}))
        if not self.stepping:
            self.strings |= reads.strings
        if not known:
            self._entered.add((code, id(namespace)))
            self._lasting[id(namespace)] = namespace
            self.compares |= reads.compares
            self._add_names(reads.attributes, reads.methods, reads.optional)
            for name in reads.imports:
                with contextlib.suppress(ImportError):
                    self._imports.add(importlib.util.resolve_name(name, namespace.get("__package__")))
        if code.co_argcount and hasattr(kind := type(variables.get(code.co_varnames[0])), code.co_name):
            self._watch_method(kind, code)
        for chain in reads.chains:
            if chain.scope != "global":
                self._follow(variables.get(chain.name), chain, reads)
            elif not known:
                self._follow(self.probe(dict.get, namespace, chain.name, chain.name), chain, reads)

    def _watch_method(self, kind: type, code: CodeType) -> None:
        """No chain names a method such as `forward` or `__call__`."""
        if (code, id(kind)) not in self._entered:
            self._entered.add((code, id(kind)))
            self.expose(self._attribute(kind, code.co_name, code.co_qualname), code.co_qualname)

    def _follow(self, value: Any, chain: Chain, reads: Reads) -> None:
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
                self._add_names({key for is_attribute, key in chain.steps if is_attribute})
                break
            value, label = found, inner
        self._read.add(id(value))
        self.expose(value, label)
        if isinstance(value, Tensor):
            value._note()
            for name in reads.optional:
                if not hasattr(Tensor, name):
                    self.probe(dict.get, vars(value), name, f"{label}.{name}")
        elif chain.reflected and not isinstance(value, ModuleType) and not callable(value):
            for member, inner in self._watch_attributes(value, label):
                self.expose(member, inner)

    def _attribute(self, owner: object, name: str, label: str) -> Any:
        """Watch where an attribute comes from, without running any code. `_COMPUTED` if code would have to run."""
        if isinstance(owner, _ATOMS):
            return MISSING
        if isinstance(owner, ModuleType) and owner.__name__ in _STATELESS_MODULES:
            return MISSING
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        home = next((each for each in classes if name in vars(each)), None)
        inherited = MISSING if home is None else vars(home)[name]
        if isinstance(inherited, MemberDescriptorType) and not isinstance(owner, type):
            return self.probe(getattr, owner, name, label)
        if isinstance(owner, threading.local) and not hasattr(inherited, "__get__"):
            return self.probe(getattr, owner, name, label)
        if (own := attributes_of(owner)) is not None and not isinstance(inherited, property):
            if isinstance(owner, ModuleType):
                self._lasting[id(own)] = own
            if (value := self.probe(dict.get, own, name, label)) is not MISSING:
                return value
        is_forward = name == "forward"  # which users replace on our own layers too
        if not isinstance(owner, type) and (is_forward or is_user_class(classes[0])):
            self.probe(_class_of, owner, "__class__", f"the class of {label.rpartition('.')[0]}")
        for each in classes[: len(classes) if home is None else classes.index(home) + 1]:
            if is_forward or is_user_class(each):
                self._lasting[id(each)] = each
                self.probe(_class_attribute, each, name, label)
        if home is None:
            return _COMPUTED
        if isinstance(inherited, FunctionType) and is_user_file(inherited.__code__.co_filename):
            return inherited  # a method, which is looked at when it is entered
        return _COMPUTED if hasattr(inherited, "__get__") else inherited

    def expose(self, value: Any, label: str) -> None:
        pending = [(value, label)]
        while pending:
            value, label = pending.pop()
            if isinstance(value, _ATOMS) or value is _COMPUTED or id(value) in self._exposed:
                continue
            if isinstance(value, Tensor):
                if type(value._storage.value) is Array:
                    self._tensors[id(value)] = value, label
                names = user_attributes(value)
                pending += [(self.probe(dict.get, vars(value), name, f"{label}.{name}"), label) for name in names]
                continue
            self._exposed[id(value)] = value
            pending += self._watch_members(value, label)

    def _watch_members(self, value: Any, label: str) -> list[tuple[Any, str]]:
        """Watch one object, and give those that it holds."""
        found: list[tuple[Any, str]] = []
        if isinstance(value, dict):
            found = self._watch_dict(value, label, True) + [(key, label) for key in value if type(key) is not str]
        elif isinstance(value, (*_SEQUENCES, tuple)):
            if not isinstance(value, tuple):
                self.snapshots[id(value)] = Snapshot(value, list(value), label)
            found = [(member, f"{label}[{place}]") for place, member in enumerate(value)]
        elif isinstance(value, FunctionType):
            if is_user_file(value.__code__.co_filename) and "<" not in value.__qualname__:  # reloading edits these
                self.probe(getattr, value, "__code__", f"the code of {label}")
                self.probe(getattr, value, "__defaults__", f"the defaults of {label}")
            if not vars(value):
                return []
        elif is_module(value) or hasattr(type(value), "get_last_lr"):
            self._attribute(value, "forward", f"{label}.forward")
            return self._watch_attributes(value, label) + [(type(value), label)] * is_user_class(type(value))
        else:
            found = [(inner, label) for inner in objects.reached_through(value)]
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not label.startswith("."):
                self._iterators[id(value)] = label
            if names := objects.names_read_by(value):
                self._add_names(names)
            if read := objects.gauge_of(value):
                self._gauges.append(Gauge(read, read(), label))
            elif read := objects.draws_of(value):
                self._generators.append(Gauge(read, read(), label))
            elif isinstance(value, Mapping | Sequence):
                found += self._watch_attributes(value, label)
            elif hasattr(type(value), "add_param_group"):
                found.append(self._parameter_groups(value, f"{label}.param_groups"))
        if type(value) not in (dict, list, tuple):
            self._objects.append((value, label))
            found += self._named_attributes(value, label, self._attributes, self._methods, self._optional)
        return found

    def _watch_attributes(self, owner: object, label: str) -> list[tuple[Any, str]]:
        own = attributes_of(owner)
        if own is None or id(own) in self._exposed:
            return []
        self._exposed[id(own)] = own
        self._idle.update({id(value): name for name, value in own.items() if hasattr(type(value), "__next__")})
        return self._watch_dict(own, label, False)

    def _parameter_groups(self, optimizer: object, label: str) -> tuple[Any, str]:
        groups = self.probe(dict.get, vars(optimizer), "param_groups", label)
        for group in groups if isinstance(groups, list) else ():
            self.settings.update((id(group), key) for key, value in group.items() if objects.holds_floats(value))
        return groups, label

    def _watch_dict(self, entries: dict[Any, Any], label: str, are_items: bool) -> list[tuple[Any, str]]:
        labels = {key: _item_label(label, key) if are_items else f"{label}.{key}" for key in entries}
        found = [(self.probe(dict.get, entries, key, inner), inner) for key, inner in labels.items()]
        self.snapshots[id(entries)] = Snapshot(entries, list(entries), label, are_items)
        return [pair for pair in found if not isinstance(pair[0], _ATOMS)]

    def _add_names(
        self, attributes: Set[str], methods: Set[str] = frozenset(), optional: Set[str] = frozenset()
    ) -> None:
        new = attributes - self._attributes, methods - self._methods, optional - self._optional
        self._attributes |= attributes | optional
        self._methods |= methods
        self._optional |= optional
        for owner, label in list(self._objects) if any(new) else ():
            for value, inner in self._named_attributes(owner, label, *new):
                self.expose(value, inner)

    def _named_attributes(
        self, owner: object, label: str, attributes: Set[str], methods: Set[str], optional: Set[str]
    ) -> list[tuple[Any, str]]:
        own = getattr(owner, "__dict__", {}) if isinstance(owner, threading.local) else attributes_of(owner) or {}
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        names = set(optional).union(*[attributes & each.keys() for each in (own, *map(vars, classes[:-1]))])
        names |= {name for name in methods & own.keys() if callable(own[name])}
        return [(self._attribute(owner, name, f"{label}.{name}"), f"{label}.{name}") for name in sorted(names)]

    def settle(self, is_traced: Callable[[Tensor], bool]) -> list[Change]:
        """Modules that the code imports are looked at only now, when they have been loaded."""
        for name in sorted(self._imports):
            self.expose(sys.modules.get(name), name)
        return super().settle(is_traced)


def may_interrupt(frame: FrameType | None) -> bool:
    """Whether this frame does the user's work, so that an exception in it leaves none of a trace's half done."""
    while frame and (
        frame.f_code is Watcher._on_event.__code__ or not frame.f_code.co_filename.startswith(PACKAGE_FOLDER)
    ):
        if objects.is_user_frame(frame):
            return True
        frame = frame.f_back
    return False


def _class_of(owner: object, name: str, default: object) -> type:
    return type(owner)


def _class_attribute(owner: type, name: str, default: object) -> Any:
    return vars(owner).get(name, default)


def _item_label(label: str, key: object) -> str:
    return f"{label}[{key!r}]" if isinstance(key, int | str) else f"{label}[...]"
