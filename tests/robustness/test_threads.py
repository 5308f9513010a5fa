"""Threads, forks, interrupts and the end of the process."""

import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from fuzz.tuning import tuned
from robustness.processes import run_python

import anfold
from anfold import nn
from anfold._core.backends.cpu import program
from anfold._core.backends.cpu.pool import the_pool
from anfold._core.compiler import eager
from anfold._core.differentiation import backward_cache
from anfold._core.ir.layout import Layout
from anfold._core.passes.lowering import donate
from anfold._core.runtime.arrays import meta_of
from anfold.nn import functional

PRELUDE = """
import os, signal, threading, time, warnings
import anfold

warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)

def work(size=200):
    x = anfold.ones(size, size)
    assert (x @ x).sum(0).tolist() == [size * size] * size

def in_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(code):
    return run_python(PRELUDE + textwrap.dedent(code), ANFOLD_NUM_THREADS="3")


def trained_bits(wrap):
    """A loss and gradients that come from every kind of sum, at sizes that threads share."""
    anfold.manual_seed(0)
    convolution, norm, embedding = nn.Conv2d(5, 24, 3, padding=1), nn.BatchNorm2d(24), nn.Embedding(7, 24)
    parameters = [parameter for layer in (convolution, norm, embedding) for parameter in layer.parameters()]

    def step(images, words):
        tokens = norm(convolution(images)).relu().flatten(2).transpose(1, 2) + embedding(words)
        tokens = functional.layer_norm(functional.scaled_dot_product_attention(tokens, tokens, tokens), (24,))
        loss = functional.cross_entropy(tokens.flatten(0, 1), words.flatten()) + tokens.square().mean()
        return loss, *anfold.autograd.grad(loss, parameters)

    results = wrap(step)(anfold.randn(15, 5, 12, 12), anfold.randint(7, (15, 144)))
    return [x.detach().numpy().tobytes() for x in (*results, norm.running_var)]


def test_the_same_bits_with_any_number_of_threads(jit):
    found = []
    for threads in (1, 2, 5):
        eager.clear()
        backward_cache.clear()
        with tuned(threads, small=False):
            found.append(trained_bits(jit))
    assert found[0] == found[1] == found[2]


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_threads_agree_on_the_meta_of_a_new_layout(frequent_switches):
    layouts = [Layout.dense((n, 977)) for n in range(20_000)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda _: [meta_of(anfold.int8, layout) for layout in layouts], range(4)))
    assert all(len(set(metas)) == 1 for metas in zip(*found))


def test_python_threads_compile_and_run_side_by_side(jit, frequent_switches):
    @jit
    def gradient(x):
        return anfold.grad(lambda x: (x @ x).sum())(x)

    def work(number):
        return {gradient(anfold.full((size, size), number + 1.0)).mean().item() / size for size in [150, 9, 151] * 10}

    with tuned(3, small=False), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{2}, {4}, {6}, {8}]


def test_a_child_gets_workers_of_its_own():
    run("""
        def work_and_fork():
            work(), work(201), in_child(work)
            assert threading.active_count() == 3

        work(), in_child(work_and_fork), work()
    """)


def test_fork_while_another_thread_starts_up_compiles_and_computes():
    run("""
        def busy():
            for size in range(190, 230):
                work(size), anfold.ones(size, 3).double().exp().amax(size % 2)

        thread = threading.Thread(target=busy)
        thread.start()
        while thread.is_alive():
            in_child(work)
    """)


def test_exit_while_workers_and_a_daemon_thread_compute():
    run("""
        started = threading.Event()

        def forever():
            while True:
                work(600), started.set()

        threading.Thread(target=forever, daemon=True).start()
        started.wait()
    """)


def test_a_child_forked_during_another_thread_s_compilation_collects_cycles():
    run("""
        import gc
        from anfold._core.support.collector import collector_paused

        paused, done = threading.Event(), threading.Event()
        threading.Thread(target=collector_paused()(lambda: (paused.set(), done.wait())), daemon=True).start()
        paused.wait()
        assert not gc.isenabled()
        in_child(lambda: os._exit(not gc.isenabled()))
    """)


def test_threads_with_small_stacks():
    run("""
        def deep():
            x = anfold.ones(300, 600, dtype=anfold.float64)
            assert (x.T @ x).amax().item() == 300 and x.softmax(1).sum().round().item() == 300

        threading.stack_size(128 * 1024)
        thread = threading.Thread(target=deep)
        thread.start(), thread.join()
    """)


def test_an_interrupt_leaves_each_write_whole_or_not_made():
    run("""
        first, second, x = anfold.zeros(300, 300), anfold.zeros(()), anfold.ones(300, 300)
        step = anfold.jit(lambda: (first.add_(x @ x), second.add_(300)))
        step()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for number in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + number * 0.00003)
                while True:
                    step()
            except KeyboardInterrupt:
                assert first.amin().item() == first.amax().item() and anfold.is_grad_enabled()
                assert first.amin().item() - second.item() in (0, 300)
                second.copy_(first.amin())
    """)


@pytest.mark.parametrize("early", [4, 200], ids=["small state", "large state"])
def test_ctrl_c_stops_a_long_program_until_it_writes_and_loses_nothing(early, monkeypatch):
    for module in (program, donate):
        monkeypatch.setattr(module, "PAUSE_COST", 200_000)
    first, last, x = anfold.zeros(early, 200), anfold.zeros(()), anfold.eye(200)

    @anfold.jit
    def step():
        y = x * (first.add_(1) @ x).mean()
        for _ in range(8):
            y = (x @ y).T
        last.add_(y.sum())

    step()
    pool, native_calls = the_pool(), []

    def run_then_interrupt(*arguments, run=pool.resume):
        native_calls.append(run(*arguments))
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool, "resume", run_then_interrupt)
        step()
    assert len(native_calls) == 1
    assert (first.mean().item(), last.item()) == (2, 600)


def test_no_interrupt_is_lost_in_eager_mode():
    run("""
        x = anfold.ones(3, requires_grad=True)
        (x * x).sum().backward(), (x * x).sum().backward(), x.sum().item()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for number in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + number * 0.000001)
                while True:
                    (x * x).sum().backward(), x.sum().item()
            except KeyboardInterrupt:
                pass
            assert anfold.is_grad_enabled()
    """)


def test_a_thread_compiles_after_the_main_one_has_ended(tmp_path):
    code = """
        import threading

        def late():
            threading.main_thread().join()
            import anfold

            x = anfold.ones(3, 5)
            print(anfold.jit(lambda: (x @ x.T).softmax(0).sum())().round().item())

        threading.Thread(target=late).start()
    """
    assert run_python(code, ANFOLD_CACHE_DIR=str(tmp_path), ANFOLD_NUM_THREADS="2") == "3.0\n"


@pytest.mark.parametrize("imports", ["torch, anfold", "anfold, torch"])
def test_workers_keep_all_cores_when_openmp_binds_the_main_thread(imports):
    code = f"""
        import os, threading
        cores = os.sched_getaffinity(0)
        import {imports}

        x = anfold.ones(400, 400)
        (x @ x).sum().item()
        workers = [each for each in threading.enumerate() if each.name.startswith("anfold")]
        assert workers and all(os.sched_getaffinity(each.native_id) == cores for each in workers)
        assert anfold._core.support.cores.allowed_cores() == cores
    """
    run_python(code, OMP_PROC_BIND="close", OMP_NUM_THREADS="2", ANFOLD_NUM_THREADS="2")
