"""Switches for the whole process."""

from __future__ import annotations

from anfold._core.runtime.device import CPU
from anfold._core.support.settings import MAX_THREADS, settings
from anfold._core.tensor.arguments import check_choice, integer, refuse
from anfold._core.tensor.devices import DeviceLike, device, public_device, resolve_device
from anfold._core.tensor.public import public

__all__ = [
    "are_deterministic_algorithms_enabled", "get_default_device", "get_float32_matmul_precision", "get_num_threads",
    "set_default_device", "set_float32_matmul_precision", "set_num_threads", "use_deterministic_algorithms",
]  # fmt: skip


@public
def set_num_threads(count: int, /) -> None:
    """Set how many threads run kernels. Results do not depend on it."""
    if not 1 <= integer(count, "the number of threads") <= MAX_THREADS:
        raise refuse(f"expected from 1 to {MAX_THREADS} threads, got {count}")
    settings.threads = int(count)


def get_num_threads() -> int:
    """How many threads run kernels on the CPU."""
    return settings.threads


@public
def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Demand the same results on every run. Every op can give them, so there is never anything to warn of."""
    if not isinstance(mode, bool) or not isinstance(warn_only, bool):
        raise refuse(f"expected True or False, got {mode!r} and warn_only={warn_only!r}", TypeError)
    settings.gpu = settings.gpu._replace(deterministic=mode)


def are_deterministic_algorithms_enabled() -> bool:
    """Whether `use_deterministic_algorithms` is switched on."""
    return settings.gpu.deterministic


@public
def set_float32_matmul_precision(precision: str) -> None:
    """Allow float32 matrix products to lose precision for speed: `precision` is "highest", "high" or "medium".

    Below "highest", a GPU may round their operands to TF32. A CPU with AMX may use three bfloat16 products under
    "high", which keep about 16 bits, and one under "medium", which keeps 8. Sums stay in float32.
    """
    check_choice(precision, "precision", ("highest", "high", "medium"))
    settings.product_precision, settings.gpu = precision, settings.gpu._replace(product_precision=precision)


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` chose: "highest", "high" or "medium"."""
    return settings.gpu.product_precision if settings.product_precision == "highest" else settings.product_precision


def get_default_device() -> device:
    """The device of new tensors that name none, which is always the CPU."""
    return public_device(CPU)


@public
def set_default_device(device: DeviceLike | None) -> None:
    """Choose the `device` of new tensors. Only the CPU is supported."""
    if resolve_device(device) is not CPU:
        raise refuse("only 'cpu' can be the default. Pass device= or use .to", NotImplementedError)
