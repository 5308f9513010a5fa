"""Functions that take a function and give another: `grad`, `vmap` and the Jacobians, and `cond`."""
