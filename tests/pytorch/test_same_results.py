"""Ordinary programs must give the same results with the one line as without it.

Most run twice from one seed, plainly and then compiled.
"""

import contextlib
import copy
import functools
import gc
import inspect
import io
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import anfold

LIBRARIES = pytest.mark.parametrize("lib", [torch, anfold], ids=["torch", "anfold"])


def plain(function):
    return function


def backend(function):
    torch.compiler.reset()
    return torch.compile(function, backend="anfold")


def values(x):
    if isinstance(x, torch.Tensor | anfold.Tensor):
        return torch.tensor(x.tolist(), dtype=torch.float64)
    if isinstance(x, dict):
        return {key: values(each) for key, each in x.items()}
    return [values(each) for each in x] if isinstance(x, list | tuple) else x


def as_without_jit(program):
    """`program(jit, ...)` must give the same with `anfold.jit` as with no jit, where it must not raise."""

    def test(**arguments):
        results = []
        for jit in (plain, anfold.jit):
            torch.manual_seed(0)
            anfold.manual_seed(0)
            results.append(values(program(jit, **arguments)))
        torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)

    functools.update_wrapper(test, program)
    del test.__wrapped__
    test.__signature__ = inspect.Signature(list(inspect.signature(program).parameters.values())[1:])
    return test


def in_a_process(source):
    """For programs that may spoil their process. They print what is compared."""
    outputs = []
    for jit in ("lambda f: f", "anfold.jit"):
        script = f"import anfold\njit = {jit}\n{textwrap.dedent(source)}"
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr[-1500:]
        outputs.append(done.stdout)
    assert outputs[1] == outputs[0]


def output_of(source, python=sys.executable, **variables):
    done = subprocess.run(
        [python, "-c", source], env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    return done.stdout.strip() or done.stderr[-300:]


def gradients(*modules):
    return [p.grad for module in modules for p in module.parameters()]


def perceptron():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))


# Random numbers: one state of a generator gives one value, whoever computes


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout, transposed": lambda x: F.dropout(x.transpose(1, 3), 0.3),
    "channels": lambda x: F.dropout2d(x, 0.3),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
    "noise": lambda x: x + torch.randn_like(x) * torch.rand(2, 1, 1, 1),
    "shuffle": lambda x: x.flatten()[torch.randperm(x.numel())],
    "choice": lambda x: torch.multinomial(x.flatten(1).softmax(1), 1),
    "coin": lambda x: torch.bernoulli(x.sigmoid()),
}


@pytest.mark.parametrize("draw", DRAWS)
@as_without_jit
def test_a_draw_has_pytorchs_values(jit, draw):
    function, x = jit(DRAWS[draw]), torch.randn(2, 3, 4, 8)
    return function(x), function(x), torch.rand(3)


@as_without_jit
def test_a_seeded_projection_is_the_same_inside_and_outside(jit):
    return jit(lambda x: x @ torch.randn(3, 5, generator=torch.Generator().manual_seed(7)))(torch.eye(3))


@as_without_jit
def test_a_pass_that_a_hook_repeats_gets_the_same_mask(jit):
    """As losses do that cache gradients to fit a large batch. At weights of one, the result is its own gradient."""
    w = torch.ones(200, requires_grad=True)

    @jit
    def step():
        state = torch.get_rng_state()
        with torch.no_grad():
            y = F.dropout(w, 0.5)

        def again(_):
            with torch.random.fork_rng(), torch.enable_grad():
                torch.set_rng_state(state)
                F.dropout(w, 0.5).sum().backward()

        loss = y.detach().requires_grad_().sum()
        loss.register_hook(again)
        loss.backward()
        return y

    return step() - w.grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_backend_recomputes_a_checkpoint_with_the_same_mask(reentrant):
    w = torch.ones(200, requires_grad=True)
    y = backend(lambda w: checkpoint(lambda v: F.dropout(v * 1, 0.5), w, use_reentrant=reentrant))(w)
    y.sum().backward()
    assert torch.equal(y, w.grad)


