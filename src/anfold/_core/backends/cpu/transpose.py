"""Generates the copy that transposes: its source has adjacent rows, and its target adjacent columns.

A tile is one vector of columns by the few rows that fill 16 bytes. Where the rows or columns do not divide into tiles,
the last tile overlaps the one before it, so nothing needs a mask.
"""

from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import I64, Module, Register, Type
from anfold._core.backends.cpu.kernels import Transpose
from anfold._core.backends.cpu.target import SHUFFLE_BYTES, Processor

SOURCE, TARGET = range(2)
BLOCK_COLUMNS = 1024  # whose offsets are listed at a time
BLOCK_ROWS = 64  # that are done before the next columns, so that few pages of the target are in use at once


def generate_transpose(module: Module, kernel: Transpose, processor: Processor) -> None:
    arguments = Arguments(module, 2, 2)
    function, element = arguments.function, Type(f"i{8 * kernel.itemsize}")
    lanes, group = processor.vector_bytes // kernel.itemsize, SHUFFLE_BYTES // kernel.itemsize
    row_axis, table = arguments.detail(0), arguments.scratch
    column_axes = row_axis + 1, arguments.detail(1)
    rows, columns = arguments.extent(row_axis), arguments.count(*column_axes)

    def copy_strip(source: Register, target: Register, offsets: Register, count: Register) -> None:
        """`count` rows of one vector of columns."""
        for tiled in function.either(count >= group):
            with function.loop(0, count, group if tiled else 1, at_least_once=True) as step:
                if not tiled:
                    with function.loop(0, lanes, at_least_once=True) as lane:
                        found = source.at(element, offsets[lane] + step).load(element)
                        target.at(element, step * columns + lane).store(found)
                    continue
                row = step.at_most(count - group)
                start = source.at(element, row)
                parts = [start.at(element, offsets[lane]).load(element.times(group)) for lane in range(lanes)]
                for number, line in enumerate(transposed(parts)):
                    target.at(element, (row + number) * columns).store(line)

    with function.loop(0, columns, BLOCK_COLUMNS, at_least_once=True) as block:
        first_column = block.at_most(columns - lanes)
        width = (columns - first_column).at_most(BLOCK_COLUMNS)
        arguments.list_offsets(table, width, first_column, column_axes, SOURCE)
        with function.loop(arguments.row // rows, (arguments.row_end - 1) // rows + 1, at_least_once=True) as batch:
            (offset,) = arguments.offsets(batch, function.word(0), row_axis, [SOURCE])
            first, end = (arguments.row - batch * rows).at_least(0), (arguments.row_end - batch * rows).at_most(rows)
            with (
                function.loop(first, end, BLOCK_ROWS, at_least_once=True) as row,
                function.loop(0, width, lanes, at_least_once=True) as step,
            ):
                column = step.at_most(width - lanes)
                copy_strip(
                    arguments.address(SOURCE).at(element, offset + row),
                    arguments.address(TARGET).at(element, (batch * rows + row) * columns + first_column + column),
                    table.at(I64, column),
                    (end - row).at_most(BLOCK_ROWS),
                )


def transposed(parts: list[Register]) -> list[Register]:
    """Vector n of the result has element n of each part."""
    group, lanes = parts[0].type.lanes, len(parts)
    vectors = []
    for first in range(group):
        pieces = parts[first::group]
        while len(pieces) > 1:
            pieces = [a.shuffle(b, range(2 * a.type.lanes)) for a, b in zip(pieces[::2], pieces[1::2])]
        vectors.append(pieces[0])
    half = group // 2
    zips = [
        [start + skip + i // 2 + i % 2 * lanes for start in range(0, lanes, group) for i in range(group)]
        for skip in (0, half)
    ]
    for _ in range(group.bit_length() - 1):
        vectors = [a.shuffle(b, picks) for a, b in zip(vectors[:half], vectors[half:]) for picks in zips]
    return vectors
