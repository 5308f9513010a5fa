"""The cases in which cuBLASLt and cuDNN are known to fail, and so are cut up or left to generated kernels."""

import pytest

import anfold
import anfold.nn.functional as F
from anfold.testing import assert_close


def test_a_product_of_more_matrices_than_a_grid_holds(gpu):
    generator = anfold.Generator().manual_seed(0)
    left, right = (anfold.randn(shape, generator=generator) for shape in ((65_537, 1, 3), (65_537, 3, 3)))
    assert_close((left.cuda() @ right.cuda()).cpu(), left @ right)


def attend(query, key, value):
    query, key, value = (x.detach().requires_grad_() for x in (query, key, value))
    out = F.scaled_dot_product_attention(query, key, value, scale=1.0)
    return [out.detach(), *anfold.autograd.grad(out, (query, key, value), anfold.ones_like(out))]


def check_attention(queries, keys, features, shift=0):
    """`shift` is added to every score."""
    generator = anfold.Generator().manual_seed(0)
    shapes = [(1, 1, count, features) for count in (queries, keys, keys)]
    query, key, _ = operands = [(anfold.randn(shape, generator=generator) / 4).half() for shape in shapes]
    query[..., 0], key[..., 0] = 1, shift
    found = anfold.jit(attend)(*[x.cuda() for x in operands])
    for got, wanted in zip(found, attend(*[x.double() for x in operands])):
        assert_close(got.cpu().double(), wanted, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("queries", "keys"), [(1, 128), (64, 64), (128, 128)])
def test_attention_whose_scores_are_all_very_negative(gpu, queries, keys):
    done = len(gpu.dnn.computed) if gpu else 0
    check_attention(queries, keys, 8, shift=-120)
    if gpu:
        assert [method for method, _ in gpu.dnn.computed[done:]] == ["sdpa"] + ["sdpa_backward"] * (queries == 128)


@pytest.mark.parametrize(("keys", "features"), [(1, 8), (4, 136)], ids=["one key", "wide heads"])
def test_attention_that_cudnn_is_not_trusted_with(simulator, keys, features):
    check_attention(4, keys, features)
    assert not simulator.dnn.computed


def test_cudnn_deterministic_reaches_attention(simulator):
    anfold.backends.cudnn.deterministic = True
    check_attention(128, 128, 8)
    assert not simulator.dnn.computed
