"""The batching rule of each family of ops.

A rule gets an op that was written for one sample, and operands of which at least one holds all samples, along a new
first axis. It emits ordinary ops, and all its results have that axis. A composite needs no rule, since its expansion
can be batched. It has one here if a single op does the work of all samples, which passes and libraries then recognise.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.op import Op
from anfold._core.ops.composites.arrangement import Diagonal
from anfold._core.ops.composites.convolution import Convolution, ConvolutionInput, Pooling
from anfold._core.ops.composites.recurrence import Recurrence
from anfold._core.ops.composites.softmax import LogSoftmax, Softmax
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.ops.primitives.contraction import Contract, Linear
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.indexing import Gather, Scatter, Update
from anfold._core.ops.primitives.lapack import Lapack
from anfold._core.ops.primitives.movement import (
    Broadcast,
    Concat,
    Dense,
    Flip,
    Permute,
    Reshape,
    Slice,
    Split,
    Stack,
    Unbind,
    Windows,
)
from anfold._core.ops.primitives.reductions import Argsort, Reduction, Scan
from anfold._core.ops.primitives.rejection import Rejection
from anfold._core.support.errors import error

O = TypeVar("O", bound=Op)  # noqa: E741
Rule = TypeVar("Rule", bound="Callable[..., Results]")

Results: TypeAlias = "Sequence[Term] | None"  # None if the rule does not cover these operands


class Batch(NamedTuple):
    """One application of an op to `size` samples."""

    emit: Emitter
    size: int
    inputs: Sequence[Term]
    batched: Sequence[bool]  # for each operand: does it hold all samples, or one value that they share?
    sizes: Shape

    def full(self, place: int) -> Term:
        """An operand with the batch axis, along which a shared one repeats without being copied."""
        term = self.inputs[place]
        return term if self.batched[place] else term.broadcast((self.size, *term.shape))

    def all_full(self) -> list[Term]:
        return [self.full(place) for place in range(len(self.inputs))]


@functools.singledispatch
def batch_by_rule(op: Op, batch: Batch) -> Results:
    return None


def _register(*families: type[Op]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for family in families:
            batch_by_rule.register(family, rule)
        return rule

    return register


def _move(x: Term, axis: int, place: int) -> Term:
    order = [other for other in range(x.rank) if other != axis]
    order.insert(place, axis)
    return x.permute(order)


def _merged(x: Term, axis: int = 0) -> Term:
    """The samples one after another along their `axis`."""
    x = _move(x, 0, axis)
    return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _parted(x: Term, size: int, axis: int = 0) -> Term:
    """The inverse of `_merged`."""
    return _move(x.reshape((*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :])), axis, 0)


def _aligned(x: Term, rank: int) -> Term:
    """With axes of extent one behind the batch axis, so that each sample has `rank`."""
    return x.unsqueeze(*range(1, 2 + rank - x.rank))


def _one_axis_later(op: O) -> O:
    """The same op for operands with one more axis in front."""

    def moved(name: str) -> object:
        value = getattr(op, name)
        if name in ("axis", "first", "second"):
            return value + 1
        if name in ("axes", "dropped"):
            return tuple([axis + 1 for axis in value])
        return _one_axis_later(value) if name == "view" else value

    return type(op)(*[moved(field.name) for field in dataclasses.fields(op)])


@_register(Elementwise)
def _elementwise(op: Elementwise, batch: Batch) -> Results:
    rank = max(term.rank - batched for term, batched in zip(batch.inputs, batch.batched))
    inputs = [_aligned(term, rank) if batched else term for term, batched in zip(batch.inputs, batch.batched)]
    return batch.emit.apply(op, inputs, batch.sizes)


@_register(Reduction, Scan, Softmax, LogSoftmax, Slice, Flip, Windows, Diagonal, Update, Concat, Split, Stack, Unbind)
def _on_named_axes(op: Op, batch: Batch) -> Results:
    return batch.emit.apply(_one_axis_later(op), batch.all_full(), batch.sizes)


@_register(Argsort, Dense, Lapack, Transfer)
def _on_any_leading_axes(op: Op, batch: Batch) -> Results:
    return batch.emit.apply(op, batch.all_full(), batch.sizes)


@_register(Reshape)
def _reshape(op: Reshape, batch: Batch) -> Results:
    return batch.emit.apply(op, batch.inputs, (batch.size, *batch.sizes))


@_register(Broadcast)
def _broadcast(op: Broadcast, batch: Batch) -> Results:
    return batch.emit.apply(op, [_aligned(batch.inputs[0], len(batch.sizes))], (batch.size, *batch.sizes))


@_register(Permute)
def _permute(op: Permute, batch: Batch) -> Results:
    return batch.emit.apply(Permute((0, *[axis + 1 for axis in op.order])), batch.inputs)


def _into_merged(index: Term, table: Term, axis: int) -> Term:
    """Each sample's index, as places in `_merged(table, axis)`."""
    return index + index.emit.iota(index.shape[0], index.rank - 1) * table.shape[axis + 1]


