"""Intel's matrix unit, AMX: whether this process may use it, and its instructions.

It has eight tile registers. Here each is always 16 rows of 64 bytes: 16 float32 sums, or 16 pairs of bfloat16.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator

from anfold._core.backends.cpu.builder import I8, I16, VOID, Function, Like, Register
from anfold._core.backends.cpu.target import host

REGISTERS, ROWS, ROW_BYTES = 8, 16, 64
REGISTER_BYTES = ROWS * ROW_BYTES
FEATURES = ("amx-tile", "amx-bf16", "avx512bw")
ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18  # Linux's numbers for the call and its arguments


@functools.cache
def is_available() -> bool:
    """Asks Linux for the registers, without which their first use ends the process. Threads and forks inherit them."""
    if sys.platform != "linux" or not all(map(host.has, FEATURES)):
        return False
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA)))


class Tiles:
    """The instructions. Each takes the numbers of its registers, and strides in bytes."""

    def __init__(self, function: Function) -> None:
        self.function = function

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        """The shapes of the registers are a thread's own state, which another library may set between two kernels."""
        function = self.function
        config = function.reserve(I8, ROW_BYTES)
        config.store(function.constant(I8.times(ROW_BYTES), 0))
        config.store(function.constant(I8, 1))  # the palette
        config.at(I8, 16).store(function.constant(I16.times(REGISTERS), ROW_BYTES))
        config.at(I8, 48).store(function.constant(I8.times(REGISTERS), ROWS))
        self._call("ldtilecfg", (), config)
        yield
        self._call("tilerelease", ())

    def zero(self, register: int) -> None:
        self._call("tilezero", (register,))

    def load(self, register: int, address: Register, stride: Like = ROW_BYTES, streamed: bool = False) -> None:
        """What is `streamed` does not push other data out of the first cache."""
        self._call("tileloaddt164" if streamed else "tileloadd64", (register,), address, stride)

    def store(self, register: int, address: Register, stride: Like) -> None:
        self._call("tilestored64", (register,), address, stride)

    def multiply_add(self, sums: int, left: int, right: int) -> None:
        """sums[row, column] += the dot products of the pairs left[row, pair] and right[pair, column]"""
        self._call("tdpbf16ps", (sums, left, right))

    def _call(self, name: str, registers: tuple[int, ...], *others: Like) -> None:
        self.function.call(f"llvm.x86.{name}", VOID, *[self.function.constant(I8, n) for n in registers], *others)
