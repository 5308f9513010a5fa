"""A small typed builder of LLVM IR. It writes text directly, which is many times faster than building objects."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

PART_LINES = 1600  # LLVM takes about 25 ms for these, and 3 ms for setting up one more module


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def bits(self) -> int:
        return {"float": 32, "double": 64, "ptr": 64}.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """As it is spelt in the name of an intrinsic."""
        return f"v{self.lanes}" * (self.lanes > 1) + (f"f{self.bits}" if self.is_float else self.element)

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)


I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F32, F64, POINTER, VOID = Type("float"), Type("double"), Type("ptr"), Type("void")

Like: TypeAlias = "Register | int | float"
_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


class Register:
    """An LLVM value. Operators are signed, take Python numbers, and spread a scalar over the other side's lanes."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function = function
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Like) -> Register:
        return other if isinstance(other, Register) else self.function.constant(self.type, other)

    def paired(self, other: Like) -> tuple[Register, Register]:
        other = self.like(other)
        lanes = max(self.type.lanes, other.type.lanes)
        return self.spread(lanes), other.spread(lanes)

    def binary(self, integer: str, floating: str, other: Like) -> Register:
        left, right = self.paired(other)
        return self.function.emit(left.type, f"{floating if left.type.is_float else integer} {left}, {right.name}")

    def __add__(self, other: Like) -> Register:
        return self.binary("add", "fadd", other)

    def __sub__(self, other: Like) -> Register:
        return self.binary("sub", "fsub", other)

    def __rsub__(self, other: float) -> Register:
        return self.like(other) - self

    def __mul__(self, other: Like) -> Register:
        return self.binary("mul", "fmul", other)

    def __truediv__(self, other: Like) -> Register:
        return self.binary("sdiv", "fdiv", other)

    def __floordiv__(self, other: Like) -> Register:
        """For numbers that are not negative."""
        return self.binary("udiv", "", other)

    def __mod__(self, other: Like) -> Register:
        """For numbers that are not negative."""
        return self.binary("urem", "", other)

    def __and__(self, other: Like) -> Register:
        return self.binary("and", "", other)

    def __or__(self, other: Like) -> Register:
        return self.binary("or", "", other)

    def __xor__(self, other: Like) -> Register:
        return self.binary("xor", "", other)

    def __lshift__(self, other: Like) -> Register:
        return self.binary("shl", "", other)

    def __rshift__(self, other: Like) -> Register:
        return self.binary("ashr", "", other)

    def shift_down(self, other: Like) -> Register:
        """Shift right, filling with zeros."""
        return self.binary("lshr", "", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __neg__(self) -> Register:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def compare(self, relation: str, other: Like, signed: bool = True) -> Register:
        left, right = self.paired(other)
        sign = "" if relation in ("eq", "ne") else "s" if signed else "u"
        opcode = f"fcmp {_PREDICATES[relation]}" if left.type.is_float else f"icmp {sign}{relation}"
        return self.function.emit(I1.times(left.type.lanes), f"{opcode} {left}, {right.name}")

    def __lt__(self, other: Like) -> Register:
        return self.compare("lt", other)

    def __le__(self, other: Like) -> Register:
        return self.compare("le", other)

    def __gt__(self, other: Like) -> Register:
        return self.compare("gt", other)

    def __ge__(self, other: Like) -> Register:
        return self.compare("ge", other)

    def eq(self, other: Like) -> Register:
        return self.compare("eq", other)

    def ne(self, other: Like) -> Register:
        return self.compare("ne", other)

    def select(self, chosen: Like, other: Like) -> Register:
        """Two numbers become words."""
        first = other.like(chosen) if isinstance(other, Register) else self.function.word(chosen)
        first, second = first.spread(max(self.type.lanes, first.type.lanes)).paired(other)
        return self.function.emit(first.type, f"select {self}, {first}, {second}")

    def any(self) -> Register:
        """Whether this condition holds in some lane."""
        return (
            self if self.type.lanes == 1 else self.function.call(f"llvm.vector.reduce.or.{self.type.suffix}", I1, self)
        )

    def at_most(self, limit: Like) -> Register:
        """NaN stays NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Like) -> Register:
        return (self < limit).select(limit, self)

    def intrinsic(self, name: str, *others: Like) -> Register:
        """An LLVM intrinsic whose operands and result have one type."""
        operands = [self, *map(self.like, others)]
        type = self.type.times(max(operand.type.lanes for operand in operands))
        return self.function.call(f"llvm.{name}.{type.suffix}", type, *[each.spread(type.lanes) for each in operands])

    def multiply_add(self, factor: Like, addend: Like) -> Register:
        return self.intrinsic("fmuladd", factor, addend)

    def convert(self, opcode: str, element: Type) -> Register:
        type = element.times(self.type.lanes)
        return self if type == self.type else self.function.emit(type, f"{opcode} {self} to {type}")

    def spread(self, lanes: int) -> Register:
        if self.type.lanes == lanes:
            return self
        single = self.function.undefined(self.type.times(lanes)).with_lane(0, self)
        return single.shuffle(single, [0] * lanes)

    def lane(self, number: Like) -> Register:
        if self.type.lanes == 1:
            return self
        return self.function.emit(self.type.times(1), f"extractelement {self}, {self.function.word(number)}")

    def with_lane(self, number: Like, value: Register) -> Register:
        return self.function.emit(self.type, f"insertelement {self}, {value}, {self.function.word(number)}")

    def shuffle(self, other: Register, picks: Sequence[int]) -> Register:
        if len(picks) == 1:
            return self.lane(picks[0])
        mask = ", ".join([f"i32 {pick}" for pick in picks])
        return self.function.emit(
            self.type.times(len(picks)), f"shufflevector {self}, {other}, <{len(picks)} x i32> <{mask}>"
        )

    def at(self, element: Type, index: Like) -> Register:
        """This pointer, moved by `index` elements."""
        return self.function.emit(POINTER, f"getelementptr {element.element}, {self}, {self.function.word(index)}")

    def load(self, type: Type, mask: Register | None = None) -> Register:
        if mask is None:
            return self.function.emit(type, f"load {type}, {self}, align 1")
        return self.function.call(
            f"llvm.masked.load.{type.suffix}.p0", type, self, mask, self.function.constant(type, 0)
        )

    def store(self, value: Register, mask: Register | None = None) -> None:
        if mask is None:
            self.function.line(f"store {value}, {self}, align 1")
        else:
            self.function.call(f"llvm.masked.store.{value.type.suffix}.p0", VOID, value, self, mask)

    def store_first(self, count: Register, value: Register) -> None:
        """Store fewer lanes than `value` has, by halves: a masked store takes some processors dozens of cycles."""
        address = self
        while half := value.type.lanes // 2:
            low, high = value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half))
            taken = count & half
            with self.function.when(taken.ne(0)):
                address.store(low)
            address, value = address.at(value.type, taken), taken.ne(0).select(high, low)

    def __getitem__(self, index: Like) -> Register:
        """The 64-bit word at this pointer."""
        return self.at(I64, index).load(I64)

    def __setitem__(self, index: Like, value: Like) -> None:
        self.at(I64, index).store(self.function.word(value))

    def pointer(self, index: Like) -> Register:
        """The word at this pointer, as an address."""
        return self.at(I64, index).load(POINTER)

    def prefetch(self, level: int = 1) -> None:
        """Ask for the line at this pointer, which need not be valid, to be in the cache of that level."""
        function = self.function
        function.call("llvm.prefetch.p0", VOID, self, *[function.constant(I32, flag) for flag in (0, 4 - level, 1)])

    def load_atomic(self) -> Register:
        return self.function.emit(I64, f"load atomic i64, {self} seq_cst, align 8")

    def update_atomic(self, operation: str, value: Like) -> Register:
        """Apply `operation` to the word at this pointer, and give what it held."""
        return self.function.emit(I64, f"atomicrmw {operation} {self}, {self.function.word(value)} seq_cst")

    def replace_atomic(self, expected: Like, new: Like) -> Register:
        """Whether the word at this pointer was `expected`, and so has become `new`."""
        function = self.function
        text = f"cmpxchg {self}, {function.word(expected)}, {function.word(new)} seq_cst seq_cst"
        return function.emit(I1, f"extractvalue {function.emit(Type('{ i64, i1 }'), text)}, 1")


class Variable:
    """A value that loops and branches may change. LLVM turns it into registers."""

    def __init__(self, first: Register) -> None:
        self.type = first.type
        self.slot = first.function.reserve(first.type)
        self.set(first)

    def get(self) -> Register:
        return self.slot.load(self.type)

    def set(self, value: Register) -> None:
        self.slot.store(value)


class Module:
    def __init__(self, attributes: str = "") -> None:
        self.attributes = attributes
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def function(self, name: str, result: Type, parameters: Sequence[Type]) -> Function:
        self.functions[name] = Function(self, name, result, parameters)
        return self.functions[name]

    def __str__(self) -> str:
        return self._text_of(self.functions)

    def parts(self) -> Iterator[str]:
        """Its text as modules of whole functions, which can be compiled side by side and then linked."""
        names, lines = list[str](), 0
        for name, function in reversed(self.functions.items()):  # the entry is written last, and takes longest
            if names and lines + function.length > PART_LINES:
                yield self._text_of(names)
                names, lines = [], 0
            names.insert(0, name)
            lines += function.length
        yield self._text_of(names)

    def _text_of(self, names: Collection[str]) -> str:
        external = [text for name, text in self.declarations.items() if name not in names]
        return "\n".join([*external, *[str(self.functions[name]) for name in names]])


class Function:
    def __init__(self, module: Module, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self.module = module
        self.name = name
        self.result = result
        self.parameters = [Register(self, type, f"%p{number}") for number, type in enumerate(parameters)]
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f"define {self.result} @{self.name}({parameters}) nounwind {self.module.attributes} {{"
        return "\n".join([head, *self._stack, *self._lines, "ret void" if self.result == VOID else "unreachable", "}"])

    @property
    def length(self) -> int:
        return len(self._lines)

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, type: Type, text: str) -> Register:
        name = self.fresh("%r")
        self._lines.append(f"{name} = {text}")
        return Register(self, type, name)

    def constant(self, type: Type, number: float) -> Register:
        if type.is_float:
            exact = struct.unpack("f", struct.pack("f", number))[0] if type.bits == 32 else float(number)
            text = "0x" + struct.pack(">d", exact).hex()
        else:
            half = 1 << (type.bits - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Register(self, type, text if type.lanes == 1 else f"splat ({type.element} {text})")

    def word(self, number: Like) -> Register:
        return number if isinstance(number, Register) else Register(self, I64, str(number))

    def undefined(self, type: Type) -> Register:
        return Register(self, type, "poison")

    def lane_numbers(self, element: Type, lanes: int) -> Register:
        return Register(self, element.times(lanes), f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>")

    def first_lanes(self, count: Register, lanes: int) -> Register:
        """The mask of the first `count` lanes."""
        return self.lane_numbers(I32, lanes) < count.convert("trunc", I32)

    def reserve(self, type: Type, count: Like = 1) -> Register:
        """Memory on the stack. With a count known only at run time, it is taken each time that this point is passed."""
        text = f"alloca {type}, {self.word(count)}" + ("" if isinstance(count, int) and count == 1 else ", align 64")
        if isinstance(count, Register):
            return self.emit(POINTER, text)
        self._stack.append(f"{(name := self.fresh('%r'))} = {text}")
        return Register(self, POINTER, name)

    def call(self, callee: str | Register, result: Type, *arguments: Like) -> Register:
        registers = [self.word(argument) for argument in arguments]
        if isinstance(callee, str):
            types = ", ".join([str(register.type) for register in registers])
            self.module.declarations.setdefault(callee, f"declare {result} @{callee}({types})")
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {result} {name}({', '.join(map(str, registers))})"
        if result != VOID:
            return self.emit(result, text)
        self.line(text)
        return self.undefined(VOID)

    def opaque(self, word: Register) -> Register:
        """The same word, about which the optimiser knows nothing."""
        return self.emit(I64, f'call i64 asm "", "=r,0"({word})')

    def give(self, value: Register | None = None) -> None:
        """Return from the function."""
        self.line(f"ret {value or 'void'}\n{self.fresh('unused')}:")

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        then, done = self.fresh("then"), self.fresh("done")
        self.line(f"br {condition}, label %{then}, label %{done}\n{then}:")
        yield
        self.line(f"br label %{done}\n{done}:")

    def either(self, condition: Register) -> Iterator[bool]:
        """Iterate to build both sides of a branch: the one for True, and then the one for False."""
        then, otherwise, done = self.fresh("then"), self.fresh("else"), self.fresh("done")
        self.line(f"br {condition}, label %{then}, label %{otherwise}\n{then}:")
        yield True
        self.line(f"br label %{done}\n{otherwise}:")
        yield False
        self.line(f"br label %{done}\n{done}:")

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Run the body, and again for as long as it leaves the variable true."""
        again, body, done = Variable(self.constant(I1, 1)), self.fresh("loop"), self.fresh("done")
        self.line(f"br label %{body}\n{body}:")
        yield again
        self.line(f"br {again.get()}, label %{body}, label %{done}\n{done}:")

    @contextlib.contextmanager
    def loop(self, start: Like, stop: Like, step: Like = 1, at_least_once: bool = False) -> Iterator[Register]:
        counter = Variable(self.word(start))
        with contextlib.nullcontext() if at_least_once else self.when(self.word(start) < stop), self.repeat() as again:
            index = counter.get()
            yield index
            following = index.binary("add nsw", "", step)
            counter.set(following)
            again.set(following < stop)
