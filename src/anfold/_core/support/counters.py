"""The counts behind `anfold.stats()`."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    traces: int = 0
    kernels_compiled: int = 0
    kernels_loaded: int = 0
    bprop_level1_hits: int = 0
    bprop_level2_hits: int = 0
    bprop_misses: int = 0


counters = Counters()
