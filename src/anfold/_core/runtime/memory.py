"""Buffers, and the pool that recycles their memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.support.errors import error
from anfold._core.support.settings import settings

if TYPE_CHECKING:
    from anfold._core.runtime.backend import Backend

ALIGNMENT = 128  # processors fetch cache lines in pairs, so threads that split a row must split it between pairs
POOL_ALLOWANCE = 32 << 20  # free bytes that may always stay pooled
SMALL_BLOCK = 256 << 10  # bytes; for less, looking for a block of another size costs more than a fresh one
LARGE_BLOCK = 16 << 20  # bytes; the page faults of a fresh block of this size take milliseconds
GUARD_BYTE = 0x7B  # repeated, it is a huge number in every dtype, so a stray read shows in the result

Block = tuple[NDArray[np.uint8], int]  # what owns some memory, and the address to use


def aligned_block(nbytes: int) -> Block:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block, -(-block.ctypes.data // ALIGNMENT) * ALIGNMENT


def _with_room_to_grow(capacity: int) -> Block:
    """A large block is made twice as long, so that a larger request can reuse it. Untouched pages cost no memory."""
    if LARGE_BLOCK <= capacity <= _installed_memory() // 4:
        with contextlib.suppress(MemoryError):
            return aligned_block(2 * capacity)
    return aligned_block(capacity)


def trim_heap() -> None:
    """The GNU C library keeps the pages of freed memory that lies among live memory, until it is asked for them."""
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


class MemoryPool:
    """Free blocks by size. Reuse spares the page faults that fresh memory costs on every training step."""

    def __init__(self) -> None:
        self.free: dict[int, list[Block]] = {}
        self.dropped: list[Buffer] = []  # that nothing refers to any more, and whose blocks are not yet in `free`
        self.lent_bytes = 0  # of live and dropped buffers
        self.peak_bytes = 0
        self.held_bytes = 0  # of all blocks

    @property
    def live_bytes(self) -> int:
        self.take_back()
        return self.lent_bytes

    def take_back(self) -> None:
        dropped = self.dropped
        while dropped:
            try:
                buffer = dropped.pop()
                self.free.setdefault(buffer.capacity, []).append((buffer.block, buffer.address))
                self.lent_bytes -= buffer.nbytes
            except (IndexError, AttributeError):  # another thread took the last, or the buffer never got a block
                continue

    def similar_block(self, capacity: int) -> tuple[int, Block] | None:
        """Unless the request is small, a free block that was last used for half to twice as much, and its new capacity.

        A step on a batch of another size then reuses the last step's blocks, whose pages are mostly mapped already.
        """
        sizes = list(self.free) if capacity >= SMALL_BLOCK else ()
        near = [other for other in sizes if capacity // 2 <= other <= 2 * capacity]
        for other in sorted(near, key=lambda other: (other < capacity, abs(other - capacity))):
            with contextlib.suppress(KeyError, IndexError):
                block = self.free[other].pop()
                if len(block[0]) >= capacity + ALIGNMENT:
                    self.held_bytes += max(capacity - other, 0)
                    return max(capacity, other), block
                self.free.setdefault(other, []).append(block)
        return None

    def new_block(self, capacity: int) -> tuple[int, Block]:
        if self.held_bytes > self.peak_bytes * 3 // 2 + POOL_ALLOWANCE:
            self.release()
        try:
            if capacity > _installed_memory():
                raise MemoryError  # the system may promise such a block, and kill the process when it is used
            block = _with_room_to_grow(capacity)
        except MemoryError:
            if self.release():
                return self.new_block(capacity)
            raise error(
                MemoryError, "allocate", f"no room for {capacity:,} bytes beside the {self.live_bytes:,} in use"
            ) from None
        self.held_bytes += capacity
        return capacity, block

    def release(self) -> int:
        """Give the free blocks back to the C library, and say how many bytes they were."""
        self.take_back()
        free, self.free = self.free, {}
        released = sum(capacity * len(blocks) for capacity, blocks in list(free.items()))
        self.held_bytes -= released
        return released


pool = MemoryPool()
overruns: list[int] = []  # the sizes of buffers whose guard bytes were found changed


@functools.cache
def _installed_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Buffer:
    """A range of memory. While `pins` is not zero it is shared with another library, which may write to it."""

    __slots__ = ("address", "block", "capacity", "nbytes", "pins")
    address: int
    block: Any  # keeps the memory alive
    capacity: int
    nbytes: int
    pins: int

    def handed_over(self, backend: Backend) -> Buffer:
        """A new buffer on this one's memory. This one goes on with a copy, so that its holders see no later write."""
        heir = backend.allocate(self.nbytes)
        backend.copy(heir.address, self.address, self.nbytes)
        heir.block, heir.address, self.block, self.address = self.block, self.address, heir.block, heir.address
        heir.capacity, self.capacity = self.capacity, heir.capacity
        return heir


class PooledBuffer(Buffer):
    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        if pool.dropped:
            pool.take_back()
        grain = 64 if nbytes < 1024 else 1 << nbytes.bit_length() - 4  # eight sizes to a doubling, so blocks get reused
        self.capacity = capacity = (nbytes + grain - 1) & -grain
        try:
            self.block, self.address = pool.free[capacity].pop()
        except (KeyError, IndexError):
            self.capacity, (self.block, self.address) = pool.similar_block(capacity) or pool.new_block(capacity)
        self.nbytes = nbytes
        self.pins = 0
        pool.lent_bytes += nbytes
        if pool.lent_bytes > pool.peak_bytes:
            pool.peak_bytes = pool.lent_bytes

    # This is `pool.dropped.append(self)` with no Python frame: a Ctrl-C that arrived in a finaliser's would be lost.
    __del__ = property(functools.partial(types.MethodType, pool.dropped.append))


class GuardedBuffer(Buffer):
    """A buffer between guard bytes, and filled with them, to catch kernels that stray or read unwritten memory."""

    __slots__ = ("gaps",)

    def __init__(self, nbytes: int) -> None:
        self.block = None
        self.gaps: Sequence[tuple[int, int]] = ()  # ranges inside it that must stay untouched as well
        block = np.full(nbytes + 3 * ALIGNMENT, GUARD_BYTE, np.uint8)
        self.address = (block.ctypes.data // ALIGNMENT + 2) * ALIGNMENT
        self.block, self.nbytes, self.capacity, self.pins = block, nbytes, nbytes, 0
        pool.lent_bytes += nbytes

    def __del__(self, pool: MemoryPool = pool, overruns: list[int] = overruns, guard: int = GUARD_BYTE) -> None:
        if self.block is not None:
            pool.lent_bytes -= self.nbytes
            start = self.address - self.block.__array_interface__["data"][0]  # `ctypes` imports, which fails at exit
            ranges = [(-start, 0), *self.gaps, (self.nbytes, len(self.block))]
            if any(set(self.block[start + low : start + high].tobytes()) != {guard} for low, high in ranges):
                overruns.append(self.nbytes)


class ForeignBuffer(Buffer):
    """Memory that `owner` keeps alive. It is pinned for good."""

    __slots__ = ()

    def __init__(self, owner: object, address: int, nbytes: int) -> None:
        self.block, self.address, self.nbytes, self.capacity, self.pins = owner, address, nbytes, nbytes, 1


allocate: type[PooledBuffer | GuardedBuffer] = GuardedBuffer if settings.guard_bytes else PooledBuffer
