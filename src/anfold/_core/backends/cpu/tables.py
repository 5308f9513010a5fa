"""Writes bands as the table that the native scheduler runs."""

import array
from collections.abc import Sequence

from anfold._core.backends.cpu.arguments import OPERAND_WORDS, encode
from anfold._core.backends.cpu.machine_code import load_kernels
from anfold._core.backends.cpu.pool import the_pool
from anfold._core.backends.cpu.scheduler import BandWord, StageWord, TableWord
from anfold._core.ir.op import Op
from anfold._core.loops.launches import Band, Launch
from anfold._core.loops.scalars import Check
from anfold._core.support.errors import Source

ALL_COLUMNS = 1 << 60


class Table:
    """Bands that run in one native call. A failed check is reported as its place in `checks`, counted from one."""

    def __init__(self, bands: Sequence[Band], timed: bool = False) -> None:
        self.timed = timed
        self.pool = the_pool()
        self.checks: list[tuple[Check, Source | None]] = []
        self.threads = max((band.threads for band in bands), default=1)
        kernels = [launch.kernel for band in bands for launch in band.launches if not isinstance(launch.kernel, Op)]
        self._libraries = load_kernels(kernels)  # these and the branches' tables have their addresses among the words
        self._branch_tables: list[Table] = []
        self._words = array.array("q", [len(bands), self.pool.address, self.pool.run_address])
        for band in bands:
            self._words.extend(self._band(band))
        self.address = self._words.buffer_info()[0]

    def take_times(self) -> list[int]:
        """The nanoseconds that all threads have spent in each launch of the first band since this was last asked."""
        times, stage = [], TableWord.HEADER + BandWord.HEADER
        for _ in range(self._words[TableWord.HEADER + BandWord.STAGES]):
            times.append(self._words[stage + StageWord.NANOSECONDS])
            self._words[stage + StageWord.NANOSECONDS] = 0
            stage += self._words[stage + StageWord.WORDS]
        return times

    def _band(self, band: Band) -> list[int]:
        stages = [word for launch in band.launches for word in self._stage(launch, band.units)]
        columns = (band.column_tasks, band.column_grain or ALL_COLUMNS)
        header = (len(band.launches), band.tasks, band.threads, band.units, band.grain, *columns, band.private_bytes)
        return [BandWord.HEADER + len(stages), *header, self.timed, *stages]

    def _stage(self, launch: Launch, units: int) -> list[int]:
        assert not isinstance(launch.kernel, Op)
        library = self._libraries[launch.kernel]
        words = encode(launch, len(self.checks) + 1)
        self.checks += launch.checks
        if launch.branches:
            words = [len(launch.operands), *self._branches(launch), *words[: len(launch.operands) * OPERAND_WORDS]]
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
            table = Table(plan.bands)
            self._branch_tables.append(table)
            words += [table.address, len(self.checks)]
            self.checks += table.checks
            self.threads = max(self.threads, table.threads)
        return words
