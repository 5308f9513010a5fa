"""What code can ask about the compiler that runs it."""

from anfold._core.differentiation.mode import mode

__all__ = ["is_compiling"]


def is_compiling() -> bool:
    """Whether this thread is in a jitted function whose ops are being put off, where reading a value costs time."""
    return mode.trace is not None and mode.trace.stretches is not None  # `vmap` alone puts nothing off
