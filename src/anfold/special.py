"""Special mathematical functions."""

from anfold._core.functions import arithmetic as _arithmetic
from anfold._core.functions import pointwise as _pointwise
from anfold._core.functions.arithmetic import xlogy
from anfold._core.functions.pointwise import digamma, erf, erfc, erfinv, exp2, expm1, log1p, logit, round, sinc
from anfold._core.functions.reductions import log_softmax, logsumexp, softmax
from anfold._core.ops.composites import special as _ops

__all__ = [
    "digamma", "entr", "erf", "erfc", "erfinv", "exp2", "expit", "expm1", "gammaln", "log1p", "log_softmax", "logit",
    "logsumexp", "ndtr", "ndtri", "psi", "round", "sinc", "softmax", "xlog1py", "xlogy",
]  # fmt: skip

expit = _pointwise.sigmoid
gammaln = _pointwise.lgamma
psi = digamma
entr = _pointwise.composed(_ops.Entr, doc="The entropy term `-x * log(x)`, which is 0 at 0 and -inf below.")
ndtr = _pointwise.composed(_ops.ndtr, doc="The standard normal distribution function at each element.")
ndtri = _pointwise.composed(_ops.Ndtri, doc="The standard normal quantile of each probability: the inverse of `ndtr`.")
xlog1py = _arithmetic.binary_function(
    "xlog1py", _ops.xlog1py, floats=True, doc="`input * log1p(other)`, where `0 * log(0)` is 0."
)
