"""`anfold compare` on small scripts, and its judgement of differences."""

import numpy as np
import pytest

from anfold.cli import _compare, main
from anfold.cli._observer import Call
from anfold.cli._reachable import Sample

TRAINING = """
import os, sys, anfold, {library} as lib
COMPILED = "ANFOLD_DISABLE_JIT" not in os.environ
model = lib.nn.Sequential(lib.nn.Linear(16, 16), lib.nn.BatchNorm1d(16), lib.nn.Dropout(0.2))
optimizer, total = lib.optim.Adam(model.parameters(), 0.01), lib.zeros(3)

@anfold.jit
def train(x):
    optimizer.zero_grad()
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    {extra}
    return loss.detach()

for step in range(10**9):
    train(lib.randn(8, 16))
"""


@pytest.fixture
def compare(tmp_path, capfd):
    def run(source, *options, arguments=()):
        (tmp_path / "train.py").write_text(source)
        try:
            status = main(["compare", *options, str(tmp_path / "train.py"), *arguments]) or 0
        except SystemExit as ending:
            status = ending.code
        return status, "".join(capfd.readouterr())

    return run


def test_training_in_pytorch_is_timed_and_agrees(compare):
    status, output = compare(TRAINING.format(library="torch", extra="loss.item()"))
    assert status == 0 and "train: 30 calls" in output and "the same, up to rounding" in output
    assert "ms without jit" in output and "train.py:13" in output


@pytest.mark.parametrize(
    ("extra", "where"),
    [
        ("loss = loss + COMPILED", "the result, at call 1"),
        ("total.add_(1 + COMPILED * (step == 3))", "total, at call 4"),
    ],
)
def test_a_difference_in_what_is_returned_or_written_is_found(compare, extra, where):
    status, output = compare(TRAINING.format(library="anfold", extra=extra), "--calls", "5")
    assert status == 1 and f"in {where}" in output


def test_a_script_gets_its_arguments_and_its_neighbours_and_may_end_early(compare, tmp_path):
    (tmp_path / "neighbour.py").write_text("import anfold\nmodel = anfold.jit(anfold.nn.Linear(2, 2))")
    source = "import sys, anfold, neighbour\nfor _ in range(int(sys.argv[2])): neighbour.model(anfold.rand(2))"
    status, output = compare(source + "\nsys.exit()", arguments=["--calls", "3"])
    assert status == 0 and "Linear: 3 calls" in output


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("print(1)", 2, "made no jitted call"),
        ("raise KeyError('no data')", 2, "KeyError: 'no data'"),
        ("anfold.jit(abs)(anfold.ones(1)), os.environ['ANFOLD_DISABLE_JIT']", 1, "failed with jit"),
        ("anfold.jit(abs)(anfold.tensor([*os.urandom(64)]))", 2, "differed before the first jitted call"),
        ("for _ in range(1 + ('ANFOLD_DISABLE_JIT' in os.environ)): anfold.jit(abs)(1)", 1, "not make the same calls"),
    ],
)
def test_a_script_that_cannot_be_compared(compare, source, status, message):
    found, output = compare(f"import os, anfold\n{source}")
    assert found == status and message in output


def test_a_missing_script(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "nothing.py"])
    assert "no file nothing.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("errors", "call"), [([1e-4, 1e-3, 5e-3, 0.02, 0.1], None), ([1e-7, 1e-7, 0.02], 3), ([0, np.nan], 2)]
)
def test_rounding_may_grow_and_a_jump_is_a_fault(errors, call):
    def giving(value):
        return Call("step", 0, 0, False, {"loss": Sample(np.array([value]), (), 32, "loss")}, {}, {})

    differences = _compare._differences([(giving(1.0), giving(1 + error)) for error in errors])
    fault = _compare._beyond_rounding(differences, _compare.ROUNDING[32])
    assert (fault and fault.call) == call
