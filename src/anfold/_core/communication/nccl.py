"""Collectives on GPU memory by NCCL, for groups in which each rank has a GPU of its own.

The ranks first compare their calls over MPI, so NCCL never sees one that another rank skipped or disagrees about.
Each then waits for the transfer, under the group's time limit, before anything can read its result.
"""

from __future__ import annotations

import contextlib
import hashlib
import socket
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

from anfold._core.communication.mpi import MpiCommunicator
from anfold._core.ir.dtypes import uint8
from anfold._core.ir.types import TensorType
from anfold._core.ops.primitives.collectives import (
    AllGather,
    AllSum,
    BroadcastFrom,
    Collective,
    CollectiveCall,
    ScatterSum,
)
from anfold._core.support.errors import error
from anfold._core.support.nvidia import INSTALL, UnavailableError, package

_SUMMED_TYPES = {name.lower(): name for name in ("Int8", "Uint8", "Int32", "Int64", "Float32", "Float64")}
_ADVICE = "All ranks had come, but NCCL did not finish. Set NCCL_DEBUG=WARN to see why, or pass backend='mpi'"


class Gpu(Protocol):
    """What NCCL's work needs of the device that it is queued on."""

    stream: Any

    def bus_id(self) -> bytes:
        """Tells the GPUs of one machine apart."""

    def is_idle(self) -> bool: ...

    def trim(self) -> None:
        """Let go of cached memory."""


def library() -> Any:
    api = package("nccl.bindings.nccl")
    try:
        api.get_version()
    except RuntimeError as failure:
        raise error(UnavailableError, "cuda", f"cannot load NCCL ({failure}). {INSTALL}") from None
    return api


def exchange(device: Gpu, op: Collective, type: TensorType, source: int, target: int) -> bool:
    """Run `op` on an operand of `type`, unless it must go through host memory. All ranks get the same answer."""
    group, sums = op.group, isinstance(op, AllSum | ScatterSum)
    suits = not sums or type.dtype.name in _SUMMED_TYPES
    if not isinstance(group, MpiCommunicator) or not suits:
        return False
    if not group.offer_gpu(CollectiveCall(op.label, type)):
        return False
    if group.link is None:
        group.link = _connect(device, group, op.label)
        if group.link is None:
            group.uses_nccl = False
            return False
    group.link.run(op, type, source, target)
    return True


def _connect(device: Gpu, group: MpiCommunicator, label: str) -> Link | None:
    """None if two ranks share a GPU, which NCCL refuses, or if one cannot load it."""
    try:
        api = library()
    except UnavailableError as failure:
        api = None
        warnings.warn(f"collectives go through host memory. {failure}", RuntimeWarning, stacklevel=1)
    name = hashlib.blake2b(socket.gethostname().encode() + device.bus_id(), digest_size=16).digest()
    everyones = _gathered(group, f"{label}, finding the GPUs", bytes([api is not None]) + name)
    if not all(each[0] for each in everyones) or len(set(everyones)) < group.size:
        return None
    device.trim()  # NCCL allocates its buffers as it starts, and cannot be asked to try again
    return Link(api, device, group, label)


def _gathered(group: MpiCommunicator, label: str, own: bytes) -> list[bytes]:
    out = memoryview(bytearray(group.size * len(own)))
    group.all_gather(CollectiveCall(label, TensorType(uint8, (len(own),))), memoryview(own), out)
    return [bytes(out[start : start + len(own)]) for start in range(0, len(out), len(own))]


class Link:
    """NCCL's communicator of a group. None of its calls blocks, so that each wait can be given up."""

    def __init__(self, api: Any, device: Gpu, group: MpiCommunicator, label: str) -> None:
        self._api, self._device, self._group = api, device, group
        self._handle: Any = None
        with self._completing(label):
            own = bytes(api.UniqueId() if group.rank else api.get_unique_id())
            first = _gathered(group, f"{label}, starting NCCL", own)[0]
            # Kept, since NCCL goes on starting in a thread of its own.
            self._name, self._options = api.UniqueId.from_buffer(first), api.Config()
            self._options.blocking = 0
            self._handle = api.comm_init_rank_config(group.size, self._name.ptr, group.rank, self._options.ptr)

    def run(self, op: Collective, type: TensorType, source: int, target: int) -> None:
        api, where = self._api, (self._handle, int(self._device.stream))
        with self._completing(op.label):
            if isinstance(op, AllGather):
                api.all_gather(source, target, type.nbytes, api.DataType.Uint8, *where)
            elif isinstance(op, BroadcastFrom):
                api.broadcast(source, target, type.nbytes, api.DataType.Uint8, op.root, *where)
            else:
                scatters = isinstance(op, ScatterSum)
                function, count = (
                    (api.reduce_scatter, type.size // op.group.size) if scatters else (api.all_reduce, type.size)
                )
                function(source, target, count, api.DataType[_SUMMED_TYPES[type.dtype.name]], api.RedOp.Sum, *where)

    @contextlib.contextmanager
    def _completing(self, label: str) -> Iterator[None]:
        """Wait for what the block starts. If that fails, take NCCL's work off the GPU, and end the group's use."""
        try:
            yield
            self._group.wait(label, self._is_done, _ADVICE)
        except BaseException as cause:
            is_own = isinstance(cause, self._api.NCCLError)
            detail = self._api.get_last_error(self._handle or self._api.Comm()) if is_own else ""
            failure = self._group.give_up(label, f"NCCL failed ({cause}) {detail}".strip() if is_own else repr(cause))
            self.close()
            if is_own:
                raise failure from None
            raise

    def _is_done(self) -> bool:
        """Until NCCL has left the state of progress, it may not have queued its kernel."""
        status = self._api.comm_get_async_error(self._handle)
        self._api.check_status(status)
        return status != self._api.Result.InProgress and self._device.is_idle()

    def close(self) -> None:
        """Unlike destroying the communicator, this needs no other rank."""
        handle, self._handle = self._handle, None
        if handle is not None:
            self._api.comm_abort(handle)
