"""Time per kernel, compile time and peak memory, as a table and as a Chrome trace."""

from anfold._core.tracing.profiling import ProfilerActivity, profile, record_function

__all__ = ["ProfilerActivity", "profile", "record_function"]
