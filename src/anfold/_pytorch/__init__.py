"""PyTorch's own tensors, models and optimisers under `jit`. No other package imports `torch`.

`matching` compares each call with the tree of paths in `pending`. A new call goes to `translating`. When the calls have
to run, `running` builds their program and their part of PyTorch's autograd graph. The calls that need more than that,
such as `backward()`, have `handlers`.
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
        from anfold._pytorch import patches
        from anfold._pytorch.matching import methods, session

        patches.install()
        methods.install()
    except (AttributeError, ImportError) as cause:
        release = getattr(sys.modules["torch"], "__version__", "")
        message = f"anfold.jit cannot compile the tensors of PyTorch {release}, and leaves them to it: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return lambda journal, function, args, kwargs: function(*args, **kwargs)
    return session.call
