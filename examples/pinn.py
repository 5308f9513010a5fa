"""Solve Burgers' equation, u_t + u u_x = (0.01 / pi) u_xx, with a physics-informed network (Raissi et al. 2019).

The .mat file holds a grid x, t and the exact solution usol [x, t]. Training sees only points on its edge: the
start and the two ends. The inside measures the error.
"""

import argparse
import math

import scipy.io
from matplotlib.figure import Figure
from tqdm import tqdm

import anfold as torch
from anfold import nn

VISCOSITY = 0.01 / math.pi


class Network(nn.Module):
    def __init__(self, low, high, layers, width=20):
        super().__init__()
        self.register_buffer("centre", (low + high) / 2)
        self.register_buffer("radius", (high - low) / 2)
        linears = [nn.Linear(inputs, width) for inputs in [2] + [width] * (layers - 1)] + [nn.Linear(width, 1)]
        for linear in linears:
            nn.init.xavier_normal_(linear.weight)
            nn.init.zeros_(linear.bias)
        self.layers = nn.ModuleList(linears)

    def forward(self, points):
        h = (points - self.centre) / self.radius
        for layer in self.layers[:-1]:
            h = torch.tanh(layer(h))
        return self.layers[-1](h)[:, 0]


def residual(model, points):
    """By how much the network misses the equation at each point (x, t)."""
    points = points.detach().requires_grad_()
    u = model(points)
    u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
    return u_t + u * u_x - VISCOSITY * u_xx


def train(model, edge, edge_values, inside, iterations):
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=10, max_eval=50, history_size=50, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    @torch.jit
    def closure():
        optimizer.zero_grad()
        loss = (model(edge) - edge_values).square().mean() + residual(model, inside).square().mean()
        loss.backward()
        return loss.detach()

    for _ in (progress := tqdm(range(0, iterations, 10), "L-BFGS", unit_scale=10)):
        progress.set_postfix_str(f"loss {optimizer.step(closure):.2e}", refresh=False)


def plot(path, x, t, exact, found):
    field, cut = Figure(figsize=(10, 4), layout="constrained").subplots(1, 2)
    field.figure.colorbar(field.pcolormesh(t, x, found, cmap="RdBu_r"), label="u")
    field.set(xlabel="t", ylabel="x", title="the network's solution")
    middle = len(t) // 2
    cut.plot(x, exact[:, middle], x, found[:, middle], "--")
    cut.set(xlabel="x", ylabel="u", title=f"t = {t[middle]:.2f}")
    cut.legend(["exact", "network"])
    field.figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solution", help="a .mat file")
    parser.add_argument("--iterations", type=int, default=4000)
    parser.add_argument("--points", type=int, default=10_000, help="where the equation is enforced")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="pinn.png")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    try:
        data = scipy.io.loadmat(args.solution)
        x, t, exact = (torch.tensor(data[name].real, dtype=torch.float32).squeeze() for name in ("x", "t", "usol"))
    except (OSError, ValueError, LookupError, scipy.io.matlab.MatReadError) as cause:
        parser.error(f"cannot read x, t and usol from {args.solution}: {cause!r}")
    if exact.shape != (len(x), len(t)):
        parser.error(f"usol must have the shape [x, t] = {[len(x), len(t)]}, got {list(exact.shape)}")

    torch.manual_seed(args.seed)
    table = torch.stack([*torch.meshgrid(x, t, indexing="ij"), exact], dim=2).to(args.device)
    edge = torch.cat([table[:, 0], table[0], table[-1]])
    known = edge[torch.randperm(len(edge))[:100]]
    grid = table[..., :2].reshape(-1, 2)
    low, high = grid.amin(0), grid.amax(0)
    inside = torch.cat([low + (high - low) * torch.rand(args.points, 2, device=args.device), edge[:, :2]])
    model = Network(low, high, args.layers).to(args.device)
    train(model, known[:, :2], known[:, 2], inside, args.iterations)

    found = model(grid).detach().view_as(exact).cpu()
    plot(args.plot, x.numpy(), t.numpy(), exact.numpy(), found.numpy())
    print(f"relative L2 error: {(found - exact).norm() / exact.norm():.2e}")
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
