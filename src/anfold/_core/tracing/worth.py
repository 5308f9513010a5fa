"""Judges whether compiling helps a function. Counts decide that and never a clock, so every run decides alike."""

from anfold._core.tracing.foreign import Journal

PATIENCE = 24  # calls that must speak against `jit` before it gives up on a function
# The calls after which it tries that function again; it waits twice as long each later time. A try that fails loses
# about the time of a hundred calls, so this holds the loss to a tenth from the start.
FIRST_RETRY = 1024

# Rough microseconds for calls on another library's tensors. Only their ratios matter.
SAVED_BY_CALL = 4  # against that library's own overhead, and as much again for each tensor that is updated
ELEMENTS_PER_MICROSECOND = 8000  # of results, that fusing saves
FOREIGN_ELEMENTS_PER_MICROSECOND = 2000  # of the library's own results, which are copied and computed twice
COST_OF_READ = 150  # of one more program, with the history that it hands back
COST_OF_NEW_SIZES, COST_OF_FITTING, COST_OF_TRANSLATING = 600, 12, 150  # of a program, and of each call in it

NEW_ORDER = "its ops keep coming in a new order", "Jit the parts that repeat, such as each layer, instead"
NEW_SIZES = "its ops are small and keep coming with new sizes or arguments", "Pad its inputs to a few sizes"
READS = "its reads leave too little between them", "anfold.explain lists them; remove some, or jit a part without any"
FOREIGN = "much of its work is in ops that Anfold lacks", "anfold.explain lists them; jit the parts between them"


class Worth:
    def __init__(self) -> None:
        self.calls_without_jit = 0  # how many calls are still to run as if there were no `jit`
        self.cause: tuple[str, str] | None = None  # why it last gave up, and the way out
        self._next_retry, self._novel_calls = FIRST_RETRY, 0
        self._calls = self._saved = 0  # since the last judgement, like the losses
        self._lost_to_reads = self._lost_to_sizes = self._lost_to_foreign = 0

    def count(self, journal: Journal) -> None:
        """Count one call, and perhaps give up. One that builds a graph in a new order only counts if all calls do."""
        if journal.novel or journal.recording.novel:
            self._novel_calls += 1
            if self._novel_calls >= PATIENCE:
                self._novel_calls = PATIENCE - 4
                self._give_up(NEW_ORDER)
            return
        self._novel_calls = 0
        self._calls += 1
        self._saved += SAVED_BY_CALL * (journal.calls + journal.updated) + journal.elements // ELEMENTS_PER_MICROSECOND
        self._lost_to_reads += COST_OF_READ * max(0, journal.pieces - 2)
        if journal.foreign_calls:
            elements = sum([count for _, count in journal.foreign_calls])
            self._lost_to_foreign += elements // FOREIGN_ELEMENTS_PER_MICROSECOND
        if journal.built and self._calls > 4:  # the first few sizes are translated whatever follows
            self._lost_to_sizes += COST_OF_NEW_SIZES + COST_OF_FITTING * journal.fitted
            self._lost_to_sizes += COST_OF_TRANSLATING * journal.translated
        if self._calls == PATIENCE:
            if self._lost_to_foreign > self._saved:
                self._give_up(FOREIGN)
            elif self._lost_to_reads + self._lost_to_sizes > self._saved:
                self._give_up(READS if self._lost_to_reads > self._lost_to_sizes / 4 else NEW_SIZES)
            self._calls = self._saved = self._lost_to_reads = self._lost_to_sizes = self._lost_to_foreign = 0

    def _give_up(self, cause: tuple[str, str]) -> None:
        self.cause, self.calls_without_jit, self._next_retry = cause, self._next_retry, 2 * self._next_retry
