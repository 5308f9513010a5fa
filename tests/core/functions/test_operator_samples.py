"""A bounded part of `operator_samples`, which compiles thousands of kernels when it is run whole."""

import operator_samples as samples
import pytest

OPERATORS = {op.full_name: op for op in samples.operators()}
CHOSEN = """
    addmm bucketize cummax cumsum diag_embed einsum gather index_put logsumexp matmul max.reduction_with_dim median
    nn.functional.interpolate.bilinear nn.functional.pad.reflect nonzero norm quantile repeat_interleave roll
    scatter_reduce.amax scatter_reduce.mean sort std topk unique
""".split()  # noqa: SIM905
EAGER_ONLY = {"index_put", "nonzero", "unique"}  # some of the samples tried here read a tensor's value


@pytest.mark.parametrize("name", CHOSEN)
def test_operator(name):
    verdict = samples.judge(OPERATORS[name], count=12, every=6)
    assert verdict.word == ("eager only" if name in EAGER_ONLY else "right"), verdict.detail
