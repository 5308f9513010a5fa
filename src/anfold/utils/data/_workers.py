"""Worker processes that fetch batches ahead of the training loop."""

from __future__ import annotations

import collections
import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import random
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold.utils.data._fetch import Fetcher


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and own copy of the `dataset`. Elsewhere None."""
    return _info


class _Failure(NamedTuple):
    """An exception in a form that always crosses to another process."""

    pickled: bytes
    report: str

    @classmethod
    def of(cls, exception: Exception) -> _Failure:
        report = "".join(traceback.format_exception(exception)).rstrip()
        try:
            return cls(pickle.dumps(exception), report)
        except Exception:
            return cls(b"", report)

    def rebuild(self, worker: int) -> Exception:
        try:
            exception: Exception = pickle.loads(self.pickled)
        except Exception:
            exception = RuntimeError(self.report.splitlines()[-1])
        exception.add_note(f"Raised in DataLoader worker {worker}:\n{self.report}")
        return exception


class Workers:
    """Processes that serve requests in turn. They end when this is closed or dropped, or when its process dies."""

    def __init__(
        self, fetcher: Fetcher, count: int, seed: int, prepare: Callable[[int], None] | None, context: Any
    ) -> None:
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        self._epoch = 0
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._pipes)
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        for number in range(count):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            info = WorkerInfo(number, count, seed + number, fetcher.dataset)
            with theirs:
                process = context.Process(target=_serve, args=(theirs, fetcher, info, prepare), daemon=True)
                process.start()
            self._processes.append(process)

    def batches(self, requests: Iterator[Any], ahead: int, timeout: float) -> Iterator[Any]:
        """The batch of each request in order, with each worker up to `ahead` batches in front."""
        epoch = self._epoch = self._epoch + 1
        waiting: collections.deque[int] = collections.deque()

        def ask(worker: int) -> None:
            for request in itertools.islice(requests, 1):
                with contextlib.suppress(ConnectionError):  # a dead worker is reported when its turn comes
                    self._pipes[worker].send((epoch, request))
                waiting.append(worker)

        for worker in [*range(len(self._pipes))] * ahead:
            ask(worker)
        while waiting:
            if epoch != self._epoch:
                raise error(RuntimeError, "DataLoader", "a newer iterator has taken over the persistent workers")
            worker = waiting.popleft()
            try:
                answer = self._receive(worker, timeout)
            except BaseException:
                self.close()  # a pipe may hold half a message
                raise
            for batch in answer:
                ask(worker)
                yield batch

    def _receive(self, worker: int, timeout: float) -> list[Any]:
        pipe, process = self._pipes[worker], self._processes[worker]
        epoch = None
        while epoch != self._epoch:  # an epoch that was left early still has answers on the way
            if not pipe.poll(timeout or None):
                raise error(RuntimeError, "DataLoader", f"timed out after {timeout} seconds")
            try:
                epoch, answer = pickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):
                process.join()
                message = f"worker {worker} exited unexpectedly with code {process.exitcode}"
                raise error(RuntimeError, "DataLoader", message) from None
        if isinstance(answer, _Failure):
            raise answer.rebuild(worker)
        return list(answer)


def _stop(owner: int, processes: list[Any], pipes: list[Any]) -> None:
    if os.getpid() != owner:  # a forked process inherits this finalizer
        return
    for process in processes:
        process.kill()  # a worker holds nothing shared, and may be stuck in the dataset
        process.join()
    for pipe in pipes:
        pipe.close()


def _serve(pipe: Any, fetcher: Fetcher, info: WorkerInfo, prepare: Callable[[int], None] | None) -> None:
    global _info
    _info = info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the main process's to handle
    api.set_num_threads(1)
    api.manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(info.seed % 2**32)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    current = None
    while True:
        epoch, request = requests.get()
        try:
            if prepare is not None:
                prepare(info.id)
                prepare = None
            if epoch != current:
                current, fetcher.stream = epoch, None
            answer = pickle.dumps((epoch, fetcher.fetch(request)), pickle.HIGHEST_PROTOCOL)
        except Exception as exception:
            answer = pickle.dumps((epoch, _Failure.of(exception)))
        pipe.send_bytes(answer)


def _listen(pipe: Any, requests: queue.SimpleQueue[Any]) -> None:
    """Keeps the pipe drained, so that both ends are never stuck sending, and ends the worker if its parent dies."""
    parent: Any = multiprocessing.parent_process()
    with contextlib.suppress(EOFError, OSError):
        while parent.sentinel not in multiprocessing.connection.wait([pipe, parent.sentinel]):
            requests.put(pipe.recv())
    os._exit(0)
