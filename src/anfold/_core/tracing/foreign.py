"""The hook through which another library's tensors take part in a jitted call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anfold._core.tracing.recording import Recording

Caller: TypeAlias = Callable[[Recording, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]

# By the name of a library, what gives the function that makes a jitted call once the user has imported that library.
loaders: dict[str, Callable[[], Caller]] = {}
