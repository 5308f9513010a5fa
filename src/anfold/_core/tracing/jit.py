"""`jit`: keeps the traces of a function, and picks or makes one for each call."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast, overload

from anfold._core.differentiation.mode import mode
from anfold._core.runtime.backend import Program
from anfold._core.support.counters import counters
from anfold._core.support.errors import StaleTraceError, error, user_line
from anfold._core.support.lru import LruCache
from anfold._core.support.settings import settings
from anfold._core.tensor.storage import drawing
from anfold._core.tracing.arguments import Arguments, difference, take_apart
from anfold._core.tracing.capture import capture
from anfold._core.tracing.checking import check_same
from anfold._core.tracing.objects import is_module
from anfold._core.tracing.turns import Turn, tracing
from anfold._core.tracing.variant import Match, Variant

F = TypeVar("F", bound=Callable[..., Any])

SIGNATURES_PER_FUNCTION = 64  # room for batches bucketed by length
VARIANTS_PER_SIGNATURE = 8  # room for training and evaluation, with and without gradients to accumulate into
TRACES_BEFORE_WARNING = 8  # more than ordinary training loops need
REASONS_KEPT = 32
MOST_RETRIES = 4  # each puts one stale assumption right, and a step makes at most one for each backward
_NO_LOCK = contextlib.nullcontext()
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Jitted:
    """A function that runs as compiled programs. Its calls take turns, since they may share state."""

    def __init__(self, function: Callable[..., Any], check: bool) -> None:
        if not is_module(function):
            functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._check = check
        self._last_program: Program | None = None
        self._reasons: deque[str] = deque(maxlen=REASONS_KEPT)
        self._variants: LruCache[list[Variant]] = LruCache(SIGNATURES_PER_FUNCTION)  # the last one used comes first
        self._last_key: tuple[Any, ...] | None = None
        self._traces = 0
        self._turn = Turn()

    @property
    def _retrace_reasons(self) -> list[str]:
        return list(self._reasons)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self.__wrapped__, self._check)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if mode.trace is not None or mode.detect_anomaly:
            return self.__wrapped__(*args, **kwargs)
        return self._call(take_apart(args, kwargs), MOST_RETRIES)

    def _call(self, arguments: Arguments, retries: int) -> Any:
        undo: list[Callable[[], object]] = []
        with self._turn.lock:
            try:
                variant, tensors, numbers = self._match(arguments, undo)
                with drawing if variant.draws else _NO_LOCK:
                    result = variant.run(tensors, numbers, undo.clear)
            except BaseException as failure:
                for action in reversed(undo):
                    action()
                if retries and isinstance(failure, StaleTraceError):
                    return self._call(arguments, retries - 1)
                raise
            self._last_program, self._last_key = variant.program, arguments.key
        return result

    def _match(self, arguments: Arguments, undo: list[Callable[[], object]]) -> Match:
        variants = self._variants.get(arguments.key) or []
        aliased = False
        for place, variant in enumerate(variants):
            if match := variant.match(arguments.tensors):
                if variant.aliasing.matters(match.tensors) or variant.identities.differ(arguments.tensors):
                    aliased = True
                    continue
                if place:
                    variants.insert(0, variants.pop(place))
                if self._check or settings.check_traces:
                    check_same(variant, capture(self.__wrapped__, arguments, variant.effects.proxied > 0, undo))
                return match
        match = self._trace(arguments, variants, not aliased, undo)
        if match.variant.aliasing.matters(match.tensors):
            return self._trace(arguments, variants, False, undo)
        return match

    def _trace(
        self, arguments: Arguments, variants: list[Variant], use_stand_ins: bool, undo: list[Callable[[], object]]
    ) -> Match:
        if variants:
            self._note_retrace(variants[0].mismatch(arguments.tensors))
        elif self._last_key is not None:
            self._note_retrace(difference(self._last_key, arguments))
        counters.traces += 1
        with tracing.lock:
            variant = capture(self.__wrapped__, arguments, use_stand_ins, undo)
            tensors = variant.handles.gather(arguments.tensors)
        assert tensors is not None
        variants[:] = [variant, *variants[: VARIANTS_PER_SIGNATURE - 1]]
        self._variants.put(arguments.key, variants)
        return Match(variant, tensors, variant.script.values)

    def _note_retrace(self, reason: str) -> None:
        self._reasons.append(reason)
        self._traces += 1
        if self._traces == TRACES_BEFORE_WARNING:
            name = getattr(self.__wrapped__, "__qualname__", type(self.__wrapped__).__name__)
            message = (
                f"jit: {name} has been traced again {self._traces} times, the last because {reason}. "
                "Keep what changes in a tensor, and keep shapes fixed"
            )
            warnings.warn_explicit(message, RuntimeWarning, *(user_line() or (__file__, 0)))


@functools.lru_cache(maxsize=256)
def _jitted_class(original: Any) -> Any:
    """A subclass whose instances share all their attributes with a module, and call it compiled."""

    class JittedModule(original):  # type: ignore[misc]
        __slots__ = ("_jitted",)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return self._jitted(*args, **kwargs)

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            return _jit_module, (self._jitted.__wrapped__, self._jitted._check)

        _last_program = property(lambda self: self._jitted._last_program)
        _retrace_reasons = property(lambda self: self._jitted._retrace_reasons)

    JittedModule.__name__, JittedModule.__qualname__ = original.__name__, original.__qualname__
    return JittedModule


def _jit_module(module: Any, check: bool) -> Any:
    if hasattr(type(module), "_jitted"):
        module = module._jitted.__wrapped__
    wrapper = object.__new__(_jitted_class(cast("Any", type(module))))
    object.__setattr__(wrapper, "__dict__", vars(module))
    object.__setattr__(wrapper, "_jitted", Jitted(module, check))
    return wrapper


@overload
def jit(function: F, /, *, check: bool = False) -> F: ...
@overload
def jit(*, check: bool = False) -> Callable[[F], F]: ...
def jit(function: Any = None, /, *, check: bool = False) -> Any:
    """Compile a function or a module. It may hold a whole training step, with `backward` and the optimiser.

    With `check`, each call traces again and raises if the result differs from the cached program.
    """
    if function is None:
        return functools.partial(jit, check=check)
    if not callable(function) or isinstance(function, type):
        raise error(TypeError, "jit", f"expected a function or a module, got {type(function).__name__}")
    return _jit_module(function, check) if is_module(function) else Jitted(function, check)


def compile(
    model: F | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> F:
    """`jit` under PyTorch's name. `mode`, `fullgraph` and `dynamic` are hints: it always makes one graph."""
    if mode not in _MODES:
        raise error(RuntimeError, "compile", f"unrecognized mode {mode!r}. Expected one of {_MODES}")
    if backend != "inductor" or options:
        raise error(NotImplementedError, "compile", f"{'options' if options else 'backend'} is not supported")
    decorate: Any = (lambda function: function) if disable else jit
    return cast("F", decorate if model is None else decorate(model))
