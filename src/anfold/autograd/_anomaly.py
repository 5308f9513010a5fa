"""Finding the op whose gradient first gives NaN."""

from anfold._core.differentiation.mode import mode as _thread
from anfold._core.support.errors import error


def _switch(enabled: bool, check_nan: bool) -> bool:
    if not check_nan:
        raise error(NotImplementedError, "detect_anomaly", "check_nan=False is not supported")
    before, _thread.detect_anomaly = _thread.detect_anomaly, enabled
    return before


class detect_anomaly:
    """A context in which a gradient with a NaN is an error that names the line of its op in the forward pass.

    Jitted functions run eagerly inside. `check_nan=False` is not supported.
    """

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan

    def __enter__(self) -> None:
        self._before = _switch(True, self._check_nan)

    def __exit__(self, *exception: object) -> None:
        _thread.detect_anomaly = self._before


class set_detect_anomaly(detect_anomaly):
    """Switch `detect_anomaly` on or off, by `mode`, at once. As a context it switches back at the end of the block."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = _switch(mode, check_nan)

    def __enter__(self) -> None:
        pass
