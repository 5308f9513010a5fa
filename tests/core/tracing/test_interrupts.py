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
        self.adam, self.sgd = af.optim.Adam([self.first]), af.optim.SGD([self.second, self.first], 1.0)
        self.ring, self.argument = af.zeros(2), af.zeros(())
        self.jitted = af.jit(self.step)

    def step(self, argument):
        self.adam.zero_grad(), self.sgd.zero_grad()
        (-self.first - self.second).backward()
        self.sgd.step(), self.adam.step()
        self.ring[1].add_(argument.add_(1).sign())

    def __call__(self):
        self.jitted(self.argument)

    def counts(self):
        """In the order in which a step writes them. The first two are one update."""
        steps = float(self.adam.state.get(self.first, {}).get("step", 0))
        first = self.first.item() - steps * self.adam.defaults["lr"]
        return [self.second.item(), round(first), steps, self.argument.item(), self.ring[1].item()]


def interrupted(function, event, number=signal.SIGINT):
    """Call `function` with a signal arriving as the Python call of this number begins, and say whether it came."""
    numbers = itertools.count()

    def trace(frame, *_):
        if next(numbers) == event:
            sys.settrace(None)
            signal.getsignal(number)(number, frame)

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    came = next(numbers) > event
    assert not (came and number == signal.SIGINT), "the interrupt was lost"
    return came


@pytest.fixture
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("warm", "stride"), [(True, 1), (False, 251)])
def test_ctrl_c_leaves_the_writes_up_to_some_op_and_no_half_of_an_update(default_handler, warm, stride):
    Training()()
    training, outcomes = Training(), set()
    training()
    for event in itertools.count(0, stride):
        training = training if warm else Training()
        before = training.counts()
        came = interrupted(training, event)
        after = training.counts()
        outcomes.add(tuple(new - old for new, old in zip(after, before)))
        gc.collect(0)
        assert af.is_grad_enabled() and gc.isenabled() and not af.compiler.is_compiling()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not came:
            break
    training()
    possible = {(1,) * done + (0,) * (5 - done) for done in (0, 2, 3, 4, 5)}
    assert outcomes == possible if warm else outcomes <= possible
    assert training.counts() == [count + 1 for count in after]


def test_a_handler_may_read_a_weight_at_any_point_of_a_step():
    training, seen = Training(), []
    training()
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(training.counts()))
    try:
        for event in itertools.count():
            came = interrupted(training, event, signal.SIGUSR1)
            assert training.counts() == [event + 2] * 5
            if not came:
                break
            (counts,) = seen
            assert counts[0] == counts[1] and counts == sorted(counts, reverse=True) and counts[-1] > event
            seen.clear()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handler_may_compute_whenever_a_real_signal_comes():
    run("""
        import random

        weight, x = anfold.nn.Parameter(anfold.zeros(4)), anfold.ones(4)
        optimizer, seen = anfold.optim.SGD([weight], 1.0), []
        step = anfold.jit(lambda: (optimizer.zero_grad(), (weight * -x).sum().backward(), optimizer.step()))
        signal.signal(signal.SIGALRM, lambda *_: seen.append((weight.detach() * 2).mean().item() / 2))
        for done in range(3000):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
            step()
            while not seen:
                pass
            assert seen.pop() in (done, done + 1) and weight.tolist() == [done + 1] * 4
    """)


def test_a_mode_whose_end_ctrl_c_has_skipped_does_not_come_back():
    function = af.jit(lambda x: af.vmap(lambda row: row[1:].sin().sum())(x.cos()) + x[0].softmax(0).sum())
    x = af.ones(2, 2, requires_grad=True)
    wanted = function(x).tolist()
    for event in itertools.count():
        exits = itertools.count()

        def trace(frame, *_, event=event, exits=exits):
            if frame.f_code.co_qualname == "_GeneratorContextManager.__exit__" and next(exits) == event:
                raise KeyboardInterrupt

        try:
            sys.settrace(trace)
            function(x)
            break
        except KeyboardInterrupt:  # whose traceback keeps the unfinished generators alive until here
            pass
        finally:
            sys.settrace(None)
        gc.collect()
        assert af.is_grad_enabled() and not af.compiler.is_compiling() and function(x).tolist() == wanted
    assert event > 1


def test_a_hold_whose_end_was_skipped_swallows_nothing(default_handler):
    (lambda: InterruptsHeld().__enter__())()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_call_that_would_never_end_is_stopped():
    run("""
        x = anfold.ones(())
        for body in (lambda: None, lambda: x + 1, lambda: x.add_(x), lambda: x.shape, threading.Event().wait):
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


def test_a_child_sees_the_writes_so_far_of_another_threads_call():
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
            assert model.calls.item() == 1
            step(), step()
            assert (model.weight.item(), model.calls.item()) == (-2, 3)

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
        f = anfold.jit(lambda i: (count.add_(count[i + 1]), in_child(lambda: None), count.add_(1).tolist()))
        try:
            f(anfold.tensor([5]))
        except IndexError:
            assert count.tolist() == [0, 0]
        else:
            raise AssertionError("no error")
    """)
