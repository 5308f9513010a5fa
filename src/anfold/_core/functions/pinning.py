"""PyTorch's page-locked memory, a hint about the speed of copies to a GPU. All host memory here is ordinary."""

from anfold._core.functions.conversion import clone
from anfold._core.runtime.device import CPU
from anfold._core.tensor.arguments import refuse
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public


@public
def pin_memory(input: Tensor) -> Tensor:
    """A copy of a tensor on the CPU. Unlike PyTorch's, it is in ordinary memory, and needs no GPU."""
    if input._device is not CPU:
        raise refuse(f"only a tensor on the CPU can be pinned, and this one is on {input.device}")
    return clone(input)


def is_pinned(input: Tensor) -> bool:
    """Whether the tensor is in page-locked memory, which none is."""
    return False
