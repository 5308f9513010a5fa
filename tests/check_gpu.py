"""Runs every check that needs a GPU, the quickest first, and keeps each one's output. `make check-gpu` starts it.

    python tests/check_gpu.py                  # all steps; logs go to build/gpu-logs/<time>
    python tests/check_gpu.py fuzz yardstick   # these steps

A step that fails or runs out of time does not stop the others.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import anfold

TESTS = Path(__file__).resolve().parent
PYTEST = [sys.executable, "-m", "pytest", "-rfEs", "--tb=short"]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1"]  # comes with the CUDA toolkit
COMPARE = "../benchmarks/yardstick/compare.py"
STEPS = {
    "machine": ["nvidia-smi", "--query"],
    "packages": [sys.executable, "-m", "pip", "list"],
    "tests": [*PYTEST, "cuda"],
    "example": [*PYTEST, "examples", "-k", "transformers_model"],
    "samples": [sys.executable, "operator_samples.py", "--device", "cuda"],
    "one-line-samples": [sys.executable, "operator_samples.py", "--pytorch", "--count", "3", "--device", "cuda"],
    "fuzz": [sys.executable, "-m", "fuzz", "--device", "cuda", "--count", "300"],
    "layers": [sys.executable, "-m", "fuzz.layers", "--device", "cuda"],
    "one-line": [sys.executable, "-m", "fuzz.one_line", "--device", "cuda", "--count", "200"],
    "memcheck": [*SANITIZER, "--tool=memcheck", *PYTEST, "cuda/test_kernels.py"],
    "racecheck": [*SANITIZER, "--tool=racecheck", *PYTEST, "cuda/test_kernels.py", "-k", "reduction or products"],
    "yardstick": [sys.executable, COMPARE, "--device", "cuda"],
    "models": [sys.executable, COMPARE, "--full", "--device", "cuda", "--precision", "bfloat16"],
}


def run_step(command, log, seconds):
    """The verdict, in a word or two."""
    if not shutil.which(command[0]):
        return f"not run: {command[0]} is not installed"
    with log.open("w") as file:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(command, cwd=TESTS, env=environment, stdout=file, stderr=file, process_group=0)
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its own children, which may hold the GPU
                process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)}")
    parser.add_argument("--logs", type=Path, default=TESTS.parent / "build/gpu-logs" / time.strftime("%Y%m%d-%H%M%S"))
    parser.add_argument("--minutes", type=float, default=30, help="the time limit of each step")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {', '.join(sorted(unknown))}")
    try:
        print(f"Checking {anfold.cuda.get_device_name()}. Logs are in {options.logs}", flush=True)
    except RuntimeError as failure:  # or `tests/cuda` would pass on the simulator
        return str(failure)
    options.logs.mkdir(parents=True, exist_ok=True)
    verdicts = []
    for name in options.steps or STEPS:
        start = time.monotonic()
        verdicts.append(run_step(STEPS[name], options.logs / f"{name}.log", 60 * options.minutes))
        line = f"{name}: {verdicts[-1]} ({time.monotonic() - start:.0f} s)"
        print(line, flush=True)
        with (options.logs / "summary.txt").open("a") as summary:
            print(line, file=summary)
    return any(verdict != "passed" for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
