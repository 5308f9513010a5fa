"""Six training steps, written once against the PyTorch-shaped API.

`fw` is the framework's top-level module, so the very same code runs on the product and on PyTorch.
Data and first weights come from NumPy with a fixed seed: every framework must report the same losses.
"""

import math
from types import SimpleNamespace

import numpy as np

SIZES = {
    "cpu": {
        "mlp": dict(batch=128, width=256),
        "resnet": dict(batch=32, image=32, widths=(16, 32, 64), blocks=3),
        "gpt": dict(batch=8, tokens=128, width=192, heads=6, layers=4, vocab=2048),
        "gnn": dict(nodes=20_000, edges=300_000, width=64),
        "lstm": dict(batch=32, tokens=24, width=128),
        "pinn": dict(points=2048, width=48),
    },
    "cuda": {
        "mlp": dict(batch=1024, width=1024),
        "resnet": dict(batch=256, image=32, widths=(64, 128, 256), blocks=3),
        "gpt": dict(batch=8, tokens=1024, width=768, heads=12, layers=12, vocab=50304),
        "gnn": dict(nodes=500_000, edges=8_000_000, width=128),
        "lstm": dict(batch=128, tokens=48, width=512),
        "pinn": dict(points=65536, width=128),
    },
}
# By default these two run under bfloat16 autocast on a GPU; the rest, and everything on a CPU, in plain float32.
AUTOCAST = {"resnet", "gpt"}


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def mlp(fw, rng, batch, width):
    nn, F = fw.nn, fw.nn.functional
    model = nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    return model, lambda x, y: F.cross_entropy(model(x), y), [normal(rng, batch, 784), rng.integers(0, 10, batch)]


def resnet(fw, rng, batch, image, widths, blocks):
    nn, F = fw.nn, fw.nn.functional

    def conv_bn(cin, cout, size, stride):
        return nn.Sequential(nn.Conv2d(cin, cout, size, stride, size // 2, bias=False), nn.BatchNorm2d(cout))

    class Block(nn.Module):
        def __init__(self, cin, cout, stride):
            super().__init__()
            self.first, self.second = conv_bn(cin, cout, 3, stride), conv_bn(cout, cout, 3, 1)
            self.skip = conv_bn(cin, cout, 1, stride) if stride != 1 else nn.Identity()

        def forward(self, x):
            return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))

    layers, cin = [conv_bn(3, widths[0], 3, 1), nn.ReLU()], widths[0]
    for cout in widths:
        for _ in range(blocks):
            layers.append(Block(cin, cout, 1 if cin == cout else 2))
            cin = cout
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(cin, 10))
    data = [normal(rng, batch, 3, image, image), rng.integers(0, 10, batch)]
    return model, lambda x, y: F.cross_entropy(model(x), y), data


def gpt(fw, rng, batch, tokens, width, heads, layers, vocab):
    nn, F = fw.nn, fw.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            parts = self.qkv(self.norm1(x)).split(width, dim=2)
            q, k, v = (p.view(batch, tokens, heads, -1).transpose(1, 2) for p in parts)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).reshape(batch, tokens, width))
            return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.place = nn.Embedding(vocab, width), nn.Embedding(tokens, width)
            self.blocks = nn.Sequential(*[Block() for _ in range(layers)])
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)

        def forward(self, ids):
            x = self.token(ids) + self.place(fw.arange(tokens, device=ids.device))
            return self.head(self.norm(self.blocks(x)))

    model = Model()
    data = [rng.integers(0, vocab, (batch, tokens)) for _ in range(2)]
    return model, lambda x, y: F.cross_entropy(model(x).view(-1, vocab), y.view(-1)), data


def gnn(fw, rng, nodes, edges, width):
    nn, F = fw.nn, fw.nn.functional
    model = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 16)])

    def loss(x, source, target, weight, y):
        for layer in model[:2]:
            h = layer(x)
            x = F.relu(h.index_add(0, target, h[source] * weight[:, None]))
        return F.cross_entropy(model[2](x), y)

    source = rng.integers(0, nodes, edges)
    target = (nodes * rng.random(edges) ** 2).astype(np.int64)  # a few nodes receive many edges, as in real graphs
    weight = rng.random(edges, dtype=np.float32) * np.float32(nodes / edges)
    return model, loss, [normal(rng, nodes, width), source, target, weight, rng.integers(0, 16, nodes)]


def lstm(fw, rng, batch, tokens, width):
    """A recurrent cell that no library ships ready-made: an LSTM with a normalised cell state."""
    nn, F = fw.nn, fw.nn.functional
    model = nn.ModuleList(
        [nn.Linear(width, 4 * width), nn.Linear(width, 4 * width), nn.LayerNorm(width), nn.Linear(width, 10)]
    )

    def loss(x, y):
        h = c = fw.zeros(batch, width, device=x.device)
        for step in model[0](x).unbind(0):
            i, f, g, o = (step + model[1](h)).chunk(4, dim=1)
            c = fw.sigmoid(f) * c + fw.sigmoid(i) * fw.tanh(g)
            h = fw.sigmoid(o) * fw.tanh(model[2](c))
        return F.cross_entropy(model[3](h), y)

    return model, loss, [normal(rng, tokens, batch, width), rng.integers(0, 10, batch)]


def pinn(fw, rng, points, width):
    """The residual of Burgers' equation: the loss holds second derivatives of the network."""
    nn = fw.nn
    hidden = [m for _ in range(3) for m in (nn.Linear(width, width), nn.Tanh())]
    model = nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))

    def slope(y, x):
        return fw.autograd.grad(y.sum(), x, create_graph=True)[0]

    def loss(where):
        where = where.detach().requires_grad_(True)
        u = model(where)[:, 0]
        du = slope(u, where)
        u_xx = slope(du[:, 0], where)[:, 0]
        return ((du[:, 1] + u * du[:, 0] - 0.01 / math.pi * u_xx) ** 2).mean()

    return model, loss, [normal(rng, points, 2)]


WORKLOADS = {f.__name__: f for f in (mlp, resnet, gpt, gnn, lstm, pinn)}


def first_weights(model, rng):
    """Matrices and filters scaled by fan-in, gains one, biases zero; in name order, whatever the framework's own."""
    for name, p in sorted(model.named_parameters(), key=lambda item: item[0]):
        shape = tuple(p.shape)
        if len(shape) > 1:
            yield name, p, normal(rng, *shape) / np.float32(math.sqrt(math.prod(shape[1:])))
        else:
            yield name, p, np.full(shape, name.endswith("weight"), np.float32)


def two_batches(arrays):
    """Steps alternate between these, so that nothing can be cached on a tensor's identity or address."""
    return [arrays, [a[::-1].copy() for a in arrays]]


def build(fw, name, device="cpu"):
    rng = np.random.default_rng(0)
    model, loss, arrays = WORKLOADS[name](fw, rng, **SIZES[device][name])
    with fw.no_grad():
        for _, p, value in first_weights(model, rng):
            p.copy_(fw.tensor(value))
    model.to(device)
    batches = [[fw.tensor(a).to(device) for a in batch] for batch in two_batches(arrays)]
    return SimpleNamespace(model=model, loss=loss, batches=batches)
