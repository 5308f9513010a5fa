"""`jit`: trace a function, guard what the trace depends on, run it and write state back."""
