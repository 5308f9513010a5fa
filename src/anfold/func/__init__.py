"""Transforms of functions: batching and derivatives, which nest in any order and work with `jit`."""

from anfold._core.transforms.gradients import jvp, vjp
from anfold._core.transforms.jacobians import hessian, jacfwd, jacrev
from anfold._core.transforms.mapping import vmap
from anfold.func._gradients import grad, grad_and_value
from anfold.func._modules import functional_call, stack_module_state

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]
