"""Lets a profiler hear of work as it is done. Times are `time.perf_counter_ns` readings."""

from collections.abc import Mapping
from typing import Any, Protocol


class Observer(Protocol):
    def compiled(self, start: int, end: int) -> None: ...

    def ran(self, plan: Any, start: int, shares: Mapping[Any, float]) -> None:
        """A band of `plan` ran from `start`. `shares` has the nanoseconds of it that each launch stands for."""


observers: list[Observer] = []
