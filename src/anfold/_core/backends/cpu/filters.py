"""Generates a loop over only those steps that belong to one share of a scatter."""

import contextlib
from collections.abc import Iterator

from anfold._core.backends.cpu.builder import I1, I8, I64, Register, Variable
from anfold._core.backends.cpu.kernels import FILTER_STEPS

BLOCK_STEPS = 8192  # that are filtered at a time, so that the list of those that pass stays in cache


@contextlib.contextmanager
def filtered_loop(
    owners: Register, share: Register, extent: Register, scratch: Register, lead: int
) -> Iterator[tuple[Register, Register]]:
    """The steps below `extent` whose byte at `owners` is `share`, each with the distance to the one `lead` after it.

    The steps are listed in `scratch` first, so that the body has no branch to mispredict and knows what to prefetch.
    """
    function, own = owners.function, share.convert("trunc", I8).spread(FILTER_STEPS)
    with function.loop(0, extent, BLOCK_STEPS, at_least_once=True) as start:
        count = Variable(function.word(0))
        with function.loop(start, (start + BLOCK_STEPS).at_most(extent), FILTER_STEPS, at_least_once=True) as first:
            found = owners.at(I8, first).load(own.type).eq(own)
            present = function.word(-1).shift_down((first + FILTER_STEPS - extent).at_least(0))
            bits = Variable(function.emit(I64, f"bitcast {found} to {I64}") & present)
            with function.when(bits.get().ne(0)), function.repeat() as again:
                left = bits.get()
                scratch[count.get()] = first + function.call("llvm.cttz.i64", I64, left, function.constant(I1, 1))
                count.set(count.get() + 1)
                bits.set(left & (left - 1))
                again.set(bits.get().ne(0))
        total = count.get()
        with function.loop(0, total) as place:
            step = scratch[place]
            yield step, scratch[(place + lead).at_most(total - 1)] - step
