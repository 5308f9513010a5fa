"""Small launches of one kernel start as one, and give what they would one by one."""

import pytest

import anfold
from anfold._core.backends.cuda import builder
from anfold._core.support.settings import settings
from anfold.testing import assert_close


def launches_of(simulator, function, *arguments):
    before = simulator.driver.calls["cuLaunchKernel"]
    results = function(*arguments)
    return results, simulator.driver.calls["cuLaunchKernel"] - before


def updates(sizes, device):
    generator = anfold.Generator().manual_seed(0)
    parameters = [anfold.randn(size, generator=generator).to(device).requires_grad_() for size in sizes]
    for parameter in parameters:
        parameter.grad = anfold.randn(parameter.shape, generator=generator).to(device)
    return parameters, anfold.optim.AdamW(parameters, lr=0.1)


@pytest.mark.parametrize(
    ("sizes", "launches"),
    [([4, 1024, 1028, 8, 2052, 12] * 2, 2), ([4, 8, 7, 1025], 3), ([1 << 14, 20_000, 30_000], 3)],
    ids=["alike", "with and without vectors", "with scalars computed once"],
)
def test_an_optimiser_updates_all_parameters_together(simulator, sizes, launches):
    """One of the launches counts the steps."""
    (found, optimizer), (wanted, reference) = updates(sizes, "cuda"), updates(sizes, "cpu")
    optimizer.step()
    step = anfold.jit(optimizer.step)
    assert launches_of(simulator, step)[1] == launches
    step()
    for _ in range(3):
        reference.step()
    assert_close([parameter.cpu() for parameter in found], wanted)
    powers = {kernel.name for kernel in anfold.explain(step).kernels if "pow(" in kernel.source}
    assert (powers == {"scalars"}) == (sizes[0] > 4)


def test_the_pass_can_be_switched_off_and_long_batches_are_cut(simulator, monkeypatch):
    rows = [anfold.full((8 + 4 * n,), float(n), device="cuda") for n in range(5)]

    def count():
        results, launches = launches_of(simulator, anfold.jit(lambda: [row * 2 for row in rows]))
        assert [result.tolist() for result in results] == [[2 * n] * (8 + 4 * n) for n in range(5)]
        return launches

    assert count() == 1
    monkeypatch.setattr(builder, "MOST_ARGUMENT_WORDS", 15)
    assert count() == 2
    monkeypatch.setattr(settings, "disabled_passes", frozenset({"batch_launches"}))
    assert count() == 5


def test_launches_that_depend_on_each_other_stay_apart(simulator):
    def chains(xs):
        for _ in range(3):
            xs = [(x @ x).tanh() for x in xs]
        return [x.sum(1) for x in xs]

    xs = [anfold.linspace(-1, 1, n * n).view(n, n) for n in (20, 24, 28)]
    found, launches = launches_of(simulator, anfold.jit(chains), [x.cuda() for x in xs])
    assert_close([x.cpu() for x in found], chains(xs), atol=1e-4, rtol=1e-4)
    assert launches == 3


def test_state_is_read_before_it_is_overwritten_and_kept_if_a_check_fails(gpu):
    def step(state, index):
        doubled = [x * 2 for x in state]
        picked = doubled[0][index]
        products = [x @ x for x in state]
        for x in state:
            x.mul_(2)
        return picked, *doubled, *products

    state = [anfold.arange(8.0 + 4 * n) for n in range(3)]
    on_gpu = [x.cuda() for x in state]
    compiled = anfold.jit(lambda index: step(on_gpu, index))
    with pytest.raises(IndexError):
        compiled(anfold.tensor([99]).cuda())[0].item()
    found, wanted = compiled(anfold.tensor([1]).cuda()), step(state, anfold.tensor([1]))
    assert_close([x.cpu() for x in (*found, *on_gpu)], [*wanted, *state])
