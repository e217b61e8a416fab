"""The CPU back end: each recurrence in one call of a kernel.

Single products, matrix coefficients and the gradients of edge weights go a degree at a time, on
``embedding_bag``, which beats torch's CSR product two to three times.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmpgnn.ops.cpu import dense, launch, memory, plan, pointwise
from fmpgnn.ops.matrix import Csr, SparseMatrix
from fmpgnn.ops.modes import remember
from fmpgnn.ops.series import Series
from fmpgnn.ops.sparse import Sparse, combine

_SUM = 0  # The mode of embedding_bag.
# Each piece of the graph keeps its own dots, which for longer series would outgrow the signal.
_MAX_FUSED_DOTS = 256


class Cpu(Sparse):
    plan_key = plan.KEY

    def prepare(self, matrix: SparseMatrix) -> None:
        if matrix.col.numel() and matrix.col.dtype == torch.int32:
            plan.plans_of(matrix)

    def row_sums(self, csr: Csr, x: Tensor) -> Tensor:
        has_long_narrow_sums = x.size(1) <= 16 and csr.col.numel() >= 32 * csr.num_rows
        if has_long_narrow_sums or x.size(1) <= 1 or x.size(0) == 0 or x.dtype != torch.float32:
            return super().row_sums(csr, x)
        # embedding_bag builds tables for its own backward pass unless both inputs are detached.
        x = x.detach() if x.requires_grad else x
        values = csr.values.detach() if csr.values.requires_grad else csr.values
        return torch.embedding_bag(
            x.contiguous(), csr.col, csr.rowptr, False, _SUM, False, values.contiguous(), True
        )[0]

    def short_step(
        self, csr: Csr, x: Tensor, factor: int, minus: Tensor | None, spare: Tensor | None
    ) -> Tensor:
        if not memory.is_blocked(x):
            out = memory.kept_for_reuse(self.row_sums(csr, x))
            return combine(out, factor, minus, out)
        out = memory.new_signal(x, x.shape) if spare is None else spare
        blocks = remember(
            csr.built, x.size(1), lambda: [(rows, _part(csr, rows)) for rows in memory.row_blocks(x)]
        )
        for rows, part in blocks:
            combine(self.row_sums(part, x), factor, None if minus is None else minus[rows], out[rows])
        return out

    def expand(self, matrix: SparseMatrix, x: Tensor, series: Series) -> Tensor:
        if not launch.suits(matrix, series, x):
            return super().expand(matrix, x, series)
        count = series.values.size(1)
        if series.side_by_side and x.dim() == 2:
            bands = memory.new_signal(x, (x.size(0), count, x.size(1))).transpose(0, 1)
        else:
            bands = self.new_bands(x, count)
        launch.run(matrix, series, _plain(x), bands.flatten(2), expand=True)
        return bands

    def expand_and_dots(
        self, matrix: SparseMatrix, x: Tensor, series: Series, others: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not launch.suits(matrix, series, x) or series.values.size(0) > _MAX_FUSED_DOTS:
            return super().expand_and_dots(matrix, x, series, others)
        bands, others = self.new_bands(x, series.values.size(1)), _as_columns(_plain(others))
        dots = launch.run(matrix, series, _plain(x), _as_columns(bands), expand=True, others=others)
        assert dots is not None
        by_channel = dots.unflatten(-1, (-1, x.size(-1)))
        return bands, by_channel.sum(2 if series.values.dim() == 3 else (2, 3))

    def reduce(self, matrix: SparseMatrix, bands: Tensor, series: Series) -> Tensor:
        if not launch.suits(matrix, series, bands[0]):
            return super().reduce(matrix, bands.contiguous(), series)
        out = memory.new_signal(bands, bands.shape[1:])
        launch.run(matrix, series, out, _as_columns(bands), expand=False)
        return out

    def pair_squares(self, ends: Tensor, weights: Tensor, x: Tensor) -> Tensor:
        if ends.dtype != torch.int32 or weights.dtype != x.dtype or x.numel() == 0:
            return super().pair_squares(ends, weights, x)
        if x.dim() == 2:
            return launch.pair_squares(ends, weights, _plain(x).unsqueeze(1)).squeeze(1)
        return launch.pair_squares(ends, weights, _plain(x).flatten(1, -2)).unflatten(1, x.shape[1:-1])

    def new_signal(self, x: Tensor) -> Tensor:
        return memory.new_signal(x, x.shape)

    def new_bands(self, x: Tensor, count: int) -> Tensor:
        # One after another, as elementwise kernels are slow on short rows.
        return memory.new_signal(x, (count, *x.shape))

    def adding_to(self, bands: Tensor, c: Tensor) -> Callable[[int, Tensor], object]:
        # So each thread keeps to the rows that it has in its cache.
        return self.adding_band_by_band(bands, c)

    def rows_of(self, c: Tensor) -> Sequence[Sequence[Tensor | float]]:
        return c.tolist() if c.dim() == 2 else super().rows_of(c)

    def multiply_into(self, out: Tensor, x: Tensor, weight: Tensor, *, add: bool) -> None:
        dense.multiply_into(out, x, weight, add=add)

    def inner(self, x: Tensor, y: Tensor) -> Tensor:
        return dense.inner(x, y)

    def channel_dots(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        return dense.channel_dots(x) if x.numel() >= dense.FUSED_DOTS else super().channel_dots(x)

    def dense_product(self, padded: Tensor, shape: tuple[int, int], x: Tensor) -> Tensor:
        if dense.suits_onednn(padded, x.size(1)):
            return dense.padded_product(padded, x)[: shape[0]].contiguous()
        return super().dense_product(padded, shape, x)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_usual = (
            x.layout == torch.strided and x.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
        )
        if is_usual and dense.suits_onednn(x, len(weight)):
            return dense.Mix.apply(x.unsqueeze(0), weight.T.unsqueeze(0), bias)
        return super().linear(x, weight, bias)

    def mix(self, bands: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        is_large = memory.is_large(bands)
        if bands.dim() == 3 and bands.stride(0) == bands.size(2):  # Side by side, they are one wide band.
            bands, weights = bands.transpose(0, 1).flatten(1), weights.flatten(0, 1)
            if is_large or dense.suits_onednn(bands, weights.size(1)):
                return dense.Mix.apply(bands.unsqueeze(0), weights.unsqueeze(0), bias)
            return bands @ weights if bias is None else torch.addmm(bias, bands, weights)
        if is_large or dense.suits_onednn(bands[0], weights.size(2)):
            return dense.Mix.apply(bands, weights, bias)
        return super().mix(bands, weights, bias)

    def project(self, x: Tensor, weights: Tensor) -> Tensor:
        if dense.suits_onednn(x, weights.size(2)):
            return dense.Project.apply(x, weights)
        return super().project(x, weights)

    def shrink(self, bands: Tensor, gains: Tensor, mode: str, threshold: float) -> Tensor:
        if bands.numel() < dense.FUSED_DOTS:
            return super().shrink(bands, gains, mode, threshold)
        return pointwise.Shrink.apply(bands, gains, mode, threshold, self)

    def square(self, x: Tensor) -> Tensor:
        return pointwise.Square.apply(x) if x.numel() >= dense.FUSED_DOTS else super().square(x)


def _plain(x: Tensor) -> Tensor:
    """``x``, with its own values one after another in memory."""
    return x.resolve_neg().contiguous()


def _as_columns(bands: Tensor) -> Tensor:
    """``[R, N, columns]``, with the columns of each row together in memory."""
    columns = bands.flatten(2)
    return columns if columns.stride(2) == 1 and not columns.is_neg() else _plain(columns)


def _part(csr: Csr, rows: slice) -> Csr:
    pointers = csr.rowptr[rows.start : rows.stop + 1]
    entries = slice(int(pointers[0]), int(pointers[-1]))
    return Csr(pointers - entries.start, csr.col[entries], csr.values[entries])
