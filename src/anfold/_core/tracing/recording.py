"""The recording of one jitted call: puts each op off, follows the remembered paths, and runs the pieces."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from anfold._core.compiler.pipeline import compile_graph
from anfold._core.differentiation.mode import Pending, mode, value_of
from anfold._core.differentiation.tape import Edge, Entry, JittedCall, apply_now, frozen, now, template_for
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.graph import inferred
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Op
from anfold._core.ops.lowered.transfer import Transfer, result_device
from anfold._core.ops.primitives.movement import Movement
from anfold._core.runtime.arrays import Array, ArrayMeta, Holder, meta_of
from anfold._core.runtime.backend import Program
from anfold._core.support.errors import Source, error, user_line
from anfold._core.support.interrupts import InterruptsHeld
from anfold._core.support.settings import MAX_TRACED_OPS, settings
from anfold._core.tensor.storage import Storage
from anfold._core.tracing.checking import CheckedStretches, check_graph, replayed
from anfold._core.tracing.paths import PathNode, Paths, graph_of
from anfold._core.tracing.pieces import Ending, Piece

T = TypeVar("T")

MOST_COPIED_BYTES = 16 << 20  # of shared memory, which Python may change at any time; an op on more runs early
FEW_STARTS = 3  # a slice that fits in no more places than this, such as 1:-1, gets a graph for each
COND = "cond"  # the one reason for a read that `fullgraph` allows

_new = object.__new__
_running: set[Recording] = set()  # not a weak set, whose callback would swallow a Ctrl-C


class Read(NamedTuple):
    """A place where Python needed a value, so that what was pending had to run."""

    line: Source | None
    reason: str

    def __str__(self) -> str:
        return self.reason + (f" at {self.line}" if self.line else "")


class _UnusualOperandError(Exception):
    """An operand is in shared memory, or is pending in another piece."""


class Recording:
    """Only its own thread records. Another may make it run what is pending, which is what the lock is for."""

    def __init__(self, paths: Paths, check: bool = False, fullgraph: bool = False) -> None:
        self.stretches = CheckedStretches(paths.stretches) if check else paths.stretches
        self.programs: list[Program] = []  # that have run
        self.reads: list[Read] = []
        self.built = self.novel = False  # whether it has built a graph, and one that is new in more than its sizes
        self._paths, self._check, self._fullgraph = paths, check, fullgraph
        self.piece = self._new_piece()
        self.again = again = functools.partial(Recording, paths, check)  # for a backward that comes after the call
        self._call = JittedCall(now(), lambda walk: again().call(walk))
        self._lock, self._thread = threading.RLock(), threading.get_ident()
        self._explained = not paths.programs
        self._reached: dict[Hashable, set[int]] = {}  # for each axis that was sliced, the starts that are built in
        self._failure: BaseException | None = None  # of a piece that a fork or another thread ran

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        try:
            _running.add(self)
            mode.trace = self
            result = function(*args, **kwargs)
            with self._lock:
                if self._failure is not None:
                    raise self._failure
                self._run_piece()
            return result
        except BaseException as failure:
            self._fail(isinstance(failure, Exception))
            raise
        finally:
            mode.trace = self.piece.recording = None
            _running.discard(self)

    def _new_piece(self) -> Piece:
        """A call that is checked starts from a root of its own, so it matches nothing and learns every op afresh."""
        return Piece(self, PathNode(None, None) if self._check else self._paths.root())

    # Recording

    def apply(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        try:
            with self._lock:
                piece: Any = self.piece
                inputs = piece.numbers
                numbers = [v.offset if v.buffer is piece else inputs.get(v) or self._admit(v) for v in values]
                key = (op, sizes, edges and tuple(map(bool, edges)), *numbers)  # type: ignore[arg-type]
                node = piece.node.children.get(key) or self._learn(key, values, edges)
                made = piece.results
                results: list[Array] = []
                for meta in node.metas:
                    value = _new(Pending)
                    value.buffer, value.offset, value.meta, value.type = (
                        piece,
                        len(made) + len(results),
                        meta,
                        meta.type,
                    )
                    results.append(value)
                piece.node = node
                made += results
        except _UnusualOperandError:
            pass
        else:
            template = node.template
            if template is None:
                return results, None
            forward = (*values, *results)
            return results, Entry(template, [forward[place] for place in template.places], edges, self._call)  # type: ignore[arg-type]
        return self._apply_unusual(op, values, sizes, edges)

    def _admit(self, value: Array) -> int:
        """Make a real array the piece's next input, and give its number."""
        if type(value) is not Array or value.buffer.pins:
            raise _UnusualOperandError
        piece = self.piece
        piece.node = piece.node.children.get(value.meta) or self._add(PathNode(piece.node, value.meta))
        piece.inputs.append(value)
        number = piece.numbers[value] = -len(piece.inputs)
        return number

    def _learn(self, key: Any, values: Sequence[Array], edges: Sequence[Edge | None] | None) -> PathNode:
        if len(self.piece.results) >= MAX_TRACED_OPS:
            self.run(f"{MAX_TRACED_OPS:,} results are pending")
            raise _UnusualOperandError
        op, sizes = key[:2]
        device = result_device(op, [(value.type, value.meta.device) for value in values])
        types = inferred(op, values, sizes)  # type: ignore[arg-type]
        metas = [meta_of(type.dtype, Layout.dense(known(type.shape)), device) for type in types]
        template = edges and template_for(op, sizes, tuple([value.type for value in values]), types, edges, True)
        return self._add(PathNode(self.piece.node, key, metas, template or None, user_line()))

    def _add(self, node: PathNode) -> PathNode:
        if not self._explained and node.parent is not None and node.parent.children:
            earlier = next(reversed(node.parent.children.values()))
            same = str(node) == str(earlier)
            self._explain(f"{node} has other operands" if same else f"{node} came in the place of {earlier}")
        return node if self._check else self._paths.add(node)

    def _explain(self, reason: str) -> None:
        """Note why this call builds a graph. Only its first departure from the earlier calls tells."""
        self._explained = True
        self._paths.reasons.append(reason + (f", at {line}" if (line := user_line()) else ""))

    def _apply_unusual(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        """An op must see shared memory as it is now: through a copy, or else by running at once."""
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
            if value.buffer is not piece or value.meta.device is not old.meta.device:
                (value,), _ = self.apply(Transfer(old.meta.device, value.meta.device), [frozen(value)], (), None)
                piece = self.piece
            if type(old) is Array:
                holder = Holder()
                holder.value = old
                piece.written[storage] = holder, ~(piece.numbers.get(old) or self._admit(old))
            storage.value = value

    def on_failure(self, undo: Callable[[], object]) -> None:
        self.piece.undo.append(undo)

    def moving(self, site: Any, starts: Shape) -> Sequence[bool]:
        """A start is built in if it can have few values, or is 0, or follows one that is, as in a loop over an axis.

        Earlier calls have no say: an index and a slice fuse differently, so the bits would depend on those calls.
        """
        op, shape, lengths, strides = site
        moving = []
        for axis, start, length, stride in zip(op.axes, known(starts), lengths, strides):
            span, reached = (length - 1) * stride + 1, self._reached.setdefault((shape, axis), {0})
            fixed = start in reached or shape[axis] - span < FEW_STARTS
            if fixed:
                reached.update((start, start + 1, start + span))
            moving.append(not fixed)
        return moving

    # Running

    def note_read(self, reason: str) -> None:
        if self._fullgraph and reason != COND and threading.get_ident() == self._thread:
            raise error(RuntimeError, "compile", f"fullgraph=True allows no read, but there is one here: {reason}")
        self.reads.append(Read(user_line(), reason))

    def run(self, reason: str | None, piece: Piece | None = None) -> None:
        """A read, unless `reason` is None. With `piece`, it is needless if that has run by this thread's turn."""
        with self._lock:
            if not self.piece.results or piece not in (None, self.piece) or self.piece.recording is None:
                return
            if self._failure is not None:  # no write after a failure may stand
                self.piece.drop_writes()
            if reason is not None:
                self.note_read(reason)
            try:
                self._run_piece()
            except BaseException as failure:
                self._failure = self._failure if threading.get_ident() == self._thread else failure
                raise
            finally:
                self.piece = self._new_piece()

    def _run_piece(self) -> None:
        piece = self.piece
        if not piece.results:
            piece.inputs, piece.numbers = [], {}
            return
        try:
            ending = piece.ending()
            program = self._program_for(piece, ending)
            with InterruptsHeld():
                piece.run(program, ending)
                self.programs.append(program)
        except BaseException:
            piece.drop()
            raise

    def _program_for(self, piece: Piece, ending: Ending) -> Program:
        node = replayed(self._paths, piece.node) if self._check else piece.node
        key = (ending, settings.snapshot())
        program = node.programs and node.programs.get(key)
        if not program:
            if not self._explained:
                self._explain("other tensors were kept or written, or a setting of the compiler changed")
            self.built, self.novel = True, self._paths.is_novel(node) or self.novel
            metas: list[ArrayMeta] = [array.meta for array in piece.inputs]
            donated = {place: output for output, (place, _) in enumerate(ending.donated)}
            program = compile_graph(graph_of(node, ending.outputs), metas, donated, repeated=True)
            node.programs = {**(node.programs or {}), key: program}
            self._paths.programs += 1
        if self._check:
            check_graph(graph_of(piece.node, ending.outputs), program, self._paths.printed)
        return program

    def _fail(self, meet: bool) -> None:
        """Drop the pending writes. With `meet`, pending collectives still run, since other ranks wait in them."""
        with self._lock:
            self.piece.drop_writes()
            try:
                if meet and self.piece.communicates():
                    with contextlib.suppress(Exception):  # the failure that ended the call is the one to report
                        self._run_piece()
            finally:
                self.piece.drop()
                self.piece, self._failure = self._new_piece(), None  # `explain` must keep no tensor alive


def _run_before_fork() -> None:
    """Python ignores what is raised here, so the call raises it when it ends."""
    if isinstance(recording := mode.trace, Recording):
        try:
            recording.run("fork")
        except BaseException as failure:
            recording._failure = failure


def _leave_in_child() -> None:
    """No other thread's call goes on in a forked child. Its own may never return, as in a loader's worker."""
    for recording in list(_running):
        recording._lock = threading.RLock()
        if recording is not mode.trace:
            recording.piece.drop()
    mode.trace = None


os.register_at_fork(before=_run_before_fork, after_in_child=_leave_in_child)
