"""Read whole graphs out, band by band."""

import torch
from torch import Tensor

from fmpgnn.graph.batches import sum_by_graph
from fmpgnn.graph.inputs import GraphLike, graph_of
from fmpgnn.graph.modes import without_autocast
from fmpgnn.graph.signals import from_working, to_working
from fmpgnn.graph.validation import check_features, check_option
from fmpgnn.spectral.banks import FilterBank
from fmpgnn.spectral.frame import Frame
from fmpgnn.spectral.series import apply_series


def framelet_pool(
    x: Tensor,
    edge_index: GraphLike,
    edge_weight: Tensor | None = None,
    *,
    batch: Tensor | None = None,
    size: int | None = None,
    reduce: str = "sum",
    bank: str | FilterBank = "haar",
    levels: int = 2,
    dilation: float = 0.0,
    tol: float = 1e-4,
    order: int | None = None,
) -> Tensor:
    """The framelet pooling of Zheng et al. (2021): ``reduce`` over each graph's nodes of ``analyze(x)``.

    Args:
        x: Features, ``[..., N, F]``.
        edge_index: ``[2, E]`` indices, a sparse ``adj_t`` or a prepared graph.
        edge_weight: Non-negative weights, ``[E]``.
        batch: Each node's graph, ``[N]``; ``None`` for a single graph.
        size: The number of graphs ``G``; by default the largest in ``batch`` plus one.
        reduce: ``"sum"``, ``"mean"`` or ``"energy"``, the sum of squares.
        bank, levels, dilation, tol, order: The frame, as for :class:`Framelets`.

    Returns:
        ``[..., G, bands · F]``, one band after another.

    Example:
        >>> import torch
        >>> from fmpgnn import framelet_pool
        >>> x, edge_index = torch.randn(4, 8), torch.tensor([[0, 2], [1, 3]])
        >>> framelet_pool(x, edge_index, batch=torch.tensor([0, 0, 1, 1]), reduce="energy").shape
        torch.Size([2, 24])
    """
    check_option("reduce", reduce, ("sum", "mean", "energy"))
    check_features(x)
    graph, signal = graph_of(x, edge_index, edge_weight), to_working(x)
    frame = (bank, levels, dilation, tol, order)
    # Kept with the graph, where compiled code finds it.
    table = graph.shared(("pool", *frame), lambda: Frame(*frame).fit_bands()).like(signal)
    with without_autocast(x):
        bands = apply_series(graph.normalized(signal.dtype), signal, table, "spread")
    pooled = torch.cat(
        [sum_by_graph(b.square() if reduce == "energy" else b, batch, size) for b in bands], -1
    )
    if reduce == "mean":
        counts = sum_by_graph(signal.new_ones(len(signal), *[1] * (signal.dim() - 1)), batch, size)
        pooled = pooled / counts.clamp(min=1)
    return from_working(pooled, x.dtype)
