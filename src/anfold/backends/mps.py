"""Apple's GPUs, which are not supported."""

__all__ = ["is_available", "is_built"]


def is_available() -> bool:
    """False, since Apple's GPUs are not supported."""
    return False


def is_built() -> bool:
    """False, since there is no backend for Apple's GPUs."""
    return False
