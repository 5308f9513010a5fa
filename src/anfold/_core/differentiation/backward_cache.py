"""The two-level cache of optimised backward graphs, and the usage analysis that tells the tape what to keep.

Level 1 holds a gradient rule's simplified graph with a symbol for every extent. Level 2 binds the symbols, folds
what then turns out to change nothing, and compiles the rest. A rule that branches or reads a value has no graph
here: the tape keeps all of its op's operands and results, and runs it on the eager emitter.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from anfold._core.compiler.eager import meta_of_array
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.dtypes import DType
from anfold._core.ir.emitter import Side, Term, UnknownValueError, Use, Zero
from anfold._core.ir.extents import Shape, UnknownExtentError, bind, known, symbol
from anfold._core.ir.graph import Graph, Value
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.primitives.arithmetic import present
from anfold._core.ops.primitives.sources import Size
from anfold._core.passes.graph.simplify import SimplifyingEmitter
from anfold._core.runtime.arrays import Array
from anfold._core.runtime.backend import Program
from anfold._core.support.counters import counters
from anfold._core.support.lru import LruCache
from anfold._core.support.settings import settings

PROGRAMS_PER_GRAPH = 8  # one for each arrangement in memory of the saved values and gradients

Key: TypeAlias = tuple[Op, Shape, Types, Types, tuple[bool, ...], tuple[bool, ...]]  # a `Signature`, but cheaper


class Signature(NamedTuple):
    """Everything that a backward graph depends on."""

    op: Op
    sizes: Shape
    inputs: Types
    outputs: Types
    wants: tuple[bool, ...]  # for each input: does it need a gradient?
    flows: tuple[bool, ...]  # for each output: does a gradient arrive?


class RuleGraph(NamedTuple):
    """A graph from the op's inputs, its outputs and their gradients to the gradients of the inputs in `results`."""

    graph: Graph
    results: tuple[int, ...]


class Needs(enum.Enum):
    """What a rule must know that a level's key does not say. The level holds this in the place of a graph."""

    SIZES = enum.auto()
    VALUES = enum.auto()


class BackwardGraph:
    """A backward graph for concrete types, with only the inputs that it reads.

    It reads the forward values at `saved`, counting the op's inputs and then its outputs, which are `forward` in all,
    and the gradients of the outputs at `douts`. It gives the gradients of the inputs at `results`.
    """

    __slots__ = ("douts", "graph", "programs", "results", "saved")

    def __init__(self, rule: RuleGraph, forward: int) -> None:
        graph = rule.graph
        read: set[Value] = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
        places = [place for place, value in enumerate(graph.inputs) if value in read]
        self.saved = tuple(place for place in places if place < forward)
        self.douts = tuple(place - forward for place in places if place >= forward)
        self.results = rule.results
        self.graph = Graph(tuple(graph.inputs[place] for place in places), graph.nodes, graph.outputs)
        self.programs: dict[Hashable, Program] = {}

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        key = (settings.product_precision, *map(meta_of_array, arrays))
        if (program := self.programs.get(key)) is None:
            program = compile_graph(self.graph, [array.meta for array in arrays])
            self.programs = {**dict([*self.programs.items()][1 - PROGRAMS_PER_GRAPH :]), key: program}
        return program(arrays)


_level1: LruCache[RuleGraph | Needs] = LruCache(1024)
_level2: LruCache[BackwardGraph | Needs] = LruCache(4096)
recent_templates: dict[Hashable, Any] = {}  # the tape's short cut to level 2, by keys that are quicker to hash


def backward_graph_for(key: Key, branches: bool = False) -> BackwardGraph | None:
    """The backward graph of one application of an op, or None if its rule must run on the eager emitter.

    With `branches`, as under `jit`, a rule that branches gets a graph too, which this cache does not hold.
    """
    found = _level2.get(key)
    if type(found) is BackwardGraph:
        counters.bprop_level2_hits += 1
        return found
    signature = Signature(*key)
    if found is None:
        # An op that is not interned holds a graph, which no other op shares and the cache must not keep alive.
        rule = _bound_rule(signature) if signature.op.interned else _run_rule(signature, True)
        found = _graph_of(rule, signature)
        if signature.op.interned:
            _level2.put(signature, found)
    if found is Needs.VALUES and branches:
        found = _graph_of(_run_rule(signature, True), signature)
    return found if isinstance(found, BackwardGraph) else None


