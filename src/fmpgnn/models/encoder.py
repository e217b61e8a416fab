"""A first linear layer that keeps bag-of-words features sparse."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear

from fmpgnn.graph.features import is_sparse_matrix, sparse_product
from fmpgnn.graph.validation import check_device, check_features, check_number, check_width
from fmpgnn.models.dropout import dropout


class _LazyLinear(Linear):
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        before = self._parameters["weight"]
        super()._load_from_state_dict(state_dict, prefix, *args)
        if is_lazy(self.weight):
            # PyG makes a weight that has no shape yet anew, on the CPU and in float32.
            self.to(before.device, before.dtype)


class Encoder(torch.nn.Module):
    """Dropout of entries and of whole nodes, then a linear map. A sparse ``[N, F]`` input stays sparse."""

    node_dropout = 0.0
    # Above 1, a training pass draws its dropout this many times, and stacks the results on a new first axis.
    samples = 1

    def __init__(
        self, in_channels: int, out_channels: int, dropout: float, node_dropout: float, bias: bool = True
    ) -> None:
        super().__init__()
        check_number("input_dropout", dropout, 0, 1)
        check_number("node_dropout", node_dropout, 0, 1)
        self.linear = _LazyLinear(in_channels, out_channels, bias=bias)
        self.dropout, self.node_dropout = dropout, node_dropout

    def reset_parameters(self) -> None:
        self.linear.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        check_features(x)
        if self.linear.in_channels != -1:
            check_width(x, self.linear.in_channels)
            check_device("x", x, "the model", self.linear.weight)
        out = self._mapped(x)
        if self.training and self.samples > 1:
            others = [self._mapped(x) if self.dropout else out for _ in range(self.samples - 1)]
            out = torch.stack([out, *others])
        if not (self.training and self.node_dropout):
            return out
        # Dropping a row of the input leaves the bias in its place.
        kept, bias = dropout(torch.ones_like(out[..., :1]), self.node_dropout, True), self.linear.bias
        return out * kept if bias is None else torch.addcmul(out * kept, 1 - kept, bias.to(out.dtype))

    def _mapped(self, x: Tensor) -> Tensor:
        drop = partial(dropout, p=self.dropout, training=self.training)
        if x.layout == torch.strided or self.linear.in_channels == -1 or not is_sparse_matrix(x):
            return self.linear(drop(x if x.layout == torch.strided else x.to_dense()))
        out = sparse_product(x, self.linear.weight.T, on_values=drop)
        return (out if self.linear.bias is None else out + self.linear.bias).to(x.dtype)
