"""Time per kernel, compile time and peak memory, as a table and as a Chrome trace."""

import contextlib
import enum
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from anfold._core.compiler.report import group_launches, kernel_name
from anfold._core.loops.launches import Launch, Plan
from anfold._core.runtime.memory import pool
from anfold._core.support.errors import error
from anfold._core.support.observers import observers

__all__ = ["ProfilerActivity", "profile", "record_function"]

NAME_WIDTH = 56


class ProfilerActivity(enum.Enum):
    CPU = 0
    CUDA = 2


class _Event(NamedTuple):
    name: str
    category: str  # "kernel", "compile" or "user"
    start: float  # nanoseconds
    duration: float
    thread: int
    counts: bool = True  # off for the later launches of one kernel


@dataclass
class Average:
    """All the events of one name. Times are in microseconds."""

    key: str
    count: int = 0
    cpu_time_total: float = 0.0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / max(self.count, 1)

    @property
    def self_cpu_time_total(self) -> float:
        return self.cpu_time_total


class Averages(list[Average]):
    footer: str = ""

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """The slowest first. A negative `row_limit` shows every row."""
        field = (sort_by or "cpu_time_total").replace("device_", "cpu_").replace("cuda_", "cpu_")  # a row has one time
        if field not in ("count", "cpu_time", "cpu_time_total", "self_cpu_time_total"):
            raise error(ValueError, "table", f"cannot sort by {sort_by!r}: use count, cpu_time or cpu_time_total")
        rows = sorted(self, key=lambda row: -getattr(row, field))[: row_limit if row_limit >= 0 else None]
        lines = [f"{'name':{NAME_WIDTH}} {'calls':>8} {'total ms':>10} {'each us':>10}"]
        for row in rows:
            name = row.key if row.key.isprintable() else ascii(row.key)
            lines.append(
                f"{name[:NAME_WIDTH]:{NAME_WIDTH}} {row.count:8} {row.cpu_time_total / 1e3:10.3f} {row.cpu_time:10.1f}"
            )
        return "\n".join([*lines, self.footer])


class _Recorder:
    def __init__(self) -> None:
        self.events: list[_Event] = []
        self.memory: list[tuple[int, int]] = []
        self._kernels: dict[Launch, tuple[str, bool]] = {}

    def compiled(self, start: int, end: int) -> None:
        self.events.append(_Event("compile", "compile", start, end - start, threading.get_ident()))

    def ran(self, plan: Plan, start: int, shares: Mapping[Launch, float]) -> None:
        """The kernels of a band take turns, task by task; here they appear one after the other."""
        begin = float(start)
        for launch, duration in shares.items():
            if launch not in self._kernels:
                for group in group_launches(plan):
                    self._kernels.update({each: (kernel_name(group), each is group[0]) for each in group})
            name, first = self._kernels[launch]
            self.events.append(_Event(name, "kernel", begin, duration, threading.get_ident(), first))
            begin += duration
        self.memory.append((start, pool.live_bytes))


class profile:
    """Records every kernel and compilation, in any thread, between `start` and `stop` or inside a `with` block."""

    def __init__(self, *, activities: Iterable[ProfilerActivity] | None = None, profile_memory: bool = True) -> None:
        """The kernels of both devices and the peak memory are recorded, whatever the arguments say."""
        self._recorder = _Recorder()
        self._peak_before = 0
        self.peak_memory = 0  # the most bytes that tensors, tapes and scratch memory held at once

    def start(self) -> None:
        if self._recorder in observers:
            raise error(RuntimeError, "profile", "this profiler is running already")
        self._peak_before, pool.peak_bytes = pool.peak_bytes, pool.live_bytes
        observers.append(self._recorder)

    def stop(self) -> None:
        if self._recorder not in observers:
            raise error(RuntimeError, "profile", "this profiler is not running")
        observers.remove(self._recorder)
        self.peak_memory = max(self.peak_memory, pool.peak_bytes)
        pool.peak_bytes = max(pool.peak_bytes, self._peak_before)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def compile_time(self) -> float:
        """Seconds spent on turning graphs into programs."""
        return self._total("compile")

    def _total(self, category: str) -> float:
        return sum(event.duration for event in self._recorder.events if event.category == category) / 1e9

    def key_averages(self) -> Averages:
        rows: dict[str, Average] = {}
        for event in self._recorder.events:
            row = rows.setdefault(event.name, Average(event.name))
            row.count += event.counts
            row.cpu_time_total += event.duration / 1e3
        averages = Averages(rows.values())
        averages.footer = (
            f"kernel time {self._total('kernel') * 1e3:.3f} ms, compile time {self.compile_time * 1e3:.3f} ms, "
            f"peak memory {self.peak_memory:,} bytes"
        )
        return averages

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for chrome://tracing or Perfetto."""
        process = {"pid": os.getpid()}
        events = [
            {
                "ph": "X",
                "name": e.name,
                "cat": e.category,
                "ts": e.start / 1e3,
                "dur": e.duration / 1e3,
                "tid": e.thread,
            }
            for e in self._recorder.events
        ]
        events += [
            {"ph": "C", "name": "memory", "ts": when / 1e3, "args": {"bytes": n}} for when, n in self._recorder.memory
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": [event | process for event in events], "displayTimeUnit": "ms"}, file)


@contextlib.contextmanager
def record_function(name: str) -> Iterator[None]:
    """Label a stretch of Python in the profile. Inside a jitted function, its ops run later, outside the label."""
    start = time.perf_counter_ns()
    try:
        yield
    finally:
        event = _Event(str(name), "user", start, time.perf_counter_ns() - start, threading.get_ident())
        for observer in observers:
            if isinstance(observer, _Recorder):
                observer.events.append(event)
