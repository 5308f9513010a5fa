"""Generates the code that lays out a product's operands for the matrix unit, rounding them to bfloat16 on the way.

An operand's *lines* are its rows if it is the left one, and its columns if it is the right one. It is packed in
*squares* of 32 lines by 32 steps of depth, padded with zeros. A square fills two tile registers, each with 16 of the
lines, and holds neighbouring steps in pairs: as [line, pair] on the left, and as [pair, line] on the right.
"""

from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.backends.cpu import elements
from anfold._core.backends.cpu.amx import REGISTER_BYTES, ROW_BYTES, ROWS
from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import I1, I8, I16, I32, I64, Module, Register, Type, Variable
from anfold._core.backends.cpu.kernels import SQUARE, TileMultiply, TilePack
from anfold._core.backends.cpu.target import Processor
from anfold._core.ir.dtypes import bfloat16

SOURCE, TARGET = range(2)
SQUARE_BYTES = 2 * REGISTER_BYTES
BLOCK_DEPTH = 512  # whose offsets are listed at a time; that many steps of 32 lines fit in the first cache
HALVES, PAIRS = I16.times(SQUARE), I32.times(ROWS)  # two views of one row of a register


class Offsets(NamedTuple):
    """Where up to 32 lines, or steps of depth, lie in an operand."""

    table: Register
    length: Register

    def part(self, first: Register) -> "Offsets":
        return Offsets(self.table.at(I64, first), (self.length - first).at_most(SQUARE))


def generate_tile_pack(module: Module, kernel: TilePack, processor: Processor) -> None:
    arguments = Arguments(module, 2, 2)
    function, first_depth_axis = arguments.function, arguments.detail(0)
    column_axis = first_depth_axis + arguments.detail(1)
    depth = arguments.count(first_depth_axis, column_axis)
    packer = Packer(arguments, kernel, processor, kernel.along_depth)
    with function.loop(arguments.row, arguments.row_end, at_least_once=True) as batch:
        offsets = arguments.offsets(batch, function.word(0), first_depth_axis, [SOURCE, TARGET])
        source = arguments.address(SOURCE).at(packer.element, offsets[SOURCE])
        target = arguments.address(TARGET).at(I16, offsets[TARGET])
        with function.loop(0, depth, BLOCK_DEPTH, at_least_once=True) as first:
            steps = Offsets(packer.step_table, (depth - first).at_most(BLOCK_DEPTH))
            arguments.list_offsets(*steps, first, (first_depth_axis, column_axis), SOURCE)
            with function.loop(arguments.column, arguments.column_end, SQUARE, at_least_once=True) as column:
                lines = Offsets(packer.line_table, (arguments.column_end - column).at_most(SQUARE))
                arguments.list_offsets(*lines, column, (column_axis, column_axis + 1), SOURCE)
                packer.pack(source, lines, steps, square_at(target, depth, column, first))


