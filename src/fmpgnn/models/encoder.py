"""A first linear layer that keeps bag-of-words features sparse."""

import torch
from torch import Tensor
from torch_geometric.nn import Linear

from fmpgnn.graph.adjacency import merge_entries
from fmpgnn.graph.cache import lookup
from fmpgnn.graph.inputs import sparse_parts, sparse_positions
from fmpgnn.graph.modes import without_autocast
from fmpgnn.graph.signals import working_dtype
from fmpgnn.graph.sparse import Layout
from fmpgnn.graph.validation import check_device, check_features, check_index_range, check_number, check_width
from fmpgnn.models.dropout import dropout


class Encoder(torch.nn.Module):
    """Dropout, then a linear map. On a sparse ``[N, F]`` input, both touch only the stored entries."""

    def __init__(self, in_channels: int, out_channels: int, dropout: float, bias: bool = True) -> None:
        super().__init__()
        check_number("input_dropout", dropout, 0, 1)
        self.linear, self.dropout = Linear(in_channels, out_channels, bias=bias), dropout

    def reset_parameters(self) -> None:
        self.linear.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        check_features(x)
        is_lazy = self.linear.in_channels == -1
        if not is_lazy:
            check_width(x, self.linear.in_channels)
            check_device("x", x, "the model", self.linear.weight)
        if x.layout == torch.strided:
            return self.linear(dropout(x, self.dropout, self.training))
        if is_lazy or x.dim() != 2:
            return self.forward(x.to_dense())
        return self._sparse_forward(x)

    @torch.compiler.disable
    def _sparse_forward(self, x: Tensor) -> Tensor:
        indices, values = sparse_parts(x)

        def build(*copies: Tensor) -> tuple[Layout, Tensor | None]:
            row, col = sparse_positions(x.layout, *copies)
            check_index_range("x", row, x.size(0), "rows")
            check_index_range("x", col, x.size(1), "columns")
            layout, slot = merge_entries(row, col, (x.size(0), x.size(1)))
            return layout, None if bool((slot.diff() == 1).all()) else slot

        layout, slot = lookup(("features", x.layout, x.shape), indices, [x], build)
        dtype = working_dtype(x)
        merged = values.to(dtype)
        if slot is not None:
            merged = merged.new_zeros(layout.col.shape).index_add(0, slot, merged)
        matrix = layout.matrix(dropout(merged, self.dropout, self.training))
        with without_autocast(x):
            out = matrix.matmul(self.linear.weight.T.to(dtype))
        return (out if self.linear.bias is None else out + self.linear.bias).to(x.dtype)
