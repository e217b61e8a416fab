"""The dense eigendecomposition of ``L = I − S``, one connected component at a time.

That is quicker than one of the whole, and keeps a NaN within its own graph of a batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.ops import Layout, SparseMatrix
from fmpgnn.ops.eigen import eigh


class Components(NamedTuple):
    """All ``count`` components of one ``size``."""

    nodes: Tensor  # [count, size]
    values: Tensor  # [count, size]
    vectors: Tensor  # [count, size, size]


def component_labels(layout: Layout) -> Tensor:
    """The number of each node's weakly connected component."""
    from scipy.sparse import coo_array, csgraph  # Here, since it is slow to load.

    ends = (layout.row.cpu(), layout.col.cpu())
    links = coo_array((torch.ones(len(layout.row), device="cpu"), ends), shape=layout.shape)
    return (
        torch.from_numpy(csgraph.connected_components(links, directed=False)[1]).to(layout.row.device).long()
    )


def eigenpairs(matrix: SparseMatrix, dtype: torch.dtype) -> list[Components]:
    row, col, labels = matrix.layout.row.long(), matrix.layout.col.long(), component_labels(matrix.layout)
    sizes, by_label = labels.bincount()[labels], labels.argsort(stable=True)
    places, groups = torch.empty_like(labels), []
    for size in sizes.unique().tolist() or [1]:
        nodes, entries = by_label[sizes[by_label] == size], sizes[row] == size
        places[nodes] = torch.arange(len(nodes), device=row.device)
        blocks = matrix.values.new_zeros(len(nodes), size)
        blocks[places[row[entries]], places[col[entries]] % size] = matrix.values[entries]
        values, vectors = eigh(blocks.view(-1, size, size), "exact=False")
        groups.append(Components(nodes.view(-1, size), (1 - values).clamp(0, 2), vectors.to(dtype)))
    return groups
