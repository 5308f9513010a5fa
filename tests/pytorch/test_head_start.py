"""The workers begin a step's program while Python still records it. Whatever the call then does, that must not show."""

import os
import threading
import time

import pytest
import torch
from robustness.processes import run_python
from routes import under_jit
from torch import nn
from torch.nn import functional as F

import anfold
from anfold._core.backends.cpu.arguments import FAILED_CHECK, NEXT_BAND
from anfold._core.backends.cpu.program import CpuProgram
from anfold._core.backends.cpu.scheduler import TableWord
from anfold._core.differentiation.mode import mode
from anfold._core.runtime import background

WORDS, WIDTH, BATCH = 50, 192, 256

pytestmark = pytest.mark.usefixtures("background_workers")


def await_head():
    """Inside a call: return once the workers have really run some of it. False if it has no head start."""
    head = mode.trace and mode.trace.piece._head
    if not head or not head.memory:
        return False
    deadline = time.monotonic() + 60
    while head.bases[NEXT_BAND] == TableWord.HEADER and not head.bases[FAILED_CHECK]:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return True


class Training:
    """`midway(self, hidden)` runs between the model's two halves, and may give another `hidden`."""

    def __init__(self, jit):
        generator = torch.Generator().manual_seed(0)
        self.body = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.body.extend([nn.Linear(WIDTH, WIDTH), nn.Softmax(0), nn.Linear(WIDTH, WIDTH)])  # which ends a band
        self.top = nn.Linear(WIDTH, WORDS)
        self.weights = [*self.body.parameters(), *self.top.parameters()]
        for weight in self.weights:
            nn.init.normal_(weight, std=0.1, generator=generator)
        self.words = torch.randint(WORDS, (BATCH,), generator=generator)
        self.optimizer, self.begun, self.step = torch.optim.SGD(self.weights, 0.5), [], jit(self._step)

    def _step(self, midway=None):
        self.optimizer.zero_grad()
        hidden = self.body(self.words)
        self.begun.append(await_head())
        changed = midway and midway(self, hidden)
        loss = F.cross_entropy(self.top(hidden if changed is None else changed), self.words)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state(self):
        return [each.detach().clone() for weight in self.weights for each in (weight, weight.grad)]


def trained(steps=4):
    training = Training(anfold.jit)
    return training, [training.step() for _ in range(steps)] + training.state()


def assert_same_bits(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_it_begins_from_the_second_call_and_changes_no_bit(monkeypatch):
    training, found = trained()
    assert training.begun == [False, True, True, True] and not background.unfinished
    monkeypatch.setattr(CpuProgram, "head_start", lambda self: None)
    training, wanted = trained()
    assert not any(training.begun)
    assert_same_bits(found, wanted)


def write_a_used_weight(training, hidden):
    training.body[3].bias.data.mul_(0.5)


def share_a_used_weight(training, hidden):
    training.body[3].bias.detach().numpy()[:] += 1


def overlap_the_batch(training, hidden):
    return hidden * training.shifted[:, None]


def move_a_used_weight(training, hidden):
    training.body[3].bias.data = training.body[3].bias.data + 1


def run_another_program(training, hidden):
    ones = anfold.ones(300, 300)
    thread = threading.Thread(target=lambda: training.begun.append((ones @ ones).max().item() == 300))
    thread.start(), thread.join()


DEPARTURES = {
    "another op": lambda training, hidden: hidden.relu(),
    "a read": lambda training, hidden: hidden * hidden.abs().max().item(),
    "an op of PyTorch's": lambda training, hidden: torch.fft.fft(hidden).real / 9,
    "a result that is kept": lambda training, hidden: setattr(training, "kept", hidden),
    "the earlier half is dropped": lambda training, hidden: torch.ones(BATCH, WIDTH),
    **{
        each.__name__: each
        for each in (
            write_a_used_weight,
            share_a_used_weight,
            overlap_the_batch,
            move_a_used_weight,
            run_another_program,
        )
    },
}


@pytest.mark.parametrize("departure", DEPARTURES)
@under_jit
def test_a_call_that_goes_another_way(jit, departure):
    training = Training(jit)
    training.shifted = torch.arange(BATCH + 1) % WORDS
    training.words, training.shifted = training.shifted[1:], training.shifted[:-1]
    for departs in (False, False, True, False, True, True, False):
        yield training.step(DEPARTURES[departure] if departs else None)
        yield [weight.detach() for weight in training.weights]
    assert jit is not anfold.jit or training.begun[2]


def test_a_check_that_fails_ahead_raises_in_its_call_and_loses_nothing():
    (training, _), (_, wanted) = trained(2), trained(3)
    training.words[-1] += WORDS
    with pytest.raises(IndexError):
        training.step()
    assert training.begun[-1]
    training.words[-1] -= WORDS
    training.step()
    assert_same_bits(training.state(), wanted[3:])


def test_a_check_that_the_call_never_reaches_does_not_raise():
    table, index, begun = torch.randn(WIDTH, WIDTH), torch.zeros(BATCH, dtype=torch.int64), []

    @anfold.jit
    def lookup(whole):
        places, square = index + 0, table @ table
        begun.append(await_head())
        return square[places] @ table if whole else square

    lookup(True)
    index += WIDTH
    torch.testing.assert_close(lookup(False), table @ table, rtol=0, atol=1e-3)
    assert begun == [False, True]


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_stops_the_workers_and_frees_their_memory(kind):
    def fail(training, hidden):
        raise kind

    (training, _), (_, wanted) = trained(2), trained(3)
    held = anfold.memory_allocated()
    with pytest.raises(kind):
        training.step(fail)
    assert training.begun[-1] and not background.unfinished
    training.step()
    assert_same_bits(training.state(), wanted[3:])
    assert anfold.memory_allocated() <= held


def test_threads_take_turns_with_the_workers():
    trainings, (_, wanted) = [Training(anfold.jit) for _ in range(3)], trained(12)
    threads = [threading.Thread(target=lambda each=each: [each.step() for _ in range(12)]) for each in trainings]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "await_head", lambda: time.sleep(0.001))  # another thread may have paused this head
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for training in trainings:
        assert_same_bits(training.state(), wanted[12:])


def test_a_fork_in_the_middle():
    code = f"""
import os, sys, warnings
sys.path[:0] = [{os.path.dirname(__file__)!r}, {os.path.dirname(os.path.dirname(__file__))!r}]
from test_head_start import trained
warnings.simplefilter("ignore")

def fork(training, hidden):
    if not (child := os.fork()):
        os._exit(not 0 < abs(hidden.detach().numpy()).max() < 9)
    assert os.waitpid(child, 0)[1] == 0

(training, _), (_, wanted) = trained(2), trained(3)
assert abs(training.step(fork) - wanted[2]) < 1e-5 and training.begun[-1]
"""
    run_python(code, ANFOLD_NUM_THREADS="3")
