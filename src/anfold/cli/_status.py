"""`anfold info` and `anfold cache`."""

import platform
from importlib import metadata

import llvmlite.binding

import anfold
from anfold._core.backends.registry import backends
from anfold._core.runtime import kernel_cache
from anfold._core.support.settings import cache_folder

_LIBRARIES = ("llvmlite", "numpy", "safetensors", "mpi4py")


def show_info() -> None:
    rows = {
        "anfold": anfold.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "llvm": ".".join(map(str, llvmlite.binding.llvm_version_info)),
        **{name: _version(name) for name in _LIBRARIES},
        "cpu": backends["cpu"].describe(),
        "threads": anfold.get_num_threads(),
        "cuda": backends["cuda"].describe(),
        "cache": _describe_cache(),
    }
    for name, value in rows.items():
        print(f"{name:13}{value}")


def show_cache(clear: bool) -> None:
    if clear:
        kernel_cache.clear()
    print(_describe_cache())


def _describe_cache() -> str:
    entries, size = kernel_cache.usage()
    return f"{cache_folder()}: {entries:,} entries, {size / 1e6:.1f} MB"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
