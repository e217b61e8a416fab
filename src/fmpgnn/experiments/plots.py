"""Pictures of filters and of oversmoothing. Each function returns a matplotlib ``Figure``.

They need the ``plot`` extra.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv, MessagePassing

from fmpgnn.experiments.extras import require
from fmpgnn.experiments.training.runs import train
from fmpgnn.experiments.training.spaces import expand
from fmpgnn.fractional.powers import fractional_laplacian, within_range
from fmpgnn.fractional.spectrum import Spectrum
from fmpgnn.graph.inputs import GraphLike
from fmpgnn.nn import waves
from fmpgnn.nn.flode_conv import FLodeConv
from fmpgnn.nn.fmp_ode_block import FMPODEBlock
from fmpgnn.nn.framelet_base import FrameletLayer
from fmpgnn.nn.wave_conv import WaveConv
from fmpgnn.spectral.banks import BANKS, FilterBank
from fmpgnn.spectral.energy import dirichlet_energy
from fmpgnn.spectral.framelets import Framelets
from fmpgnn.spectral.graph_filter import graph_filter

__all__ = [
    "bank_responses",
    "frequency_response",
    "model_summary",
    "energy_by_depth",
    "accuracy_by_depth",
    "energy_by_exponent",
    "virtual_edges",
    "spreading_impulse",
]


def _figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6, 3.8), **shared: bool
) -> tuple[Any, Any]:
    figure = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def _spectrum() -> Tensor:
    return torch.linspace(0, 2, 401, dtype=torch.float64)


def bank_responses(banks: Sequence[str | FilterBank] = tuple(BANKS), levels: int = 3) -> Any:
    """Each bank's bands over the spectrum of ``L``, at ``dilation=0`` and at ``1 − levels``.

    Example:
        >>> from fmpgnn.experiments.plots import bank_responses
        >>> len(bank_responses(["haar"]).axes)
        2
    """
    figure, grid = _figure(2, len(banks), (2.8 * len(banks), 4.8), sharex=True, sharey=True)
    for row, dilation in zip(grid, (0, 1 - levels), strict=True):
        for axes, bank in zip(row, banks, strict=True):
            low, *highs = Framelets(bank, levels, dilation, exact=True).response(_spectrum())
            axes.plot(_spectrum(), low, "k", linewidth=2, label="low pass")
            for level, bands in enumerate(torch.stack(highs).chunk(levels)):
                axes.plot(_spectrum(), bands.T, f"C{level}", linewidth=1)[0].set_label(f"level {level + 1}")
            axes.set_title(f"{bank if isinstance(bank, str) else 'own bank'}, dilation {dilation}")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.supxlabel("eigenvalue λ")
    figure.supylabel("gain")
    return figure


@torch.no_grad()
def frequency_response(model: torch.nn.Module) -> Any:
    """What each framelet or wave layer of ``model`` does to each frequency.

    The curves are ``M(λ)`` for a ``FramletConv``, and the gain over the whole time for an ``FMPODEBlock``:
    one for each channel if the mixing is diagonal, and otherwise one for each singular value. A
    ``WaveConv`` is an image, with a row for each wave in the order of their times.

    Example:
        >>> from fmpgnn.experiments.plots import frequency_response
        >>> from fmpgnn.models import FMPode
        >>> len(frequency_response(FMPode(8, 16, 3)).axes)
        1
    """
    layers = [pair for pair in model.named_modules() if isinstance(pair[1], FrameletLayer | WaveConv)]
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no FramletConv, FMPODEBlock or WaveConv to draw")
    figure, grid = _figure(1, len(layers), (5 * len(layers), 3.8))
    for axes, (name, layer) in zip(grid[0], layers, strict=True):
        _draw_layer(axes, name or type(layer).__name__, layer)
    return figure


def _draw_layer(axes: Any, title: str, layer: FrameletLayer | WaveConv | FLodeConv) -> None:
    if isinstance(layer, WaveConv):
        _draw_waves(axes, title, layer)
    elif isinstance(layer, FLodeConv):
        _draw_power(axes, title, layer)
    else:
        _draw_response(axes, title, layer)


def _draw_waves(axes: Any, title: str, layer: WaveConv) -> None:
    # As curves, dozens of oscillating gains would hide each other.
    times, order = layer.times.sort()
    gains = layer.response(_spectrum())[:, order].T.cpu()
    rows = torch.arange(len(times))
    image = axes.pcolormesh(_spectrum(), rows, gains, cmap="RdBu", vmin=-1, vmax=1, rasterized=True)
    labelled = torch.linspace(0, len(times) - 1, min(len(times), 6)).round().long().tolist()
    axes.set_yticks(labelled, [f"{times[row]:.1f}" for row in labelled])
    axes.set(title=title, xlabel="eigenvalue λ", ylabel="time of each wave")
    axes.figure.colorbar(image, label="gain")


def _draw_response(axes: Any, title: str, layer: FrameletLayer) -> None:
    eigenvalues = _spectrum()[::4]
    symbol = layer.response(eigenvalues).cpu()
    gains = symbol if symbol.dim() == 2 else torch.linalg.svdvals(symbol)
    axes.plot(eigenvalues, gains, "C0", alpha=0.35, linewidth=1)
    label = "gain of each channel" if symbol.dim() == 2 else "singular values of the gain"
    axes.set(title=title, xlabel="eigenvalue λ", ylabel=label)


def _draw_power(axes: Any, title: str, layer: FLodeConv) -> None:
    singular_values = _spectrum()[4:] / 2
    spectrum = Spectrum.of(singular_values.to(layer.alpha.device), singular_values.dtype)
    for alpha in within_range(layer.alpha.double(), layer.solver).flatten():
        axes.plot(singular_values, spectrum.gains(alpha, layer.shift).cpu(), label=f"α = {alpha:.2f}")
    axes.set(title=title, xlabel="singular value σ", ylabel="gain of the fractional power")
    axes.legend()


@torch.no_grad()
def model_summary(model: torch.nn.Module, x: Tensor, edge_index: GraphLike) -> Any:
    """A model's normalised Dirichlet energy by layer on a graph, and what each spectral layer has learned.

    The energy runs from 0 for a smooth signal to 2 for one that alternates along every edge.

    Example:
        >>> import torch
        >>> from fmpgnn.experiments.plots import model_summary
        >>> from fmpgnn.models import FMPode
        >>> len(model_summary(FMPode(8, 16, 3).eval(), torch.randn(3, 8), torch.tensor([[0], [1]])).axes)
        2
    """
    energies: list[tuple[str, float]] = []

    def measure(name: str, signal: Tensor) -> None:
        energies.append((name, float(dirichlet_energy(signal, edge_index, normalize=True))))

    measure("input", x)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, MessagePassing) or re.fullmatch(r"encoder|layers\.\d+", name):
                hooks.enter_context(module.register_forward_hook(lambda _, __, out, n=name: measure(n, out)))
        measure("output", model(x, edge_index))

    drawn = FrameletLayer | WaveConv | FLodeConv
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, drawn)]
    columns = min(len(layers) + 1, 4)
    rows = len(layers) // columns + 1
    figure, grid = _figure(rows, columns, (4.2 * columns, 3.5 * rows))
    first, *panels = grid.flat
    first.plot([energy for _, energy in energies], "C1", marker="o")
    first.set_xticks(range(len(energies)), [name for name, _ in energies], rotation=45, ha="right")
    first.set(title="energy by layer", ylabel="normalised Dirichlet energy", ylim=(0, None))
    for axes, (name, layer) in zip(panels, layers, strict=False):
        _draw_layer(axes, name, layer)
    for axes in panels[len(layers) :]:
        axes.remove()
    return figure


def _two_blocks() -> tuple[Tensor, Tensor]:
    """The graph of the framelet paper's Figure 3."""
    block = torch.arange(100) % 2
    linked = (torch.rand(100, 100) < torch.where(block[:, None] == block, 0.9, 0.1)).triu(1)
    return block.unsqueeze(1) - 0.5 + 2 * torch.randn(100, 2, dtype=torch.float64), (
        linked | linked.T
    ).nonzero().T


