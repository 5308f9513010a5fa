"""Every function, class and constant that the package offers under PyTorch's name, for the layers above."""

# ruff: noqa: F401
# fmt: off
# isort: off
from anfold._core.functions.arithmetic import (
    add, addcdiv, addcmul, arctan2, atan2, clamp, clamp_max, clamp_min, clip, copysign, div, divide, float_power,
    floor_divide, fmax, fmin, fmod, heaviside, hypot, ldexp, lerp, logaddexp, logaddexp2, maximum, minimum, mul,
    multiply, pow, remainder, rsub, sub, subtract, true_divide, xlogy,
)
from anfold._core.functions.comparison import (
    allclose, bitwise_and, bitwise_left_shift, bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor, eq, equal,
    ge, greater, greater_equal, gt, isclose, isfinite, isinf, isnan, isneginf, isposinf, le, less, less_equal,
    logical_and, logical_not, logical_or, logical_xor, lt, masked_fill, ne, not_equal, signbit, where,
)
from anfold._core.functions.conversion import clone
from anfold._core.functions.creation import (
    arange, as_tensor, empty, empty_like, eye, frombuffer, full, full_like, linspace, logspace, ones, ones_like,
    scalar_tensor, tensor, zeros, zeros_like,
)
from anfold._core.functions.einsum import einsum
from anfold._core.functions.element_types import (
    bfloat16, bool, can_cast, double, dtype, finfo, float, float16, float32, float64, get_default_dtype, half, iinfo,
    int, int8, int16, int32, int64, long, promote_types, result_type, set_default_dtype, short, uint8,
)
from anfold._core.functions.dlpack import from_dlpack, to_dlpack
from anfold._core.functions.exchange import from_numpy
from anfold._core.functions.factorizations import top_cholesky as cholesky, top_qr as qr, top_svd as svd
from anfold._core.functions.gamma_poisson import poisson
from anfold._core.functions.generators import (
    Generator, default_generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state,
)
from anfold._core.functions.indexing import (
    gather, index_add, index_copy, index_fill, index_reduce, index_select, masked_scatter, scatter, scatter_add,
    scatter_reduce, take, take_along_dim, unravel_index,
)
from anfold._core.functions.joining import (
    block_diag, cartesian_prod, cat, chunk, column_stack, concat, concatenate, dsplit, dstack, hsplit, hstack,
    meshgrid, row_stack, split, split_with_sizes, stack, tensor_split, unbind, vsplit, vstack,
)
from anfold._core.functions.matrix_functions import matrix_power, norm
from anfold._core.functions.methods import Tensor
from anfold._core.functions.mutation import diagonal_scatter, select_scatter, slice_scatter
from anfold._core.functions.pointwise import (
    abs, absolute, acos, acosh, arccos, arccosh, arcsin, arcsinh, arctan, arctanh, asin, asinh, atan, atanh, ceil, cos,
    cosh, deg2rad, digamma, erf, erfc, erfinv, exp, exp2, expm1, fix, floor, frac, lgamma, log, log1p, log2, log10,
    logit, nan_to_num, neg, negative, positive, rad2deg, reciprocal, relu, relu_, round, rsqrt, sgn, sigmoid, sign,
    sin, sinc, sinh, sqrt, square, tan, tanh, trunc,
)
from anfold._core.functions.printing import set_printoptions
from anfold._core.functions.products import (
    addbmm, addmm, addmv, addr, baddbmm, bmm, cross, dot, ger, inner, kron, matmul, mm, mv, outer, tensordot, vdot,
)
from anfold._core.functions.properties import (
    Size, conj, get_device, is_complex, is_floating_point, is_signed, is_tensor, numel,
)
from anfold._core.functions.rearranging import (
    diag, diag_embed, diagflat, flip, fliplr, flipud, repeat_interleave, roll, rot90, tile, trace, tril, tril_indices,
    triu, triu_indices,
)
from anfold._core.functions.recurrent import gru, lstm, rnn_relu, rnn_tanh
from anfold._core.functions.reductions import (
    all, amax, amin, aminmax, any, argmax, argmin, count_nonzero, cummax, cummin, cumprod, cumsum, log_softmax,
    logcumsumexp, logsumexp, max, mean, min, nanmean, nansum, prod, softmax, sum,
)
from anfold._core.functions.sampling import (
    bernoulli, multinomial, normal, rand, rand_like, randint, randint_like, randn, randn_like, randperm,
)
from anfold._core.functions.selection import argwhere, bincount, masked_select, nonzero, unique, unique_consecutive
from anfold._core.functions.shapes import (
    adjoint, atleast_1d, atleast_2d, atleast_3d, broadcast_shapes, broadcast_tensors, broadcast_to, diagonal, flatten,
    moveaxis, movedim, narrow, permute, ravel, reshape, select, squeeze, swapaxes, swapdims, t, transpose, unflatten,
    unsqueeze,
)
from anfold._core.functions.solvers import cholesky_inverse, cholesky_solve, det, inverse, logdet, pinverse, slogdet
from anfold._core.functions.sorting import (
    argsort, bucketize, isin, kthvalue, median, mode, msort, nanmedian, nanquantile, quantile, searchsorted, sort,
    topk,
)
from anfold._core.functions.statistics import (
    cdist, corrcoef, cov, cumulative_trapezoid, diff, dist, histc, renorm, std, std_mean, trapezoid, trapz, var,
    var_mean,
)
from anfold._core.functions.subscripts import index_put
from anfold._core.functions.switches import (
    are_deterministic_algorithms_enabled, get_default_device, get_float32_matmul_precision, get_num_threads,
    set_default_device, set_float32_matmul_precision, set_num_threads, use_deterministic_algorithms,
)
from anfold._core.functions.typed_tensors import (
    BFloat16Tensor, BoolTensor, ByteTensor, CharTensor, DoubleTensor, FloatTensor, HalfTensor, IntTensor, LongTensor,
    ShortTensor,
)
from anfold._core.tensor.devices import (
    channels_last, channels_last_3d, contiguous_format, device, layout, memory_format, preserve_format, strided,
)
