"""Tensors that a module registers when they are assigned to it."""

import copy
from typing import Any, Self

from anfold._core.functions import api
from anfold._core.functions.copying import user_attributes
from anfold._core.support.errors import error
from anfold._core.support.foreign import type_name
from anfold._core.tensor.building import fresh
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import arranged_like

__all__ = ["Buffer", "Parameter"]


def _elements(op: str, data: Tensor | None) -> Tensor:
    if data is not None and not isinstance(data, Tensor):
        raise error(TypeError, op, f"expected a tensor, got {type_name(data)}")
    return api.empty(0) if data is None else data


class Parameter(Tensor):
    """A tensor to be trained, which a module registers when it is assigned as an attribute.

    It shares the elements of `data`. With `requires_grad=False` it is frozen.
    """

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        parameter = cls._alias(_elements("Parameter", data))
        parameter.requires_grad_(requires_grad)
        return parameter

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike another tensor's, the copy has no gradient and shares its elements with no other copy."""
        copied = memo[id(self)] = self._alias(arranged_like(fresh(self.detach()), [self]))
        vars(copied).update(copy.deepcopy(user_attributes(self), memo))
        return copied.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """State that is not trained, which a module registers when it is assigned as an attribute.

    It shares the elements of `data`, and is part of the module's `state_dict` if it is `persistent`.
    """

    persistent = True

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        return cls._alias(_elements("Buffer", data))

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent
