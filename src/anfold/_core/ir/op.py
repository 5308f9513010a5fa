"""What every op declares."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, dataclass_transform

from numpy.typing import NDArray

from anfold._core.ir.extents import Shape
from anfold._core.ir.types import Types
from anfold._core.support.errors import error

if TYPE_CHECKING:
    from anfold._core.ir.emitter import Gradients, Term, Use

Arrays: TypeAlias = Sequence[NDArray[Any]]

REGISTRY: dict[str, type[Op]] = {}
INSTANCES_KEPT = 4096  # of each class; one that is forgotten and made again only misses the caches that held the old


@dataclass_transform(frozen_default=True, eq_default=False)
class _Declaration(type):
    """Makes each op class a frozen dataclass of its attributes, with one instance for each set of them.

    Ops then hash by identity, which keeps the lookup of an eager op cheap.
    """

    def __init__(cls: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        # Most ops add no attribute, and generating their methods again would take a third of the package's import.
        declared = [kind for kind in inspect.get_annotations(cls).values() if "ClassVar" not in str(kind)]
        if declared or len(bases) != 1 or "__post_init__" in namespace:
            dataclasses.dataclass(frozen=True, eq=False)(cls)
        cls.name = namespace.get("name") or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        cls._instance = staticmethod(functools.lru_cache(INSTANCES_KEPT * cls.interned)(super().__call__))
        first = REGISTRY.setdefault(cls.name, cls)
        if (first.__module__, first.__qualname__) != (cls.__module__, cls.__qualname__):
            raise TypeError(f"two ops are called {cls.name}: those of {first.__module__} and {cls.__module__}")

    def __call__(cls: Any, *attributes: object) -> Any:
        return cls._instance(*attributes)


class Op(metaclass=_Declaration):
    """An operation, with its attributes as fields, given by position.

    Attributes hold neither sizes nor floats. Sizes are passed beside the operands and floats as 0-d operands,
    so one gradient graph and one kernel serve all of their values.
    """

    name: ClassVar[str]
    interned: ClassVar[bool] = True  # off for ops that hold a graph, which must not outlive its users
    has_effect: ClassVar[bool] = False  # runs even when its results are unused
    mergeable: ClassVar[bool] = True  # running it once serves for all uses with the same operands
    differentiable: ClassVar[bool] = True  # off where results never carry a gradient history
    linear: ClassVar[bool] = False  # gives zeros when all its operands are zeros

    @property
    def may_fail(self) -> bool:
        """Whether running it can raise, so that no state may be written before it has run."""
        return self.has_effect

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        """The type rule: the types of the results, or an error for the user. Extents may be symbols."""
        raise NotImplementedError

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        """The NumPy reference. Half-precision operands arrive as float32, and results are cast to their type."""
        raise NotImplementedError

    def backward(self, use: Use) -> Gradients:
        """The gradient rule: a gradient, or None, for each operand."""
        raise error(NotImplementedError, self.name, "has no derivative")

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        """Simpler terms with exactly the same values, if there are any. Operands are graph values."""
        return None

    def refuse(self, message: str) -> RuntimeError:
        return error(RuntimeError, self.name, message)