@torch.no_grad()
def energy_by_depth(depth: int = 50, seed: int = 0) -> Any:
    """The paper's Figure 3: Dirichlet energy through untrained layers, on a graph of two dense blocks.

    GRAND-style diffusion takes Euler steps of ``dX/dt = (P − I) X`` with a fixed attention matrix ``P``.
    FMPode has ``"psd"`` mixing, for which the energy cannot fall. That costs much accuracy.

    Example:
        >>> from fmpgnn.experiments.plots import energy_by_depth
        >>> len(energy_by_depth(5).axes[0].lines)
        4
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        x, edge_index = _two_blocks()
        scores = torch.full((100, 100), -torch.inf, dtype=x.dtype)
        scores[tuple(edge_index)] = 0.1 * (x[edge_index[0]] * x[edge_index[1]]).sum(1)
        steps = {
            "GCN": lambda h: GCNConv(2, 2).double()(h, edge_index).tanh(),
            "GAT": lambda h: GATConv(2, 2).double()(h, edge_index).tanh(),
            "GRAND-style diffusion": lambda h: h.lerp(scores.softmax(1) @ h, 0.5),
            "FMPode, psd mixing": lambda h: FMPODEBlock(2, mixing="psd", time=0.5).double()(h, edge_index),
        }
        figure, grid = _figure()
        for label, step in steps.items():
            states = [x]
            for _ in range(depth):
                states.append(step(states[-1]))
            grid[0, 0].semilogy(dirichlet_energy(torch.stack(states), edge_index), label=label)
    grid[0, 0].set(xlabel="layer", ylabel="Dirichlet energy")
    grid[0, 0].legend()
    return figure


def accuracy_by_depth(
    data: Data, depths: Sequence[int] = (2, 4, 8, 16, 32), runs: int = 3, **settings: Any
) -> Any:
    """Test accuracy of GCN against its layers, APPNP against its hops, and FMPode against its time.

    All train under ``settings``. Unless those set ``normalize_features``, each point takes raw or
    row-normalised features, whichever validates better: a deep GCN depends much on their scale.

    Example:
        >>> from fmpgnn.experiments import load_dataset
        >>> from fmpgnn.experiments.plots import accuracy_by_depth
        >>> figure = accuracy_by_depth(load_dataset("demo"), (2, 4), runs=1, num_epochs=3)
    """
    figure, grid = _figure()
    scalings = (
        [{}] if "normalize_features" in settings else [expand("features", n) for n in ("raw", "row-sum")]
    )

    def best_result(**network: Any) -> dict[str, Any]:
        results = [
            train(data, runs=runs, progress=False, **scaling | settings | network) for scaling in scalings
        ]
        return max(results, key=lambda result: result["val_mean"])

    curves = {
        "GCN, layers": ("gcn", "num_layers"),
        "APPNP, hops": ("appnp", "num_layers"),
        "FMPode, time": ("fmp-ode", "time"),
    }
    for label, (model, name) in curves.items():
        results = [best_result(model=model, **{name: depth}) for depth in depths]
        means, deviations = ([result[key] for result in results] for key in ("test_mean", "test_std"))
        grid[0, 0].errorbar(depths, means, deviations, marker="o", capsize=3, label=label)
    grid[0, 0].set(xscale="log", xlabel="depth", ylabel="test accuracy, %")
    grid[0, 0].set_xticks(depths, map(str, depths))
    grid[0, 0].minorticks_off()
    grid[0, 0].legend()
    return figure


def _ring(num_nodes: int) -> Tensor:
    nodes = torch.arange(num_nodes)
    return torch.stack([nodes.repeat(2), torch.cat([nodes.roll(1), nodes.roll(-1)])])


@torch.no_grad()
def energy_by_exponent(exponents: Sequence[float] = (-1.0, -0.25, 0.25, 1.0, 3.0), steps: int = 150) -> Any:
    """Normalised energy under both heat equations on a ring of 8 nodes: ``α`` sets the limit and the pace.

    Example:
        >>> from fmpgnn.experiments.plots import energy_by_exponent
        >>> len(energy_by_exponent(steps=3).axes)
        2
    """
    figure, grid = _figure(1, 2, (9, 3.6), sharey=True)
    edge_index = _ring(8)
    x = torch.randn(8, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for axes, equation in zip(grid[0], ("heat", "-heat"), strict=True):
        for alpha in exponents:
            layer, states = FLodeConv(16, steps=1, alpha=alpha, step_size=0.2, equation=equation), [x]
            layer.weight.fill_(1)
            for _ in range(steps):
                states.append(layer(states[-1], edge_index))
            energies = dirichlet_energy(torch.stack(states), edge_index, directed=True, normalize=True)
            axes.plot(energies, label=f"α = {alpha:g}")
        axes.set(title=f'equation="{equation}"', xlabel="step")
    grid[0, 0].set_ylabel("normalised Dirichlet energy")
    grid[0, 0].legend()
    return figure


def virtual_edges(exponents: Sequence[float] = (1.0, 0.5, 0.1), num_nodes: int = 11) -> Any:
    """The entries of ``S^α`` on a ring, as lines: blue if positive, red if negative, thick if large.

    Example:
        >>> from fmpgnn.experiments.plots import virtual_edges
        >>> len(virtual_edges().axes)
        3
    """
    figure, grid = _figure(1, len(exponents), (3 * len(exponents), 3.3))
    angles = torch.arange(num_nodes) * (2 * torch.pi / num_nodes)
    places = torch.stack([angles.sin(), angles.cos()])
    for axes, alpha in zip(grid[0], exponents, strict=True):
        power = fractional_laplacian(_ring(num_nodes), alpha)
        for pair in (power.triu(1).abs() > 1e-4).nonzero():
            weight = float(power[tuple(pair)])
            axes.plot(*places[:, pair], "C0" if weight > 0 else "C3", linewidth=8 * abs(weight))
        axes.scatter(*places, c="k", zorder=3)
        axes.set(title=f"α = {alpha:g}", aspect="equal")
        axes.axis("off")
    return figure


@torch.no_grad()
def spreading_impulse(steps: int = 24) -> Any:
    """One node's signal along a ring: through layers of ``GCNConv``, under diffusion, and as a wave.

    Each row is scaled to a peak of 1. Only ``GCNConv`` adds self-loops, and the wave has a damping of 1.

    Example:
        >>> from fmpgnn.experiments.plots import spreading_impulse
        >>> spreading_impulse(4).axes[2].get_title()
        'wave, cos(t √(2L)) exp(−L)'
    """
    times, offsets = torch.arange(steps + 1), torch.arange(-steps - 4, steps + 5)
    edge_index, impulse = _ring(len(offsets)), (offsets == 0).float().unsqueeze(1)
    gcn, by_layer = GCNConv(1, 1, bias=False), [impulse]
    gcn.lin.weight.fill_(1)
    for _ in range(steps):
        by_layer.append(gcn(by_layer[-1], edge_index))

    def heat(eigenvalues: Tensor) -> Tensor:
        return (-times.unsqueeze(1) * eigenvalues).exp()

    def wave(eigenvalues: Tensor) -> Tensor:
        return waves.gains(eigenvalues, times, torch.ones(())).T

    panels = {
        "GCNConv, t layers": torch.stack(by_layer),
        "diffusion, exp(−t L)": graph_filter(impulse, edge_index, heat),
        "wave, cos(t √(2L)) exp(−L)": graph_filter(impulse, edge_index, wave),
    }
    figure, grid = _figure(1, len(panels), (10.5, 3.4), sharey=True)
    for axes, (title, signals) in zip(grid[0], panels.items(), strict=True):
        rows = signals.squeeze(2) / signals.abs().amax(1)
        image = axes.pcolormesh(offsets, times, rows, cmap="RdBu", vmin=-1, vmax=1)
        axes.set(title=title, xlabel="hops from the impulse")
    grid[0, 0].set_ylabel("t")
    figure.colorbar(image, label="signal, as a share of its peak")
    return figure
