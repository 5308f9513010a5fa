"""Buffers on the GPU, and the memory that calls borrow. A stream keeps its order, so a freed block serves at once."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from anfold._core.backends.cuda.driver import Gpu, OutOfMemoryError, gpu, lock
from anfold._core.runtime.backend import Lender
from anfold._core.runtime.memory import POOL_ALLOWANCE, Buffer, ForeignBuffer
from anfold._core.support.errors import error

GRAIN = 256  # bytes. Sizes that are multiples of it keep every block as aligned as the libraries want
SCRATCH_GRAIN = 64 << 10  # a block that moves outdates the graphs recorded on it, so it does not grow by less
LEAST_PAGE_BYTES = 1 << 20  # holds the numbers and tables of hundreds of calls
MOST_LOCKED_BYTES = 256 << 20  # a host that is this far ahead of the GPU waits, rather than lock more of its memory


def aligned(nbytes: int, grain: int = GRAIN) -> int:
    return -(-nbytes // grain) * grain


class Pool:
    """Hands out the blocks of the driver's pool, counts them, and keeps each stream's scratch memory.

    A freed block is first kept as a spare for a request of its size, so a repeated step allocates without the driver.
    """

    def __init__(self) -> None:
        self.live_bytes = self.peak_bytes = 0
        self._scratches: dict[int | None, Scratch] = {}  # by the handle of a lender's stream

    def buffer(self, nbytes: int) -> GpuBuffer:
        device = gpu()
        with lock:
            return self.buffers(device, [nbytes])[0]

    def buffers(self, device: Gpu, sizes: Sequence[int], wishes: Sequence[int] = ()) -> list[GpuBuffer]:
        """New buffers, each at the address in `wishes` if that is spare. The caller holds the lock."""
        spares = device.spares
        spares.collect()
        buffers = [GpuBuffer(nbytes) for nbytes in sizes]
        for buffer, wish in zip(buffers, wishes):
            if spares.claim(buffer.capacity, wish):
                buffer.address, buffer.block = wish, device
                self.live_bytes += buffer.nbytes
        for buffer in buffers:
            if buffer.block is None:
                buffer.address = spares.take(buffer.capacity) or self._take_or_shrink(device, buffer.capacity)
                buffer.block = device
                self.live_bytes += buffer.nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return buffers

    def _take_or_shrink(self, device: Gpu, nbytes: int) -> int:
        try:
            return self.take(device, nbytes)
        except OutOfMemoryError:
            if None not in self._scratches:
                raise
        self._scratches[None].shrink()
        return self.take(device, nbytes)

    def take(self, device: Gpu, nbytes: int) -> int:
        """A block from the driver. It gets the spares back once they are many, since it can cut them to any size."""
        if self.live_bytes + device.spares.nbytes + nbytes > self.peak_bytes * 5 // 4 + POOL_ALLOWANCE:
            device.free_spares()
        try:
            return int(device.call("cuMemAllocFromPoolAsync", nbytes, device.memory_pool, device.stream))
        except OutOfMemoryError:
            free, total = device.call("cuMemGetInfo")
            message = (
                f"CUDA out of memory: no room for {nbytes:,} bytes. Tensors hold {self.live_bytes:,}, "
                f"and {free:,} of the GPU's {total:,} are free"
            )
            raise error(OutOfMemoryError, "allocate", message) from None

    def enter(self, device: Gpu, lender: Lender | None) -> Scratch:
        """Send the work that follows to the lender's stream if there is one, and give that stream's scratch memory."""
        stream = lender.stream() if lender else None
        if stream not in self._scratches:
            if stream is not None:
                device.wait()  # for the record of failures, which our own stream sets up
            self._scratches[stream] = Scratch(device)
        if stream is not None:
            device.use_lent_stream(stream)
        return self._scratches[stream]

    def held_bytes(self) -> int:
        """All that the pool has taken from the GPU, in use or not."""
        device = gpu()
        attribute = device.api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(device.call("cuMemPoolGetAttribute", device.memory_pool, attribute))

    def release(self) -> None:
        """Give the unused memory and the scratch memory back to the driver, or to whoever lent it."""
        with lock:
            device = gpu()
            device.wait()
            for scratch in self._scratches.values():
                scratch.shrink()
                scratch.outbox.release()
            device.trim()


pool = Pool()


class Scratch:
    """The memory that all programs on one stream share. It is a call's only while that call holds the lock.

    Staged buffers have a block of their own, since they change from call to call and the arena is large.
    """

    def __init__(self, device: Gpu) -> None:
        self._arena, self._staged, self.outbox = _GrowingBlock(device), _GrowingBlock(device), Outbox(device)

    def reserve(self, arena_bytes: int, staged_bytes: int, lender: Lender | None) -> tuple[int, int]:
        """The addresses of the two blocks, once they have at least these sizes."""
        return self._arena.reserve(arena_bytes, lender), self._staged.reserve(staged_bytes, lender)

    def shrink(self) -> None:
        self._arena.release()
        self._staged.release()


class _GrowingBlock:
    def __init__(self, device: Gpu) -> None:
        self._device = device
        self._owner: object = None  # if a lender has made it
        self._address = self._nbytes = 0

    def reserve(self, nbytes: int, lender: Lender | None) -> int:
        if nbytes > self._nbytes:
            self.release()
            nbytes = aligned(nbytes, SCRATCH_GRAIN)
            self._owner, self._address = lender.allocate(nbytes) if lender else (None, pool.take(self._device, nbytes))
            self._nbytes = nbytes
        return self._address

    def release(self) -> None:
        address, is_own = self._address, self._nbytes and self._owner is None
        self._owner, self._address, self._nbytes = None, 0, 0
        if is_own:
            self._device.call("cuMemFreeAsync", address, self._device.stream)


class _Page(NamedTuple):
    """A block of page-locked host memory, and the event that follows the last copy from it."""

    address: int
    nbytes: int
    event: Any


class Outbox:
    """The page-locked memory from which one stream copies what the host sends it.

    The GPU reads a packet only when the copy's turn comes, so each gets a fresh part of a page. A full page is used
    again once the GPU has passed its last copy.
    """

    def __init__(self, device: Gpu) -> None:
        self._device = device
        self._pages: collections.deque[_Page] = collections.deque()  # the oldest first; the last is being filled
        self._used = 0  # of the last page

    def send(
        self, target: int, nbytes: int, offsets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]
    ) -> None:
        """Queue one copy of `nbytes`, which has the host's bytes from each of `sources` at its offset."""
        if not self._pages or self._used + nbytes > self._pages[-1].nbytes:
            self._turn_page(nbytes)
        start = self._pages[-1].address + self._used
        self._used += aligned(nbytes)
        list(map(ctypes.memmove, map(start.__add__, offsets), sources, sizes))
        self._device.copy(target, start, nbytes, from_gpu=False)

    def _turn_page(self, nbytes: int) -> None:
        device, pages = self._device, self._pages
        if pages:
            device.call("cuEventRecord", pages[-1].event, device.launch_stream)
        if len(pages) > 1 and sum(page.nbytes for page in pages) > MOST_LOCKED_BYTES:
            device.call("cuEventSynchronize", pages[0].event)
        is_free = bool(pages) and device.has_passed(pages[0].event)
        if is_free and pages[0].nbytes >= nbytes:
            pages.rotate(-1)
        else:
            if is_free:
                self._free(pages.popleft())
            size = max(LEAST_PAGE_BYTES, 1 << (nbytes - 1).bit_length())
            event = device.call("cuEventCreate", device.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            pages.append(_Page(int(device.call("cuMemHostAlloc", size, 0)), size, event))
        self._used = 0

    def _free(self, page: _Page) -> None:
        self._device.call("cuMemFreeHost", page.address)
        self._device.call("cuEventDestroy", page.event)

    def release(self) -> None:
        """The stream must be idle."""
        while self._pages:
            self._free(self._pages.pop())


class GpuBuffer(Buffer):
    """It has no memory until the pool gives it an address, and the GPU as its `block`."""

    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        self.block, self.nbytes, self.capacity, self.pins = None, nbytes, aligned(nbytes or 1), 0

    def __del__(self, pool: Pool = pool) -> None:  # the default keeps it reachable while the interpreter shuts down
        if (device := self.block) is not None:
            pool.live_bytes -= self.nbytes
            device.spares.dropped.append((self.address, self.capacity))


class ForeignGpuBuffer(ForeignBuffer):
    """Another library's memory, which is let go only once the work queued on it has ended."""

    __slots__ = ("_retired",)

    def __init__(self, owner: object, address: int, nbytes: int) -> None:
        super().__init__(owner, address, nbytes)
        self._retired = gpu().retired
        if self._retired:  # or a loop that never reads a result would keep them all
            gpu().wait()

    def __del__(self) -> None:
        self._retired.append(self.block)
