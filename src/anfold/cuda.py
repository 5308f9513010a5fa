"""What scripts ask about GPUs before they choose a device. Tensors can only be on the CPU."""

__all__ = ["device_count", "empty_cache", "is_available", "manual_seed", "manual_seed_all"]


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def manual_seed(seed: int) -> None:
    """Seed the current GPU. As in PyTorch, nothing happens where there is none."""


def manual_seed_all(seed: int) -> None:
    """Seed every GPU. As in PyTorch, nothing happens where there is none."""


def empty_cache() -> None:
    """Give unused GPU memory back. As in PyTorch, nothing happens where there is no GPU."""
