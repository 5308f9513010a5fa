"""Whole training steps: PyTorch's optimisers, and what goes round them."""

import io

import pytest
import torch
from routes import (
    as_one_program,
    by_every_route,
    classifier,
    gradients,
    images,
    one_program,
    perceptron,
    trainer,
    unchanged,
    under,
    under_jit,
)
from torch import nn, optim
from torch.nn import functional as F

import anfold


def rows():
    return torch.randn(4, 3), torch.randint(3, (4,))


@by_every_route
def test_all_state_follows_through_clipping_a_schedule_and_a_short_batch(step, forward):
    model = classifier()
    fast, optimizer = forward(model), optim.AdamW(model.parameters(), 0.02, eps=1e-3)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    @step
    def train(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(fast(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        return loss, norm

    for count in (4, 4, 2, 4):
        yield train(*images(count))
    yield model.state_dict(), optimizer.state_dict()["state"], gradients(model)


@by_every_route
def test_state_can_be_loaded_replaced_and_frozen_between_steps(step, forward):
    model, file = classifier(), io.BytesIO()
    optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.8)
    train = step(trainer(forward(model), optimizer))
    yield train(*images())
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    yield train(*images()), model.eval()(images()[0])
    file.seek(0)
    weights, state = torch.load(file)
    model.train().load_state_dict(weights)
    optimizer.load_state_dict(state)
    yield train(*images())
    model[0].requires_grad_(False)
    model[4].bias.data = torch.ones(3)
    yield train(*images()), model.state_dict()


@by_every_route
def test_gradients_of_tied_weights_accumulate(step, forward):
    table, head = nn.Embedding(5, 3, padding_idx=1), nn.Linear(3, 5)
    head.weight = table.weight
    model = forward(nn.Sequential(table, head))
    accumulate = step(lambda ids: F.cross_entropy(model(ids), ids).backward())
    for _ in range(3):
        accumulate(torch.randint(5, (6,)))
        yield gradients(head)


FLAVOURS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
OPTIONS = {
    "Adadelta": {}, "Adagrad": {"lr_decay": 0.1}, "Adam": {"amsgrad": True, "weight_decay": 0.1}, "Adamax": {},
    "AdamW": {"maximize": True}, "ASGD": {}, "NAdam": {}, "RAdam": {}, "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {}, "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
}  # fmt: skip
WITHOUT_READS = [(name, flavour) for name in OPTIONS for flavour in ("plain", "foreach")]
WITHOUT_READS.remove(("ASGD", "plain"))  # its first step reads a rate that it has just copied
WITHOUT_READS += [(name, "fused") for name in ("Adam", "AdamW", "SGD")]


def optimised(jit, model, name, **options):
    optimizer = getattr(optim, name)(model.parameters(), lr=0.05, **options)
    train, dtype = jit(trainer(model, optimizer)), model.weight.dtype
    for _ in range(3):
        x, y = rows()
        yield train(x.to(dtype), y), model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize(("name", "flavour"), WITHOUT_READS)
@as_one_program
def test_optimisers(jit, name, flavour):
    return optimised(jit, nn.Linear(3, 3), name, **OPTIONS[name], **FLAVOURS[flavour])


@pytest.mark.parametrize(
    ("name", "options"),
    [("ASGD", {}), ("Adafactor", {}), ("Adafactor", {"foreach": True}), ("Adagrad", {"fused": True})],
    ids=str,
)
@under_jit
def test_optimisers_that_read(jit, name, options):
    return optimised(jit, nn.Linear(3, 3), name, **options)


@under(anfold.jit, 1e-2)  # it orthogonalises in bfloat16
def test_muon(jit):
    return optimised(jit, nn.Linear(3, 3, bias=False), "Muon")


@pytest.mark.parametrize("flavour", FLAVOURS)
@under(one_program, 1e-14)
def test_adam_in_float64_loses_no_digits(jit, flavour):
    return optimised(jit, nn.Linear(3, 3).double(), "Adam", **FLAVOURS[flavour])


@pytest.mark.parametrize("flavour", ["plain", "fused"])
@under(anfold.jit, 1e-2)
def test_the_state_of_bfloat16_parameters_stays_bfloat16(jit, flavour):
    return optimised(jit, nn.Linear(3, 3).bfloat16(), "AdamW", **FLAVOURS[flavour])


@under_jit
def test_lbfgs_and_sparse_adam(jit):
    layer, table, (x, y) = nn.Linear(3, 3), nn.Embedding(3, 3, sparse=True), rows()
    lbfgs, sparse = optim.LBFGS(layer.parameters(), max_iter=2), optim.SparseAdam(table.parameters())

    def closure():
        lbfgs.zero_grad()
        loss = F.cross_entropy(layer(x), y)
        loss.backward()
        return loss

    yield jit(lambda: lbfgs.step(closure))(), layer.state_dict()
    yield jit(trainer(table, sparse))(y, y), table.weight


@as_one_program
def test_a_subclass_of_an_optimiser_that_writes_through_data(jit):
    class Clamped(optim.SGD):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.data.clamp_(-0.3, 0.3)

    model = perceptron()
    train = jit(trainer(model, Clamped(model.parameters(), torch.tensor(0.1).item())))
    for _ in range(2):
        yield train(*rows()), model.state_dict()


@pytest.mark.parametrize("foreach", [False, True])
@as_one_program
def test_clipping_and_gradients_that_are_zeroed_in_place(jit, foreach):
    model = perceptron()

    @jit
    def accumulate(*batches):
        model.zero_grad(set_to_none=False)
        for x, y in batches:
            F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.2, foreach=foreach)
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)

    for _ in range(2):
        yield accumulate(rows(), rows()), gradients(model)


