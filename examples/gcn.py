"""Classify the nodes of a graph with a two-layer graph convolutional network (Kipf and Welling 2017).

The .npz file holds x [nodes, features], y [nodes], edge_index [2, edges], and the nodes of each part in train_idx,
val_idx and test_idx. Edges are taken as undirected.
"""

import argparse
import statistics
import zipfile

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import anfold as torch
from anfold import nn
from anfold.nn import functional as F


class Graph:
    def __init__(self, arrays, device):
        def load(name, dtype=torch.int64):
            return torch.tensor(arrays[name], dtype=dtype, device=device)

        x, self.y = load("x", torch.float32), load("y").flatten()
        self.x = F.normalize(x, p=1, dim=1)
        self.train, self.val, self.test = (
            load(name).nonzero()[:, 0] if arrays[name].dtype == bool else load(name)
            for name in ("train_idx", "val_idx", "test_idx")
        )
        edges = arrays["edge_index"].astype(np.int64)
        if edges.ndim != 2 or len(edges) != 2:
            raise ValueError(f"edge_index must have the shape [2, edges], got {list(edges.shape)}")
        loops = np.tile(np.arange(len(x)), (2, 1))
        self.source, self.target = torch.tensor(
            np.unique(np.hstack([edges, edges[::-1], loops]), axis=1), device=device
        )
        scale = torch.bincount(self.target).float().rsqrt()
        self.weight = (scale[self.source] * scale[self.target])[:, None]

    def spread(self, h):
        """Each node's weighted sum over itself and its neighbours. Compiled, this is one loop over the edges."""
        return torch.zeros_like(h).index_add(0, self.target, h[self.source] * self.weight)


class GCN(nn.Module):
    def __init__(self, features, classes, hidden=16):
        super().__init__()
        self.first, self.second = nn.Linear(features, hidden, bias=False), nn.Linear(hidden, classes, bias=False)
        self.dropout = nn.Dropout(0.5)
        for weight in self.parameters():
            nn.init.xavier_uniform_(weight)

    def forward(self, graph):
        h = F.relu(graph.spread(self.first(self.dropout(graph.x))))
        return graph.spread(self.second(self.dropout(h)))


def train(graph, epochs, progress):
    """The validation accuracy after each epoch, and the test accuracy after the last."""
    model = GCN(graph.x.shape[1], int(graph.y.max()) + 1).to(graph.x.device)
    groups = [{"params": model.first.parameters(), "weight_decay": 5e-4}, {"params": model.second.parameters()}]
    optimizer = torch.optim.Adam(groups, lr=0.01)

    @torch.jit
    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(graph)[graph.train], graph.y[graph.train]).backward()
        optimizer.step()

    @torch.jit
    @torch.no_grad()
    def accuracy(nodes):
        return (model(graph)[nodes].argmax(1) == graph.y[nodes]).float().mean()

    curve = []
    for _ in range(epochs):
        model.train()
        step()
        model.eval()
        curve.append(accuracy(graph.val).item())
        progress.update()
    return curve, accuracy(graph.test).item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="an .npz file")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=10, help="how many runs to average")
    parser.add_argument("--plot", default="gcn.png")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    try:
        graph = Graph(np.load(args.graph), args.device)
    except (OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile) as cause:
        parser.error(f"cannot read a graph from {args.graph}: {cause}")

    axes = Figure(layout="constrained").subplots(subplot_kw={"xlabel": "epoch", "ylabel": "validation accuracy"})
    scores = []
    with tqdm(total=args.seeds * args.epochs, desc="training") as progress:
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            curve, score = train(graph, args.epochs, progress)
            axes.plot(curve, linewidth=1)
            scores.append(100 * score)
    axes.figure.savefig(args.plot)
    print(f"test accuracy: {statistics.mean(scores):.2f}% ± {statistics.pstdev(scores):.2f} over {args.seeds} seeds")
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
