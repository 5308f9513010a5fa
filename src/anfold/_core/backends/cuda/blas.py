"""Matrix products by cuBLASLt."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anfold._core.backends.cuda.builder import VECTOR_BYTES
from anfold._core.backends.cuda.driver import OutOfMemoryError, gpu
from anfold._core.ir.dtypes import DType, float32, float64, widened
from anfold._core.ir.layout import Layout
from anfold._core.support.errors import error
from anfold._core.support.nvidia import INSTALL, UnavailableError, package
from anfold._core.support.sizes import pure

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
MOST_EXTENT = 2**31 - 1
# Some of the library's kernels put the batch on an axis of the grid that ends at 65,535. This is a multiple of 16
# below that, so that each part of a larger batch starts as aligned as the first.
MOST_BATCH = 65_520
NOT_SUPPORTED = 15  # CUBLAS_STATUS_NOT_SUPPORTED
_TYPES = {"float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF", "float32": "CUDA_R_32F", "float64": "CUDA_R_64F"}


class LibraryCall(NamedTuple):
    """`run(addresses, workspace, stream)` queues work on operands and then results."""

    run: Callable[[Sequence[int], int, int], None]
    workspace_bytes: int  # which must be aligned to 256


def planned(plan: Callable[..., LibraryCall | None], *request: object) -> LibraryCall | None:
    """`plan(*request)`, for a pass. Where a program is rebound to new sizes, the library is then asked again."""
    call = pure(plan)(*request)
    return call if _exists(call) else None


@pure
def _exists(call: LibraryCall | None) -> bool:
    return call is not None


class Matrix(NamedTuple):
    """A batch of matrices as cuBLAS sees them: column-major, so that a row-major one is its own transpose."""

    transposed: bool
    rows: int
    columns: int
    leading: int
    batch: int
    batch_stride: int


def as_matrix(layout: Layout) -> Matrix | None:
    """What is stored for [batch, rows, columns], if cuBLAS can describe it."""
    (batch, rows, columns), (batch_stride, down, across) = layout.shape, layout.strides
    for transposed, (length, step, count, leading) in enumerate(
        [(columns, across, rows, down), (rows, down, columns, across)]
    ):
        if (step == 1 or length == 1) and (leading >= length or count == 1) and batch_stride >= 0:
            return Matrix(bool(transposed), length, count, leading if count > 1 else length, batch, batch_stride)
    return None


@pure
def is_matrix(layout: Layout) -> bool:
    return as_matrix(layout) is not None


@functools.cache
def _library() -> tuple[Any, int]:
    api = package("nvmath.bindings.cublasLt")
    try:
        return api, gpu().with_room(api.create)
    except OutOfMemoryError:
        raise
    except RuntimeError as failure:
        raise error(UnavailableError, "cuda", f"cannot load cuBLASLt ({failure}). {INSTALL}") from None


class _Descriptor:
    """One of the library's descriptors. Its `kind` begins the names of its functions."""

    def __init__(self, kind: str, *arguments: int, **attributes: int) -> None:
        api, _ = _library()
        self.address = getattr(api, f"{kind}_create")(*arguments)
        weakref.finalize(self, getattr(api, f"{kind}_destroy"), self.address).atexit = False
        self._kind = kind
        self.set(**attributes)

    def set(self, **attributes: int) -> None:
        (api, _), kind = _library(), self._kind
        for name, value in attributes.items():
            attribute = getattr(api, kind.title().replace("_", "") + "Attribute")[name]
            word = np.array(value, getattr(api, f"get_{kind}_attribute_dtype")(attribute))
            getattr(api, f"{kind}_set_attribute")(self.address, attribute, word.ctypes.data, word.nbytes)


def _describe(dtype: DType, result: DType, matrices: Sequence[Matrix], tf32: bool) -> list[_Descriptor]:
    """The operation, and then A, B and the result."""
    types, cublas = package("nvmath").CudaDataType, package("nvmath.bindings.cublas")
    compute = "COMPUTE_64F" if dtype is float64 else "COMPUTE_32F" + "_FAST_TF32" * (tf32 and dtype is float32)
    first, second = (cublas.Operation["T" if matrix.transposed else "N"] for matrix in matrices[:2])
    scale, *elements = (types[_TYPES[each.name]] for each in (widened(dtype), dtype, dtype, result))
    return [
        _Descriptor("matmul_desc", cublas.ComputeType[compute], scale, TRANSA=first, TRANSB=second),
        *[
            _Descriptor("matrix_layout", element, *each[1:4], BATCH_COUNT=each.batch, STRIDED_BATCH_OFFSET=each[5])
            for element, each in zip(elements, matrices)
        ],
    ]


