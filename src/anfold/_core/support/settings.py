"""Every setting and stated limit, and the environment variables behind them."""

import math
import operator
import os
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from anfold._core.support import cores

MAX_THREADS = 256
MAX_RANK = 64  # NumPy's limit too, so every tensor can be exchanged
MAX_ELEMENTS = 2**56  # keeps byte offsets, and sums of them, inside 64 bits
MAX_TRACED_OPS = 1_000_000  # about a gigabyte of graph and tape


def chosen_threads() -> int | None:
    """The number of threads that the environment asks for, if it does."""
    if text := os.environ.get("ANFOLD_NUM_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
            raise ValueError(f"ANFOLD_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, got {text!r}")
        return int(text)
    # As OpenMP reads it: one count for each level of nesting, and passed over if it is not valid.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(text), MAX_THREADS) if text.isdecimal() and int(text) else None


def default_threads() -> int:
    return chosen_threads() or math.ceil(min(len(cores.allowed_cores()), cores.cpu_quota(), MAX_THREADS))


def _names(variable: str) -> frozenset[str]:
    return frozenset(os.environ.get(variable, "").replace(",", " ").split())


def _flag(variable: str, default: bool) -> bool:
    text = os.environ.get(variable, "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, got {text!r}")
    return text == "1" if text else default


def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    if chosen := os.environ.get("ANFOLD_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "anfold"


class GpuFlags(NamedTuple):
    """What the user allows or demands of a GPU. Results on a CPU are always deterministic."""

    deterministic: bool = False
    product_precision: str = "highest"
    convolution_tf32: bool = False
    cudnn: bool = True
    cudnn_deterministic: bool = False

    @property
    def product_tf32(self) -> bool:
        return self.product_precision != "highest"


@dataclass(slots=True)
class Settings:
    threads: int = field(default_factory=default_threads)
    disabled_passes: frozenset[str] = field(default_factory=lambda: _names("ANFOLD_DISABLE_PASSES"))
    print_after: frozenset[str] = field(default_factory=lambda: _names("ANFOLD_PRINT_AFTER"))
    verify: bool = field(default_factory=lambda: _flag("ANFOLD_VERIFY", False))
    guard_bytes: bool = field(default_factory=lambda: _flag("ANFOLD_GUARD_BYTES", False))
    backward_cache: bool = field(default_factory=lambda: _flag("ANFOLD_BACKWARD_CACHE", True))
    check_traces: bool = field(default_factory=lambda: _flag("ANFOLD_CHECK_TRACES", False))
    disable_jit: bool = field(default_factory=lambda: _flag("ANFOLD_DISABLE_JIT", False))
    product_precision: str = "highest"  # of float32 products on a CPU
    gpu: GpuFlags = field(default_factory=GpuFlags)

    def snapshot(self) -> Hashable:
        """A key for whatever is compiled under these settings."""
        return _values_of(self)


_values_of = operator.attrgetter(*[each.name for each in fields(Settings)])
settings = Settings()
