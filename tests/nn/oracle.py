"""Runs one line of user code on Anfold and on PyTorch, and compares values and gradients."""

import math

import numpy as np
import torch

import anfold


class Maker:
    """Makes the same inputs for either framework, and remembers those that want a gradient."""

    def __init__(self, fw, dtype="float32"):
        self.fw, self.dtype, self.rng, self.leaves = fw, getattr(fw, dtype), np.random.default_rng(0), []

    def values(self, values, grad=True):
        x = self.fw.tensor(np.asarray(values, np.float32)).to(self.dtype).requires_grad_(grad)
        self.leaves += [x] * grad
        return x

    def names(self):
        fw, rng = self.fw, self.rng
        return {
            **vars(fw.nn),
            "fw": fw,
            "F": fw.nn.functional,
            "inf": math.inf,
            "nan": math.nan,
            "V": self.values,
            "X": lambda *shape: self.values(rng.standard_normal(shape)),
            "P": lambda *shape, grad=True: self.values(rng.uniform(0.1, 0.9, shape), grad),
            "W": lambda *shape: self.values(rng.uniform(0.5, 1.5, shape), False),
            "I": lambda count, *shape: fw.tensor(np.asarray(rng.integers(0, count, shape))),
            "S": lambda *shape: self.values(rng.choice([-1, 1], shape), False),
            "M": lambda *shape: fw.tensor((rng.random(shape) < 0.4) & (np.arange(shape[-1]) > 0)),
            "arguments": lambda *args, **kwargs: (args, kwargs),
        }

    def __call__(self, code):
        return eval(code, self.names())


def flatten(tree):
    return [x for part in tree for x in flatten(part)] if isinstance(tree, tuple | list) else [tree]


def outcome(fw, result, leaves):
    """The results, then the leaves' gradients for a fixed, uneven weighting of the results."""
    outputs = flatten(result)
    terms = [
        (x * fw.tensor(np.cos(np.arange(x.numel())).reshape(tuple(x.shape))).to(x.dtype)).sum()
        for x in outputs
        if x is not None and x.requires_grad
    ]
    if terms:
        sum(terms).backward()
    return outputs + [x.grad for x in leaves]


def assert_alike(ours, theirs, tolerance=1e-4):
    assert [x is None for x in ours] == [x is None for x in theirs]
    for place, (got, want) in enumerate(zip(ours, theirs)):
        if want is not None:
            assert (tuple(got.shape), f"torch.{got.dtype.name}") == (tuple(want.shape), str(want.dtype)), place
            np.testing.assert_allclose(got.tolist(), want.tolist(), tolerance, tolerance, err_msg=f"result {place}")


def layer_pair(code, dtype="float32"):
    """The same layer from both frameworks, with the same random state."""
    ours, theirs = (Maker(fw, dtype)(code).to(getattr(fw, dtype)) for fw in (anfold, torch))
    rng, state = np.random.default_rng(1), {}
    for key, x in theirs.state_dict().items():
        if x.is_floating_point():
            x.copy_(torch.tensor(rng.uniform(0.5 if "var" in key or key == "pos_weight" else -0.5, 1, x.shape)))
        state[key] = anfold.tensor(x.double().numpy())
    ours.load_state_dict(state)
    return ours, theirs


def run_layer(fw, layer, arguments, wrap=lambda layer: layer, dtype="float32"):
    maker = Maker(fw, dtype)
    args, kwargs = maker(f"arguments({arguments})")
    result = wrap(layer)(*args, **kwargs)
    return outcome(fw, result, maker.leaves + list(layer.parameters())) + list(layer.buffers())


def run_function(fw, name, arguments, wrap=lambda function: function, dtype="float32"):
    maker = Maker(fw, dtype)
    args, kwargs = maker(f"arguments({arguments})")
    return outcome(fw, wrap(getattr(fw.nn.functional, name))(*args, **kwargs), maker.leaves)


def table(text):
    """The rows of a table whose columns are parted by bars."""
    rows = [tuple(cell.strip() for cell in line.split(" | ")) for line in text.strip().splitlines()]
    return [row if len(row) > 1 else row[0] for row in rows]
