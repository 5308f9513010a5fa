"""Whole graphs through the pipeline: state updated in place, checks, branches and ops for the host."""

import itertools

import numpy as np
import pytest
from core.ops.samples import Reversed, type_of
from fuzz.tuning import guard_bytes, tuned

from anfold._core.backends.cpu.backend import PASSES
from anfold._core.backends.cpu.program import CpuProgram, Planned, write_code
from anfold._core.compiler import pipeline
from anfold._core.ir.emitter import named
from anfold._core.ir.graph import build_graph
from anfold._core.ops.interpreter import interpret
from anfold._core.runtime import memory
from anfold._core.runtime.arrays import as_numpy, copy_from_numpy
from anfold._core.support.settings import settings


def squares(count, side=19):
    return [np.random.default_rng(seed).integers(-3, 4, (side, side)).astype(np.float32) for seed in range(count)]


def compiled(function, operands, donated=None):
    graph, arrays = build_graph(function, tuple(map(type_of, operands))), list(map(copy_from_numpy, operands))
    return graph, pipeline.compile_graph(graph, [array.meta for array in arrays], donated), arrays


def check(function, operands, donated=None):
    with guard_bytes():
        graph, program, arrays = compiled(function, operands, donated)
        results = program(arrays)
    for result, wanted in zip(results, interpret(graph, operands), strict=True):
        np.testing.assert_allclose(as_numpy(result), wanted, rtol=1e-5, atol=1e-4)
    for place, array in enumerate(arrays):
        assert (
            array is results[donated[place]] if place in (donated or {}) else (as_numpy(array) == operands[place]).all()
        )
    assert not memory.overruns
    return program.plan


def branch(emit, condition, if_true, if_false, *operands):
    sides = [build_graph(side, tuple(x.type for x in operands)) for side in (if_true, if_false)]
    return emit.apply(named("cond", *sides), [condition, *operands])


def rows(emit, x, index):
    return emit(named("gather", 0, False), x, emit(named("check_index", "rows", False), index, sizes=x.shape[:1]))


UPDATES = {
    "from the other": lambda a, b, x: b * 2,
    "from neither": lambda a, b, x: x * 2,
    "from both": lambda a, b, x: x * 2 + a - b,
    "the other itself": lambda a, b, x: b,
    "itself, turned": lambda a, b, x: a.transpose(),
    "with its row sums": lambda a, b, x: a + a.sum([1], keep=True),
    "with its column sums": lambda a, b, x: x * 2 + b.sum([0], keep=True),
    "a product": lambda a, b, x: a @ b,
    "a scan": lambda a, b, x: a.emit(named("cumsum", 0), b),
    "shifted": lambda a, b, x: a.emit.concat([x.slice(0, 0, 1), a.slice(0, 0, 18)], 0),
    "in part": lambda a, b, x: named("slice", (0,), ()).write_back(a, b.slice(0, 0, 9), (1, 9, 1)),
}


@pytest.mark.parametrize("first", UPDATES)
def test_new_state_is_computed_from_the_old(first):
    for second in UPDATES.values():
        with tuned(threads=3):
            check(lambda _, a, b, x, f=second: [UPDATES[first](a, b, x), f(b, a, x)], squares(3), {0: 0, 1: 1})


def test_a_kernel_loads_the_old_state_before_it_stores_the_new():
    def step(emit, state, x):
        new = x * 2
        return new, state + new

    assert len(check(step, squares(2), {0: 0}).launches) == 1


def test_the_same_after_a_reduction():
    def step(emit, state, x):
        new = x.sum([0])
        return new, state + new

    check(step, [squares(1)[0][0], *squares(1)], {0: 0})


def test_empty_state():
    check(lambda emit, state: [state + 1, state * 2], [np.zeros((0, 3), np.float32)], {0: 0})


@pytest.mark.parametrize("in_branch", [False, True])
def test_a_failed_check_leaves_the_state_alone(in_branch):
    def step(emit, state, index, condition):
        new = state + 1
        if in_branch:
            return new, *branch(emit, condition, lambda *a: [rows(*a)], lambda e, x, i: [rows(e, x, i * 0)], new, index)
        return new, rows(emit, new, index)

    _, program, arrays = compiled(step, [*squares(1), np.array([3, 19, 2]), np.array(True)], {0: 0})
    with pytest.raises(IndexError, match="rows: index 19 is out of range for size 19"):
        program(arrays)
    assert (as_numpy(arrays[0]) == squares(1)[0]).all()


@pytest.mark.parametrize("conditions", list(itertools.product([False, True], repeat=2)), ids=str)
def test_branches_nest_and_share_the_threads(conditions):
    def inner(emit, condition, x, y):
        return branch(emit, condition, lambda _, x, y: [(x @ y + 1) @ x, y], lambda _, x, y: [x.transpose(), x], x, y)

    def outer(emit, first, second, x, y):
        a, b = branch(emit, first, inner, lambda _, c, x, y: [x - x.sum([0]), y * y], second, x.transpose(), y * 2)
        return [a + b]

    with tuned(threads=3):
        check(outer, [*map(np.array, conditions), *squares(2)])


def test_host_ops_run_in_order_between_native_calls(monkeypatch):
    seen, bind = [], Reversed.bind
    monkeypatch.setattr(
        Reversed, "bind", lambda op, types: lambda *sides: (seen.append(types[0].shape), bind(op, types)(*sides))
    )

    def function(emit, x, y):
        emit(Reversed(), y.sum([0]))  # its result is unused, and it must run all the same
        turned = emit(Reversed(), (x * 2).transpose())
        return [emit(Reversed(), (turned @ y).slice(0, 1, 5)) + 1, turned]

    check(function, squares(2), {0: 1})
    assert seen == [(19,), (19, 19), (5, 19)]


@pytest.mark.parametrize("name", [each.name for each in PASSES if each.off])
def test_each_optional_pass_can_be_off(name, monkeypatch):
    def step(emit, weight, x, index):
        y = emit.apply(named("batch_norm", (0,)), [x @ weight, *[x.lift(number) for number in (1, 0, 0.1)]])[0]
        moved = emit(named("scatter", 0, False, "add"), weight, rows(emit, y.call("tanh").transpose(), index), index)
        return moved, emit(named("softmax", 1), y)

    monkeypatch.setattr(settings, "disabled_passes", frozenset({name}))
    with tuned(threads=2):
        check(step, [*squares(2, 12), np.array([3, 3, 0])], {0: 0})


def test_guard_bytes_catch_a_store_between_two_parts_of_the_arena():
    with guard_bytes():
        _, program, arrays = compiled(lambda emit, x: [(x * 2) @ x], squares(1))
        plan = program.plan
        stray = next(o for launch in plan.launches for o in launch.operands if o.writes and o.allocation.slot is None)
        stray.layout = stray.layout._replace(offset=1)
        CpuProgram(write_code(plan, {}), {}, lambda: Planned(plan, []))(arrays)
    assert memory.overruns.pop() == plan.arena_bytes
