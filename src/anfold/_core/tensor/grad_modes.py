"""Switching the recording of gradients on and off, for a block or for a function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast, overload

from anfold._core.differentiation.mode import grad_mode
from anfold._core.differentiation.mode import mode as _thread
from anfold._core.support.errors import error

F = TypeVar("F", bound=Callable[..., Any])


def is_grad_enabled() -> bool:
    """Whether this thread records ops for `backward`."""
    return _thread.grad


class _Switch:
    """A context manager and a decorator. As a decorator it also works without parentheses."""

    _enabled: bool
    _before: list[bool]

    @overload
    def __new__(cls, mode: F) -> F: ...  # type: ignore[misc]
    @overload
    def __new__(cls, mode: bool = ...) -> _Switch: ...
    def __new__(cls, mode: Any = None) -> Any:
        if callable(mode):
            return cls()(mode)
        switch = super().__new__(cls)
        switch._before = []
        return switch

    def __enter__(self) -> None:
        self._before.append(_thread.grad)
        _thread.grad = self._enabled

    def __exit__(self, *exception: object) -> None:
        _thread.grad = self._before.pop()

    def __call__(self, function: F) -> F:
        enabled = self._enabled

        def call(*args: Any, **kwargs: Any) -> Any:
            before, _thread.grad = _thread.grad, enabled
            try:
                return function(*args, **kwargs)
            finally:
                _thread.grad = before

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The mode holds while the generator runs, and not while it waits."""
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    with grad_mode(enabled):
                        item = resume(message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as exception:
                    resume, message = generator.throw, exception

        return cast("F", functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call))


class no_grad(_Switch):
    """Record nothing for `backward`."""

    _enabled = False


class enable_grad(_Switch):
    """Record ops for `backward`, even inside `no_grad`."""

    _enabled = True


class inference_mode(_Switch):
    """The same as `no_grad`, which already keeps nothing for `backward`."""

    def __init__(self, mode: bool = True) -> None:
        self._enabled = not mode


class set_grad_enabled(_Switch):
    """Set the mode at once. As a context manager it restores the earlier mode at the end of the block."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise error(TypeError, "set_grad_enabled", f"expected True or False, got {type(mode).__name__}")
        self._enabled = mode
        super().__enter__()

    def __enter__(self) -> None:
        if not self._before:
            super().__enter__()

    def __call__(self, function: F) -> F:
        if self._before:
            self.__exit__()
        return super().__call__(function)
