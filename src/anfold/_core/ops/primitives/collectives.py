"""Collectives: ops that all processes of a group run together."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anfold._core.ir.dtypes import bool_, uint8
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.arithmetic import Copy
from anfold._core.ops.primitives.control import Host, HostFunction
from anfold._core.ops.primitives.movement import Split

Elements: TypeAlias = NDArray[Any]

TOKEN = TensorType(uint8, (0,))
GATHERED_BYTES = 64 << 10  # up to here, fetching everything in one round beats the two rounds of a shared-out sum


class CollectiveCall:
    """What the ranks must agree on in one call of a collective: its label and its operand's type, as `text`."""

    def __init__(self, label: str, type: TensorType) -> None:
        self.label, self.type, self.text = label, type, f"{label} on {type}"

    def elements(self, memory: memoryview) -> Elements:
        return np.frombuffer(memory, self.type.dtype.numpy)


class Communicator(Protocol):
    """Connects the processes of a group, which must make the same calls. Operands and results are row-major bytes."""

    rank: int
    size: int

    def all_gather(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None: ...

    def kernel_details(self, call: CollectiveCall) -> tuple[int, ...] | None:
        """What the exchange kernel needs in order to stand in for `all_gather`, if it can."""

    def broadcast(self, call: CollectiveCall, x: memoryview, out: memoryview, root: int) -> None: ...

    def scatter_sum(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None: ...

    def all_sum(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None: ...

    def start_sum(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        """Begin `all_sum` and return. Calls take effect in the order in which they were made."""

    def finish_sum(self, call: CollectiveCall, out: memoryview) -> None: ...


class Collective(Host):
    """Gives one result and a token. `order_collectives` adds the token of the one before as a last operand.

    `label` names the user's call. The ranks compare it, so it holds all that they must agree on but the type.
    """

    group: Communicator
    label: str
    communicates = True
    differentiable = False

    def result(self, x: TensorType) -> TensorType:
        return x

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return self.result(inputs[0]), TOKEN

    def bind(self, types: Types) -> HostFunction:
        run, call = self.run, CollectiveCall(self.label, types[0])
        return lambda inputs, outputs: run(call, inputs[0], outputs[0])

    def run(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        raise NotImplementedError


class AllGather(Collective):
    """The operands of all ranks, along a new first axis."""

    def result(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, (self.group.size, *x.shape))

    def run(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self.group.all_gather(call, x, out)


class BroadcastFrom(Collective):
    root: int

    def run(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self.group.broadcast(call, x, out, self.root)


class ScatterSum(Collective):
    """This rank's entry along the first axis, summed over the ranks."""

    def result(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, x.shape[1:])

    def run(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self.group.scatter_sum(call, x, out)


class AllSum(Collective):
    """The sum over the ranks, with the same bits on each. Half precision must be widened first."""

    def run(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self.group.all_sum(call, x, out)


class SumBucket(AllSum):
    """A sum that may run beside other work. Its group is used for nothing that such work waits for."""


class StartSum(Collective):
    """Its result may only be read through `FinishSum`."""

    def run(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self.group.start_sum(call, x, out)


class FinishSum(Collective):
    """`(result of StartSum, its operand)` gives the first, complete. Naming the second keeps its memory."""

    communicates = False
    in_place = True

    def run(self, call: CollectiveCall, x: memoryview, out: memoryview) -> None:
        self.group.finish_sum(call, out)


class Communicating(Composite):
    """A composite that expands into collectives, and so must run exactly as often as it was called."""

    group: Communicator
    label: str
    has_effect = True
    mergeable = False


class AllReduce(Communicating):
    """`reduction` is "avg" or the name of a reducing op."""

    reduction: str

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, reduction = inputs[0], "sum" if self.reduction == "avg" else self.reduction
        if x.dtype is bool_ and reduction == "sum":
            reduction = "amax"
        # MPI only ever adds: what its maximum and minimum make of NaN is not defined.
        if reduction == "sum" and x.type.nbytes * self.group.size > GATHERED_BYTES:
            total = self.shared_sum(x.widen())
        else:
            parts = self.own_part(emit(AllGather(self.group, self.label), x))
            total = (parts.cast(uint8) if x.dtype is bool_ else parts.widen()).reduce(reduction, [0])
        return [(total / self.group.size if self.reduction == "avg" else total).cast(x.dtype)]

    def shared_sum(self, x: Term) -> Term:
        return x.emit(AllSum(self.group, self.label), x)

    def own_part(self, gathered: Term) -> Term:
        return gathered

    def backward(self, use: Use) -> Gradients:
        """Only sums are ever differentiated. Each rank's loss depends on every rank's operand."""
        assert self.reduction == "sum"
        return [use.emit(self, use.dout)]


class ReduceScatter(AllReduce):
    """This rank's entry, along the first axis, of what `AllReduce` would give."""

    differentiable = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(inputs[0].dtype, inputs[0].shape[1:]),)

    def shared_sum(self, x: Term) -> Term:
        return x.emit(ScatterSum(self.group, self.label), x)

    def own_part(self, gathered: Term) -> Term:
        return gathered.slice(1, self.group.rank, 1).reshape((self.group.size, *gathered.shape[2:]))


class AverageGradients(Communicating):
    """The mean of each operand over the ranks. `bucket_gradients` sends them in buckets of about `bucket_bytes`."""

    bucket_bytes: int
    differentiable = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return self.in_buckets(inputs, [[place] for place in range(len(inputs))])

    def in_buckets(self, inputs: Sequence[Term], buckets: Iterable[Sequence[int]]) -> list[Term]:
        def add_up(number: int, bucket: Term) -> Term:
            return bucket.emit(SumBucket(self.group, f"{self.label}(gradient bucket {number})"), bucket)

        totals = _packed([x.widen() for x in inputs], buckets, add_up)
        return [(total / self.group.size).cast(x.dtype) for x, total in zip(inputs, totals)]


class BroadcastTogether(Communicating):
    """The operands of the group's first rank, with one collective for each dtype."""

    differentiable = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        dtypes = dict.fromkeys(x.dtype for x in inputs)
        packs = [[place for place, x in enumerate(inputs) if x.dtype is dtype] for dtype in dtypes]
        parts = _packed(inputs, packs, lambda _, pack: emit(BroadcastFrom(self.group, self.label, 0), pack))
        return [emit(Copy(), part) for part in parts]  # none may keep the whole pack alive


def _packed(
    inputs: Sequence[Term], packs: Iterable[Sequence[int]], exchange: Callable[[int, Term], Term]
) -> list[Term]:
    """Join the operands at each pack's places into one flat value, exchange that, and take it apart again."""
    results = list(inputs)
    for number, places in enumerate(packs):
        emit, lengths = inputs[0].emit, tuple(inputs[place].type.size for place in places)
        joined = emit.concat([inputs[place].reshape((length,)) for place, length in zip(places, lengths)], 0)
        for place, part in zip(places, emit.apply(Split(0), [exchange(number, joined)], lengths)):
            results[place] = part.reshape(inputs[place].shape)
    return results
