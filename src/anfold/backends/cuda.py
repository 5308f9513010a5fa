"""The flags of matrix products on a GPU. As in PyTorch, they have no bearing on tensors on the CPU."""

from anfold._core.support.settings import settings

__all__ = ["is_built", "matmul"]


class _MatmulFlags:
    __slots__ = ()

    @property
    def allow_tf32(self) -> bool:
        """Whether the operands of float32 products may be rounded to TF32."""
        return settings.gpu.product_tf32

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        settings.gpu = settings.gpu._replace(product_precision="high" if allowed else "highest")


matmul = _MatmulFlags()


def is_built() -> bool:
    """Whether this installation has the CUDA backend, as every one does. `cuda.is_available` says if it can run."""
    return True
