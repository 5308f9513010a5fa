"""A part of each long check that needs no GPU, run as the docs say to run it."""

import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def output_of(command):
    job = subprocess.run([sys.executable, *command.split()], cwd=TESTS, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def test_pieces_of_models_at_random_sizes(simulator):
    printed = output_of("simulate.py --no-nvrtc fuzz.layers --device cuda --start 22 --count 2")
    assert re.search(r"2 cases, 0 failed\nThe simulator launched [1-9]", printed)


def test_planned_steps_move_few_bytes_and_multiply_in_half_precision():
    printed = output_of("../benchmarks/gpu_plans.py bert-base resnet")
    assert float(re.search(r"bert-base .* ([\d.]+) GB moved", printed)[1]) <= 14
    assert re.findall(r"GFLOP in (\w+)", printed) == ["bfloat16"] * 2
