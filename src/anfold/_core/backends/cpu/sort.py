"""Generates a stable radix sort of each row, which orders only as much as the wanted ranks need.

Each element becomes a record of its place and a signed integer key that compares as the element does. Records are
dealt into buckets by the highest bits in which their keys differ, and only buckets that hold a wanted rank are ordered
further. So sorting, the top few and a median all take time in proportion to the length.
"""

from typing import NamedTuple

from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import I1, I64, POINTER, VOID, Function, Module, Register, Type, Variable
from anfold._core.ir.dtypes import bool_, encode
from anfold._core.loops.kernels import Sort

KEYS, ORDER, SCRATCH = range(3)
DIGIT_BITS = 11  # at most; the cache lines that this many buckets are filled through stay in the second cache
FEW = 24  # records, which insertion orders faster than buckets do
BLOCK = 16  # elements that are compared at once with the worst key that can still be wanted
LEAST_CANDIDATES, CANDIDATES_PER_RANK = 64, 4  # records that gather before those beyond the wanted ranks are dropped


class Span(NamedTuple):
    """The parameters of `order`. `length` records lie at `here`, and end at `home`, which is `here` or `spare`."""

    here: Register
    spare: Register
    home: Register
    counts: Register  # memory for the buckets of this call and those within it
    length: Register
    first_wanted: Register
    end_wanted: Register


def generate_sort(module: Module, kernel: Sort) -> None:
    sorter = Sorter(kernel)
    sorter.add_functions(module)
    sorter.rows(Arguments(module, 3, 2))


def bit_length(word: Register) -> Register:
    return 64 - word.function.call("llvm.ctlz.i64", I64, word, word.function.constant(I1, 0))


