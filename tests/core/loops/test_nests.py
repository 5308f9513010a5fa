"""The loop IR's printer and verifier."""

import dataclasses

import pytest

from anfold._core.ir.dtypes import float32, int64
from anfold._core.ir.layout import Layout
from anfold._core.ir.verifier import MalformedError
from anfold._core.loops.kernels import Access, Nest, Schedule, Varies
from anfold._core.loops.launches import Allocation, Launch, Operand, Origin, Plan, Result
from anfold._core.loops.printer import format_nest, format_plan
from anfold._core.loops.scalars import Statement
from anfold._core.loops.verifier import verify_nest, verify_plan

BODY = (
    Statement("load", float32, detail=0),
    Statement("literal", float32, detail=2),
    Statement("apply", float32, (0, 1), "mul"),
    Statement("store", float32, (2,), "add", 1),
)
NEST = Nest(Schedule.MAP, 1, 0, True, False, (Access(Varies.OUTER | Varies.LANE, True),) * 2, BODY)
ROWS = Layout.dense((2, 8))


def plan(read=ROWS, written=ROWS, source=None):
    given, made = Allocation(float32, 16, slot=0), Allocation(float32, 16)
    operands = [Operand(source or given, read), Operand(made, written, writes=True)]
    return Plan([given], [Launch(NEST, ROWS.shape, operands, Origin("twice", (), ()), 1, 1)], [Result(made, ROWS)])


def test_a_nest_prints_one_statement_to_a_line():
    assert format_nest(NEST).splitlines() == [
        "for outer, inner, lane  # 1 outer, 0 inner",
        "    s0: float32 = load a0[outer, lane:]",
        "    s1: float32 = 2",
        "    s2: float32 = mul(s0, s1)",
        "    a1[outer, lane:] add= s2",
    ]


def test_a_plan_prints_its_launches_with_their_strides():
    assert format_plan(plan()).splitlines()[1] == "    m0+0[8, 1] = twice[2, 8](m1+0[8, 1])"


def test_well_formed_plans_pass():
    verify_plan(plan())


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (Statement("apply", float32, (0, 4), "mul"), "not a value before it"),
        (Statement("apply", float32, (3,), "neg"), "not a value before it"),
        (Statement("load", float32, detail=2), "has no access"),
        (Statement("reduce", float32, (0,), "add"), "without reduced loops"),
        (Statement("apply", int64, (0, 1), "add"), "wrong types"),
        (Statement("apply", float32, (0,), "add"), "wrong types"),
        (Statement("apply", float32, (0,), "unheard_of"), "wrong types"),
        (Statement("load", float32, (0,)), "wrong types"),
        (Statement("store", int64, (0,)), "wrong types"),
    ],
)
def test_malformed_nests_are_rejected(last, message):
    with pytest.raises(MalformedError, match=message):
        verify_nest(dataclasses.replace(NEST, body=(*BODY, last)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(read=Layout((2, 8), (9, 1))), "leaves its memory"),
        (dict(written=ROWS._replace(offset=1)), "leaves its memory"),
        (dict(written=ROWS._replace(offset=-1)), "leaves its memory"),
        (dict(source=Allocation(float32, 16)), "never written"),
    ],
)
def test_malformed_plans_are_rejected(changes, message):
    with pytest.raises(MalformedError, match=message):
        verify_plan(plan(**changes))
