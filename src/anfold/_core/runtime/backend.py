"""The interface between a device and everything else: its memory, its passes, and the programs that it runs."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from anfold._core.ir.graph import Graph
from anfold._core.ir.layout import Layout
from anfold._core.loops.launches import Launch, Plan, itself
from anfold._core.runtime import background, memory
from anfold._core.runtime.arrays import Array, ArrayMeta
from anfold._core.runtime.autocast import AutocastRules
from anfold._core.runtime.device import Device
from anfold._core.runtime.memory import Buffer, ForeignBuffer
from anfold._core.support.errors import Source
from anfold._core.support.settings import GpuFlags, settings


class Refusal(NamedTuple):
    """Why the kernel that ends in `consumer` reads the result of `producer` from memory."""

    producer: str
    consumer: str
    line: Source | None
    reason: str


class Lender(Protocol):
    """The library whose tensors a GPU program works on. The program uses its stream and its memory."""

    def stream(self) -> int:
        """The handle of its current stream, which is 0 for the legacy default stream."""

    def allocate(self, nbytes: int) -> tuple[object, int]:
        """A block from its allocator, for use on the current stream: what keeps it alive, and its address."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record, without running it, what `work` queues on the stream that `stream()` gives while `work` runs.

        The function that comes back queues the same work on the stream that is current when it is called.
        """

    def switches(self) -> GpuFlags:
        """What its user allows, which holds for the program in the place of `settings.gpu`."""


class Twister(NamedTuple):
    """The addresses of the parts of a Mersenne Twister that another library owns."""

    lock: int  # the POSIX mutex that its owner holds over every draw
    block: int  # its latest words
    used: int  # a 32-bit count of the words of the block that have been drawn
    left: int  # a 32-bit count of the others, plus one. It is 1 when the next draw needs a new block


# Writes a count of bools at an address, each true with a probability, and advances the twister as PyTorch would.
DrawMask: TypeAlias = Callable[[Twister, int, int, float], None]


@dataclass(frozen=True)
class Compilation:
    """What `compile_graph` was asked for. Each pass gets it beside the IR."""

    graph: Graph
    metas: Sequence[ArrayMeta]  # of the inputs
    donated: Mapping[int, int]
    result_devices: Sequence[Device]
    repeated: bool
    run_passes: Callable[[Compilation], Any]  # the compiler's loop: gives what the backend's last pass gives
    refusals: list[Refusal] = field(default_factory=list)  # what `fuse` kept apart, and why
    invariant: Sequence[int] = ()  # if the graph is the step of a loop, the inputs that are the same at every step
    threads: int | None = None  # if its work is to be cut for another number than the settings have
    blank: frozenset[int] = frozenset()  # the donated inputs whose old elements are never read and do not matter
    lender: Lender | None = None
    # For a choice that affects only speed, and is safe either way, a pass asks about `typical(size)` and not `size`.
    # That is the size itself, or what it was in a similar graph whose choices this one is to share.
    typical: Callable[[int], int] = itself

    @property
    def layouts(self) -> list[Layout]:
        return [meta.layout for meta in self.metas]

    @property
    def gpu_flags(self) -> GpuFlags:
        return self.lender.switches() if self.lender else settings.gpu


class Pass(NamedTuple):
    """One step from a graph or plan to the next. Its name is the one that the `ANFOLD_` variables take."""

    name: str
    run: Callable[[Any, Compilation], Any]
    off: Callable[[Any, Compilation], Any] | None  # runs in its place when it is disabled; None if it cannot be
    rebinds: bool = False  # for a backend that does not rebind its finished programs: the plan up to here is


def required(name: str, run: Callable[[Any, Compilation], Any]) -> Pass:
    """A pass that the later ones depend on."""
    return Pass(name, run, None)


def optional(rewrite: Callable[[Any], Any]) -> Pass:
    """A pass that needs only the IR, is named after its function, and is skipped when it is disabled."""
    return Pass(rewrite.__name__, lambda ir, _: rewrite(ir), lambda ir, _: ir)


def switched(name: str, run: Callable[[Any, Compilation, bool], Any]) -> Pass:
    """A pass that has work to do even when it is disabled, and is told whether it is on."""
    return Pass(name, lambda ir, request: run(ir, request, True), lambda ir, request: run(ir, request, False))


class ResultPlace(NamedTuple):
    """Where the first element of an output lies: `offset` bytes after that of an input, or into a new buffer."""

    input: int | None
    offset: int
    meta: ArrayMeta

    def within(self, addresses: Sequence[int]) -> Array:
        """The output, if it is a view of one of the inputs at these addresses. It does not keep that input alive."""
        assert self.input is not None
        return Array(ForeignBuffer(None, addresses[self.input], 0), self.offset, self.meta)


class Program(Protocol):
    """A compiled graph. Several threads may call it at once."""

    @property
    def plan(self) -> Plan:
        """For reports, as are the next two."""

    @property
    def refusals(self) -> Sequence[Refusal]: ...

    @property
    def result_places(self) -> Sequence[ResultPlace]:
        """One for each output that is not donated, in order."""

    def source_of(self, launch: Launch) -> str:
        """The code that was generated for a launch of the plan, if any."""

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The graph's outputs, from arrays of the metas that it was compiled for. The work may only be queued."""

    def run_at(self, addresses: array.array[int], lender: Lender | None = None) -> list[Array]:
        """A call on another library's memory, given the address of the first element of each input.

        It gives only the outputs that are not donated, and its cost in Python does not grow with the number of inputs.
        A CPU has done all the work when it returns. A GPU has queued it, on the stream of `lender` if there is one.
        """

    def start(self, inputs: Sequence[Array]) -> list[Array]:
        """A call that may also leave work to `runtime.background`. No other library may share the inputs."""

    def confirm(self) -> None:
        """Wait for any check that is still queued, and raise if it failed. A call on a CPU leaves none."""


