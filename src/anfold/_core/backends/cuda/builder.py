"""Builds the CUDA C++ of one kernel together with the arguments of one launch of it."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anfold._core.ir.dtypes import DType
from anfold._core.loops.launches import Operand

WARP = 32
BLOCK = 256  # threads; enough to hide latency, and few enough to leave each 255 registers
TILE = 16  # the side of a block's square of a generated product
VECTOR_BYTES = 16  # the widest access, and the alignment of the first element of every buffer that a kernel is given
MOST_ARGUMENT_WORDS = 4095  # a kernel's arguments may take 32,764 bytes

STATUS, ARENA, FIRST_BUFFER = range(3)  # a call's bases start with these, and go on with its inputs and outputs


class Place(NamedTuple):
    """An address, as one of a call's bases and a distance in bytes."""

    base: int
    offset: int = 0


def place_of(operand: Operand) -> Place:
    allocation = operand.allocation
    assert allocation is not None
    offset = operand.layout.offset * allocation.dtype.itemsize
    return (
        Place(ARENA, allocation.offset + offset)
        if allocation.slot is None
        else Place(FIRST_BUFFER + allocation.slot, offset)
    )


class Kernel(NamedTuple):
    """`body` knows its arguments as `given`, and the number of its block as `block`."""

    body: str
    blocks: int
    places: tuple[Place, ...]
    numbers: tuple[int, ...]
    threads: int = BLOCK  # of each block
    resident: int = 1  # blocks that must fit a multiprocessor together, which limits the registers of each thread

    @property
    def text(self) -> str:
        """The definition of a function called `kernel`. Launches that share it share their code."""
        parameter = f"const __grid_constant__ Arguments<{len(self.places)}, {len(self.numbers)}> given"
        bounds = f"{self.threads}, {self.resident}" if self.resident > 1 else self.threads
        return f"KERNEL({bounds}) kernel({parameter}) {{\n    const u32 block = blockIdx.x;\n{self.body}\n}}"


def joined(kernels: Sequence[Kernel]) -> list[Kernel]:
    """As few launches as can do the work of these, which have one body. Each takes a range of the blocks."""
    if len(kernels) == 1:
        return list(kernels)
    body, _, places, numbers, threads, resident = kernels[0]
    most, launches = MOST_ARGUMENT_WORDS // (len(places) + len(numbers) + 1), []
    for start in range(0, len(kernels), most):
        members = list(kernels[start : start + most])
        # The code depends on the count, so members without blocks round that up.
        members += [members[0]._replace(blocks=0)] * (min(most, 1 << (len(members) - 1).bit_length()) - len(members))
        *starts, blocks = itertools.accumulate([member.blocks for member in members], initial=0)
        out = Builder()
        out.define("Share", "share", f"share_of<{len(members)}, {len(places)}, {len(numbers)}>(given, block)")
        with out.block(""):
            out.line("const Share& given = share;")
            out.define("u32", "block", "share.block")
            for line in body.splitlines():
                out.line(line.removeprefix("    "))
        all_places = tuple(place for member in members for place in member.places)
        all_numbers = (*[number for member in members for number in member.numbers], *starts)
        launches.append(out.finish(blocks, threads, resident)._replace(places=all_places, numbers=all_numbers))
    return launches


class Builder:
    """Sizes come with the launch, so one kernel serves them all. Writing them into the code gains about 1%."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._places: list[Place] = []
        self._numbers: list[int] = []

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def define(self, type: str, name: str, value: str) -> str:
        self.line(f"{type} const {name} = {value};")
        return name

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def pointer(self, type: str, place: Place) -> str:
        self._places.append(place)
        return f"({type}*)given.places[{len(self._places) - 1}]"

    def number(self, value: int) -> str:
        """An i64 that comes with the launch."""
        self._numbers.append(value)
        return f"given.numbers[{len(self._numbers) - 1}]"

    def finish(self, blocks: int, threads: int = BLOCK, resident: int = 1) -> Kernel:
        numbers = tuple(self._numbers or [0])  # C++ has no empty arrays
        return Kernel("\n".join(self._lines), blocks, tuple(self._places), numbers, threads, resident)


_MEMORY_TYPES = {
    "bool": "b8", "uint8": "u8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64",
    "float16": "f16", "bfloat16": "bf16", "float32": "float", "float64": "double",
}  # fmt: skip
_REGISTER_TYPES = {**_MEMORY_TYPES, "bool": "bool", "float16": "float", "bfloat16": "float"}


def memory_type(dtype: DType) -> str:
    return _MEMORY_TYPES[dtype.name]


def register_type(dtype: DType) -> str:
    return _REGISTER_TYPES[dtype.name]
