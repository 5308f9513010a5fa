"""Padding layers."""

from collections.abc import Sequence
from typing import ClassVar

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.functional._checks import Sizes
from anfold.nn.modules._settings import Stateless, describe

__all__ = [
    "CircularPad1d", "CircularPad2d", "CircularPad3d", "ConstantPad1d", "ConstantPad2d", "ConstantPad3d",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d", "ReplicationPad3d",
    "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


class _PadNd(Stateless):
    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value: float = 0.0

    def __init__(self, padding: Sizes) -> None:
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * (2 * self._rank)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return describe(self, "padding value")


class ConstantPad1d(_ConstantPadNd):
    """Pads the last axis with `value`. `padding` is one amount, or (left, right)."""

    _rank = 1


class ConstantPad2d(_ConstantPadNd):
    """Pads the last two axes with `value`. `padding` is one amount, or (left, right, top, bottom)."""

    _rank = 2


class ConstantPad3d(_ConstantPadNd):
    """Pads the last three axes with `value`. `padding` is one amount, or (left, right, top, bottom, front, back)."""

    _rank = 3


class ZeroPad1d(_PadNd):
    """Pads the last axis with zeros. `padding` is one amount, or (left, right)."""

    _rank = 1


class ZeroPad2d(_PadNd):
    """Pads the last two axes with zeros. `padding` is one amount, or (left, right, top, bottom)."""

    _rank = 2


class ZeroPad3d(_PadNd):
    """Pads the last three axes with zeros. `padding` is one amount, or (left, right, top, bottom, front, back)."""

    _rank = 3


class ReflectionPad1d(_PadNd):
    """Pads the last axis by mirroring, as abc to cb|abc|ba. `padding` is one amount, or (left, right)."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    """Pads the last two axes by mirroring. `padding` is one amount, or (left, right, top, bottom)."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    """Pads the last three axes by mirroring. `padding` is one amount, or (left, right, top, bottom, front, back)."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    """Pads the last axis with its edges, as abc to aa|abc|cc. `padding` is one amount, or (left, right)."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    """Pads the last two axes with their edges. `padding` is one amount, or (left, right, top, bottom)."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    """Pads the last three axes with their edges.

    `padding` is one amount, or (left, right, top, bottom, front, back).
    """

    _rank, _mode = 3, "replicate"


class CircularPad1d(_PadNd):
    """Pads the last axis by wrapping, as abc to bc|abc|ab. `padding` is one amount, or (left, right)."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_PadNd):
    """Pads the last two axes by wrapping. `padding` is one amount, or (left, right, top, bottom)."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_PadNd):
    """Pads the last three axes by wrapping. `padding` is one amount, or (left, right, top, bottom, front, back)."""

    _rank, _mode = 3, "circular"
