"""`check=True`: builds afresh what a call would take from earlier ones, and compares."""

import difflib
from collections.abc import Hashable
from typing import Any

from anfold._core.differentiation.stretches import Stretch
from anfold._core.ir.graph import Graph
from anfold._core.ir.printer import format_graph
from anfold._core.passes.graph.expand import expand
from anfold._core.runtime.backend import Program
from anfold._core.support.errors import error

LINES_SHOWN = 12


class CheckedStretches(dict[Hashable, Stretch]):
    """Has no stretch to offer, so that each is joined again, and then gives the remembered one if they agree."""

    def __init__(self, remembered: dict[Hashable, Stretch]) -> None:
        self._remembered = remembered

    def setdefault(self, key: Hashable, fresh: Any = None) -> Stretch:
        known = self._remembered.setdefault(key, fresh)
        _compare(*[f"{format_graph(each.graph)}\n{each.exits} {each.reached}" for each in (known, fresh)])
        return known


def check_graph(fresh: Graph, program: Program, printed: dict[Program, str]) -> None:
    """`printed` has the graph that each program was compiled from, with its composites expanded."""
    text = format_graph(expand(fresh))
    _compare(printed.setdefault(program, text), text)


def _compare(remembered: str, fresh: str) -> None:
    if remembered != fresh:
        lines = [line for line in difflib.ndiff(remembered.splitlines(), fresh.splitlines()) if line[0] in "+-"]
        message = "replay would have run another graph (-) than a fresh recording gives (+)"
        raise error(RuntimeError, "jit", "\n".join([message, *lines[:LINES_SHOWN]]))
