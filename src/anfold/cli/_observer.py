"""One of the two runs of `anfold compare`: a script runs in this process, and its jitted calls are noted."""

from __future__ import annotations

import functools
import importlib.util
import multiprocessing
import os
import pickle
import random
import runpy
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import numpy as np

import anfold
from anfold._core.support.counters import counters
from anfold._core.tracing.jit import Jitted
from anfold.cli._reachable import Sample, results_of, state_of


@dataclass
class Call:
    function: str
    start: float  # in seconds, on a clock that stands still while samples are taken
    seconds: float
    built: bool  # whether it had to build a graph
    results: dict[str, Sample]
    state: dict[str, Sample]  # after the call
    before: dict[str, Sample]  # only for the first call of a function


@dataclass
class Run:
    calls: list[Call] = field(default_factory=list)
    reads: dict[str, list[str]] = field(default_factory=dict)  # of the last call of each function
    has_autocast: bool = False


class _Observer:
    def __init__(self, path: Path, most_calls: int) -> None:
        self.run, self._path, self._most_calls = Run(), path, most_calls
        self._names = weakref.WeakKeyDictionary[Jitted, str]()
        self._process, self._busy, self._overhead = os.getpid(), threading.Lock(), 0.0

    def call(self, original: Callable[..., Any], jitted: Jitted, args: Any, kwargs: Any) -> Any:
        """A call inside another is part of that one, and the compiler's own jitted functions are no one's concern."""
        is_internal = getattr(jitted, "__module__", "").startswith("anfold._pytorch")
        if is_internal or os.getpid() != self._process or not self._busy.acquire(blocking=False):
            return original(jitted, *args, **kwargs)
        try:
            result = self._observed(original, jitted, args, kwargs)
        finally:
            self._busy.release()
        if len(self.run.calls) >= self._most_calls:
            self._stop()
        return result

    def _observed(self, original: Callable[..., Any], jitted: Jitted, args: Any, kwargs: Any) -> Any:
        function, before = jitted.__wrapped__, {}
        entered = _time_when_idle()
        if jitted not in self._names:
            self._names[jitted], before = self._new_name(function), state_of(function, args, kwargs)
        name, traces, start = self._names[jitted], counters.traces, time.perf_counter()
        result = original(jitted, *args, **kwargs)
        end, built = _time_when_idle(), counters.traces > traces
        samples = results_of(result), state_of(function, args, kwargs), before
        self.run.calls.append(Call(name, entered - self._overhead, end - start, built, *samples))
        if jitted._memory.last is not None:
            self.run.reads[name] = [str(read) for read in anfold.explain(jitted).reads]
        self._overhead += (start - entered) + (time.perf_counter() - end)
        return result

    def _new_name(self, function: Any) -> str:
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        name = "a graph of torch.compile" if "GraphModule" in name else name
        taken = {call.function for call in self.run.calls}
        return next(each for n in range(1, len(taken) + 2) if (each := name + f" ({n})" * (n > 1)) not in taken)

    def watch_autocast(self, library: Any) -> None:
        """Results in float32 have the errors of half precision once it has been on."""
        enter = library.autocast.__enter__

        @functools.wraps(enter)
        def entering(manager: Any) -> Any:
            result = enter(manager)
            self.run.has_autocast |= library.is_autocast_enabled("cpu") or library.is_autocast_enabled("cuda")
            return result

        library.autocast.__enter__ = entering

    def save(self) -> None:
        if os.getpid() == self._process:
            self._path.write_bytes(pickle.dumps(self.run))

    def _stop(self) -> None:
        """The script's handlers do not run, since they might save a model that has hardly been trained."""
        self.save()
        for child in multiprocessing.active_children():
            child.terminate()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _time_when_idle() -> float:
    for library in filter(None, (anfold, sys.modules.get("torch"))):
        if library.cuda.is_initialized():
            library.cuda.synchronize()
    return time.perf_counter()


class _AfterImport:
    """Calls a function on a module once the script has imported it, which it may do after setting variables for it."""

    def __init__(self, name: str, function: Callable[[Any], None]) -> None:
        self._name, self._function, self._is_searching = name, function, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: Any) -> None:
            execute(module)
            self._function(module)

        spec.loader.exec_module = execute_and_call
        return spec  # type: ignore[no-any-return]


def observe(arguments: Sequence[str]) -> None:
    """The arguments are the file for the `Run`, the most calls, the seed, and then the script's command line."""
    path, most_calls, seed, *sys.argv = arguments
    observer, original = _Observer(Path(path), int(most_calls)), Jitted.__call__

    def prepare(library: Any) -> None:
        library.manual_seed(int(seed))
        observer.watch_autocast(library)

    random.seed(int(seed))
    np.random.seed(int(seed))
    prepare(anfold)
    sys.meta_path.insert(0, _AfterImport("torch", prepare))
    Jitted.__call__ = lambda jitted, /, *args, **kwargs: observer.call(original, jitted, args, kwargs)  # type: ignore[method-assign]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        observer.save()
