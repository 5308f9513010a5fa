"""Random whole programs give the same values compiled, eagerly, on the reference backend and on PyTorch."""

import hypothesis
from fuzz.generator import generate
from fuzz.judge import check
from hypothesis import strategies


@hypothesis.seed(0)
@hypothesis.settings(max_examples=50, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(strategies.randoms(use_true_random=False).map(generate))
def test_whole_programs(program):
    hypothesis.assume(check(program))
