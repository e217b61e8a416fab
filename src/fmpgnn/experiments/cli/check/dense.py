"""The layers' mathematics in dense float64 on the CPU. No sparse kernel or polynomial takes part."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class DenseGraph:
    """A connected graph without loops, duplicates or edges in both directions."""

    def __init__(self, edge_index: Tensor, edge_weight: Tensor, num_nodes: int) -> None:
        source, target = edge_index
        self.directed = edge_weight.new_zeros(num_nodes, num_nodes).index_put((target, source), edge_weight)

    def laplacian(self, *, self_loops: bool = True) -> Tensor:
        identity = torch.eye(len(self.directed), dtype=torch.float64)
        return identity - _normalized(self.directed + self.directed.T + self_loops * identity)


def _normalized(adjacency: Tensor) -> Tensor:
    return adjacency.sum(1, keepdim=True).rsqrt() * adjacency * adjacency.sum(0).rsqrt()


def _filtered(x: Tensor, laplacian: Tensor, gains: Callable[[Tensor], Tensor]) -> Tensor:
    """``x`` under ``gains``, which takes a column of eigenvalues to ``[..., N, 1 or F]``."""
    eigenvalues, vectors = torch.linalg.eigh(laplacian)
    return vectors @ (gains(eigenvalues.unsqueeze(1)) * (vectors.T @ x))


def _haar_bands(eigenvalues: Tensor) -> Tensor:
    """The low pass and the two high passes of two levels of Haar framelets."""
    first, second = eigenvalues / 4, eigenvalues / 2
    return torch.stack([first.cos() * second.cos(), first.sin(), first.cos() * second.sin()])


def framelet_conv(layer: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    eigenvalues, vectors = torch.linalg.eigh(graph.laplacian())
    out = vectors @ torch.einsum("ni,nio->no", vectors.T @ x, layer.response(eigenvalues)) + layer.bias
    return out + x if layer.residual else out


def ode_block(layer: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    def gains(eigenvalues: Tensor) -> Tensor:
        low, *highs = _haar_bands(eigenvalues)
        return (layer.time * (low * layer.theta[0] + sum(highs) * layer.theta[1])).exp()

    return _filtered(x, graph.laplacian(), gains)


def shrink_bands(layer: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    return _filtered(x @ layer.weight.T, graph.laplacian(), _haar_bands) * layer.gain.unsqueeze(1)


def shrink_conv(layer: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    bands = shrink_bands(layer, x, graph)
    shrunk = torch.cat([bands[:1], torch.nn.functional.softshrink(bands[1:], layer.threshold)])
    return _filtered(shrunk, graph.laplacian(), _haar_bands).sum(0) + layer.bias


def flode_conv(layer: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    left, values, right = torch.linalg.svd(_normalized(graph.directed))
    power, state = ((left * values**layer.alpha) @ right).to(torch.complex128), x.to(torch.complex128)
    rate = -1j * torch.view_as_complex(layer.step_size) * torch.view_as_complex(layer.weight)
    for _ in range(layer.steps):
        state = state + power @ state * rate
    return state.real


def wave_conv(layer: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    def gains(eigenvalues: Tensor) -> Tensor:
        frequencies = (2 * eigenvalues.clamp(min=0)).sqrt()
        return (layer.times * frequencies).cos() * (-layer.dampings * eigenvalues).exp()

    return _filtered(x, graph.laplacian(), gains) @ layer.weight.T + x @ layer.root.T + layer.bias


def heat_filter(_: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    return torch.linalg.matrix_exp(-graph.laplacian(self_loops=False)) @ x


def energy_pool(_: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    return _filtered(x, graph.laplacian(), _haar_bands).square().sum(1).view(1, -1)


def energy(_: Any, x: Tensor, graph: DenseGraph) -> Tensor:
    return (x * (graph.laplacian() @ x)).sum()
