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
from anfold._core.tracing.paths import PathNode, Paths

LINES_SHOWN = 12


class CheckedStretches(dict[Hashable, Stretch]):
    """Stays empty, so that each stretch is joined again. That is then compared with the remembered one."""

    def __init__(self, remembered: dict[Hashable, Stretch]) -> None:
        self._remembered = remembered

    def setdefault(self, key: Hashable, fresh: Any = None) -> Stretch:
        known = self._remembered.setdefault(key, fresh)
        _compare(*[f"{format_graph(each.graph)}\n{each.exits} {each.reached}" for each in (known, fresh)])
        return known


def replayed(paths: Paths, fresh: PathNode) -> PathNode:
    """Where replay would have ended for the ops that lead to `fresh`. Each match on the way must say the same."""
    node = paths.root()
    for each in fresh.path():
        known = node.children.get(each.key)
        node = known or paths.add(each.copied_to(node))
        _compare(_facts(node), _facts(each))
        for key, backward in (each.backwards or {}).items():
            node.backwards = {key: backward, **(node.backwards or {})}
            _compare(
                *[f"backward: {b.end.count} {b.gradients} {sorted(b.freed)}" for b in (node.backwards[key], backward)]
            )
    return node


def _facts(node: PathNode) -> str:
    """All that a match hands out."""
    operands = list(node.key[2:]) if type(node.key) is tuple else []
    results = [f"{slot}: {meta.type} on {meta.device}" for slot, meta in node.results]
    return f"{node}: from {operands} to {results}, saving {[number for number, _ in node.saved]}"


def check_graph(fresh: Graph, program: Program, printed: dict[Program, str]) -> None:
    """`printed` has the graph that each program was compiled from, with its composites expanded."""
    text = format_graph(expand(fresh))
    _compare(printed.setdefault(program, text), text)


def _compare(remembered: str, fresh: str) -> None:
    if remembered != fresh:
        lines = [line for line in difflib.ndiff(remembered.splitlines(), fresh.splitlines()) if line[0] in "+-"]
        message = "replay would have run another graph (-) than a fresh recording gives (+)"
        raise error(RuntimeError, "jit", "\n".join([message, *lines[:LINES_SHOWN]]))
