"""The named tuples that functions return."""

from anfold._core.functions.factorizations import CholeskyResult, EighResult, QrResult, SvdResult, SvdWithV
from anfold._core.functions.reductions import Extremes, ValuesAndIndices
from anfold._core.functions.solvers import LstsqResult, SlogdetResult
from anfold.nn.modules._loading import IncompatibleKeys

__all__ = [
    "CholeskyResult", "EighResult", "Extremes", "IncompatibleKeys", "LstsqResult", "QrResult", "SlogdetResult",
    "SvdResult", "SvdWithV", "ValuesAndIndices",
]  # fmt: skip
