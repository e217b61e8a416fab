"""Fractional powers ``S^α = U (Σ + shift)^α Vᵀ`` of the directed, normalised adjacency."""

import functools
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fmpgnn.graph.inputs import GraphLike, resolve
from fmpgnn.graph.modes import building, without_autocast
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.signals import working_dtype
from fmpgnn.graph.sparse import as_columns
from fmpgnn.graph.tiny import suits_dense
from fmpgnn.graph.validation import check_number, check_option
from fmpgnn.spectral.chebyshev import Table, cosine_transform
from fmpgnn.spectral.limits import ALPHA_RANGE, MAX_DENSE_SIDE, SMALLEST_SINGULAR_VALUE
from fmpgnn.spectral.recurrence import basis
from fmpgnn.spectral.series import apply_series

if TYPE_CHECKING:
    from fmpgnn.spectral.svd.factors import Factors

FLOWS = ("source_to_target", "target_to_source")
DEFAULT_DEGREE = 15
# A tiny graph keeps one matrix for each odd degree up to this.
_MAX_DENSE_DEGREE = 31

# Applies S^α, or its transpose if the flag is set, to a real signal, given gains or coefficients.
Power = Callable[[Tensor, Tensor, bool], Tensor]


def factorize(
    graph: PreparedGraph, self_loops: bool, rank: float | None, dtype: torch.dtype, *, use_disk: bool
) -> "Factors":
    """The factors of the graph's ``S``, which serve ``Sᵀ`` as well."""
    if not graph.is_fixed:
        raise ValueError(
            "the SVD has no gradient for edge_weight or for an explainer's mask; use solver='polynomial', "
            "or detach the weights (under torch.compile, put fixed weights into prepare())"
        )

    def build() -> "Factors":
        from fmpgnn.spectral.svd.factors import Factors  # Here, since it loads scipy's solvers.

        with without_autocast(graph.edge_index):
            return Factors(graph, self_loops, rank, dtype, use_disk)

    # The count 1 equals the fraction 1.0 as a key.
    return graph.operator(("svd", self_loops, rank, isinstance(rank, float), dtype), build)


def gains(values: Tensor, alpha: Tensor, shift: Tensor | float, solver: str) -> Tensor:
    """``(|value| + shift)^α`` with each value's sign: ``[*alpha.shape, len(values)]``."""
    shifted = (values.abs() + shift).clamp(min=SMALLEST_SINGULAR_VALUE)
    return values.sign() * shifted ** alpha.clamp(*ALPHA_RANGE[solver]).unsqueeze(-1)


@functools.lru_cache(maxsize=16)
def odd_transform(degree: int) -> tuple[Table, Table]:
    """Points in (0, 1), and the matrix that takes an odd function's values there to its odd coefficients."""
    half = max(256, 2 * degree)
    with building():
        nodes, transform = cosine_transform(2 * half, degree + 1)
        return Table(nodes[:half].clone()), Table(2 * transform[1::2, :half])


def polynomial_power(graph: PreparedGraph, self_loops: bool, degree: int, x: Tensor) -> Power:
    """The quickest way to apply odd series of that degree to signals like ``x``."""
    dtype = working_dtype(x)
    matrix = graph.normalized(dtype, symmetric=False, self_loops=self_loops)
    if degree > _MAX_DENSE_DEGREE or x.dim() > 2 or not suits_dense(graph, x, x.size(1)):
        return lambda signal, coefficients, transposed: apply_series(
            matrix.T if transposed else matrix, signal, coefficients, odd=True
        )

    def multiply_out() -> Tensor:
        identity = torch.eye(graph.num_nodes, dtype=dtype, device=x.device)
        terms = islice(basis(matrix, identity, powers=False), 1, degree + 1, 2)
        return torch.stack([term.clone() for term in terms]).flatten(1)

    odd_terms = graph.operator(("odd terms", dtype, self_loops, degree), multiply_out)

    def power(signal: Tensor, coefficients: Tensor, transposed: bool) -> Tensor:
        dense = (coefficients @ odd_terms).view(graph.num_nodes, -1)
        return ((dense.T if transposed else dense) @ as_columns(signal)).view(signal.shape)

    return power


def on_parts(real_map: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A real linear map of a real or complex signal, at half the cost of a complex map."""
    return torch.view_as_complex(real_map(torch.view_as_real(x))) if x.is_complex() else real_map(x)


def fractional_laplacian(
    edge_index: GraphLike,
    alpha: float | Tensor,
    edge_weight: Tensor | None = None,
    *,
    num_nodes: int | None = None,
    add_self_loops: bool = False,
    flow: str = "source_to_target",
) -> Tensor:
    """The dense matrix ``S^α = U Σ^α Vᵀ``, over the non-zero singular values of ``S``.

    Its entries away from the graph's edges are the "virtual edges" of Maskey et al. (2023).

    Args:
        edge_index: ``[2, E]`` indices, a sparse ``adj_t`` or a prepared graph, of up to 16,000 nodes.
        alpha: The exponent, in [−2, 16]. A tensor gets gradients, and is clamped to that range.
        edge_weight: Fixed, non-negative weights, ``[E]``.
        num_nodes: ``N``; by default the largest index plus one.
        add_self_loops: Give a loop of weight 1 to nodes that lack one.
        flow: With ``"source_to_target"``, ``a_ij`` is the weight of the edge j → i.

    Returns:
        ``[N, N]``, in float64 if ``edge_weight``, ``alpha`` or torch's default dtype is, else in float32.

    Example:
        >>> import torch
        >>> from fmpgnn import fractional_laplacian
        >>> fractional_laplacian(torch.tensor([[0, 1], [1, 2]]), 0.5)
        tensor([[0., 0., 0.],
                [1., 0., 0.],
                [0., 1., 0.]])
    """
    check_option("flow", flow, FLOWS)
    if not isinstance(alpha, Tensor):
        check_number("alpha", alpha, *ALPHA_RANGE["svd"])
    graph = resolve(edge_index, edge_weight, num_nodes, cached=True)
    if graph.num_nodes > MAX_DENSE_SIDE:
        raise ValueError(
            f"a graph of {graph.num_nodes:,} nodes is too large for a dense matrix "
            f"(limit {MAX_DENSE_SIDE:,}); use FLodeConv with rank or solver='polynomial'"
        )
    given = [tensor for tensor in (torch.empty(0), alpha, graph.edge_weight) if isinstance(tensor, Tensor)]
    dtype = functools.reduce(torch.promote_types, map(working_dtype, given))
    factors = factorize(graph, add_self_loops, None, dtype, use_disk=True)
    alpha = torch.as_tensor(alpha, dtype=dtype, device=factors.values.device).reshape(())
    with without_autocast(alpha):
        scaled_left = factors.left.matmul(gains(factors.values, alpha, 0.0, "svd").diag())
        transpose = factors.right.matmul(scaled_left.T)
    return transpose if flow == "target_to_source" else transpose.T.contiguous()
