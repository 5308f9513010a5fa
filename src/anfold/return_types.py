"""The named tuples that functions return."""

from anfold._core.functions.reductions import Extremes, ValuesAndIndices
from anfold.nn.modules._loading import IncompatibleKeys

__all__ = ["Extremes", "IncompatibleKeys", "ValuesAndIndices"]
