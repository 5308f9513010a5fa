"""Check mode: compares a cached trace with a new one, to show Python state that no guard can see."""

from collections.abc import Iterator
from itertools import zip_longest

from anfold._core.ir.printer import format_graph
from anfold._core.runtime.arrays import on_host
from anfold._core.support.errors import Source, error
from anfold._core.tracing.variant import Variant


def check_same(cached: Variant, fresh: Variant) -> None:
    for (old, _), (new, source) in zip_longest(_facts(cached), _facts(fresh), fillvalue=("nothing", None)):
        if old != new:
            change = f"{old!r} became {new!r}" if isinstance(old, str) else "a tensor made from Python data changed"
            message = f"tracing again gave another program, so it depends on Python state that no guard sees: {change}"
            raise error(RuntimeError, "jit", f"{message}. Pass that state as an argument", source)


def _facts(variant: Variant) -> Iterator[tuple[str | bytes, Source | None]]:
    """All that a variant has fixed, each with the line that it came from."""
    nodes = iter(variant.graph.nodes)
    for line in format_graph(variant.graph).splitlines():
        is_node = " = " in line and not line.startswith(" " * 8)
        yield line.strip(), next(nodes).source if is_node else None
    for array in variant.constants[: len(variant.constants) - len(variant.tape.ports if variant.tape else ())]:
        yield on_host(array).tobytes(), None
    for tree in (variant.effects.result, *[tree for _, tree in variant.effects.stores]):
        yield from ((f"the result {leaf!r}", None) for leaf in tree.constants if isinstance(leaf, int | float | str))
