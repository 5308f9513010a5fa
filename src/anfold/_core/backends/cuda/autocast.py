"""PyTorch's rules of autocast on a GPU."""

from anfold._core.ir.dtypes import float16
from anfold._core.runtime.autocast import LOSSES, PRODUCTS, AutocastRules, names

_FULL = """acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm interpolate layer_norm log
    log10 log1p log2 log_softmax logsumexp matrix_norm norm normalize pow reciprocal renorm rms_norm rsqrt sinh softmax
    softmin softplus sum tan vector_norm"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add vdot"

AUTOCAST = AutocastRules(float16, names(PRODUCTS, "addmv addr gru mv"), names(LOSSES, _FULL), names(_WIDEST))
