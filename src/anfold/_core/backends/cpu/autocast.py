"""PyTorch's rules of autocast on a CPU."""

from anfold._core.ir.dtypes import bfloat16
from anfold._core.runtime.autocast import LOSSES, PRODUCTS, AutocastRules, names

_FULL = "adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d gru max_pool3d nanquantile quantile trace"

AUTOCAST = AutocastRules(bfloat16, names(PRODUCTS), names(LOSSES, _FULL), names("index_copy"))
