from distributed.launching import launch


def test_gpu_tensors_travel_through_host_memory(gpu):
    job = launch(2, "on_gpu.py")
    assert job.returncode == 0, job.stdout + job.stderr
