"""Automatic differentiation."""

from anfold._core.differentiation.backward_cache import clear as clear_backward_cache
from anfold._core.tensor.backward import backward, grad
from anfold._core.tensor.grad_modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from anfold.autograd import function as function
from anfold.autograd import functional as functional
from anfold.autograd._anomaly import detect_anomaly, set_detect_anomaly
from anfold.autograd._gradcheck import GradcheckError, gradcheck, gradgradcheck
from anfold.autograd.function import Function

__all__ = [
    "Function",
    "GradcheckError",
    "backward",
    "clear_backward_cache",
    "detect_anomaly",
    "enable_grad",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]
