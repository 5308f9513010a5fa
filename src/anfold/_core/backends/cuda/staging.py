"""Gives a call's buffers the addresses that its kernels need.

Kernels need GPU memory whose first element is aligned, and a CUDA graph needs addresses that stay the same. A buffer
that falls short is *staged*: it has a place in the scratch memory, is copied there before the work if it is read, and
back afterwards if it is written. However many there are, that takes one copy from the host and one launch each way.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anfold._core.backends.cuda.builder import FIRST_BUFFER, VECTOR_BYTES, Builder, Place
from anfold._core.backends.cuda.commands import Command, Commands, kernel_command
from anfold._core.backends.cuda.driver import Gpu
from anfold._core.backends.cuda.machine_code import load_kernels
from anfold._core.backends.cuda.memory import GRAIN, Outbox, aligned

BLOCK_BYTES = 16 << 10  # that one block of threads copies: four of the widest accesses for each thread
SMALL_RESULT_BYTES = 4 << 10  # such as a loss, which moves as its holders come and go, and costs nothing to copy
LEAST_PATIENCE, MOST_PATIENCE = 8, 1024  # calls; see `Moves`

_ADDRESS, _OFFSET, _BYTES, _FIRST_BLOCK, _ROW_WORDS = range(5)  # the words of `CopyRow` in prelude.cuh


class Span(NamedTuple):
    """The bytes that a buffer covers, counted from its first element, and what a call does with them."""

    low: int
    high: int
    read: bool
    written: bool
    on_host: bool
    packed: bool = False  # it is on the host, and travels in the packet


class Staging:
    """The scratch memory of a call that stages the buffers in `spans`, which are given by slot.

    Its first block holds the libraries' workspace and the arena, and its second the *packet* and the other staged
    buffers. The packet comes from the host in one copy: the table of the copies to make, and the packed inputs.
    """

    def __init__(self, device: Gpu, work: Commands, arena_bytes: int, spans: Mapping[int, Span]) -> None:
        self._device, self._work, self._spans = device, work, spans
        self._packed = [slot for slot, span in spans.items() if span.packed]
        self._sent_alone = [slot for slot, span in spans.items() if span.on_host and not span.packed]
        resident = [slot for slot, span in spans.items() if not span.on_host]
        reads, writes = [s for s in resident if spans[s].read], [s for s in resident if spans[s].written]
        self._arena = aligned(work.workspace_bytes)
        self._places: dict[int, int] = {}  # of each staged buffer's first element
        self._table = np.zeros((len(reads) + len(writes), _ROW_WORDS), np.int64)
        self._packet_bytes = self._lay_out(self._packed, self._table.nbytes, VECTOR_BYTES)
        end = self._lay_out(resident + self._sent_alone, aligned(self._packet_bytes), GRAIN)
        self.sizes = self._arena + arena_bytes, end
        self._row_slots = np.array(reads + writes, np.intp)
        self._row_lows = np.array([spans[slot].low for slot in reads + writes], np.int64)
        self._packed_lows = [spans[slot].low for slot in self._packed]
        self._part_offsets = [0, *[self._places[slot] + spans[slot].low for slot in self._packed]]
        self._part_sizes = [self._table.nbytes, *[spans[slot].high - spans[slot].low for slot in self._packed]]
        self._table_address = self._table.ctypes.data
        self._copy_in, self._copy_out = self._copying(reads, 0, True), self._copying(writes, len(reads), False)
        self._written_on_host = [slot for slot, span in spans.items() if span.on_host and span.written]

    def _lay_out(self, slots: Sequence[int], end: int, grain: int) -> int:
        for slot in slots:
            self._places[slot] = end + aligned(-self._spans[slot].low, grain)
            end = self._places[slot] + aligned(self._spans[slot].high, grain)
        return end

    def _copying(self, slots: Sequence[int], first_row: int, inward: bool) -> Command | None:
        """Fill these buffers' rows of the table, but for their addresses, and give the launch that copies them.

        Its only base is the second block.
        """
        rows, spans = self._table[first_row : first_row + len(slots)], [self._spans[slot] for slot in slots]
        *firsts, blocks = itertools.accumulate([-((span.low - span.high) // BLOCK_BYTES) for span in spans], initial=0)
        if not blocks:
            return None
        rows[:, _OFFSET] = [self._places[slot] + span.low for slot, span in zip(slots, spans)]
        rows[:, _BYTES], rows[:, _FIRST_BLOCK] = [span.high - span.low for span in spans], firsts
        out = Builder()
        table = out.pointer("const CopyRow", Place(0, first_row * 8 * _ROW_WORDS))
        arguments = table, out.number(len(slots)), out.pointer("u8", Place(0)), out.number(inward)
        out.line(f"copy_rows<{BLOCK_BYTES}>({', '.join(arguments)});")
        kernel = out.finish(blocks)
        return kernel_command(self._device, kernel, load_kernels([kernel.text])[kernel.text])

    def send(self, addresses: Sequence[int], block: int, outbox: Outbox) -> None:
        """Queue the copies from the host, for a call whose buffers are at `addresses`."""
        if self._packet_bytes:
            if len(self._table):
                self._table[:, _ADDRESS] = np.asarray(addresses)[self._row_slots] + self._row_lows
            packed = map(int.__add__, map(addresses.__getitem__, self._packed), self._packed_lows)
            sources = [self._table_address, *packed]
            outbox.send(block, self._packet_bytes, self._part_offsets, sources, self._part_sizes)
        for slot in self._sent_alone:
            low, high, *_ = self._spans[slot]
            self._device.copy(block + self._places[slot] + low, addresses[slot] + low, high - low, from_gpu=False)
            self._device.wait()  # another library may have locked its pages, and they are then read only later

    def queue(self, addresses: Sequence[int], workspace: int, block: int, observed: bool = False) -> None:
        """Queue the work between its copies. None of it depends on where the staged buffers really are."""
        bases = [self._device.status, workspace + self._arena, *addresses]
        for slot, place in self._places.items():
            bases[FIRST_BUFFER + slot] = block + place
        if self._copy_in:
            self._copy_in([block], workspace)
        self._work.observe(bases, workspace) if observed else self._work(bases, workspace)
        if self._copy_out:
            self._copy_out([block], workspace)

    def fetch(self, addresses: Sequence[int], block: int) -> None:
        """Bring back the inputs on the CPU that were written, which waits for the work."""
        for slot in self._written_on_host:
            low, high, *_ = self._spans[slot]
            self._device.copy(addresses[slot] + low, block + self._places[slot] + low, high - low, to_gpu=False)
        if self._written_on_host:
            self._device.synchronize()  # raise now, since reading a tensor on the CPU never asks the GPU


class Moves:
    """Watches the addresses of a repeated program's buffers, to tell which are *restless* and so worth staging.

    A buffer moves if it is where it was in neither of the last two calls. One that is made while its predecessor is
    still held takes turns between two places, and two recordings serve for that. A buffer that moves twice within
    `patience` calls is restless, until it has not moved for as many. Each recording doubles the patience, so that
    buffers which move now and then soon stop causing new ones. Small results always count as restless.
    """

    def __init__(self, slots: int, spans: Mapping[int, Span]) -> None:
        def where(holds: Callable[[Span], bool]) -> NDArray[np.bool_]:
            return np.isin(np.arange(slots), [slot for slot, span in spans.items() if not span.on_host and holds(span)])

        self._watched = where(lambda span: True)
        self._small_results = where(lambda span: not span.read and span.high - span.low <= SMALL_RESULT_BYTES)
        self.restless = self._small_results.copy()
        self.calls, self._patience = 0, LEAST_PATIENCE
        self._recent: list[NDArray[Any]] = []
        # For most buffers, being made counts as a move. State is large and seldom moves, so it is given another chance.
        self._last_move = np.where(where(lambda span: span.read and span.written), -MOST_PATIENCE, 0)

    def note(self, addresses: NDArray[Any]) -> bool:
        """Take in the addresses of a call, and say whether any restless buffer has come to rest."""
        self.calls += 1
        if len(self._recent) == 2:
            moved = (addresses != self._recent[0]) & (addresses != self._recent[1]) & self._watched
            if moved.any():
                self.restless |= moved & self._moved_lately()
                self._last_move[moved] = self.calls
        self._recent = [*self._recent[-1:], addresses]
        if self.calls % self._patience:
            return False
        before, self.restless = self.restless, self.restless & (self._moved_lately() | self._small_results)
        return bool((before != self.restless).any())

    def _moved_lately(self) -> NDArray[np.bool_]:
        return self._last_move > self.calls - self._patience

    def note_recording(self) -> None:
        self._patience = min(2 * self._patience, MOST_PATIENCE)
