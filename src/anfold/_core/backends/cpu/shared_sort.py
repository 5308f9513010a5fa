"""Generates the stages in which several threads sort one row. See the pass `share_sorts`."""

import contextlib
from collections.abc import Iterator

from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import I64, VOID, Module, Register, Variable
from anfold._core.backends.cpu.kernels import SHARED_BUCKETS, SharedSort, SortStage
from anfold._core.backends.cpu.sort import Sorter, Span, bit_length

KEYS, COUNTS, RECORDS, ORDER = range(4)
SAMPLES = 256  # keys whose range the buckets divide; those beyond it join the first or the last
BUCKET_BITS = 9  # a bucket is meant to hold fewer records than this many bits can count


def generate_shared_sort(module: Module, kernel: SharedSort) -> None:
    sorter = Sorter(kernel.sort)
    if kernel.stage is SortStage.ORDER:
        sorter.add_functions(module)
    arguments = Arguments(module, kernel.stage + 2, 0)
    stages = _Stages(sorter, arguments)
    with arguments.function.loop(arguments.row, arguments.row_end) as share:
        (stages.count, stages.deal, stages.order)[kernel.stage](share)


class _Stages:
    """A share is a range of places in the row at first, and in the last stage the buckets that begin in that range."""

    def __init__(self, sorter: Sorter, arguments: Arguments) -> None:
        self.sorter, self.arguments, self.function = sorter, arguments, arguments.function
        self.shares, self.length = arguments.extent(0), arguments.extent(1)
        self.keys, self.table = map(arguments.address, (KEYS, COUNTS))
        least, greatest = Variable(self.function.word(2**63 - 1)), Variable(self.function.word(-(2**63)))
        with self.function.loop(0, self.length, self.length // SAMPLES + 1) as place:
            key = self.key_at(place)
            least.set(least.get().at_most(key))
            greatest.set(greatest.get().at_least(key))
        self.least, self.greatest = least.get(), greatest.get()
        bits = (bit_length(self.length) - BUCKET_BITS).at_least(1).at_most(SHARED_BUCKETS.bit_length() - 1)
        self.shift = (bit_length(self.greatest - self.least) - bits).at_least(0)
        self.buckets = self.bucket_of(self.greatest) + 1

    def key_at(self, place: Register) -> Register:
        return self.sorter.keys(self.keys.at(self.sorter.element, place).load(self.sorter.element))

    def bucket_of(self, key: Register) -> Register:
        return (key.at_least(self.least).at_most(self.greatest) - self.least).shift_down(self.shift)

    def range_of(self, share: Register) -> tuple[Register, Register]:
        return self.length * share // self.shares, self.length * (share + 1) // self.shares

    def count(self, share: Register) -> None:
        counts = self.table.at(I64, share * SHARED_BUCKETS)
        with self.function.loop(0, self.buckets) as bucket:
            counts[bucket] = 0
        with self.function.loop(*self.range_of(share)) as place:
            bucket = self.bucket_of(self.key_at(place))
            counts[bucket] = counts[bucket] + 1

    def counted(self, bucket: Register, shares: Register) -> Register:
        """How many records the first shares have for a bucket."""
        total = Variable(self.function.word(0))
        with self.function.loop(0, shares) as share:
            total.set(total.get() + self.table[share * SHARED_BUCKETS + bucket])
        return total.get()

    @contextlib.contextmanager
    def each_bucket(self) -> Iterator[tuple[Register, Register, Register]]:
        """Its number, its first record's rank, and its size."""
        first = Variable(self.function.word(0))
        with self.function.loop(0, self.buckets) as bucket:
            size = self.counted(bucket, self.shares)
            yield bucket, first.get(), size
            first.set(first.get() + size)

    def deal(self, share: Register) -> None:
        slots, records = self.arguments.scratch, self.arguments.address(RECORDS)
        with self.each_bucket() as (bucket, first, _):
            slots[bucket] = first + self.counted(bucket, share)
        with self.function.loop(*self.range_of(share)) as place:
            key = self.key_at(place)
            bucket = self.bucket_of(key)
            slot = slots[bucket]
            slots[bucket] = slot + 1
            self.sorter.at(records, slot).store(self.sorter.new_record(key, place))

    def order(self, share: Register) -> None:
        """All its buckets use the spare room of the first, which so stays in the cache."""
        sorter, function, (begin, end) = self.sorter, self.function, self.range_of(share)
        (records, result), room = map(self.arguments.address, (RECORDS, ORDER)), Variable(self.length)
        with self.each_bucket() as (_, first, size), function.when((first >= begin) & (first < end)):
            room.set(room.get().at_most(first))
            here, spare = sorter.at(records, first), sorter.at(records, self.length + room.get())
            function.call("order", VOID, *Span(here, spare, here, self.arguments.scratch, size, function.word(0), size))
            with function.loop(0, size) as rank:
                result[first + rank] = sorter.place_of(sorter.load(here, rank))
