"""Generates the routine that lays out the right operand of a product in panels."""

from anfold._core.backends.cpu.arguments import Arguments
from anfold._core.backends.cpu.builder import Module, Register, Type, Variable
from anfold._core.backends.cpu.elements import memory_type
from anfold._core.backends.cpu.kernels import Pack
from anfold._core.backends.cpu.target import SHUFFLE_BYTES, TILE_VECTORS, Processor
from anfold._core.backends.cpu.transpose import transposed

SOURCE, TARGET = range(2)
STEPS_TOGETHER = 16  # of depth, copied for all panels before going deeper, so that the source is read along its rows


def generate_pack(module: Module, kernel: Pack, processor: Processor) -> None:
    arguments = Arguments(module, 2, 2)
    function, element, panel = arguments.function, memory_type(kernel.dtype), processor.panel_columns(kernel.dtype)
    first_depth_axis = arguments.detail(0)
    run_axis = first_depth_axis + arguments.detail(1) - 1
    run, step, across = (
        arguments.extent(run_axis),
        arguments.stride(run_axis, SOURCE),
        arguments.stride(run_axis + 1, SOURCE),
    )
    segments, panel_pitch = arguments.count(first_depth_axis, run_axis), arguments.stride(run_axis + 1, TARGET)
    together = across.eq(1).select(STEPS_TOGETHER, run)
    with function.loop(arguments.row * segments, arguments.row_end * segments, at_least_once=True) as segment:
        offsets = arguments.offsets(segment, function.word(0), run_axis, [SOURCE, TARGET])
        source, target = (arguments.address(operand).at(element, offset) for operand, offset in enumerate(offsets))
        with (
            function.loop(0, run, together, at_least_once=True) as first,
            function.loop(arguments.column, arguments.column_end, panel, at_least_once=True) as column,
        ):
            _pack_panel(
                source.at(element, column * across + first * step),
                target.at(element, column // panel * panel_pitch + first * panel),
                element.times(panel),
                ((run - first).at_most(together), step),
                ((arguments.column_end - column).at_most(panel), across),
            )


def _pack_panel(
    source: Register, target: Register, row: Type, depth: tuple[Register, Register], columns: tuple[Register, Register]
) -> None:
    """`depth` and `columns` are each a count and the source's stride."""
    function, element, (steps, step), (count, across) = source.function, row.times(1), depth, columns
    done, group = Variable(function.word(0)), 8 * SHUFFLE_BYTES // element.bits
    with function.when(across.eq(1)):
        mask = function.first_lanes(count, row.lanes)
        with function.loop(0, steps) as index:
            target.at(element, index * row.lanes).store(source.at(element, index * step).load(row, mask))
        done.set(steps)
    with function.when(across.ne(1) & step.eq(1)):
        done.set(steps & -group)
        vector = row.lanes // TILE_VECTORS
        with function.loop(0, row.lanes, vector, at_least_once=True) as first:
            lines = [source.at(element, (first + lane).at_most(count - 1) * across) for lane in range(vector)]
            with function.loop(0, done.get(), group) as index:
                parts = [line.at(element, index).load(element.times(group)) for line in lines]
                for number, turned in enumerate(transposed(parts)):
                    target.at(element, (index + number) * row.lanes + first).store(turned)
    with function.when(done.get() < steps), function.loop(0, row.lanes, at_least_once=True) as column:
        line = source.at(element, column.at_most(count - 1) * across)
        with function.loop(done.get(), steps) as index:
            target.at(element, index * row.lanes + column).store(line.at(element, index * step).load(element))
