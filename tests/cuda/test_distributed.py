import re

import pytest
from distributed.launching import launch

import anfold


@pytest.mark.parametrize("sharing", ["own", "shared"], ids=["NCCL", "host memory"])
def test_collectives_and_training(gpu, sharing):
    if sharing == "own" and anfold.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    job = launch(2, "on_gpu.py", sharing)
    assert job.returncode == 0, job.stdout + job.stderr


def test_faults_are_named_and_change_nothing(simulator):
    job = launch(2, "on_gpu.py", "own", "stalls", "fails", "skips")
    causes = [
        "waited 2 s.*NCCL did not finish",
        r"NCCL failed \(RemoteError\) the connection was lost",
        "waited 2 s.*has skipped it",
    ]
    told = [rf"all_reduce\(SUM\): [^\n]*{cause}.*after an earlier failure" for cause in causes]
    assert re.search(".*".join(told), job.stdout, re.DOTALL), job.stdout + job.stderr
    assert job.returncode != 0 and "AssertionError" not in job.stderr, job.stderr
