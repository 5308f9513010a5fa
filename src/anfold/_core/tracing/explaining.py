"""`anfold.explain`."""

from dataclasses import dataclass

from anfold._core.compiler.report import Report, report_on
from anfold._core.support.errors import error
from anfold._core.tracing.jit import Jitted
from anfold._core.tracing.paths import PATIENCE
from anfold._core.tracing.recording import Read


@dataclass(frozen=True)
class CallReport(Report):
    reads: list[Read]  # each cut the call into one more program


def explain(jitted: object) -> CallReport:
    """A report on the last call of a jitted function or module: its `kernels`, and the `reads` that cut it up.

    As a string it also says what was not fused, and why graphs had to be built again.
    """
    function = getattr(jitted, "_jitted", None) or getattr(jitted, "_compiled", None)
    function = function or getattr(jitted, "__func__", jitted)
    if not isinstance(function, Jitted):
        raise error(TypeError, "explain", f"expected the result of anfold.jit, got {type(jitted).__name__}")
    if function._last is None:
        raise error(RuntimeError, "explain", "this function has not run yet. Call it once first")
    paths = function._paths
    programs, reads = ([], []) if paths.rest else (function._last.programs, function._last.reads)
    notes = {
        "reads": [str(read) for read in reads],
        "built again because": list(paths.reasons),
        "runs op by op because": [f"{PATIENCE} calls in a row took their ops in a new order"] * bool(paths.rest),
    }
    return CallReport(**vars(report_on(programs, notes)), reads=reads)
