"""Collectives over MPI, checked and with a time limit.

Every collective begins with the exchange of an envelope of fixed size, which holds the call's signature and, if they
fit, its elements. MPI never sees a call on whose sizes the ranks disagree, and a small one takes a single round.
A byte after the signature says whether the rank offers to leave the elements on its GPU, which takes all offers.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from anfold._core.backends.mpi_progress import Progress, Rounds
from anfold._core.ops.collectives import Call
from anfold._core.support import interrupts
from anfold._core.support.errors import Source, error, user_line

SIGNATURE_BYTES = 191
HEAD_BYTES = SIGNATURE_BYTES + 1
MOST_ENCLOSED_BYTES = 4096  # sending this much more costs less than a second round
MOST_ENVELOPES_BYTES = 64 << 10  # what a rank receives in all, however large the group
QUICK_POLLS = 16  # enough for the rank that comes last, whose time is everyone's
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
        self._sent = memoryview(bytearray(HEAD_BYTES + self._room))
        self._received = memoryview(bytearray(self.size * len(self._sent)))
        envelopes = [self._received[start:] for start in range(0, len(self._received), len(self._sent))]
        self._heads = [envelope[:HEAD_BYTES] for envelope in envelopes]
        self._contents = [envelope[HEAD_BYTES:] for envelope in envelopes]
        self._count = 0
        self._request: Any = None  # keeps the buffers of a call that was given up, to which MPI may still write
        self._closed = False
        self._children: list[MpiCommunicator] = []
        self._started = Progress(NAP_SECONDS)
        self._source: Source | None = None  # the line that the errors of a started sum point at

    def all_gather(self, call: Call, x: memoryview, out: memoryview) -> None:
        if self._enclose(call, x):
            length = len(x)
            for rank, contents in enumerate(self._contents):
                out[rank * length : (rank + 1) * length] = contents[:length]
        else:
            self._wait(call.label, self._handle.Iallgather(x, out))

    def broadcast(self, call: Call, x: memoryview, out: memoryview, root: int) -> None:
        if self._enclose(call, x):
            out[:] = self._contents[root][: len(x)]
            return
        if self.rank == root:
            out[:] = x
        self._wait(call.label, self._handle.Ibcast(out, root))

    def scatter_sum(self, call: Call, x: memoryview, out: memoryview) -> None:
        self._run(call.label, self._agree(call.label, call.text))
        self._wait(call.label, self._handle.Ireduce_scatter_block(call.elements(x), call.elements(out), self._mpi.SUM))

    def all_sum(self, call: Call, x: memoryview, out: memoryview) -> None:
        self._run(call.label, self._sum(call, x, out))

    def start_sum(self, call: Call, x: memoryview, out: memoryview) -> None:
        self._check_usable(call.label)
        self._source = user_line()
        self._started.start(self._mpi.buffer(out).address, self._sum(call, x, out))

    def finish_sum(self, call: Call, out: memoryview) -> None:
        self.wait(call.label, functools.partial(self._started.is_done, self._mpi.buffer(out).address), SKIPPED)

    def offer_gpu(self, call: Call) -> bool:
        """Whether all ranks make this call on their GPUs. If not, it is still to be made through host memory.

        No offer is made for elements that fit into the envelope, which must travel anyway.
        """
        if not self.uses_nccl or call.type.nbytes <= self._room:
            return False
        self._drain(call.label)
        self._check_usable(call.label)
        self._wait(call.label, self._post(_head(call.text, offers=True)))
        self._compare(call.label, call.text)
        taken = all(head[-1] for head in self._heads)
        self._count -= not taken
        return taken

    def _sum(self, call: Call, x: memoryview, out: memoryview) -> Rounds:
        """Each element is added up by one rank, so all get the same bits, which MPI's all-reduce does not promise."""
        yield from self._agree(call.label, call.text)
        totals = call.elements(out)
        starts = [totals.size * rank // self.size for rank in range(self.size + 1)]
        counts = [end - start for start, end in itertools.pairwise(starts)]
        share = totals[starts[self.rank] : starts[self.rank + 1]]
        yield self._handle.Ireduce_scatter(call.elements(x), share, counts, self._mpi.SUM)
        yield self._handle.Iallgatherv(self._mpi.IN_PLACE, [totals, counts])

    def _drain(self, label: str) -> None:
        """End what was started, even by a program that has failed since. A failure is kept for the next call."""
        if self._started.pending and self._failure is None:
            with contextlib.suppress(DistError):
                self.wait(label, self._started.is_done, SKIPPED)
        self._source = None

    def subgroup(self, label: str, ranks: tuple[int, ...], timeout: float) -> MpiCommunicator | None:
        """A communicator for those of the members that are in `ranks`. All members call this."""
        self._run(label, self._agree(label, label))  # so all have arrived, and the blocking call cannot hang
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
        self._drain("destroy_process_group")
        self._started.close()
        if not self._closed and self._failure is None:
            self._request = self._post(_head(FAREWELL))
        self._closed = True

    def is_closed_by_all(self) -> bool:
        """After `close`: whether all others have closed it and its subgroups too. Raises if one never will."""
        if self._failure is not None:
            raise DistError(self._failure)
        if done := bool(self._request.Test()):
            self._compare("exit", FAREWELL)
            if self.link is not None:  # only now is it certain that no rank waits for what this one has sent
                self.link.close()
        return all([done, *[child.is_closed_by_all() for child in self._children]])

    def _enclose(self, call: Call, x: memoryview) -> bool:
        """Agree on the call, and say whether `x` was small enough to travel in the envelope."""
        fits = len(x) <= self._room
        self._run(call.label, self._agree(call.label, call.text, x if fits else b""))
        return fits

    def _run(self, label: str, rounds: Rounds) -> None:
        self._drain(label)
        for request in rounds:
            self._wait(label, request)

    def _agree(self, label: str, text: str, contents: memoryview | bytes = b"") -> Rounds:
        """Check that all ranks make the call that `text` describes."""
        self._check_usable(label)
        self._sent[HEAD_BYTES : HEAD_BYTES + len(contents)] = contents
        yield self._post(head := _head(text))
        while b"".join(self._heads) != head * self.size:
            self._compare(label, text)
            self._count -= 1  # only the offers differ, and those whose offer failed come again
            yield self._post(head)

    def _check_usable(self, label: str) -> None:
        if self._failure is not None:
            raise self._error(label, f"the group cannot be used after an earlier failure: {self._failure}")
        if self._closed:
            raise self._error(label, "its process group has been destroyed")

    def _post(self, head: bytes) -> Any:
        self._count += 1
        self._sent[:HEAD_BYTES] = head
        return self._handle.Iallgather(self._sent, self._received)

    def _compare(self, label: str, text: str) -> None:
        signatures = [bytes(head[:-1]) for head in self._heads]
        if set(signatures) == {_head(text)[:-1]}:
            return
        callers: dict[str, list[int]] = {}
        for rank, each in zip(self.ranks, signatures):
            callers.setdefault(each.decode().rstrip(), []).append(rank)
        calls = "".join(f"\n  rank {', '.join(map(str, ranks))}: {call}" for call, ranks in callers.items())
        failure = self._error(label, f"the ranks disagree about collective {self._count} of their group:{calls}")
        if FAREWELL in callers:
            self._failure = str(failure)
        raise failure

    def _wait(self, label: str, request: Any) -> None:
        self._request = request
        self.wait(label, request.Test, SKIPPED)
        self._request = None

    def wait(self, label: str, is_done: Callable[[], bool], advice: str) -> None:
        """Poll until the time limit. Whatever ends the wait early leaves the ranks out of step for good."""
        try:
            for _ in range(QUICK_POLLS):
                if is_done():
                    return
            start = time.monotonic()
            while not is_done():
                interrupts.deliver()
                waited = time.monotonic() - start
                if waited > self.timeout:
                    place = f"collective {self._count} of its group"
                    raise self._error(
                        label, f"rank {self.ranks[self.rank]} waited {self.timeout:g} s in {place}. {advice}"
                    )
                os.sched_yield() if waited < SPIN_SECONDS else time.sleep(NAP_SECONDS)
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
def _head(text: str, offers: bool = False) -> bytes:
    signature = text.encode("ascii", "replace")
    if len(signature) > SIGNATURE_BYTES:
        digest = b"... #" + hashlib.blake2b(signature, digest_size=8).hexdigest().encode()
        signature = signature[: SIGNATURE_BYTES - len(digest)] + digest
    return signature.ljust(SIGNATURE_BYTES) + bytes([offers])


class Alone:
    """The communicator of a job of one process, which needs no MPI."""

    rank, size, ranks, timeout, uses_nccl = 0, 1, (0,), 0.0, False

    def all_gather(self, call: Call, x: memoryview, out: memoryview, root: int = 0) -> None:
        out[:] = x

    broadcast = scatter_sum = all_sum = start_sum = all_gather

    def finish_sum(self, call: Call, out: memoryview) -> None:
        pass

    def close(self) -> None:
        pass

    def subgroup(self, label: str, ranks: tuple[int, ...], timeout: float) -> Alone:
        return Alone()
