"""The processor that code is generated for."""

from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from anfold._core.ir.dtypes import DType

TILE_VECTORS = 2  # across the tile of a product, whose sums stay in registers
CACHE_LINE = 64  # bytes
USUAL_CACHE_BYTES = 1 << 20
SHUFFLE_BYTES = 16  # processors shuffle cheaply within groups of this size


class Processor(NamedTuple):
    triple: str
    cpu: str
    features: str
    cache_bytes: int = USUAL_CACHE_BYTES  # of a core's second cache

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fast_bfloat16(self) -> bool:
        """AMD's AVX512-BF16 multiplies at twice the rate of float32. Intel's is no faster than float32."""
        return self.has("avx512bf16") and self.cpu.startswith("znver")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def tile_vector_bytes(self) -> int:
        """NEON has 32 registers, so a vector of the tile takes two of them, and its sums take 24."""
        return 2 * self.vector_bytes if self.is_arm else self.vector_bytes

    @property
    def tile_rows(self) -> int:
        """Twelve sums, two loaded vectors and a factor fill AVX2's sixteen registers.

        AVX-512 has room for more, but each row also takes one of the general registers.
        """
        return 8 if self.has("avx512f") else 6

    def panel_columns(self, dtype: DType) -> int:
        return TILE_VECTORS * self.tile_vector_bytes // dtype.itemsize


def _second_cache_bytes() -> int:
    """What Linux reports, within the range that blocks are cut for. Below that, the third cache makes up the rest."""
    try:
        kibibytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return USUAL_CACHE_BYTES
    return min(max(kibibytes << 10, USUAL_CACHE_BYTES), 2 * USUAL_CACHE_BYTES)


def _detect() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name then implies them
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, _second_cache_bytes())


host = _detect()
