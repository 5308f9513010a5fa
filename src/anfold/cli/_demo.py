"""`anfold demo`: a residual network learns handwritten digits (Alpaydin and Kaynak, CC BY 4.0; see digits.txt)."""

import statistics
import time
from collections.abc import Iterator
from importlib import resources

import numpy as np
from tqdm import tqdm

import anfold
from anfold import Tensor, nn
from anfold.nn import functional as F
from anfold.utils.data import DataLoader, TensorDataset

HELD_OUT = 360  # a fifth of the images
BATCH = 64
EPOCHS = 20  # accuracy has levelled off by then
EAGER_STEPS = 12  # enough for a median that the first step, which compiles the eager kernels, does not move
WIDTH = 32


def _conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_conv_norm(width, width), nn.ReLU(), _conv_norm(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def _network() -> nn.Module:
    fine = [_conv_norm(1, WIDTH), nn.ReLU(), _Residual(WIDTH)]
    coarse = [_conv_norm(WIDTH, WIDTH, stride=2), nn.ReLU(), _Residual(WIDTH)]
    return nn.Sequential(*fine, *coarse, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10))


def _shuffled_digits(device: str) -> tuple[Tensor, Tensor]:
    with resources.as_file(resources.files(__package__) / "digits.csv.gz") as path:
        table = anfold.tensor(np.loadtxt(path, delimiter=",", dtype=np.int64), device=device)
    table = table[anfold.randperm(len(table), device=device)]
    return table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64]


def _train(model: nn.Module, images: Tensor, labels: Tensor) -> Iterator[float]:
    """Takes the first steps eagerly and the rest compiled, and yields the seconds of each."""
    loader = DataLoader(TensorDataset(images, labels), BATCH, shuffle=True, drop_last=True)
    steps = EPOCHS * len(loader)
    optimizer = anfold.optim.AdamW(model.parameters(), weight_decay=0.05)
    scheduler = anfold.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps)

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        return loss.detach()

    compiled = anfold.jit(step)
    progress = tqdm((batch for _ in range(EPOCHS) for batch in loader), "training", steps, unit="step")
    for number, batch in enumerate(progress):
        start = time.perf_counter()
        loss = (step if number < EAGER_STEPS else compiled)(*batch).item()
        yield time.perf_counter() - start
        scheduler.step()
        progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)


def run_demo(device: str, seed: int) -> None:
    anfold.manual_seed(seed)
    images, labels = _shuffled_digits(device)
    model = _network().to(device)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"A residual network of {size:,} parameters learns from {len(images) - HELD_OUT:,} handwritten digits.")
    print(f"Another {HELD_OUT} are held out to test it.", flush=True)
    seconds = list(_train(model, images[HELD_OUT:], labels[HELD_OUT:]))
    eager, compiled = statistics.median(seconds[:EAGER_STEPS]), statistics.median(seconds[EAGER_STEPS:])
    print(f"compile time: {max(0, seconds[EAGER_STEPS] - compiled):.2f} s")
    print(f"eager step: {eager * 1e3:.2f} ms")
    print(f"compiled step: {compiled * 1e3:.2f} ms")
    with anfold.no_grad():
        guesses = model.eval()(images[:HELD_OUT]).argmax(1)
    print(f"test accuracy: {(guesses == labels[:HELD_OUT]).float().mean().item():.1%}")
