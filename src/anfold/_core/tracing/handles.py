"""The tensors that a trace depends on, found again for each call."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from anfold._core.differentiation.engine import leading_to
from anfold._core.differentiation.tape import Edge
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.arguments import history_kind
from anfold._core.tracing.guards import Probe, Snapshot, members_of
from anfold._core.tracing.trace import Trace, outer_history_error

Fetch: TypeAlias = Callable[[list[Tensor]], Any]

_identity = operator.attrgetter("_storage", "_edge", "_view", "_layout")
_storage = operator.attrgetter("_storage")


class Replaced(NamedTuple):
    """A place where the function puts new tensors for old ones: one, or a tuple or list of them."""

    location: Probe | Snapshot
    tensors: list[Tensor]  # the old ones

    @staticmethod
    def of(location: Probe | Snapshot, new: object) -> Replaced | None:
        if isinstance(location, Snapshot) and isinstance(location.container, dict | set):
            return None
        old, fresh = members_of(location.before), members_of(new)
        alike = type(new) is type(location.before) or isinstance(new, Tensor) & isinstance(location.before, Tensor)
        if alike and old and len(old) == len(fresh) and all(isinstance(each, Tensor) for each in (*old, *fresh)):
            return Replaced(location, list(old))
        return None

    def fetch(self, index: int) -> Fetch:
        read, kind, count = self.location.read, type(self.location.before), len(self.tensors)
        if issubclass(kind, Tensor):
            return lambda _: read()
        return lambda _: found[index] if type(found := read()) is kind and len(found) == count else None


class Places:
    """Numbers the handles that are older than a trace: the arguments as the function got them, and then the rest."""

    def __init__(self, trace: Trace, given: Sequence[Tensor]) -> None:
        self._trace = trace
        self.tensors = list(given)
        self._places = {id(tensor): place for place, tensor in reversed(list(enumerate(given)))}

    def of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._places[id(tensor)]

    def of_cells(self) -> dict[object, int]:
        """For each storage, a handle that was on it before the trace."""
        return {noted.before.storage: self.of(noted.tensor) for noted in self._trace.noted.values()}

    def of_histories(self, edges: Sequence[Edge]) -> list[int]:
        """For each edge, a handle that had it before the trace, or else the owner of its new leaf."""
        owners = {noted.before.edge: noted.tensor for noted in self._trace.noted.values()}
        return [self.of(owners[edge] if edge in owners else edge[0].retained[0][1]()) for edge in edges]


class Handles:
    """Gathers the handles of one call in the order of their places, and checks that the trace still fits them.

    The first `proxied` are arguments that were traced through stand-ins, so their key says all there is to check.
    Of the others, most are the same objects on every call. Gradients, and tensors that the function itself replaces,
    are fetched anew. Any of them may have moved to another storage, as long as nothing else about them has changed.
    """

    def __init__(
        self, trace: Trace, places: Places, arguments: Sequence[Tensor], proxied: int, replaced: Sequence[Replaced]
    ) -> None:
        places.of_cells()
        tensors = [*arguments, *places.tensors[len(arguments) :]]
        self._proxied, self._fetches = proxied, _fetches(trace, places, replaced, tensors, len(arguments))
        self._without_grad = [
            places.of(trace.noted[owner].tensor) for owner, grad in trace.grads_read.items() if grad is None
        ]
        # A handle that the function can also reach by name has to be that very one.
        seen = trace.watcher.occurrences(Tensor)
        seen.subtract(id(tensor) for each in replaced for tensor in each.tensors)
        moving = [*range(proxied, len(arguments)), *self._fetches]
        tensors += [tensors[place] for place in moving if seen[id(tensors[place])] > 0]
        self._description = _describe(tensors[proxied:])
        self._fixed: list[Any] = [None if place in self._fetches else x for place, x in enumerate(tensors)]
        del self._fixed[: len(arguments)]
        self._passed: list[Any] | None = None
        self._remembers = not moving  # remembering what moves would keep its memory from being freed
        self._followed = [place for place, x in enumerate(tensors) if x._grad_edge() is not None] * trace.differentiated
        self._hooks = self._hooks_of(tensors)
        self._unrelated = [(places.of_histories(roots), places.of_histories(ends)) for roots, ends in trace.unrelated]

    def gather(self, arguments: list[Tensor]) -> list[Tensor] | None:
        tensors = arguments + self._fixed
        for place, fetch in self._fetches.items():
            tensors[place] = fetch(tensors)
            if not isinstance(tensors[place], Tensor):
                return None
        state = tensors[self._proxied :]
        identities = list(map(_identity, state)) if self._remembers else None
        if identities is None or identities != self._passed:
            if _describe(state) != self._description:
                return None
            self._passed = identities
        for place in self._without_grad:
            if tensors[place]._grad is not None:
                return None
        return tensors if self._hooks_of(tensors) == self._hooks else None

    def _hooks_of(self, tensors: list[Any]) -> list[object]:
        return [tensors[place]._edge[0].hooks for place in self._followed]

    def check_histories(self, tensors: list[Tensor]) -> None:
        """Refuse a call in which `autograd.grad` would miss a path that runs outside the function."""
        for pair in self._unrelated:
            roots, ends = ([edge for place in places if (edge := tensors[place]._grad_edge())] for places in pair)
            if leading_to(ends, roots):
                raise outer_history_error()


def _fetches(
    trace: Trace, places: Places, replaced: Sequence[Replaced], tensors: list[Tensor], arguments: int
) -> dict[int, Fetch]:
    """How to find each handle that differs from call to call, in an order in which each needs only earlier ones."""
    fetches: dict[int, Fetch] = {}

    def add(tensor: Tensor | None, fetch: Fetch) -> None:
        while tensor is not None:
            place = places.of(tensor)
            if place < arguments or place in fetches:  # a second way to the same handle, which has to lead there again
                fetches[len(tensors)] = fetch
                tensors.append(tensor)
                return
            fetches[place] = fetch
            tensor, fetch = tensor._base, attribute(place, "_base")

    def attribute(place: int, name: str) -> Fetch:
        return lambda found: getattr(found[place], name)

    for place, tensor in enumerate(places.tensors[:arguments]):
        add(tensor._base, attribute(place, "_base"))
    for each in replaced:
        for index, tensor in enumerate(each.tensors):
            add(tensor, each.fetch(index))
    for owner, grad in trace.grads_read.items():
        add(grad, attribute(places.of(trace.noted[owner].tensor), "_grad"))
    return fetches


def _describe(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    """All that a trace can have seen of these handles, and which of them share what."""
    handles = {id(tensor): place for place, tensor in enumerate(tensors)}
    storages = {tensor._storage: place for place, tensor in enumerate(tensors)}
    edges = {tensor._grad_edge(): place for place, tensor in enumerate(tensors)}
    return [
        (
            (type(x), type(x._storage.value), x._storage.value.type, x._device, x._view, x._layout, history_kind(x)),
            (handles[id(x)], handles.get(id(x._base)), storages[x._storage], edges[x._edge]),
        )
        for x in tensors
    ]


class Identities:
    """Says when the function could tell which very tensors it gets, and they are not those of the trace."""

    def __init__(self, identified: set[int], compares: bool, given: Sequence[Tensor]) -> None:
        self._identified, self._compares = identified, compares
        self._traced = self._pattern(given)

    def _pattern(self, tensors: Sequence[Tensor]) -> object:
        """None if each is a stranger, as stand-ins are."""
        places = list(map(id, tensors))
        if self._identified.isdisjoint(places) and not (self._compares and len(set(places)) < len(places)):
            return None
        return [place if place in self._identified else ~places.index(place) for place in places]

    def differ(self, arguments: Sequence[Tensor]) -> bool:
        return (self._compares or bool(self._identified)) and self._pattern(arguments) != self._traced


class Aliasing:
    """Says when arguments share something with each other or with state in a way that their stand-ins hid."""

    def __init__(self, trace: Trace, places: Places, proxied: int, written: Sequence[int]) -> None:
        def touched(tensor: Tensor) -> bool:
            key, before = id(tensor), trace.noted[id(tensor)].before
            differentiated = trace.differentiated and before.edge is not None
            return differentiated or any(key in each for each in (trace.changed, trace.grads_read, trace.grads_written))

        self._proxied = proxied
        self._arguments = [place for place in range(proxied) if place in written or touched(places.tensors[place])]
        changed = [places.of(noted.tensor) for noted in trace.changed.values()]
        self._state = [place for place in (*written, *changed) if place >= proxied]

    def matters(self, tensors: list[Tensor]) -> bool:
        if not self._proxied or not (self._arguments or self._state):
            return False
        storages = list(map(_storage, tensors))
        if not set(storages[: self._proxied]).isdisjoint(map(storages.__getitem__, self._state)):
            return True
        counts = Counter(storages) if self._arguments else {}
        return any(counts[storages[place]] > 1 for place in self._arguments)
