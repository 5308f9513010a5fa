"""The statements of a loop body, and the builder that elementwise ops lower themselves with."""

from typing import NamedTuple

from anfold._core.ir.dtypes import DType, bool_

# What a backend must implement for `apply`, with the number of operands of each.
FUNCTIONS = {
    **dict.fromkeys(("neg", "abs", "not", "cast", "sqrt", "floor", "ceil", "trunc", "round", "sigmoid"), 1),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log1p", "erf", "erfc", "lgamma"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "pow", "atan2", "copysign", "max", "min"), 2),
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", "eq", "ne", "lt", "le", "philox"), 2),
    "select": 3,
}
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})

# Philox2x32-10, as Salmon, Moraes, Dror and Shaw define it.
PHILOX_MULTIPLIER = 0xD256D193
PHILOX_INCREMENT = 0x9E3779B9
PHILOX_ROUNDS = 10


class Statement(NamedTuple):
    """One step of a loop body. It defines the scalar numbered by its place in the body.

    action     operands           detail
    literal                       a small whole number, the same in every launch
    constant                      which of the launch's constants
    position                      which access: the element offset that it has reached
    load       [index]            which access
    apply      arguments          (`function` is one of FUNCTIONS)
    reduce     value              (`function` combines the values along the inner loops)
    scan       value              (the same, giving each partial result)
    partial    value              which access (`function` combines the values of a strip of rows, down each column)
    store      value [index]      which access (`function`, if any, combines the value with what is there)
    check      condition value    which of the launch's checks fails, reporting the value, where the condition is false
    """

    action: str
    dtype: DType
    operands: tuple[int, ...] = ()
    function: str = ""
    detail: int = 0


class Scalar(NamedTuple):
    number: int
    dtype: DType


class Check(NamedTuple):
    """The error to raise when a check fails. `message` has a `{}` for the offending value."""

    kind: type[Exception]
    op: str
    message: str


class LoopBuilder:
    """Collects a loop body, sharing statements that are equal."""

    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.checks: list[Check] = []
        self._seen: dict[Statement, Scalar] = {}

    def add(self, statement: Statement) -> Scalar:
        scalar = self._seen.get(statement)
        if scalar is None:
            scalar = self._seen[statement] = Scalar(len(self.body), statement.dtype)
            self.body.append(statement)
        return scalar

    def literal(self, number: int, dtype: DType) -> Scalar:
        return self.add(Statement("literal", dtype, detail=number))

    def apply(self, function: str, *operands: Scalar) -> Scalar:
        dtype = bool_ if function in COMPARISONS else operands[-1].dtype
        return self.add(Statement("apply", dtype, tuple([operand.number for operand in operands]), function))

    def cast(self, value: Scalar, dtype: DType) -> Scalar:
        return value if value.dtype is dtype else self.add(Statement("apply", dtype, (value.number,), "cast"))

    def check(self, condition: Scalar, value: Scalar, check: Check) -> None:
        self.add(Statement("check", bool_, (condition.number, value.number), detail=len(self.checks)))
        self.checks.append(check)
