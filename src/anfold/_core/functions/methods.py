"""Binds the methods, attributes and operators of `Tensor`, which importing this module puts on it.

The functions need `Tensor` and `Tensor` needs them, and this is the one place where that circle closes. Type checkers
and editors take `Methods` for the base class of `Tensor`, so each name is spelt out.
"""

# `self` is always a Tensor, which type checkers know only as a subclass of `Methods`.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anfold._core.functions import (
    arithmetic,
    comparison,
    conversion,
    copying,
    creation,
    dlpack,
    exchange,
    factorizations,
    indexing,
    joining,
    matrix_functions,
    mutation,
    pinning,
    pointwise,
    printing,
    products,
    properties,
    rearranging,
    reductions,
    sampling,
    selection,
    shapes,
    solvers,
    sorting,
    statistics,
    subscripts,
    typed_tensors,
)
from anfold._core.functions.creation import as_tensor, from_sizes_or_data
from anfold._core.functions.gradients import GradientMethods
from anfold._core.functions.mutation import accumulating, with_in_place
from anfold._core.functions.operators import direct, forward, reflected
from anfold._core.functions.properties import Size
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType
from anfold._core.runtime.device import CPU, CUDA
from anfold._core.support.errors import error
from anfold._core.tensor import devices
from anfold._core.tensor.handle import Tensor as Tensor
from anfold._core.tensor.promotion import defaults


