"""PyG transforms."""

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from fmpgnn.graph.inputs import graph_of
from fmpgnn.graph.validation import check_count, check_features, check_positive
from fmpgnn.limits import MAX_LEVELS
from fmpgnn.spectral.banks import FilterBank
from fmpgnn.spectral.framelets import Framelets

__all__ = ["AddFramelets"]

# Channels filtered at a time, so that little memory is needed beside the result.
_BLOCK = 64


class AddFramelets(BaseTransform):
    """Replaces ``data.x`` by its bands, side by side, so that an MLP can train on them in mini-batches.

    ::

        x ← [low_gain · w_low(L) x,  w_1,1(L) x,  …,  w_K,J(L) x]        [N, F] → [N, (1 + K·J) · F]

    The graph is ``edge_index`` with ``edge_weight``, or else ``adj_t``. The result has no gradient.

    Args:
        bank, levels, dilation, tol, order: The frame, as for :class:`Framelets`. ``dilation`` is by default
            ``1 − levels``, at which each level halves the low pass.
        low_gain: A factor on the low pass. At 1 the bands favour no frequency, and a model with few labels
            learns little from the graph.
        add_self_loops: Give a loop of weight 1 to nodes that lack one.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from fmpgnn.transforms import AddFramelets
        >>> AddFramelets()(Data(torch.randn(4, 8), torch.tensor([[0, 1, 2], [1, 2, 3]]))).x.shape
        torch.Size([4, 56])
    """

    def __init__(
        self,
        bank: str | FilterBank = "haar",
        levels: int = 6,
        dilation: float | None = None,
        *,
        low_gain: float = 2.0,
        tol: float = 1e-4,
        order: int | None = None,
        add_self_loops: bool = True,
    ) -> None:
        check_count("levels", levels, maximum=MAX_LEVELS)
        check_positive("low_gain", low_gain)
        dilation = 1 - levels if dilation is None else dilation
        self.framelets = Framelets(bank, levels, dilation, tol, order, add_self_loops=add_self_loops)
        self.low_gain = low_gain

    @torch.no_grad()
    def forward(self, data: Data) -> Data:
        if not isinstance(data, Data):
            raise TypeError(f"AddFramelets takes a Data, got {type(data).__name__}; try to_homogeneous()")
        x, edges = data.x, data.adj_t if data.edge_index is None and "adj_t" in data else data.edge_index
        check_features(x, name="data.x")
        x = x.to_dense()
        graph = graph_of(x, edges, data.edge_weight, cached=False)
        out = x.new_empty(*x.shape[:-1], self.framelets.frame.num_bands, x.size(-1))
        for block, place in zip(x.split(_BLOCK, -1), out.split(_BLOCK, -1), strict=True):
            place.copy_(self.framelets.analyze(block, graph).movedim(0, -2))
        out[..., 0, :] *= self.low_gain
        data.x = out.flatten(-2)
        return data

    def __repr__(self) -> str:
        # PyG compares this to tell whether a stored pre_transform is still the same.
        frame, loops = self.framelets.frame, self.framelets.add_self_loops
        options = f"low_gain={self.low_gain}, tol={frame.tol}, order={frame.order}, add_self_loops={loops}"
        return f"{type(self).__name__}({frame.describe()}, dilation={frame.dilation}, {options})"
