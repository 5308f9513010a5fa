"""Code for other processors than this one: run where that is possible, and at least compiled."""

import os
import re
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from core.ops.samples import PRIMITIVES, graph_of
from robustness.processes import run_python

from anfold._core.backends.cpu import machine_code
from anfold._core.backends.cpu.kernels import Multiply
from anfold._core.backends.cpu.scheduler import generate_scheduler
from anfold._core.backends.cpu.target import Processor, host
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.dtypes import bfloat16, float16, float32, float64, int8
from anfold._core.ir.op import Op
from anfold._core.runtime.arrays import share_numpy

OTHERS = {
    "avx512": Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl"),
    "neon": Processor("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
SOME = {
    float32: "exp sin round require sum cumsum gather scatter matmul argsort",
    float64: "tanh matmul cond",
    float16: "mul",
    bfloat16: "amax",
    int8: "quotient",
}


def cases():
    return [(s, dtype) for dtype, names in SOME.items() for s in PRIMITIVES if s.op.name in names.split()]


@pytest.mark.parametrize("name", OTHERS)
def test_kernels_compile(name):
    kernels, processor = set(), OTHERS[name]
    for sample, dtype in cases():
        arrays = sample.arrays(dtype)
        plan = compile_graph(graph_of(sample.op, arrays, sample.sizes), [share_numpy(x).meta for x in arrays]).plan
        kernels.update(launch.kernel for launch in plan.launches if not isinstance(launch.kernel, Op))
    scheduler = machine_code.new_module(processor)
    generate_scheduler(scheduler, processor)
    for module in (scheduler, *[machine_code.generate(kernel, processor) for kernel in kernels]):
        code = machine_code.compile_object(str(module), processor)
        assert code[:4] == b"\x7fELF" and code[18] == (62 if processor.is_x86 else 183)  # the header's machine


@pytest.mark.skipif(not host.is_x86, reason="needs a processor that runs SSE2")
def test_kernels_run_with_sse2_alone():
    run_python(
        """
        import llvmlite.binding as llvm
        llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: "x86-64", llvm.FeatureMap

        import numpy as np
        from core.backends import test_elements, test_processors, test_products
        from core.ops.test_values import check

        assert test_processors.host.vector_bytes == 16
        for sample, dtype in test_processors.cases():
            check(sample, sample.arrays(dtype))
        for dtype in (np.float32, np.float64):
            for name in ("exp", "sin"):
                test_elements.test_error_in_units_of_the_last_place(name, dtype)
            test_products.test_every_remainder_of_the_tile(dtype, "CF")
            test_products.test_blocks(301, 300, 131, dtype, "FC", 3)
        """,
        PYTHONPATH=os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
    )


def assembly(module, processor):
    with machine_code._target_machine(processor) as machine, llvm.parse_assembly(str(module)) as parsed:
        manager, options = machine_code._passes(processor)
        manager.run(parsed, llvm.create_pass_builder(machine, options))
        return machine.emit_assembly(parsed)


def test_the_tile_for_neon_has_24_sums_in_registers():
    text = assembly(machine_code.generate(Multiply(float32), OTHERS["neon"]), OTHERS["neon"])
    blocks = re.split(r"\n\.LBB", text[text.index("tile6x2:") : text.index("tile4x2:")])
    step = next(block for block in blocks if block.count("fmla") == 24)
    assert len(set(re.findall(r"fmla\s+(v\d+)", step))) == 24 and not re.search(r"q\d+, \[sp", step)


def test_workers_pause_on_arm():
    scheduler = machine_code.new_module(OTHERS["neon"])
    generate_scheduler(scheduler, OTHERS["neon"])
    assert "isb" in assembly(scheduler, OTHERS["neon"])
