"""Memory, and the backends that run programs on it."""
