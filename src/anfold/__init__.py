"""Anfold: a deep-learning training framework and compiler with the interface of PyTorch."""

# fmt: off
# isort: off
from math import e, inf, nan, pi

from anfold._core.support.collector import collector_paused as _collector_paused
with _collector_paused():  # these load nearly all of the package, which makes no garbage
    from anfold import (
        accelerator, amp, autograd, backends, compiler, cuda, distributed, distributions, func, linalg, nn, optim,
        profiler, random, return_types, special, testing, utils,
    )
from anfold._core.functions.api import (
    BFloat16Tensor, BoolTensor, ByteTensor, CharTensor, DoubleTensor, FloatTensor, Generator, HalfTensor, IntTensor,
    LongTensor, ShortTensor, Size, Tensor, abs, absolute, acos, acosh, add, addbmm, addcdiv, addcmul, addmm, addmv,
    addr, adjoint, all, allclose, amax, amin, aminmax, any, arange, arccos, arccosh, arcsin, arcsinh, arctan, arctan2,
    arctanh, are_deterministic_algorithms_enabled, argmax, argmin, argsort, argwhere, as_tensor, asin, asinh, atan,
    atan2, atanh, atleast_1d, atleast_2d, atleast_3d, baddbmm, bernoulli, bfloat16, bincount, bitwise_and,
    bitwise_left_shift, bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor, block_diag, bmm, bool,
    broadcast_shapes, broadcast_tensors, broadcast_to, bucketize, can_cast, cartesian_prod, cat, cdist, ceil,
    channels_last, channels_last_3d, cholesky, cholesky_inverse, cholesky_solve, chunk, clamp, clamp_max, clamp_min,
    clip, clone, column_stack, concat, concatenate, conj, contiguous_format, copysign, corrcoef, cos, cosh,
    count_nonzero, cov, cross, cummax, cummin, cumprod, cumsum, cumulative_trapezoid, default_generator, deg2rad, det,
    device, diag, diag_embed, diagflat, diagonal, diagonal_scatter, diff, digamma, dist, div, divide, dot, double,
    dsplit, dstack, dtype, einsum, empty, empty_like, eq, equal, erf, erfc, erfinv, exp, exp2, expm1, eye, finfo, fix,
    flatten, flip, fliplr, flipud, float, float16, float32, float64, float_power, floor, floor_divide, fmax, fmin,
    fmod, frac, from_dlpack, from_numpy, frombuffer, full, full_like, gather, ge, ger, get_default_device,
    get_default_dtype, get_device, get_float32_matmul_precision, get_num_threads, get_rng_state, greater,
    greater_equal, gru, gt, half, heaviside, histc, hsplit, hstack, hypot, iinfo, index_add, index_copy, index_fill,
    index_put, index_reduce, index_select, initial_seed, inner, int, int16, int32, int64, int8, inverse, is_complex,
    is_floating_point, is_signed, is_tensor, isclose, isfinite, isin, isinf, isnan, isneginf, isposinf, kron, kthvalue,
    layout, ldexp, le, lerp, less, less_equal, lgamma, linspace, log, log10, log1p, log2, log_softmax, logaddexp,
    logaddexp2, logcumsumexp, logdet, logical_and, logical_not, logical_or, logical_xor, logit, logspace, logsumexp,
    long, lstm, lt, manual_seed, masked_fill, masked_scatter, masked_select, matmul, matrix_power, max, maximum, mean,
    median, memory_format, meshgrid, min, minimum, mm, mode, moveaxis, movedim, msort, mul, multinomial, multiply, mv,
    nan_to_num, nanmean, nanmedian, nanquantile, nansum, narrow, ne, neg, negative, nonzero, norm, normal, not_equal,
    numel, ones, ones_like, outer, permute, pinverse, poisson, positive, pow, preserve_format, prod, promote_types, qr,
    quantile, rad2deg, rand, rand_like, randint, randint_like, randn, randn_like, randperm, ravel, reciprocal, relu,
    relu_, remainder, renorm, repeat_interleave, reshape, result_type, rnn_relu, rnn_tanh, roll, rot90, round,
    row_stack, rsqrt, rsub, scalar_tensor, scatter, scatter_add, scatter_reduce, searchsorted, seed, select,
    select_scatter, set_default_device, set_default_dtype, set_float32_matmul_precision, set_num_threads,
    set_printoptions, set_rng_state, sgn, short, sigmoid, sign, signbit, sin, sinc, sinh, slice_scatter, slogdet,
    softmax, sort, split, split_with_sizes, sqrt, square, squeeze, stack, std, std_mean, strided, sub, subtract, sum,
    svd, swapaxes, swapdims, t, take, take_along_dim, tan, tanh, tensor, tensor_split, tensordot, tile, to_dlpack,
    topk, trace, transpose, trapezoid, trapz, tril, tril_indices, triu, triu_indices, true_divide, trunc, uint8,
    unbind, unflatten, unique, unique_consecutive, unravel_index, unsqueeze, use_deterministic_algorithms, var,
    var_mean, vdot, vsplit, vstack, where, xlogy, zeros, zeros_like,
)
from anfold._core.api import (
    compile, cond, enable_grad, grad, inference_mode, is_grad_enabled, jit, memory_allocated, no_grad,
    set_grad_enabled, stats, value_and_grad, vmap,
)
from anfold._core.support.errors import PerformanceWarning
from anfold._core.tracing.foreign import loaders as _loaders
from anfold._core.tracing.explaining import explain
from anfold._missing import explain_missing_names as _explain_missing_names
from anfold._pytorch import load as _load_pytorch
from anfold._naming import name_publicly as _name_publicly
from anfold.amp import GradScaler, autocast
from anfold.amp._autocast import get_autocast_dtype, is_autocast_enabled
from anfold.cuda import OutOfMemoryError
from anfold.serialization import load, save

