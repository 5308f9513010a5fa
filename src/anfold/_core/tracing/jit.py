"""`jit`: calls a function with its tensor ops put off, and runs them together."""

from __future__ import annotations

import copy
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast, overload

from anfold._core.differentiation.mode import mode, untraced
from anfold._core.support.collector import call_with_lax_collector
from anfold._core.support.counters import counters
from anfold._core.support.errors import error
from anfold._core.support.settings import settings
from anfold._core.tensor.batching import Level
from anfold._core.tracing.foreign import loaders
from anfold._core.tracing.paths import Paths
from anfold._core.tracing.recording import Recording

F = TypeVar("F", bound=Callable[..., Any])

_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_functions: weakref.WeakSet[Jitted] = weakref.WeakSet()


def _is_module(value: object) -> bool:
    return hasattr(type(value), "named_modules")


class Jitted:
    """A function whose tensor ops run as compiled programs. Its calls take turns, since they may share state."""

    def __init__(self, function: Callable[..., Any], check: bool, fullgraph: bool = False) -> None:
        if not _is_module(function):
            functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._check, self._fullgraph = check, fullgraph
        self._paths, self._turn = Paths(), threading.RLock()
        self._last: Recording | None = None  # for `explain`
        _functions.add(self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilding(self.__wrapped__, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = mode.trace
        if mode.detect_anomaly or (trace is not None and trace.stretches is not None):
            return self.__wrapped__(*args, **kwargs)
        if trace is None:
            return call_with_lax_collector(self._record, self.__wrapped__, args, kwargs)

        def batched(*args: Any, **kwargs: Any) -> Any:
            with cast("Level", trace).over(mode.trace):
                return self.__wrapped__(*args, **kwargs)

        with untraced():  # inside `vmap`, the recording gets the ops once they are batched
            return self._record(batched, args, kwargs)

    def _record(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._turn:
            paths = self._paths
            if paths.rest:
                paths.rest -= 1
                return function(*args, **kwargs)
            self._last = recording = Recording(paths, self._check or settings.check_traces, self._fullgraph)
            try:
                for library, load in loaders.items():
                    if library in sys.modules:
                        return recording.call(load(), recording, function, args, kwargs)
                return recording.call(function, *args, **kwargs)
            finally:
                counters.traces += recording.built
                paths.count_call(recording.novel and not self._fullgraph)


def _end_turns_in_child() -> None:
    """The thread whose turn it is may not exist there."""
    for function in _functions:
        function._turn = threading.RLock()


os.register_at_fork(after_in_child=_end_turns_in_child)


def _rebuilding(original: Any, jitted: Jitted) -> tuple[Any, ...]:
    """How to copy or pickle: `original` is copied in its turn, so that the copy runs on its own weights."""
    if jitted._fullgraph:
        return functools.partial(compile, fullgraph=True), (original,)
    return functools.partial(jit, check=jitted._check), (original,)


@functools.lru_cache(maxsize=256)
def _jitted_class(original: Any) -> Any:
    """A subclass whose instances share all their attributes with a module, and call it compiled."""

    class JittedModule(original):  # type: ignore[misc]
        __slots__ = ("_jitted",)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return self._jitted(*args, **kwargs)

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            return _rebuilding(self._orig_mod, self._jitted)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            rebuild, (original,) = _rebuilding(self._orig_mod, self._jitted)
            return rebuild(copy.deepcopy(original, memo))

        _orig_mod = property(lambda self: self._jitted.__wrapped__)

    JittedModule.__name__, JittedModule.__qualname__ = original.__name__, original.__qualname__
    return JittedModule


def _jit_module(module: Any, check: bool, fullgraph: bool = False) -> Any:
    if hasattr(type(module), "_jitted"):
        module = module._orig_mod
    wrapper = object.__new__(_jitted_class(cast("Any", type(module))))
    object.__setattr__(wrapper, "__dict__", vars(module))
    object.__setattr__(wrapper, "_jitted", Jitted(module, check, fullgraph))
    return wrapper


def _jit(name: str, check: bool, fullgraph: bool, function: Any) -> Any:
    if not callable(function) or isinstance(function, type):
        raise error(TypeError, name, f"expected a function or a module, got {type(function).__name__}")
    return (_jit_module if _is_module(function) else Jitted)(function, check, fullgraph)


@overload
def jit(function: F, /, *, check: bool = False) -> F: ...
@overload
def jit(*, check: bool = False) -> Callable[[F], F]: ...
def jit(function: Any = None, /, *, check: bool = False) -> Any:
    """Compile a function or a module. It may hold a whole training step, with `backward` and the optimiser.

    The Python runs on every call. Only its tensor ops are put off, until it returns or needs a value.
    With `check`, each call builds its graph afresh, and raises if an earlier call's would have run in its place.
    """
    decorate = functools.partial(_jit, "jit", check, False)
    return decorate if function is None else decorate(function)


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
    """`jit` with the arguments of `torch.compile`.

    `fullgraph` makes a read of a value, other than `cond`'s, an error. `disable` gives `model` back as it is.
    `mode` and `dynamic` are hints that change nothing.
    """
    if mode not in _MODES:
        raise error(RuntimeError, "compile", f"unrecognized mode {mode!r}. Expected one of {_MODES}")
    if backend not in ("inductor", "anfold") or options:
        raise error(NotImplementedError, "compile", f"{'options' if options else 'backend'} is not supported")
    decorate: Any = (lambda function: function) if disable else functools.partial(_jit, "compile", False, fullgraph)
    return cast("F", decorate if model is None else decorate(model))
