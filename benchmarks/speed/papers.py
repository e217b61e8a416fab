"""Against the papers' own methods, and the errors of our solvers. These rows are printed as they are."""

from functools import partial

import torch

from benchmarks.speed import baselines, graphs
from benchmarks.speed.features import paper_flode
from benchmarks.speed.matrix import WIDTH, training_step
from benchmarks.speed.timing import once, race
from fmpgnn import FMPODEBlock, clear_cache


def _problem(name, device, undirected=True, dtype=torch.float32):
    data = graphs.load(name, undirected)
    x, upstream = torch.randn(2, data.num_nodes, WIDTH, dtype=dtype, device=device)
    return x, upstream, data.edge_index.to(device)


def _seconds(functions, x, parameters, upstream):
    steps = {index: partial(training_step, f, x, parameters, upstream) for index, f in enumerate(functions)}
    return [reading.seconds for reading in race(steps).values()]


def _ratio(value):
    return f"{value:.1f}×"


def closed_form(name, device):
    x, upstream, edge_index = _problem(name, device)
    for mixing in ("diagonal", "full"):
        blocks = [
            FMPODEBlock(WIDTH, time=4.0, mixing=mixing, **own)
            for own in ({}, {"method": "dopri5"}, {"tol": 1e-9})
        ]
        # Away from the start, as after some training.
        theta = blocks[0].theta.data
        theta = theta + torch.randn_like(theta) * (0.1 if mixing == "diagonal" else 0.1 / WIDTH**0.5)
        for block in blocks:
            block.theta.data.copy_(theta)
            block.to(device)
        with torch.no_grad():
            truth = blocks.pop().double()(x.double(), edge_index)
            errors = [(block(x, edge_index) - truth).norm() / truth.norm() for block in blocks]
        functions = [partial(block, edge_index=edge_index) for block in blocks]
        ours, theirs = _seconds(functions, x, [block.theta for block in blocks], upstream)
        yield {
            "Graph": name,
            "Mixing": mixing,
            "Against dopri5": _ratio(theirs / ours),
            "Error": f"{errors[0]:.1e}",
            "Error of dopri5": f"{errors[1]:.1e}",
        }


# The graph, and whether it is made undirected.
PUBLISHED = [("cora", True), ("chameleon", False), ("chameleon", True), ("squirrel", False)]


def published_flode(name, undirected, device):
    x, upstream, edge_index = _problem(name, device, undirected, torch.complex64)
    layer, factors = paper_flode(WIDTH, steps=5).to(device), []
    layer(x, edge_index[:, :100])  # Loads scipy.
    clear_cache()

    def published(x):
        if not factors:
            u, sigma, vh = (factor[0] for factor in baselines.dense_svd(edge_index, len(x)))
            factors.extend([u.to(x.dtype), sigma, vh.to(x.dtype)])
        return baselines.published_flode(layer, factors, x)

    functions = [partial(layer, edge_index=edge_index), published]
    first = [once(partial(function, x)) for function in functions]
    warm = _seconds(functions, x, list(layer.parameters()), upstream)
    yield {
        "Graph": name + ("" if name == "cora" else ", undirected" if undirected else ", directed"),
        "First call, s": f"{first[0]:.2f}",
        "Faster at first": _ratio(first[1] / first[0]),
        "Five steps, ms": f"{warm[0] * 1e3:.1f}",
        "Faster when warm": _ratio(warm[1] / warm[0]),
    }


def polynomial_error(name, device):
    x, _, edge_index = _problem(name, device, undirected=False)

    def power(alpha, **solver):
        layer = paper_flode(WIDTH, steps=1, alpha=alpha, equation="heat", residual=False, **solver).to(device)
        layer.weight.data.fill_(1)
        return layer(x, edge_index).detach()

    for alpha in (0.25, 0.5, 0.75, 1.5):
        exact = power(alpha)
        fits = {
            f"Degree {order}": power(alpha, solver="polynomial", order=order) for order in (7, 15, 31, 63)
        }
        fits["SVD, `rank=0.3`"] = power(alpha, rank=0.3)
        errors = {label: f"{100 * (fit - exact).norm() / exact.norm():.2f}" for label, fit in fits.items()}
        yield {"Graph": name, "α": alpha} | errors
