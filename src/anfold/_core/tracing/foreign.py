"""The hooks through which another library's tensors take part in a jitted call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from anfold._core.tracing.recording import Recording

T = TypeVar("T")


class Journal:
    """What one jitted call has done. Our own tensors' part is in `recording`, and another library adds its own."""

    def __init__(self, recording: Recording, remembered: dict[str, Any], checks: bool) -> None:
        self.recording, self.checks, self._remembered = recording, checks, remembered
        self.programs, self.note_read = recording.programs, recording.note_read
        # The other library's calls inside the programs, each with the number of elements in its results.
        self.foreign_calls: list[tuple[str, int]] = []
        self.departure: str | None = None  # why it has had to build a graph again
        self.built = self.novel = False  # whether it has built a graph, and one that is new in more than its sizes

        # Counts of the other library's part, by which `worth.py` judges whether `jit` is of any help.
        self.pieces = self.calls = self.updated = self.elements = 0  # `updated` tensors, and `elements` of results
        self.fitted = self.translated = 0  # the calls that were new, by how they were learned

    def remembered(self, library: str, make: Callable[[], T]) -> T:
        """What a library keeps from one call of the function to the next."""
        return self._remembered.setdefault(library, make())  # type: ignore[no-any-return]


Caller: TypeAlias = Callable[[Journal, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]

# By the name of a library, what gives the function that makes a jitted call once the user has imported that library.
loaders: dict[str, Callable[[], Caller]] = {}

# Each gives the jitted functions that the last call of something has gone through, if another compiler has made it.
finders: list[Callable[[object], Sequence[Any]]] = []
