"""Recognises a mask for attention that is causal or hides nothing. A kernel needs half the time without one.

Libraries build such masks from ranges and Python's numbers. That part of the graph is evaluated with NumPy, once for
each set of numbers, before the kernel is chosen.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anfold._core.ir.dtypes import bool_
from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape, broadcast_shapes, known
from anfold._core.ir.graph import Value, build_graph
from anfold._core.ir.op import Op
from anfold._core.ir.types import Types
from anfold._core.ops.interpreter import interpret
from anfold._core.ops.primitives.logic import BitwiseAnd
from anfold._core.ops.primitives.movement import Broadcast
from anfold._core.support.recipes import is_recording
from anfold._core.tensor.handle import Tensor
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.translating.translation import Translation
from anfold._pytorch.translating.walking import to_repeat

CAUSAL, ALL = "causal", "all"
MOST_NODES = 256  # behind a mask. Those of `transformers` have about 40
MOST_ELEMENTS = 1 << 26  # of a mask, which NumPy then takes about a second for


class MaskGraph(NamedTuple):
    """A square mask as a function of some of a piece's numbers. Equal ones are evaluated once."""

    length: int
    places: tuple[int, ...]  # of those numbers
    constants: tuple[bytes, ...]
    types: Types  # of the numbers and the constants, which are its first values
    nodes: tuple[tuple[Op, Shape, tuple[int, ...]], ...]  # each adds values, and names its operands by their places
    result: int


class Finder:
    """Tells whether a mask is causal or hides nothing, given the numbers of a piece."""

    def __init__(self, graph: MaskGraph) -> None:
        self._graph, self._find = graph, functools.lru_cache(maxsize=16)(self._evaluate)

    def pattern_for(self, numbers: Sequence[float]) -> str | None:
        return self._find(*[numbers[place] for place in self._graph.places])

    def _evaluate(self, *numbers: float) -> str | None:
        length, _, constants, types, nodes, result = self._graph

        def compute(emit: Emitter, *inputs: Term) -> list[Term]:
            values = [*inputs]
            for op, sizes, operands in nodes:
                values += emit.apply(op, [values[place] for place in operands], sizes)
            return [values[result]]

        arrays = [
            np.frombuffer(bits, type.dtype.numpy).reshape(known(type.shape))
            for bits, type in zip(constants, types[len(numbers) :])
        ]
        try:
            (mask,) = interpret(build_graph(compute, types), [*map(np.asarray, numbers), *arrays])
        except Exception:  # a check has failed, as it will again in the program
            return None
        if mask.dtype != np.bool_:
            mask, hidden = mask == 0, mask == -np.inf
            if not (mask | hidden).all():
                return None
        return ALL if mask.all() else CAUSAL if (mask == np.tri(length, dtype=np.bool_)).all() else None


_finder_of = functools.lru_cache(maxsize=256)(Finder)


def finder_for(translation: Translation, query: Tensor, key: Tensor, mask: Tensor) -> Finder | None:
    """Give what recognises this mask, provided that there are as many queries as keys.

    A decoder's mask changes with every call, and costs its kernel little.
    """
    if min(query.ndim, key.ndim, mask.ndim) < 2 or not 1 < (length := query._shape[-2]) == key._shape[-2]:
        return None
    scores = (*query._shape[:-1], length)
    if mask.requires_grad or broadcast_shapes(scores, mask._shape) != scores:
        return None
    return _finder_for(translation, translation.term(mask._read()), length)


def finders_for_factors(translation: Translation, mask: Tensor) -> tuple[Finder, ...]:
    """Split a square mask at each "and", and give a finder for each square part.

    A library builds the mask of a padded batch as a causal mask and a mask of the padding.
    """
    waiting, factors = [translation.term(mask._read())], []
    while waiting:
        if (term := waiting.pop()).node and term.dtype is bool_ and type(term.node.op) in (BitwiseAnd, Broadcast):
            waiting += term.node.inputs
        elif term.shape[-2:] == mask._shape[-2:]:
            factors.append(term)
    return tuple(filter(None, [_finder_for(translation, each, mask._shape[-1]) for each in factors]))


def _finder_for(translation: Translation, term: Value, length: int) -> Finder | None:
    budget = iter(range(MOST_NODES))
    nodes = to_repeat([term], lambda node: node.op.interned and next(budget, None) is not None, ())
    made = dict.fromkeys([value for node in nodes for value in node.outputs])
    read = dict.fromkeys([*[value for node in nodes for value in node.inputs], term])
    places = {value: place for place, value in enumerate(translation.numbers) if value in read}
    others = [value for value in read if value not in made and value not in places]
    constants = translation.constants_among(others)
    if len(constants) < len(others) or term.type.size > MOST_ELEMENTS:
        return None
    if is_recording():  # a `MaskGraph` holds its sizes, so no stencil can stand for this call
        raise RefusedError
    inputs = [*places, *constants]
    at = {value: place for place, value in enumerate([*inputs, *made])}
    steps = tuple([(node.op, node.sizes, tuple([at[value] for value in node.inputs])) for node in nodes])
    types = tuple([value.type for value in inputs])
    return _finder_of(MaskGraph(length, (*places.values(),), (*constants.values(),), types, steps, at[term]))
