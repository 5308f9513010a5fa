"""The Python of a step: ours over PyTorch eager's, on models so narrow that their arithmetic is next to nothing.

    python python_cost.py

They are as deep as the real ones. A GPU, or 16 cores, can go no faster than this. Passes when no ratio is above 0.65.
"""

import statistics
import sys
import time

import torch
import transformers

BAR = 0.65
NARROW = dict(vocab_size=16, hidden_size=8, num_attention_heads=2)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
TOKENS, PIXELS = torch.arange(8).view(2, 4), torch.randn(2, 3, 33, 33)
MODELS = {
    "gpt2": (
        "GPT2LMHeadModel",
        NARROW | dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False, bos_token_id=0, eos_token_id=0),
        TOKENS,
        TOKENS,
    ),
    "bert": ("BertForSequenceClassification", NARROW | NO_DROPOUT | dict(intermediate_size=8), TOKENS, torch.arange(2)),
    "llama": (
        "LlamaForCausalLM",
        NARROW | dict(intermediate_size=8, num_hidden_layers=30, use_cache=False),
        TOKENS,
        TOKENS,
    ),
    "resnet": ("ResNetForImageClassification", dict(embedding_size=4, hidden_sizes=[16] * 4), PIXELS, torch.arange(2)),
}


def make_step(name, fused):
    kind, options, x, y = MODELS[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**options)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=fused)

    def step():
        optimizer.zero_grad()
        loss = model(x, labels=y).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def milliseconds(step):
    start = time.perf_counter()
    float(step())
    return (time.perf_counter() - start) * 1e3


def main():
    import anfold

    torch.set_num_threads(1)
    anfold.set_num_threads(1)
    ratios = []
    for name in MODELS:
        for fused in (None, True):
            steps = make_step(name, fused), anfold.jit(make_step(name, fused))
            times = [[milliseconds(step) for step in steps] for _ in range(24)][4:]
            theirs, ours = (statistics.quantiles(each)[0] for each in zip(*times))
            ratios.append(ours / theirs)
            print(
                f"{name:8}{'fused' if fused else 'default':8}PyTorch {theirs:6.1f} ms, "
                f"ours {ours:6.1f} ms: {ratios[-1]:.2f}",
                flush=True,
            )
    print(f"our Python over PyTorch's: {min(ratios):.2f} to {max(ratios):.2f} (bar {BAR})")
    return max(ratios) > BAR


if __name__ == "__main__":
    sys.exit(main())
