"""Buffers on the GPU. All work is on one stream, so a freed block can be handed out again at once."""

from __future__ import annotations

from anfold._core.backends.cuda.driver import Gpu, OutOfMemoryError, gpu, lock
from anfold._core.runtime.memory import Buffer, ForeignBuffer
from anfold._core.support.errors import error

GRAIN = 256  # bytes. Sizes that are multiples of it keep every block as aligned as the libraries want


class Pool:
    """Hands out the blocks of the driver's pool, counts them, and keeps the programs' scratch memory."""

    def __init__(self) -> None:
        self.live_bytes = self.peak_bytes = 0
        self._scratch = self._scratch_bytes = 0

    def take(self, device: Gpu, nbytes: int) -> int:
        with lock:
            try:
                return self._allocate(device, nbytes)
            except OutOfMemoryError:
                self._drop_scratch(device)
            try:
                return self._allocate(device, nbytes)
            except OutOfMemoryError:
                free, total = device.call("cuMemGetInfo")
                message = (
                    f"CUDA out of memory: no room for {nbytes:,} bytes. Tensors hold {self.live_bytes:,}, "
                    f"and {free:,} of the GPU's {total:,} are free"
                )
                raise error(OutOfMemoryError, "allocate", message) from None

    def _allocate(self, device: Gpu, nbytes: int) -> int:
        device.free_dropped()
        size = -(-max(nbytes, 1) // GRAIN) * GRAIN
        return int(device.call("cuMemAllocFromPoolAsync", size, device.memory_pool, device.stream))

    def scratch(self, device: Gpu, nbytes: int) -> int:
        """Memory that all programs share. It stays until the lock is released or something else is allocated."""
        if nbytes > self._scratch_bytes:
            self._drop_scratch(device)
            self._scratch, self._scratch_bytes = self.take(device, nbytes), nbytes
        return self._scratch

    def _drop_scratch(self, device: Gpu) -> None:
        if self._scratch_bytes:
            device.dropped.append(self._scratch)
            self._scratch = self._scratch_bytes = 0

    def held_bytes(self) -> int:
        """All that the pool has taken from the GPU, in use or not."""
        device = gpu()
        attribute = device.api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(device.call("cuMemPoolGetAttribute", device.memory_pool, attribute))

    def release(self) -> None:
        """Give the unused memory and the scratch memory back to the driver."""
        with lock:
            device = gpu()
            device.wait()
            self._drop_scratch(device)
            device.trim()


pool = Pool()


class GpuBuffer(Buffer):
    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        self.block = None
        device = gpu()
        self.address = pool.take(device, nbytes)
        self.block, self.nbytes, self.capacity, self.pins = device, nbytes, nbytes, 0
        pool.live_bytes += nbytes
        pool.peak_bytes = max(pool.peak_bytes, pool.live_bytes)

    def __del__(self, pool: Pool = pool) -> None:  # the default keeps it reachable while the interpreter shuts down
        if (device := self.block) is not None:
            pool.live_bytes -= self.nbytes
            device.dropped.append(self.address)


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
