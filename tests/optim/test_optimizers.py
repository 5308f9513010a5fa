import copy
import pickle

import numpy as np
import pytest
import torch

import anfold

SHAPES = [(3, 5), (7,), ()]
CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.4, "maximize": True}),
    ("Adam", {"lr": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "weight_decay": 0.2, "amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "eps": 1e-2}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "alpha": 0.8}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]


def parameters(fw, dtype="float32"):
    rng = np.random.default_rng(0)
    return [fw.tensor(rng.standard_normal(shape), dtype=getattr(fw, dtype), requires_grad=True) for shape in SHAPES]


def training_step(weights, optimizer):
    def step(target):
        optimizer.zero_grad()
        sum(((w - target) * (w - target)).sum() for w in weights).backward()
        optimizer.step()

    return step


def train(fw, step, count=4):
    for target in range(count):
        step(fw.tensor(target / 2))


def assert_same(ours, theirs, tolerance=1e-5):
    """Compares nested state."""
    if isinstance(theirs, torch.Tensor):
        assert str(ours.dtype).split(".")[1] == str(theirs.dtype).split(".")[1]
        np.testing.assert_allclose(ours.tolist(), theirs.tolist(), rtol=tolerance, atol=tolerance)
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same([ours[key] for key in theirs], list(theirs.values()), tolerance)
    elif isinstance(theirs, list):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other, tolerance)
    else:
        assert ours == theirs


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_weights_and_state_match_pytorch(jit, name, settings):
    def run(fw, wrap):
        weights = parameters(fw)
        optimizer = getattr(fw.optim, name)([{"params": weights[:2]}, {"params": weights[2], "lr": 0.02}], **settings)
        train(fw, wrap(training_step(weights, optimizer)))
        return weights, optimizer.state_dict()

    weights, state = run(anfold, jit)
    if "dampening" in settings:
        assert [slots.pop("step").item() for slots in state["state"].values()] == [4, 4, 4]
    assert_same([weights, state], list(run(torch, lambda step: step)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("bfloat16", 3e-2)])
def test_other_dtypes(dtype, tolerance):
    def run(fw):
        weights = parameters(fw, dtype)
        optimizer = fw.optim.AdamW(weights, lr=0.1)
        for target in (0.5, 1.0):
            training_step(weights, optimizer)(target)
        state = optimizer.state_dict()["state"]
        if fw is torch and dtype == "bfloat16":  # ours is float32
            state = {n: {name: slot.float() for name, slot in slots.items()} for n, slots in state.items()}
        return [weights, state]

    assert_same(run(anfold), run(torch), tolerance)


@pytest.mark.parametrize(("name", "settings"), [CASES[2], CASES[5]])
def test_continues_from_the_state_of_pytorch(name, settings):
    theirs = parameters(torch)
    peer = getattr(torch.optim, name)(theirs, **settings)
    train(torch, training_step(theirs, peer), 2)
    saved = peer.state_dict()
    saved["state"] = {n: {k: anfold.tensor(v.numpy()) for k, v in slots.items()} for n, slots in saved["state"].items()}
    ours = [anfold.tensor(w.detach().numpy(), requires_grad=True) for w in theirs]
    optimizer = getattr(anfold.optim, name)(ours)
    optimizer.load_state_dict(saved)
    train(anfold, training_step(ours, optimizer), 2)
    train(torch, training_step(theirs, peer), 2)
    assert_same(ours, theirs)


def test_slots_and_changing_settings_need_one_trace():
    def run(fw, wrap):
        weights = parameters(fw)
        optimizer = fw.optim.AdamW(weights)
        scheduler = fw.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        step = wrap(training_step(weights, optimizer))
        for _ in range(6):
            train(fw, step, 1)
            scheduler.step()
        return weights

    before = anfold.stats()["traces"]
    ours = run(anfold, anfold.jit)
    assert anfold.stats()["traces"] == before + 1
    assert_same(ours, run(torch, lambda step: step))


def test_settings_that_change_the_update_and_groups_added_later(jit):
    def run(fw, wrap):
        weights = parameters(fw)
        optimizer = fw.optim.SGD(weights[:2], lr=fw.tensor(0.1), momentum=0.0, weight_decay=0.0)
        step = wrap(training_step(weights, optimizer))
        train(fw, step, 2)
        optimizer.param_groups[0].update(momentum=0.5, weight_decay=0.25)
        optimizer.param_groups[0]["lr"].fill_(0.05)
        train(fw, step, 2)
        optimizer.add_param_group({"params": weights[2:], "lr": 0.01})
        train(fw, step, 2)
        return weights

    assert_same(run(anfold, jit), run(torch, lambda step: step))


def test_loading_state_after_a_trace(jit):
    weights = parameters(anfold)
    optimizer = anfold.optim.Adam(weights, lr=0.1)
    step = jit(training_step(weights, optimizer))
    train(anfold, step, 2)
    saved_weights, saved = [w.detach().clone() for w in weights], copy.deepcopy(optimizer.state_dict())
    results = []
    for _ in range(3):
        train(anfold, step, 2)
        results.append([w.tolist() for w in weights])
        optimizer.load_state_dict(saved)
        for weight, value in zip(weights, saved_weights):
            weight.data.copy_(value)
    assert results[0] == results[1] == results[2]


def test_a_users_own_optimizer(jit):
    def run(fw, wrap):
        class Lion(fw.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {"lr": 0.1, "beta": 0.9})

            @fw.no_grad()
            def step(self):
                for group in self.param_groups:
                    for p in group["params"]:
                        state = self.state[p]
                        if not state:
                            state["average"] = fw.zeros_like(p)
                        state["average"].mul_(group["beta"]).add_(p.grad, alpha=1 - group["beta"])
                        p.add_(state["average"].sign(), alpha=-group["lr"])

        weights = parameters(fw)
        optimizer = Lion(weights)
        step = wrap(training_step(weights, optimizer))
        for rate in (0.1, 0.2, 0.05):
            optimizer.param_groups[0]["lr"] = rate
            train(fw, step, 2)
        return [weights, optimizer.state_dict()]

    assert_same(run(anfold, jit), run(torch, lambda step: step))


def test_a_failed_first_step_leaves_the_optimizer_as_new(jit):
    weights = parameters(anfold)
    optimizer = anfold.optim.Adam(weights)
    before = [w.tolist() for w in weights]

    @jit
    def step(index):
        weights[1][index].sum().backward()
        optimizer.step()

    with pytest.raises(IndexError):
        step(anfold.tensor([7]))
    assert [w.tolist() for w in weights] == before
    assert not any(slot.any() for state in optimizer.state.values() for slot in state.values())
    step(anfold.tensor([0]))
    assert weights[1][0].item() == pytest.approx(before[1][0] - 1e-3)


def test_closure_unused_parameter_and_zeroed_gradients(jit):
    used, unused, _ = parameters(anfold)
    optimizer = anfold.optim.AdamW([used, unused])
    total, before = used.sum().item(), unused.tolist()

    def closure():
        loss = used.sum()
        loss.backward()
        return loss.detach()

    with anfold.no_grad():
        assert jit(lambda: optimizer.step(closure))().item() == pytest.approx(total)
    assert unused.tolist() == before and list(optimizer.state_dict()["state"]) == [0]
    jit(lambda: optimizer.zero_grad(set_to_none=False))()
    assert used.grad.tolist() == [[0] * 5] * 3 and unused.grad is None


def test_a_step_is_seen_by_views_and_not_by_copies():
    weight = anfold.ones(2, 3).t().requires_grad_()
    view, kept = weight.detach()[0], weight.detach().clone()
    weight.sum().backward()
    anfold.optim.SGD([weight], lr=0.5, momentum=0.9).step()
    assert view.tolist() == [0.5, 0.5] and kept.tolist() == [[1, 1]] * 3


def test_names_repr_and_pickling():
    ours, theirs = (fw.optim.Adam(zip("abc", parameters(fw))) for fw in (anfold, torch))
    assert repr(ours) == repr(theirs)
    train(anfold, training_step(ours.param_groups[0]["params"], ours), 1)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert twin.state[twin.param_groups[0]["params"][0]]["step"].item() == 1


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (TypeError, lambda optim, w: optim.SGD(w[0])),
        (TypeError, lambda optim, w: optim.SGD([1.0])),
        (TypeError, lambda optim, w: optim.SGD([{"params": set(w)}])),
        (ValueError, lambda optim, w: optim.SGD([])),
        (ValueError, lambda optim, w: optim.SGD([w[0] * 2])),
        (ValueError, lambda optim, w: optim.SGD([{"params": w}, {"params": w[0]}])),
        (ValueError, lambda optim, w: optim.SGD(w, lr=-1)),
        (ValueError, lambda optim, w: optim.SGD(w, nesterov=True)),
        (ValueError, lambda optim, w: optim.Adam(w, betas=(0.9, 1.0))),
        (ValueError, lambda optim, w: optim.RMSprop(w, eps=-1)),
        (ValueError, lambda optim, w: optim.LBFGS([{"params": w[0]}, {"params": w[1]}])),
        (ValueError, lambda optim, w: optim.Adam(w).load_state_dict(optim.Adam(w[:2]).state_dict())),
    ],
)
@pytest.mark.parametrize("fw", [anfold, torch])
def test_bad_input(fw, kind, make):
    with pytest.raises(kind):
        make(fw.optim, parameters(fw))


