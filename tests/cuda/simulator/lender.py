"""Stands for a library such as PyTorch, which lends a program its stream, its allocator and its graphs."""

import functools
import weakref

import numpy as np

from anfold._core.passes.lowering.lower import bind_foreign
from anfold._core.support.settings import GpuFlags

LEGACY, CAPTURE = 0, 0x59  # streams
ALIGNMENT = 512


class SimulatedLender:
    """From its making until the test ends, the simulator takes any host memory for this library's GPU memory."""

    def __init__(self, driver, stream=LEGACY):
        self._driver, self.current, self.flags = driver, stream, GpuFlags()
        self.captures = self.replays = 0
        driver.lender = self

    def stream(self):
        return self.current

    def allocate(self, nbytes):
        """The owner is a NumPy array of the bytes. Once it is dropped, they last until the work so far has run."""
        block = np.full(nbytes + ALIGNMENT, 0x7B, np.uint8)
        owner = block[-block.ctypes.data % ALIGNMENT :][:nbytes]
        weakref.finalize(owner, self._driver.in_turn, lambda: block)
        return owner, owner.ctypes.data

    def capture(self, work):
        self.captures += 1
        before, self.current = self.current, CAPTURE
        try:
            graph = self._driver.capture(CAPTURE, work)
        finally:
            self.current = before

        def replay():
            self.replays += 1
            for node in graph:
                self._driver.queue(self.current, node)

        return replay

    def switches(self):
        return self.flags


def queued(driver, launch):
    """A foreign op computes on the CPU here, so its whole function is queued in the place of its kernels."""
    run = bind_foreign(launch)
    return lambda addresses: driver.queue(driver.lender.stream(), functools.partial(run, addresses))
