"""Gradient rules that branch and that read a value, under the eager emitter and the graph emitter."""

import numpy as np
import pytest
import torch

import anfold as af
from anfold._core.differentiation.tape import eager
from anfold._core.ir.dtypes import bool_, float64, int64
from anfold._core.ir.emitter import UnknownValueError, Use
from anfold._core.ir.graph import GraphEmitter, build_graph
from anfold._core.ir.types import TensorType
from anfold._core.ops.composite import Composite
from anfold._core.ops.interpreter import interpret
from anfold._core.ops.primitives.control import Cond
from anfold._core.tensor.dispatch import apply

VECTOR = TensorType(float64, (3,))
sides_emitted = []


class CubeOrSine(Composite):
    """x ** 3 if the flag is set, else sin(x)."""

    def expand(self, emit, inputs, sizes):
        x, flag = inputs
        return [flag.select(x * x * x, x.call("sin"))]

    def backward(self, use):
        def cube(emit, x, dout):
            sides_emitted.append("cube")
            return [dout * 3 * x * x]

        def sine(emit, x, dout):
            sides_emitted.append("sine")
            return [dout * x.call("cos")]

        return [*use.emit.cond(use.inputs[1], cube, sine, [use.inputs[0], use.dout]), None]


class SquareOfHead(Composite):
    """The sum of the squares of the first `count` elements. The rule makes a shape of `count`."""

    def expand(self, emit, inputs, sizes):
        x, count = inputs
        return [(emit.iota(x.shape[0]) < count).select(x * x, 0).sum([0])]

    def backward(self, use):
        x, count = use.inputs[0], int(use.emit.read(use.inputs[1]))
        tail = use.emit.full(TensorType(x.dtype, (x.shape[0] - count,)), 0)
        return [use.emit.concat([x.slice(0, 0, count) * 2 * use.dout, tail], 0), None]


def two_derivatives(framework, function, x, *others):
    (first,) = framework.autograd.grad(function(x, *others).sum(), x, create_graph=True)
    return first.detach(), framework.autograd.grad(first.sum(), x)[0]


def leaf(framework=af, values=(1.0, 2.0, 3.0), dtype="float64"):
    return framework.tensor(values, dtype=getattr(framework, dtype), requires_grad=True)


def test_a_rule_branches(jit):
    derivatives = jit(lambda x, flag: two_derivatives(af, lambda *xs: apply(CubeOrSine(), *xs), x, flag))
    x = np.array([1.0, 2.0, 3.0])
    for flag, expected in [(True, [3 * x * x, 6 * x]), (False, [np.cos(x), -np.sin(x)])]:
        np.testing.assert_allclose([each.tolist() for each in derivatives(leaf(), af.tensor([flag]))], expected)


def test_eagerly_only_the_side_taken_is_emitted_and_nothing_is_cached():
    for flag in (True, False, False, True):
        before = af.stats()
        y = apply(CubeOrSine(), leaf(), af.tensor(flag))
        sides_emitted.clear()
        y.backward(af.ones_like(y))
        assert sides_emitted == ["cube" if flag else "sine"]
        assert [af.stats()[name] - before[name] for name in ("bprop_level1_hits", "bprop_level2_hits")] == [0, 0]


def test_under_jit_a_branching_rule_stays_in_the_one_program():
    gradient = af.jit(af.grad(lambda x, flag: apply(CubeOrSine(), x, flag).sum()))
    assert gradient(af.ones(2), af.tensor(True)).tolist() == [3, 3]
    assert gradient(af.zeros(2), af.tensor(False)).tolist() == [1, 1]
    assert [kernel.name for kernel in af.explain(gradient).kernels].count("cond") == 1


def backward_graph(op, x_type, other):
    def rule(emit, x, given, dout):
        inputs = [x, other(emit, given)]
        return op.backward(Use(emit, inputs, (), emit.apply(op, inputs), [dout], [True, False]))[:1]

    return lambda *types: build_graph(rule, (x_type, *types))


def test_in_a_graph_the_conditional_is_a_node():
    graph = backward_graph(CubeOrSine(), VECTOR, lambda emit, flag: flag)(TensorType(bool_, ()), VECTOR)
    assert [type(node.op) for node in graph.nodes] == [Cond]
    x = np.array([1.0, 2.0, 3.0])
    np.testing.assert_allclose(interpret(graph, [x, np.array(True), x])[0], 3 * x**3)
    np.testing.assert_allclose(interpret(graph, [x, np.array(False), x])[0], x * np.cos(x))


