"""A loop over time as one node, the loop that is its gradient, and the steps of the recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.ir.emitter import Emitter, Gradients, Term, Use, Zero
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, inline
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite, Total, added, pullback, rounded
from anfold._core.ops.formula import formula
from anfold._core.ops.primitives.arithmetic import Relu
from anfold._core.ops.primitives.contraction import Linear
from anfold._core.ops.primitives.movement import Split, Stack, Unbind


class Recurrence(Composite):
    """`recurrence(states..., sequences..., weights...)` applies `step` at each place of the sequences.

    States are [rows, width] and sequences [steps, rows, width]. The step takes the states, one slice of each sequence
    and the weights. Its first results are the next states, and the recurrence gives all its results, stacked.

    A step treats each row on its own, and hands the weights as they are to ops that take any number of leading axes.
    So threads can share the rows out, and a weight's gradient is one product over all steps.
    A backend that has no loop of its own runs the expansion, which is unrolled.
    """

    step: Composite
    states: int
    sequences: int
    reverse: bool

    def step_types(self, inputs: Types) -> Types:
        sliced = range(self.states, self.states + self.sequences)
        return tuple([TensorType(t.dtype, t.shape[1:]) if place in sliced else t for place, t in enumerate(inputs)])

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        steps = inputs[self.states].shape[0]
        results = _step_graph(self.step, self.step_types(inputs)).outputs
        return tuple([TensorType(value.dtype, (steps, *value.shape)) for value in results])

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        states, sequences, weights = self._parts(inputs)
        order, (steps,) = -1 if self.reverse else 1, known(sequences[0].shape[:1])
        results = []
        for slices in list(zip(*[emit.apply(Unbind(0, steps), [x]) for x in sequences]))[::order]:
            results.append(emit.apply(self.step, [*states, *slices, *weights]))
            states = results[-1][: self.states]
        return [emit(Stack(0), *each) for each in zip(*results[::order])]

    def backward(self, use: Use) -> Gradients:
        """A recurrence in the other direction, whose states are the gradients of the states."""
        emit, (initial, sequences, weights) = use.emit, self._parts(use.inputs)
        known(initial[0].shape)  # with symbols, a step's graph would not show which of its results are the same
        flows = tuple([not isinstance(dout, Zero) for dout in use.douts])
        step = StepGradient(self, flows, tuple(use.wants[self.states :]))
        gradient = _differentiate(step, self.step_types(tuple([term.type for term in use.inputs])))
        before = [self._shifted(first, later) for first, later in zip(initial, use.outputs)]
        given = [*before, *sequences, *use.outputs, *[dout for dout, flowing in zip(use.douts, flows) if flowing]]
        loop = Recurrence(step, self.states, len(given), not self.reverse)
        results = emit.apply(loop, [*[emit.full(state.type, 0) for state in initial], *given, *weights])
        stacks = dict(zip(gradient.graph.inputs[self.states :], [*given, *weights]))
        stacks.update(zip(gradient.graph.outputs, results))
        first = sequences[0].shape[0] - 1 if self.reverse else 0
        totals: dict[Term, Total] = {}
        for op, sizes, operands, dout in gradient.weight_uses:
            wants = [value in gradient.weights for value in operands]
            found = op.backward(Use(emit, [stacks[value] for value in operands], sizes, (), [stacks[dout]], wants))
            for value, wanted, part in zip(operands, wants, found):
                if wanted and part is not None:
                    totals[value] = added(totals.get(value), part)
        dweights = {value: rounded(total) for value, total in totals.items()}
        return [
            *[dstate.slice(0, first, 1).reshape(state.shape) for state, dstate in zip(initial, results)],
            *[None if value is None else stacks[value] for value in gradient.dslices],
            *[dweights.get(value) for value in gradient.graph.inputs[self.states + len(given) :]],
        ]

    def _parts(self, inputs: Sequence[Term]) -> tuple[Sequence[Term], Sequence[Term], Sequence[Term]]:
        end = self.states + self.sequences
        return inputs[: self.states], inputs[self.states : end], inputs[end:]

    def _shifted(self, initial: Term, states: Term) -> Term:
        """The state before each step, from those after."""
        parts = [initial.unsqueeze(0), states.slice(0, int(self.reverse), states.shape[0] - 1)]
        return initial.emit.concat(parts[::-1] if self.reverse else parts, 0)


@functools.lru_cache(maxsize=256)
def _step_graph(step: Composite, inputs: Types) -> Graph:
    return step.expansion(inputs, ())


class StepGradient(Composite):
    """The step of the gradient of `loop`.

    It takes the gradients of the new states, then the forward step's states, slices and results, the gradients that
    reach those results from outside the loop, and the weights.
    """

    loop: Recurrence
    flows: tuple[bool, ...]  # for each result: does a gradient arrive from outside?
    wants: tuple[bool, ...]  # for each sequence and weight

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        end = 2 * self.loop.states + self.loop.sequences
        forward = [*inputs[self.loop.states : end], *inputs[end + len(self.flows) + sum(self.flows) :]]
        return inline(_differentiate(self, tuple([term.type for term in forward])).graph, emit, inputs)


class _WeightUse(NamedTuple):
    """A use of weights in a step, in the values of the step's gradient."""

    op: Op
    sizes: Shape
    operands: list[Value]
    dout: Value


