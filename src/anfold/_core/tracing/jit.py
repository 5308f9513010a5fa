"""`jit`: calls a function with its tensor ops put off, and runs them together."""

from __future__ import annotations

import contextlib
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
from anfold._core.support.errors import PerformanceWarning, error, warn
from anfold._core.support.settings import settings
from anfold._core.tensor.batching import Level
from anfold._core.tracing.foreign import Journal, loaders
from anfold._core.tracing.modules import is_module, jitted_module
from anfold._core.tracing.paths import Paths
from anfold._core.tracing.recording import Recording
from anfold._core.tracing.worth import Worth

F = TypeVar("F", bound=Callable[..., Any])

_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Memory:
    """What is known of one function, however often it has been wrapped. It does not keep that function alive."""

    def __init__(self) -> None:
        self.paths, self.worth = Paths(), Worth()
        self.foreign: dict[str, Any] = {}  # what other libraries remember
        self.last: Journal | None = None
        self.has_warned = False


_functions: weakref.WeakSet[Jitted] = weakref.WeakSet()
_by_owner: dict[int, dict[Any, Memory]] = {}  # by the id of a function, a module or a method's object


def _memory_of(function: Any) -> Memory:
    owner, method = (function.__self__, function.__func__) if type(function) is MethodType else (function, None)
    if id(owner) not in _by_owner:
        with contextlib.suppress(TypeError):  # what cannot be referred to weakly starts afresh each time
            weakref.finalize(owner, _by_owner.pop, id(owner), None).atexit = False
            _by_owner[id(owner)] = {}
    return _by_owner.get(id(owner), {}).setdefault(method, Memory())


class Jitted:
    """A function whose tensor ops run as compiled programs. Its calls take turns, since they may share state.

    One that is `quiet` was not the user's own choice, and gives no warning when compiling cannot help it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        check: bool,
        fullgraph: bool = False,
        quiet: bool = False,
        may_give_up: bool = True,
    ) -> None:
        if not is_module(function):
            functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._check, self._fullgraph, self._quiet = check, fullgraph, quiet
        self._may_give_up = may_give_up and not fullgraph
        self._memory, self._turn = _memory_of(function), threading.RLock()
        _functions.add(self)

    def like(self, function: Callable[..., Any]) -> Jitted:
        """Jit a submodule of this one, with the same options."""
        return Jitted(function, self._check, self._fullgraph, True)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """The function is copied in its turn, so that the copy of a module runs on its own weights."""
        if self._fullgraph:
            return functools.partial(compile, fullgraph=True), (self.__wrapped__,)
        return functools.partial(jit, check=self._check), (self.__wrapped__,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = mode.trace
        if settings.disable_jit or mode.detect_anomaly or (trace is not None and trace.stretches is not None):
            return self.__wrapped__(*args, **kwargs)
        if (worth := self._memory.worth).calls_without_jit and self._may_give_up:
            worth.calls_without_jit -= 1
            return self.__wrapped__(*args, **kwargs)
        if trace is None:
            return call_with_lax_collector(self._record, self.__wrapped__, args, kwargs)

        def batched(*args: Any, **kwargs: Any) -> Any:
            with cast("Level", trace).over(mode.trace):
                return self.__wrapped__(*args, **kwargs)

        with untraced():  # inside `vmap`, the recording gets the ops once they are batched
            return self._record(batched, args, kwargs)

    def _record(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        memory, check = self._memory, self._check or settings.check_traces
        with self._turn:
            recording = Recording(memory.paths, check, self._fullgraph)
            memory.last = journal = Journal(recording, memory.foreign, check)
            try:
                for library, load in loaders.items():
                    if library in sys.modules:
                        result = recording.call(load(), journal, function, args, kwargs)
                        break
                else:
                    result = recording.call(function, *args, **kwargs)
            finally:
                if journal.departure:
                    memory.paths.reasons.append(f"in call {memory.paths.calls}, {journal.departure}")
                counters.traces += recording.built or journal.built
            if self._may_give_up:
                memory.worth.count(journal)
                if memory.worth.calls_without_jit and not (memory.has_warned or self._quiet):
                    self._warn()
            return result

    def _warn(self) -> None:
        memory, function = self._memory, self.__wrapped__
        assert memory.worth.cause is not None
        memory.has_warned, (cause, way_out) = True, memory.worth.cause
        name = getattr(function, "__qualname__", type(function).__name__)
        warn("jit", f"{name} now runs uncompiled, since {cause}. {way_out}", PerformanceWarning)


def _end_turns_in_child() -> None:
    """Replace the locks in a forked child, where the thread that held one may not exist."""
    for function in _functions:
        function._turn = threading.RLock()


os.register_at_fork(after_in_child=_end_turns_in_child)


def _jit_module(module: Any, check: bool, fullgraph: bool = False) -> Any:
    """Pickles of version 0.1.0 call this by its name."""
    return jitted_module(Jitted(module._orig_mod if hasattr(type(module), "_jitted") else module, check, fullgraph))


def _jit(name: str, check: bool, fullgraph: bool, function: Any) -> Any:
    if not callable(function) or isinstance(function, type):
        raise error(TypeError, name, f"expected a function or a module, got {type(function).__name__}")
    return (_jit_module if is_module(function) else Jitted)(function, check, fullgraph)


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