@under(one_program, 1e-2)
def test_autocast(jit):
    model = classifier()

    @jit
    def train(x, y):
        with torch.autocast("cpu"):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
        loss.backward()
        return logits, loss

    yield train(*images()), gradients(model)


@pytest.mark.parametrize("flavour", ["plain", "fused"])
@under_jit
def test_a_gradient_scaler_skips_a_step_that_overflows(jit, flavour):
    model, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu", growth_interval=2)
    optimizer = optim.Adam(model.parameters(), **FLAVOURS[flavour])

    @jit
    def train(x, y, factor):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y) * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    for factor in (1.0, 1e38, 1.0, 1.0):
        train(*rows(), factor)
        yield model.state_dict(), scaler.get_scale()


@under_jit
def test_a_schedule_that_reads_the_loss_and_a_rate_that_is_a_tensor(jit):
    model = nn.Linear(3, 3)
    optimizer = optim.Adam(model.parameters(), torch.tensor(0.1), foreach=False)
    schedule, train = optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0), trainer(model, optimizer)
    average = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.5))
    step = jit(lambda x, y: (schedule.step(train(x, y).detach()), average.update_parameters(model)))
    batch = rows()
    for _ in range(3):
        step(*batch)
        yield optimizer.param_groups[0]["lr"], average.state_dict()


@as_one_program
def test_channels_last(jit):
    model = classifier().to(memory_format=torch.channels_last)
    train = jit(trainer(model, optim.SGD(model.parameters(), 0.1, 0.9)))
    for _ in range(2):
        x, y = images()
        yield train(x.to(memory_format=torch.channels_last), y), model.state_dict(), gradients(model)


@under(one_program, 1e-13)
def test_float64_as_the_default_dtype(jit):
    torch.set_default_dtype(torch.float64)
    try:
        yield jit(lambda: (torch.arange(3) / 7 + torch.ones(3) * 0.1, torch.linspace(0, 1, 4)))()
    finally:
        torch.set_default_dtype(torch.float32)


@as_one_program
def test_harmless_calls_do_not_cut_a_step(jit):
    layer = nn.Linear(3, 3)

    @jit
    def train(x):
        with torch.profiler.record_function("forward"):
            y = layer(x).T
        facts = [y.shape, y.size(0), len(y), y.dtype, y.device, y.stride(), y.type(), y.requires_grad, y.is_leaf]
        facts += [torch.is_tensor(y), torch.numel(y), y.is_same_size(y), torch.result_type(y, 1), y.dim_order()]
        facts += [torch.finfo(y.dtype).eps, y.to("cpu") is y, y.float() is y, y in {y}, layer.weight.data.shape]
        sum(row.sum() for row in y).backward()
        return list(repr(facts).encode())

    yield train(torch.ones(2, 3)), gradients(layer)


def wide_trainer():
    model = nn.Linear(256, 256, bias=False)
    step = anfold.jit(trainer(model, torch.optim.SGD(model.parameters(), 0.1), F.mse_loss))
    return model.weight, lambda rows=4: step(torch.randn(rows, 256), torch.randn(rows, 256))


@pytest.mark.parametrize("rows", [4, 5])
def test_a_dropped_gradient_gives_its_memory_to_the_next(monkeypatch, rows):
    weight, step = wide_trainer()
    step()
    address, sizes, empty = weight.grad.data_ptr(), [], torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda size, *a, **k: sizes.append(size) or empty(size, *a, **k))
    step(rows)
    assert weight.grad.data_ptr() == address and sizes == [()]


def test_an_attribute_of_a_dropped_gradient_does_not_pass_to_the_next():
    weight, step = wide_trainer()
    step()
    weight.grad.is_clipped = True
    step()
    assert not hasattr(weight.grad, "is_clipped")


def kept_for_backward(gradient):
    factor = torch.ones_like(gradient, requires_grad=True)
    return (factor * gradient).sum(), factor


def kept_as_a_grad(gradient):
    owner = torch.zeros_like(gradient, requires_grad=True)
    owner.grad = gradient
    return owner


GRADIENT_HOLDERS = {  # how each is made, and how it shows the gradient
    "itself": (unchanged, unchanged),
    "a view": (torch.t, torch.t),
    "a detached one": (torch.detach, unchanged),
    "its storage": (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage).view(256, 256)),
    "numpy": (torch.Tensor.numpy, torch.from_numpy),
    "a capsule": (torch.to_dlpack, torch.from_dlpack),
    "a graph": (kept_for_backward, lambda pair: torch.autograd.grad(*pair)[0]),
    "another owner": (kept_as_a_grad, lambda owner: owner.grad),
}


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("holder", GRADIENT_HOLDERS)
def test_a_gradient_that_something_holds_is_not_overwritten(holder, steps):
    (weight, step), (hold, look) = wide_trainer(), GRADIENT_HOLDERS[holder]
    for _ in range(steps):
        step()
    wanted, held = weight.grad.clone(), hold(weight.grad)
    step()
    assert torch.equal(look(held), wanted) and not torch.equal(weight.grad, wanted)


def test_a_gradient_that_other_processes_may_hold_is_not_reused():
    weight, step = wide_trainer()
    step()
    weight.grad.share_memory_()
    step()
    assert not weight.grad.is_shared()