def _alignment(dtype: DType, layout: Layout) -> int:
    """In bytes, of the start of every matrix of the batch."""
    bits = (layout.offset | (layout.strides[0] if layout.shape[0] > 1 else 0)) * dtype.itemsize | VECTOR_BYTES
    return bits & -bits


@functools.lru_cache(maxsize=1024)
def plan_product(
    dtype: DType, left: Layout, right: Layout, tf32: bool, biased: bool, wide: bool = False
) -> LibraryCall | None:
    """Row-major `left @ right` as the column-major product of `right` and `left`, unless the library refuses it.

    If `biased`, a third operand, which is dense and aligned, is added to each row. If `wide`, the result of
    half-precision operands is float32.
    """
    if left.shape[0] > MOST_BATCH:
        return _plan_in_parts(dtype, left, right, tf32, biased, wide)
    layouts = (right, left, Layout.dense((*left.shape[:2], right.shape[2])))
    matrices = [matrix for matrix in map(as_matrix, layouts) if matrix and max(matrix[1:5]) <= MOST_EXTENT]
    if len(matrices) < len(layouts) or not dtype.is_floating_point:
        return None
    device, (api, handle) = gpu(), _library()
    result = widened(dtype) if wide else dtype
    descriptors = _describe(dtype, result, matrices, tf32)
    if biased:  # the heuristic reads only the pointer's alignment
        descriptors[0].set(EPILOGUE=api.Epilogue.BIAS, BIAS_POINTER=VECTOR_BYTES)
    preference = _Descriptor(
        "matmul_preference",
        MAX_WORKSPACE_BYTES=WORKSPACE_BYTES,
        REDUCTION_SCHEME_MASK=api.ReductionScheme.COMPUTE_TYPE,  # partial sums are never rounded to half precision
        **{
            f"MIN_ALIGNMENT_{name}_BYTES": _alignment(element, each)
            for name, element, each in zip("ABCD", (dtype, dtype, result, result), (*layouts, layouts[2]))
        },
    )
    choice, found = np.zeros(1, api.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
    addresses = [each.address for each in (*descriptors, descriptors[-1], preference)]
    try:
        api.matmul_algo_get_heuristic(handle, *addresses, 1, choice.ctypes.data, found.ctypes.data)
    except api.cuBLASLtError as failure:
        if failure.status != NOT_SUPPORTED:
            raise
    if not found[0] or choice["state"][0]:
        return None
    scales, size = np.array([1, 0], widened(dtype).numpy), int(choice["workspace_size"][0])

    def run(places: Sequence[int], workspace: int, stream: int) -> None:
        operation, a, b, c = (each.address for each in descriptors)
        one, zero, (left, right, *bias, out) = scales.ctypes.data, scales.ctypes.data + scales.itemsize, places
        if bias:
            descriptors[0].set(BIAS_POINTER=bias[0])
        algorithm = choice.ctypes.data  # the first field
        terms = (one, right, a, left, b, zero, out, c, out, c)
        device.with_room(api.matmul, handle, operation, *terms, algorithm, workspace, size, stream)

    return LibraryCall(run, size)


def _plan_in_parts(
    dtype: DType, left: Layout, right: Layout, tf32: bool, biased: bool, wide: bool
) -> LibraryCall | None:
    """A call of the library for each MOST_BATCH matrices."""
    batch, rows, _ = left.shape
    pitches = [stride * dtype.itemsize for stride in (left.strides[0], right.strides[0], *[0] * biased)]
    pitches.append(rows * right.shape[2] * (widened(dtype) if wide else dtype).itemsize)
    parts = []
    for start in range(0, batch, MOST_BATCH):
        some = [x._replace(shape=(min(MOST_BATCH, batch - start), *x.shape[1:])) for x in (left, right)]
        if (call := plan_product(dtype, *some, tf32, biased, wide)) is None:
            return None
        parts.append((call, [start * pitch for pitch in pitches]))

    def run(places: Sequence[int], workspace: int, stream: int) -> None:
        for call, offsets in parts:
            call.run([place + offset for place, offset in zip(places, offsets, strict=True)], workspace, stream)

    return LibraryCall(run, max(call.workspace_bytes for call, _ in parts))
