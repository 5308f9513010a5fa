from unittest import mock

import numpy as np
import pytest
import torch

import anfold
from anfold._core.backends.cpu import program
from anfold._core.runtime import memory

KEYS = {
    "ints": lambda fw: (1, -1),
    "slices": lambda fw: (slice(-9, 9), slice(2, 1), slice(1, None, 2)),
    "ellipsis": lambda fw: (..., None, np.int64(2)),
    "list": lambda fw: [2, 0],
    "empty list": lambda fw: [],
    "array": lambda fw: (slice(None), np.array([[0], [-1]])),
    "neighbours": lambda fw: (slice(None), fw.tensor([[0], [2]]), fw.tensor([1, -1, 3], dtype=fw.int32)),
    "apart": lambda fw: (fw.tensor([0, 2]), slice(1, 3), fw.tensor([4, 1])),
    "an int does not separate": lambda fw: (0, slice(None), fw.tensor([4, 1])),
    "nor does a 0-d tensor": lambda fw: (fw.tensor(1), slice(None), fw.tensor([4, 1])),
    "0-d tensors alone": lambda fw: (fw.tensor(1), slice(None), fw.tensor(-2)),
    "None separates": lambda fw: ([0, 1], None, [1, 2]),
}
MASKS = {
    "whole": lambda fw: table(fw) % 7 == 0,
    "rows": lambda fw: [True, False, True],
    "inner axes": lambda fw: (slice(1, None), table(fw)[0] > 14),
    "with an index": lambda fw: (fw.tensor([True, False, True]), [0, 3]),
    "none true": lambda fw: table(fw) < 0,
    "True": lambda fw: (0, True),
    "0-d": lambda fw: fw.tensor(False),
}


def table(fw):
    return fw.arange(60.0).reshape(3, 4, 5)


def read_and_write(key):
    def program(fw):
        x, filled = table(fw), table(fw)
        picked = x[key(fw)].clone()
        x[key(fw)] = -picked
        filled[key(fw)] = 0.5
        return picked, x, filled

    return program


@pytest.mark.parametrize("name", KEYS)
def test_keys(name, agree, jit):
    agree(read_and_write(KEYS[name]), jit)


@pytest.mark.parametrize("name", MASKS)
def test_masks(name, agree):
    agree(read_and_write(MASKS[name]))


def test_a_mask_takes_a_value_that_fits_any_count_under_jit(agree):
    def program(fw):
        x = table(fw)
        x[x > 50] = 0
        x[:, x[0, :, 0] < 6] = fw.arange(5.0)
        return x

    agree(program, anfold.jit)


def test_accumulating_at_repeated_places(agree, jit):
    places = [0, 1, 0], [2, 2, 2]
    agree(lambda fw: fw.ones(2, 3).index_put_(tuple(map(fw.tensor, places)), fw.arange(3.0), accumulate=True), jit)


def test_each_index_is_checked_against_its_own_axis(jit):
    x = anfold.zeros(3, 4)
    with pytest.raises(IndexError, match="index 4 is out of range for size 4"):
        jit(lambda rows, columns: x.__setitem__((rows, columns), 1))(anfold.tensor([1, 0]), anfold.tensor([0, 4]))
    assert not x.any()


def test_sequence_protocols(agree):
    def program(fw):
        x = fw.arange(6).view(3, 2)
        return len(x), list(x), reversed(x), 4 in x, 9 in x, "abc"[x[0, 1]], x.shape[1:].numel(), x == None  # noqa: E711

    agree(program)


def test_shapes_that_depend_on_values(agree):
    def program(fw):
        x = fw.tensor([[3, 1], [0, 2], [3, 1]])
        found = [x.unique(return_inverse=True, return_counts=True, dim=dim) for dim in (None, 0)]
        counts = x.flatten().bincount(minlength=5), x[0].bincount(fw.tensor([0.5, 2]))
        return found, counts, x.nonzero(), fw.where(x > 1), x.repeat_interleave(x[:, 1], 0)

    agree(program)


def test_unravel_index(agree, jit):
    agree(lambda fw: fw.unravel_index(fw.tensor([0, 7, 23]), (2, 3, 4)), jit)


