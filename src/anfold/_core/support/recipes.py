"""Records what code does with some numbers, so that it can be done again for other numbers without the code.

The code gets a `Varying` in the place of each number. That behaves like the number, and notes in a `Recipe` all
arithmetic on it and the answer to each question about it. For other numbers the recipe repeats the arithmetic, and
applies only if every answer is the same: the code would then have taken the same path, so the result is exactly its
result. Whatever needs the plain number, such as `range`, asks the question "is it still this number?".

Only hashing asks nothing, as a `Varying` hashes by identity. A dictionary may so miss a key that is equal, which does
no harm to a cache. The code that is recorded never imports this module: `sizes.py` has all that it needs.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import numbers
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

Slots = list[Any]
Picker = Callable[[Sequence[Any]], Any]  # gives the values of some slots
Operation = tuple[int, Callable[..., Any], Picker, Any]  # a slot, a function, its operands, and the answer it must give
Building = tuple[int, Callable[[Any], Any], Picker]  # a slot, what makes an object for it, and that object's parts

FITS_BEFORE_COMPILING = 32  # by then a stage has taken about as long as compiling it does

_PLACES = range(sys.maxsize)  # from these a picker gives the numbers of its slots
_SIGNS = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "//", operator.mod: "%",
    operator.eq: "==", operator.ne: "!=", operator.lt: "<", operator.le: "<=",
}  # fmt: skip
_ANY = object()  # what an operation expects if it asks no question
_PLAIN = frozenset({int, bool, float, bytes, str, type(None)})
_recording = contextvars.ContextVar("recording", default=False)


class Stage:
    """Operations that each fill one slot, and the result that they lead to.

    Stages are followed in order, on one copy of their recorder's slots.
    """

    def __init__(self, arithmetic: list[Operation], building: list[Building], result: Picker) -> None:
        self._arithmetic, self._building, self._result = arithmetic, building, result
        self._asked_first: set[int] = set()
        self._fits, self._compiled = 0, cast("Callable[[Slots], bool] | None", None)

    def follow(self, slots: Slots) -> Any:
        """A new result, or None if the code would take another path."""
        try:
            if not (self._compiled or self._interpret)(slots):
                return None
        except (ArithmeticError, ValueError, LookupError):  # on numbers that a later question would have turned away
            return None
        for slot, make, parts in self._building:
            slots[slot] = make(parts(slots))
        return self._result(slots)[0]

    def _interpret(self, slots: Slots) -> bool:
        for slot, function, operands, expected in self._arithmetic:
            slots[slot] = result = function(*operands(slots))
            if expected is not _ANY and result != expected:
                self._ask_first(slot)
                return False
        self._fits += 1
        if self._fits == FITS_BEFORE_COMPILING:
            self._compiled = _as_function(self._arithmetic)
        return True

    def _ask_first(self, question: int) -> None:
        """Move a question that has turned numbers away to the front, with the operations that it needs."""
        if question not in self._asked_first:
            needed = _needed_for({question}, self._arithmetic)
            self._arithmetic = sorted(self._arithmetic, key=lambda each: each[0] not in needed)
            self._asked_first.add(question)


def _needed_for(needed: set[int], arithmetic: Sequence[Operation]) -> set[int]:
    for slot, _, operands, _ in reversed(arithmetic):
        if slot in needed:
            needed.update(operands(_PLACES))
    return needed


def _as_function(arithmetic: Sequence[Operation]) -> Callable[[Slots], bool]:
    """The operations as straight-line Python, with lines such as `s[7] = s[0] * s[5]`."""
    lines, names = ["def follow(s):"], dict[str, Any]()
    for slot, function, operands, expected in arithmetic:
        parts = [f"s[{place}]" for place in operands(_PLACES)]
        if function in _SIGNS:
            value = f" {_SIGNS[function]} ".join(parts)
        else:
            value, names[f"f{slot}"] = f"f{slot}({', '.join(parts)})", function
        if expected is _ANY:
            lines.append(f"s[{slot}] = {value}")
        else:
            lines.append(f"if ({value}) != e{slot}: return False")
            names[f"e{slot}"] = expected
    exec("\n ".join([*lines, "return True"]), names)
    return cast("Callable[[Slots], bool]", names.pop("follow"))


class Recipe(NamedTuple):
    """All that some code has done, as one stage. The first slots are for the inputs."""

    slots: Slots
    stage: Stage

    def follow(self, inputs: Sequence[Any]) -> Any:
        slots = self.slots.copy()
        slots[: len(inputs)] = inputs
        return self.stage.follow(slots)


class Recorder:
    """Writes a recipe. Its `inputs` are to be given to the code."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.slots: Slots = [None] * len(values)
        self._arithmetic, self._building = list[Operation](), list[Building]()  # since the last stage
        self._built: dict[int, tuple[int | None, object]] = {}  # by identity, which is safe while they are held here
        self.results: dict[Hashable, Any] = {}  # of the operations so far, none of which is recorded twice
        self.inputs = [Varying(self, slot, value) for slot, value in enumerate(values)]

    def once(self, key: tuple[Any, ...], asks: bool = False) -> Any:
        result = self.results.get(key)
        return self.add(key, asks) if result is None else result

    def add(self, key: tuple[Any, ...], asks: bool, reuse: bool = True) -> Any:
        """Call `key[0]` on the rest. An operation that `asks` gives the plain answer."""
        function, *operands = key
        value = function(*map(_plain, operands))
        picker, slot = self._picker([self._slot_of(x) for x in operands], operands), self._new_slot()
        self._arithmetic.append((slot, function, picker, value if asks else _ANY))
        result = self.results[key if reuse else slot] = value if asks else Varying(self, slot, value)
        return result

    def finish(self, result: object) -> Recipe:
        """Note how to build `result`, of tuples, lists and dataclasses. All that can change is built anew.

        Only the arithmetic that a question or the result depends on is kept.
        """
        picker = self._picker([self._built_in(result)], [result])
        pickers = [picker, *[parts for _, _, parts in self._building]]
        needed = {slot for slot, _, _, expected in self._arithmetic if expected is not _ANY}
        needed = _needed_for(needed.union(*[each(_PLACES) for each in pickers]), self._arithmetic)
        return Recipe(
            self.slots, Stage([each for each in self._arithmetic if each[0] in needed], self._building, picker)
        )

    def finish_stage(self, result: object) -> Stage:
        """Like `finish`, for code whose result so far is needed before its later inputs are known."""
        picker = self._picker([self._built_in(result)], [result])
        stage, self._arithmetic, self._building = Stage(self._arithmetic, self._building, picker), [], []
        return stage

    def close(self) -> None:
        """Caches may still hold a `Varying`. From now on it equals only itself, and any other use of it fails."""
        for each in (*self.inputs, *self.results.values()):
            if type(each) is Varying:
                each.recorder = each.value = each.base = None
        vars(self).clear()

    def _new_slot(self, value: object = None) -> int:
        self.slots.append(value)
        return len(self.slots) - 1

    def _picker(self, slots: Sequence[int | None], values: Sequence[Any]) -> Picker:
        """Values without a slot are always the same, and get one now."""
        places = [self._new_slot(value) if slot is None else slot for slot, value in zip(slots, values)]
        if len(places) > 1:
            return operator.itemgetter(*places)
        return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))

    def _slot_of(self, x: Any) -> int | None:
        if type(x) is Varying:
            return x.slot
        return self._slot_of(self.add((_tuple, type(x), *x), False, False)) if recorder_of(x) else None

    def _built_in(self, x: Any) -> int | None:
        """The slot in which `x` is built, or None if this very object serves every time."""
        kind: Any = type(x)
        if kind in _PLAIN:
            return None
        if kind is Varying:
            assert x.recorder is self, "a cache has handed out a number of another recording"
            return cast("int", x.slot)
        if id(x) not in self._built:
            make, parts_of, changes = _how_to_rebuild(kind)
            parts, slot = parts_of(x), None
            slots = [*map(self._built_in, parts)]
            if changes or slots.count(None) < len(slots):
                picker, slot = self._picker(slots, parts), self._new_slot()
                self._building.append((slot, make, picker))
            self._built[id(x)] = slot, x
        return self._built[id(x)][0]


