"""Everyday PyTorch jobs, as people write them, with and without the one line: our speed over PyTorch eager's.

    python jobs.py [NAME...]

They have default optimisers, dropout, changing sizes, reads and ops that we lack. Both sides take the same batches in
turns, after 20 steps that are not timed. Passes when the losses agree, none is below 0.9 and the mean is 1.4 or more.
"""

import itertools
import random
import statistics
import subprocess
import sys
import time

import torch
import torch.nn.functional as F
import transformers
from torch import nn

WORST, MEAN = 0.9, 1.4
WARM_STEPS, TURNS, TURN_S = 20, 7, 0.4
TEXT = dict(vocab_size=4099, hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=688)


def training(jit, model, loss, optimizer=None, clip=False):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-4)

    @jit
    def step(*data):
        optimizer.zero_grad()
        value = loss(*data)
        value.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return value.detach()

    return step


def perceptron(*widths, activation=nn.ReLU):
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def readme(jit):
    model = perceptron(20, 64, 3)
    return training(jit, model, lambda x, y: F.cross_entropy(model(x), y)), lambda: (
        torch.randn(256, 20),
        torch.randint(3, (256,)),
    )


def policy(jit):
    actor, critic = nets = nn.ModuleList(perceptron(17, 64, 64, n, activation=nn.Tanh) for n in (6, 1))
    drifts = []

    def loss(state, action, before, gain):
        choice = torch.distributions.Categorical(logits=actor(state))
        change, edge = choice.log_prob(action) - before, (gain - gain.mean()) / (gain.std() + 1e-8)
        drifts.append(change.mean().item())
        surrogate = torch.min(edge * change.exp(), edge * change.exp().clamp(0.8, 1.2)).mean()
        return F.mse_loss(critic(state).flatten(), gain) - surrogate - 0.01 * choice.entropy().mean()

    step = training(jit, nets, loss, torch.optim.Adam(nets.parameters(), 3e-4), clip=True)
    return step, lambda: (torch.randn(256, 17), torch.randint(6, (256,)), -1.8 + torch.randn(256) / 9, torch.randn(256))


def sampled_graphs(jit):
    """No two batches have the same sizes."""
    layers = nn.ModuleList(nn.Linear(128, n) for n in (64, 64, 8))

    def loss(x, edges, y):
        degree = x.new_zeros(len(x)).index_add_(0, edges[1], x.new_ones(edges.shape[1])).clamp(min=1)
        for layer in layers:
            near = torch.zeros_like(x).index_add_(0, edges[1], x.index_select(0, edges[0])) / degree[:, None]
            x = layer(torch.cat([x.relu(), near], 1))
        return F.cross_entropy(x[:256], y)

    def batch():
        nodes = random.randint(2000, 3000)
        return (
            torch.randn(nodes, 64),
            torch.randint(nodes, (2, random.randint(20_000, 30_000))),
            torch.randint(8, (256,)),
        )

    return training(jit, layers, loss), batch


def padded_text(jit):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**TEXT)).train()

    def batch():
        length = random.randint(30, 90)
        mask = torch.arange(length) < torch.randint(10, length + 1, (8, 1))
        return torch.randint(4099, (8, length)), mask.long(), torch.randint(2, (8,))

    return training(jit, model, lambda x, mask, y: model(x, mask, labels=y).loss, clip=True), batch


def checkpointed(jit):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, use_cache=False)).train()
    model.gradient_checkpointing_enable()
    return training(jit, model, lambda x: model(x, labels=x).loss), lambda: (torch.randint(4099, (4, 128)),)


def small_images(jit):
    """ResNet-18 on 32 by 32 pixels, so the widest layers have maps of 2 by 2 and 1 by 1."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    model = transformers.ResNetForImageClassification(config).train()
    step = training(
        jit, model, lambda x, y: model(x, y).loss, torch.optim.SGD(model.parameters(), 1e-5, 0.9, weight_decay=5e-4)
    )
    return step, lambda: (torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))


def denoiser(jit):
    def block(inputs, outputs):
        return nn.Sequential(
            nn.GroupNorm(8, inputs), nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(inputs, outputs, 3, padding=1)
        )

    first, down, middle, up, last = net = nn.ModuleList(
        [nn.Conv2d(3, 32, 3, padding=1), block(32, 64), block(64, 64), block(96, 32), block(32, 3)]
    )

    def loss(x):
        noise, share = torch.randn_like(x), torch.rand(len(x), 1, 1, 1)
        fine = first(x * share.sqrt() + noise * (1 - share).sqrt())
        coarse = down(F.avg_pool2d(fine, 2))
        return F.mse_loss(last(up(torch.cat([F.interpolate(coarse + middle(coarse), scale_factor=2), fine], 1))), noise)

    return training(jit, net, loss), lambda: (torch.randn(16, 3, 32, 32),)


def spectral(jit):
    """A Fourier neural operator. The complex numbers are PyTorch's to compute."""
    net = nn.ModuleDict(
        dict(
            lift=nn.Linear(1, 64), mix=nn.ModuleList(nn.Conv1d(64, 64, 1) for _ in range(4)), out=perceptron(64, 128, 1)
        )
    )
    net.modes = nn.Parameter(torch.randn(4, 64, 64, 16, 2) / 64)

    def loss(x):
        h = net.lift(x).transpose(1, 2)
        for mix, modes in zip(net.mix, net.modes):
            low = torch.einsum("bix,iox->box", torch.fft.rfft(h)[..., :16], torch.view_as_complex(modes))
            h = F.gelu(torch.fft.irfft(low, 512) + mix(h))
        return F.mse_loss(net.out(h.transpose(1, 2)), x.cumsum(1) / 23)

    return training(jit, net, loss), lambda: (torch.randn(16, 512, 1),)


