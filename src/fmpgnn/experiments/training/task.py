"""A problem on the nodes of a graph, ready on a device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import add_remaining_self_loops, to_undirected

from fmpgnn.distributed import shard
from fmpgnn.experiments.data.encoding import is_mostly_zero
from fmpgnn.experiments.data.splits import check_disjoint, masks_of
from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.training.scaling import Statistics, scaled
from fmpgnn.graph.inputs import prepare
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.limits import MAX_CLASSES
from fmpgnn.spectral.components import component_labels


class Task(NamedTuple):
    x: Tensor  # This process's rows, if the graph is sharded. All else is whole.
    graph: PreparedGraph
    y: Tensor
    num_outputs: int
    splits: list[tuple[Tensor, ...]]  # Training, validation and test nodes.
    split_numbers: list[int]
    statistics: Statistics

    def split_of(self, run: int) -> tuple[Tensor, ...]:
        return self.splits[run % len(self.splits)]


def model_inputs(
    data: Data, settings: Settings, statistics: Statistics | None, device: torch.device | str
) -> tuple[Tensor, PreparedGraph]:
    """The features and the graph as ``settings`` transform them, with all nodes.

    Model files of format 1 hold no ``statistics``, so theirs come from ``data``.
    """
    x, graph = _features(data), _graph(data, settings)
    x, _ = scaled(x, graph.edge_index, settings, statistics)
    return _packed(x, device), graph.to(device)


def known_targets(data: Data, task: str, num_outputs: int) -> tuple[Tensor, Tensor]:
    """The nodes that have a target, which may be none, and those targets."""
    shape = (0,) if task == "classification" else (0, num_outputs)
    if getattr(data, "y", None) is None:
        return torch.zeros(0, dtype=torch.long), torch.zeros(shape, dtype=torch.long)
    y, is_labelled = _targets(data, task, len(data.x))
    if y.shape[1:] != shape[1:] or (task == "classification" and y.max() >= num_outputs):
        raise ValueError(f"y does not fit the model's {num_outputs} outputs; correct it, or leave it out")
    return is_labelled.nonzero().squeeze(1), y[is_labelled]


def make_task(
    data: Data,
    settings: Settings,
    device: torch.device | str,
    sharded: bool = False,
    keeps_edges: bool = True,
) -> Task:
    x, graph = _features(data), _graph(data, settings)
    x, statistics = scaled(x, graph.edge_index, settings, None)
    y, is_labelled = _targets(data, settings.task, len(x))
    if settings.task == "classification" and len(y[is_labelled].unique()) < 2:
        raise ValueError(
            "the targets hold fewer than two classes; in y, a negative number marks an unknown one"
        )
    masks, num_outputs = masks_of(data, y, is_labelled), y.size(1) if y.dim() == 2 else int(y.max()) + 1
    if settings.metric == "roc_auc" and settings.task == "classification" and num_outputs != 2:
        raise ValueError(f"metric='roc_auc' needs two classes, but y has {num_outputs}; use 'accuracy'")
    if settings.lcc:
        nodes = _largest_component(graph)
        graph = _subgraph(graph, nodes)
        x = x.index_select(0, nodes.nonzero().squeeze(1))
        y, is_labelled, *masks = (tensor[nodes] for tensor in (y, is_labelled, *masks))

    splits, count = [], max(mask.size(1) for mask in masks)
    numbers = list(range(count)) if settings.splits is None else [int(n) for n in settings.splits.split(",")]
    for index in numbers:
        if index >= count:
            raise ValueError(f"splits={settings.splits!r} asks for split {index}, but the data has {count}")
        columns = torch.stack([mask[:, index % mask.size(1)] for mask in masks])
        check_disjoint(columns, index)
        if not columns.any(1).all() or (columns & ~is_labelled).any():
            raise ValueError(
                f"split {index} needs nodes in each of its three masks, all with a target: a class of 0 or "
                "more, or numbers that are not NaN"
            )
        splits.append(tuple(column.nonzero().squeeze(1).to(device) for column in columns))
    if not keeps_edges:
        graph = prepare(graph.edge_index[:, :0], num_nodes=graph.num_nodes)
    graph = graph.to(device)
    if sharded:
        graph = shard(graph, num_nodes=graph.num_nodes)
        x = x.index_select(0, torch.arange(len(x))[graph.rows])
    return Task(_packed(x, device), graph, y.to(device), num_outputs, splits, numbers, statistics)


def _targets(data: Data, task: str, num_nodes: int) -> tuple[Tensor, Tensor]:
    """Classes ``[N]`` or numbers ``[N, targets]``, and which nodes have them."""
    _require(data, "y")
    y = data.y.detach().cpu().to_dense()
    if y.dim() not in (1, 2) or len(y) != num_nodes or y.numel() == 0:
        raise ValueError(f"y must have shape [{num_nodes}] or [{num_nodes}, targets], got {list(y.shape)}")
    y = y.reshape(num_nodes, -1).double()
    is_labelled = ~y.isnan().any(1) & ((y != -1).any(1) | (task == "regression"))
    known = y[is_labelled]
    if not known.isfinite().all():
        raise ValueError("y holds an infinity; mark an unknown target with NaN")
    if task == "regression":
        return y, is_labelled
    if task == "multilabel":
        if ((known != 0) & (known != 1)).any():
            raise ValueError("task='multilabel' needs a y of zeros and ones, with one column for each label")
        return y.float(), is_labelled
    if y.size(1) > 1 or (known != known.round()).any() or (known >= MAX_CLASSES).any():
        raise ValueError(
            f"y must hold one integer class below {MAX_CLASSES:,} for each node, got {data.y.dtype} of shape "
            f"{list(data.y.shape)}; for other targets, set task to 'regression' or 'multilabel'"
        )
    classes = y.squeeze(1).nan_to_num(-1).long()
    return classes, classes >= 0


def _require(data: Data, name: str) -> None:
    if getattr(data, name, None) is None:
        raise ValueError(f"the data has no {name}")


def _features(data: Data) -> Tensor:
    _require(data, "x")
    x = data.x.detach().cpu().float()
    x = x.coalesce() if x.is_sparse and x.dense_dim() == 0 else x.to_dense()
    if x.dim() != 2:
        raise ValueError(f"x must have shape [nodes, features], got {list(x.shape)}")
    if not (x.values() if x.is_sparse else x).isfinite().all():
        raise ValueError("x holds NaN or infinite features; fill them in first")
    return x


def _packed(x: Tensor, device: torch.device | str) -> Tensor:
    # Sparse features are compared with the cache at each call, which a CUDA graph cannot do.
    x = x.to(device)
    return x.to_sparse().coalesce() if x.is_cpu and is_mostly_zero(x) else x.to_dense()


def _graph(data: Data, settings: Settings) -> PreparedGraph:
    _require(data, "edge_index")
    if data.edge_attr is not None and data.edge_weight is None:
        raise ValueError(
            "the data has edge_attr, which would be ignored; give one weight for each edge as edge_weight, "
            "or delete edge_attr"
        )
    graph = prepare(data.edge_index, data.edge_weight, num_nodes=len(data.x)).to("cpu")
    edge_index, weight = graph.edge_index, graph.edge_weight
    if settings.undirected:
        if weight is None and settings.reverse_edges == "sum":
            weight = torch.ones(edge_index.size(1))
        edge_index, weight = to_undirected(edge_index, weight, graph.num_nodes, settings.reverse_edges)
    if settings.self_loops:
        weight = torch.ones(edge_index.size(1)) if weight is None else weight.float()
        edge_index, weight = add_remaining_self_loops(
            edge_index, weight, settings.self_loops, graph.num_nodes
        )
    return prepare(edge_index, None if weight is None else weight.float(), num_nodes=graph.num_nodes)


def _largest_component(graph: PreparedGraph) -> Tensor:
    labels = component_labels(graph.adjacency(symmetric=False, self_loops=False).layout)
    return labels == labels.bincount().argmax()


def _subgraph(graph: PreparedGraph, nodes: Tensor) -> PreparedGraph:
    """The graph on whole components."""
    edges = nodes[graph.edge_index[0]]
    weight = None if graph.edge_weight is None else graph.edge_weight[edges]
    return prepare((nodes.cumsum(0) - 1)[graph.edge_index[:, edges]], weight, num_nodes=int(nodes.sum()))
