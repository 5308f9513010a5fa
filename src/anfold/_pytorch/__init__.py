"""PyTorch's own tensors, models and optimisers under `jit`. No other package imports `torch`.

`session.py` matches each call against the tree of `paths.py`. A new call is translated (`translation.py`), and when
the calls have to run, `endings.py` builds their program and `history.py` their part of PyTorch's autograd graph.
"""

import functools
import sys
import warnings

from anfold._core.tracing.foreign import Caller


@functools.cache
def load() -> Caller:
    """Patch PyTorch, and give the function that makes a jitted call.

    A release of PyTorch with other internals gets a warning and does its own work, so programs still run correctly.
    """
    try:
        from anfold._pytorch import attention, backward, draws, methods, patches, session  # noqa: F401  # they add handlers

        patches.install()
        methods.install()
    except (AttributeError, ImportError) as cause:
        release = getattr(sys.modules["torch"], "__version__", "")
        message = f"anfold.jit cannot compile the tensors of PyTorch {release}, and leaves them to it: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return lambda journal, function, args, kwargs: function(*args, **kwargs)
    return session.call
