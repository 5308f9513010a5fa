"""Moving a value between devices, and the rule for where an op's results are."""

from collections.abc import Iterable, Sequence

from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, Value
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType
from anfold._core.ops.composite import Composite
from anfold._core.runtime.device import CPU, Device, common_device
from anfold._core.support.errors import MixedDevicesError, error


class Transfer(Composite):
    """The same value on `device`. A program moves only its inputs and outputs, so this expands away."""

    device: Device
    source: Device  # where the operand is, and so where its gradient goes
    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return inputs

    def backward(self, use: Use) -> Gradients:
        return [use.emit(Transfer(self.source, self.device), use.dout)]


def result_device(op: Op, operands: Sequence[tuple[TensorType, Device]]) -> Device:
    """Where an op's results are. Its operands must all be on one device, except that 0-d ones may be on the CPU."""
    device = common_device([each for _, each in operands])
    for type, each in operands:
        if each is not device and (type.shape or each is not CPU):
            message = f"expected all tensors to be on the same device, but found {device} and a {type} on {each}"
            raise error(MixedDevicesError, op.name, f"{message}. Move it with .to('{device}')")
    return op.device if isinstance(op, Transfer) else device


def devices_of_values(graph: Graph, inputs: Iterable[Device]) -> dict[Value, Device]:
    """The device of each value that is not on the CPU, given those of the graph's inputs."""
    found = {value: device for value, device in zip(graph.inputs, inputs) if device is not CPU}
    for node in graph.nodes:
        if type(node.op) is Transfer:
            device = node.op.device
        elif found:
            device = common_device([found.get(value, CPU) for value in node.inputs])
        else:
            continue
        if device is not CPU:
            found.update(dict.fromkeys(node.outputs, device))
    return found