def test_triangle_indices(agree, jit):
    agree(lambda fw: [f(3, 4, k) for f in (fw.tril_indices, fw.triu_indices) for k in (-1, 2, 5)], jit)


THROUGH_A_TENSOR_INDEX = {
    "written": lambda x, i: x[i].add_(1),
    "two indices": lambda x, i: x[i, 1:, i].zero_(),
    "a view of it": lambda x, i: x.mT[:, i][i, ::2].mul_(2),
    "sees later writes": lambda x, i: (x[i], x.neg_())[0],
    "keeps its place": lambda x, i: (x[i], i.zero_())[0].zero_(),
    "assigned into": lambda x, i: x[i].__setitem__(([0, 2], 1), -1) or x[i],
    "one twin assigned": lambda x, i: x.expand(2, 3, 4, 5).__setitem__(i, -x) or x[i],
    "in a branch": lambda x, i: (anfold.cond(i > 0, lambda: x[i].add_(1).sum(), lambda: x[i].zero_().sum()), x[i])[1],
}


@pytest.mark.parametrize("name", THROUGH_A_TENSOR_INDEX)
def test_a_0d_index_makes_a_view_under_jit(name):
    def outcome(function, place):
        x = table(anfold)
        picked = function(x, anfold.tensor(place))
        inside = x.tolist()
        picked.sub_(1000)
        return inside, x.tolist(), picked.tolist(), picked.stride(), picked.storage_offset()

    function = THROUGH_A_TENSOR_INDEX[name]
    compiled = anfold.jit(function)
    for place in (1, -1, 0):
        assert outcome(compiled, place) == outcome(function, place)


def test_gradients_through_a_write_at_a_0d_index(agree, jit):
    def program(fw):
        w, i = table(fw).requires_grad_(), fw.tensor(1)
        y = w * 2
        row = y[:, i]
        y[i].add_(w[0].square())
        y[i] += 1
        ((y * y).sum() + row.sum()).backward()
        return y.detach(), w.grad

    agree(program, jit)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1]], ids=["whole", "view"])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, i, new: x.index_fill_(0, i, 5),
        lambda x, i, new: x.index_copy_(0, i, new),
        lambda x, i, new: x.index_add_(0, i, new),
        lambda x, i, new: x.scatter_(0, new.long() * 0 + i, new),
        lambda x, i, new: x.index_put_((i,), new),
    ],
)
def test_an_indexed_write_makes_nothing_as_large_as_the_tensor(part, write):
    whole = anfold.zeros(20, 30, 40)
    target, address = part(whole), whole.data_ptr()
    index, new = anfold.tensor([2]), anfold.full((1, *target.shape[1:]), 5.0)
    with mock.patch.object(program, "allocate", wraps=program.allocate) as allocate:
        write(target, index, new)
    assert max([call.args[0] for call in allocate.call_args_list], default=0) < target.numel()
    assert whole.data_ptr() == address and whole.sum().item() == target[2].sum().item() == 5 * new.numel()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize(
    "write",
    [
        "x[i, i] = 7",
        "x[i, :, j] = fw.arange(50.0)",
        "x[:, i[:, None], j] += 1",
        "x.mT[i, j, j] = -1",
        "x.index_put_((i, j, j), fw.ones(4), accumulate=True)",
        "x.scatter_(1, i.view(2, 1, 2) % 50, 3.0)",
        "x.scatter_add_(2, j.view(1, 1, 4), fw.ones(1, 1, 4))",
        "x[0].fill_diagonal_(5)",
        "x.requires_grad_()\nwith fw.no_grad(): x[j, i] *= 2",
    ],
)
def test_a_write_of_few_elements_copies_nothing(write, order):
    def run(fw):
        x = fw.arange(50.0**3).view(50, 50, 50).clone().permute(order)
        scope = dict(fw=fw, x=x, i=fw.tensor([3, -1, 3, 9]), j=fw.tensor([4, 0, 4, 2]))
        with anfold.profiler.profile() as profile:
            before = memory.pool.live_bytes
            exec(write, scope)
        assert profile.peak_memory - before < x.numel()
        return x.tolist()

    assert run(anfold) == run(torch)
