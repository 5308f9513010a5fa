"""Finds the Python state that a trace depends on, by looking at each user function as it is entered."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import io
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeAlias

from anfold._core.backends.arrays import Array
from anfold._core.frontend.host_scalars import HostScalar
from anfold._core.frontend.tensor import Tensor
from anfold._core.support.errors import PACKAGE_FOLDER
from anfold._core.support.interrupts import deliver
from anfold._core.tracing import objects
from anfold._core.tracing.bytecode import Chain, Reads, reads_of
from anfold._core.tracing.guards import (
    MISSING,
    Gauge,
    Guards,
    Probe,
    Reader,
    Snapshot,
    members_of,
    same,
    user_attributes,
)
from anfold._core.tracing.objects import attributes_of, is_module, is_user_class, is_user_file

Change: TypeAlias = tuple[Probe | Snapshot, Any]  # a watched place, and what it holds now

_SEQUENCES = (list, set, deque)
_ATOMS = (int, float, str, bytes, type(None), CodeType, type(MISSING))
_APPENDERS = frozenset({"append", "appendleft", "extend", "add"})  # they read nothing of their container
_STATELESS_MODULES = sys.stdlib_module_names - {"random"}
_COMPUTED = object()
_LIBRARY_READS = frozenset({"_Environ.__getitem__", "Queue.get", "SimpleQueue.get"})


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
        self.compares = False  # whether user code asks which object something is, by `is` or `id`
        self._gauges: list[Gauge] = []
        self._generators: list[Gauge] = []  # they need no guard if the trace has not drawn from them
        self._exposed: dict[int, object] = {}
        self._objects: list[tuple[object, str]] = []  # the exposed ones that have attributes
        self._tensors: dict[int, tuple[Tensor, str]] = {}  # the exposed ones that have elements
        self._attributes: set[str] = set()
        self._methods: set[str] = set()
        self._optional: set[str] = set()
        self._lasting: dict[int, object] = {}  # holders that certainly outlive the trace
        self._appended: dict[int, str] = {}  # the attributes of modules that are appended to
        self._read: set[int] = set()
        self._closures: list[tuple[FrameType, dict[str, Any]]] = []
        self._importing: FrameType | None = None
        self._imports: set[str] = set()
        self._iterators: dict[int, str] = {}  # with their labels
        self._idle: dict[int, str] = {}  # those that are attributes of a module, which no code may name
        self._entered: set[tuple[CodeType, int]] = set()
        self._branched: dict[tuple[int, Any], str] = {}  # the places that a branch has changed, with their labels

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

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        """What is changed inside is listed by `changed_in_branch`, if it turns out to last."""

        def changed() -> dict[tuple[int, Any], tuple[str, Any]]:
            cells = [(cell, cell.read()) for cell in _cells(self._closures[start:])]
            return {
                (id(at.holder), at.key) if isinstance(at, Probe) else (id(at.container), None): (at.label, new)
                for at, new in self.changes() + [(cell, new) for cell, new in cells if not same(new, cell.before)]
            }

        start = len(self._closures)
        before = changed()
        yield
        after = changed()
        for place, (label, _) in (before | after).items():
            old, new = (each.get(place, (label, _COMPUTED))[1] for each in (before, after))
            if not (same(tuple(old), tuple(new)) if type(old) is type(new) is list else same(old, new)):
                self._branched[place] = label

    def changed_in_branch(self) -> list[str]:
        return [label for at, label in self._branched.items() if at in self.probes or at[0] in self.snapshots]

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

    def probe(self, reader: Reader, holder: object, key: Any, label: str) -> Any:
        """Watch one place, and give what it holds now."""
        value = reader(holder, key, MISSING)
        if (id(holder), key) not in self.probes:
            self.probes[id(holder), key] = Probe(reader, holder, key, value, label)
        return value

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
                if type(value._cell.value) is Array:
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
        """Find the closure cells, forget what turns out to have been made during the trace, and give the changes."""

        def any_traced(values: Iterable[object]) -> bool:
            return any(isinstance(x, HostScalar) or is_traced(x) for x in values if isinstance(x, (Tensor, HostScalar)))

        for name in sorted(self._imports):
            self.expose(sys.modules.get(name), name)
        for cell in _cells(self._closures):
            self.probes.setdefault((id(cell.holder), cell.key), cell)
        self._closures.clear()
        doubtful = {at: probe for at, probe in self.probes.items() if isinstance(probe.before, (Tensor, HostScalar))}
        late = [at for at, probe in doubtful.items() if any_traced([probe.before])]
        for place in late:
            del self.probes[place]
        logs = {place for place, name in self._appended.items() if name not in self._attributes} - self._read
        unwatched = {holder for holder, _ in late} | logs
        for holder, snapshot in list(self.snapshots.items()):
            if holder in unwatched or (snapshot.ordered and snapshot.before and any_traced(snapshot.before)):
                del self.snapshots[holder]
        changes = self.changes()
        holders = [id(at.holder if isinstance(at, Probe) else at.container) for at, _ in changes]
        passing = self._unreachable(set(holders) - set(self._lasting))
        dropped = [at.before for (at, _), holder in zip(changes, holders) if holder not in passing]  # but there before
        if passing := objects.unreachable(passing, dropped, self._lasting, self._exposed):
            self.probes = {place: probe for place, probe in self.probes.items() if place[0] not in passing}
            self.snapshots = {place: each for place, each in self.snapshots.items() if place not in passing}
            return self.changes()
        return changes

    def _unreachable(self, places: set[int]) -> set[int]:
        """Those of the objects at `places` that the traced function can no longer get at."""
        named = (probe.before for probe in self.probes.values() if id(probe.holder) in self._lasting)
        return places and objects.unreachable(places, [*self.roots, *named], self._lasting, self._exposed)

    def changes(self) -> list[Change]:
        """The watched places that the trace has changed, with what they hold now."""
        found: list[Change] = []
        reordered: list[Change] = []
        for tensor, label in self._tensors.values():
            for name in user_attributes(tensor):
                added = Probe(dict.get, vars(tensor), name, MISSING, f"{label}.{name}")
                self.probes.setdefault((id(vars(tensor)), name), added)
        for snapshot in self.snapshots.values():
            container = snapshot.container
            if not isinstance(container, dict):
                found += [(snapshot, list(container))] if snapshot.changed() else []
            else:
                keys = [key for key in container if (id(container), key) not in self.probes]
                found += [(Probe(dict.get, container, key, MISSING, snapshot.label), container[key]) for key in keys]
                if snapshot.ordered and not all(map(same, snapshot.before, [*container, MISSING])):
                    reordered.append((snapshot, list(container)))
        probes = self.probes.values()
        found += [(at, new) for at in probes if (new := at.read()) is not at.before and not same(new, at.before)]
        return found + reordered

    def may_use(self, owner: object, name: str) -> bool:
        """Whether the code that has been entered so far can have got at this attribute."""
        return name in self._attributes or id(getattr(owner, name)) in self._read

    def unrepeatable(self) -> str | None:
        """The label of something that the trace has advanced and a call cannot, such as a random generator."""
        moved = [label for read, before, label in self._gauges + self._generators if read() != before]
        idle = {place for place, name in self._idle.items() if name not in self._attributes} - self._read
        idle |= self._unreachable(self._iterators.keys() - idle)
        return next(iter(moved + [label for place, label in self._iterators.items() if place not in idle]), None)

    def occurrences(self, *kinds: type) -> Counter[int]:
        """In how many watched places each object of these kinds was found, by its id."""
        places = [probe.before for probe in self.probes.values()]
        places += [x for each in self._exposed.values() if isinstance(each, tuple) for x in each]
        places += [x for each in self.snapshots.values() if not isinstance(each.container, dict) for x in each.before]
        return Counter(id(value) for value in places if isinstance(value, kinds))

    def identified(self, changes: Sequence[Change]) -> set[int]:
        """The ids of the tensors that the code may have told from others like them, as by finding them in a dict."""
        keys = [key for _, key in self.probes] + [at.key for at, _ in changes if isinstance(at, Probe)]
        members = [(each, each.before) for each in self.snapshots.values()] + list(changes)
        keys += [x for at, held in members if isinstance(at, Snapshot) and isinstance(at.container, set) for x in held]
        found = {id(key) for key in keys if isinstance(key, Tensor)}
        if self.compares:
            found |= {key for key in keys if type(key) is int}
            found |= self.occurrences(Tensor).keys() - {id(x) for at, _ in changes for x in members_of(at.before)}
        return found

    def guards(self, replaced: Sequence[Probe | Snapshot]) -> Guards:
        """A setting needs no guard, unless the user's own code names it and so may have read it."""
        skipped = {place for place in self.settings if place[1] not in self.strings}
        skipped.update((id(each.holder), each.key) for each in replaced if isinstance(each, Probe))
        probes = [probe for place, probe in self.probes.items() if place not in skipped]
        lists = set(map(id, replaced))
        return Guards(probes, [each for each in self.snapshots.values() if id(each) not in lists], self._gauges)


def may_interrupt(frame: FrameType | None) -> bool:
    """Whether this frame does the user's work, so that an exception in it leaves none of a trace's half done."""
    while frame and (
        frame.f_code is Watcher._on_event.__code__ or not frame.f_code.co_filename.startswith(PACKAGE_FOLDER)
    ):
        if objects.is_user_frame(frame):
            return True
        frame = frame.f_back
    return False


def _cells(closures: Iterable[tuple[FrameType, dict[str, Any]]]) -> Iterator[Probe]:
    """The cells of functions that have returned, with the values that they held at the call."""
    for frame, values in closures:
        for function in gc.get_referents(frame):  # only a finished frame shows its function
            if isinstance(function, FunctionType) and function.__code__ is frame.f_code:
                for (name, value), cell in zip(values.items(), function.__closure__ or ()):
                    yield Probe(getattr, cell, "cell_contents", value, name)
                break


def _class_of(owner: object, name: str, default: object) -> type:
    return type(owner)


def _class_attribute(owner: type, name: str, default: object) -> Any:
    return vars(owner).get(name, default)


def _item_label(label: str, key: object) -> str:
    return f"{label}[{key!r}]" if isinstance(key, int | str) else f"{label}[...]"
