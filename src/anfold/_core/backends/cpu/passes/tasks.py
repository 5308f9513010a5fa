"""Cuts a band into the tasks that threads claim."""

import math
from typing import NamedTuple

from anfold._core.backends.cpu.kernels import SQUARE, Multiply, TileMultiply, Transpose
from anfold._core.backends.cpu.target import host
from anfold._core.loops.kernels import Nest, Schedule
from anfold._core.loops.launches import Band, Launch
from anfold._core.passes.lowering.slabs import bytes_cut
from anfold._core.support.sizes import least, most, pure, total

PARALLEL_COST = 24_000  # cycles; sharing less work than this costs more than it saves
TASK_COST = 12_000  # the least worth claiming as a task
TASKS_PER_THREAD = 4  # lets a thread that was held up be helped out
CACHE_BYTES = 256 << 10  # what one task's step should touch, to stay in a core's own cache
CACHED_ROWS = 32  # of a task, if that operand then stays in the core's cache for the next task
STREAMING_ROWS = 160  # of a task, if that operand is too large for that, and every task fetches it from afar
FETCH_LINES = 10  # fetching the operands of such a task takes about as long as this many more rows and columns
UNHELPED_LOSS = 0.05  # of a band's time, if each thread has only one task, so that a late one cannot be helped out
PRODUCT_COLUMNS = 192  # of a task, to outweigh fetching and packing the left one
TRANSPOSED_ROWS = 32  # of a task, which then uses all of each cache line that it reads
COLUMN_STEP = 32  # columns are cut at multiples of every vector and panel
IDLE_PARTS = 32  # threads that idle for less than one such part of a band count as balanced


class _Work(NamedTuple):
    """All that the cut of a band depends on. A number is zero where the band has nothing of that kind."""

    units: int
    cost: int
    shared_bytes: int  # the most that a launch touches, if there are several to hand it on
    product_rows: int
    right_bytes: int  # of the largest matrix that a product has on its right
    transposed_rows: int
    rows: int  # of the first launch
    columns: int  # of a lone launch that can be cut across them
    serial_inside: bool  # the first launch is a loop without a reduction
    flat: bool  # some launch's units are single elements
    starts_with_product: bool
    tiled_rows: int  # of a product on a matrix unit


def cut_into_tasks(band: Band, threads: int) -> None:
    """Choose how much of the band one task does."""
    first, *others = launches = band.launches

    def rows_of(kind: type) -> tuple[int, ...]:
        return tuple([launch.rows for launch in launches if isinstance(launch.kernel, kind)]) or (0,)

    work = _Work(
        band.units,
        total(tuple([launch.cost for launch in launches])),
        most(tuple(map(bytes_cut, launches))) if others else 0,
        most(rows_of(Multiply)),
        most(tuple(map(right_bytes, launches))),
        least(rows_of(Transpose)),
        first.rows,
        first.shape[-1] if not others and first.splits_columns and not first.is_flat else 0,
        isinstance(first.kernel, Nest) and first.kernel.schedule is Schedule.MAP,
        any(launch.is_flat and launch.units == band.units for launch in launches),
        isinstance(first.kernel, Multiply),
        rows_of(TileMultiply)[0],
    )
    cut = _cut(work, threads)
    band.grain, band.threads = cut[0], cut[1]
    if not others:
        band.column_grain, band.column_tasks = cut[2], cut[3]


def right_bytes(launch: Launch) -> int:
    """Of one matrix of a product's right operand, and zero for any other launch."""
    if not isinstance(launch.kernel, Multiply) or (right := launch.operands[1].allocation) is None:
        return 0
    return math.prod(launch.shape[launch.parallel :]) * right.dtype.itemsize


