"""A program for new sizes comes from a recipe. The suite runs with ANFOLD_VERIFY, which compares it with the passes."""

import operator
import random
from unittest import mock

import numpy as np
import pytest
from fuzz.tuning import guard_bytes, tuned

import anfold
from anfold import nn
from anfold._core.backends.cpu import backend
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.dtypes import float32
from anfold._core.ir.graph import build_graph
from anfold._core.ir.types import TensorType
from anfold._core.passes import rebinding
from anfold._core.passes.lowering import plan_memory
from anfold._core.runtime.arrays import as_numpy, share_numpy
from anfold._core.support.recipes import recording
from anfold._core.support.settings import settings
from anfold._core.support.sizes import exact_dict, least

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.mul, operator.floordiv, operator.mod, min, least]
QUESTIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def arithmetic(seed, inputs):
    """A random program with branches."""
    rng, values = random.Random(seed), [*inputs, -2, 0, 1, 3]
    for _ in range(8):
        a, b, function, question = *rng.choices(values, k=2), rng.choice(ARITHMETIC), rng.choice(QUESTIONS)
        if rng.random() < 0.3 and question(a, b):
            a, b = abs(b), -a
        values += [function(a, b) if function not in (operator.floordiv, operator.mod) or b else a] * 2
    return values


@pytest.mark.parametrize("fits_before_compiling", [1, 100])
def test_a_recipe_gives_what_the_code_gives_or_nothing(monkeypatch, fits_before_compiling):
    monkeypatch.setattr("anfold._core.support.recipes.FITS_BEFORE_COMPILING", fits_before_compiling)
    rng, served = random.Random(0), 0
    for seed in range(400):
        with recording([rng.randint(-1, 6), rng.randint(1, 6)]) as recorder:
            recipe = recorder.finish(arithmetic(seed, recorder.inputs))
        for inputs in [(rng.randint(-2, 9), rng.randint(-2, 9)) for _ in range(20)]:
            result = recipe.follow(inputs)
            assert result is None or result == arithmetic(seed, inputs)
            served += result is not None
    assert served > 2000


@pytest.mark.parametrize(
    ("code", "fits"),
    [(lambda n: list(range(n)), [5]), (lambda n: f"{n:3}", [5]), (lambda n: n.bit_length(), [5]), (bool, [4, 5, 6])],
)
def test_using_the_plain_number_fixes_it(code, fits):
    with recording([5]) as recorder:
        recipe = recorder.finish([code(*recorder.inputs)])
    assert [n for n in (0, 4, 5, 6) if recipe.follow([n])] == fits


def test_a_miss_in_an_exact_dict_is_a_question():
    with recording([5]) as recorder:
        table = exact_dict()
        table["a", (8,)] = "found"
        recipe = recorder.finish([table.get(("a", (recorder.inputs[0] * 2,)))])
    assert recipe.follow([6]) == [None] and recipe.follow([4]) is None


def centred(length, repeated):
    """The program of a mean, which divides by a size, and of a product, with its operands."""
    arrays = [
        share_numpy(np.random.default_rng(0).standard_normal(shape, np.float32)) for shape in [(length, 6), (6, 5)]
    ]
    graph = build_graph(lambda emit, x, w: [(x - x.mean([0], True)) @ w], tuple(array.type for array in arrays))
    return compile_graph(graph, [array.meta for array in arrays], repeated=repeated), arrays


@pytest.mark.parametrize("repeated", [False, True])
def test_new_sizes_run_no_passes_and_keep_no_plan(repeated):
    rebinding.clear()
    with (
        mock.patch.object(settings, "verify", False),
        mock.patch.object(backend, "lower", wraps=backend.lower) as lower,
    ):
        for length in range(20, 40):
            program, arrays = centred(length, repeated)
            x, w = map(as_numpy, arrays)
            np.testing.assert_allclose(as_numpy(program(arrays)[0]), (x - x.mean(0)) @ w, atol=1e-5)
        assert lower.call_count <= 4
        assert any(39 in launch.shape for launch in program.plan.launches)
        with anfold.profiler.profile():
            observed = program(arrays)[0]
        assert np.array_equal(as_numpy(observed), as_numpy(program(arrays)[0]))


