"""The recording of one jitted call: puts each op off, follows the remembered paths, and runs the pieces."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from anfold._core.compiler.pipeline import compile_graph
from anfold._core.differentiation.mode import FACTORISATION, Found, Pending, mode, value_of
from anfold._core.differentiation.tape import Edge, Entry, JittedCall, apply_now, frozen, template_for, tick
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.graph import inferred
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Op
from anfold._core.ops.lowered.transfer import Transfer, result_device
from anfold._core.ops.primitives.movement import Movement
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of
from anfold._core.runtime.backend import Program
from anfold._core.support.errors import Source, error, user_line
from anfold._core.support.interrupts import InterruptsHeld, resume, waiting
from anfold._core.support.settings import MAX_TRACED_OPS, settings
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import defaults
from anfold._core.tensor.storage import Storage, writing
from anfold._core.tracing.backwards import KnownBackward, has_plain_tape, remember_backward
from anfold._core.tracing.calls import AS_THEY_ARE, UnusualOperandError, exactly, remember
from anfold._core.tracing.checking import CheckedStretches, check_graph, replayed
from anfold._core.tracing.index_checks import checks_of, enforce
from anfold._core.tracing.paths import PathNode, Paths, Slot, graph_of
from anfold._core.tracing.pieces import Ending, Piece
from anfold._core.tracing.positions import moving_starts
from anfold._core.tracing.recovery import Cause

T = TypeVar("T")

MOST_COPIED_BYTES = 16 << 20  # of shared memory, which Python may change at any time; an op on more runs early
COND = "cond"  # the one reason for a read that `fullgraph` allows

_new, _reference = object.__new__, weakref.ref
_NO_EDGES = itertools.repeat(None)
_running: set[Recording] = set()  # not a weak set, whose callback would swallow a Ctrl-C


class Read(NamedTuple):
    """A place where Python needed a value, so that what was pending had to run."""

    line: Source | None
    reason: str

    def __str__(self) -> str:
        return self.reason + (f" at {self.line}" if self.line else "")


class Recording:
    """The `Trace` of one jitted call, whose methods are described there.

    Only its own thread records. Another may make it run what is pending, which is what the lock is for.
    """

    def __init__(self, paths: Paths, check: bool = False, fullgraph: bool = False, later: bool = False) -> None:
        """`later` is for a backward that comes after the call, and so has no place in what `explain` tells."""
        self.stretches = CheckedStretches(paths.stretches) if check else paths.stretches
        self.programs: list[Program] = []  # that have run
        self.reads: list[Read] = []
        self.built = self.novel = False  # whether it has built a graph, and one that is new in more than its sizes
        self._paths, self._check, self._fullgraph = paths, check, fullgraph
        self._call = JittedCall(tick(), lambda walk: Recording(paths, check, later=True).call(walk))
        self._lock, self._thread = threading.RLock(), threading.get_ident()
        self.piece = self._new_piece()
        paths.calls += not later
        self._later, self._ends = later, list[PathNode]()  # where each of its pieces has ended
        self._reached: dict[Hashable, bool] = {}  # for each axis that was sliced, the starts that are built in
        self._constants = 0  # how many Python numbers have become inputs
        self._effects = 0  # how many writes and slices there have been, none of which a replayed call may skip
        self._failure: BaseException | None = None  # of a piece that a fork or another thread ran

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function` with its ops put off. They have run when it returns, and also when it raises an error."""
        modes, outer = (mode.grad, mode.autocast), mode.call
        with InterruptsHeld(self._is_busy):
            try:
                _running.add(self)
                mode.trace, mode.call = self, self._call
                try:
                    result = function(*args, **kwargs)
                except Exception:
                    self._finish()  # if a check fails there, its error is the one that would have come first
                    raise
                self._finish()
                return result
            except BaseException as failure:
                mode.trace = None
                if not isinstance(failure, Exception):  # Ctrl-C, which may have skipped the end of a `with`
                    mode.grad, mode.autocast = modes
                with self._lock:
                    self.piece.abandon(Cause.INTERRUPTED)
                    self.piece, self._failure = self._new_piece(), None  # `explain` must keep no tensor alive
                raise
            finally:
                mode.trace, mode.call, self.piece.recording = None, outer, None
                _running.discard(self)
                if self._ends and not self._later:
                    self._paths.last_ends = self._ends

    def _is_busy(self) -> bool:
        """Whether this thread is in the middle of an op or a write, where a signal's handler must not run."""
        return bool(self._lock._is_owned() or writing._is_owned())  # type: ignore[attr-defined]

    def _finish(self) -> None:
        mode.trace = None  # or a signal's handler could add ops after the last have run
        with self._lock:
            self._run_piece(True)

    def _new_piece(self) -> Piece:
        """Start a piece. With `check` it gets a root of its own, so it matches nothing and learns every op afresh."""
        return Piece(self, PathNode(None, None) if self._check else self._paths.root(), self._call, self._lock)

    # Recording

    # Nearly every op comes through `defer`, `replay`, `overwrite` or `apply`. Their cost is most of a small step's, so
    # they use no `with`, no comprehension and no shared helper. Each builds a key and looks it up at the path's end.

    def defer(self, op: Op, operands: Sequence[Tensor], sizes: Shape) -> list[Tensor] | None:
        lock = self._lock
        lock.acquire()
        try:
            piece = self.piece
            key: Any = (op, sizes)
            if mode.grad and op.differentiable:
                for x in operands:
                    key += (x._slot if x._piece is piece else self._slot_of(x, piece, True),)
            else:
                for x in operands:
                    key += ((x._slot[0], None) if x._piece is piece else self._slot_of(x, piece, False),)
            node = piece.node.likely
            if node is None or node.key != key:
                node = self._find(key, operands)
            if node.checks:
                enforce(node.checks, piece.inputs, piece.greatest)
            piece.node = node
            results = []
            for slot, meta in node.results:
                tensor = _new(Tensor)
                tensor._type = meta.type
                tensor._meta = meta
                tensor._slot = slot
                tensor._piece = piece
                piece.tensors.append(_reference(tensor))
                results.append(tensor)
            return results
        except UnusualOperandError:
            return None
        finally:
            lock.release()
            if waiting:
                resume()

    def replay(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        lock = self._lock
        lock.acquire()
        try:
            piece = self.piece
            key: list[object] = [function, mode.grad, mode.autocast, defaults.dtype, len(args), *kwargs]
            for x in (*args, *kwargs.values()) if kwargs else args:
                if type(x) in AS_THEY_ARE:
                    key.append(x)
                elif isinstance(x, Tensor):
                    key += x._slot if x._piece is piece else self._slot_of(x, piece, mode.grad), x._layout
                else:
                    key.append(exactly(x))
            for other, end, constants, checks, outcomes, is_tuple in piece.node.calls:
                if other == key:
                    if checks:
                        enforce(checks, piece.inputs, piece.greatest)
                    piece.node = end
                    if constants:
                        piece.add_constants(constants)
                    results = []
                    for outcome in outcomes:
                        results.append(piece.tensor(*outcome))
                    return tuple(results) if is_tuple else results[0]
        except UnusualOperandError:
            key = []
        finally:
            lock.release()
            if waiting:
                resume()
        return self._call_and_remember(piece, key, function, args, kwargs)

    def _call_and_remember(
        self, piece: Piece, key: object, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Call a `replayable` function. It is remembered if it has added nothing but ops and Python's numbers."""

        def unreplayable() -> tuple[int, ...]:
            return len(piece.inputs) - self._constants, len(piece.outer_edges), self._effects

        start, count, before = piece.node, len(piece.inputs), unreplayable()
        returned = function(*args, **kwargs)
        with self._lock:
            if key and piece is self.piece and before == unreplayable():
                remember(piece, start, key, count, returned)
        return returned

    def constant(self, shared: Array) -> Tensor:
        """Make a Python number an input. Each use gets its own, or the path would depend on which numbers are equal."""
        with self._lock:
            self._constants += 1
            return self.piece.tensor((self._admit(Array(shared.buffer, 0, shared.meta)), None), shared.meta)

    def overwrite(self, op: Op, operands: Sequence[Tensor], sizes: Shape) -> bool:
        lock = self._lock
        lock.acquire()
        try:
            piece = self.piece
            key: list[Any] = [op, sizes]
            numbers, inputs = piece.numbers, piece.inputs
            for x in operands:
                if x._piece is piece:
                    key.append((x._slot[0], None))
                elif x._view is not None or type(value := x._storage.value) is not Array:
                    key.append(self._slot_of(x, piece, False))
                elif value in numbers:
                    key.append((numbers[value], None))
                elif (node := piece.node.likely) and node.key is value.meta and not value.buffer.pins:  # as in `_admit`
                    piece.node = node
                    inputs.append(value)
                    numbers[value] = number = -len(inputs)
                    key.append((number, None))
                else:
                    key.append((self._admit(value), None))
            node = piece.node.likely
            if node is None or node.key != tuple(key):
                node = self._find(tuple(key), operands)
            if not node.fits_operands:
                return False
            self._effects += 1
            piece.node, values, written = node, piece.values, piece.written
            for x, ((number, _), meta), (old, _) in zip(operands, node.results, key[2:]):
                storage, values[number] = x._storage, (new := _new(Pending))
                new.buffer = piece
                new.offset = number
                new.meta = meta
                new.type = meta.type
                if old < 0:
                    written[storage] = node.count, old
                else:
                    piece.rewritten.append((_reference(storage), node.count, old))
                storage.value = new
                storage.version += 1
            return True
        except UnusualOperandError:
            return False
        finally:
            lock.release()

    def _slot_of(self, x: Tensor, piece: Any, followed: bool) -> Slot:
        """The slot of a tensor that has a storage. Its edge is left out unless gradients are `followed`."""
        value, numbers = x._storage.value, piece.numbers
        if type(value) is Pending and value.buffer is not piece:
            raise UnusualOperandError
        edge = None if not followed else x._edge if x._base is None else x._grad_edge()
        if x._view is not None:
            value = x._read()
            if self.piece is not piece:
                raise UnusualOperandError
        number = numbers.get(value) or (value.offset if value.buffer is piece else self._admit(value))
        return number, edge and (numbers.get(edge) or piece.number_of(edge))

    def apply(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        self._lock.acquire()
        try:
            piece: Any = self.piece
            key: list[Any] = [op, sizes]
            numbers = piece.numbers
            for value, edge in zip(values, edges or _NO_EDGES):
                number = value.offset if value.buffer is piece else numbers.get(value) or self._admit(value)
                key.append((number, edge and piece.number_of(edge)))
            node = piece.node.children.get(tuple(key))
            node = node or self._learn(tuple(key), [value.meta for value in values])
            if node.checks:
                enforce(node.checks, piece.inputs, piece.greatest)
            piece.node = node
            results = [piece.value(slot[0], meta) for slot, meta in node.results]
            if node.template is None:
                return results, None
            piece.extend_tape()
            return results, piece.entries[node]
        except UnusualOperandError:
            pass
        finally:
            self._lock.release()
            if waiting:
                resume()
        return self._apply_unusual(op, values, sizes, edges)

    def extend_tape(self) -> None:
        with self._lock:
            self.piece.extend_tape()

    def backward(self, operands: Sequence[Tensor | None], options: Hashable, walk: Callable[[], Found]) -> Found:
        with self._lock:
            piece = self.piece
            try:
                slots = [
                    x if x is None else x._slot if x._piece is piece else self._slot_of(x, piece, True)
                    for x in operands
                ]
                plain = has_plain_tape(piece) and not mode.detect_anomaly
            except UnusualOperandError:
                plain = False
            if plain:
                start, key = piece.node, (piece.backwards, options, *slots)
                known: KnownBackward | None = start.backwards.get(key) if start.backwards else None
                if known:
                    return known.repeat(piece, key)
                outside = len(piece.inputs), len(piece.outer_edges)
        found = walk()
        with self._lock:
            if plain and piece is self.piece and outside == (len(piece.inputs), len(piece.outer_edges)):
                remember_backward(piece, start, key, found, lambda x: self._slot_of(x, piece, True))
        return found

    def _admit(self, value: Array) -> int:
        """Make a real array the piece's next input, and give its number."""
        if type(value) is not Array or value.buffer.pins:
            raise UnusualOperandError
        piece = self.piece
        parent = piece.node
        piece.node = parent.likely = parent.children.get(value.meta) or self._add(PathNode(parent, value.meta))
        piece.inputs.append(value)
        number = piece.numbers[value] = -len(piece.inputs)
        return number

    def _find(self, key: Any, operands: Sequence[Tensor]) -> PathNode:
        """The node for an op that is not the one which came next the last time."""
        parent = self.piece.node
        node = parent.likely = parent.children.get(key) or self._learn(key, list(map(_meta_of, operands)))
        return node

    def _learn(self, key: Any, operands: Sequence[ArrayMeta]) -> PathNode:
        """The node for an op that no earlier call had at this place. Only here do type and gradient rules run."""
        if self.piece.node.count >= MAX_TRACED_OPS:
            self.run(f"{MAX_TRACED_OPS:,} results are pending")
            raise UnusualOperandError
        (op, sizes, *slots), inputs = key, tuple([meta.type for meta in operands])
        device = result_device(op, [(meta.type, meta.device) for meta in operands])
        types = inferred(op, operands, sizes)  # type: ignore[arg-type]
        metas = [meta_of(type.dtype, Layout.dense(known(type.shape)), device) for type in types]
        wants = [edge is not None for _, edge in slots]
        template = template_for(op, sizes, inputs, types, wants, True) if any(wants) else None
        node = PathNode(self.piece.node, key, operands, metas, template, user_line())
        node.checks = checks_of(node, operands)
        return self._add(node)

    def _add(self, node: PathNode) -> PathNode:
        return node if self._check else self._paths.add(node)

    def _apply_unusual(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        """Apply an op to operands that another thread has put off, or that NumPy may change before the program runs.

        The op must see such memory as it is now: through a copy, or else by running at once.
        """
        piece: Any = self.piece
        values = [v if v.buffer is piece else value_of(v, "another thread uses a tensor") for v in values]
        shared = [value.meta.nbytes for value in values if value.buffer.pins]
        if shared and (isinstance(op, Movement) or max(shared) > MOST_COPIED_BYTES):
            if op.has_effect or Pending in map(type, values):
                self.run(f"{op.name} reads a large tensor that NumPy or DLPack shares")
            return apply_now(op, values, sizes, edges)
        return self.apply(op, [frozen(value) for value in values], sizes, edges)

    def write(self, storage: Storage, value: Array) -> None:
        with self._lock:
            piece: Any = self.piece
            old = storage.value
            self._effects += 1
            if value.buffer is not piece or value.meta.device is not old.meta.device:
                (value,), _ = self.apply(Transfer(old.meta.device, value.meta.device), [frozen(value)], (), None)
                piece = self.piece
            if type(old) is Array:
                piece.written[storage] = piece.node.count, piece.numbers.get(old) or self._admit(old)
            else:
                piece.rewritten.append((_reference(storage), piece.node.count, old.offset))
            storage.value = value

    def moving(self, site: Any, starts: Shape) -> Sequence[bool]:
        self._effects += 1
        return moving_starts(self._reached, site, starts)

    # Running

    def note_read(self, reason: str) -> None:
        if self._fullgraph and reason != COND and threading.get_ident() == self._thread:
            raise error(RuntimeError, "compile", f"fullgraph=True allows no read, but there is one here: {reason}")
        self.reads.append(Read(user_line(), reason))

    def run(self, reason: str, piece: Piece | None = None) -> None:
        """Run what is pending, as a read. Given `piece`, only if that has not run yet."""
        with self._lock:
            if not (self.piece.node.count and self.piece.open) or piece not in (None, self.piece):
                return
            if self._fullgraph and reason == FACTORISATION:
                return
            self.note_read(reason)
            try:
                self._run_piece()
            except Exception as failure:
                if threading.get_ident() != self._thread:
                    self._failure = failure
                raise
            finally:
                self.piece.recording = None
                self.piece = self._new_piece()
        if waiting:
            resume()

    def _run_piece(self, is_last: bool = False) -> None:
        piece = self.piece
        if self._failure is not None:  # an earlier piece has failed where the function could not catch the error
            piece.abandon(Cause.CUT_OFF)
            failure, self._failure = self._failure, None
            raise failure
        if not (piece.node.count and piece.open):
            piece.close()
            piece.inputs = []
            return
        try:
            ending = piece.ending()
            program = self._program_for(piece, ending)
            piece.run(program, ending, is_last)
        except BaseException as failure:
            piece.abandon(Cause.FAILED if isinstance(failure, Exception) else Cause.INTERRUPTED)
            raise
        self.programs.append(program)

    def _program_for(self, piece: Piece, ending: Ending) -> Program:
        node = replayed(self._paths, piece.node) if self._check else piece.node
        key = (ending, settings.snapshot())
        program = node.programs and node.programs.get(key)
        if not program:
            if not (self.built or self._later):  # a call's later differences only follow from its first
                self._paths.note_why(node, len(self._ends))
            self.built, self.novel = True, self._paths.is_novel(node) or self.novel
            metas: list[ArrayMeta] = [array.meta for array in piece.inputs]
            donated = {place: output for output, (place, _) in enumerate(ending.donated)}
            program = compile_graph(graph_of(node, ending.outputs), metas, donated, repeated=True)
            node.programs = {**(node.programs or {}), key: program}
            self._paths.programs += 1
        self._ends.append(node)
        if self._check:
            check_graph(graph_of(piece.node, ending.outputs), program, self._paths.printed)
        return program


def _run_before_fork() -> None:
    """Run what is pending, so that a child finds real tensors. Python ignores an error here, so it is raised later."""
    if isinstance(recording := mode.trace, Recording):
        try:
            recording.run("fork")
        except BaseException as failure:
            recording._failure = failure


def _meta_of(x: Tensor) -> ArrayMeta:
    """A meta with the type and device of `x`. Its strides mean nothing."""
    return x._meta if x._piece is not None else meta_of(x._dtype, Layout.dense(x._shape), x._device)


def _leave_in_child() -> None:
    """End all jitted calls in a forked child. Other threads do not exist there, and a loader's worker never returns."""
    for recording in list(_running):
        recording._lock = recording.piece._lock = threading.RLock()
        if recording is not mode.trace:  # a program that was running may have overwritten some of its inputs
            recording.piece.abandon(Cause.INTERRUPTED if recording.piece.open else Cause.CUT_OFF)
    mode.trace = None


os.register_at_fork(before=_run_before_fork, after_in_child=_leave_in_child)
