"""The passes, in order."""

from collections.abc import Mapping, Sequence

from anfold._core.backends.arrays import Form
from anfold._core.compiler.program import Program
from anfold._core.ir.graph import Graph


def compile_graph(graph: Graph, forms: Sequence[Form], donated: Mapping[int, int] | None = None) -> Program:
    """The program that computes `graph` from arrays of these forms.

    `donated` maps inputs to outputs of the same type, by position. Each such output is written into its input's
    elements, after every check has passed, and is returned as that very array. The caller must make sure that no
    two elements of a donated array share a place, and that no other input and no other holder can read them.
    Any other output may be a view of an input that is not donated, or share a buffer with another output.
    """
    return Program(graph, donated or {})
