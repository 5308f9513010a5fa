"""Gives the tensors of a piece their values after its program has failed, or was interrupted.

A program writes state only once all its checks have passed, so its inputs are as they were. The first use of any such
tensor runs the piece again, op by op. That shows which op fails, and gives the state that the function would have left
without `jit`: the writes before that op stand, and none after it is made. A new tensor has its value unless that
depends on an op that fails, and then each use of it raises that op's error.
"""

from __future__ import annotations

import collections
import copy
import enum
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from anfold._core.differentiation.mode import untraced
from anfold._core.differentiation.stretches import Stretch
from anfold._core.differentiation.tape import Tracked, eager
from anfold._core.ir.graph import build_graph, inline
from anfold._core.ops.primitives.control import Host
from anfold._core.passes.graph.expand import expand
from anfold._core.runtime.arrays import Array, ArrayMeta
from anfold._core.support.errors import error
from anfold._core.tracing.paths import PathNode

Outcomes: TypeAlias = dict[int, Array | Exception]  # by number


class Write(NamedTuple):
    time: int  # how many results the piece had by then
    replaced: int  # the number of the value that the storage had before


class Cause(enum.Enum):
    """Why a piece's program has not run."""

    INTERRUPTED = enum.auto()  # by Ctrl-C, so nothing is known to be wrong with its ops
    FAILED = enum.auto()  # it raised an error; if no single op turns out to be to blame, none of its writes is made
    CUT_OFF = enum.auto()  # by an earlier piece's failure, or by a fork; none of its writes is made


class LostCollectiveError(RuntimeError):
    """A collective cannot be run again, since the other ranks have gone on."""


class Recovery:
    """Runs the path to `end` again when a value is first asked for. `alive` numbers the values that are still held."""

    def __init__(self, end: PathNode, inputs: Sequence[Array], alive: Collection[int], cause: Cause) -> None:
        self._end, self._inputs, self._alive, self._cause = end, inputs, alive, cause
        self._storages: dict[int, tuple[Sequence[Write], int]] = {}
        self._outcomes: Outcomes | None = None

    def add_storage(self, writes: Sequence[Write], last: int) -> int:
        """A new number, for the value with which a storage is left. Its last write gave it the value `last`."""
        number = self._end.count + len(self._storages)
        self._storages[number] = writes, last
        return number

    def take(self, number: int) -> Array:
        """The value of a number, which is given only once."""
        if self._outcomes is None:
            self._outcomes, failure = self._run()
            self._inputs, self._storages = (), {}
            if failure and self._cause is Cause.INTERRUPTED and type(failure) is not LostCollectiveError:
                raise copy.copy(failure)  # nobody has been told of it yet
        if isinstance(outcome := self._outcomes[number], Exception):
            raise copy.copy(outcome)
        del self._outcomes[number]
        return outcome

    def _run(self) -> tuple[Outcomes, Exception | None]:
        """The outcomes that were asked for, and the first error."""
        nodes = [node for node in self._end.path() if type(node.key) is not ArrayMeta]
        values: Outcomes = {~place: array for place, array in enumerate(self._inputs)}
        expiring, failure, restored = self._expiring(nodes), None, Outcomes()
        for node in nodes:
            results = _outcomes_of(node, [values[number] for number, _ in node.key[2:]])
            if failure is None and isinstance(results[0], Exception):
                failure, restored = results[0], self._as_at(node.count - len(results), values)
            values.update(zip([number for (number, _), _ in node.results], results))
            for number in expiring[node.count]:
                del values[number]
        if self._cause is Cause.CUT_OFF or (self._cause is Cause.FAILED and failure is None):
            restored = self._as_at(0, values)
        written = {number: values[last] for number, (_, last) in self._storages.items()}
        return {number: values[number] for number in self._alive} | written | restored, failure

    def _as_at(self, time: int, values: Outcomes) -> Outcomes:
        """The values that the storages had at that time, for those that existed by then and were written later."""
        found = Outcomes()
        for number, (writes, _) in self._storages.items():
            later = next((write for write in writes if write.time > time), None)
            if later is not None and later.replaced < time:
                found[number] = values[later.replaced]
        return found

    def _expiring(self, nodes: Sequence[PathNode]) -> dict[int, list[int]]:
        """For each time, the results that can be freed then, so that a long piece needs no more memory than eagerly."""
        last_uses: dict[int, int] = {}
        for node in nodes:
            for number, _ in (*node.key[2:], *[slot for slot, _ in node.results]):
                last_uses[number] = node.count
        for writes, _ in self._storages.values():
            for time, replaced in writes:
                last_uses[replaced] = max(time, last_uses.get(replaced, 0))
        kept = {*self._alive, *[last for _, last in self._storages.values()]}
        expiring = collections.defaultdict[int, list[int]](list)
        for number, time in last_uses.items():
            if number >= 0 and number not in kept:
                expiring[time].append(number)
        return expiring


def _outcomes_of(node: PathNode, operands: Sequence[Any]) -> Sequence[Array | Exception]:
    """An op's results, or in the place of each the error that it or one of its operands has met."""
    (op, sizes, *_), metas = node.key, [meta for _, meta in node.results]
    if failure := next((each for each in operands if isinstance(each, Exception)), None):
        return [failure] * len(metas)
    graph = build_graph(lambda emit, *terms: emit.apply(op, terms, sizes), tuple([each.type for each in operands]))
    if any(isinstance(each.op, Host) and each.op.communicates for each in expand(graph).nodes):
        message = "this tensor was to come from a collective in a call that failed, so it has no value"
        return [error(LostCollectiveError, "jit", message, node.source)] * len(metas)
    try:
        with untraced():
            results: Any = inline(op.graph if type(op) is Stretch else graph, eager, list(map(Tracked, operands)))
            arrays: list[Array] = [result.placed(meta.device).value for result, meta in zip(results, metas)]
        metas[0].device.backend.synchronize()  # where a GPU raises
        return arrays
    except Exception as raised:
        plain = copy.copy(raised)  # without the traceback, whose frames hold tensors
        if getattr(plain, "source", None) and node.source:
            plain.args = (str(plain).replace(str(plain.source), str(node.source)),)  # type: ignore[attr-defined]
        return [plain] * len(metas)
