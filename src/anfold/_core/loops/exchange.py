"""What the exchange kernel and the Python that takes over from it must agree on."""

import enum

HEAD_WORDS = 24  # of an envelope: the signature of the call, which the ranks compare
HEAD_BYTES = 8 * HEAD_WORDS
SPIN_SECONDS = 0.02  # ranks in step arrive within this; a longer wait leaves the core to others


class GroupWord(enum.IntEnum):
    """What the kernel and Python share. With POSTED, the kernel has left REQUEST to Python, or MPI's ERROR code."""

    IALLGATHER, TEST, COMMUNICATOR, BYTE, SENT, RECEIVED, ENVELOPE_BYTES, RANKS = range(8)
    FORBIDDEN, COUNT, POSTED, REQUEST, ERROR = range(8, 13)
