"""The functions that are also methods of `Tensor`. They are spelt out so that type checkers and editors see them."""

from anfold._core.functions import (
    arithmetic,
    comparison,
    conversion,
    creation,
    exchange,
    indexing,
    joining,
    mutation,
    pointwise,
    products,
    properties,
    rearranging,
    reductions,
    sampling,
    selection,
    shapes,
    sorting,
    statistics,
    subscripts,
    typed_tensors,
)
from anfold._core.ir import dtypes


class FunctionMethods:
    add = arithmetic.add
    addcdiv = arithmetic.addcdiv
    addcmul = arithmetic.addcmul
    arctan2 = arithmetic.arctan2
    atan2 = arithmetic.atan2
    clamp = arithmetic.clamp
    clamp_max = arithmetic.clamp_max
    clamp_min = arithmetic.clamp_min
    clip = arithmetic.clip
    copysign = arithmetic.copysign
    div = arithmetic.div
    divide = arithmetic.divide
    float_power = arithmetic.float_power
    floor_divide = arithmetic.floor_divide
    fmax = arithmetic.fmax
    fmin = arithmetic.fmin
    fmod = arithmetic.fmod
    heaviside = arithmetic.heaviside
    hypot = arithmetic.hypot
    ldexp = arithmetic.ldexp
    lerp = arithmetic.lerp
    logaddexp = arithmetic.logaddexp
    logaddexp2 = arithmetic.logaddexp2
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    mul = arithmetic.mul
    multiply = arithmetic.multiply
    pow = arithmetic.pow
    remainder = arithmetic.remainder
    sub = arithmetic.sub
    subtract = arithmetic.subtract
    true_divide = arithmetic.true_divide
    xlogy = arithmetic.xlogy

    allclose = comparison.allclose
    bitwise_and = comparison.bitwise_and
    bitwise_left_shift = comparison.bitwise_left_shift
    bitwise_not = comparison.bitwise_not
    bitwise_or = comparison.bitwise_or
    bitwise_right_shift = comparison.bitwise_right_shift
    bitwise_xor = comparison.bitwise_xor
    eq = comparison.eq
    equal = comparison.equal
    ge = comparison.ge
    greater = comparison.greater
    greater_equal = comparison.greater_equal
    gt = comparison.gt
    isclose = comparison.isclose
    isfinite = comparison.isfinite
    isinf = comparison.isinf
    isnan = comparison.isnan
    isneginf = comparison.isneginf
    isposinf = comparison.isposinf
    le = comparison.le
    less = comparison.less
    less_equal = comparison.less_equal
    logical_and = comparison.logical_and
    logical_not = comparison.logical_not
    logical_or = comparison.logical_or
    logical_xor = comparison.logical_xor
    lt = comparison.lt
    masked_fill = comparison.masked_fill
    ne = comparison.ne
    not_equal = comparison.not_equal
    signbit = comparison.signbit

    clone = conversion.clone
    contiguous = conversion.contiguous
    cpu = conversion.cpu
    cuda = conversion.cuda
    to = conversion.to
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
    index_reduce = indexing.index_reduce
    index_reduce_ = indexing.index_reduce_
    index_select = indexing.index_select
    masked_scatter = indexing.masked_scatter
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

    abs = pointwise.abs
    absolute = pointwise.absolute
    acos = pointwise.acos
    acosh = pointwise.acosh
    arccos = pointwise.arccos
    arccosh = pointwise.arccosh
    arcsin = pointwise.arcsin
    arcsinh = pointwise.arcsinh
    arctan = pointwise.arctan
    arctanh = pointwise.arctanh
    asin = pointwise.asin
    asinh = pointwise.asinh
    atan = pointwise.atan
    atanh = pointwise.atanh
    ceil = pointwise.ceil
    cos = pointwise.cos
    cosh = pointwise.cosh
    deg2rad = pointwise.deg2rad
    digamma = pointwise.digamma
    erf = pointwise.erf
    erfc = pointwise.erfc
    erfinv = pointwise.erfinv
    exp = pointwise.exp
    exp2 = pointwise.exp2
    expm1 = pointwise.expm1
    fix = pointwise.fix
    floor = pointwise.floor
    frac = pointwise.frac
    lgamma = pointwise.lgamma
    log = pointwise.log
    log10 = pointwise.log10
    log1p = pointwise.log1p
    log2 = pointwise.log2
    logit = pointwise.logit
    nan_to_num = pointwise.nan_to_num
    neg = pointwise.neg
    negative = pointwise.negative
    positive = pointwise.positive
    rad2deg = pointwise.rad2deg
    reciprocal = pointwise.reciprocal
    relu = pointwise.relu
    relu_ = pointwise.relu_
    round = pointwise.round
    rsqrt = pointwise.rsqrt
    sgn = pointwise.sgn
    sigmoid = pointwise.sigmoid
    sign = pointwise.sign
    sin = pointwise.sin
    sinc = pointwise.sinc
    sinh = pointwise.sinh
    sqrt = pointwise.sqrt
    square = pointwise.square
    tan = pointwise.tan
    tanh = pointwise.tanh
    trunc = pointwise.trunc

    addbmm = products.addbmm
    addmm = products.addmm
    addmv = products.addmv
    addr = products.addr
    baddbmm = products.baddbmm
    bmm = products.bmm
    cross = products.cross
    dot = products.dot
    ger = products.ger
    inner = products.inner
    kron = products.kron
    matmul = products.matmul
    matrix_power = products.matrix_power
    mm = products.mm
    mv = products.mv
    outer = products.outer
    vdot = products.vdot

    conj = properties.conj
    dim = properties.dim
    element_size = properties.element_size
    is_complex = properties.is_complex
    is_contiguous = properties.is_contiguous
    is_floating_point = properties.is_floating_point
    is_signed = properties.is_signed
    numel = properties.numel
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
    tril = rearranging.tril
    triu = rearranging.triu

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
    cumprod = reductions.cumprod
    cumsum = reductions.cumsum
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
    moveaxis = shapes.moveaxis
    movedim = shapes.movedim
    narrow = shapes.narrow
    permute = shapes.permute
    ravel = shapes.ravel
    reshape = shapes.reshape
    reshape_as = shapes.reshape_as
    select = shapes.select
    squeeze = shapes.squeeze
    sum_to_size = shapes.sum_to_size
    swapaxes = shapes.swapaxes
    swapdims = shapes.swapdims
    t = shapes.t
    transpose = shapes.transpose
    unflatten = shapes.unflatten
    unfold = shapes.unfold
    unsqueeze = shapes.unsqueeze
    view = shapes.view
    view_as = shapes.view_as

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

    corrcoef = statistics.corrcoef
    cov = statistics.cov
    diff = statistics.diff
    dist = statistics.dist
    histc = statistics.histc
    norm = statistics.norm
    renorm = statistics.renorm
    std = statistics.std
    var = statistics.var

    index_put = subscripts.index_put
    index_put_ = subscripts.index_put_

    split = joining.split_method
    where = comparison.where_method
    type = typed_tensors.type_method
    ndimension = dim
    nelement = numel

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
