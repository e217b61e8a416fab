"""How a user's table became tensors, which a saved model needs to read another and to answer in kind."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.data import Data

# Below this share of non-zero entries, features are faster kept sparse.
SPARSE_SHARE = 0.15
# This many columns that are mostly zero make a bag of words.
_MIN_WORDS = 100


@dataclass(frozen=True)
class Encoding:
    features: list[dict[str, Any]]  # For each column, its name, and its categories or its scaling.
    targets: list[str]  # The target columns.
    task: str
    outputs: list[str]  # What each of the network's outputs stands for.
    # The notation of each column that was read beside the edges' ends. Format 2 did not keep it.
    edge_columns: dict[str, dict[str, str]] | None = None
    id_column: str = "id"
    ends: tuple[str, ...] = ("source", "target")
    # How to read each target column of a later table; None for a model that has no use for known labels.
    label_columns: list[dict[str, Any]] | None = field(default=None, compare=False)


def encoding_of(data: Data) -> Encoding | None:
    encoding = getattr(data, "encoding", None)
    return encoding if isinstance(encoding, Encoding) else None


def is_bag_of_words(data: Data) -> bool:
    """Whether the features are many and mostly zero. A table's categories do not count."""
    if (encoding := encoding_of(data)) is not None:
        return sum(column.get("shift") == 0 for column in encoding.features) >= _MIN_WORDS
    if not isinstance(data.x, Tensor) or data.num_features < _MIN_WORDS:
        return False
    return data.x.is_sparse or is_mostly_zero(data.x.to_dense())


def is_mostly_zero(x: Tensor) -> bool:
    entries = x.coalesce().values() if x.is_sparse else x
    return int(entries.count_nonzero()) < SPARSE_SHARE * x.numel()


def log_degrees(edge_index: Tensor, num_nodes: int) -> Tensor:
    # Of distinct neighbours, so that a table which lists each edge both ways means the same.
    ends = tuple(edge_index.numpy())
    linked = scipy.sparse.csr_array((np.ones(len(ends[0]), bool), ends), shape=(num_nodes, num_nodes))
    return torch.from_numpy(np.log1p(np.diff((linked + linked.T).indptr), dtype=np.float64))
