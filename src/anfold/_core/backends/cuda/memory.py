"""Buffers on the GPU. All work is on one stream, so a freed block can be handed out again at once."""

from __future__ import annotations

import gc

from anfold._core.backends.cuda.driver import OutOfMemoryError, gpu, lock
from anfold._core.runtime.memory import Buffer, ForeignBuffer
from anfold._core.support.errors import error

LEAST_BLOCK = 512  # bytes; the driver hands out nothing finer


class Pool:
    """Free blocks by size. Asking the driver is slow, and giving back to it waits for the GPU."""

    def __init__(self) -> None:
        self.free: dict[int, list[int]] = {}
        self.live_bytes = self.peak_bytes = self.held_bytes = 0
        self._scratch = self._scratch_bytes = 0

    def take(self, capacity: int) -> int:
        with lock:
            if blocks := self.free.get(capacity):
                return blocks.pop()
            try:
                return self._new_block(capacity)
            except OutOfMemoryError:
                gc.collect()
                self.release()
            try:
                return self._new_block(capacity)
            except OutOfMemoryError:
                free, total = gpu().call("cuMemGetInfo")
                message = (
                    f"CUDA out of memory: no room for {capacity:,} bytes. Tensors hold {self.live_bytes:,}, "
                    f"and {free:,} of the GPU's {total:,} are free"
                )
                raise error(OutOfMemoryError, "allocate", message) from None

    def _new_block(self, capacity: int) -> int:
        address = int(gpu().call("cuMemAlloc", capacity))
        self.held_bytes += capacity
        return address

    def scratch(self, nbytes: int) -> int:
        """Memory that all programs share. It stays until the lock is released or something else is allocated."""
        if nbytes > self._scratch_bytes:
            self._drop_scratch()
            self._scratch = self.take(capacity := _capacity(nbytes))
            self._scratch_bytes = capacity
        return self._scratch

    def _drop_scratch(self) -> None:
        if self._scratch_bytes:
            self.free.setdefault(self._scratch_bytes, []).append(self._scratch)
            self._scratch = self._scratch_bytes = 0

    def release(self) -> None:
        """Give the free blocks and the scratch memory back to the driver."""
        with lock:
            device = gpu()
            device.wait()
            self._drop_scratch()
            for capacity, blocks in list(self.free.items()):
                while blocks:
                    device.call("cuMemFree", blocks.pop())
                    self.held_bytes -= capacity


pool = Pool()


def _capacity(nbytes: int) -> int:
    grain = max(1 << max(nbytes.bit_length() - 4, 0), LEAST_BLOCK)  # eight sizes to each doubling
    return (max(nbytes, 1) + grain - 1) & -grain


class GpuBuffer(Buffer):
    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        self.block = None
        self.capacity = _capacity(nbytes)
        self.address = pool.take(self.capacity)
        self.block, self.nbytes, self.pins = pool, nbytes, 0
        pool.live_bytes += nbytes
        pool.peak_bytes = max(pool.peak_bytes, pool.live_bytes)

    def __del__(self) -> None:
        if (home := self.block) is not None:
            home.live_bytes -= self.nbytes
            home.free.setdefault(self.capacity, []).append(self.address)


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
