"""The flags of cuDNN. As in PyTorch, they have no bearing on tensors on the CPU."""

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available", "version"]

enabled = True
benchmark = False
deterministic = False
allow_tf32 = False


def is_available() -> bool:
    return False


def version() -> int | None:
    return None
