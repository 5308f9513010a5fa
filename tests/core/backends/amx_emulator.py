"""AMX's instructions in NumPy, after Intel's manual, so that kernels for the matrix unit run on any processor."""

import contextlib
import ctypes
import functools
import os
import threading
from unittest import mock

import numpy as np

from anfold._core.backends.cpu import amx, machine_code
from anfold._core.backends.cpu.builder import POINTER, VOID, Function, Register
from anfold._core.backends.cpu.passes import loops
from anfold._core.compiler import eager
from anfold._core.differentiation import backward_cache, tape
from anfold._core.passes import rebinding
from anfold._core.support.lru import LruCache

faults = []  # what would have ended the process
units = {}  # of each thread that has loaded a configuration


class Unit:
    def __init__(self, address):
        config = memory(address, 64).copy()
        self.row_bytes, self.rows = config[16:32].view(np.uint16).tolist(), config[48:56].tolist()
        assert config[0] == 1 and not any([*config[1:16], *config[32:48], *config[56:]]), "palette 1, and zeros"
        assert max(self.row_bytes) <= 64 and max(self.rows) <= 16
        self.tiles = [np.zeros(shape, np.uint8) for shape in zip(self.rows, self.row_bytes)]

    def in_memory(self, register, address, stride):
        assert stride >= 0
        span = memory(address, (self.rows[register] - 1) * stride + self.row_bytes[register])
        return np.lib.stride_tricks.as_strided(span, self.tiles[register].shape, (stride, 1))


def memory(address, length):
    return np.frombuffer((ctypes.c_uint8 * length).from_address(address), np.uint8)


def unit():
    return units[threading.get_ident()]


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)


def ldtilecfg(address):
    units[threading.get_ident()] = Unit(address)


def tilerelease():
    del units[threading.get_ident()]


def tilezero(register):
    unit().tiles[register][:] = 0


def tileloadd64(register, address, stride):
    unit().tiles[register][:] = unit().in_memory(register, address, stride)


def tilestored64(register, address, stride):
    unit().in_memory(register, address, stride)[:] = unit().tiles[register]


def tdpbf16ps(sums, left, right):
    assert len({sums, left, right}) == 3
    total = unit().tiles[sums].view(np.float32)
    a, b = (
        flushed((unit().tiles[n].view(np.uint16).astype(np.uint32) << 16).view(np.float32)).reshape(16, -1, 2)
        for n in (left, right)
    )
    terms = a[:, :, None] * b[None]  # [row, pair, column, which of the pair]
    total[:] = flushed(flushed(total) + terms.sum(1).sum(-1))


def native(instruction, *types):
    def run(*arguments):
        try:
            with np.errstate(all="ignore"):
                instruction(*arguments)
        except Exception as error:
            faults.append((instruction.__name__, error))

    return ctypes.CFUNCTYPE(None, *types)(run)


REGISTER, WORD = ctypes.c_uint8, ctypes.c_int64
INSTRUCTIONS = {
    "llvm.x86.ldtilecfg": native(ldtilecfg, WORD),
    "llvm.x86.tilerelease": native(tilerelease),
    "llvm.x86.tilezero": native(tilezero, REGISTER),
    "llvm.x86.tileloadd64": native(tileloadd64, REGISTER, WORD, WORD),
    "llvm.x86.tileloaddt164": native(tileloadd64, REGISTER, WORD, WORD),
    "llvm.x86.tilestored64": native(tilestored64, REGISTER, WORD, WORD),
    "llvm.x86.tdpbf16ps": native(tdpbf16ps, REGISTER, REGISTER, REGISTER),
}
_kernels = LruCache(1024)


@contextlib.contextmanager
def emulated():
    """Inside, the process has a matrix unit. What is compiled for it stays out of the caches that other tests use."""
    call, key_for = Function.call, machine_code.kernel_cache.key_for

    def redirected(function, callee, result, *arguments):
        if isinstance(callee, str) and callee in INSTRUCTIONS:
            assert result == VOID
            address = ctypes.cast(INSTRUCTIONS[callee], ctypes.c_void_p).value
            callee = Register(function, POINTER, f"inttoptr (i64 {address} to ptr)")
        return call(function, callee, result, *arguments)

    def own_key(subject, *rest):
        return key_for(subject, *rest, *[f"emulated by {os.getpid()}"] * subject.startswith("TileMultiply"))

    with (
        mock.patch.object(amx, "is_available", lambda: True),
        mock.patch.object(Function, "call", redirected),
        mock.patch.object(machine_code.kernel_cache, "key_for", own_key),
        mock.patch.object(machine_code, "_kernels", _kernels),
        mock.patch.object(eager, "_program", functools.cache(eager._program.__wrapped__)),
        mock.patch.object(backward_cache, "_level2", LruCache(1024)),
        mock.patch.object(tape, "recent_templates", {}),
        mock.patch.multiple(rebinding, _kinds=LruCache(1024), _recorded=LruCache(1024)),
        mock.patch.object(loops, "_steps", LruCache(16)),
    ):
        yield
    assert not faults and not units
