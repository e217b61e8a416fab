"""Known labels as features. Only those of the nodes that are called known enter them."""

import torch
from torch import Tensor

from fmpgnn.experiments.training.scaling import beside
from fmpgnn.graph.laplacians import laplacian_of
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.ops import Table, expand
from fmpgnn.spectral.chebyshev import cosine_transform

# Added to the weight of a mean, so that a mean of next to nothing is zero.
_PRIOR_WEIGHT = 0.02
# This share of the epochs reveals no label, so that the model also works on a graph that has none.
_BLIND_SHARE = 0.1
_REVEALED_RANGE = (0.3, 0.95)


def _filters() -> Table:
    """The node itself, one and two steps of a random walk, and heat, as series in the walk's matrix."""
    step, transform = cosine_transform(num_nodes=64, num_terms=9)
    return Table(transform @ torch.stack([step**0, step, step**2, (4 * step - 4).exp()], 1))


_FILTERS = _filters()


def width_of(num_outputs: int) -> int:
    """The number of features that labels add."""
    return _FILTERS.values.size(1) * (num_outputs + 1)


def draw_revealed(count: int, generator: torch.Generator) -> Tensor:
    """Which of ``count`` training nodes show their labels in one epoch. The loss is taken on the others."""
    blind, position = torch.rand(2, generator=generator).tolist()
    least, most = _REVEALED_RANGE
    share = 0.0 if blind < _BLIND_SHARE else least + position * (most - least)
    return torch.randperm(count, generator=generator) < int(share * count)


class LabelInputs:
    """``x``, and for each filter ``g`` the mean ``g(L)(mask · labels) / g(L) mask`` and its weight.

    Attributes:
        x: All of these. :meth:`reveal` changes it in place, so that a CUDA graph and the cache can follow.
    """

    def __init__(self, x: Tensor, graph: PreparedGraph, num_outputs: int) -> None:
        self._graph, self._width = graph, width_of(num_outputs)
        self.x = beside(x, torch.ones(len(x), self._width, device=x.device))
        if self.x.is_sparse:
            self._entries = (self.x.indices()[1] >= x.size(1)).nonzero().squeeze(1)

    @torch.no_grad()
    def reveal(self, nodes: Tensor, labels: Tensor) -> Tensor:
        """``x``, with the ``labels`` ``[nodes, outputs]`` of these ``nodes`` and no others."""
        matrix, _, roots = laplacian_of(self._graph, "random_walk", torch.float32)
        assert roots is not None
        signal = labels.new_zeros(len(roots), labels.size(1) + 1)
        signal[nodes] = torch.cat([labels, torch.ones_like(labels[:, :1])], 1)
        roots = roots[self._graph.rows].unsqueeze(1)
        sums = (expand(matrix, signal[self._graph.rows] * roots, _FILTERS) / roots).transpose(0, 1)
        weights = sums[..., -1:].clamp(min=0)
        features = torch.cat([sums[..., :-1] / (weights + _PRIOR_WEIGHT), weights], -1).flatten(1)
        if self.x.is_sparse:
            self.x.values()[self._entries] = features.flatten()
        else:
            self.x[:, -self._width :] = features
        return self.x
