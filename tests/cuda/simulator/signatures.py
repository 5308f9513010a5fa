"""Holds the simulators to NVIDIA's own bindings, which convert their arguments before they look for a library."""

import functools
import re

import pytest

_seen = set()


@functools.cache
def _loads(probe):
    try:
        probe()
    except RuntimeError:
        return False
    return True


def check_call(function, arguments, probe):
    """The real `function` must accept such arguments. It is left alone if `probe` finds a library to run it with."""
    key = (function, *map(type, arguments))
    if key not in _seen and not _loads(probe):
        _seen.add(key)
        with pytest.raises(RuntimeError):
            function(*arguments)


@functools.cache
def documented_results(function):
    """How many values a function of the driver returns after its status."""
    section = re.search(r"Returns\n\s*-+\n(.*?)(?:\n\s*\n|\Z)", function.__doc__, re.DOTALL)[1]
    return len(re.findall(r"^\s*\w+ : ", section, re.MULTILINE))
