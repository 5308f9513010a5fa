"""Generates the native loop that runs a program's table of bands, and the workers that share its tasks.

A table is a header and its bands, a band is a header and its stages, and a stage is a header and its kernel's words.

The calling thread opens a job and starts on it at once. Each thread claims tasks from its own share through an atomic
counter, and then from the others' shares, so nobody waits for a thread that has not started.

A caller may also hand a table over, and leave. Worker 1 then runs it as thread 0, and a caller who comes back for the
result helps as thread 1. How far a table has run, and how far it may, is kept among the call's bases, so that it can be
stopped after any band and resumed.
"""

import contextlib
import enum
import time
from collections.abc import Iterator

from anfold._core.backends.cpu.arguments import (
    ARENA,
    END_OF_BANDS,
    FAILED_CHECK,
    FAILED_VALUE,
    NEXT_BAND,
    OFFSET,
    OPERAND_WORDS,
    SLAB,
    SLOT,
    Arguments,
)
from anfold._core.backends.cpu.builder import I1, I8, I32, I64, POINTER, VOID, Function, Module, Register, Variable
from anfold._core.backends.cpu.target import Processor

LINE = 16  # words; what threads write often lies this far apart, since processors fetch cache lines in pairs
SPINS = 150_000  # a few milliseconds, which is longer than the Python of most steps takes
# An idle worker offers its core often, so that on a busy machine it is seldom stopped while it holds a task. The caller
# does so only when a worker has clearly been stopped, since it may not get its core back for milliseconds.
WORKER_SPINS_PER_YIELD = 256
CALLER_SPINS_PER_YIELD = 32_768
FULL_BARRIER = 15  # the only operand that Arm defines for `isb`


class TableWord(enum.IntEnum):
    WORDS, POOL, RUN, HEADER = range(4)


class BandWord(enum.IntEnum):
    WORDS, STAGES, TASKS, THREADS, UNITS, GRAIN, COLUMN_TASKS, COLUMN_GRAIN, PRIVATE_BYTES, TIMED, HEADER = range(11)


class StageWord(enum.IntEnum):
    """A unit is ROW_STEP rows and COLUMN_STEP columns; a step of zero stands for all of them."""

    WORDS, KERNEL, ROW_STEP, ROWS, COLUMN_STEP, COLUMNS, NANOSECONDS, HEADER = range(8)


class PoolWord(enum.IntEnum):
    STATE, BAND, BASES, HANDOVER, HANDED_TABLE, HANDED_BASES, HELPING = range(7)
    BUSY, SLEEPERS = range(LINE, LINE + 2)
    MUTEX, CONDITION, COUNTERS = range(2 * LINE, 5 * LINE, LINE)  # the first two are POSIX objects, for sleeping


# STATE has the job's number, a bit that says whether workers may still join, and how many are in it.
JOB, OPEN = 1 << 32, 1 << 31
MEMBERS = OPEN - 1
DONE, OFFERED, TAKEN = range(3)  # the values of HANDOVER


def generate_scheduler(module: Module, processor: Processor) -> None:
    _task(module.function("task", VOID, [POINTER, POINTER, POINTER, I64, I64]))
    _claim(module.function("claim", VOID, [POINTER, POINTER, I64]))
    _share(module.function("share", VOID, [POINTER] * 4), processor)
    _resume(module.function("resume", VOID, [POINTER] * 3))
    _run(module.function("run", VOID, [POINTER] * 3))
    _join(module.function("join", I1, [POINTER, POINTER, I64, POINTER]))
    _hand_over(module.function("hand_over", VOID, [POINTER, POINTER, I64]))
    _finish(module.function("finish", VOID, [POINTER] * 3), processor)
    _work(module.function("work", VOID, [POINTER, POINTER, I64]), processor)


def nanoseconds(function: Function) -> Register:
    now = function.reserve(I64, 2)
    function.call("clock_gettime", I32, function.constant(I32, time.CLOCK_MONOTONIC), now)
    return now[0] * 10**9 + now[1]


