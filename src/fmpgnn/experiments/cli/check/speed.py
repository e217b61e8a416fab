"""A training step of ``FramletConv`` against ``ChebConv`` of the same order."""

import statistics
import time
from collections.abc import Callable

import torch
from torch_geometric.nn import ChebConv

import fmpgnn
from fmpgnn.experiments.training.capture import captured

CHANNELS, EDGES_PER_NODE = 64, 10
# The small graph has about Cora's nodes. The large one fits a small card, or takes seconds on a CPU.
SIZES = {"cuda": (2_700, 100_000), "cpu": (2_700, 20_000)}
_WARM_UPS, _MOST_REPEATS, _SECONDS = 4, 50, 1.0


def compare(num_nodes: int, device: torch.device) -> tuple[int, dict[str, float]]:
    """The order, and each contender's milliseconds for the forward and backward pass on a random graph."""
    pairs = torch.randint(num_nodes, (2, num_nodes * EDGES_PER_NODE // 2), device=device)
    edge_index = torch.cat([pairs, pairs.flip(0)], 1)
    x = torch.randn(num_nodes, CHANNELS, device=device).requires_grad_()
    graph, ours = fmpgnn.prepare(edge_index, num_nodes=num_nodes), fmpgnn.FramletConv(CHANNELS).to(device)
    theirs = ChebConv(CHANNELS, CHANNELS, K=ours.order + 1).to(device)

    def step_of(layer: torch.nn.Module, edges: object) -> Callable[[], object]:
        return lambda: torch.autograd.grad(layer(x, edges).square().mean(), [x, *layer.parameters()])

    steps = {"ChebConv": step_of(theirs, edge_index), "FramletConv": step_of(ours, graph)}
    if device.type == "cuda":
        steps["captured"] = captured(steps["FramletConv"], ours)
    return ours.order, {name: _milliseconds(step, device) for name, step in steps.items()}


def _milliseconds(step: Callable[[], object], device: torch.device) -> float:
    def timed() -> float:
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    for _ in range(_WARM_UPS if device.type == "cuda" else 1):
        timed()
    times = [timed()]
    while len(times) < _MOST_REPEATS and sum(times) < _SECONDS:
        times.append(timed())
    return 1000 * statistics.median(times)