def test_the_backend_checkpoints_batch_norm():
    block, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    wanted = torch.autograd.grad(block(x).sin().sum(), block[0].weight)[0]
    backend(lambda x: checkpoint(block, x, use_reentrant=False))(x).sin().sum().backward()
    torch.testing.assert_close(block[0].weight.grad, wanted, rtol=1e-3, atol=1e-4)


def test_another_threads_draws_are_not_rewound():
    """In a process of its own, since only the first call of each kind is tried out."""
    in_a_process("""
        import threading, torch

        drawn, ended, x = [], threading.Event(), torch.ones(300, 300)

        def draw():
            while not ended.is_set():
                drawn.append(torch.randint(2**62, ()).item())

        thread = threading.Thread(target=draw)
        thread.start()
        jit(lambda: (x @ x).tanh().exp().cumsum(0).softmax(0).erf().log1p())()
        ended.set()
        thread.join()
        print("repeated:", len(drawn) - len(set(drawn)))
    """)


# Views keep their base and their place in the history


@as_without_jit
def test_filling_an_empty_tensor_by_chained_indexing_keeps_the_gradient(jit):
    cell, head = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(x):
        out = torch.empty(2, 2, 3)
        for b in range(2):
            for t in range(2):
                out[b][t] = cell(x[b, t])
        return head(out)

    jit(forward)(torch.randn(2, 2, 3)).sum().backward()
    assert cell.weight.grad is not None
    return gradients(cell, head)


@pytest.mark.parametrize(
    "write",
    [
        lambda out, y: out[0].copy_(y),
        lambda out, y: out.diagonal().add_(y),
        lambda out, y: out.view(-1).index_add_(0, torch.arange(2), y),
    ],
    ids=["copy_", "diagonal", "index_add_"],
)
@as_without_jit
def test_a_write_through_a_view_of_a_given_tensor_keeps_the_gradient(jit, write):
    w, out = torch.randn(2, requires_grad=True), torch.zeros(2, 2)

    @jit
    def step():
        write(out, w * 2)
        (out.square().sum() + w.sum()).backward()

    step()
    return w.grad


@pytest.mark.parametrize("how", ["retain_grad", "hook"])
@as_without_jit
def test_a_returned_view_gets_the_gradient_of_what_was_computed_from_it(jit, how):
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)

    @jit
    def forward(x):
        first_token = body(x)[:, 0]
        return first_token, head(first_token).sum()

    features, score = forward(torch.randn(2, 3, 4))
    features.retain_grad() if how == "retain_grad" else features.register_hook(lambda g: -g)
    score.backward()
    return features.grad if how == "retain_grad" else gradients(body)


# PyTorch's engine sees the history that it would have made itself


@as_without_jit
def test_independent_losses_each_have_their_own_backward(jit):
    actor, critic = perceptron(), perceptron()
    first, second = jit(lambda x: (actor(x).mean(), critic(x).mean()))(torch.randn(4, 3))
    first.backward()
    second.backward()
    return gradients(actor, critic)


@as_without_jit
def test_the_usual_gan_step_works_with_a_gradient_hook(jit):
    generator, critic = nn.Linear(3, 3), perceptron()
    critic[0].weight.register_hook(lambda g: g)
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)

    @jit
    def step(x, z):
        fake = generator(z)
        (critic(x).mean() - critic(fake.detach()).mean()).backward()
        optimizer.step()
        critic(fake).mean().backward()

    step(torch.randn(4, 3), torch.randn(4, 3))
    return gradients(generator, critic)


@as_without_jit
def test_a_module_that_is_frozen_after_its_use_keeps_that_gradient(jit):
    generator, critic = nn.Linear(3, 3), nn.Linear(3, 1)

    @jit
    def step(x):
        real = critic(x).sum()
        critic.requires_grad_(False)
        spectral = torch.fft.rfft(critic(generator(x)), dim=0).abs().sum()
        critic.requires_grad_(True)
        (real + spectral).backward()

    step(torch.randn(2, 3))
    return gradients(critic)


@as_without_jit
def test_a_part_that_saves_nothing_goes_backward_twice(jit):
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))

    @jit
    def step():
        both = torch.cat([a, b])
        print(both, file=io.StringIO())
        for place in range(4):
            (both[place] * place).backward()

    step()
    return a.grad, b.grad


