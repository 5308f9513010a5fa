"""Lets a program that was written for the CPU run on another of Anfold's devices."""

import functools

import anfold

FACTORIES = frozenset(["arange", "eye", "full", "linspace", "logspace", "ones", "tensor", "zeros"])


class OnDevice:
    """The module `anfold`, except that the functions which make a tensor from nothing make it on `device`."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        found = getattr(anfold, name)
        return functools.partial(self._make, found) if name in FACTORIES else found

    def _make(self, factory, *args, **options):
        return factory(*args, **options | {"device": self._device})


def anfold_on(device):
    return anfold if device == "cpu" else OnDevice(device)
