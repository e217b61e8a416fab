"""Any function of a graph's Laplacian, applied to a signal."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.graph.inputs import GraphLike, graph_of
from fmpgnn.graph.laplacians import LAPLACIANS, laplacian_of
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.signals import from_working, to_working
from fmpgnn.graph.validation import check_count, check_features, check_option, check_positive
from fmpgnn.ops import Table, expand, reduce
from fmpgnn.ops.modes import building, can_read, is_traced, largest, read, refuse_export, without_autocast
from fmpgnn.spectral.chebyshev import MAX_ORDER, coefficients_from

Response = Callable[[Tensor], Tensor]

# Far more samples than any order needs, so that a band too narrow for a polynomial is seen and refused.
_INTERVALS = 8 * MAX_ORDER
# A filter that is zero at all of them is sampled this many times as densely before that is believed.
_CLOSER_LOOK = 256
# A learned response is followed this much closer, and to this order at least, for its derivatives.
_LEARNED_MARGIN, _LEAST_LEARNED_ORDER = 50, 16
# Past this order, that margin may at most double the cost.
_AFFORDABLE_ORDER = 256


def graph_filter(
    x: Tensor,
    edge_index: GraphLike,
    response: Response,
    edge_weight: Tensor | None = None,
    *,
    laplacian: str = "normalized",
    tol: float = 1e-4,
    order: int | None = None,
    by_channel: bool = False,
) -> Tensor:
    """``response(L) x``, by a Chebyshev series of the lowest order that follows ``response`` within ``tol``.

    Edges count in both directions, no loops are added, and an isolated node has the eigenvalue 0. The
    response is sampled at gaps of at most 1e-4 of the spectrum. One that no polynomial follows is an error.

    Args:
        x: Features, ``[..., N, F]``.
        edge_index: ``[2, E]`` indices, a sparse ``adj_t`` or a prepared graph.
        response: From ``n`` eigenvalues to ``[n]`` gains, or to ``[R, n]`` for ``R`` filters at once. It may
            hold learned parameters, and gets the eigenvalues in float32, or in float64 if ``x`` is.
        edge_weight: Weights, ``[E]``. Negative ones need a graph from ``prepare(..., signed=True)``.
        laplacian: ``"normalized"`` is ``I − D^-½ A D^-½``, ``"random_walk"`` ``I − D⁻¹A`` and
            ``"combinatorial"`` ``D − A``. The last two keep a constant signal constant.
        tol: Largest error of the gains.
        order: A fixed polynomial order, which a response with a jump needs. So does a learned one that
            starts flat and has detail in its derivatives.
        by_channel: The response gives ``[F, n]``, and its row ``c`` filters channel ``c`` alone.

    Returns:
        ``[..., N, F]``; or ``[R, ..., N, F]`` for several filters, unless ``by_channel``.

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
        if order is None:
            coefficients = _fit_within(response, bound, signal, tol, graph)
        else:
            coefficients = _fit_at(response, bound, signal, order)
        if by_channel and coefficients.shape[:-1] != x.shape[-1:]:
            raise ValueError(
                f"by_channel=True needs one row of gains for each of the {x.size(-1)} channels, but response "
                f"gave {coefficients.size(0) if coefficients.dim() == 2 else 'a single filter'}"
            )
        if roots is not None:
            roots = roots.view(roots.size(0), *[1] * (signal.dim() - 1))[graph.rows]
            signal = signal * roots
        if by_channel or coefficients.dim() == 1:
            out = reduce(matrix, signal.unsqueeze(0), coefficients.movedim(-1, 0).unsqueeze(1))
        else:
            out = expand(matrix, signal, coefficients.T)
    return from_working(out if roots is None else out / roots, x.dtype, first=out.dim() - signal.dim())


def _shares(offset: float) -> Tensor:
    """Chebyshev's points as shares of the spectrum, each moved on by ``offset`` intervals."""
    steps = torch.arange(_INTERVALS + 1, dtype=torch.float64, device="cpu") + offset
    # sin² keeps the digits of small eigenvalues, where most responses are steepest.
    return (steps * (math.pi / 2 / _INTERVALS)).sin().square()


with building():
    _SHARES = Table(_shares(0.0))


