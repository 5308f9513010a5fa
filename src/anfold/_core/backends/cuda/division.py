"""Decides how the points of a loop nest are shared among threads.

Each point of the independent loops goes to a *team* of threads, whose members share out the steps of the reduced
loops. The choice depends on sizes alone, never on the GPU, and it puts the sizes into a few classes, so that one kernel
serves many.
"""

import math
from typing import NamedTuple

from anfold._core.backends.cuda.builder import BLOCK, VECTOR_BYTES, WARP
from anfold._core.ir.dtypes import float32, float64, int32, int64
from anfold._core.ir.layout import Ints
from anfold._core.loops.kernels import Nest, Schedule
from anfold._core.loops.launches import Launch, Operand

ATOMIC_TYPES = frozenset({int32, int64, float32, float64})
MOST_THREADS = 1024  # that a block can have
ROW_TEAMS = (2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 384, 512, 768, MOST_THREADS)  # within a warp, or whole warps
ODD_ROW_TEAMS = (8, 32, 128, 256, 512, MOST_THREADS)  # such lengths tend to change, and each team is another kernel
ROW_BLOCK = 128  # threads; a barrier makes a block's rows wait for each other, so it has few
STRIP_BLOCK = 384  # threads; two such blocks fit a multiprocessor with 80 registers for each thread
FEW_STEPS = 8  # a reduction this short is not worth sharing among threads
ENOUGH_BLOCKS = 128  # for one on each multiprocessor of a large GPU
ENOUGH_THREADS = 1 << 17  # to keep the memory of a large GPU busy
SECTOR = 8  # adjacent threads whose four-byte accesses fill the least that memory delivers
SMALL_BODY = 96  # statements; a larger body takes too long to compile for eight lanes


class Division(NamedTuple):
    free: Ints  # the axes whose points are independent
    along: Ints  # the axes that a team walks
    width: int  # adjacent steps of the last axis that a thread takes at once
    team: int = 1
    spacing: int = 1  # between the threads of a team
    threads: int = BLOCK
    held: bool = False  # each member takes one step, so a row stays in the team's registers
    atomic: bool = False


def divide(launch: Launch, nest: Nest, deterministic: bool) -> Division:
    lane = len(launch.shape) - 1
    inner = tuple(range(nest.outer, lane))
    if nest.schedule is Schedule.ROWS:
        return _divide_rows(launch, nest, (*inner, lane))
    if partial := partial_results(launch, nest):
        along = tuple(axis for axis, stride in enumerate(partial.layout.strides) if stride)
        width = _width(launch, nest)
        team = min(WARP, _power_of_two(_count(launch, along) // width))
        return Division(_others(launch, along), along, width, team, held=True)
    if any(statement.action == "reduce" for statement in nest.body) and _count(launch, inner) > FEW_STEPS:
        return _divide_columns(launch, nest, inner)
    atomic = adds_atomically(nest, deterministic)
    if nest.reordered:
        return Division(_others(launch, inner), inner, _width(launch, nest), atomic=atomic)
    along = () if atomic else inner
    free = _others(launch, along)
    few = along and _count(launch, free) < ENOUGH_BLOCKS * WARP
    return Division(free, along, 1 if few else _width(launch, nest), atomic=atomic)


def adds_atomically(nest: Nest, deterministic: bool) -> bool:
    """Whether the nest is a scatter whose ordered loops may run all at once."""
    # A store that neither combines nor has an index is another output of a scatter's kernel, and cannot collide.
    stores = [each for each in nest.body if each.action == "store" and (each.function or each.operands[1:])]
    sums = bool(stores) and all(store.function == "add" and store.dtype in ATOMIC_TYPES for store in stores)
    return nest.schedule is Schedule.MAP and bool(nest.inner) and sums and not deterministic


def partial_results(launch: Launch, nest: Nest) -> Operand | None:
    """Where one of the nest's reductions down the columns leaves a row for each strip. All have the same shape."""
    return next((launch.operands[each.detail] for each in nest.body if each.action == "partial"), None)


def _divide_rows(launch: Launch, nest: Nest, along: Ints) -> Division:
    free, length, width = _others(launch, along), _count(launch, along), _width(launch, nest)
    in_strips = partial_results(launch, nest) is not None
    if length <= FEW_STEPS and not in_strips:
        return Division(free, along, width)
    widest = math.gcd(launch.shape[-1], VECTOR_BYTES // 2)
    if length // widest > MOST_THREADS:
        width = _width(launch, nest, ragged=len(along) == 1)
        team = MOST_THREADS if length // width > 2 * MOST_THREADS else BLOCK
        return Division(free, along, width, team, threads=team)
    while length // width > MOST_THREADS:
        width *= 2
    team = next(team for team in (ROW_TEAMS if width > 1 else ODD_ROW_TEAMS) if team * width >= length)
    threads = team * max(1, (STRIP_BLOCK if in_strips else ROW_BLOCK) // team)
    return Division(free, along, width, team, threads=threads, held=True)


def _divide_columns(launch: Launch, nest: Nest, along: Ints) -> Division:
    """Adjacent threads read adjacent memory, in runs as long as leave enough blocks. A team lies down a column."""
    free = _others(launch, along)
    points, steps, vector = _count(launch, free), _count(launch, along), _width(launch, nest)
    for width, most in ((vector, WARP), (vector, SECTOR), (1, WARP), (1, SECTOR)):
        spacing = min(most, _power_of_two(launch.shape[-1] // width))
        if points // width >= ENOUGH_BLOCKS * spacing:
            break
    largest = MOST_THREADS // (2 if width > 1 else 1) // spacing  # vectors need more than 64 registers
    team = min(largest, _power_of_two(ENOUGH_THREADS * width // points), _power_of_two(steps // 4))
    if team == 1:
        return Division(free, along, width)
    return Division(free, along, width, team, spacing, max(BLOCK, team * spacing))


def _width(launch: Launch, nest: Nest, ragged: bool = False) -> int:
    """With `ragged`, a row may end in fewer steps than the width."""
    for width in (8, 4) if len(nest.body) <= SMALL_BODY else (4,):
        sizes = [o.allocation.dtype.itemsize for o in launch.operands if o.allocation and is_packed(o, width)]
        fits = ragged or launch.shape[-1] % width == 0
        if fits and any(width == 4 or size * width == VECTOR_BYTES for size in sizes):
            return width
    return 1


def is_packed(operand: Operand, width: int) -> bool:
    """Whether each group of `width` lanes is adjacent and aligned."""
    *others, lane = operand.layout.strides
    return lane == 1 and not any(step % width for step in (*others, operand.layout.offset, operand.pitch or 0))


def _others(launch: Launch, axes: Ints) -> Ints:
    return tuple(axis for axis in range(len(launch.shape)) if axis not in axes)


def _count(launch: Launch, axes: Ints) -> int:
    return math.prod([launch.shape[axis] for axis in axes])


def _power_of_two(count: int) -> int:
    """The least that is no smaller."""
    return 1 << max(count - 1, 0).bit_length()
