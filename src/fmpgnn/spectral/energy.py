"""The Dirichlet energy of a signal on a graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpgnn.graph.adjacency import Adjacency
from fmpgnn.graph.batches import Members
from fmpgnn.graph.inputs import GraphLike, graph_of
from fmpgnn.graph.modes import can_read, is_recorded, is_traced, without_autocast
from fmpgnn.graph.signals import to_working
from fmpgnn.graph.sparse import SparseMatrix
from fmpgnn.graph.validation import check_features

# Numbers gathered at a time: the differences stay in cache, and memory does not grow as edges × channels.
_CHUNK = 2**18
# The trace rounds in proportion to ‖x‖². From this share of it, that costs no more than one digit.
_ROUGH = 1 / 16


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

    On smooth signals the value is a sum of squares over the edges, so it is never negative.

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
    members = Members(x, batch)
    with without_autocast(x):
        # Choosing means reading a result, which would stall a GPU.
        may_choose = x.is_cpu and not is_traced() and members.separates(graph)
        trace = None
        if may_choose or is_recorded(x, graph.edge_weight):
            matrix = graph.normalized(x.dtype, **form)
            if batch is None and not directed and graph.is_fixed and not is_traced() and is_recorded(x):
                trace = _SymmetricTrace.apply(x, matrix, members)
            else:
                trace = -_dots(x, matrix.recur(x, x, 1, None), members)
        squares = _dots(*[x if normalize else x.detach()] * 2, members) if may_choose or normalize else None
        if may_choose and (trace >= _ROUGH * squares).all():
            energy = trace
        else:
            adjacency = graph.adjacency(**form)
            edges = graph.operator(
                ("energy", x.dtype, *form.values()),
                lambda: _edges(adjacency, graph.edge_weight, x.dtype),
                traceable=True,
            )
            energy = members.sum(_sum_over_edges(x.detach(), edges))
            # The trace has the same derivatives as the sum over edges.
            energy = energy if trace is None else energy + (trace - trace.detach())
    if directed:
        energy = energy / 2
    if normalize:
        energy = energy / torch.where(squares > 0, squares, 1.0)
    return energy.squeeze(0) if batch is None else energy.movedim(0, -1)


def _dots(x: Tensor, y: Tensor, members: Members) -> Tensor:
    """Each graph's inner product of two signals, ``[G, ...]``."""
    if members.batch is not None or x.dim() > 2 or not x.is_cpu or is_recorded(x, y):
        return members.sum((x * y).sum(-1))
    if x.numel() <= _CHUNK:
        return torch.dot(x.flatten(), y.flatten()).unsqueeze(0)
    # In chunks, since one long dot product would lose digits.
    return torch.stack(list(map(torch.dot, x.flatten().split(_CHUNK), y.flatten().split(_CHUNK)))).sum(
        0, keepdim=True
    )


class _SymmetricTrace(torch.autograd.Function):
    """``tr(xᵀ (I − S) x)``, whose gradient ``2 (I − S) x`` the forward pass has found already."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: SparseMatrix, members: Members) -> Tensor:
        change, ctx.matrix = matrix.recur(x, x, 1, None), matrix
        ctx.save_for_backward(x, change)
        return -_dots(x, change, members)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, change = ctx.saved_tensors
        if torch.is_grad_enabled():
            with without_autocast(x):
                change = ctx.matrix.recur(x, x, 1, None)
        return change * (-2 * grad).unsqueeze(-1), None, None


class _Edges(NamedTuple):
    row: Tensor
    col: Tensor
    weight: Tensor
    row_scale: Tensor
    col_scale: Tensor


def _edges(adjacency: Adjacency, edge_weight: Tensor | None, dtype: torch.dtype) -> _Edges:
    weights = adjacency.weights(None if edge_weight is None else edge_weight.detach())
    row_scale, col_scale = adjacency.scales(weights, dtype)
    row, col = adjacency.layout.row, adjacency.layout.col
    weights = row_scale.new_ones(row.shape) if weights is None else weights
    if adjacency.symmetric and edge_weight is None and can_read(row):
        # Both directions give the same term. Selecting has a data-dependent size, so only fixed graphs do it.
        upper = row < col
        row, col, weights = row[upper], col[upper], 2 * weights[upper]
    return _Edges(row, col, (weights / 2).to(dtype), row_scale, col_scale)


def _sum_over_edges(x: Tensor, edges: _Edges) -> Tensor:
    """Each node's share of ``tr(xᵀ (I − S) x)``, as ``½ Σ a_ij ‖x_i / √d_i − x_j / √d_j‖²``."""
    squares = x.square().sum(-1)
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
