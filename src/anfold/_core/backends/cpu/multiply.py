"""Generates the one routine behind matrix products, convolution and attention.

Rows and depth may each span several strided axes, so a convolution reads its windows where they lie. The innermost
depth axis is a "run"; the others number its segments. A tile of the result stays in registers over a block of depth.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import (
    I1,
    I8,
    I64,
    POINTER,
    VOID,
    Function,
    Like,
    Module,
    Register,
    Type,
    Variable,
)
from anfold._core.backends.cpu.elements import memory_type
from anfold._core.backends.cpu.fetching import Fetcher
from anfold._core.backends.cpu.kernels import FAR_STRIDE, Multiply
from anfold._core.backends.cpu.target import CACHE_LINE, TILE_VECTORS, Processor

LEFT, RIGHT, OUT = range(3)
NARROW_ROWS = 8  # of a tile in a product one vector wide, where six sums would leave the adders waiting
BLOCK_ROWS = 192  # whose offsets are worked out, and which are packed, at a time
# Sums are cut at this depth whatever the threads, and a tile's rows then fit in the first cache. Processors with
# AVX-512 have a second cache large enough for deeper blocks, which go through the sums in memory less often.
BLOCK_DEPTH, AVX512_BLOCK_DEPTH = 256, 384
RIGHT_BLOCK_SHARE = 3 / 16  # of a core's second cache, which also holds the next block, the left operand's and sums
SPAN_BLOCKS = 4  # of columns, which go through the whole depth before the next; each span reads the left operand again
PACKED_ROWS = 8  # a tile's rows, when packed, take this many places for each step of depth
UNROLLED_STEPS = 4
PREFETCH_STEPS = 8  # how far ahead packing asks for memory, since each step lies in another page
PREFETCH_LINES = 4  # of each row of the next tile


class Tile(NamedTuple):
    """The parameters of a tile function, which does one row of tiles."""

    left: Register
    row_offsets: Register
    left_segments: Register
    left_step: Register
    right: Register
    right_segments: Register
    right_step: Register
    panel_pitch: Register
    segments: Register
    run: Register
    out: Register
    out_pitch: Register
    rows: Register
    columns: Register
    accumulate: Register
    ahead: Register  # memory that is needed later, which is asked for `pace` bytes further at each step of depth
    pace: Register
    ahead_pitch: Register  # and from this many bytes further for each panel


TILE_TYPES = [POINTER, POINTER, POINTER, I64, POINTER, POINTER, *[I64] * 4, POINTER, I64, I64, I64, I1]
TILE_TYPES += POINTER, I64, I64


class _Cursor(NamedTuple):
    """Where a tile has come to in its segment."""

    across: Variable  # the offset within the left operand's rows
    down: Variable  # the address in the right one
    ahead: Variable


class _Next(NamedTuple):
    """Where the operands of the following block begin. After the last block of depth come other rows or columns."""

    left: Register
    right: Register
    has_right: Register


def generate_multiply(module: Module, kernel: Multiply, processor: Processor) -> None:
    element = memory_type(kernel.dtype)
    vector = element.times(processor.tile_vector_bytes // kernel.dtype.itemsize)
    # A loop with the usual strides as constants saves loads. With AVX-512 only a narrow tile is short of those.
    unrolled = (NARROW_ROWS, 1) if _is_avx512(vector) else (processor.tile_rows, TILE_VECTORS)
    for vectors in range(1, TILE_VECTORS + 2):
        for height in _heights(processor, vectors):
            function = module.function(f"tile{height}x{vectors}", VOID, TILE_TYPES)
            _tile_function(function, height, vectors, vector, (height, vectors) == unrolled)
    _Driver(Arguments(module, 3, 4), vector, processor).generate()


def _heights(processor: Processor, vectors: int) -> Sequence[int]:
    """Those of the tiles that are this wide. An odd last row is computed twice.

    A narrow tile is the slowest. So where there are registers to spare, one tile takes it with the panel before it.
    """
    if vectors > TILE_VECTORS:
        return [processor.tile_rows] if processor.has("avx512f") else []
    return range(NARROW_ROWS if vectors == 1 else processor.tile_rows, 0, -2)


def _tile_function(function: Function, height: int, vectors: int, vector: Type, unrolls: bool) -> None:
    tile, element, width = Tile(*function.parameters), vector.times(1), vectors * vector.lanes
    rows = [function.word(row) if row < height - 1 else tile.rows.at_most(height) - 1 for row in range(height)]
    lefts = [tile.left.at(element, tile.row_offsets[row]) for row in rows]
    usual_step = TILE_VECTORS * vector.lanes  # of the right operand, which it has once it is packed
    panel, panel_ahead = Variable(tile.right), Variable(tile.ahead)
    with function.loop(0, tile.columns, width, at_least_once=True) as column:
        sums = [[Variable(function.constant(vector, 0)) for _ in range(vectors)] for _ in rows]
        ahead = Variable(panel_ahead.get())
        panel_ahead.set(ahead.get().at(I8, tile.ahead_pitch))
        with function.loop(0, tile.segments, at_least_once=True) as segment:
            down = panel.get().at(element, tile.right_segments[segment])
            cursor = _Cursor(Variable(tile.left_segments[segment]), Variable(down), ahead)
            done = Variable(function.word(0))
            for left_step in (1, PACKED_ROWS) if unrolls else ():
                with function.when(tile.left_step.eq(left_step) & tile.right_step.eq(usual_step)):
                    done.set(tile.run & -UNROLLED_STEPS)
                    with function.loop(0, done.get(), UNROLLED_STEPS):
                        known = tile._replace(left_step=function.word(left_step), right_step=function.word(usual_step))
                        _add_steps(known, UNROLLED_STEPS, cursor, lefts, sums)
            with function.loop(done.get(), tile.run):
                _add_steps(tile, 1, cursor, lefts, sums)
        panel.set(panel.get().at(element, tile.panel_pitch))
        remaining = tile.columns - column
        for whole in function.either(remaining >= width):
            _store_tile(tile, column, sums, None if whole else remaining - (width - vector.lanes))


def _add_steps(tile: Tile, count: int, cursor: _Cursor, lefts: list[Register], sums: list[list[Variable]]) -> None:
    """Add `count` steps of depth to the sums, and move the cursor past them."""
    vector = sums[0][0].type
    element = vector.times(1)
    # Hiding the offset from LLVM keeps it one index for all rows, instead of a pointer to advance for each.
    offset = tile.run.function.opaque(cursor.across.get())
    for step in range(count):
        line = cursor.down.get().at(element, tile.right_step * step)
        places: list[Like] = [*[part * vector.lanes for part in range(TILE_VECTORS)], tile.panel_pitch]
        loaded = [line.at(element, place).load(vector) for place in places[: len(sums[0])]]
        for left, row_sums in zip(lefts, sums):
            factor = left.at(element, offset).at(element, tile.left_step * step).load(element).spread(vector.lanes)
            for total, right in zip(row_sums, loaded):
                total.set(factor.multiply_add(right, total.get()))
        if len(loaded) > 1 or step % 2 == 0:  # a narrow tile has few loads to spare
            cursor.ahead.get().prefetch(level=2)
        cursor.ahead.set(cursor.ahead.get().at(I8, tile.pace))
    cursor.across.set(offset + tile.left_step * count)
    cursor.down.set(cursor.down.get().at(element, tile.right_step * count))


def _store_tile(tile: Tile, column: Register, sums: list[list[Variable]], last: Register | None) -> None:
    """If given, only `last` lanes of each row's last vector exist. All loads come first, since two rows may be one."""
    function, vector = column.function, sums[0][0].type

    def cells() -> Iterator[tuple[Register, Variable, Register | None]]:
        """Addresses are worked out where they are used; computed ahead, they would not fit in the registers."""
        line, pitch = tile.out.at(vector, function.opaque(column)), function.opaque(tile.out_pitch)
        for row, totals in enumerate(sums):
            if row:
                line = line.at(vector, pitch if row < len(sums) - 1 else (tile.rows > row).select(pitch, 0))
            for part, total in enumerate(totals):
                yield line.at(vector, part * vector.lanes), total, last if total is totals[-1] else None

    with function.when(tile.accumulate):
        for place, total, count in cells():
            total.set(total.get() + place.load(vector, count and function.first_lanes(count, vector.lanes)))
    for place, total, count in cells():
        if count and not _is_avx512(vector):  # whose masks cost nothing, and compile faster
            place.store_first(count, total.get())
        else:
            place.store(total.get(), count and function.first_lanes(count, vector.lanes))


