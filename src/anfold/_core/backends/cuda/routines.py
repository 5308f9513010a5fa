"""Launches of the prelude's own kernels: sorting, grouping, and the products that cuBLASLt does not take."""

from anfold._core.backends.cuda.builder import BLOCK, TILE, Builder, Kernel, Place, memory_type, place_of, register_type
from anfold._core.ir.dtypes import int64
from anfold._core.loops.kernels import Sort
from anfold._core.loops.launches import Launch

ALLOTTED = 16  # groups for which one thread finds room, since all threads ask for it at one address


def generate_sort(launch: Launch, sort: Sort) -> list[Kernel]:
    """A launch for each round of merging. They alternate between two buffers, and the last writes the wanted ranks."""
    (rows, length), type = launch.shape, memory_type(sort.dtype)
    keys, result, (base, offset) = map(place_of, launch.operands)
    sides = [Place(base, offset + side * rows * length * int64.itemsize) for side in range(2)]
    rounds, kernels = max((length - 1).bit_length(), 1), []
    for number in range(rounds):
        out, source = Builder(), sides[number % 2]
        target, ranks = (result, launch.details) if number == rounds - 1 else (sides[1 - number % 2], (0, length))
        arguments = [out.pointer(type, keys), out.pointer("i64", source), out.pointer("i64", target)]
        arguments += map(out.number, (rows * length, length, 1 << number, *ranks))
        out.line(f"merge_runs<{type}, {int(sort.descending)}>({', '.join(arguments)});")
        kernels.append(out.finish(-(-rows * length // BLOCK)))
    return kernels


def generate_grouping(launch: Launch) -> list[Kernel]:
    """A launch for each stage of a counting sort."""
    (keys, _, counts), kernels = launch.operands, []
    length, targets = keys.layout.size, counts.layout.size - 1
    for stage, threads in enumerate((targets + 1, length, -(-targets // ALLOTTED), length)):
        out = Builder()
        arguments = [*map(out.pointer, ("i64", "i32", "i32"), map(place_of, launch.operands))]
        out.line(f"group<{stage}, {ALLOTTED}>({', '.join([*arguments, out.number(length), out.number(targets)])});")
        kernels.append(out.finish(-(-threads // BLOCK)))
    return kernels


def generate_product(launch: Launch) -> Kernel:
    dtype, *_ = dtypes = [each.allocation.dtype for each in launch.operands if each.allocation]
    out, type, (left, right, _) = Builder(), memory_type(dtype), (operand.layout for operand in launch.operands)
    (batch, rows, depth), columns = left.shape, right.shape[-1]
    pointers = ", ".join(map(out.pointer, map(memory_type, dtypes), map(place_of, launch.operands)))
    sizes = ", ".join(map(out.number, (rows, depth, columns, *left.strides, *right.strides)))
    out.line(
        f"multiply<{type}, {register_type(dtype) if dtype.is_floating_point else 'u64'}>({pointers}, {{{sizes}}});"
    )
    return out.finish(batch * -(-rows // TILE) * -(-columns // TILE))
