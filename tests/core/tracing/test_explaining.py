"""`explain` gives a reason only for a graph that was built again, and names the user's own lines."""

import inspect
import statistics

import pytest

import anfold as af


def reasons(jitted):
    return [line.strip() for line in str(af.explain(jitted)).partition("built again because:\n")[2].splitlines()]


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("backward", ["inside", "outside"])
def test_a_step_that_repeats_itself_has_no_reason(backward, check):
    layer = af.nn.Linear(3, 3)

    @af.jit(check=check)
    def step(x):
        layer.zero_grad()
        y = layer(x)
        y.tolist()
        loss = y.exp().mean()
        return loss.backward() if backward == "inside" else loss

    for _ in range(4):
        if (loss := step(af.ones(2, 3))) is not None:
            loss.backward()
    assert reasons(step) == []


def test_a_reason_names_the_call_and_its_first_difference_from_the_last():
    kept = []

    @af.jit
    def step(x, variant):
        (x + 1).tolist()
        y = x.cos() if variant == "cos" else x.sin()
        z = y * 2
        kept.extend([y] * (variant == "keep"))
        return z.exp() if variant == "longer" else z

    for variant in ("", "", "cos", "", "keep", "", "longer", "cos"):
        step(af.ones(2), variant)
    step(af.ones(2, requires_grad=True), "cos")
    line = inspect.getsourcelines(step)[1] + 3
    assert reasons(step) == [
        f"in call 3, cos came in the place of sin, at {__file__}:{line}",
        "in call 5, other tensors were kept or written, or a setting of the compiler changed",
        f"in call 7, exp came where the last call had nothing more to run, at {__file__}:{line + 3}",
        f"in call 9, add needs a gradient now, at {__file__}:{line - 1}",
    ]


def test_a_read_inside_a_library_is_placed_at_the_line_that_called_it():
    step = af.jit(lambda x: statistics.median([x + 1, x * 3, x - 1]))
    step(af.ones(()))
    reads = af.explain(step).reads
    assert len(reads) > 1 and {read.line.file for read in reads} == {__file__}