@_register(Gather)
def _gather(op: Gather, batch: Batch) -> Results:
    (table, index), axis = batch.inputs, op.axis
    if op.along:
        return _on_named_axes(op, batch)
    if not batch.batched[1]:
        return [batch.emit(_one_axis_later(op), table, index)]
    if batch.batched[0]:
        table, index = _merged(table, axis), _into_merged(index, table, axis)
    return [_move(batch.emit(op, table, index), axis, 0)]


@_register(Scatter)
def _scatter(op: Scatter, batch: Batch) -> Results:
    base, updates, index, axis = batch.full(0), batch.full(1), batch.inputs[2], op.axis
    if op.along:
        return _on_named_axes(op, batch)
    if not batch.batched[2]:
        return [batch.emit(_one_axis_later(op), base, updates, index)]
    result = batch.emit(op, _merged(base, axis), _move(updates, 0, axis), _into_merged(index, base, axis))
    return [_parted(result, batch.size, axis)]


@_register(Contract)
def _contract(op: Contract, batch: Batch) -> Results:
    """A shared operand is never repeated: the samples of the other become more of its rows or columns."""
    (left, right), emit = batch.inputs, batch.emit
    if all(batch.batched):
        return [emit(type(op)(op.batch + 1, op.depth), left, right)]
    if batch.batched[0]:
        return [_move(emit(op, _move(left, 0, op.batch), right), op.batch, 0)]
    return [_move(emit(op, left, _move(right, 0, op.batch + op.depth)), left.rank - op.depth, 0)]


@_register(Linear)
def _linear(op: Linear, batch: Batch) -> Results:
    return None if any(batch.batched[1:]) else batch.emit.apply(op, batch.inputs)


@_register(Convolution, ConvolutionInput, Pooling)
def _on_images(op: Op, batch: Batch) -> Results:
    """With shared weights, the samples' images are one batch. Else the expansion gives a product with a batch axis."""
    if any(batch.batched[1:]):
        return None
    results = batch.emit.apply(op, [_merged(batch.inputs[0]), *batch.inputs[1:]], batch.sizes)
    return [_parted(result, batch.size) for result in results]


@_register(Recurrence)
def _recurrence(op: Recurrence, batch: Batch) -> Results:
    """With shared weights, the samples' rows go through one loop."""
    end = op.states + op.sequences
    if any(batch.batched[end:]):
        return None
    rows = [_merged(batch.full(place), int(place >= op.states)) for place in range(end)]
    return [_parted(result, batch.size, 1) for result in batch.emit.apply(op, [*rows, *batch.inputs[end:]])]


@_register(Rejection)
def _rejection(op: Rejection, batch: Batch) -> Results:
    """The stream of one key gives independent numbers to all samples."""
    if not batch.batched[1]:
        message = "samples with parameters of their own cannot share a draw by rejection. Pass randomness='different'"
        raise error(RuntimeError, "vmap", message)
    return [batch.emit(op, batch.full(0), batch.emit(Slice((0,), (0,)), batch.inputs[1], sizes=(0, 1, 1)))]
