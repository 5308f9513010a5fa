"""Compiles kernels with NVRTC, through the cache on disk, and loads them for the life of the process."""

import functools
import importlib.resources
from collections.abc import Iterable, Sequence
from typing import Any

from anfold._core.backends.cuda.builder import BLOCK, TILE, WARP
from anfold._core.backends.cuda.driver import checked, gpu
from anfold._core.loops.scalars import PHILOX_INCREMENT, PHILOX_MULTIPLIER, PHILOX_ROUNDS
from anfold._core.runtime import kernel_cache
from anfold._core.support.counters import counters
from anfold._core.support.errors import error
from anfold._core.support.nvidia import INSTALL, UnavailableError, package

# Without contraction, a value that two kernels compute has the same bits in both, as it has on a CPU.
FLAGS = ("--std=c++17", "--fmad=false")

_functions: dict[str, Any] = {}


@functools.cache
def _prelude() -> str:
    constants = dict(
        BLOCK=BLOCK,
        WARP=WARP,
        TILE=TILE,
        PHILOX_ROUNDS=PHILOX_ROUNDS,
        PHILOX_MULTIPLIER=f"{PHILOX_MULTIPLIER}u",
        PHILOX_INCREMENT=f"{PHILOX_INCREMENT}u",
    )
    definitions = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return definitions + importlib.resources.files(__package__).joinpath("prelude.cuh").read_text()


def unit_of(texts: Sequence[str]) -> str:
    """One source for several kernels, which compiles several times faster than one for each."""
    numbered = [text.replace(" kernel(", f" kernel{number}(", 1) for number, text in enumerate(texts)]
    return "\n\n".join([_prelude(), *numbered])


@functools.cache
def _nvrtc() -> tuple[Any, str]:
    api = package("cuda.bindings.nvrtc")
    try:
        return api, str(checked(api, "nvrtcVersion"))
    except RuntimeError:
        raise error(UnavailableError, "cuda", f"cannot load NVRTC. {INSTALL}") from None


def compile_unit(source: str, architecture: int) -> bytes:
    api, _ = _nvrtc()
    flags = [flag.encode() for flag in (*FLAGS, f"--gpu-architecture=sm_{architecture}")]
    program = checked(api, "nvrtcCreateProgram", source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = api.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = bytes(checked(api, "nvrtcGetProgramLogSize", program))
            checked(api, "nvrtcGetProgramLog", program, log)
            raise error(RuntimeError, "cuda", f"NVRTC failed with {status.name}:\n{log.decode(errors='replace')}")
        code = bytes(checked(api, "nvrtcGetCUBINSize", program))
        checked(api, "nvrtcGetCUBIN", program, code)
        return code
    finally:
        checked(api, "nvrtcDestroyProgram", program)


def load_kernels(texts: Iterable[str]) -> dict[str, Any]:
    """The function of each kernel so far, these among them. The caller holds the driver's lock."""
    if missing := [text for text in dict.fromkeys(texts) if text not in _functions]:
        device, source = gpu(), unit_of(missing)
        key = kernel_cache.key_for(source, *FLAGS, str(device.architecture), _nvrtc()[1])
        code = kernel_cache.load(key)
        if code is None:
            code = compile_unit(source, device.architecture)
            kernel_cache.store(key, code)
            counters.kernels_compiled += len(missing)
        else:
            counters.kernels_loaded += len(missing)
        module = device.call("cuModuleLoadData", code)
        for number, text in enumerate(missing):
            _functions[text] = device.call("cuModuleGetFunction", module, f"kernel{number}".encode())
    return _functions
