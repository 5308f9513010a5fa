"""Generates the product on the matrix unit: bfloat16 operands, float32 sums.

Four registers hold 32 by 32 sums, two a square of the left operand and two a square of the right (`tile_pack.py`).
Each sum takes its steps of depth in order, so its bits depend neither on the blocks nor on the threads.

A processor that has only vector instructions for pairs of bfloat16 takes a few rows at a time. It reads the left
operand one pair at a time, so that need not be transposed, and often not be packed at all.
"""

import contextlib
import functools
import itertools

from anfold._core.backends.cpu import amx
from anfold._core.backends.cpu.amx import REGISTER_BYTES, ROW_BYTES, ROWS, Tiles
from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import F32, I1, I8, I16, I32, Module, Register, Type, Variable
from anfold._core.backends.cpu.kernels import FAR_STRIDE, SQUARE, TileMultiply
from anfold._core.backends.cpu.target import CACHE_LINE, Processor
from anfold._core.backends.cpu.tile_pack import BLOCK_DEPTH, SQUARE_BYTES, Offsets, Packer, square_at
from anfold._core.ir.dtypes import bfloat16

LEFT, RIGHT, OUT = range(3)
SUMS = dict(zip(itertools.product(range(2), repeat=2), range(4)))  # the register for each half of the rows and columns
LEFTS, RIGHTS = (4, 5), (6, 7)
RIGHT_BLOCK_SHARE = 3 / 8  # of a core's second cache, for a block of the right operand to stay in while the rows pass
SUMS_ROW, HALF_ROW = F32.times(SQUARE), F32.times(ROWS)
PAIR_BYTES = 4
VECTOR_ROWS = 8  # their sixteen vectors of sums hide the instruction's latency

Size = tuple[Register, Register]  # rows and columns


def generate_tile_multiply(module: Module, kernel: TileMultiply, processor: Processor) -> None:
    _Generator(Arguments(module, 3, 3), kernel, processor).generate()