def _gains(response: Response, eigenvalues: Tensor) -> Tensor:
    gains, count = response(eigenvalues), eigenvalues.size(0)
    if not isinstance(gains, Tensor) or gains.dim() not in (1, 2) or gains.size(-1) != count:
        found = list(gains.shape) if isinstance(gains, Tensor) else type(gains).__name__
        raise ValueError(
            f"response must take n eigenvalues to [n] or [R, n] gains, got {found} for n={count}"
        )
    if gains.is_complex():
        raise ValueError("response gave complex gains; stack their real and imaginary parts as two filters")
    return gains.double()


def _fit_at(response: Response, bound: float, like: Tensor, order: int) -> Tensor:
    """``[order + 1]`` or ``[R, order + 1]``."""
    coefficients = coefficients_from(_gains(response, bound * _SHARES.like(like)))
    if like.is_cpu and can_read(like):
        _check_finite(largest(coefficients.sum().abs()), bound)
    return coefficients[..., : order + 1]


class _Fit(NamedTuple):
    gains: Tensor
    coefficients: Tensor
    total: float  # Not finite, if a gain is not.
    faintest: float  # The least of the filters' sizes.


@torch.compiler.disable(reason="fmpgnn reads the response to choose the order: set order")
def _fit_within(response: Response, bound: float, like: Tensor, tol: float, graph: PreparedGraph) -> Tensor:
    refuse_export("the order follows the response, so set order")
    gains = _gains(response, bound * _SHARES.like(like))
    if gains.requires_grad or is_traced() or not gains.is_cpu:
        fit = _shortest_fit(gains, like.dtype, tol)
    else:
        fit = _repeated_fit(gains, like.dtype, tol, graph.shared("last fit", dict))
    _check_finite(fit.total, bound)
    is_too_long = fit.coefficients.size(-1) > MAX_ORDER + 1
    if is_too_long or (fit.faintest < tol and _hides_a_band(response, bound, like, tol)):
        raise ValueError(
            f"no polynomial up to order {MAX_ORDER} follows the response on [0, {bound:g}] to tol={tol:g}; "
            "widen its bands, smooth its jumps and corners, raise tol, or set order"
        )
    return fit.coefficients


def _repeated_fit(gains: Tensor, dtype: torch.dtype, tol: float, last: dict) -> _Fit:
    """The ``last`` fit, if it is of these gains. A fit costs more than filtering a small graph."""
    settings, fit = last.get("fit", (None, None))
    if settings != (dtype, tol) or not torch.equal(fit.gains, gains):
        with building():
            fit = _shortest_fit(gains.clone(), dtype, tol)
        last["fit"] = (dtype, tol), fit
    return fit


def _shortest_fit(gains: Tensor, dtype: torch.dtype, tol: float) -> _Fit:
    coefficients = coefficients_from(gains)
    by_filter = coefficients.detach().abs().reshape(-1, _INTERVALS)
    sizes = by_filter.amax(0)
    # Sizes at the level of rounding say nothing about the error.
    noise = torch.finfo(dtype).eps * sizes.sum() / 4
    tails = (sizes - noise).clamp(min=0).flip(0).cumsum(0)
    terms = [(tails > target).sum() for target in (tol / 2, tol / _LEARNED_MARGIN)]
    needed, closer, total, faintest = read(torch.stack([*terms, noise, -by_filter.sum(1).amin()]))
    if coefficients.requires_grad and needed <= MAX_ORDER + 1:
        needed = max(min(closer, max(2 * needed, _AFFORDABLE_ORDER), MAX_ORDER + 1), _LEAST_LEARNED_ORDER + 1)
    return _Fit(gains, coefficients[..., : max(int(needed), 2)], total, -faintest)


@torch.no_grad()
def _hides_a_band(response: Response, bound: float, like: Tensor, tol: float) -> bool:
    """Whether a filter that seems to be zero rises between the samples."""
    peaks = torch.stack(
        [
            _gains(response, bound * _shares(step / _CLOSER_LOOK).to(like)).abs().amax(-1)
            for step in range(_CLOSER_LOOK)
        ]
    )
    return largest(((peaks[0] < tol) & (peaks.amax(0) > 2 * tol)).double()) > 0


def _check_finite(total: float, bound: float) -> None:
    if not math.isfinite(total):
        raise ValueError(f"response must be finite on the whole of [0, {bound:g}], which holds the spectrum")
