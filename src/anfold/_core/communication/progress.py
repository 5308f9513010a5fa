"""Takes collectives that were started through their rounds, while the program that started them goes on."""

import collections
import queue
import threading
import time
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

from anfold._core.support.threads import start_thread

Rounds: TypeAlias = Iterator[Any]  # a collective as MPI's requests, each made once the one before is complete


class Progress:
    """Runs collectives in order. MPI moves only when it is polled, so a thread does that every `nap` seconds.

    A caller that needs a result polls for itself, and so never waits for that thread to wake.
    """

    def __init__(self, nap: float) -> None:
        self.pending: collections.deque[tuple[Hashable, Rounds]] = collections.deque()
        self._nap = nap
        self._request: Any = None
        self._failure: BaseException | None = None  # from then on, what is pending stays, since MPI may write to it
        self._lock = threading.Lock()
        self._goes_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, key: Hashable, rounds: Rounds) -> None:
        if self._thread is None:
            self._thread = start_thread("anfold-collectives", self._poll)
        self.pending.append((key, rounds))
        self._goes_on.put(True)

    def is_done(self, key: Hashable | None = None) -> bool:
        """Whether those with this key, or else all, have ended. Once any has failed, this raises its error."""
        self._advance()
        with self._lock:
            if self._failure is not None:
                raise self._failure
            return not any(key in (None, each) for each, _ in self.pending)

    def close(self) -> None:
        self._goes_on.put(False)

    def _poll(self) -> None:
        while self._goes_on.get():
            self._advance()
            while self.pending and self._failure is None:
                time.sleep(self._nap)
                self._advance()

    def _advance(self) -> None:
        with self._lock:
            try:
                while self.pending and self._failure is None and (self._request is None or self._request.Test()):
                    self._request = next(self.pending[0][1], None)
                    if self._request is None:
                        self.pending.popleft()
            except BaseException as cause:  # Ctrl-C too: the rounds that it cut short must not count as complete
                self._failure = cause
