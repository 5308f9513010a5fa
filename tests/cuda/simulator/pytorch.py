"""Has `jit` take PyTorch's CPU tensors for those of the simulated GPU."""

import contextlib

import torch

from anfold._pytorch import devices


class SimulatedGpu(devices.Gpu):
    """Its stream, allocator and graphs are the simulator's lender's, and its generator is the CPU's."""

    def __init__(self, fake):
        super().__init__(devices.HOST)
        self.lender, self._driver, self._states = fake.new_lender(), fake.driver, {}

    zeros, watched = devices.Target.zeros, devices.Target.watched
    obstacle, in_order = devices.Target.obstacle, devices.Target.in_order

    def generator_state(self):
        return torch.get_rng_state().numpy().tobytes()

    def skip(self, draw):
        draw.make()

    @contextlib.contextmanager
    def running(self, starts):
        states = {series: torch.frombuffer(bytearray(state), dtype=torch.uint8) for series, state in starts.items()}
        self._driver.in_turn(lambda: self._states.update(states))
        yield

    @contextlib.contextmanager
    def drawing(self, series):
        with torch.random.fork_rng([]):
            if series is not None:
                torch.set_rng_state(self._states[series])
            yield
            self._states[series] = torch.get_rng_state()


def install(patch, fake):
    patch.setitem(devices.known, devices.HOST, device := SimulatedGpu(fake))
    return device
