"""Any function of a graph's Laplacian, applied to a signal."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmpgnn.graph.inputs import GraphLike, graph_of
from fmpgnn.graph.laplacians import LAPLACIANS, laplacian_of
from fmpgnn.graph.signals import from_working, to_working
from fmpgnn.graph.validation import check_count, check_features, check_option, check_positive
from fmpgnn.ops import expand, reduce
from fmpgnn.ops.modes import can_read, read, refuse_export, without_autocast
from fmpgnn.spectral.chebyshev import MAX_ORDER, coefficients_from, order_within

Response = Callable[[Tensor], Tensor]

# Each series is cut from one of at least twice its length, whose rest shows the error.
_INTERVALS = (512, 2 * MAX_ORDER + 2)
# A learned response is followed this much closer, and to this order at least, for its derivatives.
_LEARNED_MARGIN, _LEAST_LEARNED_ORDER = 50, 16


def graph_filter(
    x: Tensor,
    edge_index: GraphLike,
    response: Response,
    edge_weight: Tensor | None = None,
    *,
    laplacian: str = "normalized",
    tol: float = 1e-4,
    order: int | None = None,
) -> Tensor:
    """``response(L) x``, by a Chebyshev series of the lowest order that follows ``response`` within ``tol``.

    Edges count in both directions, no loops are added, and an isolated node has the eigenvalue 0.

    Args:
        x: Features, ``[..., N, F]``.
        edge_index: ``[2, E]`` indices, a sparse ``adj_t`` or a prepared graph.
        response: From ``n`` eigenvalues to ``[n]`` gains, or to ``[R, n]`` for ``R`` filters at once. It may
            hold learned parameters, and gets the eigenvalues in float32, or in float64 if ``x`` is.
        edge_weight: Non-negative weights, ``[E]``.
        laplacian: ``"normalized"`` is ``I − D^-½ A D^-½``, ``"random_walk"`` ``I − D⁻¹A`` and
            ``"combinatorial"`` ``D − A``. The last two keep a constant signal constant.
        tol: Largest error of the gains.
        order: A fixed polynomial order, which a response with a jump needs. So does a learned one that
            starts flat and has detail in its derivatives.

    Returns:
        ``[..., N, F]``, or ``[R, ..., N, F]``.

    Example:
        >>> import torch
        >>> from fmpgnn import graph_filter
        >>> x, edge_index = torch.tensor([[1.0], [0.0]]), torch.tensor([[0], [1]])
        >>> graph_filter(x, edge_index, lambda eigenvalues: torch.exp(-10 * eigenvalues)).round(decimals=3)
        tensor([[0.5000],
                [0.5000]])
    """
    check_features(x)
    check_option("laplacian", laplacian, LAPLACIANS)
    check_positive("tol", tol)
    if order is not None:
        check_count("order", order, minimum=0, maximum=MAX_ORDER)
    if not callable(response):
        raise TypeError(f"response must be a function of the eigenvalues, got {type(response).__name__}")
    graph, signal = graph_of(x, edge_index, edge_weight), to_working(x)
    matrix, bound, roots = laplacian_of(graph, laplacian, signal.dtype)
    with without_autocast(x):
        coefficients = _fit(response, bound, signal, tol, order)
        if roots is not None:
            roots = roots.view(roots.size(0), *[1] * (signal.dim() - 1))[graph.rows]
            signal = signal * roots
        if coefficients.dim() == 1:
            out = reduce(matrix, signal.unsqueeze(0), coefficients.unsqueeze(1))
        else:
            out = expand(matrix, signal, coefficients.T)
    return from_working(out if roots is None else out / roots, x.dtype, first=coefficients.dim() - 1)


def _series(response: Response, bound: float, like: Tensor, intervals: int) -> Tensor:
    # sin² keeps the digits of small eigenvalues, where most responses are steepest.
    angles = torch.linspace(0, math.pi / 2, intervals + 1, dtype=torch.float64, device=like.device)
    gains = response((bound * angles.sin().square()).to(like.dtype))
    if not isinstance(gains, Tensor) or gains.dim() not in (1, 2) or gains.size(-1) != intervals + 1:
        found = list(gains.shape) if isinstance(gains, Tensor) else type(gains).__name__
        raise ValueError(
            f"response must take n eigenvalues to [n] or [R, n] gains, got {found} for n={intervals + 1}"
        )
    if gains.is_complex():
        raise ValueError("response gave complex gains; stack their real and imaginary parts as two filters")
    return coefficients_from(gains.double())


def _fit(response: Response, bound: float, like: Tensor, tol: float, order: int | None) -> Tensor:
    """``[order + 1]`` or ``[R, order + 1]``."""
    if order is None:
        return _fit_within(response, bound, like, tol)
    coefficients = _series(response, bound, like, _INTERVALS[2 * order > _INTERVALS[0]])
    if like.is_cpu and can_read(like):
        _sizes(coefficients, bound)
    return coefficients[..., : order + 1]


@torch.compiler.disable(reason="fmpgnn reads the response to choose the order: set order")
def _fit_within(response: Response, bound: float, like: Tensor, tol: float) -> Tensor:
    refuse_export("the order follows the response, so set order")
    for intervals in _INTERVALS:
        coefficients = _series(response, bound, like, intervals)
        sizes, is_learned = _sizes(coefficients, bound), coefficients.requires_grad
        noise = torch.finfo(like.dtype).eps * sum(sizes) / 4
        needed = order_within(tol / 2, sizes, noise)
        if 2 * needed < intervals:
            if is_learned:
                closer = order_within(tol / _LEARNED_MARGIN, sizes, noise)
                needed = max(min(closer, intervals // 2), _LEAST_LEARNED_ORDER)
            return coefficients[..., : max(needed, 1) + 1]
    raise ValueError(
        f"no polynomial up to order {MAX_ORDER} follows the response on [0, {bound:g}] to tol={tol:g}; "
        "smooth its jumps and corners, raise tol, or set order"
    )


def _sizes(coefficients: Tensor, bound: float) -> list[float]:
    sizes = read(coefficients.detach().abs().reshape(-1, coefficients.size(-1)).amax(0))
    if not math.isfinite(sum(sizes)):
        raise ValueError(f"response must be finite on the whole of [0, {bound:g}], which holds the spectrum")
    return sizes