class _Gradient(NamedTuple):
    """The graph of a `StepGradient`. Each value that is named beside it is one of its inputs or outputs."""

    graph: Graph
    dslices: list[Value | None]
    weights: set[Value]  # those whose gradient is wanted
    weight_uses: list[_WeightUse]


@functools.lru_cache(maxsize=256)
def _differentiate(op: StepGradient, inputs: Types) -> _Gradient:
    """`inputs` are the types of the forward step's operands. What that step gave is not computed again."""
    forward, states, end = _step_graph(op.loop.step, inputs), op.loop.states, op.loop.states + op.loop.sequences
    emit = GraphEmitter()
    carried, rows = ([emit.input(type) for type in types] for types in (inputs[:states], inputs[:end]))
    saved = {value: emit.input(value.type) for value in forward.outputs}
    douts: list[Term] = [
        emit.input(value.type) if flows else Zero(emit, value.type) for value, flows in zip(forward.outputs, op.flows)
    ]
    douts[:states] = [dstate + dout for dstate, dout in zip(carried, douts)]
    terms = dict(zip(forward.inputs, [*rows, *map(emit.input, inputs[end:])]))
    for node in forward.nodes:
        for value, again in zip(node.outputs, emit.copy(node, [terms[value] for value in node.inputs])):
            terms[value] = saved.get(value, again)
    weights = {value for value, wanted in zip(forward.inputs[end:], op.wants[end - states :]) if wanted}
    users: list[Node] = [node for node in forward.nodes if not weights.isdisjoint(node.inputs)]
    wants = (True,) * states + op.wants
    found: list[Value | None] = pullback(forward, emit, terms, douts, wants, [node.output for node in users])  # type: ignore[assignment]
    weight_uses = [
        _WeightUse(node.op, node.sizes, [terms[value] for value in node.inputs], dout)
        for node, dout in zip(users, found[len(inputs) :])
        if dout is not None
    ]
    dstates = [dstate or emit.full(type, 0) for dstate, type in zip(found, inputs[:states])]
    needed = [*found[states:end], *[value for each in weight_uses for value in (each.dout, *each.operands)]]
    stacked = {*emit.inputs[states:], *dstates}
    others = [value for value in dict.fromkeys(needed) if value is not None and value not in stacked]
    return _Gradient(emit.finish([*dstates, *others]), found[states:end], {terms[w] for w in weights}, weight_uses)


class Masked(Composite):
    """`step`, with one more slice in front, of bools. Rows where that is false keep their states."""

    step: Composite
    states: int

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        states, (active, *rest) = inputs[: self.states], inputs[self.states :]
        results = self.step.expand(emit, [*states, *rest], sizes)
        return [*[active.select(new, old) for new, old in zip(results, states)], *results[self.states :]]


def _gates(x: Term, count: int) -> Sequence[Term]:
    """The equal parts of a [batch, count * width]."""
    return x.emit.apply(Split(1), [x], (x.shape[1] // count,) * count)


@formula
def gru_gates(state: Term, from_input: Term, from_state: Term) -> Term:
    """One step of a GRU, from its state and the projections of the input and of that state."""
    inputs, states = _gates(from_input, 3), _gates(from_state, 3)
    reset, update = ((inputs[gate] + states[gate]).call("sigmoid") for gate in (0, 1))
    new = (inputs[2] + reset * states[2]).call("tanh")
    return new + update * (state - new)


class LstmGates(Composite):
    """One step of an LSTM, from its cell and the projections of input and state: the new state and the new cell."""

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        cell, from_input, from_state = (term.widen() for term in inputs)
        write, keep, new, read = _gates(from_input + from_state, 4)
        cell = keep.call("sigmoid") * cell + write.call("sigmoid") * new.call("tanh")
        return [term.cast(inputs[0].dtype) for term in (read.call("sigmoid") * cell.call("tanh"), cell)]


def _linear(x: Term, weights: Sequence[Term]) -> Term:
    """States are at least float32, and products run in the weights' dtype."""
    return x.emit(Linear(), x.cast(weights[0].dtype), *weights)


class ElmanStep(Composite):
    """`(state, projected input, weight[, bias])` gives the new state."""

    relu: bool

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        state, from_input, *weights = inputs
        total = from_input.widen() + _linear(state, weights).widen()
        return [emit(Relu(), total) if self.relu else total.call("tanh")]


class GruStep(Composite):
    """`(state, projected input, weight[, bias])` gives the new state, and the projected state for backward."""

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        state, from_input, *weights = inputs
        from_state = _linear(state, weights)
        return emit(gru_gates(state.dtype), state, from_input, from_state), from_state


class LstmStep(Composite):
    """`(state, cell, projected input, weight[, bias][, projection])` gives both anew, and the projected state."""

    projects: bool

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        state, cell, from_input, *weights = inputs
        from_state = _linear(state, weights[: len(weights) - self.projects])
        state, cell = emit.apply(LstmGates(), [cell, from_input, from_state])
        return _linear(state, weights[-1:]).widen() if self.projects else state, cell, from_state
