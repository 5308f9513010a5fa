"""Process groups: making them, ending them and asking about them."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Self, TypeAlias

from anfold._core.communication import nccl
from anfold._core.communication.job import join_job
from anfold._core.communication.mpi import Alone, MpiCommunicator
from anfold._core.differentiation.mode import run_pending
from anfold._core.runtime.device import CUDA
from anfold._core.support.errors import error
from anfold._core.support.nvidia import UnavailableError
from anfold._core.tensor.arguments import integers, refuse
from anfold._core.tensor.devices import DeviceLike, resolve_device
from anfold._core.tensor.public import public

DEFAULT_TIMEOUT = timedelta(minutes=30)  # lets one rank evaluate or write a checkpoint while the others wait
NON_GROUP_MEMBER = -100
BACKENDS = {None: True, "nccl": True, "cpu:gloo,cuda:nccl": True, "mpi": False, "gloo": False}  # may it use NCCL?

Group: TypeAlias = "ProcessGroup | int | None"  # None is the default group, and the int is `NON_GROUP_MEMBER`


class ProcessGroup:
    """Some of the job's processes, which run collectives together. Get one from `new_group`."""

    def __init__(self, communicator: MpiCommunicator | Alone, backend: str | None = None) -> None:
        self._communicator, self._backend = communicator, backend
        communicator.uses_nccl = BACKENDS[backend]
        self._gradient_communicator: MpiCommunicator | Alone | None = None

    def rank(self) -> int:
        """This process's number in the group."""
        return self._communicator.rank

    def size(self) -> int:
        """How many processes the group has."""
        return self._communicator.size

    def _for_gradients(self) -> MpiCommunicator | Alone:
        """A second communicator, whose sums need not keep step with the collectives of the first."""
        if self._gradient_communicator is None:
            own = self._communicator
            self._gradient_communicator = own.subgroup("DistributedDataParallel", own.ranks, own.timeout)
            assert self._gradient_communicator is not None
        return self._gradient_communicator

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise error(TypeError, "pickle", "a process group cannot be saved. Save the module's state_dict() instead")

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={list(self._communicator.ranks)})"


_state: dict[str, ProcessGroup] = {}


def world() -> ProcessGroup | None:
    return _state.get("world")


class _Members:
    """Special values for a `group` argument: `WORLD`, and `NON_GROUP_MEMBER` for a group without this process."""

    NON_GROUP_MEMBER = NON_GROUP_MEMBER

    @property
    def WORLD(self) -> ProcessGroup | None:
        """The default group, or None before `init_process_group`."""
        return world()


group = GroupMember = _Members()


def resolve(group: Group, op: str) -> ProcessGroup | None:
    """The group that an argument stands for, or None if this process is not in it."""
    if isinstance(group, ProcessGroup):
        return group
    if group is None:
        if (default := world()) is None:
            raise error(ValueError, op, "the default process group is not initialised. Call init_process_group first")
        return default
    if not isinstance(group, int) or group != NON_GROUP_MEMBER:
        raise error(TypeError, op, f"expected a process group or None, got {type(group).__name__}")
    return None


def joined(group: Group, op: str) -> ProcessGroup:
    """Like `resolve`, for what only a member can do."""
    if (found := resolve(group, op)) is None:
        raise error(ValueError, op, f"rank {get_rank()} is not a member of the group")
    return found


