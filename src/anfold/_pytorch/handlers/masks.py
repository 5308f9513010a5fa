"""The mask of PyTorch's dropout on a CPU, drawn from PyTorch's generator many times faster than PyTorch draws it.

Reading the generator's state and setting it again would undo what another thread drew in between. So our kernel does
what PyTorch's own do: it takes the generator's lock and advances the state where it lies. PyTorch does not promise that
layout, nor how it makes a mask. Both are checked on a generator of our own, and PyTorch draws if either differs.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import cast

import torch

from anfold._core.ir.layout import Layout
from anfold._core.runtime.backend import DrawMask, Twister
from anfold._core.runtime.device import CPU

LEAST_ELEMENTS = 512  # for fewer, PyTorch is done in the time that it takes to call our kernel

# A generator is a C++ object. After its table of methods and its count of references come the lock, then three words
# (the device, the dispatch keys, a pointer), and then the twister.
LOCK_OFFSET = 16
LOCK_SIZES = (40, 48)  # of a POSIX mutex under Linux, on x86 and on Arm
BETWEEN = struct.Struct("=bb22x")  # the device's type and index
ENGINE = struct.Struct("=Qi?3xI")  # the seed, `left`, whether it is seeded, and `used`. The block follows
TRIAL_SEED = 0x0123_4567_89AB_CDEF
TRIAL_ELEMENTS = 4997  # enough for several of the twister's blocks, and no whole number of vectors

draw_mask = cast("DrawMask", CPU.backend.draw_mask)


def keep_mask(like_shape: Sequence[int], like_strides: Sequence[int], keep: float) -> torch.Tensor:
    """What `torch.empty_strided(like_shape, like_strides).bernoulli_(keep)` gives on the CPU, as bools.

    The default generator ends where that call would leave it. The dtype makes no difference to PyTorch's mask, and it
    fills the elements in their order in memory.
    """
    mask = torch.empty_strided(like_shape, like_strides, dtype=torch.bool, device="cpu")
    is_suited = type(mask) is torch.Tensor and mask.numel() >= LEAST_ELEMENTS and 0 <= keep <= 1
    if (
        not (is_suited and Layout(tuple(mask.shape), mask.stride()).is_dense())
        or (twister := _default_twister()) is None
    ):
        return mask.bernoulli_(keep)
    draw_mask(twister, mask.data_ptr(), mask.numel(), keep)
    return mask


@functools.cache
def _default_twister() -> Twister | None:
    """Where the default generator keeps its parts, if this build of PyTorch is laid out and draws as we expect."""
    trial = torch.Generator().manual_seed(TRIAL_SEED)
    lock_size = next((size for size in LOCK_SIZES if _is_laid_out(trial, size)), None)
    if lock_size is None or not _draws_alike(trial, _parts_of(trial, lock_size)):
        return None
    return _parts_of(torch.default_generator, lock_size)


def _is_laid_out(trial: torch.Generator, lock_size: int) -> bool:
    """Whether a newly seeded generator holds an open lock of this size, and then all that should follow it."""
    address = getattr(trial, "_cdata", None)
    if address is None:
        return False
    head = ctypes.string_at(address + LOCK_OFFSET, lock_size + BETWEEN.size + ENGINE.size)
    return (
        not any(head[:lock_size])
        and BETWEEN.unpack_from(head, lock_size) == (0, -1)
        and ENGINE.unpack_from(head, lock_size + BETWEEN.size) == (TRIAL_SEED, 1, True, 0)
    )


def _parts_of(generator: torch.Generator, lock_size: int) -> Twister:
    lock = generator._cdata + LOCK_OFFSET  # type: ignore[attr-defined]
    engine = lock + lock_size + BETWEEN.size
    return Twister(lock, block=engine + ENGINE.size, used=engine + 16, left=engine + 8)


def _draws_alike(trial: torch.Generator, twister: Twister) -> bool:
    """Some builds draw the mask with another library, so compare one with that of PyTorch, and the states after it."""
    model = torch.Generator().manual_seed(TRIAL_SEED)
    theirs = torch.empty(TRIAL_ELEMENTS, dtype=torch.float32, device="cpu").bernoulli_(0.7, generator=model)
    ours = torch.empty_like(theirs, dtype=torch.bool)
    if ctypes.string_at(twister.block, 4) != struct.pack("=I", TRIAL_SEED & 0xFFFFFFFF):
        return False
    draw_mask(twister, ours.data_ptr(), ours.numel(), 0.7)
    return torch.equal(ours, theirs != 0) and torch.equal(trial.get_state(), model.get_state())
