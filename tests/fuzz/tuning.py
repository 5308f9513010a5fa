"""Makes small tensors take the paths that the compiler keeps for large ones, and puts guards round them."""

import contextlib
import importlib
import sys
from unittest import mock

from anfold._core.passes import rebinding
from anfold._core.runtime import memory
from anfold._core.support.settings import settings

SMALL = {
    "backends.cpu.passes.bands": dict(
        PARALLEL_COST=16, CACHE_BYTES=256, FINE_UNITS=1, LARGE_PRODUCT=400, PRODUCT_ROWS=2
    ),
    "backends.cpu.passes.tasks": dict(PARALLEL_COST=16, TASK_COST=8, CACHE_BYTES=256),
    "backends.cpu.passes.share_scatters": dict(PARALLEL_COST=0, LEAST_GAIN=0, LEAST_GROUPS=0, GROUP_BYTES=8),
    "backends.cpu.passes.share_sorts": dict(LEAST_LENGTH=3),
    "backends.cpu.passes.transpose": dict(LEAST_ELEMENTS=8),
    "backends.cpu.passes.overwrite": dict(LEAST_BYTES=1),
    "backends.cpu.passes.lower": dict(FAR_STRIDE=128),
    "backends.cpu.passes.place_products": dict(LEAST_PART_DEPTH=4, LEAST_PARTS=2, OPERAND_SHARE=1, DEEP=1),
    "backends.cuda.division": dict(ENOUGH_BLOCKS=1, FEW_STEPS=2),
    "backends.cuda.passes.moments_in_one_pass": dict(LEAST_ELEMENTS=0),
    "backends.cuda.passes.order_scatters": dict(
        LEAST_WIDTH=1, LEAST_ELEMENTS=0, LEAST_PER_TARGET=0, LEAST_SERIAL_STEPS=2
    ),
    "backends.cuda.passes.place_reductions": dict(
        STRIPS=1, LEAST_STRIPS=2, LEAST_STRIP_ROWS=1, SMALL_OPERAND=0, BLOCK_ELEMENTS=4
    ),
    "backends.cuda.passes.place_routines": dict(FLOPS_PER_COPY=0, FLOPS_PER_LAUNCH=0),
    "passes.fusion.cluster": dict(LARGE_KERNEL=24),
    "passes.graph.recompute": dict(LEAST_ELEMENTS=2, LEAST_PAUSE=2),
    "backends.cpu.program": dict(PAUSE_COST=200),
    "passes.lowering.donate": dict(PAUSE_COST=200, SMALL_STATE=8),
    "passes.graph.keep_totals": dict(LEAST_BYTES=0, LEAST_WAITS=1),
    "passes.graph.merge_sums": dict(LEAST_SUMS=2),
    "passes.lowering.nests": dict(LONG_ROW=12),
    "passes.layout.placement": dict(PART_ELEMENTS=8, LEAST_PART_ROWS=4),
    "passes.graph.split_batch_norm": dict(LEAST_PER_PART=2, MOST_PER_PART=8),
    "ops.composites.attention": dict(QUERY_BLOCK=12, FEW_QUERIES=24, TILE_SCORES=120),
}


@contextlib.contextmanager
def tuned(threads, small=True):
    """Applies to the programs that are compiled inside. Those from before stay cached, and are just as right."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(settings, "threads", threads))
        for module, constants in SMALL.items() if small else ():
            stack.enter_context(mock.patch.multiple(importlib.import_module(f"anfold._core.{module}"), **constants))
        rebinding.clear()  # a recipe holds the constants that it was recorded with
        stack.callback(rebinding.clear)
        yield


@contextlib.contextmanager
def replaced(package, old, new):
    """Put `new` in the place of `old` in every module of a package that has imported it."""
    with contextlib.ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith(package)]:
            for name in [name for name, value in vars(module).items() if value is old and name[0].islower()]:
                stack.enter_context(mock.patch.object(module, name, new))
        yield


@contextlib.contextmanager
def guard_bytes():
    """What ANFOLD_GUARD_BYTES=1 does for a whole process."""
    with replaced("anfold.", memory.allocate, memory.GuardedBuffer), mock.patch.object(settings, "guard_bytes", True):
        yield
