"""Lets the products of a band fetch what the launches after them will touch."""

from anfold._core.backends.cpu.kernels import Multiply
from anfold._core.loops.launches import Band, Fetch, Launch, Operand, Plan
from anfold._core.passes.layout.placement import reach
from anfold._core.passes.lowering.slabs import slab_of

LEAST_BYTES = 8 << 10  # of one task's part of an operand
MOST_BYTES = 512 << 10  # that one product fetches for a task; more would push out what it has fetched


def fetch_ahead(plan: Plan) -> Plan:
    """A product leaves the memory system idle, and the loops round it wait for little else.

    matmul(these rows); add(these rows of x)   ->   matmul(these rows) while fetching those of x; add(...)

    Each product fetches up to and with the next one. The last of a band goes on to the start of the next task.
    """
    for band in plan.bands:
        products = [place for place, launch in enumerate(band.launches) if type(launch.kernel) is Multiply]
        if products and plan.typical(band.tasks) > 1 and not plan.typical(band.column_grain):
            count, first_touched = len(band.launches), _first_touched(plan, band)
            for place, following in zip(products, [*products[1:], products[0] + count]):
                launch, room, fetches = band.launches[place], MOST_BYTES, []
                for later in range(place + 1, following + 1):
                    for operand, nbytes in first_touched[later % count]:
                        if (needed := plan.typical(nbytes) * plan.typical(band.grain)) <= room:
                            room -= needed
                            fetches.append(Fetch(operand, nbytes, launch.rows // band.units, later >= count))
                launch.fetches = tuple(fetches)
    return plan


def _first_touched(plan: Plan, band: Band) -> list[list[tuple[Operand, int]]]:
    """For each launch, the shared operands that none before it has used, each with its bytes for a unit."""
    seen, found = set(), list[list[tuple[Operand, int]]]()
    for launch in band.launches:
        found.append([])
        for operand in launch.operands:
            allocation = operand.allocation
            is_new = allocation is not None and allocation not in seen and not plan.typical(allocation.slab)
            if is_new and (nbytes := _unit_bytes(plan, band, launch, operand)) is not None:
                seen.add(allocation)
                found[-1].append((operand, nbytes))
    return found


def _unit_bytes(plan: Plan, band: Band, launch: Launch, operand: Operand) -> int | None:
    """None unless the units take large parts one after the other, and use most of each."""
    assert operand.allocation is not None
    typical, units, grain = plan.typical, plan.typical(band.units), plan.typical(band.grain)
    if typical(operand.allocation.nbytes) * grain < LEAST_BYTES * units:
        return None
    slab = slab_of(launch, operand)
    if slab is None or typical(slab.parts) % units or 2 * typical(reach(operand.layout)) < typical(slab.pitch):
        return None
    nbytes = slab.pitch // band.units * operand.allocation.dtype.itemsize
    return nbytes if typical(nbytes) * grain >= LEAST_BYTES else None
