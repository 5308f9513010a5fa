"""Runs one of the long checks with the simulator in the place of a GPU. In the tests' folder:

python simulate.py operator_samples --device cuda --count 3
python simulate.py --no-nvrtc fuzz --device cuda
python simulate.py --pytorch operator_samples --pytorch --count 3
"""

import argparse
import importlib
import runpy
import sys
import tempfile
from pathlib import Path

import pytest

from anfold._core.backends.cuda import driver


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-nvrtc", action="store_true", help="compile the kernels only with g++, to save time")
    parser.add_argument("--pytorch", action="store_true", help="have jit take PyTorch's CPU tensors for the GPU's")
    parser.add_argument("module", help="the check")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its own arguments")
    options = parser.parse_args()
    if driver.is_available():
        parser.error("this machine has a GPU, so run the check by itself")
    with tempfile.TemporaryDirectory(prefix="anfold-simulated-") as cache, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANFOLD_CACHE_DIR", cache)  # the simulator caches source where a GPU would look for machine code
        patch.syspath_prepend(Path(__file__).parent / "cuda")
        patch.setattr(sys, "argv", [options.module, *options.arguments])
        fake = importlib.import_module("simulator").install(patch, nvrtc=not options.no_nvrtc)
        if options.pytorch:
            importlib.import_module("simulator.pytorch").install(patch, fake)
        try:
            runpy.run_module(options.module, run_name="__main__")
        finally:
            fake.driver.check_margins()
            print(f"The simulator launched {fake.driver.calls['cuLaunchKernel']} kernels.")


if __name__ == "__main__":
    main()
