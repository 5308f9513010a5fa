"""Kernels and plans as text."""

from anfold._core.loops.kernels import Access, Nest, Varies
from anfold._core.loops.launches import Allocation, Band, Operand, Plan
from anfold._core.loops.scalars import Statement


def format_nest(nest: Nest) -> str:
    notes = [f"{nest.outer} outer", f"{nest.inner} inner", *["scalar"] * (not nest.vector), *["long"] * nest.long]
    notes += [f"inner {nest.filtered} filtered by a{len(nest.accesses) - 1}"] * (nest.filtered is not None)
    notes += [f"in the order of a{len(nest.accesses) - 1}"] * nest.reordered
    lines = [f"for {nest.schedule.value}  # {', '.join(notes)}"]
    lines += [f"    {_format_statement(nest, number, statement)}" for number, statement in enumerate(nest.body)]
    return "\n".join(lines)


def _format_access(number: int, access: Access, index: list[str]) -> str:
    loops = [loop.name.lower() for loop in Varies if loop & access.varies]
    return f"a{number}[{', '.join(loops + index)}{':' * access.contiguous}]"


def _format_statement(nest: Nest, number: int, statement: Statement) -> str:
    action, dtype, operands, function, detail = statement
    names = [f"s{operand}" for operand in operands]
    if action == "store":
        return f"{_format_access(detail, nest.accesses[detail], names[1:])} {function}= {names[0]}"
    if action == "check":
        return f"check{detail}({', '.join(names)})"
    if action in ("load", "position"):
        text = f"{action} {_format_access(detail, nest.accesses[detail], names)}"
    elif action in ("literal", "constant"):
        text = str(detail) if action == "literal" else f"constant{detail}"
    else:
        text = f"{'' if action == 'apply' else action + ' '}{function}({', '.join(names)})"
    return f"s{number}: {dtype.name} = {text}"


def format_plan(plan: Plan) -> str:
    names: dict[Allocation | None, str] = {None: "position"}

    def place(operand: Operand) -> str:
        name = names.setdefault(operand.allocation, f"m{len(names) - 1}")
        private = "'" if operand.allocation and operand.allocation.slab else ""
        return f"{name}{private}+{operand.layout.offset}{list(operand.layout.strides)}"

    lines = []
    for band in plan.bands or [Band([launch]) for launch in plan.launches]:
        lines.append(f"band of {band.units} units, {band.grain} to a task:")
        for launch in band.launches:
            written, read = (", ".join(place(o) for o in launch.operands if o.writes is side) for side in (True, False))
            lines.append(f"    {written} = {launch.origin.name}{list(launch.shape)}({read})")
    return "\n".join(lines)