newaxis = None

__version__ = "0.1.0"

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "Generator",
    "GradScaler", "HalfTensor", "IntTensor", "LongTensor", "OutOfMemoryError", "PerformanceWarning", "ShortTensor",
    "Size", "Tensor", "abs",
    "absolute", "accelerator", "acos", "acosh", "add", "addbmm", "addcdiv", "addcmul", "addmm", "addmv", "addr",
    "adjoint", "all", "allclose", "amax", "amin", "aminmax", "amp", "any", "arange", "arccos", "arccosh", "arcsin",
    "arcsinh", "arctan", "arctan2", "arctanh", "are_deterministic_algorithms_enabled", "argmax", "argmin", "argsort",
    "argwhere", "as_tensor", "asin", "asinh", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d", "atleast_3d",
    "autocast", "autograd", "backends", "baddbmm", "bernoulli", "bfloat16", "bincount", "bitwise_and",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "block_diag", "bmm",
    "bool", "broadcast_shapes", "broadcast_tensors", "broadcast_to", "bucketize", "can_cast", "cartesian_prod", "cat",
    "cdist", "ceil", "channels_last", "channels_last_3d", "cholesky", "cholesky_inverse", "cholesky_solve", "chunk",
    "clamp", "clamp_max", "clamp_min", "clip", "clone", "column_stack", "compile", "compiler", "concat", "concatenate",
    "cond", "conj", "contiguous_format", "copysign", "corrcoef", "cos", "cosh", "count_nonzero", "cov", "cross",
    "cuda", "cummax", "cummin", "cumprod", "cumsum", "cumulative_trapezoid", "default_generator", "deg2rad", "det",
    "device", "diag", "diag_embed", "diagflat", "diagonal", "diagonal_scatter", "diff", "digamma", "dist",
    "distributed", "distributions", "div", "divide", "dot", "double", "dsplit", "dstack", "dtype", "e", "einsum",
    "empty", "empty_like", "enable_grad", "eq", "equal", "erf", "erfc", "erfinv", "exp", "exp2", "explain", "expm1",
    "eye", "finfo", "fix", "flatten", "flip", "fliplr", "flipud", "float", "float16", "float32", "float64",
    "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "frac", "from_dlpack", "from_numpy", "frombuffer",
    "full", "full_like", "func", "gather", "ge", "ger", "get_autocast_dtype", "get_default_device",
    "get_default_dtype", "get_device", "get_float32_matmul_precision", "get_num_threads", "get_rng_state", "grad",
    "greater", "greater_equal", "gru", "gt", "half", "heaviside", "histc", "hsplit", "hstack", "hypot", "iinfo",
    "index_add", "index_copy", "index_fill", "index_put", "index_reduce", "index_select", "inf", "inference_mode",
    "initial_seed", "inner", "int", "int8", "int16", "int32", "int64", "inverse", "is_autocast_enabled", "is_complex",
    "is_floating_point", "is_grad_enabled", "is_signed", "is_tensor", "isclose", "isfinite", "isin", "isinf", "isnan",
    "isneginf", "isposinf", "jit", "kron", "kthvalue", "layout", "ldexp", "le", "lerp", "less", "less_equal", "lgamma",
    "linalg", "linspace", "load", "log", "log1p", "log2", "log10", "log_softmax", "logaddexp", "logaddexp2",
    "logcumsumexp", "logdet", "logical_and", "logical_not", "logical_or", "logical_xor", "logit", "logspace",
    "logsumexp", "long", "lstm", "lt", "manual_seed", "masked_fill", "masked_scatter", "masked_select", "matmul",
    "matrix_power", "max", "maximum", "mean", "median", "memory_allocated", "memory_format", "meshgrid", "min",
    "minimum", "mm", "mode", "moveaxis", "movedim", "msort", "mul", "multinomial", "multiply", "mv", "nan",
    "nan_to_num", "nanmean", "nanmedian", "nanquantile", "nansum", "narrow", "ne", "neg", "negative", "newaxis", "nn",
    "no_grad", "nonzero", "norm", "normal", "not_equal", "numel", "ones", "ones_like", "optim", "outer", "permute",
    "pi", "pinverse", "poisson", "positive", "pow", "preserve_format", "prod", "profiler", "promote_types", "qr",
    "quantile", "rad2deg", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "random", "randperm",
    "ravel", "reciprocal", "relu", "relu_", "remainder", "renorm", "repeat_interleave", "reshape", "result_type",
    "return_types", "rnn_relu", "rnn_tanh", "roll", "rot90", "round", "row_stack", "rsqrt", "rsub", "save",
    "scalar_tensor", "scatter", "scatter_add", "scatter_reduce", "searchsorted", "seed", "select", "select_scatter",
    "set_default_device", "set_default_dtype", "set_float32_matmul_precision", "set_grad_enabled", "set_num_threads",
    "set_printoptions", "set_rng_state", "sgn", "short", "sigmoid", "sign", "signbit", "sin", "sinc", "sinh",
    "slice_scatter", "slogdet", "softmax", "sort", "special", "split", "split_with_sizes", "sqrt", "square", "squeeze",
    "stack", "stats", "std", "std_mean", "strided", "sub", "subtract", "sum", "svd", "swapaxes", "swapdims", "t",
    "take", "take_along_dim", "tan", "tanh", "tensor", "tensor_split", "tensordot", "testing", "tile", "to_dlpack",
    "topk", "trace", "transpose", "trapezoid", "trapz", "tril", "tril_indices", "triu", "triu_indices", "true_divide",
    "trunc", "uint8", "unbind", "unflatten", "unique", "unique_consecutive", "unravel_index", "unsqueeze",
    "use_deterministic_algorithms", "utils", "value_and_grad", "var", "var_mean", "vdot", "vmap", "vsplit", "vstack",
    "where", "xlogy", "zeros", "zeros_like",
]

_name_publicly()
_explain_missing_names()
_loaders["torch"] = _load_pytorch
