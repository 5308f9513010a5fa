"""Worker processes that fetch batches ahead of the training loop, as the main process sees them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import multiprocessing
import multiprocessing.util
import os
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from anfold._core.support.errors import error
from anfold.utils.data._fetch import Fetcher
from anfold.utils.data._serving import Failure, WorkerInfo, serve

GRACE_SECONDS = 5.0  # for a worker to finish the sample that it is reading, and perhaps caching, before it is killed
PIPE_BYTES = 1 << 20  # more than a pipe holds


@dataclass
class _Worker:
    process: Any
    pipe: Any
    overdue: bool = False  # it has timed out, so it gets no grace


class Workers:
    """Processes that serve requests. They end when this is dropped or has failed, or when its process ends."""

    def __init__(
        self, fetcher: Fetcher, count: int, seed: int, prepare: Callable[[int], None] | None, context: Any
    ) -> None:
        self.count, self.epoch = count, 0
        self.failure: str | None = None  # why they can serve no more
        self._workers: list[_Worker] = []
        # With a priority, this runs at exit before `multiprocessing` terminates its daemons.
        self._stop = multiprocessing.util.Finalize(self, _stop, (self._workers,), exitpriority=0)
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        for number in range(count):
            ours, theirs = context.Pipe()
            info = WorkerInfo(number, count, seed + number, fetcher.dataset)
            with theirs:
                process = context.Process(target=serve, args=(theirs, fetcher, info, prepare), daemon=True)
                process.start()
            self._workers.append(_Worker(process, ours))

    def are_sound(self) -> bool:
        """Whether they can be trusted with another epoch."""
        return self.failure is None and not any(worker.overdue for worker in self._workers)

    def send(self, number: int, request: bytes) -> None:
        # A dead worker is reported when its turn comes.
        with self._transfer(), contextlib.suppress(ConnectionError):
            self._workers[number].pipe.send_bytes(request)

    def receive(self, number: int, timeout: float) -> tuple[int, bytes]:
        """The epoch and the pickle of a worker's next answer, which can still be had after a wait that failed."""
        worker = self._workers[number]
        worker.overdue = not worker.pipe.poll(timeout or None)
        if worker.overdue:
            raise error(RuntimeError, "DataLoader", f"timed out after {timeout} seconds")
        with self._transfer():
            try:
                return worker.pipe.recv(), worker.pipe.recv_bytes()
            except (EOFError, OSError):
                worker.process.join()
                self.failure = f"worker {number} exited unexpectedly with code {worker.process.exitcode}"
                raise error(RuntimeError, "DataLoader", self.failure) from None

    @contextlib.contextmanager
    def _transfer(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # the pipe may hold half a message
            self.failure = self.failure or "a transfer from or to a worker was interrupted. Start the epoch again"
            self._stop()
            raise


class Prefetcher:
    """One epoch's batches in the order of `requests`, with each worker up to `ahead` batches in front."""

    def __init__(self, workers: Workers, requests: Iterator[Any], ahead: int, timeout: float) -> None:
        self._workers, self._requests, self._timeout = workers, requests, timeout
        self._epoch = workers.epoch = workers.epoch + 1
        self._idle = collections.deque([*range(workers.count)] * ahead)
        self._waiting: collections.deque[int | Exception] = collections.deque()  # a worker, or the sampler's error

    def fetch(self) -> list[Any]:
        """A list of the next batch, or an empty list at the end. An error takes the place of one batch."""
        if self._workers.failure is not None:
            raise error(RuntimeError, "DataLoader", self._workers.failure)
        if self._epoch != self._workers.epoch:
            raise error(RuntimeError, "DataLoader", "a newer iterator has taken over the persistent workers")
        self._ask()
        while self._waiting:
            if isinstance(self._waiting[0], Exception):  # a local name for it would keep the workers in a cycle
                raise self._waiting.popleft()  # type: ignore[misc]
            number = self._waiting[0]
            if answer := self._receive(number):  # else that worker's stream has ended
                self._idle.append(number)
                self._ask()
                if isinstance(answer, Failure):
                    raise answer.rebuild(number)
                return answer
        return []

    def _ask(self) -> None:
        while self._idle and not (self._waiting and isinstance(self._waiting[-1], Exception)):
            try:
                requests = [pickle.dumps((self._epoch, request)) for request in itertools.islice(self._requests, 1)]
            except Exception as exception:  # it waits its turn, behind the batches that are on their way
                self._waiting.append(exception)
                return
            if not requests:
                return
            self._workers.send(self._idle[0], requests[0])
            self._waiting.append(self._idle.popleft())

    def _receive(self, number: int) -> list[Any] | Failure:
        epoch = None
        while epoch != self._epoch:  # an epoch that was left early still has answers on the way
            epoch, answer = self._workers.receive(number, self._timeout)
        self._waiting.popleft()
        try:
            batches: list[Any] | Failure = pickle.loads(answer)
        except Exception as exception:
            return Failure.of(exception)
        return batches


def _stop(workers: list[_Worker]) -> None:
    """Let the workers end by themselves, so that nothing they have written is lost, and kill those that do not."""
    deadline = time.monotonic() + GRACE_SECONDS
    leaving = [worker for worker in workers if not worker.overdue]
    try:
        for worker in leaving:
            with contextlib.suppress(OSError):
                worker.pipe.send(None)
        for worker in leaving:
            with contextlib.suppress(OSError):  # it cannot end while it is stuck sending a batch
                while worker.pipe.poll(_left(deadline)) and os.read(worker.pipe.fileno(), PIPE_BYTES):
                    pass
            worker.process.join(_left(deadline))
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())
