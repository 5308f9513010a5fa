"""`anfold.explain`."""

import collections
from dataclasses import dataclass, field

from anfold._core.compiler.report import Report, report_on
from anfold._core.support.errors import error
from anfold._core.support.settings import settings
from anfold._core.tracing.foreign import finders
from anfold._core.tracing.jit import Jitted, Memory
from anfold._core.tracing.recording import Read

FIRST_READS = 3  # that the summary names


@dataclass(frozen=True)
class CallReport(Report):
    reads: list[Read]  # each cut the call into one more program
    _summary: list[str] = field(repr=False)

    def __str__(self) -> str:
        return "\n".join([*self._summary, "", super().__str__()])


def explain(jitted: object) -> CallReport:
    """A report on the last call of a jitted function or module: its `kernels`, and the `reads` that cut it up.

    As a string it opens with what there is to do, and also says what was not fused, and why graphs had to be built
    again. It takes the result of `torch.compile(..., backend="anfold")` too.
    """
    memories = [function._memory for function in _functions_of(jitted)]
    journals = [memory.last for memory in memories if memory.last is not None]
    if not journals and not settings.disable_jit:
        raise error(RuntimeError, "explain", "this function has not run yet. Call it once first")
    has_given_up = any(memory.worth.calls_without_jit for memory in memories)
    programs = [] if has_given_up else [program for journal in journals for program in journal.programs]
    reads = [read for journal in journals for read in journal.recording.reads]
    inside = collections.Counter(name for journal in journals for name, _ in journal.foreign_calls)
    notes = {
        "reads": [str(read) for read in reads],
        "computed by PyTorch inside a program": [f"{name} x{count}" for name, count in inside.items()],
        "built again because": [reason for memory in memories for reason in memory.paths.reasons],
    }
    report = report_on(programs, notes)
    return CallReport(**vars(report), reads=reads, _summary=_summary(memories, len(programs), reads))


def _functions_of(jitted: object) -> list[Jitted]:
    for find in finders:
        if found := find(jitted):
            return [*found]
    function = getattr(jitted, "_jitted", None) or getattr(jitted, "_compiled", None)
    function = function or getattr(jitted, "__func__", jitted)
    if not isinstance(function, Jitted):
        message = f"expected the result of anfold.jit, or of torch.compile once it has run, got {type(jitted).__name__}"
        raise error(TypeError, "explain", message)
    return [function, *_parts_that_ran(jitted)] if function._memory.last is None else [function]


def _parts_that_ran(module: object) -> list[Jitted]:
    """Of a jitted module that has never been called itself, but whose methods have called its parts."""
    parts = getattr(module, "_jitted_parts", {}).values()
    return [each for part in parts for each in ([part._jitted] if part._jitted._memory.last else _parts_that_ran(part))]


def _summary(memories: list[Memory], programs: int, reads: list[Read]) -> list[str]:
    if settings.disable_jit:
        return ["Nothing is compiled, since ANFOLD_DISABLE_JIT is set."]
    causes = [memory.worth.cause for memory in memories if memory.worth.calls_without_jit and memory.worth.cause]
    lines = [f"It runs uncompiled for now, since {cause}. {way_out}." for cause, way_out in dict.fromkeys(causes)]
    if not lines:
        count = {0: "no compiled program", 1: "one compiled program"}.get(programs, f"{programs} compiled programs")
        lines.append(f"The last call ran as {count}.")
    if reads:
        lines.append(f"It had {len(reads)} read{'s' * (len(reads) > 1)}. Each one that goes lets more be fused:")
        common = collections.Counter(map(str, reads)).most_common(FIRST_READS)
        lines += [f"  {read}" + f" ({count} times)" * (count > 1) for read, count in common]
    return lines
