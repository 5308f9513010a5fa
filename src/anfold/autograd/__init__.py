"""Automatic differentiation."""

from anfold._core.frontend.backward import backward, grad
from anfold._core.frontend.grad_modes import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = ["backward", "enable_grad", "grad", "inference_mode", "no_grad", "set_grad_enabled"]
