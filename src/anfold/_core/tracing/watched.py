"""The Python state that a trace has seen: what the trace changed of it, and the guards for the rest."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any, TypeAlias

from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.host_scalars import HostScalar
from anfold._core.tracing import objects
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

Change: TypeAlias = tuple[Probe | Snapshot, Any]  # a watched place, and what it holds now

_UNCHANGED = object()


class Watched:
    """`Watcher` fills this while the function runs."""

    def __init__(self) -> None:
        self.probes: dict[tuple[int, Any], Probe] = {}
        self.snapshots: dict[int, Snapshot] = {}
        self.strings: set[str] = set()  # the constants of user code, outside optimisers
        self.settings: set[tuple[int, Any]] = set()  # optimisers' numbers, which are either fed anew or not used
        self.roots: list[object] = []  # what certainly outlives the trace, beside globals and classes
        self.compares = False  # whether user code asks which object something is, by `is` or `id`
        self._gauges: list[Gauge] = []
        self._generators: list[Gauge] = []  # they need no guard if the trace has not drawn from them
        self._exposed: dict[int, object] = {}
        self._tensors: dict[int, tuple[Tensor, str]] = {}  # the exposed ones that have elements
        self._attributes: set[str] = set()
        self._lasting: dict[int, object] = {}  # holders that certainly outlive the trace
        self._appended: dict[int, str] = {}  # the attributes of modules that are appended to
        self._read: set[int] = set()
        self._closures: list[tuple[FrameType, dict[str, Any]]] = []
        self._iterators: dict[int, str] = {}  # with their labels
        self._idle: dict[int, str] = {}  # those that are attributes of a module, which no code may name
        self._branched: dict[tuple[int, Any], str] = {}  # the places that a branch has changed, with their labels

    def probe(self, reader: Reader, holder: object, key: Any, label: str) -> Any:
        """Watch one place, and give what it holds now."""
        value = reader(holder, key, MISSING)
        if (id(holder), key) not in self.probes:
            self.probes[id(holder), key] = Probe(reader, holder, key, value, label)
        return value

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
            old, new = (each.get(place, (label, _UNCHANGED))[1] for each in (before, after))
            if not (same(tuple(old), tuple(new)) if type(old) is type(new) is list else same(old, new)):
                self._branched[place] = label

    def changed_in_branch(self) -> list[str]:
        return [label for at, label in self._branched.items() if at in self.probes or at[0] in self.snapshots]

    def settle(self, is_traced: Callable[[Tensor], bool]) -> list[Change]:
        """Find the closure cells, forget what turns out to have been made during the trace, and give the changes."""

        def any_traced(values: Iterable[object]) -> bool:
            return any(isinstance(x, HostScalar) or is_traced(x) for x in values if isinstance(x, (Tensor, HostScalar)))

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


def _cells(closures: Iterable[tuple[FrameType, dict[str, Any]]]) -> Iterator[Probe]:
    """The cells of functions that have returned, with the values that they held at the call."""
    for frame, values in closures:
        for function in gc.get_referents(frame):  # only a finished frame shows its function
            if isinstance(function, FunctionType) and function.__code__ is frame.f_code:
                for (name, value), cell in zip(values.items(), function.__closure__ or ()):
                    yield Probe(getattr, cell, "cell_contents", value, name)
                break
