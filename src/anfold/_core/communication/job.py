"""This process as part of an MPI job: joining it, sharing the machine, and ending it when a rank fails."""

from __future__ import annotations

import atexit
import faulthandler
import importlib
import os
import sys
import time
import traceback
from types import TracebackType
from typing import Any, NoReturn

from anfold._core.communication.mpi import DistError, MpiCommunicator
from anfold._core.support.cores import allowed_cores, cpu_quota
from anfold._core.support.errors import error
from anfold._core.support.settings import chosen_threads, default_threads, settings

# How launchers tell a process the size of its job, most specific first, and the signs of those that do not.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE")
LAUNCH_VARIABLES = ("PMI_PORT", "PMIX_RANK", "PALS_RANKID")
ABORT_DELAY = 0.5  # seconds for the launcher to pass on the traceback, and for the other ranks to print theirs
EXIT_POLL = 0.005
LEAST_START_SECONDS = 20.0  # processes start far apart, even where a collective is to get little time
START_SECONDS = 300.0  # MPICH does not notice a rank that fails before it joins, so this wait is shorter than others


class Job:
    """At exit, it checks that no rank has a collective left."""

    def __init__(self, mpi: Any, timeout: float) -> None:
        self._mpi, self._process = mpi, os.getpid()
        everyone = tuple(range(mpi.COMM_WORLD.Get_size()))
        self._root = MpiCommunicator(mpi, mpi.COMM_WORLD.Dup(), everyone, timeout)  # COMM_WORLD is left to the user
        self._show_exception, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)
        machine = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = machine.Get_rank()
        _share_cores(machine)
        machine.Free()

    def connect(self, timeout: float) -> MpiCommunicator:
        """A new communicator of all ranks."""
        communicator = self._root.subgroup("init_process_group", self._root.ranks, timeout)
        assert communicator is not None
        return communicator

    def _on_exception(self, kind: type[BaseException], value: BaseException, frames: TracebackType | None) -> None:
        self._show_exception(kind, value, frames)
        if os.getpid() == self._process:
            self._abort()

    def _on_exit(self) -> None:
        """Waits without a limit: a rank may go on for long after its last collective."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        try:
            self._root.close()
            while not self._root.is_closed_by_all():
                time.sleep(EXIT_POLL)
        except (DistError, KeyboardInterrupt) as failure:
            traceback.print_exception(failure, limit=0)
            self._abort()

    def _abort(self) -> NoReturn:
        print(f"anfold: rank {self._root.rank} failed, which ends the job", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(ABORT_DELAY)
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)


def _share_cores(machine: Any) -> None:
    """Split each core among the ranks that may run on it, and likewise the quota, unless the user chose a count."""
    cores = allowed_cores()
    everyones = machine.allgather(cores)
    if chosen_threads() is None and settings.threads == default_threads():
        share = sum(1 / sum(core in theirs for theirs in everyones) for core in cores)
        settings.threads = max(1, int(min(round(share, 6), cpu_quota() / len(everyones), settings.threads)))


_job: Job | None = None


def join_job(timeout: float | None = None) -> Job | None:
    """The job that a launcher started this process in, if it did."""
    global _job
    variable = next((name for name in SIZE_VARIABLES if os.environ.get(name)), None)
    size = int(os.environ[variable]) if variable else 1
    _refuse_torchrun(variable, size)
    if _job is None and (size > 1 or any(name in os.environ for name in LAUNCH_VARIABLES)):
        # Starting MPI waits for all ranks in a call that cannot be interrupted.
        timeout = max(timeout or START_SECONDS, LEAST_START_SECONDS)
        faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
        try:
            mpi = _start_mpi()
            if mpi.COMM_WORLD.Get_size() < size:
                raise _refusal(
                    f"{variable} says that the job has {size} processes, but MPI sees {mpi.COMM_WORLD.Get_size()}. "
                    "Start it with the mpiexec of the MPI library that mpi4py uses"
                )
            _job = Job(mpi, timeout)
        finally:
            faulthandler.cancel_dump_traceback_later()
    return _job


def _refuse_torchrun(variable: str | None, size: int) -> None:
    """Its processes inherit the MPI rank of the task that ran it, or have none, so MPI must not even start."""
    wanted = int(os.environ.get("WORLD_SIZE") or 1)
    if variable == "WORLD_SIZE" and not any(name in os.environ for name in LAUNCH_VARIABLES):
        size = 1
    if wanted > size and any(name in os.environ for name in ("RANK", "LOCAL_RANK")):
        raise _refusal(
            f"WORLD_SIZE is {wanted}, but these processes were started by torchrun or the like, so MPI cannot connect "
            f"them. Start the script with `mpiexec -n {wanted} python ...`, or under Slurm with "
            f"`srun --mpi=pmi2 --ntasks {wanted} python ...`"
        )


def _start_mpi() -> Any:
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except ImportError as cause:
        raise _refusal(
            f"several processes need mpi4py and an MPI library: pip install 'anfold[mpi]' ({cause})"
        ) from None
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise _refusal("the MPI library must be built and initialised with MPI_THREAD_MULTIPLE")
    return mpi


def _refusal(message: str) -> RuntimeError:
    return error(RuntimeError, "init_process_group", message)
