"""The scaling of features. What it takes from the whole training graph travels with the model."""

from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.experiments.data.encoding import SPARSE_SHARE, log_degrees
from fmpgnn.experiments.settings import Settings

_NUM_QUANTILES, _SAMPLE_ROWS = 1000, 50_000
# A rank also enters as this many ramps, one after another, so that a linear map can bend it.
_NUM_RAMPS = 4
# More columns than this are an embedding, whose single entries have no shape worth the ramps' cost.
_MAX_RAMPED_COLUMNS = 50
_ROWS_AT_ONCE = 2**13


class Statistics(NamedTuple):
    least: float  # Subtracted from all features.
    column_norms: Tensor | None  # None if rows are normalised, or nothing is.
    ranked_columns: Tensor | None = None
    quantiles: Tensor | None = None  # A row for each ranked column.


def scaled(
    x: Tensor, edge_index: Tensor, settings: Settings, statistics: Statistics | None
) -> tuple[Tensor, Statistics]:
    """Dense or COO features as the network takes them, by the given ``statistics`` or else by their own."""
    is_fitting = statistics is None
    statistics = statistics or _norm_statistics(x, settings)
    if settings.normalize_features:
        x = x.to_dense() - statistics.least
        x = x / (_norms(x, settings) if statistics.column_norms is None else statistics.column_norms)
    if settings.degree_input:
        x = beside(x, log_degrees(edge_index, len(x)).float().unsqueeze(1))
    if settings.quantile_inputs:
        if is_fitting:
            columns, quantiles = _measurements(x)
            statistics = statistics._replace(ranked_columns=columns, quantiles=quantiles)
        x = _with_ranks(x, statistics)
    return x, statistics


def beside(x: Tensor, columns: Tensor) -> Tensor:
    """``x`` and then the dense ``columns``, in the layout of ``x``."""
    if x.is_sparse:
        return torch.cat([x, columns.to_sparse()], 1).coalesce()
    return torch.cat([x, columns], 1)


def _norm_statistics(x: Tensor, settings: Settings) -> Statistics:
    if not settings.normalize_features:
        return Statistics(0.0, None)
    x = x.to_dense()
    least = float(x.min()) if settings.norm_ord == "shifted-sum" else 0.0
    return Statistics(least, _norms(x - least, settings) if settings.norm_dim in (0, -2) else None)


def _norms(x: Tensor, settings: Settings) -> Tensor:
    if settings.norm_ord in ("sum", "shifted-sum"):
        return x.sum(settings.norm_dim, keepdim=True).clamp(min=1)
    return torch.linalg.vector_norm(x, float(settings.norm_ord), settings.norm_dim, keepdim=True).clamp(min=1)


def _measurements(x: Tensor) -> tuple[Tensor, Tensor]:
    """The columns that are neither mostly zero nor a switch, and their quantiles."""
    if len(x) > _SAMPLE_ROWS:
        rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_SAMPLE_ROWS]
        x = x.index_select(0, rows)
    counts = x.coalesce().indices()[1].bincount(minlength=x.size(1)) if x.is_sparse else x.count_nonzero(0)
    columns = (counts >= SPARSE_SHARE * len(x)).nonzero().squeeze(1)
    places = (torch.arange(_NUM_QUANTILES) * 2 + 1) * len(x) // (2 * _NUM_QUANTILES)
    quantiles = x.index_select(1, columns).to_dense().T.sort().values[:, places].contiguous()
    has_many_values = quantiles.diff().count_nonzero(1) > 1
    return columns[has_many_values], quantiles[has_many_values]


def _with_ranks(x: Tensor, statistics: Statistics) -> Tensor:
    """The other columns, and then the features of each ranked one."""
    columns, quantiles = statistics.ranked_columns, statistics.quantiles
    assert columns is not None and quantiles is not None
    if len(columns) == 0:
        return x
    others = torch.arange(x.size(1))
    others = others[~torch.isin(others, columns)]

    def transformed(rows: Tensor) -> Tensor:
        values = rows.index_select(1, columns).to_dense().T.contiguous()
        return beside(rows.index_select(1, others), _rank_features(values, quantiles).T)

    if x.is_sparse:
        return transformed(x)
    # A few rows at a time, as the steps between would take several times the memory of the result.
    out = x.new_empty(len(x), transformed(x[:0]).size(1))
    for rows, place in zip(x.split(_ROWS_AT_ONCE), out.split(_ROWS_AT_ONCE), strict=True):
        place.copy_(transformed(rows))
    return out


def _rank_features(values: Tensor, quantiles: Tensor) -> Tensor:
    # Equal values share the middle of their ranks.
    below, up_to = (torch.searchsorted(quantiles, values, right=side) for side in (False, True))
    ranks = (below + up_to + 1) / (2 * _NUM_QUANTILES + 2)
    features = [torch.special.ndtri(ranks)]
    if len(values) <= _MAX_RAMPED_COLUMNS:
        # Ranks lose sizes, and end where the training graph's values did.
        deviations, means = torch.std_mean(quantiles, 1, keepdim=True)
        features.append(((values - means) / deviations).asinh())
        features += [(ranks * _NUM_RAMPS - ramp).clamp(0, 1) * 2 - 1 for ramp in range(_NUM_RAMPS)]
    return torch.cat(features)
