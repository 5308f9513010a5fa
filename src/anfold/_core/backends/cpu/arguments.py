"""How a kernel is called: the words that describe a launch, as Python writes them and generated code reads them.

A kernel is `void kernel(words, bases, scratch, row, row_end, column, column_end, thread_offset, unit)`. It does the
given rows and columns of its launch, which starts at `unit` of the band. `bases` has the addresses of this call's
buffers, and `scratch` is the thread's own, since its stack may be small.
The words are four for each operand, then the number of the launch's first check and its details, a record
for each axis (its extent, and each operand's stride), and last the count of its fetches and five words for each.
"""

from collections.abc import Sequence

from anfold._core.backends.cpu.builder import I8, I64, POINTER, VOID, Function, Like, Module, Register, Variable
from anfold._core.loops.launches import Launch, Operand

# `bases` starts with these, and goes on with the inputs and the outputs. The first two count words of a table.
NEXT_BAND, END_OF_BANDS, FAILED_CHECK, FAILED_VALUE, ARENA, FIRST_BUFFER = range(6)
SLOT, OFFSET, SLAB, PITCH, OPERAND_WORDS = range(5)
ENTRY = "kernel"
SCRATCH_BYTES = 2 << 20  # pages that no kernel touches cost nothing


def place_of(operand: Operand) -> tuple[int, int]:
    """The operand's base, and how many bytes after that it starts. A position has only a number to start from."""
    allocation, offset = operand.allocation, operand.layout.offset
    if allocation is None:
        return ARENA, offset
    if allocation.slot is None:
        return ARENA, allocation.offset + offset * allocation.dtype.itemsize
    return FIRST_BUFFER + allocation.slot, offset * allocation.dtype.itemsize


def encode(launch: Launch, first_check: int) -> list[int]:
    words: list[int] = []
    for operand in launch.operands:
        words += place_of(operand)
        words += (operand.allocation.slab if operand.allocation else 0, operand.pitch or 0)
    words += (first_check, *launch.details)
    for record in zip(launch.shape, *[(*operand.layout.strides, 0) for operand in launch.operands]):
        words += record
    words.append(len(launch.fetches))
    for fetch in launch.fetches:
        words += (*place_of(fetch.operand), fetch.nbytes, fetch.rows, fetch.next_task)
    return words


class Arguments:
    """The entry point of a kernel with this many operands and details, and its view of the words."""

    def __init__(self, module: Module, operands: int, details: int) -> None:
        self.function: Function = module.function(ENTRY, VOID, [*[POINTER] * 3, *[I64] * 6])
        self.words, self.bases, self.scratch = self.function.parameters[:3]
        self.row, self.row_end, self.column, self.column_end = self.function.parameters[3:7]
        self.operands = operands
        self._details = operands * OPERAND_WORDS + 1
        self._axes = self._details + details

    def field(self, operand: int, field: int) -> Register:
        return self.words[operand * OPERAND_WORDS + field]

    def address(self, operand: int) -> Register:
        """Private allocation holds only this task's units, in this thread's part of the arena."""
        thread_offset, unit = self.function.parameters[7:]
        slab = self.field(operand, SLAB)
        offset = self.field(operand, OFFSET) + slab.ne(0).select(thread_offset - unit * slab, 0)
        return self.bases.pointer(self.field(operand, SLOT)).at(I8, offset)

    def first_check(self) -> Register:
        return self.words[self._details - 1]

    def detail(self, number: int) -> Register:
        return self.words[self._details + number]

    def _record(self, axis: Like, word: int) -> Register:
        return self.words[axis * (self.operands + 1) + (self._axes + word)]

    def after_axes(self, count: Like) -> Register:
        return self.words.at(I64, self.function.word(count) * (self.operands + 1) + self._axes)

    def extent(self, axis: Like) -> Register:
        return self._record(axis, 0)

    def stride(self, axis: Like, operand: int) -> Register:
        return self._record(axis, 1 + operand)

    def count(self, first: Register, end: Register) -> Register:
        """The points of a range of axes."""
        total = Variable(self.function.word(1))
        with self.function.loop(first, end) as axis:
            total.set(total.get() * self.extent(axis))
        return total.get()

    def offsets(self, point: Register, first: Register, end: Register, operands: Sequence[int]) -> list[Register]:
        """Where some operands are at a point, counted in row-major order over a range of axes."""
        rest, totals = Variable(point), [Variable(self.function.word(0)) for _ in operands]
        with self.function.loop(first, end) as step:
            axis = end - 1 - (step - first)
            index = rest.get() % self.extent(axis)
            rest.set(rest.get() // self.extent(axis))
            for total, operand in zip(totals, operands):
                total.set(total.get() + index * self.stride(axis, operand))
        return [total.get() for total in totals]

    def list_offsets(
        self, table: Register, count: Register, first: Register, axes: tuple[Register, Register], operand: int
    ) -> None:
        """Fill `table` with an operand's offsets at `count` points of a range of axes, from point number `first`.

        It divides only where the last axis starts again.
        """
        function, last = self.function, axes[1] - 1
        extent, stride, done = self.extent(last), self.stride(last, operand), Variable(function.word(0))
        with function.repeat() as again:
            point = first + done.get()
            (offset,) = self.offsets(point, *axes, [operand])
            length = (extent - point % extent).at_most(count - done.get())
            with function.loop(0, length, at_least_once=True) as step:
                table[done.get() + step] = offset + step * stride
            done.set(done.get() + length)
            again.set(done.get() < count)
