"""Random number generators. Their state is a tensor, so a jitted function advances it like any other state."""

from __future__ import annotations

import hashlib
import secrets
from typing import Any, Self

import numpy as np

from anfold._core.backends.registry import backends
from anfold._core.differentiation.mode import mode
from anfold._core.functions.exchange import values_of
from anfold._core.ir import dtypes
from anfold._core.ir.layout import Ints
from anfold._core.ops.primitives.random import Draw
from anfold._core.runtime.arrays import copy_from_numpy, moved
from anfold._core.runtime.device import CPU, Device
from anfold._core.tensor.arguments import integer, refuse
from anfold._core.tensor.devices import DeviceLike, device, public_device, resolve_device
from anfold._core.tensor.dispatch import apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public
from anfold._core.tensor.storage import writing

__all__ = ["Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]

DEVICE_STREAM = 1 << 31  # one seed must not give the CPU and another device the same numbers
STATE_WORD = np.dtype("<i8")
STATE_BYTES = 3 * STATE_WORD.itemsize  # key, counter and seed


def _first_state(seed: int) -> bytes:
    """The key holds only 32 bits, so the seed chooses the counter's start as well."""
    word = seed.to_bytes(8, "little")
    return hashlib.blake2b(word, digest_size=16).digest() + word


def _key_and_counter(state: bytes) -> Tensor:
    return Tensor._wrap(copy_from_numpy(np.frombuffer(state, STATE_WORD, 2)))


class Generator:
    """A stream of counter-based random numbers on `device`. Pass it to a random function as `generator`."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self._device = public(resolve_device, "Generator")(device)
        self._seed = 0
        self._state = _key_and_counter(_first_state(0))

    @property
    def device(self) -> device:
        """The device that it draws on."""
        return public_device(self._device)

    def _restore(self, state: bytes, op: str) -> Self:
        with writing:
            if not self._state._device.backend.is_lost():
                self._state._assign(_key_and_counter(self._switched(state)), op)
            self._seed = int.from_bytes(state[-8:], "little")
        return self

    def _switched(self, state: bytes) -> bytes:
        """To or from this device's key. A seed or a saved state belongs to no device, so any generator can take it."""
        stream = 0 if self._device is CPU else DEVICE_STREAM
        return (int.from_bytes(state[:4], "little") ^ stream).to_bytes(4, "little") + state[4:]

    def _current(self) -> Tensor:
        """The state to draw from. It moves to its device only now, so that seeding needs none."""
        storage = self._state._storage
        if self._device is not CPU:
            with writing:
                storage.value = moved(storage.read(), self._device)
        return self._state

    @public
    def manual_seed(self, seed: int) -> Self:
        """Start the stream that belongs to `seed`, an integer of up to 64 bits, and return this generator."""
        seed = integer(seed, "the seed")
        if not -(2**63) <= seed < 2**64:
            raise refuse(f"the seed must fit into 64 bits, got one of {seed.bit_length()}", ValueError)
        return self._restore(_first_state(seed % 2**64), "manual_seed")

    def seed(self) -> int:
        """Seed from the operating system's randomness, and return the seed."""
        return self.manual_seed(secrets.randbits(64))._seed

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return self._seed

    def _state_bytes(self) -> bytes:
        with writing:
            state = values_of(self._state, "get_state").astype(STATE_WORD).tobytes()
            return self._switched(state) + self._seed.to_bytes(8, "little")

    def get_state(self) -> Tensor:
        """The state, as a uint8 tensor."""
        return Tensor._wrap(copy_from_numpy(np.frombuffer(self._state_bytes(), np.uint8)))

    @public
    def set_state(self, new_state: Tensor) -> Self:
        """Go on from `new_state`, which `get_state` gave, and return this generator."""
        if new_state._type != (dtypes.uint8, (STATE_BYTES,)):
            raise refuse(f"expected a state from get_state, of uint8[{STATE_BYTES}], got {new_state._type}")
        return self._restore(values_of(new_state, "set_state").tobytes(), "set_state")

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device.type,), self._state_bytes()

    def __setstate__(self, state: bytes) -> None:
        self._restore(state, "Generator")


def _unplaced(internal: Device) -> Generator:
    """A generator that does not take its device yet, so that seeding works where there is none."""
    generator = Generator()
    generator._device = internal
    return generator


default_generators = {each: _unplaced(each) for each in [backend.device for backend in backends.values()]}
default_generator = default_generators[CPU]


def default_states(device: Device) -> list[Tensor]:
    """The states of the default generators of the CPU and of `device`."""
    return [default_generators[each]._current() for each in dict.fromkeys((CPU, device))]


def draw(op: Draw, shape: Ints, generator: Generator | None, device: Device) -> Tensor:
    """The next numbers of a generator, by default that of the device which they are for."""
    if mode.random_state is not None:
        return apply_all(op, Tensor._wrap(mode.random_state()), sizes=shape)[0]._placed(device)
    if generator is None:
        generator = default_generators[device]
    elif not isinstance(generator, Generator):
        raise refuse(f"generator must be an anfold.Generator, got {type(generator).__name__}", TypeError)
    with writing:
        numbers, state = apply_all(op, generator._current(), sizes=shape)
        generator._state._storage.write(state._read())
    return numbers._placed(device)


def manual_seed(seed: int) -> Generator:
    """Seed the default generator of each device, and return the CPU's.

    Processes with the same `seed` draw the same numbers. Where ranks should differ, give each `seed + rank`.
    """
    for generator in default_generators.values():
        generator.manual_seed(int(seed))
    return default_generator


def seed() -> int:
    """Seed the default generators from the operating system's randomness, and return the seed."""
    return manual_seed(secrets.randbits(64)).initial_seed()


def initial_seed() -> int:
    """The seed that the CPU's default generator started from."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The state of the CPU's default generator, as a uint8 tensor."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Make the CPU's default generator go on from `new_state`, which `get_rng_state` gave."""
    default_generator.set_state(new_state)


seed()
