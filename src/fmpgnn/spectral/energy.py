"""The Dirichlet energy of a signal on a graph."""

from typing import Any

import torch
from torch import Tensor

from fmpgnn.graph.batches import Members
from fmpgnn.graph.incidence import Incidence
from fmpgnn.graph.inputs import GraphLike, graph_of
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.signals import power_of_two_near, to_working
from fmpgnn.graph.validation import check_features, check_option
from fmpgnn.ops import SparseMatrix, product
from fmpgnn.ops.modes import is_recorded, is_traced, without_autocast
from fmpgnn.ops.plain import sum_into


def dirichlet_energy(
    x: Tensor,
    edge_index: GraphLike,
    edge_weight: Tensor | None = None,
    *,
    directed: bool = False,
    add_self_loops: bool | None = None,
    laplacian: str = "normalized",
    normalize: bool = False,
    batch: Tensor | None = None,
    size: int | None = None,
) -> Tensor:
    """How much a signal varies along the edges.

    ::

        undirected:  tr(xᴴ L x)              L = I − D^-½ A D^-½,  A symmetrised by max(A, Aᵀ)
        directed:    ½ Re tr(xᴴ (I − S) x)   S = D_in^-½ A D_out^-½

    The undirected energy is 0 for rows in proportion to the roots of the degrees, which is where a deep GCN
    ends. For one that is 0 where all rows are equal, ``laplacian="combinatorial"`` takes ``L = D − A``.
    The value is a sum of squares over the edges, so even on a smooth signal it is never negative.

    Args:
        x: Real or complex features, ``[..., N, F]``.
        edge_index: ``[2, E]`` indices, a sparse ``adj_t`` or a prepared graph.
        edge_weight: Non-negative weights, ``[E]``.
        directed: Which of the two energies to take.
        add_self_loops: Give a loop of weight 1 to nodes that lack one; by default only if undirected.
        laplacian: ``"normalized"``, or if undirected ``"combinatorial"``.
        normalize: Divide by ``‖x‖²``, at any scale of ``x``. An all-zero signal gives 0.
        batch: Each node's graph, ``[N]``, for one value a graph.
        size: The number of graphs ``G``; by default the largest in ``batch`` plus one, which waits for a GPU.

    Returns:
        ``[...]``, or ``[..., G]`` with ``batch``; float64 for double input, otherwise float32. On a
        sharded graph, every process gets the whole energy.

    Example:
        >>> import torch
        >>> from fmpgnn import dirichlet_energy
        >>> dirichlet_energy(torch.tensor([[1.0], [-1.0]]), torch.tensor([[0], [1]])).round(decimals=4)
        tensor(2.)
    """
    check_features(x, allow_complex=True)
    check_option("laplacian", laplacian, ("normalized",) if directed else ("normalized", "combinatorial"))
    graph = graph_of(x, edge_index, edge_weight)
    form = {
        "symmetric": not directed,
        "self_loops": not directed if add_self_loops is None else add_self_loops,
    }
    x = to_working(x)
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj()).flatten(-2)
    if batch is not None:
        graph.check_whole("batch", "leave it out")
    if graph.sharding is not None:
        # The energy is a sum over the channels.
        x = graph.sharding.to_channels(x)
    members = Members(x, batch, size)
    with without_autocast(x):
        if normalize:
            x = x / power_of_two_near(graph.greatest(members.largest(x)))
        measure = _energy if laplacian == "normalized" else _combinatorial_energy
        energy = graph.total(measure(x, graph, form, members))
        if normalize:
            squares = graph.total(_dots(x, x, members))
            energy = energy / torch.where(squares > 0, squares, 1.0)
    if directed:
        energy = energy / 2
    return energy.squeeze(0) if batch is None else energy.movedim(0, -1)


def _energy(x: Tensor, graph: PreparedGraph, form: dict[str, bool], members: Members) -> Tensor:
    """Each graph's ``tr(xᵀ (I − S) x)``, as ``[G, ...]``."""
    # The trace itself loses its digits on a smooth signal, but it has the derivatives.
    energy = _sum_over_edges(x, graph, form, members)
    matrix = graph.normalized(x.dtype, **form)  # In any case, as a later traced call cannot build it.
    if not is_recorded(x, graph.edge_weight):
        return energy
    if members.batch is None and form["symmetric"] and graph.is_fixed and not is_traced():
        return _SymmetricEnergy.apply(x, energy, matrix)
    trace = _dots(x, x - product(matrix, x), members)
    return energy + (trace - trace.detach())


def _combinatorial_energy(x: Tensor, graph: PreparedGraph, form: dict[str, bool], members: Members) -> Tensor:
    """Each graph's ``tr(xᵀ (D − A) x)``. ``D − A`` is ``D^½ (I − S) D^½``."""
    roots = graph.degree_roots(x, self_loops=form["self_loops"])
    if graph.is_fixed:
        return _energy(x * roots, graph, form, members)
    # The root of a zero degree has no derivative, but this trace has.
    adjacency = graph.adjacency(**form)
    weights = adjacency.weights(graph.edge_weight)
    assert weights is not None
    matrix = adjacency.layout.matrix(weights.to(x.dtype))
    sizes = matrix.with_values(matrix.values.abs()) if graph.signed else matrix
    trace = _dots(x, x * product(sizes, torch.ones_like(roots)) - product(matrix, x), members)
    return _sum_over_edges(x * roots, graph, form, members) + (trace - trace.detach())


def _sum_over_edges(x: Tensor, graph: PreparedGraph, form: dict[str, bool], members: Members) -> Tensor:
    adjacency, key = graph.adjacency(**form), ("incidence", x.dtype, *form.values())
    incidence = graph.operator(key, lambda: Incidence(adjacency, graph.edge_weight, x.dtype), traceable=True)
    squares = incidence.squares(x)
    return members.sum(squares if members.batch is None else sum_into(x.size(0), incidence.owners, squares))


def _dots(x: Tensor, y: Tensor, members: Members) -> Tensor:
    """Each graph's inner product of two signals, ``[G, ...]``."""
    return members.sum((x * y).sum(-1))


class _SymmetricEnergy(torch.autograd.Function):
    """Gives an ``energy`` its gradient ``2 (I − S) x``, by one product where the trace would take two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, energy: Tensor, matrix: SparseMatrix) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(x)
        return energy.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        with without_autocast(x):
            change = product(ctx.matrix, x).sub_(x)
        factor = (-2 * grad).unsqueeze(-1)
        return change * factor if is_recorded(change, factor) else change.mul_(factor), None, None