class Sorter:
    def __init__(self, kernel: Sort) -> None:
        self.kernel = kernel
        self.element, self.record = Type(f"i{8 * kernel.dtype.itemsize}"), I64.times(kernel.record_words)

    def add_functions(self, module: Module) -> None:
        self.insert(module.function("insert", VOID, [POINTER, POINTER, I64, I64]))
        self.order(module.function("order", VOID, [*[POINTER] * 4, *[I64] * 3]))

    def keys(self, bits: Register) -> Register:
        """Zeros of both signs get one key, and every NaN the one above infinity's."""
        dtype = self.kernel.dtype
        key = bits.ne(0) if dtype is bool_ else bits
        if dtype.is_floating_point:
            infinity = int.from_bytes(encode(float("inf"), dtype), "little")
            size = bits & ((1 << bits.type.bits - 1) - 1)
            key = (size > infinity).select(infinity + 1, (bits < 0).select(-size, size))
        key = key.convert("sext" if dtype.is_signed else "zext", I64)
        return ~key if self.kernel.descending else key

    def new_record(self, key: Register, place: Register) -> Register:
        return key << 32 | place if self.record.lanes == 1 else key.spread(2).with_lane(1, place)

    def key_of(self, record: Register) -> Register:
        return record >> 32 if self.record.lanes == 1 else record.lane(0)

    def place_of(self, record: Register) -> Register:
        return record & 0xFFFFFFFF if self.record.lanes == 1 else record.lane(1)

    def at(self, records: Register, index: Register) -> Register:
        return records.at(I64, index * self.record.lanes)

    def load(self, records: Register, index: Register) -> Register:
        return self.at(records, index).load(self.record)

    def rows(self, arguments: Arguments) -> None:
        function, length, first, count = arguments.function, arguments.extent(1), *map(arguments.detail, range(2))
        end = first + count
        records = self.at(arguments.address(SCRATCH), arguments.row * length * 2)  # the task's rows share the first's
        span = Span(records, self.at(records, length), records, arguments.scratch, length, first, end)
        with function.loop(arguments.row, arguments.row_end) as row:
            found = self.candidates(arguments.address(KEYS).at(self.element, row * length), span)
            function.call("order", VOID, *span._replace(length=found))
            result = arguments.address(ORDER).at(I64, row * count)
            with function.loop(0, count) as rank:
                result[rank] = self.place_of(self.load(records, first + rank))

    def candidates(self, row: Register, span: Span) -> Register:
        """Write the records of those elements that can have a wanted rank, and count them."""
        function, end = row.function, span.end_wanted
        found, worst = Variable(function.word(0)), Variable(function.word(2**63 - 1))
        room = (end * CANDIDATES_PER_RANK).at_least(LEAST_CANDIDATES)
        with function.loop(0, span.length, BLOCK) as start:
            stop, promising = (start + BLOCK).at_most(span.length), Variable(function.constant(I1, 1))
            with function.when((found.get() >= end) & (start + BLOCK <= span.length)):
                promising.set(
                    (self.keys(row.at(self.element, start).load(self.element.times(BLOCK))) < worst.get()).any()
                )
            with function.when(promising.get()):
                with function.loop(start, stop, at_least_once=True) as place:
                    key = self.keys(row.at(self.element, place).load(self.element))
                    self.at(span.here, found.get()).store(self.new_record(key, place))
                    found.set(found.get() + (key <= worst.get()).convert("zext", I64))
                with function.when(found.get() >= room):
                    function.call("order", VOID, *span._replace(length=found.get(), first_wanted=function.word(0)))
                    found.set(end)
                    worst.set(self.key_of(self.load(span.here, end - 1)))
        return found.get()

    def insert(self, function: Function) -> None:
        """Insertion sort of a range of records, from one side into the same range of that side or the other."""
        source, target, first, end = function.parameters
        with function.loop(first, end) as index:
            record, hole = self.load(source, index), Variable(index)
            with function.when(index > first), function.repeat() as again:
                before = self.load(target, hole.get() - 1)
                again.set(self.key_of(before) > self.key_of(record))
                with function.when(again.get()):
                    self.at(target, hole.get()).store(before)
                    hole.set(hole.get() - 1)
                    again.set(hole.get() > first)
            self.at(target, hole.get()).store(record)

    def order(self, function: Function) -> None:
        """Calls itself at most 13 deep, since each call takes five bits or more off the range of the keys."""
        span = Span(*function.parameters)
        least, spread = self.key_range(span)
        with function.when((span.length <= FEW) | spread.eq(0)):
            function.call("insert", VOID, span.here, span.home, 0, span.length)
            function.give()
        shift = (bit_length(spread) - (bit_length(span.length) + 1).at_most(DIGIT_BITS)).at_least(0)
        buckets = spread.shift_down(shift) + 1
        self.deal(span, least, shift, buckets)

        def insert(first: Register, end: Register) -> None:
            with function.when((first < span.end_wanted) & (end > span.first_wanted)):
                function.call("insert", VOID, span.spare, span.home, first, end)

        # One insertion sort serves all the small buckets between two large ones.
        start, done = Variable(function.word(0)), Variable(function.word(0))
        with function.loop(0, buckets, at_least_once=True) as bucket:
            first, end = start.get(), span.counts[bucket]
            with function.when(end - first > FEW):
                insert(done.get(), first)
                done.set(end)
                with function.when((first < span.end_wanted) & (end > span.first_wanted)):
                    sides = [self.at(side, first) for side in (span.spare, span.here, span.home)]
                    wanted = (span.first_wanted - first, span.end_wanted - first)
                    function.call("order", VOID, *sides, span.counts.at(I64, buckets), end - first, *wanted)
            start.set(end)
        insert(done.get(), span.length)

    def key_range(self, span: Span) -> tuple[Register, Register]:
        """The least key, and by how much the greatest exceeds it, without a sign."""
        function = span.here.function
        least, greatest = Variable(function.word(2**63 - 1)), Variable(function.word(-(2**63)))
        with function.loop(0, span.length) as index:
            key = self.key_of(self.load(span.here, index))
            least.set(least.get().intrinsic("smin", key))
            greatest.set(greatest.get().intrinsic("smax", key))
        return least.get(), greatest.get() - least.get()

    def deal(self, span: Span, least: Register, shift: Register, buckets: Register) -> None:
        """Move the records to their buckets on the spare side, in order. Leaves the end of each bucket in `counts`."""
        function, counts = span.here.function, span.counts

        def next_slot(record: Register) -> Register:
            bucket = (self.key_of(record) - least).shift_down(shift)
            slot = counts[bucket]
            counts[bucket] = slot + 1
            return slot

        with function.loop(0, buckets, at_least_once=True) as bucket:
            counts[bucket] = 0
        with function.loop(0, span.length, at_least_once=True) as index:
            next_slot(self.load(span.here, index))
        total = Variable(function.word(0))
        with function.loop(0, buckets, at_least_once=True) as bucket:
            size, counts[bucket] = counts[bucket], total.get()
            total.set(total.get() + size)
        with function.loop(0, span.length, at_least_once=True) as index:
            record = self.load(span.here, index)
            self.at(span.spare, next_slot(record)).store(record)
