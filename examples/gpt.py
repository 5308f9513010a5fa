"""Train a character-level GPT on a UTF-8 text file, then write a sample. The defaults are nanoGPT's CPU recipe."""

import argparse
import math
from pathlib import Path

from tqdm import trange

import anfold as torch
from anfold import nn
from anfold.nn import functional as F


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, dim=2)
        q, k, v = (part.view(*x.shape[:2], self.heads, -1).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, characters, context, width, heads, layers):
        super().__init__()
        self.token, self.place = nn.Embedding(characters, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(layers)])
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                joins_residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers if joins_residual else 1))

    def forward(self, ids):
        return F.linear(self.norm(self.blocks(self.token(ids) + self.place.weight)), self.token.weight)

    def loss(self, windows):
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(model, ids, args):
    matrices, gains = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99))
    schedulers, warm_up = torch.optim.lr_scheduler, max(1, args.steps // 20)
    rise = schedulers.LinearLR(optimizer, 1 / warm_up, total_iters=warm_up)
    fall = schedulers.CosineAnnealingLR(optimizer, max(1, args.steps - warm_up), eta_min=1e-4)
    scheduler = schedulers.SequentialLR(optimizer, [rise, fall], [warm_up])

    @torch.jit
    def step():
        starts = torch.randint(len(ids) - args.context, (args.batch, 1), device=ids.device)
        optimizer.zero_grad()
        loss = model.loss(ids[starts + torch.arange(args.context + 1, device=ids.device)])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    for _ in (progress := trange(args.steps, desc="training")):
        progress.set_postfix_str(f"loss {step():.3f}", refresh=False)
        scheduler.step()


@torch.no_grad()
def evaluate(model, ids, context):
    """The mean loss over all of `ids`, cut into windows."""
    starts = torch.arange(0, len(ids) - context, context, device=ids.device)
    windows = ids[starts[:, None] + torch.arange(context + 1, device=ids.device)]
    return sum(model.loss(batch).item() * len(batch) for batch in windows.split(64)) / len(windows)


@torch.no_grad()
def sample(model, window, length):
    """`length` characters that continue `window`."""

    @torch.jit
    def extend(window):
        chosen = torch.multinomial(F.softmax(model(window[None])[0, -1] / 0.8, dim=0), 1)
        return torch.cat([window[1:], chosen])

    for _ in range(length):
        window = extend(window)
        yield window[-1].item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="its last tenth is held out")
    for name, default in dict(steps=2000, batch=12, context=64, width=128, heads=4, layers=4, sample=400).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as cause:
        parser.error(f"cannot read {args.text} as UTF-8 text: {cause}")
    if len(text) // 10 <= args.context:
        parser.error(f"{args.text} has {len(text)} characters, and {10 * (args.context + 1)} are the least to train on")

    torch.manual_seed(args.seed)
    characters = sorted(set(text))
    numbers = {character: number for number, character in enumerate(characters)}
    ids = torch.tensor([numbers[character] for character in text], device=args.device)
    training, held_out = ids[: len(ids) * 9 // 10], ids[len(ids) * 9 // 10 :]
    print(f"{len(text):,} characters, {len(characters)} distinct")
    model = GPT(len(characters), args.context, args.width, args.heads, args.layers).to(args.device)
    train(model, training, args)
    print(f"validation loss: {evaluate(model, held_out, args.context):.4f}\n")
    print("".join(characters[number] for number in sample(model, held_out[: args.context], args.sample)))


if __name__ == "__main__":
    main()
