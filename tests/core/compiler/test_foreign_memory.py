"""Programs on another library's memory: calls by address, blank inputs, and that library's own work in between."""

import array
from unittest import mock

import numpy as np
import pytest
from core.ops.samples import NumpyWork, elements_at, type_of

from anfold._core.backends.cpu import backend
from anfold._core.backends.reference.backend import REFERENCE
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.emitter import named
from anfold._core.ir.graph import build_graph
from anfold._core.passes import rebinding
from anfold._core.runtime.arrays import share_numpy
from anfold._core.runtime.device import CPU
from anfold._core.support.errors import Source
from anfold._core.support.settings import settings

on_both = pytest.mark.parametrize("device", [CPU, REFERENCE], ids=str)


def matrix(rows=5, columns=7):
    return np.arange(rows * columns, dtype=np.float32).reshape(rows, columns) % 11


def compiled(function, operands, donated=None, blank=(), device=CPU):
    graph = build_graph(function, tuple(map(type_of, operands)))
    return compile_graph(graph, [share_numpy(x, device).meta for x in operands], donated, True, frozenset(blank))


def run(program, operands):
    results = program.run_at(array.array("q", [x.ctypes.data for x in operands]))
    assert [result.meta for result in results] == [place.meta for place in program.result_places]
    return [elements_at(result.address, result.type, result.meta.layout).copy() for result in results]


@on_both
def test_a_call_by_address_gives_the_outputs_that_are_not_donated(device):
    x, w = matrix(), matrix()
    program = compiled(lambda emit, x, w: [x.sum([0]), w + x, x.permute([1, 0])], [x, w], {1: 1}, device=device)
    total, view = run(program, [x, w])
    assert (total == x.sum(0)).all() and (view == x.T).all() and (w == 2 * x).all()
    assert [place.input for place in program.result_places] == [None, 0 if device is CPU else None]


@pytest.mark.parametrize("order", "CF")
def test_a_blank_input_is_written_before_a_check_and_state_after_it(order):
    def step(emit, x, state, out, index):
        doubled, new = x * 2.0, state + 1.0
        emit.source = Source("the lookup", 1)
        return [doubled, new, emit(named("gather", 0, False), doubled @ new.permute([1, 0]), checked(emit, index))]

    def checked(emit, index):
        return emit(named("check_index", "lookup", False), index, sizes=(5,))

    operands = x, state, out, index = matrix(), matrix(), np.empty((5, 7), np.float32, order), np.array([1])
    program = compiled(step, operands, {2: 0, 1: 1}, blank=[2])
    run(program, operands)
    assert (out == 2 * x).all() and (state == x + 1).all()
    if order == "C":
        assert [launch.origin.name for launch in program.plan.launches].count("copy") == 1
    index[0] = 5
    with pytest.raises(IndexError) as caught:
        run(program, operands)
    assert caught.value.source == Source("the lookup", 1) and (state == x + 1).all()


@on_both
def test_foreign_work_reads_its_operands_where_they_lie(device):
    work = NumpyWork(lambda a, b: [a + b, a * b], lambda types: types)
    x, row = matrix(), matrix(1, 5)

    def function(emit, x, row):
        first, second = emit.apply(work, [x.permute([1, 0]), row.broadcast((7, 5))])
        emit.apply(NumpyWork(pytest.fail, lambda types: types), [x])
        return [first - second]

    (result,) = run(compiled(function, [x, row], device=device), [x, row])
    assert (result == x.T + row - x.T * row).all()
    assert device is not CPU or [layout.strides for layout in work.layouts] == [(1, 7), (0, 1)]


@on_both
def test_foreign_work_that_raises_leaves_state_as_it_was(device):
    def step(emit, x):
        new = x + 1.0
        emit.source = Source("the call", 2)
        return [new, emit(NumpyWork(lambda: 1 / 0, lambda _: (x.type,)))]

    x = matrix()
    with pytest.raises(ZeroDivisionError) as caught:
        run(compiled(step, [x], {0: 0}, device=device), [x])
    assert caught.value.source == Source("the call", 2) and (x == matrix()).all()


def test_foreign_effects_keep_their_order():
    order = []

    class Noted(NumpyWork):
        has_effect = True

    def function(emit, x):
        def noted(number, y):
            return emit(Noted(lambda a: order.append(number) or [a], lambda types: types), y)

        early = x.exp()
        first = noted(1, early @ early)
        second = noted(2, x)
        noted(3, x)
        return [first, (early + second).sum([1]), early * second]

    run(compiled(function, [matrix(7)]), [matrix(7)])
    assert order == [1, 2, 3]


def test_a_plan_with_foreign_work_is_rebound():
    rebinding.clear()
    work = NumpyWork(lambda a: [np.cumsum(a, 0)], lambda types: types)
    with (
        mock.patch.object(settings, "verify", False),
        mock.patch.object(backend, "lower", wraps=backend.lower) as lower,
    ):
        for rows in range(20, 32):
            operands = x, out = matrix(rows), np.empty((rows, 7), np.float32)
            run(compiled(lambda emit, x, _: [emit(work, x * 2.0) + x], operands, {1: 0}, [1]), operands)
            assert (out == np.cumsum(2 * x, 0) + x).all()
        assert lower.call_count <= 4
