"""A few cases of a long check, run as the docs say to run it without a GPU."""

import subprocess
import sys
from pathlib import Path


def test_pieces_of_models_at_random_sizes(simulator):
    command = [sys.executable, "simulate.py", "--no-nvrtc", "fuzz.layers", "--device", "cuda", "--count", "6"]
    job = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert job.returncode == 0 and "6 cases, 0 failed" in job.stdout, job.stdout + job.stderr
    assert "launched 0 kernels" not in job.stdout