@pytest.mark.parametrize("through_data", [True, False], ids=["silent", "raises"])
@pytest.mark.parametrize(
    "op",
    [
        lambda x, w: torch.empty_like(x).copy_(x) * w,
        lambda x, w: x.t().contiguous() @ w,
        lambda x, w: x.flip(0) * w,
        lambda x, w: F.cross_entropy(x, torch.arange(4)) + w.sum(),
    ],
    ids=["copy_", "contiguous", "flip", "cross_entropy"],
)
@as_without_jit
def test_an_input_that_pytorch_has_not_saved_may_be_written_before_backward(jit, op, through_data):
    a, w = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    x = a * 1
    y = jit(op)(x, w)
    (x.data if through_data else x).mul_(2)
    y.sum().backward()
    return a.grad, w.grad


@as_without_jit
def test_a_kept_metric_does_not_keep_the_activations_after_backward(jit):
    model, x, history = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)), torch.randn(2048, 64), []

    @jit
    def forward():
        loss = model(x).square().mean()
        return loss, loss.sqrt()

    gc.collect()
    before = anfold.memory_allocated()
    for _ in range(20):
        loss, rmse = forward()
        loss.backward()
        history.append(rmse)
    gc.collect()
    return (anfold.memory_allocated() - before) >> 20  # MiB


@as_without_jit
def test_a_write_through_data_after_a_read_spoils_no_backward(jit):
    w, x = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)

    @jit
    def step():
        raw, loss = w.data, (w * x).sum()
        print(loss, file=io.StringIO())
        raw.clamp_(-9, 9)
        loss.backward()

    step()
    return w.grad


@as_without_jit
def test_a_gradient_penalty_through_an_absolute_value(jit):
    critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(2, 3, requires_grad=True)
    (slope,) = torch.autograd.grad(F.l1_loss(jit(critic)(x), torch.zeros(2, 1)), x, create_graph=True)
    slope.square().sum().backward()
    return critic[0].weight.grad


@as_without_jit
def test_backward_with_a_generator_of_inputs(jit):
    layer = nn.Linear(2, 1)
    jit(lambda: layer(torch.ones(1, 2)).sum().backward(inputs=layer.parameters()))()
    return layer.weight.grad


@as_without_jit
def test_the_tensor_constructor_takes_a_result_with_a_gradient(jit):
    w = torch.randn(3, requires_grad=True)
    jit(lambda: torch.Tensor(w * 2).sum().backward())()
    return w.grad


@as_without_jit
def test_cond_gives_gradients_to_what_its_branches_close_over(jit):
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)

    def step():
        y = torch.cond(x.sum() > -100, lambda x: layer(x), lambda x: layer(x) * 2, (x,))
        (y.sum() + layer.bias.sum()).backward()

    jit(step)()
    return layer.bias.grad


def test_the_backend_takes_a_backward_inside():
    w = torch.ones(3, requires_grad=True)
    backend(lambda: (w * w).sum().backward())()
    assert w.grad.tolist() == [2, 2, 2]


# An exception undoes nothing


@LIBRARIES
@as_without_jit
def test_an_epoch_that_ends_by_stop_iteration_keeps_its_training(jit, lib):
    model, batches = lib.nn.Linear(3, 1), iter(list(lib.randn(3, 4, 3)))
    optimizer = lib.optim.SGD(model.parameters(), 0.1)

    @jit
    def epoch():
        while True:
            x = next(batches)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    with pytest.raises(StopIteration):
        epoch()
    return model.weight


@LIBRARIES
@as_without_jit
def test_an_error_that_is_caught_at_a_read_does_not_undo_the_update(jit, lib):
    model = lib.nn.Linear(3, 1)
    optimizer = lib.optim.SGD(model.parameters(), 0.5)

    @jit
    def step(x, covariance):
        model(x).sum().backward()
        optimizer.step()
        try:
            return lib.linalg.cholesky(covariance).sum().item()
        except RuntimeError:
            return 0.0

    step(lib.randn(4, 3), -lib.eye(2))  # returns normally
    return model.weight


