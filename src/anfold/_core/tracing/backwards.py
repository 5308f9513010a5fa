"""A `backward()` that a path has seen at the same place is not walked again.

That holds only for a *plain* tape: one with no hooks, no `retain_grad`, and no history from outside the piece but
leaves. The path then says all that there is to know about the tape, and so about any walk through it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from anfold._core.differentiation.mode import Found
from anfold._core.differentiation.tape import Leaf
from anfold._core.runtime.arrays import ArrayMeta
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.numbering import Numbering
from anfold._core.tracing.paths import PathNode, Slot


class KnownBackward(NamedTuple):
    """The outcome of a backward, for the calls that reach the same node with the same arguments."""

    end: PathNode
    gradients: list[tuple[int | None, tuple[Slot, ArrayMeta] | None]]  # as `Trace.backward` gives them, by number
    freed: Mapping[int, PathNode]  # as in `Numbering`

    def repeat(self, piece: Numbering, key: Hashable) -> Found:
        """Bring the piece to the state in which the walk left it, and give the gradients."""
        _free(piece, (piece.node.count, key), self.freed)
        piece.node = self.end
        return [
            (None if edge is None else piece.edges[edge], result and piece.tensor(*result))
            for edge, result in self.gradients
        ]


def has_plain_tape(piece: Numbering) -> bool:
    for node, _ in piece.outer_edges:
        if type(node) is not Leaf or node.hooks:
            return False
    for made_by, entry in piece.entries.items():
        if entry.hooks or entry.retained or (entry.saved is None and made_by.last_edge not in piece.freed):
            return False
    return True


def remember_backward(
    piece: Any, start: PathNode, key: Hashable, found: Found, slot_of: Callable[[Tensor], Slot]
) -> None:
    """Note what a walk from `start` has found, unless a rule may have read a value or a gradient is not the piece's."""
    if any(entry.template.cached is None for entry in piece.entries.values()):
        return
    if any(x is not None and x._storage.value.buffer is not piece for _, x in found):
        return
    gradients = [
        (edge and piece.number_of(edge), None if x is None else (slot_of(x), x._read().meta)) for edge, x in found
    ]
    known = KnownBackward(piece.node, gradients, _find_freed(piece))
    start.backwards = {**(start.backwards or {}), key: known}
    _free(piece, (start.count, key), known.freed)


def _find_freed(piece: Numbering) -> Mapping[int, PathNode]:
    """After a real walk: the ops whose saved values it freed, and those that saved none and lead only to such ops."""
    freed = dict(piece.freed)
    for node, entry in piece.entries.items():
        onward = [edge for _, edge in node.key[2:] if edge is not None]
        if entry.saved is None or (not entry.saved and all(edge in freed for edge in onward)):
            freed.update({edge: node for (_, edge), _ in node.results if edge is not None})
    return freed


def _free(piece: Numbering, backward: Hashable, freed: Mapping[int, PathNode]) -> None:
    """Note that this backward has been made, and drop the saved values that it frees."""
    piece.backwards, piece.freed = backward, freed
    for node, entry in piece.entries.items():
        if node.last_edge in freed:
            entry.release()
