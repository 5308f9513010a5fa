"""Starts our own threads."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from anfold._core.support import interrupts
from anfold._core.support.cores import openmp_cores

T = TypeVar("T")
R = TypeVar("R")


def start_thread(name: str, function: Callable[..., object], *args: object) -> threading.Thread:
    """A daemon that may use all cores of the process, even if OpenMP has bound the calling thread to one."""
    thread = threading.Thread(target=function, args=args, name=name, daemon=True)
    thread.start()
    if hasattr(os, "sched_setaffinity") and thread.native_id and (cores := openmp_cores()):
        with contextlib.suppress(OSError):  # the thread has ended, or the cores have been taken from the process
            os.sched_setaffinity(thread.native_id, cores)
    return thread


def map_in_threads(function: Callable[[T], R], items: Iterable[T], count: int) -> list[R]:
    """`function` of each item, on `count` threads, while the calling thread takes further items from `items`.

    `ThreadPoolExecutor` would refuse the work once the main thread has ended, though other threads may go on.
    """
    if count < 2:
        return list(map(function, items))
    tasks: queue.SimpleQueue[tuple[Future[R], T] | None] = queue.SimpleQueue()

    def serve() -> None:
        for future, item in iter(tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as failure:
                    future.set_exception(failure)

    futures: list[Future[R]] = []
    threads = []
    try:
        for _ in range(count):
            threads.append(start_thread("anfold-compiler", serve))
        for item in items:
            interrupts.deliver()
            futures.append(Future())
            tasks.put((futures[-1], item))
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
        for _ in range(count):
            tasks.put(None)
        for thread in threads:
            thread.join()
