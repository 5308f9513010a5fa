"""The envelopes with whose exchange every collective begins.

An envelope has a fixed size. Its head is the call's signature, and a byte that says whether the rank offers to leave
the elements on its GPU. The elements follow if they fit. So MPI never sees a call on whose sizes the ranks disagree,
and a small one takes a single round.
"""

import array
import ctypes
import enum
import functools
import hashlib
from typing import Any

HEAD_WORDS = 24  # of an envelope: the signature of the call, which the ranks compare
HEAD_BYTES = 8 * HEAD_WORDS
SIGNATURE_BYTES = HEAD_BYTES - 1
MOST_ENCLOSED_BYTES = 4096  # sending this much more costs less than a second round
MOST_ENVELOPES_BYTES = 64 << 10  # what a rank receives in all, however large the group
SPIN_SECONDS = 0.02  # ranks in step arrive within this; a longer wait leaves the core to others


class GroupWord(enum.IntEnum):
    """The words that Python shares with a backend's kernel, if that sends envelopes itself.

    While POSTED is set, the kernel has left its REQUEST for Python to finish, or else MPI's ERROR code.
    """

    IALLGATHER, TEST, COMMUNICATOR, BYTE, SENT, RECEIVED, ENVELOPE_BYTES, RANKS = range(8)
    FORBIDDEN, COUNT, POSTED, REQUEST, ERROR = range(8, 13)


class Envelopes:
    """Those of one communicator. Python and the exchange kernel take turns to send them."""

    def __init__(self, mpi: Any, handle: Any) -> None:
        self._mpi, self._handle, ranks = mpi, handle, handle.Get_size()
        self.room: int = min(MOST_ENCLOSED_BYTES, MOST_ENVELOPES_BYTES // ranks)
        pitch = HEAD_BYTES + self.room
        self._sent, self._received = memoryview(bytearray(pitch)), memoryview(bytearray(ranks * pitch))
        self._each = [self._received[start : start + pitch] for start in range(0, ranks * pitch, pitch)]
        functions = [_address_of(name, mpi.__file__) for name in ("MPI_Iallgather", "MPI_Test")]
        buffers = [mpi.buffer(each).address for each in (self._sent, self._received)]
        fixed = *functions, handle.handle, mpi.BYTE.handle, *buffers, pitch, ranks
        self._words = (ctypes.c_uint64 * len(GroupWord))(*fixed)

    @property
    def count(self) -> int:
        """How many collectives have begun."""
        return int(self._words[GroupWord.COUNT])

    def uncount(self) -> None:
        """The last exchange is to be repeated."""
        self._words[GroupWord.COUNT] -= 1

    def signatures(self) -> list[bytes]:
        return [bytes(envelope[:SIGNATURE_BYTES]) for envelope in self._each]

    def offers(self) -> list[int]:
        return [envelope[SIGNATURE_BYTES] for envelope in self._each]

    def contents(self, nbytes: int) -> list[memoryview]:
        return [envelope[HEAD_BYTES : HEAD_BYTES + nbytes] for envelope in self._each]

    def forbid_kernel(self) -> None:
        """From now on it leaves every call to Python."""
        self._words[GroupWord.FORBIDDEN] = 1

    def kernel_details(self, head: bytes, nbytes: int) -> tuple[int, ...] | None:
        """None if the elements do not fit, or if mpi4py has its MPI built in, where nobody else can call it."""
        if nbytes > self.room or not (self._words[GroupWord.IALLGATHER] and self._words[GroupWord.TEST]):
            return None
        return ctypes.addressof(self._words), nbytes, *array.array("q", head)

    def post(self, head: bytes, contents: memoryview | bytes = b"") -> Any:
        """The request that exchanges this envelope, which the kernel may have made already.

        None if the kernel has sent another, in a call that was interrupted before Python could take it over.
        """
        words, envelope = self._words, head + contents
        if not words[GroupWord.POSTED]:
            words[GroupWord.COUNT] += 1
            self._sent[: len(envelope)] = envelope
            return self._handle.Iallgather(self._sent, self._received)
        if words[GroupWord.ERROR]:
            raise self._mpi.Exception(words[GroupWord.ERROR])
        if self._sent[: len(envelope)] != envelope:
            return None
        words[GroupWord.POSTED] = 0
        return self._mpi.Request.fromhandle(words[GroupWord.REQUEST])


@functools.lru_cache(maxsize=4096)
def head_of(text: str, offers: bool = False) -> bytes:
    signature = text.encode("ascii", "replace")
    if len(signature) > SIGNATURE_BYTES:
        digest = b"... #" + hashlib.blake2b(signature, digest_size=8).hexdigest().encode()
        signature = signature[: SIGNATURE_BYTES - len(digest)] + digest
    return signature.ljust(SIGNATURE_BYTES) + bytes([offers])


@functools.cache
def _address_of(function: str, extension: str) -> int:
    """Where mpi4py's `extension` finds it: in a library that was preloaded, or else in one of its own."""
    for library in (ctypes.CDLL(None), ctypes.CDLL(extension)):
        if hasattr(library, function):
            return ctypes.cast(library[function], ctypes.c_void_p).value or 0
    return 0