def experts(jit):
    router, *pool = net = nn.ModuleList(
        [nn.Linear(128, 4), *(perceptron(128, 256, 128, activation=nn.GELU) for _ in range(4))]
    )

    def loss(x):
        (share, chosen), y = router(x).softmax(-1).max(-1), torch.zeros_like(x)
        for number, expert in enumerate(pool):
            (rows,) = torch.where(chosen == number)
            y.index_add_(0, rows, expert(x[rows]) * share[rows, None])
        return F.mse_loss(y, x)

    return training(jit, net, loss), lambda: (torch.randn(1024, 128),)


def dropped_layers(jit):
    layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(128), perceptron(128, 256, 128)) for _ in range(12))

    def loss(x):
        for layer in layers:
            x = x + layer(x) if random.random() > 0.1 else x
        return x.square().mean()

    return training(jit, layers, loss), lambda: (torch.randn(128, 128),)


def generating(jit):
    model = jit(transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, pad_token_id=0)).eval())
    options = dict(
        do_sample=False, min_new_tokens=12, max_new_tokens=12, return_dict_in_generate=True, output_logits=True
    )
    return lambda x: model.generate(x, **options).logits[0].std(), lambda: (
        torch.randint(3, 4099, (1, random.randint(5, 200))),
    )


JOBS = [
    readme,
    policy,
    sampled_graphs,
    padded_text,
    checkpointed,
    small_images,
    denoiser,
    spectral,
    experts,
    dropped_layers,
    generating,
]


def seed(number):
    torch.manual_seed(number)
    random.seed(number)


def race(job):
    """Our speed, PyTorch's milliseconds a step, and whether the first losses agree."""
    import anfold

    sides = []
    for jit in (lambda function: function, anfold.jit):
        seed(0)
        sides.append(job(jit))

    def turn(number, count):
        for step, batch in sides:
            seed(number)
            batches = [batch() for _ in range(count)]
            time.sleep(0.1)
            start = time.perf_counter()
            losses = [float(step(*data)) for data in batches]
            yield (time.perf_counter() - start) / count, losses

    (seconds, wanted), (_, found) = turn(1, WARM_STEPS)
    times = [[each for each, _ in turn(2 + number, max(3, int(TURN_S / seconds)))] for number in range(TURNS)]
    agrees = torch.allclose(torch.tensor(found[:5]), torch.tensor(wanted[:5]), rtol=2e-3, atol=1e-5)
    return statistics.median(a / b for a, b in times), statistics.median(a for a, _ in times) * 1e3, int(agrees)


def main(jobs=JOBS, mean_bar=MEAN):
    jobs = {job.__name__: job for job in jobs}
    if sys.argv[1:2] == ["--one"]:
        return print(*race(jobs[sys.argv[2]]))
    speeds, differing = {}, []
    for name in sys.argv[1:] or jobs:
        speeds[name], ms, agrees = map(
            float, subprocess.check_output([sys.executable, sys.argv[0], "--one", name]).split()[-3:]
        )
        differing += [] if agrees else [name]
        print(f"{name:19}PyTorch {ms:7.2f} ms  {speeds[name]:.2f}x  {'agrees' if agrees else 'DIFFERS'}", flush=True)
    mean, worst = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.get)
    print(
        f"mean {mean:.2f}x (bar {mean_bar}), worst {worst} {speeds[worst]:.2f}x (bar {WORST}), "
        f"losses differ on {differing or 'none'}"
    )
    return mean < mean_bar or speeds[worst] < WORST or bool(differing)


if __name__ == "__main__":
    sys.exit(main())
