"""Batches of sequences that differ in length. Packing reads the lengths, so it is for eager mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from anfold._core.functions import api
from anfold._core.ops.composites.arrangement import PadSequences
from anfold._core.ops.primitives.movement import Dense
from anfold._core.support.errors import error
from anfold._core.tensor.building import beside, filled, moved
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert, element
from anfold.nn.functional._checks import check_choice, check_tensors

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence", "unpad_sequence",
]  # fmt: skip


class _Packed(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Packed):
    """A batch of sequences without padding, as recurrent layers take it. `pack_padded_sequence` makes one.

    `data` holds the steps one after the other, and step t has a row for each of the `batch_sizes[t]` longest sequences.
    `sorted_indices` lists the batch's sequences from the longest down, and `unsorted_indices` is its inverse. Both are
    None if the batch was in that order.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """The batch with its data converted as by `Tensor.to`. `batch_sizes` stays on the CPU."""
        data = self.data.to(*args, **kwargs)
        orders = (None if order is None else order.to(data.device) for order in self[2:])
        return PackedSequence(data, self.batch_sizes, *orders)


def pad_sequence(
    sequences: Sequence[Tensor] | Tensor,
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack `sequences` of [steps, ...] as [longest, batch, ...], or [batch, longest, ...] if `batch_first`.

    Shorter ones are filled with `padding_value` on the `padding_side`, "right" or "left".
    """
    op, sequences = "pad_sequence", list(sequences)
    check_choice(op, "padding_side", padding_side, ("left", "right"), RuntimeError)
    check_tensors(op, *sequences)
    shapes = [x._shape for x in sequences]
    if len({shape[1:] for shape in shapes}) != 1 or not all(shapes):
        given = list(map(list, shapes))
        raise error(RuntimeError, op, f"expected sequences that differ only in their first size, got {given}")
    dtype = sequences[0]._dtype
    filler = filled(beside(element(padding_value, dtype), sequences[0]), max(shapes))
    padded = apply(PadSequences(padding_side == "left"), filler, *[convert(x, dtype) for x in sequences])
    return padded if batch_first else apply(Dense(), moved(padded, 0, 1))


def _numbers(lengths: Sequence[int] | Tensor) -> list[int]:
    return [int(length) for length in (lengths.tolist() if isinstance(lengths, Tensor) else lengths)]


def unpad_sequence(
    padded_sequences: Tensor, lengths: Sequence[int] | Tensor, batch_first: bool = False
) -> list[Tensor]:
    """The sequences of [steps, batch, ...], or [batch, steps, ...] if `batch_first`, each cut to its length."""
    return [x[:length] for x, length in zip(padded_sequences.unbind(0 if batch_first else 1), _numbers(lengths))]


def _rows(counts: list[int], order: Sequence[int], like: Tensor) -> Tensor:
    """Where each packed row lies in a padded batch whose first two axes are joined."""
    places = [step * len(order) + sequence for step, count in enumerate(counts) for sequence in order[:count]]
    return api.tensor(places, device=like.device)


def _longer(lengths: list[int]) -> list[int]:
    """How many of `lengths` exceed 0, 1, 2... Applied twice, it gives the sorted lengths back."""
    return [sum(length > step for length in lengths) for step in range(max(lengths))]


def pack_padded_sequence(
    input: Tensor, lengths: Sequence[int] | Tensor, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack the first `lengths[i]` steps of each sequence i of [steps, batch, ...] for a recurrent layer.

    With `batch_first` the input is [batch, steps, ...]. If `enforce_sorted`, the lengths must not increase.
    """
    op, lengths, x = "pack_padded_sequence", _numbers(lengths), input.transpose(0, 1) if batch_first else input
    if not lengths or x._shape[1:2] != (len(lengths),) or not 0 < min(lengths) <= max(lengths) <= len(x):
        expected = f"a length from 1 to {len(x)} for each sequence of {list(input.shape)}"
        raise error(RuntimeError, op, f"expected {expected}, got {lengths}")
    order, counts = sorted(range(len(lengths)), key=lambda sequence: -lengths[sequence]), _longer(lengths)
    if enforce_sorted and order != sorted(order):
        raise error(RuntimeError, op, f"lengths must decrease unless enforce_sorted=False, got {lengths}")
    indices = None if enforce_sorted else api.tensor(order, device=x.device)
    return PackedSequence(x.flatten(0, 1)[_rows(counts, order, x)], api.tensor(counts, device="cpu"), indices)


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack `sequences` of [steps, ...] for a recurrent layer. If `enforce_sorted`, they must come longest first."""
    return pack_padded_sequence(pad_sequence(sequences), [len(x) for x in sequences], enforce_sorted=enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Unpack into [steps, batch, ...], in the order before packing. Returns that tensor and the lengths.

    `padding_value` fills each sequence up to the longest, or to `total_length`. `batch_first` swaps the first two axes.
    """
    data, counts = sequence.data, _numbers(sequence.batch_sizes)
    steps, batch = len(counts) if total_length is None else total_length, counts[0]
    if steps < len(counts):
        raise error(
            ValueError, "pad_packed_sequence", f"total_length {steps} is below the longest length, {len(counts)}"
        )
    order = range(batch) if sequence.unsorted_indices is None else _numbers(sequence.unsorted_indices.argsort())
    padded = data.new_full((steps * batch, *data.shape[1:]), padding_value)
    padded = padded.index_copy(0, _rows(counts, order, data), data).unflatten(0, (steps, batch))
    lengths = [length for _, length in sorted(zip(order, _longer(counts)))]
    return padded.transpose(0, 1) if batch_first else padded, api.tensor(lengths, device="cpu")
