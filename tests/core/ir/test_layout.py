"""Arithmetic on strides, checked by listing every offset."""

import math
import random

import numpy as np

from anfold._core.ir.layout import Layout


def offsets(layout):
    grid = np.indices(layout.shape, sparse=True)
    return np.zeros(layout.shape, int) + layout.offset + sum(index * step for index, step in zip(grid, layout.strides))


def factors(rng, size):
    shape = []
    while size > 1:
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return tuple(shape)


def any_view(rng, size):
    """Some of `size` elements, permuted, stepped through in either direction and repeated."""
    layout = Layout.dense(factors(rng, size))
    for axis, extent in enumerate(layout.shape):
        start, step = rng.randrange(extent), rng.choice([1, 1, 2, -1])
        if rng.random() < 0.4:
            layout = layout.slice(axis, start, len(range(extent)[start::step]), step)
    layout = layout.permute(rng.sample(range(len(layout.shape)), len(layout.shape)))
    return layout.broadcast((2, *layout.shape)) if rng.random() < 0.2 else layout


def test_each_operation_visits_the_offsets_that_it_should():
    rng, reshaped, composed = random.Random(0), 0, 0
    for _ in range(3000):
        layout = any_view(rng, rng.choice([12, 24, 36, 64]))
        listed = offsets(layout).ravel()
        assert layout.span() == (listed.min(), listed.max() + 1)
        assert offsets(layout.coalesced()).ravel().tolist() == listed.tolist()
        assert layout.is_row_major() == (listed.tolist() == list(range(listed[0], listed[0] + len(listed))))
        if other := layout.reshape(factors(rng, math.prod(layout.shape))):
            reshaped += 1
            assert offsets(other).ravel().tolist() == listed.tolist()
        view = any_view(rng, layout.size)
        if other := layout.through(view):
            composed += 1
            assert offsets(other).tolist() == listed[offsets(view)].tolist()
    assert min(reshaped, composed) > 500
