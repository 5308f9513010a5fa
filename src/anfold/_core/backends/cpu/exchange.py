"""Generates the kernel that gathers a small operand from all ranks, by calling MPI itself.

It handles only a call that goes well. For any other it fails its check, and Python takes the call over where it stands.
Its details are the address of the group's words, the operand's bytes, and the head of the envelope.

MPI's handles are `int` in some libraries and pointers in others. Either travels in a word.
"""

from anfold._core.backends.cpu.arguments import FAILED_CHECK, Arguments
from anfold._core.backends.cpu.builder import I8, I32, I64, POINTER, Module, Register, Variable
from anfold._core.backends.cpu.scheduler import nanoseconds
from anfold._core.communication.envelopes import HEAD_BYTES, HEAD_WORDS, SPIN_SECONDS, GroupWord

QUICK_POLLS = 16  # enough for the rank that comes last, whose time is everyone's
STATUS_WORDS = 8  # more than any library's MPI_Status


def generate_exchange(module: Module) -> None:
    arguments = Arguments(module, 2, 2 + HEAD_WORDS)
    function, group, length = arguments.function, arguments.detail(0).convert("inttoptr", POINTER), arguments.detail(1)
    arguments.bases[FAILED_CHECK] = arguments.first_check()
    with function.when((group[GroupWord.FORBIDDEN] | group[GroupWord.POSTED]).ne(0)):
        function.give()
    sent, received = group.pointer(GroupWord.SENT), group.pointer(GroupWord.RECEIVED)
    ranks, pitch = group[GroupWord.RANKS], group[GroupWord.ENVELOPE_BYTES]
    for word in range(HEAD_WORDS):
        sent[word] = arguments.detail(2 + word)
    function.call("memcpy", POINTER, sent.at(I8, HEAD_BYTES), arguments.address(0), length)
    group[GroupWord.POSTED], group[GroupWord.COUNT] = 1, group[GroupWord.COUNT] + 1
    envelope, request = (pitch, group[GroupWord.BYTE]), group.at(I64, GroupWord.REQUEST)
    _call(group, GroupWord.IALLGATHER, sent, *envelope, received, *envelope, group[GroupWord.COMMUNICATOR], request)
    _wait(group, request)
    with function.loop(0, ranks) as rank:
        difference = function.call("memcmp", I32, received.at(I8, rank * pitch), sent, HEAD_BYTES)
        with function.when(difference.ne(0)):
            function.give()
    with function.loop(0, ranks) as rank:
        contents = received.at(I8, rank * pitch + HEAD_BYTES)
        function.call("memcpy", POINTER, arguments.address(1).at(I8, rank * length), contents, length)
    group[GroupWord.POSTED] = arguments.bases[FAILED_CHECK] = 0


def _wait(group: Register, request: Register) -> None:
    function = group.function
    done, status, polls = function.reserve(I32), function.reserve(I64, STATUS_WORDS), Variable(function.word(0))
    deadline = nanoseconds(function) + int(SPIN_SECONDS * 1e9)
    with function.repeat() as again:
        _call(group, GroupWord.TEST, request, done, status)
        again.set(done.load(I32).eq(0))
        polls.set(polls.get() + 1)
        with function.when(again.get() & (polls.get() > QUICK_POLLS)):
            with function.when(nanoseconds(function) > deadline):
                function.give()
            function.call("sched_yield", I32)


def _call(group: Register, callee: GroupWord, *operands: Register) -> None:
    code = group.function.call(group.pointer(callee), I32, *operands)
    with group.function.when(code.ne(0)):
        group[GroupWord.ERROR] = code.convert("sext", I64)
        group.function.give()
