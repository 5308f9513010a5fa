"""The life of one of a loader's worker processes."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from anfold._core.functions import api
from anfold.utils.data._fetch import Fetcher


class WorkerInfo(NamedTuple):
    """A worker's number among `num_workers`, the seed of its generators, and its own copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and own copy of the `dataset`. Elsewhere None."""
    return _info


class Failure(NamedTuple):
    """An exception in a form that always crosses to another process."""

    pickled: bytes
    report: str

    @classmethod
    def of(cls, exception: Exception) -> Failure:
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


def serve(pipe: Any, fetcher: Fetcher, info: WorkerInfo, prepare: Callable[[int], None] | None) -> None:
    """Answer each `(epoch, request)` with the epoch and then the batch or a failure, until None comes."""
    global _info
    _info = info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the main process's to handle
    gc.freeze()  # from here on the collector lists only this worker's own objects, and copies no page of its parent's
    _seed_libraries(info.seed)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    current = None
    for epoch, request in iter(requests.get, None):
        try:
            if prepare is not None:
                prepare(info.id)
                prepare = None
            if epoch != current:
                current, fetcher.stream = epoch, None
            answer = pickle.dumps(fetcher.fetch(request), pickle.HIGHEST_PROTOCOL)
        except Exception as exception:
            answer = pickle.dumps(Failure.of(exception))
        _flush([sys.stdout, sys.stderr])
        pipe.send(epoch)
        pipe.send_bytes(answer)
    # A forked process ends without Python's finalisation, which is what would write out these buffers.
    for kind in (logging.Handler, io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
        _flush(each for each in gc.get_objects() if issubclass(type(each), kind))


def _seed_libraries(seed: int) -> None:
    """PyTorch's generator is the one that torchvision's transforms draw from. Its threads do not survive a fork."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for library in filter(None, (api, sys.modules.get("torch"))):
        library.set_num_threads(1)
        library.manual_seed(seed)


def _flush(streams: Iterable[Any]) -> None:
    for stream in streams:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is absent, broken or closed
            stream.flush()


def _listen(pipe: Any, requests: queue.SimpleQueue[Any]) -> None:
    """Keeps the pipe drained, so that both ends are never stuck sending, and ends the worker if its parent dies."""
    parent: Any = multiprocessing.parent_process()
    with contextlib.suppress(EOFError, OSError):
        while parent.sentinel not in multiprocessing.connection.wait([pipe, parent.sentinel]):
            if (message := pipe.recv()) is None:  # nobody wants the batches that were asked for ahead
                with contextlib.suppress(queue.Empty):
                    while True:
                        requests.get_nowait()
            requests.put(message)
    os._exit(0)
