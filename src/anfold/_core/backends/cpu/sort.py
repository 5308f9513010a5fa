"""Generates a stable merge sort of each row's indices."""

from anfold._core.backends.cpu import elements
from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import I64, Module, Register, Variable
from anfold._core.loops.kernels import Sort

KEYS, ORDER, SCRATCH = range(3)


def generate_sort(module: Module, kernel: Sort) -> None:
    arguments = Arguments(module, 3, 0)
    function, element, length = arguments.function, elements.memory_type(kernel.dtype), arguments.extent(1)
    rounds = 64 - function.call("llvm.ctlz.i64", I64, length - 1, length.eq(0).like(0))
    with function.loop(arguments.row, arguments.row_end) as row:
        keys = arguments.address(KEYS).at(element, row * length)
        order, scratch = (arguments.address(operand).at(I64, row * length) for operand in (ORDER, SCRATCH))
        odd = (rounds & 1).ne(0)  # each round changes sides, and the last must end in the result
        source, target = Variable(odd.select(scratch, order)), Variable(odd.select(order, scratch))
        with function.loop(0, length) as place:
            source.get()[place] = place
        with function.loop(0, rounds) as number:
            half, merged = function.word(1) << number, target.get()
            with function.loop(0, length, half * 2) as start:
                bounds = (start, (start + half).at_most(length), (start + half * 2).at_most(length))
                _merge(kernel, keys, source.get(), merged, *bounds)
            target.set(source.get())
            source.set(merged)


def _merge(
    kernel: Sort, keys: Register, source: Register, target: Register, start: Register, middle: Register, end: Register
) -> None:
    function, element = keys.function, elements.memory_type(kernel.dtype)
    left, right = Variable(start), Variable(middle)
    with function.loop(start, end) as place:
        indices = [source[side.get().at_most(end - 1)] for side in (left, right)]
        first, second = (elements.decode(keys.at(element, index).load(element), kernel.dtype) for index in indices)
        low, high = (first, second) if kernel.descending else (second, first)
        overtakes = low.compare("lt", high, kernel.dtype.is_signed) | (high.ne(high) & low.eq(low))
        takes_right = (right.get() < end) & ((left.get() >= middle) | overtakes)
        target[place] = takes_right.select(indices[1], indices[0])
        right.set(right.get() + takes_right.convert("zext", I64))
        left.set(left.get() + (~takes_right).convert("zext", I64))