def _task(function: Function) -> None:
    band, bases, scratch, number, thread = function.parameters
    unit = number // band[BandWord.COLUMN_TASKS] * band[BandWord.GRAIN]
    unit_end = (unit + band[BandWord.GRAIN]).at_most(band[BandWord.UNITS])
    column = number % band[BandWord.COLUMN_TASKS] * band[BandWord.COLUMN_GRAIN]
    cursor = Variable(band.at(I64, BandWord.HEADER))
    with function.loop(0, band[BandWord.STAGES], at_least_once=True):
        stage = cursor.get()
        rows, columns = stage[StageWord.ROW_STEP], stage[StageWord.COLUMN_STEP]
        column_end = (column + band[BandWord.COLUMN_GRAIN]).at_most(stage[StageWord.COLUMNS])
        _clock(band, stage, "sub")
        function.call(
            stage.pointer(StageWord.KERNEL),
            VOID,
            *(stage.at(I64, StageWord.HEADER), bases, scratch),
            *(unit * rows, rows.ne(0).select(unit_end * rows, stage[StageWord.ROWS])),
            *(unit * columns + column, columns.ne(0).select(unit_end * columns, column_end)),
            *(thread * band[BandWord.PRIVATE_BYTES], unit),
        )
        _clock(band, stage, "add")
        cursor.set(stage.at(I64, stage[StageWord.WORDS]))


def _clock(band: Register, stage: Register, operation: str) -> None:
    function = band.function
    with function.when(band[BandWord.TIMED].ne(0)):
        stage.at(I64, StageWord.NANOSECONDS).update_atomic(operation, nanoseconds(function))


