"""Giving a module's tensors another dtype or device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Self, cast

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions.properties import elements_of
from anfold._core.ir import dtypes
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.nn.parameter import Parameter

if TYPE_CHECKING:
    from anfold.nn.modules.module import Module


class _KeepingTies:
    """Converts tied tensors once. It remembers no others, so that their old elements are freed as it goes."""

    def __init__(self, convert: Callable[[Tensor], Tensor], tensors: Iterable[Tensor]) -> None:
        self._convert = convert
        self._tied = {elements for elements, count in Counter(map(elements_of, tensors)).items() if count > 1}
        self._done: dict[Hashable, Tensor | None] = {}  # None if the conversion changes nothing

    def __call__(self, tensor: Tensor) -> Tensor:
        if (elements := elements_of(tensor)) not in self._tied:
            return self._convert(tensor)
        if elements not in self._done:
            result = self._convert(tensor)
            self._done[elements] = None if result is tensor else result
        return tensor if (converted := self._done[elements]) is None else converted


class Convertible:
    """The part of `Module` that converts its tensors in place. Each method returns the module."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. Parameters keep their identity, so optimisers stay valid, and ties are kept."""
        module = cast("Module", self)
        if not isinstance(fn, _KeepingTies):
            owners = module.modules() if recurse else [module]
            members = [x for owner in owners for _, x in (*owner._parameters.items(), *owner._buffers.items())]
            fn = _KeepingTies(fn, [x for x in members if x is not None])
            del members  # it would keep the old buffers alive
        for child in module.children() if recurse else ():
            child._apply(fn)
        for parameter in module.parameters(recurse=False):
            _convert_in_place(parameter, fn)
        for name, buffer in module._buffers.items():
            if isinstance(buffer, Parameter):
                _convert_in_place(buffer, fn)
            elif buffer is not None:
                module._buffers[name] = fn(buffer)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Takes the arguments of `Tensor.to`. A dtype applies to floats only, a memory format to filters only."""
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        elif args and isinstance(args[0], dtypes.DType | type):
            args = (None, *args)
        options = dict(zip(("device", "dtype", "non_blocking"), args)) | kwargs
        dtype, memory_format = options.pop("dtype", None), options.pop("memory_format", None)
        if dtype not in (None, float, *dtypes.FLOATS):
            raise error(TypeError, "Module.to", f"only accepts floating point dtypes, got {dtype}")

        def convert(tensor: Tensor) -> Tensor:
            arranged = {"memory_format": memory_format} if memory_format and tensor.ndim in (4, 5) else {}
            return tensor.to(dtype=dtype if tensor.is_floating_point() else None, **options, **arranged)

        return self._apply(convert)

    def cpu(self) -> Self:
        """Move all parameters and buffers to the CPU."""
        return self._apply(lambda tensor: tensor.cpu())

    def cuda(self, device: Any = None) -> Self:
        """Move all parameters and buffers to the GPU, which `device` may name."""
        return self._apply(lambda tensor: tensor.cuda(device))

    def half(self) -> Self:
        """Convert the floating-point parameters and buffers to float16."""
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        """Convert the floating-point parameters and buffers to bfloat16."""
        return self.to(dtypes.bfloat16)

    def double(self) -> Self:
        """Convert the floating-point parameters and buffers to float64."""
        return self.to(dtypes.float64)

    def float(self) -> Self:
        """Convert the floating-point parameters and buffers to float32."""
        return self.to(dtypes.float32)

    def type(self, dst_type: Any) -> Self:
        """Convert all parameters and buffers to `dst_type`, integers too."""
        return self._apply(lambda tensor: tensor.type(dst_type))


@grad_mode(False)
def _convert_in_place(parameter: Parameter, convert: Callable[[Tensor], Tensor]) -> None:
    grad = parameter.grad
    if (converted := convert(parameter)) is not parameter:
        parameter.grad = None
        parameter.data = converted
        parameter.grad = None if grad is None else convert(grad)
