"""The one thread pool. Its workers are daemon threads parked in generated code."""

from __future__ import annotations

import array
import ctypes
import functools
import os
import threading

from anfold._core.backends.cpu.arguments import SCRATCH_BYTES
from anfold._core.backends.cpu.builder import Module
from anfold._core.backends.cpu.machine_code import compilation_lock, keep_forever, load_modules, new_module
from anfold._core.backends.cpu.scheduler import LINE, PoolWord, generate_scheduler
from anfold._core.backends.cpu.target import host
from anfold._core.runtime.memory import aligned_block
from anfold._core.support.settings import MAX_THREADS
from anfold._core.support.threads import start_thread


class _Scratch(threading.local):
    """Working memory for the kernels that a calling thread runs itself. Each worker has its own, below."""

    def __init__(self) -> None:
        self.block, self.address = aligned_block(SCRATCH_BYTES)


scratch = _Scratch()


@functools.cache
def _lasting_scratch(worker: int) -> int:
    """Never freed, since a daemon thread may still run while the interpreter shuts down."""
    block, address = aligned_block(SCRATCH_BYTES)
    keep_forever(block)
    return address


def _scheduler(_: str) -> Module:
    module = new_module(host)
    generate_scheduler(module, host)
    return module


class ThreadPool:
    def __init__(self) -> None:
        (self._library,) = load_modules(["scheduler"], _scheduler, ["run", "resume", "work", "hand_over", "finish"])
        self.run_address = self._library.addresses[0]
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
        self.resume, self._work, self._hand_over, self._finish = map(native, self._library.addresses[1:])
        self._memory = (ctypes.c_int64 * (PoolWord.COUNTERS + (MAX_THREADS + 1) * LINE))()
        self.address = -(-ctypes.addressof(self._memory) // (8 * LINE)) * 8 * LINE
        self._start_afresh()
        keep_forever(self)
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked child has none of the workers, and none of the threads that held the locks."""
        ctypes.memset(self._memory, 0, ctypes.sizeof(self._memory))
        library = ctypes.CDLL(None)
        library.pthread_mutex_init(ctypes.c_void_p(self.address + 8 * PoolWord.MUTEX), None)
        library.pthread_cond_init(ctypes.c_void_p(self.address + 8 * PoolWord.CONDITION), None)
        self._lock = threading.Lock()
        self.threads = 1  # counting the caller

    def hand_over(self, table: int, bases: array.array[int], end: int) -> None:
        """Leave a table to the workers, up to the word `end`. Only for a `begin` of `background.start`."""
        self._hand_over(table, bases.buffer_info()[0], end)

    def finish(self) -> None:
        """Help with what was handed over until it is done."""
        self._finish(self.address, scratch.address, 0)

    def grow(self, threads: int) -> None:
        with self._lock:
            while self.threads < threads:
                arguments = (self.address, _lasting_scratch(self.threads), self.threads)
                start_thread(f"anfold-{self.threads}", self._work, *arguments)
                self.threads += 1


@functools.cache
def _create() -> ThreadPool:
    return ThreadPool()


def the_pool() -> ThreadPool:
    with compilation_lock:
        return _create()
