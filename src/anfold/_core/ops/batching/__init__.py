"""What `vmap` does to an op: it becomes one op on all samples at once."""
