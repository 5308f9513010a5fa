"""Cuts a band into the tasks that threads claim."""

import math

from anfold._core.backends.cpu.target import TILE_ROWS
from anfold._core.loops.kernels import SQUARE, Multiply, Nest, Schedule, TileMultiply, Transpose
from anfold._core.loops.launches import Band
from anfold._core.passes.lowering.slabs import bytes_cut
from anfold._core.support.recipes import gcd, least, most, one_step

PARALLEL_COST = 24_000  # cycles; sharing less work than this costs more than it saves
TASK_COST = 12_000  # the least worth claiming as a task
TASKS_PER_THREAD = 4  # lets a thread that was held up be helped out
CACHE_BYTES = 256 << 10  # what one task's step should touch, to stay in a core's own cache
PRODUCT_ROWS = 64  # of a task, to outweigh fetching the right operand
PRODUCT_COLUMNS = 192  # of a task, to outweigh fetching and packing the left one
TRANSPOSED_ROWS = 32  # of a task, which then uses all of each cache line that it reads
COLUMN_STEP = 32  # columns are cut at multiples of every vector and panel
IDLE_PARTS = 32  # threads that idle for less than one such part of a band count as balanced


def cut_into_tasks(band: Band, threads: int) -> None:
    """Choose how much of the band one task does."""
    first, cost = band.launches[0], sum(launch.cost for launch in band.launches)
    sharing = threads if cost >= PARALLEL_COST else 1
    tasks = least(sharing * TASKS_PER_THREAD, cost // TASK_COST) if sharing > 1 else 1
    if len(band.launches) > 1:
        tasks = most(tasks, most(tuple(map(bytes_cut, band.launches))) // CACHE_BYTES)
    products = [launch for launch in band.launches if isinstance(launch.kernel, Multiply)]
    lone = len(band.launches) == 1 and first.splits_columns and not first.is_flat
    # Each task of a product reads all of one operand, and that should be the smaller.
    by_columns = lone and bool(products) and first.shape[-1] > first.rows
    if products:
        rows = most(tuple([launch.rows for launch in products]))
        tasks = least(tasks, first.shape[-1] // PRODUCT_COLUMNS if by_columns else rows // PRODUCT_ROWS)
    for launch in band.launches:
        if isinstance(launch.kernel, Transpose):
            tasks = least(tasks, launch.rows // TRANSPOSED_ROWS)
    tasks = most(1, -(-tasks // sharing)) * sharing
    if by_columns or (lone and first.rows < sharing):
        rows = 1 if by_columns else first.rows
        serial_inside = isinstance(first.kernel, Nest) and first.kernel.schedule is Schedule.MAP
        pieces = -(-(sharing if serial_inside else tasks) // rows)
        band.column_grain = -(-first.shape[-1] // (pieces * COLUMN_STEP)) * COLUMN_STEP
        tasks = rows
    band.grain = -(-band.units // tasks) if band.column_grain or sharing == 1 else _even_grain(band, tasks, sharing)
    band.threads = least(sharing, band.tasks)


def _even_grain(band: Band, tasks: int, threads: int) -> int:
    """The grain, for about this many tasks, that leaves the threads least idle and cuts no vector or tile in two."""
    flat = any(launch.is_flat and launch.units == band.units for launch in band.launches)
    step = COLUMN_STEP if flat else TILE_ROWS if isinstance(band.launches[0].kernel, Multiply) else 2
    smallest = 4 * step  # a smaller grain would change too much by rounding
    tiled = next((launch for launch in band.launches if isinstance(launch.kernel, TileMultiply)), None)
    if tiled:  # a part of a square takes as long as all of it
        smallest = step = math.lcm(COLUMN_STEP if flat else 1, SQUARE // gcd(SQUARE, tiled.rows // band.units))
    return _least_idle(band.units, step, smallest, tasks, threads)


@one_step
def _least_idle(units: int, step: int, smallest: int, tasks: int, threads: int) -> int:
    def grain_for(count: int) -> int:
        grain = -(-units // count)
        return -(-grain // step) * step if grain >= smallest else grain

    def waste(grain: int) -> int:
        rounds = -(-units // (grain * threads))
        return (rounds * grain * threads - units) * IDLE_PARTS // units

    near = (tasks, tasks - threads, tasks + threads, tasks + 2 * threads, tasks + 3 * threads)
    return min([grain_for(count) for count in near if count > 0], key=waste)
