"""Training steps of other kinds than the yardstick's, at sizes that suit no tile, beside PyTorch.

python other_models.py [MODEL ...] [--runners torch,torch-compile,anfold,anfold-jit]
"""

import math
import sys

from harness import compare, measure, workloads

normal = workloads.normal


def separable(fw, rng):
    """Inverted residual blocks: 1x1, depthwise and strided convolutions."""
    nn, F = fw.nn, fw.nn.functional

    def block(cin, wide, cout, size, stride):
        return nn.Sequential(
            *(nn.Conv2d(cin, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.SiLU()),
            *(
                nn.Conv2d(wide, wide, size, stride, size // 2, groups=wide, bias=False),
                nn.BatchNorm2d(wide),
                nn.ReLU6(),
            ),
            *(nn.Conv2d(wide, cout, 1, bias=False), nn.BatchNorm2d(cout)),
        )

    blocks = block(20, 60, 28, 3, 1), block(28, 84, 44, 3, 2), block(44, 132, 44, 5, 1), block(44, 132, 70, 3, 2)
    model = nn.Sequential(nn.Conv2d(3, 20, 3, 2, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(70, 13))
    return model, lambda x, y: F.cross_entropy(model(x), y), [normal(rng, 19, 3, 61, 61), rng.integers(0, 13, 19)]


def pooled(fw, rng):
    """Convolutions with bias, group norm, and max and average pooling."""
    nn, F = fw.nn, fw.nn.functional
    model = nn.Sequential(
        *(nn.Conv2d(3, 18, 5, padding=2), nn.GroupNorm(3, 18), nn.GELU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(18, 42, 3, padding=1), nn.GroupNorm(6, 42), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(42, 75, 3, 2, 1), nn.GroupNorm(5, 75), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(75 * 9, 11)),
    )
    return model, lambda x, y: F.cross_entropy(model(x), y), [normal(rng, 23, 3, 50, 50), rng.integers(0, 11, 23)]


def by_hand(fw, rng, batch=7, tokens=93, width=140, heads=5, vocab=1001):
    """A transformer whose attention, RMS norm and gated feed-forward layer are written out."""
    nn, F = fw.nn, fw.nn.functional

    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(fw.ones(width))

        def forward(self, x):
            return x * fw.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Norm(), Norm()
            self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
            self.up, self.down = nn.Linear(width, 2 * 375, bias=False), nn.Linear(375, width, bias=False)
            self.register_buffer("future", fw.ones(tokens, tokens).triu(1) > 0)

        def forward(self, x):
            q, k, v = self.qkv(self.first(x)).view(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
            scores = (q @ k.transpose(-2, -1) / math.sqrt(width // heads)).masked_fill(self.future, -math.inf)
            x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, tokens, width))
            gate, value = self.up(self.second(x)).chunk(2, -1)
            return x + self.down(F.silu(gate) * value)

    model = nn.Sequential(nn.Embedding(vocab, width), Block(), Block(), Block(), Norm(), nn.Linear(width, vocab))
    data = [rng.integers(0, vocab, (batch, tokens)) for _ in range(2)]
    return model, lambda x, y: F.cross_entropy(model(x).view(-1, vocab), y.view(-1)), data


def edge_softmax(fw, rng, nodes=9_973, edges=120_011, heads=3, width=14):
    """Graph attention: a softmax over the edges that enter each node."""
    nn, F = fw.nn, fw.nn.functional
    total = heads * width
    layers = [
        nn.ModuleList([nn.Linear(total, total), nn.Linear(total, heads), nn.Linear(total, heads)]) for _ in range(2)
    ]
    model = nn.ModuleList([*layers, nn.Linear(total, 7)])

    def loss(x, source, target, y):
        for project, sending, receiving in model[:2]:
            h = project(x)
            scores = F.leaky_relu(sending(h)[source] + receiving(h)[target], 0.2)
            top = fw.full((nodes, heads), -math.inf).scatter_reduce(
                0, target[:, None].expand(-1, heads), scores.detach(), "amax"
            )
            weights = (scores - top[target]).exp()
            weights = weights / fw.zeros(nodes, heads).index_add(0, target, weights)[target]
            messages = h.view(nodes, heads, width)[source] * weights[:, :, None]
            x = F.elu(fw.zeros(nodes, heads, width).index_add(0, target, messages).view(nodes, total))
        return F.cross_entropy(model[2](x), y)

    ends = [rng.integers(0, nodes, edges) for _ in range(2)]
    return model, loss, [normal(rng, nodes, total), *ends, rng.integers(0, 7, nodes)]


MODELS = {model.__name__: model for model in (separable, pooled, by_hand, edge_softmax)}
workloads.WORKLOADS.clear()
workloads.WORKLOADS.update(MODELS)
workloads.SIZES["cpu"] = {name: {} for name in MODELS}

if __name__ == "__main__":
    if sys.argv[3:4] == ["cpu"] and "--device" not in sys.argv:  # one of the processes that the comparison starts
        measure.main(*sys.argv[1:])
    else:
        compare.PEERS["cpu"].remove("jax")
        compare.main(__file__)
