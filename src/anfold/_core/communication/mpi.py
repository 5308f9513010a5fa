"""Collectives over MPI, checked and with a time limit."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from anfold._core.communication.envelopes import SPIN_SECONDS, Envelopes, head_of
from anfold._core.communication.progress import Progress, Rounds
from anfold._core.ops.primitives.collectives import CollectiveCall, Elements
from anfold._core.support import interrupts
from anfold._core.support.errors import Source, error, user_line

NAP_SECONDS = 0.0002
MOST_MESSAGE_BYTES = 1 << 30  # before MPI 4, and so in Open MPI 5, counts and offsets are C ints
SKIPPED = "Another rank has skipped it, or needs a longer timeout in init_process_group"
CLOSING = "destroy_process_group"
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
        self._envelopes = Envelopes(mpi, handle)
        self._request: Any = None  # keeps the buffers of a call that was given up, to which MPI may still write
        self._closed = False
        self._children: list[MpiCommunicator] = []
        self._started = Progress(NAP_SECONDS)
        self._source: Source | None = None  # the line that the errors of a started sum point at

    def all_gather(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self._run(call.label, self._gather(call, x, out))

    def kernel_details(self, call: CollectiveCall) -> tuple[int, ...] | None:
        return self._envelopes.kernel_details(head_of(call.text), call.type.nbytes)

    def broadcast(self, call: CollectiveCall, x: memoryview, out: memoryview, root: int) -> None:
        self._run(call.label, self._broadcast(call, x, out, root))

    def scatter_sum(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self._run(call.label, self._scatter_sum(call, x, out))

    def all_sum(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self._run(call.label, self._sum(call, x, out))

    def start_sum(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self._check_usable(call.label)
        self._source = user_line()
        self._envelopes.forbid_kernel()  # only Python can tell when they are free again
        self._started.start(self._mpi.buffer(out).address, self._sum(call, x, out))

    def finish_sum(self, call: CollectiveCall, out: memoryview) -> None:
        self.wait(call.label, functools.partial(self._started.is_done, self._mpi.buffer(out).address), SKIPPED)

    def offer_gpu(self, call: CollectiveCall) -> bool:
        """Whether all ranks make this call on their GPUs. If not, it is still to be made through host memory.

        No offer is made for elements that fit into the envelope, which must travel anyway.
        """
        if not self.uses_nccl or call.type.nbytes <= self._envelopes.room:
            return False
        self._run(call.label, self._exchange(call.label, head_of(call.text, offers=True)))
        taken = all(self._envelopes.offers())
        if not taken:
            self._envelopes.uncount()
        return taken

    def subgroup(self, label: str, ranks: tuple[int, ...], timeout: float) -> MpiCommunicator | None:
        """A communicator for those of the members that are in `ranks`. All members call this."""
        self._run(label, self._exchange(label, head_of(label)))  # so all have arrived, and `Split` cannot hang
        self._children = [child for child in self._children if not child._free_if_closed_by_all()]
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
        self._drain(CLOSING)
        self._started.close()
        self._envelopes.forbid_kernel()
        if not self._closed and self._failure is None:
            self._request = self._post(CLOSING, head_of(FAREWELL))
        self._closed = True

    def is_closed_by_all(self) -> bool:
        """After `close`: whether all others have closed it and its subgroups too. Raises if one never will."""
        if self._failure is not None:
            raise DistError(self._failure)
        if done := bool(self._request.Test()):
            self._compare("exit")
            if self.link is not None:  # only now is it certain that no rank waits for what this one has sent
                self.link.close()
        return all([done, *[child.is_closed_by_all() for child in self._children]])

    def _free_if_closed_by_all(self) -> bool:
        """MPI has room for only about two thousand communicators. One that has failed is kept, to report at exit."""
        with contextlib.suppress(DistError):
            if self._closed and self.is_closed_by_all():
                self._free()
                return True
        return False

    def _free(self) -> None:
        for child in self._children:
            child._free()
        self._children = []
        self._handle.Free()

    def wait(self, label: str, is_done: Callable[[], bool], advice: str) -> None:
        """Poll until the time limit. Whatever ends the wait early leaves the ranks out of step for good."""
        start = time.monotonic()
        try:
            while not is_done():
                interrupts.deliver()
                waited = time.monotonic() - start
                if waited > self.timeout:
                    place = f"collective {self._envelopes.count} of its group"
                    raise self._error(
                        label, f"rank {self.ranks[self.rank]} waited {self.timeout:g} s in {place}. {advice}"
                    )
                os.sched_yield() if waited < SPIN_SECONDS else time.sleep(NAP_SECONDS)
        except BaseException as cause:
            self._fail(str(cause) or repr(cause))
            raise

    def give_up(self, label: str, message: str) -> DistError:
        """The error for a failure after which the group cannot be used."""
        self._fail(message)
        return self._error(label, message)

    def _gather(self, call: CollectiveCall, x: memoryview, out: memoryview) -> Rounds:
        enclosed = len(x) <= self._envelopes.room
        yield from self._agree(call, x if enclosed else b"")
        if enclosed:
            out[:] = b"".join(self._envelopes.contents(len(x)))
        elif len(out) <= MOST_MESSAGE_BYTES:
            yield self._handle.Iallgather(x, out)
        else:
            for rank in range(self.size):
                yield from self._spread(x, out[rank * len(x) : (rank + 1) * len(x)], rank)

    def _broadcast(self, call: CollectiveCall, x: memoryview, out: memoryview, root: int) -> Rounds:
        enclosed = len(x) <= self._envelopes.room
        yield from self._agree(call, x if enclosed else b"")
        if enclosed:
            out[:] = self._envelopes.contents(len(x))[root]
        else:
            yield from self._spread(x, out, root)

    def _spread(self, x: memoryview, out: memoryview, root: int) -> Rounds:
        if self.rank == root:
            out[:] = x
        for piece in _pieces(out):
            yield self._handle.Ibcast(piece, root)

    def _scatter_sum(self, call: CollectiveCall, x: memoryview, out: memoryview) -> Rounds:
        yield from self._agree(call)
        if len(x) <= MOST_MESSAGE_BYTES:
            yield self._handle.Ireduce_scatter_block(call.elements(x), call.elements(out), self._mpi.SUM)
            return
        for rank in range(self.size):
            for terms, totals in zip(_pieces(x[rank * len(out) : (rank + 1) * len(out)]), _pieces(out)):
                target = call.elements(totals) if rank == self.rank else None
                yield self._handle.Ireduce(call.elements(terms), target, self._mpi.SUM, rank)

    def _sum(self, call: CollectiveCall, x: memoryview, out: memoryview) -> Rounds:
        """Each element is added up by one rank, so all get the same bits, which MPI's all-reduce does not promise."""
        yield from self._agree(call)
        for terms, totals in zip(_pieces(x), _pieces(out)):
            yield from self._sum_piece(call.elements(terms), call.elements(totals))

    def _sum_piece(self, terms: Elements, totals: Elements) -> Rounds:
        starts = [totals.size * rank // self.size for rank in range(self.size + 1)]
        counts = [end - start for start, end in itertools.pairwise(starts)]
        share = totals[starts[self.rank] : starts[self.rank + 1]]
        yield self._handle.Ireduce_scatter(terms, share, counts, self._mpi.SUM)
        yield self._handle.Iallgatherv(self._mpi.IN_PLACE, [totals, counts])

    def _agree(self, call: CollectiveCall, contents: memoryview | bytes = b"") -> Rounds:
        """Check that all ranks make this call."""
        yield from self._exchange(call.label, head_of(call.text), contents)
        if any(self._envelopes.offers()):  # those whose offer failed come again
            self._envelopes.uncount()
            yield from self._exchange(call.label, head_of(call.text), contents)

    def _exchange(self, label: str, head: bytes, contents: memoryview | bytes = b"") -> Rounds:
        self._check_usable(label)
        yield self._post(label, head, contents)
        self._compare(label)

    def _run(self, label: str, rounds: Rounds) -> None:
        self._drain(label)
        try:
            for self._request in rounds:
                self.wait(label, self._request.Test, SKIPPED)
            self._request = None
        except DistError:  # after most disagreements the ranks are still in step
            raise
        except BaseException as cause:  # between two rounds, where the others have gone on
            self._fail(str(cause) or repr(cause))
            raise

    def _drain(self, label: str) -> None:
        """End what was started, even by a program that has failed since. A failure is kept for the next call."""
        if self._started.pending and self._failure is None:
            with contextlib.suppress(DistError):
                self.wait(label, self._started.is_done, SKIPPED)
        self._source = None

    def _check_usable(self, label: str) -> None:
        if self._failure is not None:
            raise self._error(label, f"the group cannot be used after an earlier failure: {self._failure}")
        if self._closed:
            raise self._error(label, "its process group has been destroyed")

    def _post(self, label: str, head: bytes, contents: memoryview | bytes = b"") -> Any:
        if (request := self._envelopes.post(head, contents)) is None:
            raise self.give_up(label, f"collective {self._envelopes.count} of its group was interrupted")
        return request

    def _compare(self, label: str) -> None:
        signatures = self._envelopes.signatures()
        if len(set(signatures)) == 1:
            return
        callers: dict[str, list[int]] = {}
        for rank, each in zip(self.ranks, signatures):
            callers.setdefault(each.decode().rstrip(), []).append(rank)
        calls = "".join(f"\n  rank {', '.join(map(str, ranks))}: {call}" for call, ranks in callers.items())
        message = f"the ranks disagree about collective {self._envelopes.count} of their group:{calls}"
        raise self.give_up(label, message) if FAREWELL in callers else self._error(label, message)

    def _fail(self, message: str) -> None:
        self._failure = self._failure or message
        self._envelopes.forbid_kernel()

    def _error(self, label: str, message: str) -> DistError:
        return error(DistError, label, message, self._source)


def _pieces(memory: memoryview) -> Iterator[memoryview]:
    """Consecutive parts that each fit into one message, and hold whole elements."""
    return (memory[start : start + MOST_MESSAGE_BYTES] for start in range(0, len(memory), MOST_MESSAGE_BYTES))


class Alone:
    """The communicator of a job of one process, which needs no MPI."""

    rank, size, ranks, timeout, uses_nccl = 0, 1, (0,), 0.0, False

    def all_gather(self, call: CollectiveCall, x: memoryview, out: memoryview, root: int = 0) -> None:
        out[:] = x

    broadcast = scatter_sum = all_sum = start_sum = all_gather

    def finish_sum(self, call: CollectiveCall, out: memoryview) -> None:
        pass

    def kernel_details(self, call: CollectiveCall) -> None:
        return None

    def close(self) -> None:
        pass

    def subgroup(self, label: str, ranks: tuple[int, ...], timeout: float) -> Alone:
        return Alone()
