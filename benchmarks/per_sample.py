"""Per-sample gradients of a small convolutional network: compiled, beside PyTorch's `vmap(grad(...))`."""

import numpy as np
import torch
from harness import seconds_each

import anfold

BATCH_SIZES = (32, 128)


def network(nn):
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def per_sample_gradients(fw):
    model = network(fw.nn)

    def loss(parameters, image, label):
        logits = fw.func.functional_call(model, parameters, image[None])
        return fw.nn.functional.cross_entropy(logits, label[None])

    return fw.func.vmap(fw.func.grad(loss), in_dims=(None, 0, 0))


def runs(size):
    """Anfold compiled, Anfold eager and PyTorch, on the same weights and images."""
    rng = np.random.default_rng(0)
    weights = {name: x.detach().numpy() for name, x in network(torch.nn).named_parameters()}
    images, labels = rng.normal(size=(size, 1, 28, 28)).astype(np.float32), rng.integers(10, size=size)

    def bound(fw, function):
        arguments = {name: fw.tensor(x) for name, x in weights.items()}, fw.tensor(images), fw.tensor(labels)
        return lambda: function(*arguments)

    ours = per_sample_gradients(anfold)
    return bound(anfold, anfold.jit(ours)), bound(anfold, ours), bound(torch, per_sample_gradients(torch))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(anfold.get_num_threads())
    print(f"{'milliseconds':16}{'jit':>10}{'eager':>10}{'PyTorch':>10}")
    for size in BATCH_SIZES:
        functions = runs(size)
        got, expected = functions[0](), functions[2]()
        for name, gradient in expected.items():
            np.testing.assert_allclose(got[name].numpy(), gradient.numpy(), rtol=1e-3, atol=1e-5)
        compiled, eager, theirs = (seconds * 1e3 for seconds in seconds_each(functions))
        print(f"{f'{size} samples':16}{compiled:10.2f}{eager:10.2f}{theirs:10.2f}  {theirs / compiled:.2f}x as fast")
