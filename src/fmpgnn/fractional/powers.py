"""Fractional powers ``S^α = U (Σ + shift)^α Vᵀ`` of the directed, normalised adjacency."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fmpgnn.fractional.spectrum import Spectrum
from fmpgnn.graph.inputs import GraphLike, resolve
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.signals import working_dtype
from fmpgnn.graph.validation import check_number, check_option
from fmpgnn.limits import ALPHA_RANGE, MAX_DENSE_SIDE
from fmpgnn.ops import SparseMatrix, Table, product, reduce
from fmpgnn.ops.modes import building, refuse_export, remember, without_autocast
from fmpgnn.spectral.chebyshev import cosine_transform

if TYPE_CHECKING:
    from fmpgnn.fractional.svd.factors import Factors

FLOWS = ("source_to_target", "target_to_source")
DEFAULT_DEGREE = 15

# Applies S^α, or its transpose if the flag is set, to a real signal, given gains or coefficients.
Power = Callable[[Tensor, Tensor, bool], Tensor]


def factorize(
    graph: PreparedGraph,
    self_loops: bool,
    exponent: float,
    rank: float | None,
    dtype: torch.dtype,
    *,
    use_disk: bool,
) -> "Factors":
    """The factors of the graph's ``S``, which serve ``Sᵀ`` as well."""
    graph.check_whole("the SVD", "use solver='polynomial' (--solver polynomial)")
    if not graph.is_fixed:
        refuse_export(
            "an SVD is computed from the values of edge_index. Use solver='polynomial', or let the module "
            "hold one graph from fmpgnn.prepare, and call it once first"
        )
        raise ValueError(
            "the SVD has no gradient for edge_weight or for an explainer's mask; use solver='polynomial', "
            "or detach the weights (under torch.compile, put fixed weights into prepare())"
        )

    def build() -> "Factors":
        from fmpgnn.fractional.svd.factors import Factors  # Here, since it loads scipy's solvers.

        with without_autocast(graph.edge_index):
            matrix = graph.normalized(
                torch.float64, symmetric=False, self_loops=self_loops, exponent=exponent
            )
            return Factors(matrix, rank, dtype, use_disk)

    # The count 1 equals the fraction 1.0 as a key.
    return graph.operator(("svd", self_loops, exponent, rank, isinstance(rank, float), dtype), build)


def within_range(alpha: Tensor, solver: str) -> Tensor:
    """``alpha``, clamped. Outside the range it has the gradient at the nearest end, to lead it back."""
    return alpha.detach().clamp(*ALPHA_RANGE[solver]) + (alpha - alpha.detach())


@functools.lru_cache(maxsize=16)
def odd_transform(degree: int) -> tuple[Table, Table]:
    """Points in (0, 1), and the matrix that takes an odd function's values there to its odd coefficients."""
    half = max(256, 2 * degree)
    with building():
        nodes, transform = cosine_transform(2 * half, degree + 1)
        return Table(nodes[:half].clone()), Table(2 * transform[1::2, :half])


def odd_coefficients(tables: tuple[Table, Table], alpha: Tensor, shift: Tensor | float) -> Tensor:
    """``[*alpha.shape, terms]``: the odd series of the power, from the tables of :func:`odd_transform`."""
    nodes, transform = tables
    key = ("spectrum", alpha.device, alpha.dtype)
    spectrum = remember(
        nodes.built, key, lambda: Spectrum.of(nodes.values.to(alpha.device), alpha.dtype), traceable=True
    )
    return spectrum.gains(alpha, shift) @ transform.like(alpha).T


def polynomial_power(matrix: SparseMatrix, x: Tensor, coefficients: Tensor, transposed: bool) -> Tensor:
    return reduce(matrix.T if transposed else matrix, x.unsqueeze(0), coefficients.unsqueeze(1), odd=True)


def on_parts(real_map: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A map of real signals, applied to a complex one as to twice the channels."""
    if not x.is_complex():
        return real_map(x)
    return torch.view_as_complex(real_map(torch.view_as_real(x).flatten(-2)).unflatten(-1, (-1, 2)))


def fractional_laplacian(
    edge_index: GraphLike,
    alpha: float | Tensor,
    edge_weight: Tensor | None = None,
    *,
    num_nodes: int | None = None,
    add_self_loops: bool = False,
    flow: str = "source_to_target",
    degree_exponent: float = 0.5,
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
        degree_exponent: ``e`` in ``S = D_in^-e A D_out^-e``, in [0, 1].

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
    check_number("degree_exponent", degree_exponent, 0, 1)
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
    factors = factorize(graph, add_self_loops, degree_exponent, None, dtype, use_disk=True)
    alpha = torch.as_tensor(alpha, dtype=dtype, device=graph.edge_index.device).reshape(())
    with without_autocast(alpha):
        scaled_left = product(factors.left(), factors.values.gains(within_range(alpha, "svd"), 0.0).diag())
        transpose = product(factors.right(), scaled_left.T)
    return transpose if flow == "target_to_source" else transpose.T.contiguous()