@pytest.mark.parametrize("condition", [[True, True], [], 1.0], ids=str)
@pytest.mark.parametrize("emitter", ["eager", "graph"])
def test_a_condition_is_one_boolean(emitter, condition):
    emit = eager if emitter == "eager" else GraphEmitter()
    term = af.tensor(condition, dtype=None if condition else af.bool)._tracked()
    with pytest.raises(RuntimeError, match="must be one boolean"):
        emit.cond(term if emit is eager else emit.input(term.type), lambda emit: [], lambda emit: [], [])


def test_a_side_takes_its_terms_as_operands():
    emit = GraphEmitter()
    flag, x = emit.input(TensorType(bool_, ())), emit.input(VECTOR)
    for side in (lambda emit, y: [y * x], lambda emit, y: [x * y]):
        with pytest.raises(RuntimeError, match="Pass it as an operand"):
            emit.cond(flag, side, lambda emit, y: [y], [x])


def test_a_rule_reads_each_value_anew():
    for count in (2, 1, 3):
        first, second = two_derivatives(af, lambda *xs: apply(SquareOfHead(), *xs), leaf(), af.tensor(count))
        assert first.tolist() == [2, 4, 6][:count] + [0] * (3 - count)
        assert second.tolist() == [2] * count + [0] * (3 - count)


def test_a_graph_reads_constants_and_nothing_else():
    types = TensorType(int64, ()), TensorType(float64, ())
    graph = backward_graph(SquareOfHead(), VECTOR, lambda emit, count: emit.constant(2, int64))(*types)
    assert interpret(graph, [np.array([1.0, 2.0, 3.0]), np.array(0), np.array(0.5)])[0].tolist() == [1, 2, 0]
    with pytest.raises(UnknownValueError, match="has no value until its graph runs"):
        backward_graph(SquareOfHead(), VECTOR, lambda emit, count: count)(*types)


def test_a_rule_that_reads_is_a_read_under_jit():
    slope = af.jit(af.grad(lambda x, count: apply(SquareOfHead(), x, count + 1)))
    assert [slope(af.ones(3), af.tensor(count)).tolist() for count in (1, 0)] == [[2, 2, 0], [2, 0, 0]]
    assert [read.reason for read in af.explain(slope).reads] == ["a gradient rule reads a value"]


ROWS = {
    "no zero": [[2.0, -3.0, 0.5], [1.5, 4.0, -1.0]],
    "zeros": [[2.0, 0.0, 0.5], [0.0, 4.0, 0.0]],
}


def test_prod_to_second_order(jit):
    ours = jit(lambda x: two_derivatives(af, lambda x: x.prod(1) * x.prod(1) + x.prod(1), x))
    for rows in ROWS.values():
        expected = two_derivatives(torch, lambda x: x.prod(1) * x.prod(1) + x.prod(1), leaf(torch, rows))
        np.testing.assert_allclose([each.tolist() for each in ours(leaf(af, rows))], np.array(expected), atol=1e-12)


def test_prod_in_a_jitted_function_under_the_eager_tape():
    product = af.jit(lambda x: x.prod(1))
    for rows in ROWS.values():
        expected = two_derivatives(torch, lambda x: x.prod(1), leaf(torch, rows))
        found = two_derivatives(af, product, leaf(af, rows))
        np.testing.assert_allclose([each.tolist() for each in found], np.array(expected), atol=1e-12)


def test_prod_does_not_divide_a_product_that_left_the_range(jit):
    gradient = jit(af.grad(af.prod))
    for pair in ([1e-30, 1e-20], [1e-22, 1e-22], [1e30, 1e20], [float("inf"), 2.0]):
        assert gradient(af.tensor(pair)).tolist() == af.tensor(pair[::-1]).tolist()


def test_prod_scans_only_if_it_must():
    def kernels(rows):
        with af.profiler.profile() as profile:
            leaf(af, rows).prod().backward()
        return " ".join(row.key for row in profile.key_averages())

    assert "cumprod" not in kernels(ROWS["no zero"])
    assert "cumprod" in kernels(ROWS["zeros"])
