"""Random programs on PyTorch's tensors give the same with the line as without it, and the fuzzer would see a fault."""

import random

import pytest
from fuzz.one_line import judge
from fuzz.one_line.generator import generate
from fuzz.one_line.world import Call, Program

from anfold._pytorch.handlers.gradients import Hook


@pytest.mark.parametrize("first", range(0, 50, 25))
def test_programs(first):
    for seed in range(first, first + 25):
        program = generate(random.Random(seed))
        for route, compiled in judge.runs_for(seed):
            judge.check(program, route, compiled)


def test_a_fault_is_found_and_cut_down(monkeypatch):
    monkeypatch.setattr(Hook, "__call__", lambda hook, gradient: None)
    lines = ("c = layer(a)", "d = c.sin()", "hook(c, 'x')", "d = d * k")
    program = Program(lines, ("backward(c.sum())",), (Call(k=0.25), Call(n=2)), "adam")
    shown = judge.as_python(judge.shrunk(program, "step", False), "step")
    assert shown == """check(Program(['c = layer(a)', "hook(c, 'x')"], ['backward(c.sum())'], [Call()]), 'step')"""
    with pytest.raises(judge.Mismatch, match="hook x"):
        exec(shown, {"check": judge.check, "Program": Program, "Call": Call})
