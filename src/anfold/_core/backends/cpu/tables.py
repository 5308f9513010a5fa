"""Writes bands as the table that the native scheduler runs."""

import array
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.backends.cpu.arguments import encode
from anfold._core.backends.cpu.host_calls import HostCall, shortcut
from anfold._core.backends.cpu.machine_code import load_kernels
from anfold._core.backends.cpu.pool import the_pool
from anfold._core.backends.cpu.scheduler import BandWord, StageWord, TableWord
from anfold._core.ir.op import Op
from anfold._core.loops.launches import Band, Launch
from anfold._core.loops.scalars import Check
from anfold._core.support.errors import Source

ALL_COLUMNS = 1 << 60


class Detour(NamedTuple):
    """What to do when a shortcut fails: make `call`, and go on with the table at `offset` bytes from this one."""

    call: HostCall
    offset: int


class Table:
    """Bands that run in one native call. A failed check is reported as its place in `checks`, counted from one.

    An op for the host can be among them if it has a shortcut.
    """

    def __init__(self, bands: Sequence[Band], timed: bool = False) -> None:
        self.timed = timed
        self.pool = the_pool()
        self.checks: list[tuple[Check, Source | None] | Detour] = []
        self.threads = max((band.threads for band in bands), default=1)
        native = [Band([launch]) if (launch := shortcut(band.launches[0])) else band for band in bands]
        kernels = [launch.kernel for band in native for launch in band.launches if not isinstance(launch.kernel, Op)]
        self._libraries = load_kernels(kernels)  # these and the branches' tables have their addresses among the words
        self._branch_tables: list[Table] = []
        self._words = array.array("q", self._header(len(bands)))
        for done, (band, original) in enumerate(zip(native, bands), 1):
            rest = [] if band is original else self._header(len(bands) - done)
            self._words.extend(self._band(band, rest))
            if rest:
                offset = (len(self._words) - len(rest)) * self._words.itemsize
                self.checks.append(Detour(HostCall(original.launches[0]), offset))
        self.address = self._words.buffer_info()[0]

    def take_times(self) -> list[int]:
        """The nanoseconds that all threads have spent in each launch of the first band since this was last asked."""
        times, stage = [], TableWord.HEADER + BandWord.HEADER
        for _ in range(self._words[TableWord.HEADER + BandWord.STAGES]):
            times.append(self._words[stage + StageWord.NANOSECONDS])
            self._words[stage + StageWord.NANOSECONDS] = 0
            stage += self._words[stage + StageWord.WORDS]
        return times

    def _header(self, bands: int) -> list[int]:
        return [bands, self.pool.address, self.pool.run_address]

    def _band(self, band: Band, rest: list[int]) -> list[int]:
        """A band that ends in the header `rest` makes a table of the bands after it."""
        stages = [word for launch in band.launches for word in self._stage(launch, band.units)] + rest
        columns = (band.column_tasks, band.column_grain or ALL_COLUMNS)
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
            table = Table(plan.bands)
            self._branch_tables.append(table)
            words += [table.address, len(self.checks)]
            self.checks += table.checks
            self.threads = max(self.threads, table.threads)
        return words
