"""Eager execution: each op is a small program, compiled on first use from kernels that take any size."""

import functools
import operator
from collections.abc import Sequence

from anfold._core.compiler.copies import Runner, plain_copies
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.graph import build_graph
from anfold._core.ir.layout import Ints
from anfold._core.ir.op import Op
from anfold._core.ops.lowered.transfer import result_device
from anfold._core.ops.primitives.movement import Movement
from anfold._core.runtime.arrays import Array, ArrayMeta, empty, meta_of
from anfold._core.support.settings import settings

MOST_PROGRAMS = 8192  # several times the distinct ops and shapes of a large model

meta_of_array = operator.attrgetter("meta")


def _compile_op(op: Op, metas: Sequence[ArrayMeta], sizes: Shape, overwrite: Sequence[int]) -> Runner:
    result_device(op, [(meta.type, meta.device) for meta in metas])  # refuses a mixture
    graph = build_graph(lambda emit, *terms: emit.apply(op, terms, sizes), tuple(meta.type for meta in metas))
    return compile_graph(graph, metas, {place: result for result, place in enumerate(overwrite)})


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _program(op: Op, sizes: Shape, overwrite: Ints, precision: str, *metas: ArrayMeta) -> Runner:
    compile = functools.partial(_compile_op, op, metas, sizes, overwrite)
    return (None if overwrite else plain_copies(op, metas, compile)) or compile()


def run(op: Op, inputs: Sequence[Array], sizes: Shape = (), overwrite: Ints = ()) -> list[Array]:
    """Run one op. Result n is written into the input at `overwrite[n]`, which nothing else may be able to read."""
    return _program(op, sizes, overwrite, settings.product_precision, *map(meta_of_array, inputs))(inputs)


def clear() -> None:
    _program.cache_clear()
    _copying.cache_clear()


def strided_view(op: Movement, source: Array, sizes: Shape) -> Array | None:
    """The result of a movement op on the same buffer, if strides can express it. That takes no program."""
    found = _strided(op, source.meta, sizes)
    return found and Array(source.buffer, source.offset + found[0], found[1])


@functools.lru_cache(maxsize=8192)
def _strided(op: Movement, meta: ArrayMeta, sizes: Shape) -> tuple[int, ArrayMeta] | None:
    (type,) = op.infer((meta.type,), sizes)
    layout = op.view(meta.layout, known(sizes))
    return layout and (layout.offset * type.dtype.itemsize, meta_of(type.dtype, layout, meta.device))


def copy_into(target: Array, source: Array) -> Array:
    """Write `source` into the elements of `target`, which has the same type and does not overlap it."""
    return _copying(target.meta, source.meta)([target, source])[0]


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _copying(target: ArrayMeta, source: ArrayMeta) -> Runner:
    graph = build_graph(lambda emit, old, new: [new], (target.type, source.type))
    return compile_graph(graph, [target, source], {0: 0})


def copy_as(source: Array, meta: ArrayMeta) -> Array:
    """A copy in a buffer of its own, in a dense meta."""
    return copy_into(empty(meta), source)
