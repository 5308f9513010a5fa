"""Mixed precision: products in half precision, and the loss scaling that float16 needs."""

from anfold.amp._autocast import autocast, custom_bwd, custom_fwd, is_autocast_available
from anfold.amp._grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]
