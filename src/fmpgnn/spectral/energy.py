"""The Dirichlet energy of a signal on a graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.graph.adjacency import Adjacency
from fmpgnn.graph.batches import sum_by_graph
from fmpgnn.graph.inputs import GraphLike, graph_of
from fmpgnn.graph.modes import is_traced, without_autocast
from fmpgnn.graph.signals import to_working
from fmpgnn.graph.validation import check_features

# Numbers gathered at a time: the differences stay in cache, and memory does not grow as edges × channels.
_CHUNK = 2**18


def dirichlet_energy(
    x: Tensor,
    edge_index: GraphLike,
    edge_weight: Tensor | None = None,
    *,
    directed: bool = False,
    add_self_loops: bool | None = None,
    normalize: bool = False,
    batch: Tensor | None = None,
) -> Tensor:
    """How much a signal varies along the edges; it tends to 0 as a network oversmooths.

    ::

        undirected:  tr(xᴴ L x)              L = I − D^-½ A D^-½,  A symmetrised by max(A, Aᵀ)
        directed:    ½ Re tr(xᴴ (I − S) x)   S = D_in^-½ A D_out^-½

    The value is a sum of squares over the edges, so it is never negative, even for smooth signals.

    Args:
        x: Real or complex features, ``[..., N, F]``.
        edge_index: ``[2, E]`` indices, a sparse ``adj_t`` or a prepared graph.
        edge_weight: Non-negative weights, ``[E]``.
        directed: Which of the two energies to take.
        add_self_loops: Give a loop of weight 1 to nodes that lack one; by default only if undirected.
        normalize: Divide by ``‖x‖²``. An all-zero signal gives 0.
        batch: Each node's graph, ``[N]``, for one value a graph.

    Returns:
        ``[...]``, or ``[..., G]`` with ``batch``; float64 for double input, otherwise float32.

    Example:
        >>> import torch
        >>> from fmpgnn import dirichlet_energy
        >>> dirichlet_energy(torch.tensor([[1.0], [-1.0]]), torch.tensor([[0], [1]]))
        tensor(2.0000)
    """
    check_features(x, allow_complex=True)
    graph = graph_of(x, edge_index, edge_weight)
    form = {
        "symmetric": not directed,
        "self_loops": not directed if add_self_loops is None else add_self_loops,
    }
    x = to_working(x)
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj()).flatten(-2)
    adjacency = graph.adjacency(**form)
    edges = graph.operator(
        ("energy", x.dtype, *form.values()), lambda: _edges(adjacency, graph.edge_weight, x.dtype)
    )
    with without_autocast(x):
        squares = x.square().sum(-1)
        energy = _sum_over_edges(x.detach(), squares.detach(), edges)
        if is_traced() or (torch.is_grad_enabled() and (x.requires_grad or not graph.is_fixed)):
            # The trace has the same derivatives as the sum over edges, at the cost of one sparse product.
            trace = squares - (x * (graph.normalized(x.dtype, **form).matmul(x))).sum(-1)
            energy = energy + (trace - trace.detach())
    totals = sum_by_graph(torch.stack([energy / 2 if directed else energy, squares], dim=1), batch)
    energy, squares = totals.movedim(0, -1).unbind(0)
    if normalize:
        energy = energy / torch.where(squares > 0, squares, 1.0)
    return energy.squeeze(-1) if batch is None else energy


class _Edges(NamedTuple):
    row: Tensor
    col: Tensor
    weight: Tensor
    row_scale: Tensor
    col_scale: Tensor


def _edges(adjacency: Adjacency, edge_weight: Tensor | None, dtype: torch.dtype) -> _Edges:
    weights = adjacency.weights(None if edge_weight is None else edge_weight.detach())
    row_scale, col_scale = adjacency.scales(weights)
    row, col = adjacency.layout.row, adjacency.layout.col
    if adjacency.symmetric and edge_weight is None:
        # Both directions give the same term. Selecting has a data-dependent size, so only fixed graphs do it.
        upper = row < col
        row, col, weights = row[upper], col[upper], 2 * weights[upper]
    return _Edges(row, col, (weights / 2).to(dtype), row_scale.to(dtype), col_scale.to(dtype))


def _sum_over_edges(x: Tensor, squares: Tensor, edges: _Edges) -> Tensor:
    """Each node's share of ``tr(xᵀ (I − S) x)``, as ``½ Σ a_ij ‖x_i / √d_i − x_j / √d_j‖²``."""
    per_node = (-1, *[1] * (squares.dim() - 1))
    row_scale, col_scale = edges.row_scale.view(per_node), edges.col_scale.view(per_node)
    heads, tails = x * row_scale.unsqueeze(-1), x * col_scale.unsqueeze(-1)
    step = max(
        edges.row.numel() if torch.compiler.is_compiling() else _CHUNK // max(x.shape[1:].numel(), 1), 1
    )
    distances = [
        torch.linalg.vector_norm(heads.index_select(0, row) - tails.index_select(0, col), dim=-1)
        for row, col in zip(edges.row.split(step), edges.col.split(step), strict=True)
    ]
    # The edges leave out half of ‖x_i‖² for each of a node's degrees that is zero.
    unreached = squares * ((row_scale == 0) / 2 + (col_scale == 0) / 2)
    return unreached.index_add(0, edges.row, torch.cat(distances).square() * edges.weight.view(per_node))
