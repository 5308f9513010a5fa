"""Calling a module, and the hooks that run around the call."""

from __future__ import annotations

from typing import Any

from anfold._core.support.errors import error
from anfold._core.tracing.protocols import note_module


class Hooked:
    """The part of `Module` that runs it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise error(NotImplementedError, type(self).__name__, 'the module is missing the required "forward" method')

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        note_module(self)
        return self.forward(*args, **kwargs)
