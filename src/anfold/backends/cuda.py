"""The flags of matrix products on a GPU. As in PyTorch, they have no bearing on tensors on the CPU."""

import dataclasses

__all__ = ["is_built", "matmul"]


@dataclasses.dataclass(slots=True)
class _MatmulFlags:
    allow_tf32: bool = False


matmul = _MatmulFlags()


def is_built() -> bool:
    return False
