"""Writes bands as the table that the native scheduler runs."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from anfold._core.backends.cpu.arguments import encode
from anfold._core.backends.cpu.host_calls import HostCall, shortcut
from anfold._core.backends.cpu.machine_code import load_kernels
from anfold._core.backends.cpu.pool import ThreadPool, the_pool
from anfold._core.backends.cpu.scheduler import BandWord, StageWord, TableWord
from anfold._core.ir.op import Op
from anfold._core.loops.kernels import Repeat
from anfold._core.loops.launches import Band, Launch, Plan
from anfold._core.loops.scalars import Check
from anfold._core.support.errors import Source
from anfold._core.support.sizes import most, pure, word_array

ALL_COLUMNS = 1 << 60


@dataclass(eq=False, slots=True)
class Table:
    """Bands that run in one native call. A failed check is reported as its place in `checks`, counted from one.

    For a shortcut that fails, that place has the call to make before the table is resumed.
    """

    words: array.array[int]
    band_ends: tuple[int, ...]  # counted in words
    checks: tuple[tuple[Check, Source | None] | HostCall, ...]
    threads: int
    pool: ThreadPool
    kept: tuple[object, ...]  # the libraries and tables that have their addresses among the words
    address: int = field(init=False)

    def __post_init__(self) -> None:
        self.address = _address_of(self.words)

    def take_times(self) -> list[int]:
        """The nanoseconds that all threads have spent in each launch of the first band since this was last asked."""
        times, stage = [], TableWord.HEADER + BandWord.HEADER
        for _ in range(self.words[TableWord.HEADER + BandWord.STAGES]):
            times.append(self.words[stage + StageWord.NANOSECONDS])
            self.words[stage + StageWord.NANOSECONDS] = 0
            stage += self.words[stage + StageWord.WORDS]
        return times


def write_table(bands: Sequence[Band], timed: bool = False) -> Table:
    """An op for the host can be among the bands if it has a shortcut."""
    return _Writer(timed).table(bands)


@pure
def _column_grain(grain: int) -> int:
    return grain or ALL_COLUMNS


@pure
def _address_of(words: array.array[int]) -> int:
    return words.buffer_info()[0]


class _Writer:
    def __init__(self, timed: bool) -> None:
        self.timed, self.pool, self.threads = timed, the_pool(), 1
        self.checks: list[tuple[Check, Source | None] | HostCall] = []
        self._branch_tables: list[Table] = []

    def table(self, bands: Sequence[Band]) -> Table:
        native = [Band([launch]) if (launch := shortcut(band.launches[0])) else band for band in bands]
        kernels = [launch.kernel for band in native for launch in band.launches if not isinstance(launch.kernel, Op)]
        self._libraries = load_kernels(kernels)
        words, ends = [TableWord.HEADER, self.pool.address, self.pool.run_address], []
        for band, original in zip(native, bands):
            words += self._band(band)
            ends.append(len(words))
            if band is not original:
                self.checks.append(HostCall(original.launches[0]))
        words[TableWord.WORDS] = len(words)
        threads = most((self.threads, *[band.threads for band in bands]))
        kept = (*self._libraries.values(), *self._branch_tables)
        return Table(word_array(words), tuple(ends), tuple(self.checks), threads, self.pool, kept)

    def _band(self, band: Band) -> list[int]:
        stages = [word for launch in band.launches for word in self._stage(launch, band.units)]
        columns = (band.column_tasks, _column_grain(band.column_grain))
        header = (len(band.launches), band.tasks, band.threads, band.units, band.grain, *columns, band.private_bytes)
        return [BandWord.HEADER + len(stages), *header, self.timed, *stages]

    def _stage(self, launch: Launch, units: int) -> list[int]:
        assert not isinstance(launch.kernel, Op)
        library = self._libraries[launch.kernel]
        words = encode(launch, len(self.checks) + 1)
        self.checks += launch.checks
        if launch.branches:
            words = [len(launch.operands), *self._branches(launch), *words]
        step, columns = launch.units // units, launch.shape[-1] if launch.shape else 1
        row_step, column_step = (0, step) if launch.is_flat else (step, 0)
        return [
            StageWord.HEADER + len(words),
            *library.addresses,
            row_step,
            launch.rows,
            column_step,
            columns,
            0,
            *words,
        ]

    def _branches(self, launch: Launch) -> list[int]:
        words = []
        for plan in launch.branches:
            table = _step_table(plan) if isinstance(launch.kernel, Repeat) else write_table(plan.bands)
            self._branch_tables.append(table)
            words += [table.address, len(self.checks)]
            self.checks += table.checks
            self.threads = most(self.threads, table.threads)
        return words


@functools.lru_cache(maxsize=256)
def _step_table(step: Plan) -> Table:
    """The plan of a loop's step is the same for every length, and so is its table."""
    return write_table(step.bands)
