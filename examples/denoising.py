"""Denoise signals on a geometric graph with PyGSP's filters and with ours, and draw one. It needs pygsp.

All get the same graph, choose their settings on the same training signals, and are scored on others.
"""

import argparse
import itertools

import numpy as np
import pygsp
import torch
from matplotlib.figure import Figure
from torch_geometric.utils import to_scipy_sparse_matrix, to_undirected

from fmpgnn import FrameletShrinkConv, graph_filter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="denoising.png")
parser.add_argument("--epochs", type=int, default=200)
args = parser.parse_args()

torch.manual_seed(0)
position = torch.rand(2500, 2)
nearest = (position[:, None] - position).norm(dim=-1).topk(9, largest=False).indices[:, 1:]
edge_index = to_undirected(torch.stack([torch.arange(2500).repeat_interleave(8), nearest.flatten()]))
graph = pygsp.graphs.Graph(to_scipy_sparse_matrix(edge_index).tocsr().astype(float))
graph.estimate_lmax()


def signals(count):
    """Gentle waves, each with a raised disc whose rim a plain blur would smear: [count, N, 1]."""
    waves = torch.sin(position @ (4 * torch.randn(count, 2, 1)))
    discs = (position - (0.25 + 0.5 * torch.rand(count, 1, 2))).norm(dim=-1, keepdim=True) < 0.22
    clean = 0.5 * waves + 1.5 * discs
    return clean, clean + 0.4 * torch.randn_like(clean)


training, (clean, noisy) = signals(12), signals(32)


def error(denoise, clean, noisy):
    return (denoise(noisy) - clean).square().mean().sqrt()


def best_of(functions):
    """Of functions on PyGSP's [N, count] arrays, the one that does best on the training signals."""
    denoisers = [lambda x, f=f: torch.from_numpy(f(x[..., 0].T.numpy()).T[..., None]) for f in functions]
    return min(denoisers, key=lambda denoise: error(denoise, *training))


def learned(denoise, parameters):
    optimizer = torch.optim.Adam(parameters, lr=0.03)
    for _ in range(args.epochs):
        optimizer.zero_grad()
        error(denoise, *training).backward()
        optimizer.step()
    return denoise


def wavelet_shrinkage(bank, threshold):
    def denoise(x):
        bands = bank.analyze(x)
        bands[..., 1:] -= bands[..., 1:].clip(-threshold, threshold)
        return bank.synthesize(bands)

    return denoise


def heat(x):
    return graph_filter(
        x, edge_index, lambda lam: torch.exp(-log_time.exp() * lam), laplacian="combinatorial"
    )


log_time = torch.zeros((), requires_grad=True)
layer = FrameletShrinkConv(
    1, 1, bank="linear", levels=3, laplacian="random_walk", init="identity", threshold=0.3, bias=False
)
torch.nn.init.ones_(layer.weight)
banks = [
    kind(graph, Nf=count) for kind in (pygsp.filters.Meyer, pygsp.filters.Itersine) for count in (3, 5, 8)
]
contenders = {
    "PyGSP, heat": best_of(pygsp.filters.Heat(graph, scale).filter for scale in np.geomspace(1, 30, 30)),
    "graph_filter, heat": learned(heat, [log_time]),
    "PyGSP, wavelets": best_of(
        itertools.starmap(wavelet_shrinkage, itertools.product(banks, (0.1, 0.15, 0.2, 0.3, 0.45, 0.7)))
    ),
    "FrameletShrinkConv": learned(lambda x: layer(x, edge_index), layer.parameters()),
}

panels = {"Clean": clean, "Noisy": noisy}
with torch.no_grad():
    for name, denoise in contenders.items():
        print(title := f"{name}: RMS error {error(denoise, clean, noisy):.3f}")
        panels[title] = denoise(noisy)
figure = Figure(figsize=(10, 7), layout="constrained")
for axes, (title, signal) in zip(figure.subplots(2, 3).T.flat, panels.items(), strict=True):
    axes.scatter(*position.T, c=signal[0].flatten(), s=14, vmin=-1, vmax=2.2)
    axes.set(xticks=[], yticks=[], aspect="equal")
    axes.set_title(title, size=10)
figure.savefig(args.output, dpi=80)
