"""The undecimated framelet transform on a graph."""

import torch
from torch import Tensor

from fmpgnn.graph.inputs import GraphLike, graph_of
from fmpgnn.graph.options import check_assignment
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.signals import from_working, to_working
from fmpgnn.graph.validation import check_features
from fmpgnn.limits import MAX_DENSE_SIDE
from fmpgnn.ops import SparseMatrix, expand, reduce
from fmpgnn.ops.modes import refuse_export, without_autocast
from fmpgnn.spectral.banks import FilterBank
from fmpgnn.spectral.components import eigenpairs
from fmpgnn.spectral.frame import Frame


class Framelets:
    """A tight frame of graph filters: one low pass, and ``K`` high passes at each of ``J`` levels.

    With ``L = I − D^-½ A D^-½`` and the angles ``θ_l = λ / 2^(dilation + J − l)``, the bands are::

        w_low(λ) = a(θ_1) ··· a(θ_J)        w_r,l(λ) = b_r(θ_l) · a(θ_1) ··· a(θ_l−1)

    Their squares sum to 1, so ``synthesize(analyze(x))`` is ``x`` within ``tol``.

    Args:
        bank: ``"haar"``, ``"linear"``, ``"quadratic"``, ``"meyer"`` or a :class:`FilterBank`.
        levels: ``J``.
        dilation: Each unit below 0 halves the width of every band; ``1 − J`` gives dyadic bands.
        tol: Largest error of the polynomials that stand in for the bands.
        order: A fixed polynomial order, in place of the lowest that meets ``tol``.
        exact: Use a dense eigendecomposition instead: up to 16,000 nodes, with fixed weights.
        add_self_loops: Give a loop of weight 1 to nodes that lack one.
        cached: Whether to keep the graph's operator for later calls.

    Example:
        >>> import torch
        >>> from fmpgnn import Framelets
        >>> x, edge_index = torch.rand(4, 8), torch.tensor([[0, 1, 2], [1, 2, 3]])
        >>> framelets = Framelets(bank="linear", levels=2)
        >>> bands = framelets.analyze(x, edge_index)
        >>> bands.shape
        torch.Size([5, 4, 8])
        >>> torch.allclose(framelets.synthesize(bands, edge_index), x, atol=2e-4)
        True
    """

    add_self_loops = True  # For pickles of format 1.

    def __init__(
        self,
        bank: str | FilterBank = "haar",
        levels: int = 2,
        dilation: float = 0.0,
        tol: float = 1e-4,
        order: int | None = None,
        exact: bool = False,
        *,
        add_self_loops: bool = True,
        cached: bool = True,
    ) -> None:
        self.frame = Frame(bank, levels, dilation, tol, order)
        self.exact, self.add_self_loops, self.cached = exact, add_self_loops, cached
        self._table = None if exact else self.frame.fit_bands()

    def __setattr__(self, name: str, value: object) -> None:
        if "_table" in vars(self):
            check_assignment(self, name, value, live=("cached",))
        super().__setattr__(name, value)

    @property
    def order(self) -> int | None:
        """The polynomial order in use, which is the reach in hops; ``None`` if exact."""
        return None if self._table is None else len(self._table.values) - 1

    def response(self, eigenvalues: Tensor) -> Tensor:
        """Each band's exact gain at eigenvalues of ``L``: ``[1 + K·J, len(eigenvalues)]``."""
        eigenvalues = torch.as_tensor(eigenvalues)
        return self.frame.bands(eigenvalues.to(torch.result_type(eigenvalues, 1.0)))

    def analyze(self, x: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None) -> Tensor:
        """Split ``[..., N, F]`` into ``[1 + K·J, ..., N, F]``: the low pass, then level 1, level 2, …"""
        check_features(x)
        graph = graph_of(x, edge_index, edge_weight, cached=self.cached)
        with without_autocast(x):
            return from_working(self.split(to_working(x), graph), x.dtype, first=1)

    def synthesize(
        self, coefficients: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Merge ``[1 + K·J, ..., N, F]`` into ``[..., N, F]``: the adjoint and inverse of :meth:`analyze`."""
        check_features(coefficients, name="coefficients")
        if coefficients.dim() < 3 or len(coefficients) != self.frame.num_bands:
            raise ValueError(
                f"coefficients must have shape [{self.frame.num_bands}, ..., N, F], one band after another "
                f"as analyze() gives them, got {list(coefficients.shape)}"
            )
        graph = graph_of(coefficients, edge_index, edge_weight, cached=self.cached)
        with without_autocast(coefficients):
            return from_working(self.merge(to_working(coefficients, first=1), graph), coefficients.dtype)

    def split(self, x: Tensor, graph: PreparedGraph) -> Tensor:
        """:meth:`analyze` on a checked signal in working form."""
        if self._table is not None:
            return expand(self._matrix(graph, x.dtype), x, self._table)
        bands = x.new_zeros(self.frame.num_bands, *x.shape).flatten(2)
        for nodes, gains, vectors in self._spectra(graph, x.dtype):
            part = vectors @ (gains * (vectors.mT @ x.flatten(1)[nodes]))
            bands = bands.index_add(1, nodes.flatten(), part.flatten(1, 2))
        return bands.view(bands.size(0), *x.shape)

    def merge(self, bands: Tensor, graph: PreparedGraph) -> Tensor:
        if self._table is not None:
            return reduce(self._matrix(graph, bands.dtype), bands, self._table)
        x = bands.new_zeros(bands.shape[1:]).flatten(1)
        for nodes, gains, vectors in self._spectra(graph, bands.dtype):
            part = vectors @ (gains * (vectors.mT @ bands.flatten(2)[:, nodes])).sum(0)
            x = x.index_add(0, nodes.flatten(), part.flatten(0, 1))
        return x.view(bands.shape[1:])

    def _matrix(self, graph: PreparedGraph, dtype: torch.dtype) -> SparseMatrix:
        return graph.normalized(dtype, self_loops=self.add_self_loops)

    def _spectra(self, graph: PreparedGraph, dtype: torch.dtype) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each size of component: their nodes, the bands' gains, and the eigenvectors of ``L``."""
        graph.check_whole("exact=True", "use the polynomial transform, exact=False")
        if not graph.is_fixed:
            refuse_export("eigenvectors are computed from the values of edge_index, so use exact=False")
            raise ValueError(
                "exact=True has no gradient for edge_weight, as eigenvectors have none at repeated "
                "eigenvalues; use the polynomial transform, exact=False, with a small tol"
            )
        if graph.num_nodes > MAX_DENSE_SIDE:
            raise ValueError(
                f"a graph of {graph.num_nodes:,} nodes is too large to factorise (limit {MAX_DENSE_SIDE:,}); "
                "use the polynomial transform, exact=False"
            )

        groups = graph.operator(
            ("eigh", dtype, self.add_self_loops),
            lambda: eigenpairs(self._matrix(graph, torch.float64), dtype),
        )
        return [
            (nodes, self.frame.bands(values).to(dtype).unsqueeze(-1), vectors)
            for nodes, values, vectors in groups
        ]

    def __repr__(self) -> str:
        return f"Framelets({self.frame.describe()}, {'exact=True' if self.exact else f'order={self.order}'})"