@pure
def _cut(work: _Work, threads: int) -> tuple[int, int, int, int]:
    """The band's grain and threads, and the grain and the number of tasks across its columns."""
    sharing = threads if work.cost >= PARALLEL_COST else 1
    streams = work.right_bytes > host.cache_bytes
    if streams and work.columns and sharing > 1:
        return _cut_both_ways(work, sharing)
    tasks = min(sharing * TASKS_PER_THREAD, work.cost // TASK_COST) if sharing > 1 else 1
    tasks = max(tasks, work.shared_bytes // CACHE_BYTES)
    # Each task of a product reads all of one operand, and that should be the smaller.
    by_columns = 0 < work.product_rows < work.columns
    if work.product_rows:
        task_rows = STREAMING_ROWS if streams else CACHED_ROWS
        tasks = min(tasks, work.columns // PRODUCT_COLUMNS if by_columns else work.product_rows // task_rows)
    if work.transposed_rows:
        tasks = min(tasks, work.transposed_rows // TRANSPOSED_ROWS)
    tasks, column_grain, column_tasks = max(1, -(-tasks // sharing)) * sharing, 0, 1
    if by_columns or (work.columns and work.rows < sharing):
        rows = 1 if by_columns else work.rows
        pieces = -(-(sharing if work.serial_inside else tasks) // rows)
        column_grain = -(-work.columns // (pieces * COLUMN_STEP)) * COLUMN_STEP
        tasks, column_tasks = rows, -(-work.columns // column_grain)
    grain = -(-work.units // tasks) if column_grain or sharing == 1 else _even_grain(work, tasks, sharing)
    return grain, min(sharing, -(-work.units // grain) * column_tasks), column_grain, column_tasks


def _cut_both_ways(work: _Work, threads: int) -> tuple[int, int, int, int]:
    """`_cut` for a large product on its own. Tasks that are nearly square read the least of both operands."""
    row_step = SQUARE if work.tiled_rows else host.tile_rows

    def cut(down: int, across: int) -> tuple[int, int, int, int]:
        rows = min(-(-work.rows // (down * row_step)) * row_step, work.rows)
        columns = -(-work.columns // (across * COLUMN_STEP)) * COLUMN_STEP
        across = -(-work.columns // columns)
        return rows, min(threads, -(-work.rows // rows) * across), columns, across

    def duration(choice: tuple[int, int, int, int]) -> float:
        rows, _, columns, across = choice
        rounds = -(-(-(-work.rows // rows) * across) // threads)
        loss = FETCH_LINES / min(rows, STREAMING_ROWS) + FETCH_LINES / columns + UNHELPED_LOSS / rounds
        return rounds * rows * columns * (1 + loss)

    counts = range(threads, TASKS_PER_THREAD * threads + 1, threads)
    choices = [cut(down, count // down) for count in counts for down in range(count, 0, -1) if count % down == 0]
    rows, sharing, columns, across = min(choices, key=duration)
    return rows, sharing, columns * (across > 1), across


def _even_grain(work: _Work, tasks: int, threads: int) -> int:
    """The grain, for about this many tasks, that leaves the threads least idle and cuts no vector or tile in two."""
    units, step = work.units, COLUMN_STEP if work.flat else host.tile_rows if work.starts_with_product else 2
    smallest = 4 * step  # a smaller grain would change too much by rounding
    if work.tiled_rows:  # a part of a square takes as long as all of it
        whole_squares = SQUARE // math.gcd(SQUARE, work.tiled_rows // units)
        smallest = step = math.lcm(COLUMN_STEP if work.flat else 1, whole_squares)

    def grain_for(count: int) -> int:
        grain = -(-units // count)
        return -(-grain // step) * step if grain >= smallest else grain

    def waste(grain: int) -> int:
        rounds = -(-units // (grain * threads))
        return (rounds * grain * threads - units) * IDLE_PARTS // units

    near = (tasks, tasks - threads, tasks + threads, tasks + 2 * threads, tasks + 3 * threads)
    return min([grain_for(count) for count in near if count > 0], key=waste)
