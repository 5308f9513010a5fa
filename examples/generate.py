"""Continue a prompt with distilbert/distilgpt2 from Hugging Face, or another model of the GPT-2 family."""

import argparse
import itertools
import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import trange

import anfold as torch
from anfold import nn
from anfold.nn import functional as F


class Dense(nn.Module):
    """A linear layer whose weight is [inputs, outputs], as GPT-2's files have it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(inputs, outputs)), nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, width, heads, length):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": Dense(width, 3 * width), "c_proj": Dense(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": Dense(width, 4 * width), "c_proj": Dense(4 * width, width)})
        # Earlier tokens' keys and values. Their shape never changes, so one compiled program serves every position.
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(length, heads, width // heads), persistent=False)

    def forward(self, x, places):
        q, k, v = self.attn.c_attn(self.ln_1(x)).view(len(x), 3, *self.keys.shape[1:]).unbind(1)
        self.keys[places], self.values[places] = k, v
        visible = torch.arange(len(self.keys), device=x.device) <= places[:, None]
        mixed = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in (q, self.keys, self.values)), visible)
        x = x + self.attn.c_proj(mixed.transpose(0, 1).reshape(x.shape))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, config, length):
        super().__init__()
        width = config["n_embd"]
        self.wte, self.wpe = nn.Embedding(config["vocab_size"], width), nn.Embedding(config["n_positions"], width)
        self.h = nn.ModuleList(Block(width, config["n_head"], length) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(width)

    def load(self, weights):
        """The file also holds attention masks and may prefix its names."""
        named = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
        self.load_state_dict({name: named[name] for name in self.state_dict()})

    def forward(self, ids, places):
        """The logits after each of the tokens `ids`, which stand at `places` in the text."""
        x = self.wte(ids) + self.wpe(places)
        for block in self.h:
            x = block(x, places)
        return F.linear(self.ln_f(x), self.wte.weight)


def fetch(model, name):
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


@torch.no_grad()
def generate(model, ids, count, temperature, top_k):
    @torch.jit
    def next_token(ids, places):
        logits, candidates = model(ids, places)[-1].topk(top_k)
        return candidates[torch.multinomial(F.softmax(logits / temperature, dim=0), 1)], places[-1:] + 1

    places = torch.arange(len(ids), device=ids.device)
    for _ in trange(count, desc="generating", unit="token"):
        ids, places = next_token(ids, places)
        yield ids.item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top-k", type=int, default=40, help="1 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    if args.temperature <= 0:
        parser.error("--temperature must be positive. For the likeliest text, use --top-k 1")

    config = json.loads(Path(fetch(args.model, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(fetch(args.model, "tokenizer.json"))
    prompt = tokenizer.encode(args.prompt).ids or [config["eos_token_id"]]
    if (length := len(prompt) + args.tokens) > config["n_positions"]:
        parser.error(f"the prompt and --tokens make {length} tokens, and the model takes {config['n_positions']}")
    model = GPT2(config, length)
    model.load(torch.load(fetch(args.model, "model.safetensors")))
    torch.manual_seed(args.seed)
    ids = torch.tensor(prompt, device=args.device)
    tokens = generate(model.to(args.device), ids, args.tokens, args.temperature, args.top_k)
    print(tokenizer.decode([*prompt, *itertools.takewhile(lambda token: token != config["eos_token_id"], tokens)]))


if __name__ == "__main__":
    main()
