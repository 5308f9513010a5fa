"""The collectives that users call. They write into their arguments and record no gradient history."""

from __future__ import annotations

import enum
import functools
import pickle
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np

from anfold._core.communication.mpi import Alone, MpiCommunicator
from anfold._core.differentiation.mode import grad_mode, run_pending
from anfold._core.functions import api
from anfold._core.functions.exchange import values_of
from anfold._core.ir import dtypes
from anfold._core.ir.types import TensorType
from anfold._core.ops.primitives.collectives import (
    AllGather,
    AllReduce,
    BroadcastFrom,
    Collective,
    Elements,
    ReduceScatter,
)
from anfold._core.runtime.arrays import copy_from_numpy
from anfold._core.support.errors import user_line
from anfold._core.tensor.arguments import integer, refuse
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import constant
from anfold._core.tensor.public import public
from anfold.distributed._groups import Group, get_rank, resolve, take_gpu

F = TypeVar("F", bound=Callable[..., Any])


class ReduceOp(enum.Enum):
    """How a collective combines the ranks' elements: their sum, mean, product, least or greatest."""

    SUM = "sum"
    AVG = "avg"
    PRODUCT = "prod"
    MIN = "amin"
    MAX = "amax"


class Work:
    """What `async_op=True` gives. A collective is complete by the time it returns, so there is nothing to wait for."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Return True at once."""
        return True

    def is_completed(self) -> bool:
        """Always True."""
        return True


class _NotMemberError(Exception):
    """Leaves a collective that this process has no part in."""


def _collective(function: F) -> F:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with grad_mode(False):
                return function(*args, **kwargs)
        except _NotMemberError:
            message = f"{function.__name__} does nothing on rank {get_rank()}, which does not belong to the group"
            warnings.warn_explicit(message, UserWarning, *(user_line() or (__file__, 0)))
            return None

    return cast("F", public(call))


def _communicator(group: Group) -> MpiCommunicator | Alone:
    if (found := resolve(group, "collective")) is None:
        raise _NotMemberError
    return found._communicator


def _done(async_op: bool) -> Work | None:
    return Work() if async_op else None


def _root(members: Sequence[int], name: str, in_job: int | None, in_group: int | None) -> int:
    """The place in the group of the rank that is named by its number in either."""
    if (in_job is None) == (in_group is None):
        raise refuse(f"expected one of {name} and group_{name}", ValueError)
    if in_group is not None:
        name, members, in_job = f"group_{name}", range(len(members)), in_group
    if (rank := integer(in_job, name)) not in members:
        raise refuse(f"{name} must be one of the group's ranks {list(members)}, got {rank}", ValueError)
    return members.index(rank)


def _reduction(op: ReduceOp, x: Tensor) -> str:
    if not isinstance(op, ReduceOp):
        raise refuse(f"op must be a ReduceOp, got {op!r}", TypeError)
    if op is ReduceOp.AVG and not x._dtype.is_floating_point:
        raise refuse(f"ReduceOp.AVG needs floating point, got {x._type}")
    return op.value


def _check_parts(name: str, parts: Sequence[Tensor], count: int, model: Tensor) -> None:
    if not isinstance(parts, list | tuple):
        raise refuse(f"{name} must be a list of tensors, got {type(parts).__name__}", TypeError)
    if len(parts) != count or any(part._type != model._type for part in parts):
        got = ", ".join(str(part._type) for part in parts)
        raise refuse(f"{name} must hold one {model._type} for each of {count} ranks, got [{got}]")


def _check_joined(name: str, whole: Tensor, count: int, part: Tensor) -> None:
    """`whole` is `count` such parts, stacked or joined along their first axis."""
    first, *rest = part._shape or (1,)
    fitting = [TensorType(part._dtype, shape) for shape in ((count * first, *rest), (count, *part._shape))]
    if whole._type not in fitting:
        raise refuse(f"with {count} ranks, {name} must be {fitting[0]} or {fitting[1]}, got {whole._type}")


@_collective
def barrier(group: Group = None, async_op: bool = False, device_ids: Sequence[int] | None = None) -> Work | None:
    """Wait until every rank of the group has come here."""
    for device in device_ids or ():
        take_gpu(device, "device_ids")
    apply(AllGather(_communicator(group), "barrier"), constant(0, dtypes.uint8))
    run_pending("barrier")
    return _done(async_op)