def square_at(packed: Register, depth: Register, column: Register, step: Register) -> Register:
    """A packed right operand is [columns, depth] in squares."""
    return packed.at(I8, (column // SQUARE * ((depth + SQUARE - 1) // SQUARE) + step // SQUARE) * SQUARE_BYTES)


class Packer:
    """Packs the left operand of a `TileMultiply` or the operand of a `TilePack`. It leaves the scratch from `spare`."""

    def __init__(
        self, arguments: Arguments, kernel: TileMultiply | TilePack, processor: Processor, turns: bool
    ) -> None:
        self.function, self.processor = arguments.function, processor
        self.dtype, self.element = kernel.dtype, elements.memory_type(kernel.dtype)
        self.along_depth = kernel.along_depth
        self.turns = turns  # whether each square is then transposed
        self.line_table = arguments.scratch
        self.step_table = self.line_table.at(I64, SQUARE)
        self.staged = self.step_table.at(I64, BLOCK_DEPTH)
        self.zipped = self.staged.at(I8, SQUARE_BYTES)
        self.spare = self.zipped.at(I8, SQUARE_BYTES)

    def pack(self, source: Register, lines: Offsets, steps: Offsets, target: Register) -> None:
        """Write one square for every 32 of `steps`. Reading along the depth gives [line, pair], else [pair, line]."""
        with self.function.loop(0, steps.length, SQUARE, at_least_once=True) as first:
            square = target.at(I8, first // SQUARE * SQUARE_BYTES)
            paired = self.zipped if self.turns else square
            if self.along_depth:
                self.read(source, lines, steps.part(first), paired)
            else:
                self.read(source, steps.part(first), lines, self.staged)
                self.zip_steps(self.staged, paired)
            if self.turns:
                self.transpose(paired, square)

    def read(self, source: Register, down: Offsets, across: Offsets, target: Register) -> None:
        """target[i, j] = source[down[i] + across[j]], by one masked load for each i and each run of adjacent j."""
        function = self.function
        origins = across.table.load(I64.times(SQUARE)) - function.lane_numbers(I64, SQUARE)  # equal within a run
        missing = Variable(_bits(function.first_lanes(across.length, SQUARE)))
        earlier = Variable(function.constant(HALVES, 0))  # keeps what earlier runs wrote, and at first nothing
        with function.repeat() as again:
            lane = function.call("llvm.cttz.i32", I32, missing.get(), function.constant(I1, 1)).convert("zext", I64)
            origin = across.table[lane] - lane
            run = _bits(origins.eq(origin)) & missing.get()
            mask = function.emit(I1.times(SQUARE), f"bitcast {run} to {I1.times(SQUARE)}")
            with function.loop(0, down.length, at_least_once=True) as row:
                address, place = source.at(self.element, down.table[row] + origin), target.at(I16, row * SQUARE)
                address.at(self.element, SQUARE).prefetch()
                found = self.rounded(address.load(self.element.times(SQUARE), mask))
                place.store(found | (place.load(HALVES) & earlier.get()))
            missing.set(missing.get() ^ run)
            earlier.set(function.constant(HALVES, -1))
            again.set(missing.get().ne(0))
        with function.loop(down.length, SQUARE) as row:
            target.at(I16, row * SQUARE).store(function.constant(HALVES, 0))

    def rounded(self, values: Register) -> Register:
        """The processor's own conversion flushes subnormal numbers, as the matrix unit does in any case."""
        if self.dtype is bfloat16:
            return values
        if self.processor.has("avx512bf16"):
            return values.convert("fptrunc", Type("bfloat")).convert("bitcast", I16)
        return elements.encode(values, bfloat16)

    def zip_steps(self, source: Register, target: Register) -> None:
        """[step, line] becomes [half of the lines, pair, line of that half, step of the pair]."""
        with self.function.loop(0, ROWS, at_least_once=True) as pair:
            even, odd = (source.at(I16, (pair * 2 + step) * SQUARE).load(HALVES) for step in range(2))
            for half in range(2):
                target.at(I8, pair * ROW_BYTES + half * REGISTER_BYTES).store(_zipped(even, odd, half))

    def transpose(self, source: Register, target: Register) -> None:
        """Each register's pairs, by four rounds of zipping."""
        with self.function.loop(0, SQUARE_BYTES, REGISTER_BYTES, at_least_once=True) as start:
            rows: Sequence[Register] = [source.at(I8, start + row * ROW_BYTES).load(PAIRS) for row in range(ROWS)]
            for _ in range(ROWS.bit_length() - 1):
                rows = [_zipped(a, b, half) for a, b in zip(rows, rows[ROWS // 2 :]) for half in range(2)]
            for number, row in enumerate(rows):
                target.at(I8, start + number * ROW_BYTES).store(row)


def _bits(mask: Register) -> Register:
    return mask.function.emit(I32, f"bitcast {mask} to {I32}")


def _zipped(first: Register, second: Register, half: int) -> Register:
    """The lanes of one half of each, in turn."""
    lanes = first.type.lanes
    return first.shuffle(second, [half * lanes // 2 + lane // 2 + lane % 2 * lanes for lane in range(lanes)])
