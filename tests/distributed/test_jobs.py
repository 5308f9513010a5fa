"""Real jobs under mpiexec: `checks.py` has what the ranks assert, and `faults.py` how they go wrong."""

import re

import numpy as np
import pytest
from distributed.checks import CHECKS, MODES, resume_and_train
from distributed.launching import launch

import anfold


def test_every_check_passes_and_a_checkpoint_resumes_at_another_world_size(tmp_path_factory):
    moving, alone = tmp_path_factory.mktemp("moving"), tmp_path_factory.mktemp("alone")
    for ranks in (None, 2, 3):
        job = launch(ranks, "checks.py", moving)
        assert job.returncode == 0, job.stdout + job.stderr
        assert job.stdout.splitlines() == [f"passed {name} {mode}" for name in CHECKS for mode in MODES]
    anfold.distributed.init_process_group()
    try:
        for _ in range(3):
            resume_and_train(alone, 0, 1)
    finally:
        anfold.distributed.destroy_process_group()
    resumed, right = (anfold.load(folder / "state.safetensors") for folder in (moving, alone))
    assert resumed["steps"] == right["steps"] == 9
    for name, tensor in right["model"].items():
        np.testing.assert_allclose(resumed["model"][name].numpy(), tensor.numpy(), atol=1e-5, err_msg=name)


FAULTS = {
    "raises": r"Traceback.*faults.py.*in raises.*ValueError: the data are bad.*rank 1 failed",
    # Open MPI ends the job when a rank has failed, and MPICH leaves the others to their time limit.
    "raises_before_joining": r"(?=.*the data are missing)(?=.*(Timeout.*in init_process_group|with non-zero status))",
    "is_killed": r"signal 9",
    "skips_and_stalls": r"all_reduce\(SUM\): rank 0 waited 1 s in collective 1.*at \S*faults.py",
    "skips_and_exits": r"rank 0: all_reduce\(SUM\) on float32\[2\]\s+rank 1: no more collectives",
    "skips_backward": r"DistributedDataParallel.*gradient bucket 0\): rank 0 waited 5 s.*at \S*faults.py",
    "has_other_gradients": r"bucket 0\) on float32\[2\]\s+rank 1: .* on float32\[4\]\s+at \S*faults.py",
    "is_interrupted_while_waiting": r"in is_interrupted_while_waiting.*mpi\.py.*KeyboardInterrupt.*rank 0 failed",
    "goes_on_after_an_interrupted_hand_over": r"all_reduce\(SUM\): collective 1 of its group was interrupted",
    "goes_on_after_an_interrupt_between_two_rounds": r"after an earlier failure: KeyboardInterrupt.*rank 1 failed",
    "is_refused_by_mpi": r"in is_refused_by_mpi.*MPI.Exception: .*datatype.*rank 1 failed",
    "has_another_shape": r"rank 0: all_reduce\(SUM\) on float32\[100000\]\s+rank 1: .* on float32\[100001\]",
    "hides_a_timeout": r"waited 1 s.*cannot be used after an earlier failure.*rank 0 failed",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_job_and_says_why(fault):
    job = launch(2, "faults.py", fault)
    assert job.returncode != 0
    assert re.search(FAULTS[fault], job.stderr + job.stdout, re.DOTALL), job.stderr + job.stdout
