import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anfold

COUNT = 20_000

# Each with its mean and standard deviation.
DISTRIBUTIONS = {
    "rand": (lambda: anfold.rand(COUNT), 0.5, 12**-0.5),
    "randn": (lambda: anfold.randn(COUNT), 0, 1),
    "uniform_": (lambda: anfold.empty(COUNT).uniform_(-2, 4), 1, 3**0.5),
    "normal": (lambda: anfold.normal(anfold.full([COUNT], 3.0), 2), 3, 2),
    "bernoulli": (lambda: anfold.full([COUNT], 0.2).bernoulli(), 0.2, 0.4),
    "exponential_": (lambda: anfold.empty(COUNT).exponential_(4), 0.25, 0.25),
    "randint": (lambda: anfold.randint(-1, 2, (COUNT,)), 0, (2 / 3) ** 0.5),
    "wide randint": (lambda: anfold.randint(3 * 2**61, (COUNT,)) / (3 * 2**61), 0.5, 12**-0.5),
    "with replacement": (lambda: anfold.tensor([1.0, 0, 3, 0]).multinomial(COUNT, True), 1.5, 0.75**0.5),
    "one per row": (lambda: anfold.tensor([1.0, 0, 3]).expand(COUNT, 3).multinomial(1), 1.5, 0.75**0.5),
    "second of two": (lambda: anfold.tensor([1.0, 0, 3]).expand(COUNT, 3).multinomial(2)[:, 1], 0.5, 0.75**0.5),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_moments(name):
    make, mean, deviation = DISTRIBUTIONS[name]
    anfold.manual_seed(0)
    numbers = make().numpy()
    assert abs(numbers.mean() - mean) < 4 * deviation / math.sqrt(COUNT)
    assert numbers.std() == pytest.approx(deviation, rel=0.04)


def test_jitted_draws_are_the_eager_ones():
    def draws():
        return anfold.rand(3), anfold.randperm(5), anfold.ones(4).multinomial(3, True)

    found = []
    for function in (draws, anfold.jit(draws)):
        anfold.manual_seed(3)
        found.append([[each.tolist() for each in function()] for _ in range(2)])
    assert found[0] == found[1]
    assert found[0][0] != found[0][1]
    assert sorted(found[0][0][1]) == list(range(5))


def test_every_bit_of_the_seed_counts():
    seeds = [0, *(2**bit for bit in range(64))]
    assert len({tuple(anfold.rand(2, generator=anfold.Generator().manual_seed(s)).tolist()) for s in seeds}) == 65


def test_state_is_restored():
    generator = anfold.manual_seed(11)
    anfold.rand(2)
    state, twin = anfold.get_rng_state(), copy.deepcopy(generator)
    expected = anfold.randn(3).tolist()
    anfold.seed()
    anfold.set_rng_state(state)
    assert anfold.randn(3).tolist() == anfold.randn(3, generator=twin).tolist() == expected
    assert anfold.initial_seed() == 11


@pytest.mark.parametrize(
    "fail",
    [
        lambda: anfold.rand(2, dtype=anfold.int64),
        lambda: anfold.ones(2, requires_grad=True).normal_(),
        lambda: anfold.tensor([0.5, 1.5]).bernoulli(),
        lambda: anfold.tensor([1.0, -1.0]).multinomial(1),
        lambda: anfold.zeros(2).multinomial(1),
        lambda: anfold.rand_like(anfold.ones(2), memory_format=anfold.channels_last),
    ],
)
def test_a_refused_draw_leaves_the_generator_alone(fail, jit):
    before = anfold.get_rng_state()
    with pytest.raises(RuntimeError):
        jit(fail)()
    np.testing.assert_array_equal(anfold.get_rng_state(), before)


def test_seeding_inside_jit():
    def draw(seed):
        anfold.manual_seed(seed)
        return anfold.rand(3)

    jitted = anfold.jit(draw)
    assert [jitted(seed).tolist() for seed in (0, 1, 0)] == [draw(seed).tolist() for seed in (0, 1, 0)]


def test_threads_never_draw_the_same_numbers():
    with ThreadPoolExecutor(4) as pool:
        drawn = list(pool.map(lambda _: anfold.rand(20_000, dtype=anfold.float64)[0].item(), range(200)))
    assert len(set(drawn)) == len(drawn)