def test_differentiable_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="differentiable"):
        anfold.optim.Adam(parameters(anfold), differentiable=True)


def test_state_of_the_wrong_shape_is_refused(jit):
    weight = parameters(anfold)[0]
    optimizer = anfold.optim.SGD([weight], momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = anfold.zeros(5)
    with pytest.raises(RuntimeError, match=r"shape \[3, 5\] has a momentum_buffer of shape \[5\]"):
        train(anfold, jit(training_step([weight], optimizer)), 1)


@pytest.mark.parametrize("fw", [torch, anfold])
def test_adamw_stays_decoupled_after_loading_the_state_of_adam(fw):
    weights = [fw.zeros(1, requires_grad=True)]
    optimizer = fw.optim.AdamW(weights)
    optimizer.load_state_dict(fw.optim.Adam(weights).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


@pytest.mark.parametrize("made", ["inside", "copied", "emptied", "lazily"])
def test_state_that_the_function_starts_afresh(made):
    def train(fw, jit):
        weight = fw.tensor([1.0, 2.0], requires_grad=True)
        held = {"optimizer": None if made == "lazily" else fw.optim.SGD([weight], 0.1, 0.9, 0.5)}

        def inside(start):
            own = start.clone().requires_grad_()
            return fw.optim.SGD([own], 0.1, 0.9, 0.5)

        def lazily(start):
            held["optimizer"] = held["optimizer"] or fw.optim.SGD([weight], 0.1, 0.9, 0.5)
            return held["optimizer"]

        def emptied(start):
            held["optimizer"].state.clear()
            return held["optimizer"]

        def copied(start):
            return copy.deepcopy(held["optimizer"])

        make = {"inside": inside, "copied": copied, "emptied": emptied, "lazily": lazily}[made]

        @jit
        def steps(start):
            optimizer = make(start)
            (own,) = optimizer.param_groups[0]["params"]
            for _ in range(2):
                optimizer.zero_grad(), own.square().sum().backward(), optimizer.step()
            return own.detach().clone()

        return [steps(fw.ones(2)).tolist() for _ in range(4)]

    before = anfold.stats()["traces"]
    np.testing.assert_allclose(train(anfold, anfold.jit), train(torch, lambda f: f), atol=1e-6)
    assert made != "inside" or anfold.stats()["traces"] == before + 1


@pytest.mark.parametrize(
    ("parameter", "saved", "loaded"),
    [
        ("bfloat16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float32", "bfloat16", "float32"),
        ("float16", "bfloat16", "float32"),
        ("float16", "int64", "int64"),
    ],
)
def test_loaded_state_is_never_narrowed(parameter, saved, loaded):
    weight = anfold.ones(1, dtype=getattr(anfold, parameter), requires_grad=True)
    optimizer = anfold.optim.SGD([weight], 0.1)
    master = optimizer.state[weight]["master"] = anfold.tensor([70_000.001], dtype=getattr(anfold, saved))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[weight]["master"].dtype is getattr(anfold, loaded)
    assert optimizer.state[weight]["master"].tolist() == master.tolist()