@pytest.mark.filterwarnings("ignore:jit")
def test_bits_do_not_depend_on_earlier_sizes(jit):
    layer, lengths, found = nn.TransformerEncoderLayer(8, 2, 16, 0.0), [3, 5, 7, 8, 4, 16, 9, 2], []
    data = anfold.randn(16, 2, 8)
    for order in (lengths, lengths[::-1]):
        rebinding.clear()
        anfold._core.compiler.eager.clear()
        anfold._core.differentiation.backward_cache.clear()
        step = jit(lambda x: anfold.autograd.grad(layer(x).square().mean(), layer.linear1.weight)[0])
        found.append({length: step(data[:length]).tolist() for length in order})
    assert found[0] == found[1]


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_choices_that_were_made_for_other_sizes_give_the_same_bits(threads):
    """Under the small tuning these sizes differ in their bands, private memory, shared scatters and fetches."""
    anfold.manual_seed(0)
    first, second, rng = nn.Linear(24, 40), nn.Linear(40, 8), random.Random(threads)
    sizes = [(rng.randint(20, 90), rng.randint(50, 400)) for _ in range(30)]
    batches = [(anfold.randn(nodes, 24), anfold.randint(nodes, (2, edges))) for nodes, edges in sizes]

    def gradients(x, edges):
        hidden = first(x).tanh()
        near = anfold.zeros_like(hidden).index_add(0, edges[1], hidden[edges[0]])
        return anfold.autograd.grad(second(near).softmax(-1).square().mean(), [first.weight, second.bias])

    def bits(forget):
        step, found = anfold.jit(gradients), []
        for batch in batches:
            if forget:
                rebinding.clear()
            found.append([each.tolist() for each in step(*batch)])
        return found

    with tuned(threads), guard_bytes():
        assert bits(forget=False) == bits(forget=True)


def test_a_resized_graph_is_built_only_if_no_recipe_fits():
    """At six rows the two operands have one type, which makes it another kind of graph."""
    model_types = TensorType(float32, (9, 6)), TensorType(float32, (6, 6))
    model, built = build_graph(lambda emit, x, w: [(x @ w).exp()], model_types), []
    rebinding.clear()
    with mock.patch.object(settings, "verify", False):
        for rows in (10, 11, 12, 13, 6, 14, 15):
            arrays = [share_numpy(np.random.default_rng(n).random((n, 6), np.float32)) for n in (rows, 6)]
            graph = rebinding.ResizedGraph(model, Unchanged({model_types[0]: arrays[0].type}))
            (result,) = compile_graph(graph, [array.meta for array in arrays], repeated=True)(arrays)
            np.testing.assert_allclose(as_numpy(result), np.exp(as_numpy(arrays[0]) @ as_numpy(arrays[1])), rtol=1e-5)
            built += [rows] * ("nodes" in vars(graph))
    assert built == [10, 11, 12, 6]


class Unchanged(dict):
    def __missing__(self, part):
        return part


def test_a_step_with_an_op_for_the_host_is_rebound():
    step, rng = anfold.jit(lambda x: anfold.linalg.qr(x.tanh())[1].abs() * 2), np.random.default_rng(0)
    rebinding.clear()
    with (
        mock.patch.object(settings, "verify", False),
        mock.patch.object(backend, "lower", wraps=backend.lower) as lower,
    ):
        for rows in range(20, 40):
            x = rng.standard_normal((rows, 5))
            np.testing.assert_allclose(step(anfold.tensor(x)).numpy(), 2 * abs(np.linalg.qr(np.tanh(x))[1]), atol=1e-9)
    assert lower.call_count < 10


def test_a_stacking_keeps_allocations_apart_at_any_lengths():
    rng = random.Random(0)
    for _ in range(300):
        count = rng.randint(1, 12)
        spans = [sorted(rng.choices(range(8), k=2)) for _ in range(count)]
        steps = tuple(tuple(n for n in range(count) if step in spans[n]) for step in range(8))
        usual, other = (tuple(rng.choices([0, 1, 2, 5, 9, 30], k=count)) for _ in range(2))
        *offsets, end = plan_memory._stacked(plan_memory._stacking(steps, usual, True), other, 7)
        for step in range(8):
            alive = sorted((offsets[n], other[n]) for n in range(count) if spans[n][0] <= step <= spans[n][1])
            edges = [7, *[edge for start, length in alive for edge in (start, start + length)], end]
            assert edges == sorted(edges)