class Backend(Protocol):
    """All that is particular to one device. Addresses are integers, and work on a device runs in the order given."""

    device: Device
    passes: Sequence[Pass]  # in the order in which they run
    dlpack_type: int | None  # DLPack's number for this kind of device, if it has one
    draw_mask: DrawMask | None  # if it has a kernel for the masks of PyTorch's dropout
    autocast: AutocastRules | None  # if PyTorch defines autocast for it

    def compile(self, request: Compilation) -> Program:
        """The program for what `request.run_passes` gives. Some of its inputs and results may be on the CPU."""

    def is_available(self) -> bool:
        """Whether this process has a device of this kind. Asking leaves it usable by children that are forked later."""

    def describe(self) -> str:
        """The devices of this kind, in a line for people."""

    def take(self, index: int | None) -> None:
        """Make a device of this kind the one of this process, or raise why it cannot be used."""

    def check_usable(self) -> None:
        """Raise now what would stop a later program on another library's memory, such as a missing package."""

    def index(self) -> int | None:
        """The number of this process's device, where they are numbered."""

    def is_lost(self) -> bool:
        """Whether this process was forked from one that used the device, and so can reach none of its memory."""

    def allocate(self, nbytes: int) -> Buffer: ...

    def borrow(self, owner: object, address: int, nbytes: int) -> Buffer:
        """A buffer on another library's memory, which `owner` keeps alive."""

    def live_bytes(self) -> int:
        """The size of all allocated buffers that are still in use."""

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copy within the device."""

    def copy_in(self, target: int, source: int, nbytes: int, shared: bool) -> None:
        """Copy from the host, which may change the source at once. `shared` says that another library allocated it."""

    def copy_out(self, target: int, source: int, nbytes: int) -> None:
        """Copy to the host, and synchronise."""

    def synchronize(self) -> None:
        """Wait for all queued work, and raise the first check that failed in it."""

    def dlpack_stream(self) -> int | None:
        """The stream that a producer must order its work before, where there are streams."""


class HostMemory:
    """The part of a backend that keeps its arrays in the host's memory."""

    draw_mask: DrawMask | None = None
    autocast: AutocastRules | None = None

    def is_available(self) -> bool:
        return True

    def take(self, index: int | None) -> None:
        pass

    def check_usable(self) -> None:
        pass

    def index(self) -> int | None:
        return None

    def is_lost(self) -> bool:
        return False

    def allocate(self, nbytes: int) -> Buffer:
        return memory.allocate(nbytes)

    def borrow(self, owner: object, address: int, nbytes: int) -> Buffer:
        return ForeignBuffer(owner, address, nbytes)

    def live_bytes(self) -> int:
        background.wait()
        return memory.pool.live_bytes

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if background.unfinished:
            background.wait()
        ctypes.memmove(target, source, nbytes)

    def copy_in(self, target: int, source: int, nbytes: int, shared: bool) -> None:
        self.copy(target, source, nbytes)

    def copy_out(self, target: int, source: int, nbytes: int) -> None:
        self.copy(target, source, nbytes)

    def synchronize(self) -> None:
        background.wait()

    def dlpack_stream(self) -> int | None:
        return None
