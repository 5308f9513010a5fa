"""Learn to draw handwritten digits with a variational autoencoder (Kingma and Welling 2014).

The 8 x 8 digits come with Anfold (Alpaydin and Kaynak, CC BY 4.0), and are rounded to black and white. The loss is the
negative evidence lower bound: at most that many nats describe an image.
"""

import argparse
from importlib import resources

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import anfold as torch
from anfold import nn
from anfold.distributions import Bernoulli, Independent, Normal, kl_divergence

PIXELS = 64
HELD_OUT = 357  # a fifth of the images, which leaves 15 whole batches
BATCH = 96
TEST_DRAWS = 20  # codes for each held-out image, to average the noise out of its loss


class VAE(nn.Module):
    def __init__(self, latent, hidden=128):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, PIXELS))

    def forward(self, images, draws=1):
        """The mean loss of the images."""
        mean, log_deviation = self.encoder(images).chunk(2, -1)
        posterior = Normal(mean, log_deviation.exp())
        pixels = Independent(Bernoulli(logits=self.decoder(posterior.rsample((draws,)))), 1)
        prior = Normal(torch.zeros_like(mean), 1.0)
        return (kl_divergence(posterior, prior).sum(-1) - pixels.log_prob(images)).mean()


def digits(device):
    """The held-out images and the others, as rows of zeros and ones."""
    with resources.as_file(resources.files("anfold.cli") / "digits.csv.gz") as path:
        images = np.loadtxt(path, delimiter=",")[:, :PIXELS] >= 8
    images = torch.tensor(np.random.default_rng(0).permutation(images), dtype=torch.float32, device=device)
    return images[:HELD_OUT], images[HELD_OUT:]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--latent", type=int, default=8, help="the length of an image's code")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="vae.png")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    held_out, images = digits(args.device)
    model = VAE(args.latent).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    @torch.jit
    def step(places):
        optimizer.zero_grad()
        model(images[places]).backward()
        optimizer.step()

    for _ in trange(args.epochs, desc="training"):
        for places in torch.randperm(len(images), device=args.device).view(-1, BATCH):
            step(places)

    with torch.no_grad():
        print(f"held-out loss: {model(held_out, TEST_DRAWS):.2f} nats")
        drawn = model.decoder(torch.randn(8, 8, args.latent, device=args.device)).sigmoid()
    separate_pixels = Independent(Bernoulli((images.sum(0) + 1) / (len(images) + 2)), 1)
    print(f"with independent pixels: {-separate_pixels.log_prob(held_out).mean():.2f} nats")

    sheet = nn.functional.pad(drawn.view(8, 8, 8, 8), (1, 1, 1, 1)).transpose(1, 2).reshape(80, 80)
    axes = Figure(layout="constrained").subplots(subplot_kw={"xticks": [], "yticks": []})
    axes.imshow(sheet.cpu().numpy(), cmap="gray_r")
    axes.figure.savefig(args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