def _claim(function: Function) -> None:
    pool, scratch, thread = function.parameters
    band, bases = pool.pointer(PoolWord.BAND), pool.pointer(PoolWord.BASES)
    threads, tasks = band[BandWord.THREADS], band[BandWord.TASKS]
    with function.when(thread < threads), function.loop(0, threads) as step, function.repeat() as again:
        owner = (thread + step) % threads
        number = pool.at(I64, owner * LINE + PoolWord.COUNTERS).update_atomic("add", 1)
        again.set(number < (owner + 1) * tasks // threads)
        with function.when(again.get()):
            function.call("task", VOID, band, bases, scratch, number, thread)


def _pause(function: Function, spins: Variable, per_yield: int, processor: Processor) -> None:
    spins.set(spins.get() + 1)
    if processor.is_x86:
        function.call("llvm.x86.sse2.pause", VOID)
    elif processor.is_arm:  # `yield` takes no time on most cores, so spin loops wait with an instruction barrier
        function.call("llvm.aarch64.isb", VOID, function.constant(I32, FULL_BARRIER))
    with function.when((spins.get() % per_yield).eq(0)):
        function.call("sched_yield", I32)


@contextlib.contextmanager
def _locked(pool: Register) -> Iterator[Register]:
    mutex = pool.at(I64, PoolWord.MUTEX)
    pool.function.call("pthread_mutex_lock", I32, mutex)
    yield mutex
    pool.function.call("pthread_mutex_unlock", I32, mutex)


def _wake(pool: Register) -> None:
    """A worker that is just falling asleep may miss this, so no work may depend on it."""
    sleepers = pool.at(I64, PoolWord.SLEEPERS)
    with pool.function.when(sleepers.load_atomic().ne(0)), _locked(pool):
        sleepers.update_atomic("xchg", 0)
        pool.function.call("pthread_cond_broadcast", I32, pool.at(I64, PoolWord.CONDITION))


def _share(function: Function, processor: Processor) -> None:
    pool, band, bases, scratch = function.parameters
    state, threads = pool.at(I64, PoolWord.STATE), band[BandWord.THREADS]
    pool.at(I64, PoolWord.BAND).store(band)
    pool.at(I64, PoolWord.BASES).store(bases)
    with function.loop(0, threads) as owner:
        pool[owner * LINE + PoolWord.COUNTERS] = owner * band[BandWord.TASKS] // threads
    state.update_atomic("add", JOB + OPEN)
    _wake(pool)
    function.call("claim", VOID, pool, scratch, 0)
    state.update_atomic("sub", OPEN)
    spins = Variable(function.word(0))
    with function.repeat() as again:
        again.set((state.load_atomic() & MEMBERS).ne(0))
        with function.when(again.get()):
            _pause(function, spins, CALLER_SPINS_PER_YIELD, processor)


def _run(function: Function) -> None:
    table, bases, _ = function.parameters
    bases[NEXT_BAND], bases[END_OF_BANDS] = TableWord.HEADER, table[TableWord.WORDS]
    function.call("resume", VOID, *function.parameters)


def _resume(function: Function) -> None:
    """A caller that finds the pool busy with another caller's job does all the tasks itself."""
    table, bases, scratch = function.parameters
    pool = table.pointer(TableWord.POOL)
    with function.repeat():
        with function.when((bases[NEXT_BAND] >= bases.at(I64, END_OF_BANDS).load_atomic()) | bases[FAILED_CHECK].ne(0)):
            function.give()
        band, busy = table.at(I64, bases[NEXT_BAND]), pool.at(I64, PoolWord.BUSY)
        shared = Variable(band[BandWord.THREADS] > 1)
        with function.when(shared.get()):
            shared.set(busy.replace_atomic(0, 1))
        for together in function.either(shared.get()):
            if together:
                function.call("share", VOID, pool, band, bases, scratch)
                busy.update_atomic("xchg", 0)
            else:
                with function.loop(0, band[BandWord.TASKS]) as number:
                    function.call("task", VOID, band, bases, scratch, number, 0)
        bases[NEXT_BAND] = bases[NEXT_BAND] + band[BandWord.WORDS]


def _join(function: Function) -> None:
    """Take part in the open job, if it is newer than the one at `last_job`, and say whether there was one."""
    pool, scratch, thread, last_job = function.parameters
    state = pool.at(I64, PoolWord.STATE)
    seen = state.load_atomic()
    fresh = (seen & OPEN).ne(0) & (seen & -JOB).ne(last_job[0])
    with function.when(fresh), function.when(state.replace_atomic(seen, seen + 1)):
        function.call("claim", VOID, pool, scratch, thread)
        state.update_atomic("sub", 1)
        last_job[0] = seen & -JOB
    function.give(fresh)


def _hand_over(function: Function) -> None:
    """Or let the table that is still being run go further."""
    table, bases, end = function.parameters
    pool = table.pointer(TableWord.POOL)
    bases.at(I64, END_OF_BANDS).update_atomic("xchg", end)
    with function.when(pool.at(I64, PoolWord.HANDOVER).load_atomic().eq(DONE)):
        pool.at(I64, PoolWord.HANDED_TABLE).store(table)
        pool.at(I64, PoolWord.HANDED_BASES).store(bases)
        pool.at(I64, PoolWord.HANDOVER).update_atomic("xchg", OFFERED)
        _wake(pool)


@contextlib.contextmanager
def _having_run_offer(pool: Register, scratch: Register) -> Iterator[None]:
    function, handover = pool.function, pool.at(I64, PoolWord.HANDOVER)
    with function.when(handover.load_atomic().eq(OFFERED)), function.when(handover.replace_atomic(OFFERED, TAKEN)):
        function.call("resume", VOID, *map(pool.pointer, (PoolWord.HANDED_TABLE, PoolWord.HANDED_BASES)), scratch)
        handover.update_atomic("xchg", DONE)
        yield


def _finish(function: Function, processor: Processor) -> None:
    pool, scratch, _ = function.parameters
    with _having_run_offer(pool, scratch):
        function.give()
    helping, last_job, spins = pool.at(I64, PoolWord.HELPING), Variable(function.word(0)), Variable(function.word(0))
    helping.update_atomic("xchg", 1)
    with function.repeat() as again:
        again.set(pool.at(I64, PoolWord.HANDOVER).load_atomic().ne(DONE))
        with function.when(again.get()), function.when(~function.call("join", I1, pool, scratch, 1, last_job.slot)):
            _pause(function, spins, WORKER_SPINS_PER_YIELD, processor)
    helping.update_atomic("xchg", 0)


def _work(function: Function, processor: Processor) -> None:
    """A worker's life: join each new job, and after spinning in vain, sleep until the next one opens."""
    pool, scratch, thread = function.parameters
    last_job, spins = Variable(function.word(0)), Variable(function.word(0))
    with function.repeat():
        with function.when(thread.eq(1)), _having_run_offer(pool, scratch):
            with function.repeat() as again:  # there must never be two threads 1
                again.set(pool.at(I64, PoolWord.HELPING).load_atomic().ne(0))
                _pause(function, spins, WORKER_SPINS_PER_YIELD, processor)
            spins.set(function.word(0))
        for joined in function.either(function.call("join", I1, pool, scratch, thread, last_job.slot)):
            if joined:
                spins.set(function.word(0))
            else:
                _pause(function, spins, WORKER_SPINS_PER_YIELD, processor)
        with function.when(spins.get() > SPINS):
            with _locked(pool) as mutex:
                pool.at(I64, PoolWord.SLEEPERS).update_atomic("add", 1)
                function.call("pthread_cond_wait", I32, pool.at(I64, PoolWord.CONDITION), mutex)
            spins.set(function.word(0))


def generate_branch(module: Module) -> None:
    """The kernel of a conditional, whose operands are the condition, an arena, and the buffers of a branch.

    Its words are the count of operands, each side's table with the number of checks before its own, and the operands.
    """
    arguments = Arguments(module, 0, 0)
    function, words, bases = arguments.function, arguments.words, arguments.bases
    inner = function.reserve(I64, words[0] + (ARENA - 1))
    with function.loop(0, words[0]) as number:
        operand = words.at(I64, number * OPERAND_WORDS + 5)
        inner[number + (ARENA - 1)] = bases[operand[SLOT]] + operand[OFFSET]
    side = words.at(I64, inner.pointer(ARENA - 1).load(I8).ne(0).select(1, 3))
    table = side.pointer(0)
    inner[FAILED_CHECK] = 0
    function.call(table.pointer(TableWord.RUN), VOID, table, inner, arguments.scratch)
    with function.when(inner[FAILED_CHECK].ne(0)):
        bases[FAILED_CHECK], bases[FAILED_VALUE] = inner[FAILED_CHECK] + side[1], inner[FAILED_VALUE]


def generate_repeat(module: Module) -> None:
    """The kernel of a loop, which takes each of its blocks through all steps. A step has no checks.

    Its words are the count of operands, the step's table, one that is not used, and the launch's own words, whose
    details are the sizes of the operands' elements.
    """
    arguments = Arguments(module, 0, 0)
    function, words, (thread_offset, unit) = arguments.function, arguments.words, arguments.function.parameters[7:]
    count, table, operands = words[0], words.pointer(1), words.at(I64, 3)
    itemsizes = operands.at(I64, count * OPERAND_WORDS + 1)
    blocks = itemsizes.at(I64, count)
    steps = blocks.at(I64, count + 1)
    inner = function.reserve(I64, count + ARENA)
    inner[FAILED_CHECK] = 0
    with function.loop(arguments.row, arguments.row_end) as block:
        with function.loop(0, count) as number:
            operand = operands.at(I64, number * OPERAND_WORDS)
            private = operand[SLAB].ne(0).select(thread_offset - unit * operand[SLAB], 0)
            start = arguments.bases[operand[SLOT]] + operand[OFFSET] + private
            inner[number + ARENA] = start + block * blocks[number + 1] * itemsizes[number]
        with function.loop(0, steps[0]):
            function.call(table.pointer(TableWord.RUN), VOID, table, inner, arguments.scratch)
            with function.loop(0, count) as number:
                inner[number + ARENA] = inner[number + ARENA] + steps[number + 1] * itemsizes[number]
