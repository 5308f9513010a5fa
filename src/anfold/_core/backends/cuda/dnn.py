"""Convolution and attention by cuDNN."""

import functools
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from anfold._core.backends.cuda.blas import LibraryCall
from anfold._core.backends.cuda.driver import OutOfMemoryError, gpu
from anfold._core.ir.dtypes import DType, float32
from anfold._core.ir.layout import Layout
from anfold._core.support.errors import error
from anfold._core.support.nvidia import INSTALL, UnavailableError, package

# The engine that cuDNN ranks first may want tens of gigabytes. A fixed bound keeps the choice, and so the bits of the
# result, independent of how much memory happens to be free.
MOST_WORKSPACE_BYTES = 1 << 30
_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT", "int32": "INT32"}
# The frontend's own attention kernels, which it would compile on first use. The library's come compiled.
_JUST_IN_TIME_ENGINES = ["sdpa_fwd_", "sdpa_bwd_"]


class Described(NamedTuple):
    dtype: DType
    layout: Layout
    place: int  # which of a call's addresses the layout counts from


class Request(NamedTuple):
    """One node of a cuDNN graph: the method that adds it, and its tensors in that method's order."""

    method: str
    operands: tuple[Described, ...]
    results: tuple[Described, ...]
    options: tuple[tuple[str, Any], ...]
    keywords: tuple[str, ...] = ()  # the names by which the last operands are passed


@functools.cache
def _library() -> tuple[Any, Any]:
    device, api = gpu(), package("cudnn")
    try:
        # The frontend looks for the runtime only on the system's library path, which does not lead to its wheel.
        runtime = package("cuda.pathfinder").load_nvidia_dynamic_lib("cudart")
        name = runtime.abs_path or f"libcudart.so.{device.api.CUDA_VERSION // 1000}"
        os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", name)
        return api, device.with_room(api.create_handle)
    except OutOfMemoryError:
        raise
    except RuntimeError as failure:
        raise error(UnavailableError, "cuda", f"cannot load cuDNN ({failure}). {INSTALL}") from None


def describe(api: Any, handle: Any, request: Request) -> tuple[Any, list[Any]]:
    """The validated graph of a request, and its tensors."""

    def type_of(dtype: DType) -> Any:
        return getattr(api.data_type, _TYPES[dtype.name])

    wide, element = type_of(float32), type_of(request.operands[0].dtype)
    graph = api.pygraph(io_data_type=element, intermediate_data_type=wide, compute_data_type=wide, handle=handle)
    operands = [
        graph.tensor(dim=list(layout.shape), stride=list(layout.strides), data_type=type_of(dtype))
        for dtype, layout, _ in request.operands
    ]
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in request.options}
    count = len(operands) - len(request.keywords)
    made = getattr(graph, request.method)(*operands[:count], **dict(zip(request.keywords, operands[count:])), **options)
    results = list(made) if len(request.results) > 1 else [made]
    for tensor, (dtype, layout, _) in zip(results, request.results):
        tensor.set_output(True).set_dim(list(layout.shape)).set_stride(list(layout.strides))
        tensor.set_data_type(type_of(dtype))
    graph.validate()
    return graph, operands + results


@functools.lru_cache(maxsize=1024)
def plan(request: Request, tf32: bool, deterministic: bool) -> LibraryCall | None:
    """None if the library has no engine for the request."""
    device, (api, handle) = gpu(), _library()
    notes = api.numerical_note
    barred = [notes.DOWN_CONVERT_INPUTS, notes.REDUCED_PRECISION_REDUCTION]
    barred += [notes.TENSOR_CORE] if request.operands[0].dtype is float32 and not tf32 else []
    barred += [notes.NONDETERMINISTIC] if deterministic else []

    def build() -> tuple[Any, list[Any]]:
        graph, tensors = describe(api, handle, request)
        graph.build_operation_graph()
        graph.create_execution_plans([api.heur_mode.A, api.heur_mode.FALLBACK])
        graph.deselect_numeric_notes(barred)
        graph.deselect_engines(_JUST_IN_TIME_ENGINES)
        graph.deselect_workspace_greater_than(MOST_WORKSPACE_BYTES)
        graph.check_support()
        graph.build_plans()
        return graph, tensors

    try:
        graph, tensors = device.with_room(build)
    except api.cudnnGraphNotSupportedError:
        return None
    except OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as failure:  # how the frontend reports what the library itself turned down
        message = f"cuDNN could not plan {request.method}, so slower generated kernels will run it: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None

    held: list[Any] = [graph, tensors]
    starts = [(x.place, x.layout.offset * x.dtype.itemsize) for x in (*request.operands, *request.results)]

    def run(places: Sequence[int], workspace: int, stream: int) -> None:
        graph, tensors = held
        addresses = {tensor: places[place] + offset for tensor, (place, offset) in zip(tensors, starts)}
        api.set_stream(handle, stream)
        device.with_room(lambda: graph.execute(addresses, workspace, handle=handle))

    weakref.finalize(run, held.clear)  # also at exit, when the frontend prints each of its objects that is still alive
    return LibraryCall(run, graph.get_workspace_size())