@contextlib.contextmanager
def recording(values: Sequence[Any]) -> Iterator[Recorder]:
    recorder, before = Recorder(values), _recording.set(True)
    try:
        yield recorder
    finally:
        _recording.reset(before)
        recorder.close()


is_recording = _recording.get


@functools.cache
def _how_to_rebuild(kind: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Sequence[Any]], bool]:
    """What makes an object of this type from its parts, what gives those, and whether it can be changed."""
    assert not issubclass(kind, dict | set), "a recipe cannot build this"
    if issubclass(kind, tuple | list):
        return kind if kind in (tuple, list) else functools.partial(tuple.__new__, kind), tuple, kind is list
    names = [each.name for each in dataclasses.fields(kind) if each.init] if dataclasses.is_dataclass(kind) else []
    changes = bool(names) and not kind.__dataclass_params__.frozen
    return lambda parts: kind(*parts), lambda x: [getattr(x, name) for name in names], changes


def _tuple(kind: type, *parts: Any) -> Any:
    return tuple.__new__(kind, parts)


def recorder_of(x: Any) -> Recorder | None:
    """That of the varying numbers in `x`, if it is or holds any."""
    if type(x) is Varying:
        return cast("Recorder", x.recorder)
    return next(filter(None, map(recorder_of, x)), None) if isinstance(x, tuple) else None


