"""What a repeated call asks of the driver and of the host, however many buffers it has and wherever they are."""

import contextlib

import pytest

import anfold
from anfold import nn
from anfold._core.backends.cuda import memory, program, staging


def far_behind(gpu):
    return gpu.driver.held_back() if gpu else contextlib.nullcontext()


def training(layers, device="cuda"):
    anfold.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), *[nn.Linear(4, 4) for _ in range(layers)]).to(device)
    optimizer = anfold.optim.AdamW(model.parameters())

    @anfold.jit
    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
        return loss.detach()

    return model, step


def test_a_step_makes_a_few_calls_of_the_driver_and_never_waits(simulator):
    (model, step), (twin, plain), calls = training(6), training(6, "cpu"), simulator.driver.calls
    batches = [anfold.tensor([n % 9, 2, 3]) for n in range(12)]
    on_gpu = [batch.cuda() for batch in batches]
    with simulator.driver.held_back():
        losses = [step(batch) for batch in on_gpu[:8]]
        assert not calls["cuStreamSynchronize"]
        calls.clear()
        losses += [step(batch) for batch in on_gpu[8:]]
        assert calls["cuGraphLaunch"] == calls["cuMemcpyHtoDAsync"] == 4 and calls.total() <= 4 * 4
    anfold.testing.assert_close(anfold.stack(losses).cpu(), anfold.stack([plain(batch) for batch in batches]))
    anfold.testing.assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_a_failure_stops_the_calls_queued_after_it(gpu):
    total, product = anfold.zeros(2, 2, device="cuda"), anfold.zeros(2, 2, device="cuda")
    count, table = anfold.zeros((), dtype=anfold.int64, device="cuda"), anfold.ones(3, 2, device="cuda")
    good, bad = anfold.tensor([0, 1], device="cuda"), anfold.tensor([0, 7], device="cuda")
    look_up = anfold.jit(lambda index: total.add_(table[index]))
    unchecked = anfold.jit(lambda: (count.add_(1), product.copy_(table[:2] @ (product + 1))))
    for _ in range(2):
        look_up(good), unchecked()
    with pytest.raises(IndexError, match="index 7"), far_behind(gpu):
        look_up(bad), unchecked(), look_up(good)
        anfold.cuda.synchronize()
    assert (total.tolist(), count.item(), product.tolist()) == ([[2, 2]] * 2, 2, [[6, 6]] * 2)
    look_up(good), unchecked()
    assert (total.tolist(), count.item(), product.tolist()) == ([[3, 3]] * 2, 3, [[14, 14]] * 2)


def test_a_failure_is_raised_by_a_later_call(gpu):
    total, table = anfold.zeros(1, device="cuda"), anfold.ones(3, device="cuda")
    step = anfold.jit(lambda index: total.add_(table[index]))
    good, bad, done = anfold.tensor([0], device="cuda"), anfold.tensor([7], device="cuda"), anfold.cuda.Event()
    step(bad)
    done.record()
    done.synchronize()
    with pytest.raises(IndexError, match=r"(?s)index 7 .*test_queueing.py"):
        step(good)
    assert step(good).item() == 1


def test_a_failed_call_leaves_alone_a_tensor_that_it_cannot_write_in_place(gpu):
    row, table = anfold.ones(2, device="cuda"), anfold.ones(3, 2, device="cuda")
    x = row.expand(2, 2).clone()
    with pytest.raises(IndexError):
        anfold.jit(lambda index: x.add_(table[index]))(anfold.tensor([0, 7], device="cuda"))
        anfold.cuda.synchronize()
    assert x.tolist() == [[1, 1]] * 2


def test_what_the_host_sends_may_change_at_once(gpu, monkeypatch):
    monkeypatch.setattr(memory, "LEAST_PAGE_BYTES", 1024)
    monkeypatch.setattr(memory, "MOST_LOCKED_BYTES", 8192)
    anfold.ones(1).cuda()
    anfold.cuda.empty_cache()
    step, host = anfold.jit(lambda x, scale: (x.cuda() * scale, x.cuda())), anfold.zeros(700)
    with far_behind(gpu):
        results = [step(host[: 700 if n > 20 else 5].fill_(n), n + 0.5) for n in range(40)]
    assert [[each[-1].item() for each in pair] for pair in results] == [[n * (n + 0.5), n] for n in range(40)]
    assert gpu is None or len(gpu.driver._locked) < 12


def test_an_eager_op_takes_a_large_operand_from_the_cpu(gpu):
    host = anfold.arange(program.MOST_PACKED_BYTES // 4 + 8.0)
    x = anfold.zeros(len(host), 2, device="cuda")
    x[:, 1].copy_(host.flip(0))
    assert anfold.equal(x.cpu().sum(1), host.flip(0))


@pytest.mark.parametrize("dtype", [anfold.uint8, anfold.int16, anfold.int32, anfold.int64], ids=str)
def test_buffers_that_move_are_copied_at_any_alignment(gpu, dtype):
    length = staging.BLOCK_BYTES + 37
    host = (anfold.arange(length + 8) % 101).to(dtype)
    data, step = host.cuda(), anfold.jit(lambda x, y: (x + 1, y * 2))
    results = [step(data[n : n + length], data[2 * n : 2 * n + 3]) for n in range(8)]
    for n, (first, second) in enumerate(results):
        assert anfold.equal(first.cpu(), host[n : n + length] + 1)
        assert anfold.equal(second.cpu(), host[2 * n : 2 * n + 3] * 2)


def kernels_of_a_call(driver, call):
    driver.streams.clear()
    call()
    return driver.streams.total()


def test_only_buffers_that_keep_moving_are_copied(simulator):
    driver, total = simulator.driver, anfold.zeros(8, device="cuda")
    step, places = anfold.jit(lambda x: total.add_(x)), [anfold.ones(8, device="cuda") for _ in range(9)]

    def work_after(batches):
        return [kernels_of_a_call(driver, lambda x=x: step(x)) for x in batches][-1]

    assert work_after(places[:1] * 80) == 1
    assert work_after(places[1:2]) == 1 and work_after(places[1:3] * 100) == 1
    assert work_after(places) == 3  # the table, the copy and the kernel
    driver.calls.clear()
    assert work_after(places * 3) == 3 and not driver.calls["cuGraphInstantiate"]
    assert work_after(places[:1] * 2 * staging.MOST_PATIENCE) == 1
    assert total.tolist() == [80 + 1 + 200 + 36 + 2 * staging.MOST_PATIENCE] * 8
