"""A GPU made of the CPU, for testing everything above NVIDIA's own libraries where there is no real one."""

import functools
import importlib
import sys
from types import SimpleNamespace

from anfold._core.backends.cuda import commands, machine_code, nvml
from simulator import libraries
from simulator.driver import Driver, Nvml
from simulator.lender import SimulatedLender, queued
from simulator.nccl import Nccl


@functools.cache
def parts():
    """There is one for the whole process, since Anfold keeps its memory, kernels and programs."""
    importlib.import_module("cuda.bindings.nvrtc")  # it reads types from the real driver module
    driver = Driver()
    blas, dnn, new_lender = libraries.Blas(driver), libraries.Dnn(driver), functools.partial(SimulatedLender, driver)
    return SimpleNamespace(driver=driver, blas=blas, dnn=dnn, nccl=Nccl(driver), new_lender=new_lender)


def install(patch, nvrtc=True):
    """With `nvrtc`, that still compiles every kernel. What is cached and loaded is the source instead of its output."""
    fake, compile_unit = parts(), machine_code.compile_unit if nvrtc else lambda source, target: True
    modules = {
        "cuda.bindings.driver": fake.driver,
        "nvmath.bindings.cublasLt": fake.blas,
        "cudnn": fake.dnn,
        "nccl.bindings.nccl": fake.nccl,
    }
    for name, module in modules.items():
        patch.setitem(sys.modules, name, module)
    patch.setattr(nvml, "_library", Nvml)
    patch.setattr(machine_code, "compile_unit", lambda source, target: compile_unit(source, target) and source.encode())
    patch.setattr(commands, "bind_foreign", functools.partial(queued, fake.driver))
    patch.setattr(fake.driver, "lender", None)
    return fake