@LIBRARIES
@as_without_jit
def test_a_skipped_batch_does_not_lose_the_gradients_of_earlier_calls(jit, lib):
    model = lib.nn.Embedding(4, 2)
    optimizer = lib.optim.SGD(model.parameters(), 0.1)

    @jit
    def step(ids, last):
        model(ids).square().sum().backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()

    for index, last in ((1, False), (9, True), (2, True)):
        with contextlib.suppress(IndexError):
            step(lib.tensor([index]), last)
    return model.weight


@as_without_jit
def test_state_that_is_rebound_survives_a_skipped_batch(jit):
    model, state = nn.Embedding(4, 2), {"velocity": torch.zeros(4, 2)}

    @jit
    def step(ids):
        model.zero_grad()
        model(ids).square().sum().backward()
        with torch.no_grad():
            state["velocity"] = 0.9 * state["velocity"] + model.weight.grad
            model.weight.sub_(state["velocity"], alpha=0.1)

    for index in (1, 9, 2):
        with contextlib.suppress(IndexError):
            step(torch.tensor([index]))
    return model.weight


@as_without_jit
def test_a_failed_factorisation_reaches_its_handler(jit):
    @jit
    def factor(k):
        try:
            return torch.linalg.cholesky(k * 1)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(k + 3 * torch.eye(2))

    return factor(-torch.eye(2))


def test_a_signal_handler_that_reads_a_weight_does_not_spoil_later_steps():
    in_a_process("""
        import random, signal, time

        anfold.manual_seed(0)
        nn = anfold.nn
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer, x, failed = anfold.optim.Adam(model.parameters(), 1e-2), anfold.randn(16, 8), 0

        @jit
        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        step(), step()
        start = time.perf_counter()
        step()
        length = time.perf_counter() - start
        signal.signal(signal.SIGALRM, lambda *_: model[0].weight.detach().norm().item())
        for _ in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, length))
                step()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except Exception:
                failed += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        print("failed steps:", failed)
    """)


def test_jit_still_compiles_after_a_ctrl_c():
    """Real signals hit this about once in 1,600. Here one comes at each `contextlib` exit of a call in turn."""
    in_a_process("""
        import gc, itertools, sys, torch

        function = jit(lambda x: (x + 1, torch.compiler.is_compiling()))
        compiled = function(torch.ones(2))[1]
        for target in range(4):
            count = itertools.count()

            def interrupt(frame, event, _):
                code = frame.f_code
                if code.co_qualname == "_GeneratorContextManager.__exit__" and next(count) == target:
                    raise KeyboardInterrupt

            try:
                sys.settrace(interrupt)
                function(torch.ones(2))
            except KeyboardInterrupt:
                pass
            sys.settrace(None)
            gc.collect()
            print(function(torch.ones(2))[1] == compiled)
    """)


# Others use PyTorch's memory too


@as_without_jit
def test_a_batch_may_move_to_shared_memory_between_forward_and_backward(jit):
    model, x = nn.Linear(64, 8), torch.randn(32, 64)
    loss = jit(model)(x).square().mean()
    x.share_memory_()  # as `multiprocessing.Queue.put(x)` does
    later = [torch.full((32, 64), 7.0) for _ in range(16)]
    loss.backward()
    del later
    return gradients(model)


@as_without_jit
def test_set_of_a_tensor_that_was_used(jit):
    tensor, other = torch.ones(3), torch.full((3,), 7.0)
    old_memory = tensor.detach()  # without this, the program reads freed memory

    def step():
        before = tensor * 2
        tensor.set_(other)
        return before, tensor * 2

    return jit(step)(), old_memory


@as_without_jit
def test_a_write_through_a_storage(jit):
    tensor = torch.ones(3)
    storage = tensor.untyped_storage()
    return jit(lambda: (tensor * 2, storage.fill_(0))[0])()


@as_without_jit
def test_another_thread_saves_the_weights_that_the_step_has_written(jit):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    @jit
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: copy.deepcopy(model.state_dict())).result()

    return dict(step(torch.randn(4, 3)))


