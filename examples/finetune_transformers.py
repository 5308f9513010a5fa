"""Fine-tune a language model of Hugging Face's `transformers` on a text, with and without `anfold.jit`.

The model, the optimiser and the tensors are PyTorch's own. Both runs start from the same weights and see the same
batches, with dropout off, so their losses can be compared. They use a GPU if PyTorch finds one.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import anfold


def load(name, device):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(device).eval()  # which switches dropout off


def train(model, batches, rate, compiled):
    """Trains `model`, and prints its times and losses."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)

    def step(ids):
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    if compiled:
        step = anfold.jit(step)  # the one line

    label, losses, seconds = "anfold.jit" if compiled else "PyTorch", [], []
    for ids in tqdm(batches, desc=label, unit="step"):
        start = time.perf_counter()
        losses.append(step(ids).item())
        seconds.append(time.perf_counter() - start)
    times = f"{1000 * statistics.median(seconds[1:]):.1f} ms per step, after a first step of {seconds[0]:.1f} s"
    print(f"{label} on {batches.device}: {times}; first loss: {losses[0]:.4f}, last loss: {losses[-1]:.4f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    for name, default in dict(steps=20, batch=4, context=128, seed=0).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="the folder for the trained model")
    found = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=found, help=f"default: {found}")
    args = parser.parse_args(argv)
    if args.steps < 2 or args.context < 2 or args.batch < 1:
        parser.error("--steps and --context must be at least 2, and --batch at least 1")
    if args.output.is_file():
        parser.error(f"--output must be a folder, and {args.output} is a file")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as cause:
        parser.error(f"cannot read {args.text} as UTF-8 text: {cause}")
    if not text.strip():
        parser.error(f"{args.text} is empty")
    try:
        tokenizer, model = AutoTokenizer.from_pretrained(args.model), load(args.model, args.device)
    except (OSError, ValueError, RuntimeError, AssertionError) as cause:
        parser.error(f"cannot load {args.model} on {args.device}: {cause}")
    if args.context > (longest := getattr(model.config, "max_position_embeddings", args.context)):
        parser.error(f"--context is {args.context}, and the model takes {longest}")
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < args.context:
        parser.error(f"{args.text} has {len(ids)} tokens, and --context is {args.context}")

    torch.manual_seed(args.seed)
    starts = torch.randint(len(ids) - args.context + 1, (args.steps, args.batch, 1))
    batches = ids[starts + torch.arange(args.context)].to(args.device)
    train(model, batches, args.lr, compiled=False)
    model = load(args.model, args.device)
    train(model, batches, args.lr, compiled=True)
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    print(f"saved the model that anfold.jit trained in {args.output}")


if __name__ == "__main__":
    main()
