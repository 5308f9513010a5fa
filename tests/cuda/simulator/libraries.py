"""Simulators of cuBLASLt and cuDNN, which compute what their manuals say with NumPy and PyTorch."""

import ctypes
import enum
import itertools
import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from nvmath.bindings import cublasLt

from simulator.signatures import check_call

WORKSPACE_BYTES = 1000
GREEDY_WORKSPACE_BYTES = 40 << 30  # of the engine that cuDNN ranks first
MOST_GRID = 65_535  # blocks along the second and third axes of a launch
ELEMENTS = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}  # by cudaDataType


def view(driver, address, dtype, shape, strides):
    size = np.dtype(dtype).itemsize
    nbytes = (1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))) * size
    assert driver.holds(address, nbytes)
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[stride * size for stride in strides])


def use_workspace(driver, address):
    assert address % 256 == 0
    view(driver, address, np.uint8, [WORKSPACE_BYTES], [1])[:] = 0xFF


class Blas:
    """`nvmath.bindings.cublasLt`, with its real enumerations and structures."""

    cuBLASLtError = type("cuBLASLtError", (Exception,), {"status": 15})

    def __init__(self, driver):
        self.driver, self.refuses, self.computed = driver, (), []
        self._descriptors, self._numbers = {}, itertools.count(1)
        self._functions = dict(create=lambda: 1, matmul_algo_get_heuristic=self._choose, matmul=self._multiply)
        for kind in ("matmul_desc", "matrix_layout", "matmul_preference"):
            parts = dict(create=self._create, destroy=self._descriptors.pop, set_attribute=self._set)
            self._functions.update({f"{kind}_{name}": function for name, function in parts.items()})

    def __getattr__(self, name):
        def call(*arguments):
            check_call(getattr(cublasLt, name), arguments, cublasLt.get_version)
            return self._functions[name](*arguments)

        return call if name in self._functions else getattr(cublasLt, name)

    def _create(self, *arguments):
        self._descriptors[number := next(self._numbers)] = {"arguments": arguments}
        return number

    def _set(self, descriptor, attribute, address, size):
        self._descriptors[descriptor][attribute.name] = int.from_bytes(ctypes.string_at(address, size), "little")

    def _choose(self, handle, operation, a, b, c, d, preference, count, results, found):
        if cublasLt.Epilogue(self._descriptors[operation].get("EPILOGUE", 1)).name in self.refuses:
            raise self.cuBLASLtError
        alignments = [self._descriptors[preference][f"MIN_ALIGNMENT_{matrix}_BYTES"] for matrix in "ABCD"]
        (ctypes.c_uint64 * 9).from_address(results)[:] = [*alignments, 0, 0, 0, 0, WORKSPACE_BYTES]
        ctypes.c_int32.from_address(found).value = 1

    def _matrix(self, address, layout):
        layout = self._descriptors[layout]
        element, rows, columns, leading = layout["arguments"]
        assert leading >= rows
        shape, strides = (layout["BATCH_COUNT"], rows, columns), (layout["STRIDED_BATCH_OFFSET"], 1, leading)
        return view(self.driver, address, ELEMENTS[element], shape, strides)

    def _multiply(self, _, operation, alpha, a, a_is, b, b_is, beta, c, c_is, d, d_is, algorithm, room, size, stream):
        if self._descriptors[d_is]["BATCH_COUNT"] > MOST_GRID:
            raise self.cuBLASLtError("CUBLAS_STATUS_EXECUTION_FAILED")
        if not self.driver.has_room():  # to load the kernel
            raise self.cuBLASLtError("CUBLAS_STATUS_ALLOC_FAILED")
        operation, alignments = self._descriptors[operation], (ctypes.c_uint64 * 4).from_address(algorithm)
        compute, scale = operation["arguments"]
        factors = [np.frombuffer(ctypes.string_at(each, 8 if scale else 4), ELEMENTS[scale]) for each in (alpha, beta)]
        assert factors == [1, 0] and size >= WORKSPACE_BYTES
        assert not any(address % alignment for address, alignment in zip((a, b, c, d), alignments))
        biased, bias = operation.get("EPILOGUE") == cublasLt.Epilogue.BIAS, operation.get("BIAS_POINTER", 0)
        assert bool(bias) == biased and bias % 16 == 0
        self.computed.append(compute.name + " BIAS" * biased)

        def work():
            left, right, out = self._matrix(a, a_is), self._matrix(b, b_is), self._matrix(d, d_is)
            left, right = (x.mT if operation[f"TRANS{name}"] else x for x, name in zip((left, right), "AB"))
            use_workspace(self.driver, room)
            assert out.shape == (*left.shape[:2], right.shape[2])
            with np.errstate(all="ignore"):
                total = left.astype(np.float64) @ right.astype(np.float64)
                if biased:
                    total += view(self.driver, bias, out.dtype, (out.shape[1], 1), (1, 1)).astype(np.float64)
                out[...] = total.astype(ELEMENTS[scale])

        self.driver.queue(stream, work)


class Tensor:
    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.data_type = dim, stride, data_type

    def __getattr__(self, setter):
        return lambda value: setattr(self, setter.removeprefix("set_"), value) or self