def _plain(x: Any) -> Any:
    return x.value if type(x) is Varying else _tuple(type(x), *map(_plain, x)) if isinstance(x, tuple) else x


def _operator(function: Callable[..., Any], asks: bool = False, swap: bool = False, shortcut: Any = None) -> Any:
    """A method of `Varying`. For whole numbers `shortcut` comes first, and gives None where it knows no better."""

    def method(self: Varying, other: Any) -> Any:
        kind, recorder = type(other), self.recorder
        if recorder is None:
            return NotImplemented
        key = (function, other, self) if swap else (function, self, other)
        if kind is not int and (kind is not Varying or other.recorder is not recorder):
            # These are not looked up, since 2.0 equals 2 and gives another result.
            return recorder.add(key, asks, False) if isinstance(other, numbers.Number | bytes) else NotImplemented
        result = recorder.results.get(key)
        if result is None and shortcut and type(self.value) is int and (kind is int or type(other.value) is int):
            result = recorder.results[key] = shortcut(self, other, key)
        return recorder.add(key, asks) if result is None else result

    return method


# Nearly all sizes and strides are whole multiples of a few others. Knowing that spares most operations and questions.


def _times(x: Varying, other: Any, _: object = None) -> Any:
    base, factor = x.base, x.factor * (other if type(other) is int else other.factor)
    if type(other) is Varying:
        base = x.recorder.once((operator.mul, *sorted((base, other.base), key=lambda each: each.slot)))
    if factor in (0, 1):
        return base if factor else 0
    result = x.recorder.once((operator.mul, base, factor))
    result.base, result.factor = base, factor
    return result


def _divided(x: Varying, other: Any, _: object) -> Any:
    if type(other) is int:
        return _times(x.base, x.factor // other) if x.factor % other == 0 else None
    return x.factor // other.factor if x.base is other.base and x.is_positive() else None


def _compared(x: Varying, other: Any, key: tuple[Any, ...]) -> bool | None:
    settled = other < x.factor if type(other) is int else other.base is x.base
    if settled and x.is_positive():
        return bool(key[0](*map(_plain, key[1:])))
    if type(other) is Varying and key[0] in (operator.eq, operator.ne) and x.value == other.value:
        answer: bool = x.recorder.add(key, True)
        older, newer = sorted((x, other), key=lambda each: each.base.slot)
        newer.base, newer.factor = older.base, older.factor
        return answer
    return None


def _plus(x: Varying, other: Any, _: object) -> Any:
    return x if type(other) is int and not other else None


def _fixing(function: Any) -> Any:
    """A method that gives the plain result, so that the recipe holds only for this very number."""

    def method(self: Varying, *others: Any) -> Any:
        self.recorder.add((repr, self), True)
        return function(self.value, *others)

    return method


class Varying:
    """A number, or something computed from numbers, that may be another when its recipe is followed."""

    __slots__ = ("base", "factor", "recorder", "slot", "value")

    def __init__(self, recorder: Recorder, slot: int, value: Any) -> None:
        self.recorder: Any = recorder
        self.slot = slot
        self.value = value
        self.base: Any = self  # the value is always `factor` times that of `base`
        self.factor = 1

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.value)

    def is_positive(self) -> bool:
        return self.factor > 0 and self.recorder.once((operator.lt, 0, self.base), True)

    __add__ = __radd__ = _operator(operator.add, shortcut=_plus)
    __mul__ = __rmul__ = _operator(operator.mul, shortcut=_times)
    __sub__, __rsub__ = _operator(operator.sub, shortcut=_plus), _operator(operator.sub, swap=True)
    __floordiv__ = _operator(operator.floordiv, shortcut=_divided)
    __rfloordiv__ = _operator(operator.floordiv, swap=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, swap=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, swap=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, swap=True)
    __eq__, __ne__ = (_operator(each, True, False, _compared) for each in (operator.eq, operator.ne))
    __lt__, __gt__ = (_operator(operator.lt, True, swap, _compared) for swap in (False, True))
    __le__, __ge__ = (_operator(operator.le, True, swap, _compared) for swap in (False, True))
    __index__, __int__, __float__, __bytes__ = map(_fixing, (operator.index, int, float, bytes))
    __repr__, __format__, __getattr__ = map(_fixing, (repr, format, getattr))
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __getitem__(self, index: int) -> Any:
        return self.recorder.once((operator.getitem, self, index))

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self + 0


def present_value(number: Any) -> Any:
    """The plain number, without any question. The recipe will use this one whatever its inputs are."""
    return number.value if type(number) is Varying else number
