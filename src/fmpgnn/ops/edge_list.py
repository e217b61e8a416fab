"""A layout for ``torch.export``, whose number of entries is unknown while it traces."""

import torch
from torch import Tensor

from fmpgnn.ops.matrix import MAX_ROW, Csr, Layout, Rows


class _Entries(Csr):
    """For the plain back end alone, which needs no pointers."""

    def __init__(self, row: Tensor, col: Tensor, values: Tensor, num_rows: int) -> None:
        self.row, self.col, self.values, self.num_rows = row, col, values, num_rows


class _Side:
    """Any row may be long, so all are summed in chunks, which also end at every ``MAX_ROW``-th entry."""

    def __init__(self, row: Tensor, col: Tensor, num_rows: int, order: Tensor | None = None) -> None:
        self.col, self.order, self.num_rows = col, order, num_rows
        self.chunk = row + torch.arange(row.size(0), device=row.device) // MAX_ROW
        self.owners = row.new_zeros(num_rows + row.size(0) // MAX_ROW).scatter(0, self.chunk, row)

    def rows(self, values: Tensor) -> Rows:
        ordered = values if self.order is None else values.index_select(0, self.order)
        none = self.col.new_zeros(0)
        chunks = _Entries(self.chunk, self.col, ordered, self.owners.size(0))
        return Rows(_Entries(none, none, values.new_zeros(0), self.num_rows), chunks, self.owners)


class EdgeList(Layout):
    by_row: _Side  # type: ignore[assignment]
    by_col: _Side  # type: ignore[assignment]

    def __init__(self, row: Tensor, col: Tensor, num_nodes: int, *, symmetric: bool) -> None:
        self.row, self.col, self.shape, self.symmetric = row, col, (num_nodes, num_nodes), symmetric
        self.by_row = self.by_col = _Side(row, col, num_nodes)
        if not symmetric:
            sorted_col, order = col.sort()
            self.by_col = _Side(sorted_col, row.index_select(0, order), num_nodes, order)
