"""The six yardstick workloads train on the GPU as they do on the CPU."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import anfold

YARDSTICK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "yardstick" / "workloads.py"))
SMALL = {
    "mlp": dict(batch=8, width=16),
    "resnet": dict(batch=4, image=8, widths=(8, 16), blocks=1),
    "gpt": dict(batch=2, tokens=8, width=16, heads=2, layers=1, vocab=32),
    "gnn": dict(nodes=24, edges=96, width=8),
    "lstm": dict(batch=4, tokens=3, width=8),
    "pinn": dict(points=24, width=8),
}
YARDSTICK["SIZES"].update(cpu=SMALL, cuda=SMALL)


def train(name, device, jit):
    """Four losses, the first gradients, and the state at the end."""
    job = YARDSTICK["build"](anfold, name, device)
    optimizer = anfold.optim.AdamW(job.model.parameters(), lr=1e-3, eps=1e-3)

    @jit
    def step(*data):
        optimizer.zero_grad()
        with anfold.autocast(device, anfold.bfloat16, enabled=name in YARDSTICK["AUTOCAST"]):
            loss = job.loss(*data)
        loss.backward()
        optimizer.step()
        return loss.detach()

    found = [step(*job.batches[0])] + [p.grad for p in job.model.parameters()]
    found += [step(*job.batches[number % 2]) for number in range(1, 4)] + list(job.model.state_dict().values())
    assert {tensor.device.type for tensor in found} == {device}
    return [tensor.double().numpy(force=True) for tensor in found]


@pytest.mark.parametrize("name", SMALL)
def test_workload(gpu, name, jit):
    bound = 0.1 if name in YARDSTICK["AUTOCAST"] else 1e-4  # the devices' autocast rounds in different places
    for found, wanted in zip(train(name, "cuda", jit), train(name, "cpu", anfold.jit), strict=True):
        assert np.linalg.norm(found - wanted) <= bound * max(np.linalg.norm(wanted), 0.05)


def test_a_recurrent_layer_on_packed_sequences(gpu, jit):
    layer, x, found = anfold.nn.GRU(2, 3), anfold.randn(3, 2, 2), []
    for device in ("cpu", "cuda"):
        packed = anfold.nn.utils.rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False).to(device)
        output = jit(layer.to(device))(packed)[0].data
        found.append([each.cpu() for each in (output, *anfold.autograd.grad(output.sum(), list(layer.parameters())))])
    anfold.testing.assert_close(*found)
