"""Each layer's output and gradients against the dense reference, and a captured step against an eager one."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

import fmpgnn
from fmpgnn.experiments.cli.check import dense
from fmpgnn.experiments.training.capture import Replay, captured

# The width is no multiple of a kernel's block, and the graph too large for the CPU's dense shortcut.
_NODES, _CHANNELS = 300, 20
_TOL = 1e-6


class Case(NamedTuple):
    build: Callable[[], Module]
    reference: Callable[[Any, Tensor, dense.DenseGraph], Tensor]
    learns_weights: bool = False


class _Function(Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def _heat_filter(x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
    return fmpgnn.graph_filter(x, edge_index, lambda eigenvalues: (-eigenvalues).exp(), edge_weight, tol=_TOL)


_flode = partial(fmpgnn.FLodeConv, _CHANNELS, steps=2, init="normal", step_size=0.5)
CASES = {
    "FramletConv": Case(partial(fmpgnn.FramletConv, _CHANNELS), dense.framelet_conv),
    "FramletConv, narrowing": Case(
        partial(fmpgnn.FramletConv, _CHANNELS, 7, residual=False), dense.framelet_conv
    ),
    "FMPODEBlock": Case(partial(fmpgnn.FMPODEBlock, _CHANNELS, time=2.0, tol=_TOL), dense.ode_block),
    "FrameletShrinkConv": Case(
        partial(fmpgnn.FrameletShrinkConv, _CHANNELS, 7, levels=2, dilation=0.0, init="identity", tol=_TOL),
        dense.shrink_conv,
    ),
    "FLodeConv": Case(partial(_flode, alpha=1.5), dense.flode_conv),
    # An odd whole power is one that the polynomial gives exactly.
    "FLodeConv, polynomial": Case(
        partial(_flode, alpha=3.0, learn_alpha=False, solver="polynomial"), dense.flode_conv
    ),
    "WaveConv": Case(partial(fmpgnn.WaveConv, _CHANNELS, tol=_TOL), dense.wave_conv),
    "graph_filter, learned weights": Case(partial(_Function, _heat_filter), dense.heat_filter, True),
    "framelet_pool": Case(
        partial(_Function, partial(fmpgnn.framelet_pool, reduce="energy", tol=_TOL)), dense.energy_pool
    ),
    "dirichlet_energy": Case(partial(_Function, fmpgnn.dirichlet_energy), dense.energy),
}


def _problem() -> tuple[Tensor, Tensor, Tensor]:
    """Features, edges and weights of a directed ring with chords and a hub."""
    linked = (torch.rand(_NODES, _NODES) < 0.03).triu(2)
    linked[0, 2:] = True
    linked[0, -1] = False  # The ring has the reverse edge.
    nodes = torch.arange(_NODES)
    edge_index = torch.cat([linked.nonzero().T, torch.stack([nodes, nodes.roll(-1)])], 1)
    return torch.randn(_NODES, _CHANNELS), edge_index, torch.rand(edge_index.size(1)) + 0.5


@torch.no_grad()
def _built(case: Case, x: Tensor, graph: dense.DenseGraph) -> Module:
    """The case's layer, away from its start, where zeros and identities could hide a fault."""
    layer = case.build()
    for parameter in layer.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    if isinstance(layer, fmpgnn.FrameletShrinkConv):
        # The gradient jumps at the threshold, so that goes where rounding carries no coefficient across.
        sizes = dense.shrink_bands(copy.deepcopy(layer).double(), x.double(), graph)[1:].abs().flatten()
        middle = sizes.sort().values[len(sizes) // 4 : -len(sizes) // 4]
        widest = int(middle.diff().argmax())
        layer.threshold = float(middle[widest : widest + 2].mean())
    return layer


def _results(out: Tensor, probe: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [out.detach(), *torch.autograd.grad((out * probe).sum(), inputs)]


def _error(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error; NaN if any is."""
    pairs = zip(ours, expected, strict=True)
    errors = [(one.cpu().double() - other.cpu()).norm() / other.cpu().norm() for one, other in pairs]
    return float(torch.stack(errors).max())


def errors(case: Case, device: torch.device) -> tuple[float, float]:
    """The relative errors of the output and of the worst gradient."""
    x, edge_index, weight = _problem()
    exact_x, exact_weight = x.double().requires_grad_(), weight.double().requires_grad_(case.learns_weights)
    graph = dense.DenseGraph(edge_index, exact_weight, _NODES)
    layer = _built(case, x, graph)
    exact_layer = copy.deepcopy(layer).double()

    def learned(module: Module, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in (*tensors, *module.parameters()) if tensor.requires_grad]

    out = case.reference(exact_layer, exact_x, graph)
    probe = torch.randn(out.shape)
    expected = _results(out, probe, learned(exact_layer, exact_x, exact_weight))

    x, weight = x.to(device).requires_grad_(), weight.to(device).requires_grad_(case.learns_weights)
    out = layer.to(device)(x, edge_index.to(device), weight)
    ours = _results(out, probe.to(device), learned(layer, x, weight))
    return _error(ours[:1], expected[:1]), _error(ours[1:], expected[1:])


def capture_error(device: torch.device) -> tuple[float, str | None]:
    """How far a replayed step is from an eager one, and why it ran eagerly if it did."""
    x, edge_index, weight = (tensor.to(device) for tensor in _problem())
    graph = fmpgnn.prepare(edge_index, weight)
    names = ("FramletConv", "FMPODEBlock", "FLodeConv, polynomial", "WaveConv")
    layers = torch.nn.ModuleList(CASES[name].build() for name in names).to(device)

    def eager() -> list[Tensor]:
        out = x
        for layer in layers:
            out = layer(out, graph)
        return _results(out, x, [x, *layers[1].parameters()])

    x.requires_grad_()
    step = captured(eager, layers)
    assert isinstance(step, Replay)
    for _ in range(3):
        step()
    x.detach().normal_()
    return _error(step(), eager()), step.obstacle
