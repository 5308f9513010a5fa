"""A job whose second rank misbehaves: `mpiexec -n 2 python faults.py FAULT`."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import anfold
from anfold import distributed as dist
from anfold._core.backends.cpu.exchange import GroupWord
from anfold._core.communication import job as mpi_job
from anfold._core.communication.mpi import MpiCommunicator
from anfold._core.ops.primitives.collectives import CollectiveCall

FOREVER = 3600


def raises(faulty):
    try:
        if faulty:
            raise ValueError("the data are bad")
        time.sleep(FOREVER)
    finally:
        dist.destroy_process_group()


def raises_before_joining(faulty):
    if faulty:
        time.sleep(1)  # Open MPI's launcher can hang if it ends a job just as another rank connects to it
        raise ValueError("the data are missing")
    mpi_job.LEAST_START_SECONDS = 1
    dist.init_process_group(timeout=timedelta(seconds=3))


def is_killed(faulty):
    if faulty:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def skips_and_stalls(faulty):
    group = dist.new_group(timeout=timedelta(seconds=1))
    time.sleep(FOREVER) if faulty else dist.all_reduce(anfold.ones(2), group=group)


def skips_and_exits(faulty):
    if not faulty:
        anfold.jit(dist.all_reduce)(anfold.ones(2))


def skips_backward(faulty):
    group = dist.new_group(timeout=timedelta(seconds=5))
    model = anfold.nn.parallel.DistributedDataParallel(anfold.nn.Linear(1, 1), process_group=group, init_sync=False)
    dist.barrier() if faulty else anfold.jit(lambda x: model(x).backward())(anfold.ones(1))


def has_other_gradients(faulty):
    model = anfold.nn.parallel.DistributedDataParallel(anfold.nn.Linear(1, 1 + faulty), init_sync=False)
    anfold.jit(lambda x: model(x).sum().backward())(anfold.ones(1))


def is_interrupted_while_waiting(faulty):
    step = anfold.jit(dist.all_reduce)
    step(anfold.ones(2))
    if faulty:
        time.sleep(FOREVER)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a launcher may have it ignored
    main = threading.get_ident()

    def press_once():
        while not sys._current_frames()[main].f_code.co_filename.endswith("mpi.py"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_once, daemon=True).start()
    step(anfold.ones(2))


def goes_on_after_an_interrupted_hand_over(faulty):
    if faulty:
        time.sleep(FOREVER)
    with mock.patch.object(MpiCommunicator, "all_gather", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        dist.all_reduce(anfold.ones(2))
    dist.all_reduce(anfold.zeros(2))


def goes_on_after_an_interrupt_between_two_rounds(faulty):
    if faulty:
        with mock.patch.object(CollectiveCall, "elements", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
            dist.all_reduce(anfold.ones(100_000))
    dist.all_reduce(anfold.ones(100_000))


def is_refused_by_mpi(faulty):
    from mpi4py import MPI

    dist.barrier()  # leaves envelopes that agree
    if faulty:
        dist.group.WORLD._communicator._envelopes._words[GroupWord.BYTE] = MPI.DATATYPE_NULL.handle
    dist.barrier()


def has_another_shape(faulty):
    dist.all_reduce(anfold.ones(100_000 + faulty))


def hides_a_timeout(faulty):
    group = dist.new_group(timeout=timedelta(seconds=1))
    if faulty:
        time.sleep(FOREVER)
    for _ in range(2):
        try:
            dist.barrier(group)
        except dist.DistError as failure:
            print(failure, file=sys.stderr)


if __name__ == "__main__":
    if sys.argv[1] != "raises_before_joining":
        dist.init_process_group()
    globals()[sys.argv[1]](os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1")  # MPICH's, or Open MPI's
