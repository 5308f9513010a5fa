"""A scatter that threads share by destination gives the bits that one thread gives."""

import numpy as np
import pytest
from fuzz.tuning import guard_bytes, tuned

import anfold
from anfold._core.runtime import memory

NODES, EDGES = 3000, 9001  # more steps than are filtered at a time, and not a multiple of that
RNG = np.random.default_rng(0)
INDEX = (NODES * RNG.random(EDGES) ** 3).astype(np.int64)


def normal(*shape):
    return anfold.tensor(np.random.default_rng(shape).standard_normal(shape, np.float32))


def with_messages(x, i, u):
    messages = u.exp()
    return x.index_add(0, i, messages), messages


ROWS = (NODES, 24), (EDGES, 24)
SCATTERS = {
    "rows": (lambda x, i, u: x.index_add(0, i, u), *ROWS),
    "gathered rows": (lambda x, i, w: x.index_add(0, i, x[i.flip(0)] * w), (NODES, 64), (EDGES, 1)),
    "numbers": (lambda x, i, u: x.index_add(0, i, u.tanh()), (NODES,), (EDGES,)),
    "another output": (with_messages, *ROWS),
    "the last one wins": (lambda x, i, u: x.index_put((i,), u), *ROWS),
    "maxima": (lambda x, i, u: x.scatter_reduce(0, i[:, None].expand_as(u), u, "amax"), *ROWS),
    "heads": (lambda x, i, u: x.index_add(0, i, u * u[..., :1]), (NODES, 3, 8), (EDGES, 3, 8)),
    "a batch": (lambda x, i, u: x.index_add(1, i, u), (2, NODES, 24), (2, EDGES, 24)),
    "an index of two loops": (
        lambda x, i, u: x.index_put((i[:9000].view(3, 3000)[:, :2999],), u, accumulate=True),
        (NODES, 24),
        (3, 2999, 24),
    ),
}


def run(threads, function, *operands):
    """The bytes of the results, and the report on the scatter."""
    step = anfold.jit(function)
    with tuned(threads, small=False), guard_bytes():
        results = step(*operands)
    assert not memory.overruns
    (kernel,) = [kernel for kernel in anfold.explain(step).kernels if "scatter" in kernel.name]
    return [each.numpy().tobytes() for each in (results if isinstance(results, tuple) else [results])], kernel


@pytest.mark.parametrize("name", SCATTERS)
def test_any_number_of_threads_gives_the_same_bits(name):
    function, base, updates = SCATTERS[name]
    operands = normal(*base), anfold.tensor(INDEX), normal(*updates)
    wanted, alone = run(1, function, *operands)
    for threads in (5, 8):
        found, kernel = run(threads, function, *operands)
        assert found == wanted and kernel.flops == alone.flops
        assert kernel.tasks >= threads > alone.tasks


def test_each_sum_is_taken_in_order():
    function, base, updates = SCATTERS["rows"]
    wanted = normal(*base).numpy()
    np.add.at(wanted, INDEX, normal(*updates).numpy())
    assert run(5, function, normal(*base), anfold.tensor(INDEX), normal(*updates))[0] == [wanted.tobytes()]


def test_a_shared_scatter_checks_its_indices():
    function, base, updates = SCATTERS["numbers"]
    index = anfold.tensor(INDEX)
    index[-1] = NODES
    with pytest.raises(IndexError, match=f"index {NODES} is out of range"):
        run(5, function, normal(*base), index, normal(*updates))


def test_threads_that_wide_rows_can_keep_busy_filter_nothing():
    function, base, updates = SCATTERS["gathered rows"]
    operands = normal(base[0], 256), anfold.tensor(INDEX), normal(updates[0], 256)
    alone, pair = (run(threads, function, *operands)[1] for threads in (1, 2))
    assert pair.tasks == 2 and pair.source == alone.source
