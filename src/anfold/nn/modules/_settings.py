"""What layers share: declaring their settings, making their parameters, and printing both."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar, dataclass_transform

from anfold._core.functions import api
from anfold._core.ir.dtypes import DType
from anfold._core.tensor.handle import Tensor
from anfold.nn import init
from anfold.nn.modules.module import Module
from anfold.nn.parameter import Parameter

Layer = TypeVar("Layer", bound=Module)


@dataclass_transform(eq_default=False)
def settings(cls: type[Layer]) -> type[Layer]:
    """Give a layer a constructor that takes its annotated attributes, in order, and keeps them."""
    return dataclasses.dataclass(eq=False, repr=False)(cls)


class Stateless(Module):
    """A layer that only has settings. It prints those named in `_shown`, and `inplace` if that is on."""

    _shown: ClassVar[str] = ""

    def extra_repr(self) -> str:
        return describe(self, self._shown, inplace=False)


def describe(layer: Module, always: str, **defaults: object) -> str:
    """`name=value` for the attributes named in `always`, and for those that differ from `defaults`."""
    changed = [name for name, default in defaults.items() if getattr(layer, name, default) != default]
    return ", ".join(f"{name}={getattr(layer, name)}" for name in always.split() + changed)


def add_parameter(
    layer: Module, name: str, shape: tuple[int, ...], device: Any, dtype: DType | None, wanted: bool = True
) -> None:
    """Register a parameter for `reset_parameters` to fill, or None in its place."""
    layer.register_parameter(name, Parameter(api.empty(shape, device=device, dtype=dtype)) if wanted else None)


def fill_uniformly(parameters: Iterable[Tensor | None], fan_in: int) -> None:
    """The default initialisation: uniform up to one over the root of `fan_in` on either side."""
    bound = fan_in**-0.5 if fan_in else 0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)