def _is_avx512(vector: Type) -> bool:
    return vector.lanes * vector.bits == 512


class _Driver:
    def __init__(self, arguments: Arguments, vector: Type, processor: Processor) -> None:
        self.arguments, self.function, self.processor = arguments, arguments.function, processor
        self.height = processor.tile_rows  # of a tile that is as wide as a panel
        self.vector, self.element = vector, vector.times(1)
        self.block_depth = AVX512_BLOCK_DEPTH if _is_avx512(vector) else BLOCK_DEPTH
        self.right_block = int(processor.cache_bytes * RIGHT_BLOCK_SHARE) * 8 // self.element.bits  # elements
        self.first_row_axis, row_axes, depth_axes, self.panel_pitch = (arguments.detail(n) for n in range(4))
        self.first_depth_axis = self.first_row_axis + row_axes
        self.run_axis = self.first_depth_axis + depth_axes - 1
        self.row_offsets = self.function.reserve(I64, BLOCK_ROWS)
        self.left_segments, self.right_segments = (self.function.reserve(I64, self.block_depth) for _ in range(2))
        wide = arguments.column_end - arguments.column > 2 * TILE_VECTORS * vector.lanes
        last = self.first_depth_axis - 1
        whole_tiles = row_axes.eq(1) | (arguments.extent(last) % self.height | arguments.row % self.height).eq(0)
        down, along = arguments.stride(last, LEFT), arguments.stride(self.run_axis, LEFT)
        far = FAR_STRIDE * 8 // self.element.bits
        self.packs = whole_tiles & down.eq(1) & (along >= far) & wide
        self.rows_apart = along.eq(1) & (down >= far)
        columns = arguments.column_end - arguments.column
        self.tile_rows = (columns <= vector.lanes).select(NARROW_ROWS, self.height)
        tiles = (arguments.row_end - arguments.row + self.tile_rows - 1) // self.tile_rows
        depth = arguments.count(self.first_depth_axis, self.run_axis + 1)
        span = SPAN_BLOCKS * (self.right_block // self.block_depth & -TILE_VECTORS * vector.lanes)
        self.span = ((depth > self.block_depth) & (columns > span * 3 // 2)).select(span, columns)
        self.fetcher = Fetcher(arguments, self.run_axis + 2, tiles * self.panels(columns) * depth)

    def panels(self, columns: Register) -> Register:
        width = TILE_VECTORS * self.vector.lanes
        return (columns + (width - 1)) // width

    def generate(self) -> None:
        arguments, function, element = self.arguments, self.function, self.element
        rows = arguments.count(self.first_row_axis, self.first_depth_axis)
        left, right, out = (arguments.address(operand) for operand in (LEFT, RIGHT, OUT))
        out_pitch, panel = arguments.extent(self.run_axis + 1), TILE_VECTORS * self.vector.lanes
        right = right.at(element, arguments.column // panel * self.panel_pitch)
        with function.loop(arguments.row // rows, (arguments.row_end - 1) // rows + 1, at_least_once=True) as batch:
            left_offset, right_offset = arguments.offsets(batch, function.word(0), self.first_row_axis, [LEFT, RIGHT])
            first, end = (arguments.row - batch * rows).at_least(0), (arguments.row_end - batch * rows).at_most(rows)
            step = _even_step(end - first, BLOCK_ROWS, self.tile_rows)
            with function.loop(first, end, step, at_least_once=True) as row:
                count = (end - row).at_most(step)
                arguments.list_offsets(self.row_offsets, count, row, (self.first_row_axis, self.first_depth_axis), LEFT)
                corner = out.at(element, (batch * rows + row) * out_pitch + arguments.column)
                self.multiply_rows(left.at(element, left_offset), right.at(element, right_offset), corner, count)

    def multiply_rows(self, left: Register, right: Register, out: Register, rows: Register) -> None:
        """A block of rows, one span of columns at a time, so that the sums stay in cache from one depth to the next."""
        arguments, element = self.arguments, self.element
        columns, out_pitch = arguments.column_end - arguments.column, arguments.extent(self.run_axis + 1)
        with self.function.loop(0, columns, self.span, at_least_once=True) as first:
            this, later = (right.at(element, self.panels(at) * self.panel_pitch) for at in (first, first + self.span))
            with self.depth_blocks(left, this, rows) as (block, deeper):
                width = (columns - first).at_most(self.span)
                block = block._replace(out=out.at(element, first), out_pitch=out_pitch, columns=width)
                has_right = deeper.has_right | (first + self.span < columns)
                self.multiply_block(block, _Next(deeper.left, deeper.has_right.select(deeper.right, later), has_right))

    @contextlib.contextmanager
    def depth_blocks(self, left: Register, right: Register, rows: Register) -> Iterator[tuple[Tile, _Next]]:
        """Blocks of several whole segments, or of a part of one. The fields about the result are still to be set."""
        arguments, function, element = self.arguments, self.function, self.element
        run, segments = arguments.extent(self.run_axis), arguments.count(self.first_depth_axis, self.run_axis)
        left_step, right_step = (arguments.stride(self.run_axis, operand) for operand in (LEFT, RIGHT))
        together = _even_step(segments, (function.word(self.block_depth) // run).at_least(1), 1)
        piece = _even_step(run, self.block_depth, 1)
        with function.loop(0, segments, together, at_least_once=True) as first:
            count = (segments - first).at_most(together)
            with function.loop(0, count, at_least_once=True) as segment:
                offsets = arguments.offsets(first + segment, self.first_depth_axis, self.run_axis, [LEFT, RIGHT])
                self.left_segments[segment], self.right_segments[segment] = offsets
            with function.loop(0, run, piece, at_least_once=True) as start:
                within = start + piece < run
                is_deeper = within | (first + together < segments)
                later = arguments.offsets(first + together, self.first_depth_axis, self.run_axis, [LEFT, RIGHT])
                left_offset, right_offset = (
                    within.select(table[0] + (start + piece) * step, offset)
                    for table, step, offset in zip(
                        (self.left_segments, self.right_segments), (left_step, right_step), later
                    )
                )
                left_offset = self.row_offsets[0] + is_deeper.select(left_offset, rows)
                tile = Tile(
                    *(left.at(element, start * left_step), self.row_offsets, self.left_segments, left_step),
                    *(right.at(element, start * right_step), self.right_segments, right_step, self.panel_pitch),
                    *(count, (run - start).at_most(piece), left, run, rows, run, (first | start).ne(0), left, run, run),
                )
                yield tile, _Next(left.at(element, left_offset), right.at(element, right_offset), is_deeper)

    def multiply_block(self, block: Tile, following: _Next) -> None:
        function, element, panel = self.function, self.element, TILE_VECTORS * self.vector.lanes
        block = self.with_packed_left(block)
        columns, fitting = block.columns, function.word(self.right_block) // (block.segments * block.run)
        step = _even_step(columns, fitting // panel * panel, panel)
        with function.loop(0, columns, step, at_least_once=True) as first:
            count = (columns - first).at_most(step)
            goes_on, beside = (
                first + step < columns,
                block.right_segments[0] + self.panels(first + step) * block.panel_pitch,
            )
            ahead = _Next(
                following.left,
                goes_on.select(block.right.at(element, beside), following.right),
                goes_on | following.has_right,
            )
            narrow = count % panel
            narrow = (narrow <= self.vector.lanes).select(narrow, 0)
            with function.loop(0, block.rows, self.tile_rows, at_least_once=True) as row:
                self.prefetch_rows(block, row + self.tile_rows)
                joins = narrow.ne(0) & (count > panel) & (block.rows - row >= self.height)
                rest = joins.select(narrow + panel, narrow) if _heights(self.processor, TILE_VECTORS + 1) else narrow
                with function.loop(rest.eq(count).select(1, 0), rest.eq(0).select(1, 2), at_least_once=True) as part:
                    is_rest = part.ne(0)  # and else the whole panels before that
                    start = first + is_rest.select(count - rest, 0)
                    tile = block._replace(
                        row_offsets=block.row_offsets.at(I64, row),
                        right=block.right.at(element, start // panel * block.panel_pitch),
                        out=block.out.at(element, row * block.out_pitch + start),
                        rows=block.rows - row,
                        columns=is_rest.select(rest, count - rest),
                    )
                    vectors = is_rest.select((rest > panel).select(TILE_VECTORS + 1, 1), TILE_VECTORS)
                    self.call_tile(self.with_fetch(tile, ahead, row, (first, start), block.rows), vectors)

    def with_fetch(
        self, tile: Tile, following: _Next, row: Register, columns: tuple[Register, Register], rows: Register
    ) -> Tile:
        """The first rows of tiles fetch the next block's operands, and the others work through the launch's fetches.

        `columns` has where the block begins, and where `tile` does.
        """
        first, column = columns
        function, size, width = self.function, self.element.bits // 8, TILE_VECTORS * self.vector.lanes
        fields = [Variable(each) for each in tile[-3:]]

        def choose(*values: Like) -> None:
            for field, value in zip(fields, values):
                field.set(function.word(value))

        passes = -(-width * size // CACHE_LINE)  # that the right operand takes, at a line for each step
        number, panels = row // self.height, self.panels(tile.columns)
        line = (number - following.has_right.select(passes, 0)) * panels * CACHE_LINE
        for right in function.either(line < 0):
            if right:
                ahead = following.right.at(self.element, (column - first) // width * tile.panel_pitch).at(
                    I8, number * CACHE_LINE
                )
                choose(ahead, tile.right_step * size, tile.panel_pitch * size)
                continue
            for left in function.either(self.packs & column.eq(0) & (line < rows * size + CACHE_LINE)):
                if left:
                    choose(following.left.at(I8, line), self.arguments.stride(self.run_axis, LEFT) * size, CACHE_LINE)
                else:
                    steps = tile.segments * tile.run
                    ahead, pace = self.fetcher.take(panels * steps)
                    choose(ahead, pace, pace * steps)
        return Tile(*tile[:-3], *[field.get() for field in fields])

    def prefetch_rows(self, block: Tile, first: Register) -> None:
        """Ask for the beginnings of a tile's rows if they lie far apart, since the processor foresees only the rest."""
        function, element, line = self.function, self.element, 8 * CACHE_LINE // self.element.bits
        with function.when(self.rows_apart), function.loop(first, (first + self.height).at_most(block.rows)) as row:
            start = block.left.at(element, block.row_offsets[row] + block.left_segments[0])
            with function.loop(0, block.run.at_most(PREFETCH_LINES * line), line, at_least_once=True) as step:
                start.at(element, step).prefetch()

    def call_tile(self, tile: Tile, vectors: Register) -> None:
        needed = ((tile.rows + 1) & -2).at_most(self.tile_rows)
        for width in range(1, TILE_VECTORS + 2):
            for height in _heights(self.processor, width):
                with self.function.when(vectors.eq(width) & needed.eq(height)):
                    self.function.call(f"tile{height}x{width}", VOID, *tile)

    def with_packed_left(self, block: Tile) -> Tile:
        """If it pays, copy a left operand whose rows are adjacent into [tile, depth, row of the tile]."""
        function, element, part = self.function, self.element, self.element.times(PACKED_ROWS)
        pitch = (self.block_depth + 2) * PACKED_ROWS  # the extra cache line spreads the tiles over the cache's sets
        packed = self.arguments.scratch
        rows, segments = function.reserve(I64, BLOCK_ROWS), function.reserve(I64, self.block_depth)
        with function.when(self.packs):
            last = (block.rows - 1) // self.height * self.height
            whole, partial = (
                function.first_lanes(n, PACKED_ROWS) for n in (function.word(self.height), block.rows - last)
            )
            with function.loop(0, block.rows, at_least_once=True) as row:
                rows[row] = row // self.height * pitch + row % self.height
            with function.loop(0, block.segments, at_least_once=True) as segment:
                segments[segment] = segment * block.run * PACKED_ROWS
                source = block.left.at(element, block.left_segments[segment])
                with function.loop(0, block.run, at_least_once=True) as step:
                    line, target = (
                        source.at(element, step * block.left_step),
                        Variable(packed.at(element, segments[segment] + step * PACKED_ROWS)),
                    )
                    with function.loop(0, last, self.height) as row:
                        place = line.at(element, block.row_offsets[row])
                        place.at(element, block.left_step * PREFETCH_STEPS).prefetch()
                        target.get().store(place.load(part, whole))
                        target.set(target.get().at(element, pitch))
                    target.get().store(line.at(element, block.row_offsets[last]).load(part, partial))
        return block._replace(
            left=self.packs.select(packed, block.left),
            row_offsets=self.packs.select(rows, block.row_offsets),
            left_segments=self.packs.select(segments, block.left_segments),
            left_step=self.packs.select(PACKED_ROWS, block.left_step),
        )


def _even_step(total: Register, most: Register | int, multiple: Register | int) -> Register:
    """The multiple of `multiple`, up to `most`, that cuts `total` into the fewest and most equal pieces."""
    pieces = (total + most - 1) // most
    return ((total + pieces - 1) // pieces + (multiple - 1)) // multiple * multiple
