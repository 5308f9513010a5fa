"""Every op gives under `vmap` what a loop over the samples gives, and so do its derivatives."""

import numpy as np
import pytest
from core.ops.samples import SAMPLES, Reversed, graph_of, label, type_of

import anfold
from anfold._core.ir.dtypes import float64
from anfold._core.ir.emitter import Zero
from anfold._core.ir.graph import build_graph, replay
from anfold._core.ir.op import REGISTRY
from anfold._core.ops.batching.mapped import Mapped
from anfold._core.ops.batching.rules import batch_by_rule
from anfold._core.ops.composite import Composite, pullback
from anfold._core.ops.interpreter import interpret
from anfold._core.ops.primitives.collectives import Collective
from anfold._core.ops.primitives.sources import Generated
from anfold._core.tensor.dispatch import apply_all

SIZE = 3
CASES = [sample for sample in SAMPLES if sample.operands and not isinstance(sample.op, Reversed)]


def samples_of(sample):
    """The operands of each sample. Fixed ones, such as indices, are rolled so that they differ too."""
    dtype = float64 if float64 in sample.dtypes else min(sample.dtypes, key=str)
    rows = [sample.arrays(dtype, seed) for seed in range(SIZE)]
    for seed, row in enumerate(rows):
        for place, operand in enumerate(sample.operands):
            if not isinstance(operand, tuple):
                flips = operand.dtype == bool and not operand.shape and seed == 1
                row[place] = np.asarray(~operand if flips else np.roll(operand, seed))
    return rows


def masks_of(count):
    """Each operand batched alone, and all together."""
    return sorted({(True,) * count, *[tuple(other == place for other in range(count)) for place in range(count)]})


def arranged(rows, mask):
    """The operands for `vmap`, and those of each turn of the loop."""
    turns = [[own if batched else shared for own, shared, batched in zip(row, rows[0], mask)] for row in rows]
    return [np.stack(column) if batched else column[0] for column, batched in zip(zip(*turns), mask)], turns


def values_and_gradients(op, arrays, sizes, douts):
    """By the NumPy reference, so that no kernel is compiled. `douts` has an array or None for each result."""
    forward, given = graph_of(op, arrays, sizes), [dout for dout in douts if dout is not None]

    def both(emit, *terms):
        inputs, rest = terms[: len(arrays)], iter(terms[len(arrays) :])
        values = replay(forward, emit, inputs)
        seeds = [Zero(emit, y.type) if dout is None else next(rest) for y, dout in zip(forward.outputs, douts)]
        found = pullback(forward, emit, values, seeds, [x.dtype is float64 for x in inputs])
        return [*[values[y] for y in forward.outputs], *[dx or Zero(emit, x.type) for x, dx in zip(inputs, found)]]

    results = interpret(build_graph(both, tuple(map(type_of, [*arrays, *given]))), [*arrays, *given])
    return results[: len(douts)], results[len(douts) :]


def assert_same(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got, expected, rtol=1e-10 if got.dtype == np.float64 else 1e-5, atol=1e-10)


@pytest.mark.parametrize("sample", CASES, ids=label)
def test_the_rule_and_its_gradient_agree_with_a_loop(sample):
    rows, rng = samples_of(sample), np.random.default_rng(3)
    douts = [
        rng.normal(size=(SIZE, *y.shape)) if y.dtype is float64 and sample.derivatives else None
        for y in graph_of(sample.op, rows[0], sample.sizes).outputs
    ]
    for mask in masks_of(len(sample.operands)):
        wholes, turns = arranged(rows, mask)
        values, gradients = values_and_gradients(Mapped(sample.op, mask), wholes, sample.sizes, douts)
        looped = [
            values_and_gradients(sample.op, turn, sample.sizes, [d if d is None else np.asarray(d[n]) for d in douts])
            for n, turn in enumerate(turns)
        ]
        for got, parts in zip(values, zip(*[each[0] for each in looped]), strict=True):
            assert_same(got, np.stack(parts))
        for got, parts, batched in zip(gradients, zip(*[each[1] for each in looped]), mask, strict=True):
            assert_same(got, np.stack(parts) if batched else np.sum(parts, 0, dtype=got.dtype))


def test_the_kernels_agree_with_a_loop(jit):
    """One op of each family that moves axes about, since layouts are what the reference does not have."""
    names = {"gather", "scatter", "update", "matmul", "cond", "argsort", "convolution_weight", "max_pool", "concat"}
    for sample in {sample.op.name: sample for sample in reversed(CASES) if sample.op.name in names}.values():
        for mask in masks_of(len(sample.operands)):
            wholes, turns = arranged(samples_of(sample), mask)
            in_dims = tuple(0 if batched else None for batched in mask)
            mapped = anfold.vmap(lambda *xs, s=sample: apply_all(s.op, *xs, sizes=s.sizes), in_dims)
            looped = [interpret(graph_of(sample.op, turn, sample.sizes), turn) for turn in turns]
            for got, parts in zip(jit(mapped)(*map(anfold.tensor, wholes)), zip(*looped), strict=True):
                assert_same(got.numpy(), np.stack(parts))


def test_every_primitive_has_a_rule():
    def has_rule(op):
        return batch_by_rule.dispatch(op) is not batch_by_rule.dispatch(object)

    primitives = [op for op in REGISTRY.values() if op.__module__.startswith("anfold._core.ops.primitives")]
    leaves = [op for op in primitives if not op.__subclasses__() and not issubclass(op, Composite | Generated)]
    assert [op.name for op in leaves if not has_rule(op) and not issubclass(op, Collective)] == []


def test_an_op_without_a_rule_is_named():
    with pytest.raises(NotImplementedError, match="`reversed_on_host` cannot be applied to a batched tensor"):
        anfold.vmap(lambda x: apply_all(Reversed(), x))(anfold.ones(2, 3))
