"""Ctrl-C at any point of a jitted call, and a fork in the middle of another thread's."""

import gc
import itertools
import signal
import sys

import pytest
from robustness.test_threads import run

import anfold as af
from anfold import nn
from anfold._core.support.interrupts import InterruptsHeld


class Training:
    """Each step adds one to each of `counts`, which are kinds of state that a call writes in different ways."""

    def __init__(self):
        self.first, self.second = nn.Parameter(af.zeros(())), nn.Parameter(af.zeros(()))
        self.adam, self.sgd = af.optim.Adam([self.first]), af.optim.SGD([self.second], 1.0)
        self.ring, self.argument = af.zeros(2), af.zeros(())
        self.jitted = af.jit(self.step)

    def step(self, argument):
        self.adam.zero_grad(), self.sgd.zero_grad()
        (self.first - self.second).backward()
        self.adam.step(), self.sgd.step()
        self.ring[1] = argument.add_(1)

    def __call__(self):
        self.jitted(self.argument)

    def counts(self):
        tensors = self.second, self.ring[1], self.argument, self.adam.state.get(self.first, {}).get("step", 0)
        return {float(af.as_tensor(each).detach()) for each in tensors}


def interrupted(function, event):
    """Call `function` with Ctrl-C arriving as the Python call of this number begins, and say whether it came."""
    numbers = itertools.count()

    def trace(frame, *_):
        if next(numbers) == event:
            sys.settrace(None)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(numbers) <= event, "the interrupt was lost"
    return False


@pytest.fixture
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("warm", "stride"), [(True, 1), (False, 251)])
def test_a_call_happens_whole_or_not_at_all(default_handler, warm, stride):
    Training()()
    training, outcomes = Training(), set()
    training()
    for event in itertools.count(0, stride):
        training = training if warm else Training()
        (before,) = training.counts()
        came = interrupted(training, event)
        (after,) = training.counts()
        outcomes.add(after - before)
        assert af.is_grad_enabled() and gc.isenabled() and not af.compiler.is_compiling()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not came:
            break
    training()
    assert outcomes == {0, 1} and training.counts() == {after + 1}


def test_a_hold_whose_end_was_skipped_swallows_nothing(default_handler):
    (lambda: InterruptsHeld().__enter__())()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_call_that_would_never_end_is_stopped():
    run("""
        x = anfold.ones(())
        for body in (lambda: None, lambda: x + 1, lambda: x.shape, threading.Event().wait):
            def endless():
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    body()

            signal.signal(signal.SIGINT, signal.default_int_handler), signal.alarm(60)
            try:
                anfold.jit(endless)()
            except KeyboardInterrupt:
                work(3)
    """)


def test_a_child_drops_the_writes_of_another_threads_call():
    run("""
        inside, forked = threading.Event(), threading.Event()
        model = anfold.nn.Module()
        model.weight, model.calls = anfold.nn.Parameter(anfold.zeros(())), anfold.zeros(())
        optimizer, parent = anfold.optim.SGD(model.parameters(), lr=1.0), os.getpid()

        def closure():
            model.calls += 1
            model.weight.backward()
            if os.getpid() == parent:
                inside.set(), forked.wait()

        step = anfold.jit(lambda: (optimizer.zero_grad(), optimizer.step(closure)))

        def in_the_child():
            assert model.calls.item() == 0
            step(), step()
            assert (model.weight.item(), model.calls.item()) == (-2, 2)

        thread = threading.Thread(target=step)
        thread.start(), inside.wait()
        try:
            in_child(in_the_child)
        finally:
            forked.set(), thread.join()
        assert (model.weight.item(), model.calls.item()) == (-1, 1)
    """)


def test_a_child_calls_what_another_thread_was_running():
    run("""
        x, done = anfold.ones(300, 300), threading.Event()
        product = anfold.jit(lambda: (x @ x).amax())

        def check():
            assert product().item() == 300

        def busy():
            while not done.is_set():
                check()

        threading.Thread(target=busy, daemon=True).start()
        for _ in range(10):
            in_child(check)
        done.set()
    """)


def test_workers_that_are_forked_inside_see_what_was_pending():
    run("""
        from anfold.utils.data import DataLoader, TensorDataset

        @anfold.jit
        def total(x):
            return sum(batch.sum() for batch, in DataLoader(TensorDataset(x.mul_(2) + 1), 2, num_workers=2))

        x = anfold.arange(4.0)
        assert [total(x).item() for _ in range(2)] == [16, 28]
    """)


def test_a_check_that_fails_at_a_fork_is_not_lost():
    run("""
        count = anfold.zeros(2)
        f = anfold.jit(lambda i: (count.add_(count[i]), in_child(lambda: None), count.add_(1).tolist()))
        try:
            f(anfold.tensor([5]))
        except IndexError:
            assert count.tolist() == [0, 0]
        else:
            raise AssertionError("no error")
    """)
