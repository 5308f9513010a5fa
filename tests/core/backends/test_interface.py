"""The backends' interface, shown on the NumPy reference: nothing above it needs to know which device it has."""

import copy

import pytest

import anfold
import anfold.nn.functional as F
from anfold import nn
from anfold._core.backends.registry import backends
from anfold._core.runtime.autocast import AutocastRules, names
from anfold._core.runtime.backend import optional
from anfold._core.support.settings import settings
from anfold.testing import assert_close


def test_training_on_the_reference_agrees_with_the_cpu(jit):
    anfold.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(36, 3))
    batch = anfold.randn(6, 2, 5, 5), anfold.randint(3, (6,))

    def train(device):
        model = copy.deepcopy(first).to(device)
        optimizer = anfold.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

        @jit
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        results = [*[step(*[x.to(device) for x in batch]) for _ in range(3)], *model.state_dict().values()]
        assert {x.device for x in results} == {anfold.device(device)}
        return [x.cpu() for x in results]

    wanted = train("cpu")
    assert_close(train("reference"), wanted, rtol=1e-4, atol=1e-5)


def test_another_device_keeps_to_itself(jit):
    x, host = anfold.arange(4.0, device="reference", requires_grad=True), anfold.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"found reference and a float32\[4\] on cpu"):
        jit(anfold.add)(x, host)
    with pytest.raises(TypeError, match="on reference to NumPy"):
        x.detach().numpy()
    jit(lambda: (x * host.to("reference")).cpu().sum())().backward()
    assert (x.grad.device.type, host.grad.device.type, host.grad.tolist()) == ("reference", "cpu", [0, 1, 2, 3])
    assert anfold.rand(3, device="reference").device == x.device
    with pytest.raises(IndexError, match="index 4 is out of range"):
        jit(lambda: x[anfold.tensor([4])])()


def test_a_backends_list_is_what_is_run_printed_and_disabled(monkeypatch, capsys):
    seen = []

    def look(graph):
        seen.append(len(graph.nodes))
        return graph

    monkeypatch.setattr(backends["reference"], "passes", [optional(look)])
    x = anfold.ones(3).to("reference")
    monkeypatch.setattr(settings, "print_after", frozenset({"look"}))
    seen.clear()
    anfold.jit(lambda x: x.exp().sin())(x)
    assert seen == [2] and "# after look" in capsys.readouterr().err
    monkeypatch.setattr(settings, "disabled_passes", frozenset({"look"}))
    anfold.jit(lambda x: x.exp().cos())(x)
    assert seen == [2]


def test_a_backends_rules_give_it_autocast(monkeypatch):
    assert not anfold.amp.is_autocast_available("reference")
    with pytest.raises(RuntimeError, match="expected the device_type 'cpu' or 'cuda', got 'reference'"):
        anfold.autocast("reference")
    rules = AutocastRules(anfold.float16, lowered=names("matmul"), full=names("exp"), widest=names())
    monkeypatch.setattr(backends["reference"], "autocast", rules)
    x, host = anfold.ones(2, 2, device="reference"), anfold.ones(2, 2)
    with anfold.autocast("reference"):
        dtypes = [(x @ x).dtype, (x @ x).exp().dtype, (host @ host).dtype]
        with anfold.autocast("cpu"):
            dtypes += [(x @ x).dtype, (host @ host).dtype]
    assert dtypes == [anfold.float16, anfold.float32, anfold.float32, anfold.float16, anfold.bfloat16]