def _graph_of(rule: RuleGraph | Needs, signature: Signature) -> BackwardGraph | Needs:
    return BackwardGraph(rule, len(signature.inputs) + len(signature.outputs)) if isinstance(rule, RuleGraph) else rule


def _bound_rule(signature: Signature) -> RuleGraph | Needs:
    """The rule for the signature's sizes, by way of level 1."""
    general = _without_sizes(signature)
    rule = _level1.get(general)
    if rule is None or rule is Needs.SIZES:
        counters.bprop_misses += 1
    elif isinstance(rule, RuleGraph):
        counters.bprop_level1_hits += 1
    if rule is None:
        try:
            rule = _run_rule(general)
        except UnknownExtentError:
            rule = Needs.SIZES
        _level1.put(general, rule)
    if isinstance(rule, RuleGraph):
        return RuleGraph(_bind(rule.graph, signature), rule.results)
    return _run_rule(signature) if rule is Needs.SIZES else rule


def entries() -> int:
    return len(_level1) + len(_level2)


def clear() -> None:
    """Forget every cached backward graph. Tapes that exist keep theirs."""
    _level1.clear()
    _level2.clear()
    recent_templates.clear()


def _without_sizes(signature: Signature) -> Signature:
    """The signature with its extents numbered as symbols: the sizes first, then the inputs' and the outputs'."""
    inputs, outputs = (tuple([(dtype, len(shape)) for dtype, shape in types]) for types in signature[2:4])
    return Signature(signature.op, *_symbols_for(len(signature.sizes), inputs, outputs), *signature[4:])


@functools.lru_cache(maxsize=1024)
def _symbols_for(sizes: int, *groups: tuple[tuple[DType, int], ...]) -> tuple[Shape, Types, Types]:
    """Equal signatures so share their symbols, which then compare at once."""
    symbols = map(symbol, itertools.count())
    first = tuple(itertools.islice(symbols, sizes))
    inputs, outputs = (
        tuple([TensorType(dtype, tuple(itertools.islice(symbols, rank))) for dtype, rank in group]) for group in groups
    )
    return first, inputs, outputs


class _BranchlessEmitter(SimplifyingEmitter):
    """Stops a rule at its first conditional. A graph would compile both sides, and an eager step needs only one."""

    def branch(self, predicate: Term, if_true: Side, if_false: Side, operands: Sequence[Term]) -> Sequence[Term]:
        raise UnknownValueError


def _run_rule(signature: Signature, branches: bool = False) -> RuleGraph | Needs:
    emit = SimplifyingEmitter() if branches else _BranchlessEmitter()
    inputs, outputs, given = ([emit.input(type) for type in types] for types in (*signature[2:4], signature.outputs))
    douts = [dout if flows else Zero(emit, dout.type) for dout, flows in zip(given, signature.flows)]
    try:
        gradients = signature.op.backward(Use(emit, inputs, signature.sizes, outputs, douts, signature.wants))
    except UnknownValueError:
        return Needs.VALUES
    found = {
        place: gradient
        for place, gradient in enumerate(map(present, gradients))
        if gradient is not None and signature.wants[place]
    }
    return RuleGraph(emit.finish(found.values()), tuple(found))


def _bind(graph: Graph, signature: Signature) -> Graph:
    types = signature.inputs + signature.outputs
    extents = known([*signature.sizes, *[extent for type in types for extent in type.shape]])
    emit = SimplifyingEmitter()
    terms: dict[Value, Term] = dict(zip(graph.inputs, map(emit.input, types + signature.outputs)))
    for node in graph.nodes:
        sizes = tuple([bind(size, extents) for size in node.sizes])
        if isinstance(node.op, Size):
            terms[node.output] = emit.constant(sizes[0], node.op.dtype)
        else:
            terms.update(zip(node.outputs, emit.apply(node.op, [terms[value] for value in node.inputs], sizes)))
    return emit.finish(terms[value] for value in graph.outputs)