def _backend(given: str | None) -> str | None:
    name = None if given is None else str(given).lower()
    if name not in BACKENDS:
        raise refuse(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {given!r}", ValueError)
    if name == "nccl":
        if not CUDA.backend.is_available():
            CUDA.backend.take(None)  # which says why
        nccl.library()
    return name


def take_gpu(device: DeviceLike | None, name: str) -> None:
    """For an argument that, if given, must name this process's GPU."""
    if resolve_device(device, CUDA) is not CUDA:
        raise refuse(f"{name} must be a cuda device, got {device}", ValueError)


def _check_options(**unsupported: object) -> None:
    for name, value in unsupported.items():
        if value:
            raise refuse(f"{name} is not supported: the MPI launcher connects the processes", NotImplementedError)


def _seconds(timeout: timedelta) -> float:
    if not isinstance(timeout, timedelta):
        raise refuse(f"timeout must be a datetime.timedelta, got {type(timeout).__name__}", TypeError)
    if timeout <= timedelta(0):
        raise refuse(f"timeout must be positive, got {timeout}", ValueError)
    return timeout.total_seconds()


@public
def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: None = None,
    group_name: str = "",
    pg_options: None = None,
    device_id: DeviceLike | None = None,
) -> None:
    """Join the processes that `mpiexec` started. Without a launcher, the job is this one process.

    `backend` decides how GPU tensors travel: by NCCL, or with `"mpi"` or `"gloo"` through host memory. `timeout` limits
    the wait in each collective. `world_size` and `rank`, if given, must be the launcher's, and `device_id` chooses this
    process's GPU. From here on, an uncaught exception ends the whole job.
    """
    run_pending("init_process_group")
    method = None if init_method == "env://" else init_method
    _check_options(init_method=method, store=store, group_name=group_name, pg_options=pg_options)
    backend = _backend(backend)
    take_gpu(device_id, "device_id")
    seconds = _seconds(DEFAULT_TIMEOUT if timeout is None else timeout)
    if is_initialized():
        raise refuse("the default process group is already initialised", ValueError)
    job = join_job(None if timeout is None else seconds)
    communicator = Alone() if job is None else job.connect(seconds)
    for name, given, real in (("world_size", world_size, communicator.size), ("rank", rank, communicator.rank)):
        if given not in (-1, real):
            raise refuse(f"{name} is {given}, but the launcher made it {real}. Start the job with mpiexec", ValueError)
    _state["world"] = ProcessGroup(communicator, backend)


@public
def new_group(
    ranks: Iterable[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: None = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: DeviceLike | None = None,
) -> ProcessGroup | int:
    """A group of these ranks. Every process calls it; those outside get `GroupMember.NON_GROUP_MEMBER`."""
    run_pending("new_group")
    _check_options(pg_options=pg_options, use_local_synchronization=use_local_synchronization, group_desc=group_desc)
    default = joined(None, "new_group")
    backend, everyone = _backend(backend) or default._backend, default._communicator
    take_gpu(device_id, "device_id")
    members = everyone.ranks if ranks is None else tuple(sorted(integers(list(ranks), "ranks")))
    if not members or len(set(members)) < len(members) or not set(members) <= set(everyone.ranks):
        raise refuse(f"expected distinct ranks from 0 to {everyone.size - 1}, got {list(members)}", ValueError)
    seconds = everyone.timeout if timeout is None else _seconds(timeout)
    communicator = everyone.subgroup(f"new_group({list(members)})", members, seconds)
    return NON_GROUP_MEMBER if communicator is None else ProcessGroup(communicator, backend)


def destroy_process_group(group: Group = None) -> None:
    """End a group. Ending the default one ends them all."""
    run_pending("destroy_process_group")
    if (found := resolve(group, "destroy_process_group")) is not None:
        found._communicator.close()
        if found is world():
            _state.clear()


def is_available() -> bool:
    """True: a job of one process needs nothing installed."""
    return True


def is_nccl_available() -> bool:
    """Whether NVIDIA's NCCL library can be loaded."""
    try:
        nccl.library()
    except UnavailableError:
        return False
    return True


def is_initialized() -> bool:
    """Whether `init_process_group` has made the default group, and it has not been destroyed since."""
    return world() is not None


def get_rank(group: Group = None) -> int:
    """This process's number in the group, or -1 if it is not a member."""
    found = resolve(group, "get_rank")
    return -1 if found is None else found.rank()


def get_world_size(group: Group = None) -> int:
    """How many processes the group has, or -1 if this one is not a member."""
    found = resolve(group, "get_world_size")
    return -1 if found is None else found.size()


def get_process_group_ranks(group: Group) -> list[int]:
    """The members' ranks in the whole job."""
    return list(joined(group, "get_process_group_ranks")._communicator.ranks)


def get_backend(group: Group = None) -> str:
    """`"nccl"` if the group was made with that backend, and else `"mpi"`."""
    return "nccl" if joined(group, "get_backend")._backend == "nccl" else "mpi"


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """This process's number among those on its machine, or `fallback_rank` before `init_process_group`."""
    if fallback_rank is not None and not is_initialized():
        return fallback_rank
    joined(None, "get_node_local_rank")
    job = join_job()
    return 0 if job is None else job.local_rank