class _Generator:
    def __init__(self, arguments: Arguments, kernel: TileMultiply, processor: Processor) -> None:
        self.arguments, self.function = arguments, arguments.function
        self.has_tiles = processor.has("amx-bf16") or amx.is_available()
        self.tiles = Tiles(self.function)
        self.packer = Packer(arguments, kernel, processor, self.has_tiles and not kernel.along_depth)
        first_row_axis = arguments.detail(0)
        first_depth_axis = first_row_axis + arguments.detail(1)
        self.row_axes = first_row_axis, first_depth_axis
        self.depth_axes = first_depth_axis, first_depth_axis + arguments.detail(2)
        self.depth, self.out_pitch = arguments.count(*self.depth_axes), arguments.extent(self.depth_axes[1])
        self.right_block = int(processor.cache_bytes * RIGHT_BLOCK_SHARE) // 2  # elements
        self.edge = self.packer.spare  # the sums of a square that reaches beyond the task's rows or columns
        self.packed_left = self.edge.at(F32, SQUARE * SQUARE)
        self.reads_in_place = self.function.constant(I1, 0)
        if not self.has_tiles and kernel.along_depth and kernel.dtype is bfloat16:
            run = self.depth_axes[1] - 1
            self.reads_in_place = arguments.stride(run, LEFT).eq(1) & (arguments.extent(run) % SQUARE).eq(0)

    def generate(self) -> None:
        arguments, function, rows = self.arguments, self.function, self.arguments.count(*self.row_axes)
        batches = function.loop(arguments.row // rows, (arguments.row_end - 1) // rows + 1, at_least_once=True)
        with self.tiles.configured() if self.has_tiles else contextlib.nullcontext(), batches as batch:
            offsets = arguments.offsets(batch, function.word(0), self.row_axes[0], [LEFT, RIGHT])
            self.multiply(
                arguments.address(LEFT).at(self.packer.element, offsets[LEFT]),
                arguments.address(RIGHT).at(I8, offsets[RIGHT] * 2),
                arguments.address(OUT).at(F32, batch * rows * self.out_pitch),
                (arguments.row - batch * rows).at_least(0),
                (arguments.row_end - batch * rows).at_most(rows),
            )

    def multiply(self, left: Register, right: Register, out: Register, first_row: Register, end_row: Register) -> None:
        """32 rows of a block of depth are packed, and stay in the first cache while a block of columns passes."""
        arguments, function, packer = self.arguments, self.function, self.packer
        width = function.word(self.right_block) // self.depth.at_most(BLOCK_DEPTH) & -SQUARE
        with (
            function.loop(arguments.column, arguments.column_end, width, at_least_once=True) as first_column,
            function.loop(0, self.depth, BLOCK_DEPTH, at_least_once=True) as first_step,
        ):
            end_column = (first_column + width).at_most(arguments.column_end)
            steps = Offsets(packer.step_table, (self.depth - first_step).at_most(BLOCK_DEPTH))
            arguments.list_offsets(*steps, first_step, self.depth_axes, LEFT)
            with function.loop(first_row, end_row, SQUARE, at_least_once=True) as row:
                lines = Offsets(packer.line_table, (end_row - row).at_most(SQUARE))
                arguments.list_offsets(*lines, row, self.row_axes, LEFT)
                with function.when(self.reads_in_place.eq(0)):
                    packer.pack(left, lines, steps, self.packed_left)
                add = self.add_square if self.has_tiles else functools.partial(self.add_square_by_vectors, left)
                with function.loop(first_column, end_column, SQUARE, at_least_once=True) as column:
                    self.prefetch_sums(out.at(F32, row * self.out_pitch + column + SQUARE), lines.length)
                    add(
                        out.at(F32, row * self.out_pitch + column),
                        (lines.length, (end_column - column).at_most(SQUARE)),
                        square_at(right, self.depth, column, first_step),
                        steps.length,
                        first_step.ne(0),
                    )

    def prefetch_sums(self, corner: Register, rows: Register) -> None:
        """Ask for the next square of the result, whose rows lie too far apart for the processor to foresee them."""
        with self.function.when(self.out_pitch * 4 >= FAR_STRIDE), self.function.loop(0, rows) as row:
            for column in range(0, SQUARE, CACHE_LINE // 4):
                corner.at(F32, row * self.out_pitch + column).prefetch(level=2)

    def add_square(self, corner: Register, size: Size, right: Register, steps: Register, resumes: Register) -> None:
        """Sum `steps` into `size` rows and columns from `corner`, which hold earlier sums if it `resumes`."""
        function, tiles, (rows, columns) = self.function, self.tiles, size
        partial = (rows < SQUARE) | (columns < SQUARE)
        home, pitch = partial.select(self.edge, corner), partial.select(SQUARE, self.out_pitch)
        places = {register: home.at(F32, (pitch * down + across) * ROWS) for (down, across), register in SUMS.items()}
        for resumed in function.either(resumes):
            if resumed:
                with function.when(partial), function.loop(0, rows, at_least_once=True) as row:
                    old = corner.at(F32, row * self.out_pitch).load(SUMS_ROW, function.first_lanes(columns, SQUARE))
                    self.edge.at(F32, row * SQUARE).store(old)
            for register, place in places.items():
                tiles.load(register, place, pitch * 4) if resumed else tiles.zero(register)
        with function.loop(0, (steps + SQUARE - 1) // SQUARE * SQUARE_BYTES, SQUARE_BYTES, at_least_once=True) as start:
            for (down, across), register in SUMS.items():  # each load comes just before its first use
                if not across:
                    tiles.load(LEFTS[down], self.packed_left.at(I8, start + down * REGISTER_BYTES))
                if not down:
                    tiles.load(RIGHTS[across], right.at(I8, start + across * REGISTER_BYTES), streamed=True)
                tiles.multiply_add(register, LEFTS[down], RIGHTS[across])
        for register, place in places.items():
            tiles.store(register, place, pitch * 4)
        with function.when(partial), function.loop(0, rows, at_least_once=True) as row:
            line, new = corner.at(F32, row * self.out_pitch), self.edge.at(F32, row * SQUARE).load(SUMS_ROW)
            for whole in function.either(columns.eq(SQUARE)):
                line.store(new) if whole else line.store_first(columns, new)

    def add_square_by_vectors(
        self, left: Register, corner: Register, size: Size, right: Register, steps: Register, resumes: Register
    ) -> None:
        function, packer, (rows, columns) = self.function, self.packer, size
        masks = [function.first_lanes(columns - half * ROWS, ROWS) for half in range(2)]
        with function.loop(0, rows, VECTOR_ROWS, at_least_once=True) as first:
            lines = [corner.at(F32, (first + row).at_most(rows - 1) * self.out_pitch) for row in range(VECTOR_ROWS)]
            sums = [[Variable(function.constant(HALF_ROW, 0)) for _ in masks] for _ in lines]
            with function.when(resumes):
                for line, totals in zip(lines, sums):
                    for half, total in enumerate(totals):
                        total.set(line.at(F32, half * ROWS).load(HALF_ROW, masks[half]))
            starts = [self.start_of_row(left, first, row, rows) for row in range(VECTOR_ROWS)]
            # Each group of rows asks for its share of the next columns, which may have to come from main memory.
            ahead = Variable(
                square_at(right, self.depth, function.word(SQUARE), function.word(0)).at(I16, first * steps)
            )
            with function.loop(0, steps, SQUARE, at_least_once=True) as step:
                square = step * (SQUARE_BYTES // SQUARE)
                along = self.reads_in_place.select(packer.step_table[step] * 2, square)
                with function.loop(0, ROWS, at_least_once=True) as pair:
                    down = right.at(I8, square + pair * ROW_BYTES)
                    loaded = [down.at(I8, half * REGISTER_BYTES).load(I32.times(ROWS)) for half in range(2)]
                    ahead.get().prefetch(level=2)
                    ahead.set(ahead.get().at(I16, 2 * VECTOR_ROWS))
                    # Hiding the offset from LLVM keeps it one index for all rows.
                    across = function.opaque(along + pair * (PAIR_BYTES if packer.along_depth else ROW_BYTES))
                    for start, totals in zip(starts, sums):
                        factor = start.at(I8, across).load(I32).spread(ROWS)
                        for total, other in zip(totals, loaded):
                            total.set(_add_dots(total.get(), factor, other))
            for row, (line, (low, high)) in enumerate(zip(lines, sums)):
                with function.when(first + row < rows):
                    new = low.get().shuffle(high.get(), range(SQUARE))
                    for whole in function.either(columns.eq(SQUARE)):
                        line.store(new) if whole else line.store_first(columns, new)

    def start_of_row(self, left: Register, first: Register, row: int, rows: Register) -> Register:
        """Where the left operand's row `first + row` begins, either in that operand or in its packed copy."""
        if not self.packer.along_depth:
            return self.packed_left.at(I8, first // ROWS * REGISTER_BYTES + (first % ROWS + row) * PAIR_BYTES)
        own = left.at(I16, self.packer.line_table[(first + row).at_most(rows - 1)])
        return self.reads_in_place.select(own, self.packed_left.at(I8, (first + row) * ROW_BYTES))


def _add_dots(sums: Register, *pairs: Register) -> Register:
    """Each lane gains the dot product of two pairs of bfloat16."""
    function, halves = sums.function, Type("bfloat", SQUARE)
    operands = [function.emit(halves, f"bitcast {each} to {halves}") for each in pairs]
    return function.call("llvm.x86.avx512bf16.dpbf16ps.512", HALF_ROW, sums, *operands)
