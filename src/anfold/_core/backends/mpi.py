"""Collectives over MPI, checked and with a time limit.

Every collective begins with the exchange of an envelope of fixed size, which holds the call's signature and, if they
fit, its elements. MPI never sees a call on whose sizes the ranks disagree, and a small one takes a single round.
Its last byte says whether the rank offers to leave the elements on its GPU, which takes the offers of all.
"""

from __future__ import annotations

import functools
import hashlib
import math
import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from anfold._core.ops.collectives import Elements
from anfold._core.support import interrupts
from anfold._core.support.errors import Source, error, user_line

SIGNATURE_BYTES = 192
MOST_ENCLOSED_BYTES = 4096  # sending this much more costs less than a second round
MOST_ENVELOPES_BYTES = 64 << 10  # what a rank receives in all, however large the group
SPIN_SECONDS = 0.02  # ranks in step arrive within this; a longer wait leaves the core to others
NAP_SECONDS = 0.0002
SKIPPED = "Another rank has skipped it, or needs a longer timeout in init_process_group"
FAREWELL = "no more collectives, since it is exiting or has destroyed the group"


class DistError(RuntimeError):
    """The ranks of a group disagreed about a collective, or one did not come in time."""


class MpiCommunicator:
    """`mpi` is mpi4py's module, and `ranks` are the members' numbers in the whole job."""

    def __init__(self, mpi: Any, handle: Any, ranks: tuple[int, ...], timeout: float) -> None:
        self.rank: int = handle.Get_rank()
        self.size, self.ranks, self.timeout = len(ranks), ranks, timeout
        self.uses_nccl = False
        self.link: Any = None  # NCCL's communicator, once there is one
        self._failure: str | None = None  # why the ranks can never get back in step
        self._mpi, self._handle = mpi, handle
        self._room = min(MOST_ENCLOSED_BYTES, MOST_ENVELOPES_BYTES // self.size)
        # Plain bytes, since between two kernels each kind of NumPy call is slow for not being in the processor's cache.
        self._sent = bytearray(SIGNATURE_BYTES + self._room + 1)
        self._received = bytearray(self.size * len(self._sent))
        self._starts = range(0, len(self._received), len(self._sent))  # of each rank's envelope
        self._count = 0
        self._request: Any = None  # keeps the buffers of a call that was given up, to which MPI may still write
        self._closed = False
        self._children: list[MpiCommunicator] = []
        self._worker = ThreadPoolExecutor(1, "anfold-collectives")
        self._started: dict[int, Future[None]] = {}  # by the address of their results
        self._awaited = True  # false while the worker runs beside the caller, whose core it must not take
        self._source: Source | None = None  # the line that the worker's errors point at

    def all_gather(self, label: str, x: Elements, out: Elements) -> None:
        self._drain()
        if (enclosed := self._agree(label, x, True)) is None:
            self._wait(label, self._handle.Iallgather(_bytes(x), _bytes(out)))
        else:
            _fill(out, b"".join(enclosed))

    def broadcast(self, label: str, x: Elements, out: Elements, root: int) -> None:
        self._drain()
        if (enclosed := self._agree(label, x, True)) is not None:
            _fill(out, enclosed[root])
            return
        if self.rank == root:
            out[...] = x
        self._wait(label, self._handle.Ibcast(_bytes(out), root))

    def scatter_sum(self, label: str, x: Elements, out: Elements) -> None:
        self._drain()
        self._agree(label, x)
        self._wait(label, self._handle.Ireduce_scatter_block(x, out, self._mpi.SUM))

    def all_sum(self, label: str, x: Elements, out: Elements) -> None:
        self._drain()
        self._sum(label, x, out)

    def start_sum(self, label: str, x: Elements, out: Elements) -> None:
        self._awaited, self._source = False, user_line()
        self._started[out.ctypes.data] = self._worker.submit(self._sum, label, x, out)

    def finish_sum(self, out: Elements) -> None:
        self._awaited = True
        if future := self._started.get(out.ctypes.data):
            _join([future])
            self._started.pop(out.ctypes.data).result()

    def offer_gpu(self, label: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
        """Whether all ranks make this call on their GPUs. If not, it is still to be made through host memory.

        No offer is made for elements that fit into the envelope, which must travel anyway.
        """
        if not self.uses_nccl or math.prod(shape) * dtype.itemsize <= self._room:
            return False
        self._drain()
        self._check_usable(label)
        self._exchange(label, _signature(label, dtype, shape), True)
        taken = all(self._offers())
        self._count -= not taken
        return taken

    def _sum(self, label: str, x: Elements, out: Elements) -> None:
        """Each element is added up by one rank, so all get the same bits, which MPI's all-reduce does not promise."""
        self._agree(label, x)
        starts = [x.size * rank // self.size for rank in range(self.size + 1)]
        counts, flat = np.diff(starts).tolist(), out.reshape(-1)
        share = flat[starts[self.rank] : starts[self.rank + 1]]
        self._wait(label, self._handle.Ireduce_scatter(x.reshape(-1), share, counts, self._mpi.SUM))
        self._wait(label, self._handle.Iallgatherv(self._mpi.IN_PLACE, [flat, counts]))

    def _drain(self) -> None:
        """Let the worker end what was started, even by a program that has failed since."""
        if self._started:
            self._awaited = True
            _join(self._started.values())
        self._source = None

    def subgroup(self, label: str, ranks: tuple[int, ...], timeout: float) -> MpiCommunicator | None:
        """A communicator for those of the members that are in `ranks`. All members call this."""
        self._drain()
        self._agree(label)  # so all have arrived, and the blocking call cannot hang
        member = self.ranks[self.rank] in ranks
        handle = self._handle.Split(0 if member else self._mpi.UNDEFINED, self.rank)
        if not member:
            return None
        self._children.append(MpiCommunicator(self._mpi, handle, ranks, timeout))
        self._children[-1].uses_nccl = self.uses_nccl
        return self._children[-1]

    def close(self) -> None:
        """Tell the others, without waiting, so that one who expects another collective gets an error at once."""
        for child in self._children:
            child.close()
        self._drain()
        if not self._closed and self._failure is None:
            self._request = self._post(_signature(FAREWELL))
        self._closed = True

    def is_closed_by_all(self) -> bool:
        """After `close`: whether all others have closed it and its subgroups too. Raises if one never will."""
        if self._failure is not None:
            raise DistError(self._failure)
        if done := bool(self._request.Test()):
            self._compare("exit", _signature(FAREWELL))
            if self.link is not None:  # only now is it certain that no rank waits for what this one has sent
                self.link.close()
        return all([done, *[child.is_closed_by_all() for child in self._children]])

    def _agree(self, label: str, x: Elements | None = None, enclose: bool = False) -> list[bytearray] | None:
        """Check that all ranks make this call on this type. With `enclose`, gives each one's `x` if that fits."""
        self._check_usable(label)
        signature = _signature(label) if x is None else _signature(label, x.dtype, x.shape)
        contents = x.tobytes() if x is not None and enclose and x.nbytes <= self._room else None
        if contents is not None:
            self._sent[SIGNATURE_BYTES : SIGNATURE_BYTES + len(contents)] = contents
        self._exchange(label, signature)
        if any(self._offers()):  # those whose offer failed come again
            self._count -= 1
            self._exchange(label, signature)
        return None if contents is None else self._parts(SIGNATURE_BYTES, len(contents))

    def _parts(self, offset: int, length: int) -> list[bytearray]:
        """The same part of each rank's envelope."""
        return [self._received[start + offset : start + offset + length] for start in self._starts]

    def _offers(self) -> bytearray:
        return self._received[len(self._sent) - 1 :: len(self._sent)]

    def _check_usable(self, label: str) -> None:
        if self._failure is not None:
            raise self._error(label, f"the group cannot be used after an earlier failure: {self._failure}")
        if self._closed:
            raise self._error(label, "its process group has been destroyed")

    def _exchange(self, label: str, signature: bytes, offers: bool = False) -> None:
        self._wait(label, self._post(signature, offers))
        self._compare(label, signature)

    def _post(self, signature: bytes, offers: bool = False) -> Any:
        self._count += 1
        self._sent[:SIGNATURE_BYTES] = signature
        self._sent[-1] = offers
        return self._handle.Iallgather(self._sent, self._received)

    def _compare(self, label: str, signature: bytes) -> None:
        signatures = self._parts(0, SIGNATURE_BYTES)
        if b"".join(signatures) == signature * self.size:
            return
        callers: dict[str, list[int]] = {}
        for rank, each in zip(self.ranks, signatures):
            callers.setdefault(each.decode().rstrip(), []).append(rank)
        calls = "".join(f"\n  rank {', '.join(map(str, ranks))}: {call}" for call, ranks in callers.items())
        failure = self._error(label, f"the ranks disagree about collective {self._count} of their group:{calls}")
        if FAREWELL in callers or self._source is not None:  # the worker may have more sums before it
            self._failure = str(failure)
        raise failure

    def _wait(self, label: str, request: Any) -> None:
        self._request = request
        self.wait(label, request.Test, SKIPPED)
        self._request = None

    def wait(self, label: str, is_done: Callable[[], bool], advice: str) -> None:
        """Poll until the time limit. Whatever ends the wait early leaves the ranks out of step for good."""
        start = time.monotonic()
        try:
            while not is_done():
                interrupts.deliver()
                waited = time.monotonic() - start
                if waited > self.timeout:
                    place = f"collective {self._count} of its group"
                    raise self._error(
                        label, f"rank {self.ranks[self.rank]} waited {self.timeout:g} s in {place}. {advice}"
                    )
                os.sched_yield() if self._awaited and waited < SPIN_SECONDS else time.sleep(NAP_SECONDS)
        except BaseException as cause:
            self._failure = str(cause) or repr(cause)
            raise

    def give_up(self, label: str, message: str) -> DistError:
        """The error for a failure after which the group cannot be used."""
        self._failure = self._failure or message
        return self._error(label, message)

    def _error(self, label: str, message: str) -> DistError:
        return error(DistError, label, message, self._source)


@functools.lru_cache(maxsize=4096)
def _signature(label: str, dtype: np.dtype[Any] | None = None, shape: tuple[int, ...] = ()) -> bytes:
    text = (label if dtype is None else f"{label} on {dtype.name}{list(shape)}").encode("ascii", "replace")
    if len(text) > SIGNATURE_BYTES:
        digest = b"... #" + hashlib.blake2b(text, digest_size=8).hexdigest().encode()
        text = text[: SIGNATURE_BYTES - len(digest)] + digest
    return text.ljust(SIGNATURE_BYTES)


def _join(futures: Collection[Future[None]]) -> None:
    while wait(futures, SPIN_SECONDS).not_done:
        interrupts.deliver()


def _bytes(array: Elements) -> Elements:
    return array.reshape(-1).view(np.uint8)


def _fill(array: Elements, contents: bytes | bytearray) -> None:
    _bytes(array).data[:] = contents


class Alone:
    """The communicator of a job of one process, which needs no MPI."""

    rank, size, ranks, timeout, uses_nccl = 0, 1, (0,), 0.0, False

    def all_gather(self, label: str, x: Elements, out: Elements, root: int = 0) -> None:
        out.reshape(x.shape)[...] = x

    broadcast = scatter_sum = all_sum = start_sum = all_gather

    def finish_sum(self, out: Elements | None = None) -> None:
        pass

    close = finish_sum

    def subgroup(self, label: str, ranks: tuple[int, ...], timeout: float) -> Alone:
        return Alone()
