"""PyTorch's own tensors, models and optimisers under `jit`. No other package imports `torch`."""

import functools
import sys
import warnings

from anfold._core.tracing.foreign import Caller


@functools.cache
def load() -> Caller:
    """A release of PyTorch that has other internals keeps its work, so a program still runs, and is right."""
    try:
        from anfold._pytorch.session import call
    except (AttributeError, ImportError) as cause:
        release = getattr(sys.modules["torch"], "__version__", "")
        message = f"anfold.jit cannot compile the tensors of PyTorch {release}, and leaves them to it: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return lambda recording, function, args, kwargs: function(*args, **kwargs)
    return call