class Functions:
    """The functions that are also methods, by the file that defines them."""

    add = arithmetic.add
    addcdiv, addcdiv_ = with_in_place(arithmetic.addcdiv)
    addcmul, addcmul_ = with_in_place(arithmetic.addcmul)
    atan2, atan2_ = arctan2, arctan2_ = with_in_place(arithmetic.atan2)
    clamp, clamp_ = clip, clip_ = with_in_place(arithmetic.clamp)
    clamp_max, clamp_max_ = with_in_place(arithmetic.clamp_max)
    clamp_min, clamp_min_ = with_in_place(arithmetic.clamp_min)
    copysign, copysign_ = with_in_place(arithmetic.copysign)
    div = divide = arithmetic.div
    float_power, float_power_ = with_in_place(arithmetic.float_power)
    floor_divide, floor_divide_ = with_in_place(arithmetic.floor_divide)
    fmax = arithmetic.fmax
    fmin = arithmetic.fmin
    fmod, fmod_ = with_in_place(arithmetic.fmod)
    heaviside, heaviside_ = with_in_place(arithmetic.heaviside)
    hypot, hypot_ = with_in_place(arithmetic.hypot)
    ldexp, ldexp_ = with_in_place(arithmetic.ldexp)
    lerp, lerp_ = with_in_place(arithmetic.lerp)
    logaddexp = arithmetic.logaddexp
    logaddexp2 = arithmetic.logaddexp2
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    mul = multiply = arithmetic.mul
    pow, pow_ = with_in_place(arithmetic.pow)
    remainder, remainder_ = with_in_place(arithmetic.remainder)
    sub = subtract = arithmetic.sub
    true_divide = arithmetic.true_divide
    xlogy, xlogy_ = with_in_place(arithmetic.xlogy)
    add_ = accumulating(add, arithmetic.ADD)
    sub_ = subtract_ = accumulating(sub, arithmetic.SUB)
    mul_ = multiply_ = accumulating(mul, arithmetic.MUL)
    div_ = divide_ = true_divide_ = accumulating(div, arithmetic.DIV)

    allclose = comparison.allclose
    bitwise_and, bitwise_and_ = with_in_place(comparison.bitwise_and)
    bitwise_left_shift, bitwise_left_shift_ = with_in_place(comparison.bitwise_left_shift)
    bitwise_not, bitwise_not_ = with_in_place(comparison.bitwise_not)
    bitwise_or, bitwise_or_ = with_in_place(comparison.bitwise_or)
    bitwise_right_shift, bitwise_right_shift_ = with_in_place(comparison.bitwise_right_shift)
    bitwise_xor, bitwise_xor_ = with_in_place(comparison.bitwise_xor)
    eq, eq_ = with_in_place(comparison.eq)
    equal = comparison.equal
    ge, ge_ = greater_equal, greater_equal_ = with_in_place(comparison.ge)
    gt, gt_ = greater, greater_ = with_in_place(comparison.gt)
    isclose = comparison.isclose
    isfinite = comparison.isfinite
    isinf = comparison.isinf
    isnan = comparison.isnan
    isneginf = comparison.isneginf
    isposinf = comparison.isposinf
    le, le_ = less_equal, less_equal_ = with_in_place(comparison.le)
    lt, lt_ = less, less_ = with_in_place(comparison.lt)
    logical_and, logical_and_ = with_in_place(comparison.logical_and)
    logical_not, logical_not_ = with_in_place(comparison.logical_not)
    logical_or, logical_or_ = with_in_place(comparison.logical_or)
    logical_xor, logical_xor_ = with_in_place(comparison.logical_xor)
    masked_fill, masked_fill_ = with_in_place(comparison.masked_fill)
    ne, ne_ = not_equal, not_equal_ = with_in_place(comparison.ne)
    signbit = comparison.signbit
    where = comparison.where_method

    clone = conversion.clone
    contiguous = conversion.contiguous
    cpu = conversion.cpu
    cuda = conversion.cuda
    to = conversion.to
    type = typed_tensors.type_method
    type_as = conversion.type_as

    new_empty = creation.new_empty
    new_full = creation.new_full
    new_ones = creation.new_ones
    new_tensor = creation.new_tensor
    new_zeros = creation.new_zeros

    data_ptr = exchange.data_ptr
    item = exchange.item
    numpy = exchange.numpy
    tolist = exchange.tolist

    gather = indexing.gather
    index_add = indexing.index_add
    index_add_ = indexing.index_add_
    index_copy = indexing.index_copy
    index_copy_ = indexing.index_copy_
    index_fill = indexing.index_fill
    index_fill_ = indexing.index_fill_
    index_reduce = indexing.index_reduce
    index_reduce_ = indexing.index_reduce_
    index_select = indexing.index_select
    masked_scatter, masked_scatter_ = with_in_place(indexing.masked_scatter)
    scatter = indexing.scatter
    scatter_ = indexing.scatter_
    scatter_add = indexing.scatter_add
    scatter_add_ = indexing.scatter_add_
    scatter_reduce = indexing.scatter_reduce
    scatter_reduce_ = indexing.scatter_reduce_
    take = indexing.take
    take_along_dim = indexing.take_along_dim

    chunk = joining.chunk
    dsplit = joining.dsplit
    hsplit = joining.hsplit
    split = joining.split_method
    split_with_sizes = joining.split_with_sizes
    tensor_split = joining.tensor_split
    unbind = joining.unbind
    vsplit = joining.vsplit

    copy_ = mutation.copy_
    diagonal_scatter = mutation.diagonal_scatter
    fill_ = mutation.fill_
    select_scatter = mutation.select_scatter
    slice_scatter = mutation.slice_scatter
    zero_ = mutation.zero_

    abs, abs_ = absolute, absolute_ = with_in_place(pointwise.abs)
    acos, acos_ = arccos, arccos_ = with_in_place(pointwise.acos)
    acosh, acosh_ = arccosh, arccosh_ = with_in_place(pointwise.acosh)
    asin, asin_ = arcsin, arcsin_ = with_in_place(pointwise.asin)
    asinh, asinh_ = arcsinh, arcsinh_ = with_in_place(pointwise.asinh)
    atan, atan_ = arctan, arctan_ = with_in_place(pointwise.atan)
    atanh, atanh_ = arctanh, arctanh_ = with_in_place(pointwise.atanh)
    ceil, ceil_ = with_in_place(pointwise.ceil)
    cos, cos_ = with_in_place(pointwise.cos)
    cosh, cosh_ = with_in_place(pointwise.cosh)
    deg2rad, deg2rad_ = with_in_place(pointwise.deg2rad)
    digamma, digamma_ = with_in_place(pointwise.digamma)
    erf, erf_ = with_in_place(pointwise.erf)
    erfc, erfc_ = with_in_place(pointwise.erfc)
    erfinv, erfinv_ = with_in_place(pointwise.erfinv)
    exp, exp_ = with_in_place(pointwise.exp)
    exp2, exp2_ = with_in_place(pointwise.exp2)
    expm1, expm1_ = with_in_place(pointwise.expm1)
    trunc, trunc_ = fix, fix_ = with_in_place(pointwise.trunc)
    floor, floor_ = with_in_place(pointwise.floor)
    frac, frac_ = with_in_place(pointwise.frac)
    lgamma, lgamma_ = with_in_place(pointwise.lgamma)
    log, log_ = with_in_place(pointwise.log)
    log10, log10_ = with_in_place(pointwise.log10)
    log1p, log1p_ = with_in_place(pointwise.log1p)
    log2, log2_ = with_in_place(pointwise.log2)
    logit, logit_ = with_in_place(pointwise.logit)
    nan_to_num, nan_to_num_ = with_in_place(pointwise.nan_to_num)
    neg, neg_ = negative, negative_ = with_in_place(pointwise.neg)
    positive = pointwise.positive
    rad2deg, rad2deg_ = with_in_place(pointwise.rad2deg)
    reciprocal, reciprocal_ = with_in_place(pointwise.reciprocal)
    relu = pointwise.relu
    relu_ = pointwise.relu_
    round, round_ = with_in_place(pointwise.round)
    rsqrt, rsqrt_ = with_in_place(pointwise.rsqrt)
    sign, sign_ = sgn, sgn_ = with_in_place(pointwise.sign)
    sigmoid, sigmoid_ = with_in_place(pointwise.sigmoid)
    sin, sin_ = with_in_place(pointwise.sin)
    sinc, sinc_ = with_in_place(pointwise.sinc)
    sinh, sinh_ = with_in_place(pointwise.sinh)
    sqrt, sqrt_ = with_in_place(pointwise.sqrt)
    square, square_ = with_in_place(pointwise.square)
    tan, tan_ = with_in_place(pointwise.tan)
    tanh, tanh_ = with_in_place(pointwise.tanh)

    addbmm, addbmm_ = with_in_place(products.addbmm)
    addmm, addmm_ = with_in_place(products.addmm)
    addmv, addmv_ = with_in_place(products.addmv)
    addr, addr_ = with_in_place(products.addr)
    baddbmm, baddbmm_ = with_in_place(products.baddbmm)
    bmm = products.bmm
    cross = products.cross
    dot = products.dot
    outer = ger = products.outer
    inner = products.inner
    kron = products.kron
    matmul = products.matmul
    mm = products.mm
    mv = products.mv
    vdot = products.vdot

    conj = properties.conj
    dim = ndimension = properties.dim
    element_size = properties.element_size
    is_complex = properties.is_complex
    is_contiguous = properties.is_contiguous
    is_floating_point = properties.is_floating_point
    is_signed = properties.is_signed
    numel = nelement = properties.numel
    size = properties.size
    storage_offset = properties.storage_offset
    stride = properties.stride

    diag = rearranging.diag
    diag_embed = rearranging.diag_embed
    diagflat = rearranging.diagflat
    fill_diagonal_ = rearranging.fill_diagonal_
    flip = rearranging.flip
    fliplr = rearranging.fliplr
    flipud = rearranging.flipud
    repeat = rearranging.repeat
    repeat_interleave = rearranging.repeat_interleave
    roll = rearranging.roll
    rot90 = rearranging.rot90
    tile = rearranging.tile
    trace = rearranging.trace
    tril, tril_ = with_in_place(rearranging.tril)
    triu, triu_ = with_in_place(rearranging.triu)

    all = reductions.all
    amax = reductions.amax
    amin = reductions.amin
    aminmax = reductions.aminmax
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    count_nonzero = reductions.count_nonzero
    cummax = reductions.cummax
    cummin = reductions.cummin
    cumprod, cumprod_ = with_in_place(reductions.cumprod)
    cumsum, cumsum_ = with_in_place(reductions.cumsum)
    log_softmax = reductions.log_softmax
    logcumsumexp = reductions.logcumsumexp
    logsumexp = reductions.logsumexp
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    nanmean = reductions.nanmean
    nansum = reductions.nansum
    prod = reductions.prod
    softmax = reductions.softmax
    sum = reductions.sum

    bernoulli = sampling.bernoulli
    bernoulli_ = sampling.bernoulli_
    exponential_ = sampling.exponential_
    log_normal_ = sampling.log_normal_
    multinomial = sampling.multinomial
    normal_ = sampling.normal_
    random_ = sampling.random_
    uniform_ = sampling.uniform_

    argwhere = selection.argwhere
    bincount = selection.bincount
    masked_select = selection.masked_select
    nonzero = selection.nonzero
    unique = selection.unique
    unique_consecutive = selection.unique_consecutive

    adjoint = shapes.adjoint
    broadcast_to = shapes.broadcast_to
    diagonal = shapes.diagonal
    expand = shapes.expand
    expand_as = shapes.expand_as
    flatten = shapes.flatten
    movedim = moveaxis = shapes.movedim
    narrow = shapes.narrow
    permute = shapes.permute
    ravel = shapes.ravel
    reshape = shapes.reshape
    reshape_as = shapes.reshape_as
    select = shapes.select
    squeeze = shapes.squeeze
    sum_to_size = shapes.sum_to_size
    swapaxes = shapes.swapaxes
    transpose = swapdims = shapes.transpose
    t = shapes.t
    unflatten = shapes.unflatten
    unfold = shapes.unfold
    unsqueeze = shapes.unsqueeze
    view = shapes.view
    view_as = shapes.view_as
    squeeze_ = shapes.in_place_view(squeeze)
    unsqueeze_ = shapes.in_place_view(unsqueeze)
    transpose_ = shapes.in_place_view(transpose)
    t_ = shapes.in_place_view(t)

    argsort = sorting.argsort
    kthvalue = sorting.kthvalue
    median = sorting.median
    mode = sorting.mode
    msort = sorting.msort
    nanmedian = sorting.nanmedian
    nanquantile = sorting.nanquantile
    quantile = sorting.quantile
    sort = sorting.sort
    topk = sorting.topk

    is_pinned = pinning.is_pinned
    pin_memory = pinning.pin_memory

    cholesky = factorizations.top_cholesky
    qr = factorizations.top_qr
    svd = factorizations.top_svd

    matrix_power = matrix_functions.matrix_power
    norm = matrix_functions.norm

    cholesky_inverse = solvers.cholesky_inverse
    cholesky_solve = solvers.cholesky_solve
    det = solvers.det
    inverse = solvers.inverse
    logdet = solvers.logdet
    pinverse = solvers.pinverse
    slogdet = solvers.slogdet

    corrcoef = statistics.corrcoef
    cov = statistics.cov
    diff = statistics.diff
    dist = statistics.dist
    histc = statistics.histc
    renorm, renorm_ = with_in_place(statistics.renorm)
    std = statistics.std
    var = statistics.var

    index_put = subscripts.index_put
    index_put_ = subscripts.index_put_

    bool = conversion.converter(dtypes.bool_)
    byte = conversion.converter(dtypes.uint8)
    char = conversion.converter(dtypes.int8)
    short = conversion.converter(dtypes.int16)
    int = conversion.converter(dtypes.int32)
    long = conversion.converter(dtypes.int64)
    half = conversion.converter(dtypes.float16)
    bfloat16 = conversion.converter(dtypes.bfloat16)
    float = conversion.converter(dtypes.float32)
    double = conversion.converter(dtypes.float64)


