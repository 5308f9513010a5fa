"""Generates the code by which a product works through its launch's fetches, a few bytes at each step of depth."""

from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import I8, I64, Register, Variable
from anfold._core.backends.cpu.target import CACHE_LINE

SLOT, OFFSET, BYTES, ROWS, NEXT_TASK, FETCH_WORDS = range(6)


class Fetcher:
    """Spreads the fetches, which come after `axes` records of the words, over a task's `steps`."""

    def __init__(self, arguments: Arguments, axes: Register, steps: Register) -> None:
        self._arguments, function = arguments, arguments.function
        count = arguments.after_axes(axes)
        self._record, self._left = Variable(count.at(I64, 1)), Variable(count[0])
        self._place, self._remaining = Variable(arguments.words), Variable(function.word(0))
        total = Variable(function.word(0))
        with function.loop(0, count[0]) as number:
            total.set(total.get() + self._length(count.at(I64, number * FETCH_WORDS + 1)))
        self._pace = (total.get() * 5 // (steps * 4) + 1).at_most(CACHE_LINE)  # a quarter more, for the ends of ranges

    def _length(self, record: Register) -> Register:
        return (self._arguments.row_end - self._arguments.row) // record[ROWS] * record[BYTES]

    def take(self, steps: Register) -> tuple[Register, Register]:
        """Where the next `steps` begin to fetch, and how many bytes each moves on."""
        arguments, remaining = self._arguments, self._remaining
        with arguments.function.when((remaining.get() <= 0) & (self._left.get() > 0)):
            record = self._record.get()
            row = record[NEXT_TASK].ne(0).select(arguments.row_end, arguments.row)
            offset = record[OFFSET] + row // record[ROWS] * record[BYTES]
            self._place.set(arguments.bases.pointer(record[SLOT]).at(I8, offset))
            remaining.set(self._length(record))
            self._record.set(record.at(I64, FETCH_WORDS))
            self._left.set(self._left.get() - 1)
        place, pace = self._place.get(), Variable(arguments.function.word(0))
        with arguments.function.when(remaining.get() > 0):
            pace.set(self._pace)
            with arguments.function.when(self._pace * steps > remaining.get()):
                pace.set(remaining.get() // steps + 1)
            self._place.set(place.at(I8, pace.get() * steps))
            remaining.set(remaining.get() - pace.get() * steps)
        return place, pace.get()
