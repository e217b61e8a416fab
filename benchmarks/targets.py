"""The headline ratios, as Markdown tables: python benchmarks/targets.py [--device D] [table ...]

Everything is float32 at 64 channels, forward and backward. Run it on an idle machine.
"""

import argparse
import copy
import os
import warnings

import torch
from torch_geometric.nn import ChebConv, GCNConv

import baselines
import graphs
from fmpgnn import FLodeConv, FMPODEBlock, FramletConv, clear_cache
from timing import (
    hardware,
    in_fresh_process,
    median,
    milliseconds,
    once,
    peak_gib,
    print_table,
    ratio,
    training_step,
)

WIDTH = 64
MID_SIZED = ("squirrel", "tolokers", "heavy-50k")


def problem(name, device, undirected=True, dtype=torch.float32):
    edge_index, num_nodes = graphs.load(name, undirected)
    return torch.randn(num_nodes, WIDTH, dtype=dtype, device=device, requires_grad=True), edge_index.to(
        device
    )


def conv(device):
    def rows():
        for name in MID_SIZED:
            x, edge_index = problem(name, device)
            layer, matrix = FramletConv(WIDTH).to(device), baselines.normalized_csr(edge_index, len(x))
            ours = median(training_step(layer, x, edge_index))
            others = [
                (ChebConv(WIDTH, WIDTH, layer.order + 1), edge_index, 20),
                (baselines.SparsePolynomial(WIDTH), matrix, 4),
                (GCNConv(WIDTH, WIDTH, cached=True), edge_index, 3),
            ]
            times = [
                (median(training_step(other.to(device), x, graph)), target) for other, graph, target in others
            ]
            yield name, milliseconds(ours), *(ratio(time / ours, target) for time, target in times)

    header = ["Graph", "ms", "`ChebConv` (20×)", "`torch.sparse.mm` (4×)", "One cached `GCNConv` (3×)"]
    print_table("`FramletConv`", header, rows())


def ode(device):
    def rows():
        for name in ("cora", *MID_SIZED):
            x, edge_index = problem(name, device)
            for mixing in ("diagonal", "full"):
                options = {"time": 4.0, "mixing": mixing}
                blocks = [
                    FMPODEBlock(WIDTH, **options, **own) for own in ({}, {"method": "dopri5"}, {"tol": 1e-9})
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
                ours, theirs = (median(training_step(block, x, edge_index)) for block in blocks)
                yield (
                    name,
                    mixing,
                    milliseconds(ours),
                    ratio(theirs / ours, 20),
                    *(f"{e:.1e}" for e in errors),
                )

    header = ["Graph", "Mixing", "ms", "dopri5 (20×)", "Error", "Error of dopri5"]
    print_table("`FMPODEBlock` at T = 4", header, rows())


def flode(device):
    def rows():
        for name, undirected, first_target, warm_target in [
            ("chameleon", False, 6, 10),
            ("chameleon", True, 2, 10),
            ("squirrel", False, 10, 8),
            ("squirrel", True, 2, 0),
            ("cora", True, 0, 4),
        ]:
            x, edge_index = problem(name, device, undirected, torch.complex64)
            modules = [FLodeConv(WIDTH, steps=5).to(device), baselines.PublishedFLode(WIDTH, 5).to(device)]
            copy.deepcopy(modules[0])(x, edge_index[:, :100])  # Loads scipy.
            clear_cache()
            first = [once(lambda m=module, x=x, e=edge_index: m(x, e)) for module in modules]
            warm = [median(training_step(module, x, edge_index)) for module in modules]
            yield (
                name + ("" if name == "cora" else ", undirected" if undirected else ", directed"),
                f"{first[0]:.2f}",
                ratio(first[1] / first[0], first_target) + (f" of {first_target}×" if first_target else ""),
                milliseconds(warm[0]),
                ratio(warm[1] / warm[0], warm_target) + (f" of {warm_target}×" if warm_target else ""),
            )

    header = ["Graph", "First call, s", "Published method", "Five steps, ms", "Published method"]
    print_table("`FLodeConv`, exact", header, rows())


LARGE_LAYERS = {
    "`FLodeConv`, polynomial of degree 15": lambda: FLodeConv(WIDTH, solver="polynomial"),
    "`FramletConv`": lambda: FramletConv(WIDTH),
    "`FMPODEBlock`": lambda: FMPODEBlock(WIDTH, time=4.0),
}


def large_case(label, num_nodes, num_edges, device):
    edge_index, _ = graphs.heavy_tailed(num_nodes, num_edges, directed="FLode" in label)
    x = torch.randn(num_nodes, WIDTH, device=device, requires_grad=True)
    seconds = median(training_step(LARGE_LAYERS[label]().to(device), x, edge_index.to(device)))
    return seconds, torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else peak_gib()


def large(device):
    def rows():
        for label in LARGE_LAYERS:
            sizes = [(100_000, 1_000_000), (1_000_000, 5_000_000), (1_000_000, 10_000_000)]
            tenth, half, whole = (in_fresh_process(large_case, label, *size, device) for size in sizes)
            yield label, *(milliseconds(case[0]) for case in (tenth, half, whole)), f"{whole[1]:.1f}"

    header = ["Layer", "100k nodes, 1M edges, ms", "1M, 5M, ms", "1M, 10M, ms", "Peak GiB at 1M, 10M (8)"]
    print_table("A million nodes", header, rows())


def polynomial(device):
    def rows():
        for name in ("cora", "chameleon", "squirrel"):
            x, edge_index = problem(name, device, undirected=False)

            def power(alpha, x=x, edge_index=edge_index, **solver):
                layer = FLodeConv(WIDTH, alpha=alpha, equation="heat", residual=False, **solver).to(device)
                layer.weight.data.fill_(1)
                return layer(x, edge_index).detach()

            for alpha in (0.25, 0.5, 0.75, 1.5):
                exact = power(alpha)
                fits = [power(alpha, solver="polynomial", order=order) for order in (7, 15, 31, 63)]
                fits.append(power(alpha, rank=0.3))
                yield name, alpha, *(f"{100 * (fit - exact).norm() / exact.norm():.2f}" for fit in fits)

    print_table(
        "Error of the polynomial solver, %",
        ["Graph", "α", "Degree 7", "15", "31", "63", "SVD, `rank=0.3`"],
        rows(),
    )


if __name__ == "__main__":
    tables = {table.__name__: table for table in (conv, ode, flode, large, polynomial)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    os.environ.pop("FMPGNN_CACHE", None)  # First calls must factorise.
    warnings.filterwarnings("ignore", "Sparse")
    torch.manual_seed(0)
    print(hardware(args.device))
    for name in args.tables or tables:
        tables[name](args.device)
