"""Python numbers that a trace reads anew on every call, such as a learning rate."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from anfold._core.ir.dtypes import DType, encode
from anfold._core.ops.primitives.arithmetic import Cast
from anfold._core.ops.primitives.sources import Constant
from anfold._core.support.errors import PACKAGE_FOLDER
from anfold._core.tensor.handle import Tensor, apply
from anfold._core.tensor.storage import current_trace


class Script:
    """The Python arithmetic that a trace did on its host scalars, to be done again before each call."""

    def __init__(self) -> None:
        self.values: list[Any] = []  # as they were during the trace
        self.recording = True
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self._decisions: dict[int, Any] = {}  # the values that Python's control flow saw
        self._places: dict[object, int] = {}

    def source(self, holder: object, *keys: object) -> HostScalar:
        """The number `holder[key][key]...`, which has to keep its type."""
        for key in keys:
            holder = self.call(operator.getitem, holder, key)
        assert isinstance(holder, HostScalar)
        self.call(type, holder).pinned()
        return holder

    def call(self, function: Callable[..., Any], *operands: object) -> HostScalar:
        places = tuple(map(self._place, operands))
        place = self._places.get((function, places))
        if place is None:
            self.values.append(function(*[self.values[place] for place in places]))
            place = self._places[function, places] = len(self.values) - 1
            self._steps.append((place, function, places))
        return HostScalar(self, place)

    def _place(self, operand: object) -> int:
        if isinstance(operand, HostScalar):
            if operand.script is self:
                return operand.place
            operand = operand.value
        key = (type(operand), repr(operand)) if isinstance(operand, int | float | str) else id(operand)
        if key not in self._places:
            self._places[key] = len(self.values)
            self.values.append(operand)
        return self._places[key]

    def decide(self, place: int) -> None:
        if self.recording:
            self._decisions[place] = self.values[place]

    def run(self) -> list[Any] | None:
        """Today's values, or None if the trace would have gone another way with them."""
        values = self.values.copy()
        read = values.__getitem__
        try:
            for place, function, operands in self._steps:
                values[place] = function(*map(read, operands))
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return None
        for place, expected in self._decisions.items():
            if values[place] is not expected and repr(values[place]) != repr(expected):
                return None
        return values


def _binary(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[HostScalar, Any], Any]:
    def method(self: HostScalar, other: Any) -> Any:
        if not isinstance(other, int | float | HostScalar):
            return NotImplemented
        return self.derive(function, *((other, self) if swapped else (self, other)))

    return method


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[HostScalar, Any], Any]:
    compute = _binary(function)

    def method(self: HostScalar, other: Any) -> Any:
        result = compute(self, other)
        return result.pinned() if isinstance(result, HostScalar) else result

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *more: self.derive(function, self, *more)


class HostScalar:
    """Stands in for a number during a trace. Whatever Python gets to see of it, the trace depends on."""

    __slots__ = ("place", "script")

    def __init__(self, script: Script, place: int) -> None:
        self.script = script
        self.place = place

    @property
    def value(self) -> Any:
        return self.script.values[self.place]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The number's class, for `isinstance` in the user's code. A source has to keep its type."""
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__") == "abc":
            frame = frame.f_back
        return HostScalar if frame.f_code.co_filename.startswith(PACKAGE_FOLDER) else type(self.value)

    def pinned(self) -> Any:
        """The value, which later calls must then share."""
        self.script.decide(self.place)
        return self.value

    def derive(self, function: Callable[..., Any], *operands: object) -> Any:
        if self.script.recording:
            return self.script.call(function, *operands)
        return function(*[operand.value if isinstance(operand, HostScalar) else operand for operand in operands])

    def as_tensor(self, dtype: DType) -> Tensor:
        trace = current_trace()
        if trace is None or not self.script.recording:
            return apply(Constant(dtype, encode(self.pinned(), dtype)))
        tensor = Tensor._wrap(trace.own(self))
        return tensor if tensor._dtype is dtype else apply(Cast(dtype), tensor)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))
    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(abs)
    __round__, __floor__, __ceil__ = _unary(round), _unary(math.floor), _unary(math.ceil)

    def __array_ufunc__(self, function: Any, method: str, *operands: object, **options: object) -> Any:
        return self.derive(function, *operands) if method == "__call__" and not options else NotImplemented

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return repr(self.value)