def convolve(x, weight, pre_padding, post_padding, stride, dilation):
    import torch  # only here, since each rank of a job would take seconds over it

    padded = torch.nn.functional.pad(x, [n for pair in zip(pre_padding[::-1], post_padding[::-1]) for n in pair])
    function = torch.conv2d if x.ndim == 4 else torch.conv3d
    return function(padded, weight, None, stride, 0, dilation, x.shape[1] // weight.shape[1])


def scores_of(query, key, attn_scale, use_causal_mask, bias=None):
    scores = query @ key.mT * attn_scale
    if bias is not None:
        assert bias.shape[2:] == scores.shape[2:]
        scores = scores + bias
    return scores.masked_fill(scores.new_ones(scores.shape).triu(1) > 0, -math.inf) if use_causal_mask else scores


def compute(method, arrays, like, options):
    import torch

    operands = [torch.from_numpy(x.astype(np.float64)) for x in arrays]
    options |= {name: torch.from_numpy(x.astype(np.float64)) for name, x in options.items() if type(x) is np.ndarray}
    if method.startswith("sdpa"):
        (batch, heads, keys, features), value_features = operands[1].shape, operands[2].shape[-1]
        assert max(batch, heads) <= MOST_GRID and keys > 1 and max(features, value_features) <= 128
    if method == "sdpa":
        assert options.pop("generate_stats")
        scores = scores_of(*operands[:2], **options)
        return scores.softmax(-1) @ operands[2], scores.logsumexp(-1, keepdim=True)
    if method == "sdpa_backward":
        query, key, value, out, dout, stats = operands
        scale = options["attn_scale"]
        weights = (scores_of(query, key, scale, options["use_causal_mask"], options.get("bias")) - stats).exp()
        dscores = weights * (dout @ value.mT - (dout * out).sum(-1, keepdim=True)) * scale
        # The zeros that pad the last tile get a weight too, which is harmless until it overflows.
        queries, causal = query.shape[2], options["use_causal_mask"]
        if options.get("use_padding_mask"):
            assert (options["seq_len_q"] == queries).all() and (options["seq_len_kv"] == keys).all()
        elif (keys % 128 or queries % 128) and not (causal and queries == keys):
            dscores = dscores + (-stats).float().exp() * 0
        return dscores @ key, dscores.mT @ query, weights.mT @ dout
    if method == "conv_fprop":
        return [convolve(*operands, **options)]
    unknown = torch.zeros(like.dim, dtype=torch.float64, requires_grad=True)
    x, weight, dout = (unknown, *operands[::-1]) if method == "conv_dgrad" else (operands[0], unknown, operands[1])
    with torch.enable_grad():  # the program may be running inside PyTorch's backward
        return torch.autograd.grad(convolve(x, weight, **options), unknown, dout)


class Graph:
    """`cudnn.pygraph`, of one node."""

    tensor = Tensor

    def __init__(self, library, io_data_type, intermediate_data_type, compute_data_type, handle):
        self.library, self.stages, self.workspace_bytes = library, [], GREEDY_WORKSPACE_BYTES

    def __getattr__(self, method):
        def add(*operands, **options):
            self.node = method, operands, options
            self.results = [Tensor() for _ in range({"sdpa": 2, "sdpa_backward": 3}.get(method, 1))]
            return self.results if self.results[1:] else self.results[0]

        return add if method.startswith(("conv_", "sdpa")) else lambda *arguments: self.stages.append(method)

    def deselect_numeric_notes(self, notes):
        assert self.stages == ["validate", "build_operation_graph", "create_execution_plans"]
        self.barred = {note.name for note in notes}

    def deselect_workspace_greater_than(self, limit):
        assert limit >= WORKSPACE_BYTES and "build_plans" not in self.stages
        self.workspace_bytes = WORKSPACE_BYTES if limit < self.workspace_bytes else self.workspace_bytes

    def check_support(self):
        if self.library.refuses:
            raise self.library.refuses
        if not self.library.driver.has_room():
            raise RuntimeError("backendFinalize failed: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")

    def get_workspace_size(self):
        assert self.stages[-1] == "build_plans"
        return self.workspace_bytes

    def execute(self, addresses, workspace, handle):
        (method, operands, options), driver = self.node, self.library.driver
        assert not any(address % 16 for address in addresses.values())
        self.library.computed.append((method, self.barred))

        def work():
            arrays = {x: view(driver, address, x.data_type, x.dim, x.stride) for x, address in addresses.items()}
            given = [arrays[x] for x in operands]
            chosen = {name: arrays[x] if type(x) is Tensor else x for name, x in options.items()}
            use_workspace(driver, workspace)
            for x, result in zip(self.results, compute(method, given, self.results[0], chosen)):
                assert x.output is True and list(result.shape) == x.dim
                arrays[x][...] = result.float().numpy()

        driver.queue(handle.stream, work)


class Dnn:
    """`cudnn`"""

    cudnnGraphNotSupportedError = type("cudnnGraphNotSupportedError", (Exception,), {})
    data_type = SimpleNamespace(HALF=np.float16, BFLOAT16=ml_dtypes.bfloat16, FLOAT=np.float32, INT32=np.int32)
    heur_mode = enum.Enum("heur_mode", "A FALLBACK")
    numerical_note = enum.Enum("note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC")
    create_handle = SimpleNamespace

    def __init__(self, driver):
        self.driver, self.refuses, self.computed = driver, None, []  # `refuses` is an exception

    def backend_version(self):
        return 90_000

    def set_stream(self, handle, stream):
        handle.stream = stream

    def pygraph(self, **options):
        return Graph(self, **options)