@as_without_jit
def test_a_clone_of_shared_memory_is_taken_before_a_worker_writes_again(jit):
    observations, (go, tell), (wait, done) = torch.zeros(3).share_memory_(), os.pipe(), os.pipe()
    if not (worker := os.fork()):
        try:
            os.read(go, 1)
            observations.numpy()[:] += 5
            os.write(done, b"x")
        finally:
            os._exit(0)

    @jit
    def act():
        old = observations.clone()
        os.write(tell, b"x")  # `envs.step()`
        os.read(wait, 1)
        return old, observations.clone()

    result = act()
    os.waitpid(worker, 0)
    return result


@pytest.mark.parametrize("share", [anfold.from_dlpack, np.from_dlpack], ids=["anfold", "numpy"])
@as_without_jit
def test_a_write_is_seen_through_dlpack(jit, share):
    x = torch.ones(3)
    other = share(x)

    @jit
    def function():
        x.add_(1)
        return float(other.sum())

    return function()


def test_indexing_a_mapped_dataset_does_not_allocate_its_size():
    in_a_process("""
        import tempfile, numpy as np, torch

        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10

        jit(lambda x: x[torch.arange(2)].sum())(torch.ones(3))
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(512 << 20)
            data = torch.from_numpy(np.memmap(file.name, np.float32, "r+").reshape(-1, 256))
            before = peak()
            jit(lambda rows: data[rows].sum())(torch.arange(8))
            print("grew by more than 128 MiB:", peak() - before > 128)
    """)


# Optimisers' entry points


@as_without_jit
def test_fused_sgd_updates_each_parameter_once(jit):
    parameters = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(()))]
    for each in parameters:
        each.grad = torch.ones_like(each)
    jit(torch.optim.SGD(parameters, lr=torch.tensor([0.25]), fused=True).step)()
    return parameters


@as_without_jit
def test_foreach_uses_scalars_as_they_were_last_written(jit):
    tensors, scalars = [torch.ones(2)], torch.ones(1)

    @jit
    def update():
        scalars.mul_(3)
        torch._foreach_addcmul_(tensors, tensors, tensors, scalars)

    update()
    return tensors


@as_without_jit
def test_foreach_with_keywords(jit):
    return jit(lambda: torch._foreach_mul([torch.ones(3)], scalar=2.0))()


# The process and its modules


@as_without_jit
def test_a_users_patch_of_pytorch_survives_a_jitted_call(jit):
    jit(lambda x: x + 1)(torch.ones(1))
    original, encoder = (
        nn.TransformerEncoder.forward,
        nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0.0), 1, enable_nested_tensor=False),
    )
    nn.TransformerEncoder.forward = lambda self, x: original(self, x) * 0
    try:
        jit(lambda x: x + 1)(torch.ones(1))
        return encoder(torch.randn(2, 1, 4))
    finally:
        nn.TransformerEncoder.forward = original


@LIBRARIES
@as_without_jit
def test_a_slice_of_a_jitted_sequential_can_be_called(jit, lib):
    return jit(lib.nn.Sequential(lib.nn.Linear(3, 3), lib.nn.Tanh(), lib.nn.Linear(3, 2)))[:2](lib.ones(3))


@LIBRARIES
@as_without_jit
def test_a_jitted_module_can_be_parametrised(jit, lib):
    module = jit(lib.nn.Linear(3, 3))
    lib.nn.utils.parametrizations.weight_norm(module)
    return module(lib.ones(3))


@pytest.mark.parametrize("library", ["torch", "anfold"])
def test_a_thread_that_outlives_the_main_one(library, tmp_path):
    source = f"""
import threading, anfold, {library} as lib
def train():
    threading.main_thread().join()
    x = lib.ones(4, 8)
    print(anfold.jit(lambda: (x @ x.T).softmax(-1).sum())().item())
threading.Thread(target=train).start()
"""
    assert output_of(source, ANFOLD_CACHE_DIR=str(tmp_path), ANFOLD_NUM_THREADS="2") == "4.0"


def test_workers_are_not_confined_by_openmp_binding():
    source = """
import os, threading, torch, anfold
x = torch.ones(512, 512)
anfold.jit(lambda: x @ x)()
print(len(set().union(*[os.sched_getaffinity(each.native_id) for each in threading.enumerate()])) > 1)
"""
    assert output_of(source, OMP_PROC_BIND="close", OMP_NUM_THREADS="2") == "True"