@_collective
def broadcast(
    tensor: Tensor, src: int | None = None, group: Group = None, async_op: bool = False, group_src: int | None = None
) -> Work | None:
    """Give `tensor` the elements that it has on rank `src`."""
    peers = _communicator(group)
    root = _root(peers.ranks, "src", src, group_src)
    tensor._assign(apply(BroadcastFrom(peers, f"broadcast(src={peers.ranks[root]})", root), tensor), "broadcast")
    return _done(async_op)


@_collective
def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False) -> Work | None:
    """Replace `tensor` with its reduction over the ranks. All get the same bits."""
    peers, reduction = _communicator(group), _reduction(op, tensor)
    tensor._assign(apply(AllReduce(peers, f"all_reduce({op.name})", reduction), tensor), "all_reduce")
    return _done(async_op)


@_collective
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """`all_reduce`, but only the tensor of rank `dst` changes."""
    peers, reduction = _communicator(group), _reduction(op, tensor)
    root = _root(peers.ranks, "dst", dst, group_dst)
    result = apply(AllReduce(peers, f"reduce({op.name}, dst={peers.ranks[root]})", reduction), tensor)
    if peers.rank == root:
        tensor._assign(result, "reduce")
    return _done(async_op)


@_collective
def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False) -> Work | None:
    """Write each rank's `tensor` into that rank's entry of `tensor_list`."""
    peers = _communicator(group)
    _check_parts("tensor_list", tensor_list, peers.size, tensor)
    for target, part in zip(tensor_list, apply(AllGather(peers, "all_gather"), tensor).unbind(0)):
        target._assign(part, "all_gather")
    return _done(async_op)


@_collective
def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Write the ranks' inputs, stacked or joined along the first axis, into `output_tensor`."""
    peers = _communicator(group)
    _check_joined("output_tensor", output_tensor, peers.size, input_tensor)
    gathered = apply(AllGather(peers, "all_gather"), input_tensor)
    output_tensor._assign(reshaped(gathered, output_tensor._shape), "all_gather_into_tensor")
    return _done(async_op)


@_collective
def reduce_scatter(
    output: Tensor, input_list: list[Tensor], op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Write into `output` the reduction, over the ranks, of this rank's entry of `input_list`."""
    _check_parts("input_list", input_list, _communicator(group).size, output)
    return reduce_scatter_tensor(output, api.stack(input_list), op, group, async_op)


@_collective
def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """`reduce_scatter` with the entries stacked or joined along the first axis of `input`."""
    peers, reduction = _communicator(group), _reduction(op, input)
    _check_joined("input", input, peers.size, output)
    scatter = ReduceScatter(peers, f"reduce_scatter({op.name})", reduction)
    output._assign(apply(scatter, reshaped(input, (peers.size, *output._shape))), "reduce_scatter")
    return _done(async_op)


def _exchange_bytes(op: Collective, contents: bytes) -> Elements:
    """Run `op` on `contents`, padded to the greatest length that it finds."""

    def exchange(elements: Elements) -> Elements:
        return values_of(apply(op, Tensor._wrap(copy_from_numpy(elements))), op.label)

    longest = int(exchange(np.array(len(contents))).max())
    return exchange(np.frombuffer(contents.ljust(longest), np.uint8))


@_collective
def all_gather_object(object_list: list[Any], obj: object, group: Group = None) -> None:
    """Put each rank's `obj`, which travels as a pickle, into that rank's entry of `object_list`."""
    peers = _communicator(group)
    if len(object_list) != peers.size:
        raise refuse(f"object_list must have an entry for each of {peers.size} ranks, got {len(object_list)}")
    rows = _exchange_bytes(AllGather(peers, "all_gather_object"), pickle.dumps(obj))
    object_list[:] = [pickle.loads(row.tobytes()) for row in rows]


@_collective
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: None = None,
    group_src: int | None = None,
) -> None:
    """Replace the entries of `object_list` with those on rank `src`, or else rank 0. They travel as a pickle."""
    if device is not None:
        raise refuse("device is not supported", NotImplementedError)
    peers = _communicator(group)
    root = _root(peers.ranks, "src", 0 if src is None and group_src is None else src, group_src)
    label = f"broadcast_object_list({len(object_list)} objects, src={peers.ranks[root]})"
    received = _exchange_bytes(
        BroadcastFrom(peers, label, root), pickle.dumps(object_list) if peers.rank == root else b""
    )
    if peers.rank != root:
        object_list[:] = pickle.loads(received.tobytes())
