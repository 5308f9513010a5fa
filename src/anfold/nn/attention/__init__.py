"""PyTorch's choice among its attention kernels. Anfold's compiler chooses for itself."""

import contextlib
import enum
from collections.abc import Iterator

from anfold._core.support.errors import error

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    """PyTorch's kernels for `scaled_dot_product_attention`."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(backends: list[SDPBackend] | SDPBackend, set_priority: bool = False) -> Iterator[None]:
    """A context, or a decorator, that in PyTorch allows only `backends`, in their order if `set_priority`.

    It changes nothing here. Attention always takes every mask and dtype and has derivatives of every order, which is
    what scripts ask `MATH` for, and without dropout it is always fused, which is what they ask the others for.
    """
    for backend in backends if isinstance(backends, list) else [backends]:
        if not isinstance(backend, SDPBackend):
            raise error(TypeError, "sdpa_kernel", f"expected an SDPBackend or a list of them, got {backend!r}")
    yield