class Methods(Functions, GradientMethods):
    """Attributes, operators and protocols. They stand apart from `Functions`, where `bool` and `int` are methods."""

    def __new__(cls, *args: Any, device: devices.DeviceLike | None = None) -> Self:
        """`Tensor(*sizes)` or `Tensor(data)`, in the default dtype; or `Tensor(tensor)`, a view."""
        dtype = args[0]._dtype if len(args) == 1 and isinstance(args[0], Tensor) else defaults.dtype
        tensor: Any = from_sizes_or_data(dtype, *args, device=device)
        tensor.__class__ = cls
        return tensor  # type: ignore[no-any-return]

    layout = devices.strided
    is_sparse = is_meta = is_mps = is_xpu = False

    @property
    def device(self: Tensor) -> devices.device:
        """The device that holds the elements."""
        return devices.public_device(self._device)

    @property
    def is_cuda(self: Tensor) -> bool:
        """Whether the tensor is on a GPU."""
        return self._device is CUDA

    @property
    def is_cpu(self: Tensor) -> bool:
        """Whether the tensor is on the CPU."""
        return self._device is CPU

    def get_device(self: Tensor) -> int:
        """The index of the tensor's GPU, or -1 for the CPU."""
        return -1 if self.device.index is None else self.device.index

    @property
    def shape(self: Tensor) -> Size:
        """The size of each axis."""
        return Size(self._type.shape)  # type: ignore[arg-type]

    @property
    def dtype(self: Tensor) -> DType:
        """The type of the elements."""
        return self._type.dtype

    @property
    def ndim(self: Tensor) -> int:
        """The number of axes."""
        return len(self._type.shape)

    @property
    def itemsize(self: Tensor) -> int:
        """The size of one element in bytes."""
        return self._dtype.itemsize

    @property
    def nbytes(self: Tensor) -> int:
        """The number of elements times `itemsize`."""
        return self._type.nbytes

    @property
    def T(self: Tensor) -> Tensor:
        """All axes reversed."""
        return shapes.permute(self, *reversed(range(len(self._shape))))

    @property
    def mT(self: Tensor) -> Tensor:
        """The last two axes swapped."""
        return shapes.adjoint(self)

    @property
    def real(self: Tensor) -> Tensor:
        """The tensor itself, since every dtype is real."""
        return self

    def new(self: Tensor, *args: Any, device: devices.DeviceLike | None = None) -> Tensor:
        """Like the constructor, with this tensor's dtype and device."""
        return from_sizes_or_data(self._dtype, *args, device=self.device if device is None else device)

    __add__ = direct(arithmetic.ADD, arithmetic.add)
    __radd__ = reflected(arithmetic.add)
    __iadd__ = forward(Functions.add_)
    __sub__ = direct(arithmetic.SUB, arithmetic.sub)
    __rsub__ = reflected(arithmetic.sub)
    __isub__ = forward(Functions.sub_)
    __mul__ = __rmul__ = direct(arithmetic.MUL, arithmetic.mul)
    __imul__ = forward(Functions.mul_)
    __truediv__ = direct(arithmetic.DIV, arithmetic.div)
    __rtruediv__ = reflected(arithmetic.div)
    __itruediv__ = forward(Functions.div_)
    __floordiv__ = forward(arithmetic.floor_divide)
    __rfloordiv__ = reflected(arithmetic.floor_divide)
    __ifloordiv__ = forward(Functions.floor_divide_)
    __mod__ = forward(arithmetic.remainder)
    __rmod__ = reflected(arithmetic.remainder)
    __imod__ = forward(Functions.remainder_)
    __pow__ = forward(arithmetic.pow)
    __rpow__ = reflected(arithmetic.pow)
    __ipow__ = forward(Functions.pow_)
    __matmul__ = forward(Functions.matmul)
    __rmatmul__ = reflected(Functions.matmul)
    __and__ = __rand__ = forward(comparison.bitwise_and)
    __iand__ = forward(Functions.bitwise_and_)
    __or__ = __ror__ = forward(comparison.bitwise_or)
    __ior__ = forward(Functions.bitwise_or_)
    __xor__ = __rxor__ = forward(comparison.bitwise_xor)
    __ixor__ = forward(Functions.bitwise_xor_)
    __lshift__ = forward(comparison.bitwise_left_shift)
    __rlshift__ = reflected(comparison.bitwise_left_shift)
    __ilshift__ = forward(Functions.bitwise_left_shift_)
    __rshift__ = forward(comparison.bitwise_right_shift)
    __rrshift__ = reflected(comparison.bitwise_right_shift)
    __irshift__ = forward(Functions.bitwise_right_shift_)
    __eq__ = forward(comparison.eq)  # type: ignore[assignment]
    __ne__ = forward(comparison.ne)  # type: ignore[assignment]
    __lt__ = forward(comparison.lt)
    __le__ = forward(comparison.le)
    __gt__ = forward(comparison.gt)
    __ge__ = forward(comparison.ge)
    __hash__ = object.__hash__
    __neg__ = Functions.neg
    __pos__ = Functions.positive
    __abs__ = Functions.abs
    __invert__ = Functions.bitwise_not

    __getitem__ = subscripts.getitem
    __setitem__ = subscripts.setitem

    def __repr__(self: Tensor) -> str:
        return printing.describe(self)

    def __len__(self: Tensor) -> int:
        if not self._shape:
            raise error(TypeError, "len", "a 0-d tensor has no length")
        return self._shape[0]

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        if not self._shape:
            raise error(TypeError, "iter", "iteration over a 0-d tensor")
        return iter(self.unbind())

    def __reversed__(self: Tensor) -> Tensor:
        return self.flip(0)

    def __contains__(self: Tensor, element: Any) -> bool:
        return bool(comparison.eq(self, element).any())

    def __bool__(self: Tensor) -> bool:
        return bool(exchange.number_of(self, "bool"))

    def __int__(self: Tensor) -> int:
        return int(exchange.number_of(self, "int", ValueError))

    def __float__(self: Tensor) -> float:
        return float(exchange.number_of(self, "float", ValueError))

    __index__ = exchange.as_index
    __format__ = printing.formatted
    __copy__ = copying.shallow_copy
    __deepcopy__ = copying.deep_copy
    __reduce__ = copying.reduce

    __array_priority__ = 1000  # so that NumPy leaves `array * tensor` to the tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """PyTorch calls this when one of its functions gets our tensor. It would say "must be Tensor, not Tensor"."""
        message = "this is PyTorch's function, and an argument is Anfold's Tensor, not PyTorch's"
        raise error(TypeError, getattr(func, "__name__", "torch"), f"{message}. Convert it with torch.from_dlpack")

    __dlpack__ = dlpack.to_dlpack

    def __dlpack_device__(self: Tensor) -> tuple[int, int]:
        return dlpack.dlpack_device(self._device)

    def __array__(self: Tensor, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(exchange.numpy(self), dtype, copy=copy)

    def __array_wrap__(self, array: NDArray[Any], context: Any = None, return_scalar: bool = False) -> Tensor:
        return as_tensor(array)


for _class in reversed(Methods.__mro__[:-1]):
    for _name, _member in vars(_class).items():
        if _name not in ("__dict__", "__doc__", "__module__", "__weakref__", "__annotations__", "__qualname__"):
            setattr(Tensor, _name, _member)
Tensor.__module__ = "anfold"
