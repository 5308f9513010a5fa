"""What modules, optimisers and schedulers tell a trace. Outside a trace, none of this does anything."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


def note_module(module: object) -> None:
    """The trace depends on every attribute of `module`, and on the entries of those that are plain containers."""


@contextlib.contextmanager
def optimizer_step(optimizer: Any) -> Iterator[None]:
    """Inside, the floats of `optimizer.param_groups` are `HostScalar`s, and `optimizer.state` is state of the trace."""
    yield


@contextlib.contextmanager
def outside_trace(undo: Callable[[], object]) -> Iterator[None]:
    """Inside, ops run eagerly, to make lasting state such as an optimiser's slots. `undo` runs if the call fails."""
    yield


def refuse_in_trace(what: str, advice: str) -> None:
    """Raise if a trace is running, since `what` would happen once instead of on every call."""
