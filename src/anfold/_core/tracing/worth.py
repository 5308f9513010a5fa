"""Judges whether compiling helps a function. Counts decide that and never a clock, so every run decides alike."""

from anfold._core.tracing.foreign import Journal

PATIENCE = 24  # calls in a row that take ops in an order never seen before, after which a function rests
FIRST_REST = 256  # calls that it then runs without `jit`, before it is tried again; each later rest is twice as long

NEW_ORDER = "its ops keep coming in a new order", "Jit the parts that repeat, such as each layer, instead"
NEW_SIZES = "its ops are small and keep coming with new sizes or arguments", "Pad to a few sizes"
READS = "its reads leave too little between them", "See anfold.explain for each read, or jit a larger part"


class Worth:
    def __init__(self) -> None:
        self.rest = 0  # calls that are still to run without `jit`
        self.cause: tuple[str, str] | None = None  # of the last rest, and the way out
        self._next_rest, self._novel_calls = FIRST_REST, 0

    def count(self, journal: Journal) -> None:
        self._novel_calls = self._novel_calls + 1 if journal.novel or journal.recording.novel else 0
        if self._novel_calls >= PATIENCE:
            self.cause, self._novel_calls = NEW_ORDER, PATIENCE - 4
            self.rest, self._next_rest = self._next_rest, 2 * self._next_rest
