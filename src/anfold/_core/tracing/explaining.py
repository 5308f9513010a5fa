"""`anfold.explain`."""

from anfold._core.compiler.report import Report, report_on
from anfold._core.support.errors import error


def explain(jitted: object) -> Report:
    """A report on the program that a jitted function or module ran last."""
    if not hasattr(jitted, "_last_program") or not hasattr(jitted, "_retrace_reasons"):
        raise error(TypeError, "explain", f"expected the result of anfold.jit, got {type(jitted).__name__}")
    if jitted._last_program is None:
        raise error(RuntimeError, "explain", "this function has not run yet. Call it once first")
    return report_on(jitted._last_program, jitted._retrace_reasons)
