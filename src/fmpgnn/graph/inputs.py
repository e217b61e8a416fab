"""Turn each form in which users give a graph into a :class:`PreparedGraph`."""

from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from fmpgnn.graph import cache, validation
from fmpgnn.graph.agreement import check_same_call
from fmpgnn.graph.exported import ExportedGraph, in_range
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.ops.modes import coo_parts, is_constant, is_exporting, refuse_export, storage_owner, unwrap
from fmpgnn.ops.sharding import Sharding

GraphLike = Tensor | PreparedGraph
# The number of nodes, or of sources and of targets.
Size = int | tuple[int, int]
COMPARES_WITH_THE_CACHE = "fmpgnn compares edge_index with its cache: pass fmpgnn.prepare(edge_index)"


def prepare(
    edge_index: GraphLike,
    edge_weight: Tensor | None = None,
    *,
    num_nodes: Size | None = None,
    signed: bool = False,
) -> PreparedGraph:
    """Copy a graph into a fixed object that every layer takes in place of ``edge_index``.

    Layers then skip the comparison with the cache, which compiled and captured loops need. Operators are
    built on first use, so call the model once before compiling it. An ``edge_weight`` passed beside the
    prepared graph replaces its weights for that call.

    Args:
        edge_index: ``[2, E]`` indices, an ``EdgeIndex`` or a sparse ``adj_t``.
        edge_weight: Fixed weights, ``[E]``.
        num_nodes: ``N``; by default the size that the input states, or its largest index plus one. For
            features that come as ``(x_src, x_dst)``, it is ``(N_src, N_dst)``.
        signed: Allow negative weights, here and beside the graph. They count by their size in the degrees.
            Where edges count in both directions, the weight of larger size stands, and opposites cancel.

    Example:
        >>> import torch
        >>> from fmpgnn import FramletConv, prepare
        >>> graph = prepare(torch.tensor([[0, 1], [1, 2]]), num_nodes=4)
        >>> FramletConv(8)(torch.randn(4, 8), graph).shape
        torch.Size([4, 8])
    """
    if num_nodes is not None:
        for count in num_nodes if isinstance(num_nodes, tuple) and len(num_nodes) == 2 else [num_nodes]:
            validation.check_count("num_nodes", count, minimum=0)
    if signed and isinstance(given := edge_index, PreparedGraph):
        edge_index = PreparedGraph(
            given.edge_index, given.num_nodes, given.edge_weight, given.sharding, signed, given.sides
        )
    graph = resolve(edge_index, edge_weight, num_nodes, cached=False, signed=signed)
    if not graph.is_fixed:
        raise ValueError(
            "prepare() copies edge_weight, which would cut its gradient; prepare the edges alone and "
            "pass learned weights beside the graph: layer(x, graph, edge_weight)"
        )
    return graph


def sharding_of(edge_index: object) -> Sharding | None:
    return edge_index.sharding if isinstance(edge_index, PreparedGraph) else None


def graph_of(
    x: Tensor,
    edge_index: GraphLike,
    edge_weight: Tensor | None,
    *,
    cached: bool = True,
    sides: tuple[int, int] | None = None,
) -> PreparedGraph:
    """The graph whose nodes are the rows of ``x``, or with ``sides`` those sources and targets."""
    size: Size | None = x.size(-2) if sides is None else sides
    if isinstance(edge_index, PreparedGraph):
        validation.check_device("x", x, "edge_index", edge_index.edge_index)
        if sides is not None:
            edge_index.check_whole("a pair (x_src, x_dst)", "shard the union of both sides")
        if edge_index.sharding is not None:
            check_same_call(edge_index.sharding, x, edge_weight)
            size = None
    elif isinstance(edge_index, Tensor):
        validation.check_device("x", x, "edge_index", edge_index)
    return resolve(edge_index, edge_weight, size, cached=cached)


def resolve(
    edge_index: GraphLike,
    edge_weight: Tensor | None,
    size: Size | None,
    *,
    cached: bool,
    signed: bool = False,
) -> PreparedGraph:
    if not isinstance(edge_index, PreparedGraph):
        if is_exporting() and size is not None and _is_plain(edge_index):
            return _exported(edge_index, edge_weight, size)
        return _from_tensor(edge_index, edge_weight, size, cached, signed)
    if size is not None and size != (edge_index.sides if isinstance(size, tuple) else edge_index.num_nodes):
        raise ValueError(
            f"the prepared graph has {edge_index.sides or edge_index.num_nodes} nodes but the input has "
            f"{size}; call prepare(edge_index, num_nodes={size})"
        )
    return edge_index if edge_weight is None else _weighted(edge_index, edge_weight, None, cached)


def _is_plain(edge_index: object) -> TypeGuard[Tensor]:
    is_dense = isinstance(edge_index, Tensor) and edge_index.layout == torch.strided
    return is_dense and type(edge_index) is not EdgeIndex


def _exported(edge_index: Tensor, edge_weight: Tensor | None, size: Size) -> PreparedGraph:
    validation.check_index_form(edge_index)
    if edge_weight is not None:
        # ONNX has no assertions, so a negative weight shows as NaN.
        edge_weight = _flat_weights(edge_weight, edge_index).double()
        edge_weight = torch.where(edge_weight >= 0, edge_weight, torch.nan)
    if isinstance(size, tuple):
        source, target = (in_range(edge_index[side].long(), size[side]) for side in (0, 1))
        graph = ExportedGraph(torch.stack([source, target + size[0]]), size[0] + size[1], sides=size)
    else:
        graph = ExportedGraph(edge_index.long(), size)
    return graph.variant(edge_weight, fixed=False)


def _flat_weights(weight: Tensor, edge_index: Tensor) -> Tensor:
    if isinstance(weight, Tensor) and weight.shape[1:] == (1,):
        weight = weight.squeeze(1)
    validation.check_weight_form(weight, edge_index)
    return weight


def sparse_parts(matrix: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """The index tensors and the values of a two-dimensional sparse tensor, uncopied."""
    if matrix.layout == torch.sparse_coo:
        indices, values = coo_parts(matrix)
        return (indices,), values
    if matrix.layout == torch.sparse_csr:
        return (matrix.crow_indices(), matrix.col_indices()), matrix.values()
    if matrix.layout == torch.sparse_csc:
        return (matrix.ccol_indices(), matrix.row_indices()), matrix.values()
    raise ValueError(f"sparse layout {matrix.layout} is not supported; convert to COO, CSR or CSC")


def sparse_positions(layout: torch.layout, *indices: Tensor) -> Tensor:
    """``[row, column]`` of each value, from the index tensors of :func:`sparse_parts`."""
    if layout == torch.sparse_coo:
        return indices[0] if len(indices) == 1 else torch.stack(indices)
    pointers, inner = indices
    outer = torch.repeat_interleave(pointers.diff().long())
    return torch.stack([outer, inner.long()] if layout == torch.sparse_csr else [inner.long(), outer])


@torch.compiler.disable(reason=COMPARES_WITH_THE_CACHE)
def _from_tensor(
    edge_index: Tensor, edge_weight: Tensor | None, size: Size | None, cached: bool, signed: bool
) -> PreparedGraph:
    refuse_export(
        "its operators are built from the values of edge_index, so the result would ignore any other graph. "
        "Use torch.export with a [2, E] tensor, or for one fixed graph let the module hold "
        "fmpgnn.prepare(edge_index), and call it once first"
    )
    if isinstance(edge_index, SparseTensor):
        row, col, values = edge_index.coo()
        parts = _Adjacency(torch.sparse_coo, tuple(edge_index.sizes()), (row, col), values)
        return _from_adj_t(edge_index, parts, edge_weight, size, cached, signed)
    if not isinstance(edge_index, Tensor):
        raise TypeError(
            "edge_index must be a [2, E] tensor, an EdgeIndex, a torch sparse tensor or a prepared graph, "
            f"got {type(edge_index).__name__}"
        )
    if edge_index.layout != torch.strided:
        parts = _Adjacency(edge_index.layout, tuple(edge_index.shape), *sparse_parts(edge_index))
        return _from_adj_t(edge_index, parts, edge_weight, size, cached, signed)
    if isinstance(edge_index, EdgeIndex):
        size = edge_index.num_rows if size is None else size
        edge_index = edge_index.as_tensor()
    edge_index = unwrap(edge_index)
    build = partial(_checked, size=size, signed=signed)
    graph = cache.lookup(("edges", size, signed), [edge_index], [storage_owner(edge_index)], build, cached)
    return graph if edge_weight is None else _weighted(graph, edge_weight, None, cached)


class _Adjacency(NamedTuple):
    layout: torch.layout
    shape: tuple[int, ...]
    indices: tuple[Tensor, ...]
    values: Tensor | None


def _from_adj_t(
    owner: object,
    adj_t: _Adjacency,
    edge_weight: Tensor | None,
    size: Size | None,
    cached: bool,
    signed: bool,
) -> PreparedGraph:
    size = adj_t.shape[0] if size is None else size
    names, shape = ("[N_dst, N_src]", size[::-1]) if isinstance(size, tuple) else ("[N, N]", (size, size))
    if adj_t.shape != shape:
        raise ValueError(f"a sparse adj_t must have shape {names} = {list(shape)}, got {list(adj_t.shape)}")
    if edge_weight is not None:
        raise ValueError(
            "edge_weight was given beside a sparse adj_t; put the weights in the values of adj_t"
        )

    def build(*copies: Tensor) -> PreparedGraph:
        return _checked(sparse_positions(adj_t.layout, *copies).flip(0), size, signed)

    indices = [unwrap(index) for index in adj_t.indices]
    graph = cache.lookup((adj_t.layout, size, signed), indices, [owner], build, cached)
    return graph if adj_t.values is None else _weighted(graph, adj_t.values, owner, cached)


def _checked(edge_index: Tensor, size: Size | None, signed: bool) -> PreparedGraph:
    """Once for each graph, as the cache tells shapes and dtypes apart."""
    validation.check_index_form(edge_index)
    if isinstance(size, tuple):
        source, target = edge_index.long()
        validation.check_index_range("edge_index[0]", source, size[0], "sources")
        validation.check_index_range("edge_index[1]", target, size[1], "targets")
        return PreparedGraph(torch.stack([source, target + size[0]]), sum(size), signed=signed, sides=size)
    if size is None:
        size = int(edge_index.max()) + 1 if edge_index.numel() else 0
    validation.check_index_range("edge_index", edge_index, size)
    return PreparedGraph(edge_index.long(), size, signed=signed)


def _weighted(graph: PreparedGraph, weight: Tensor, owner: object, cached: bool) -> PreparedGraph:
    weight = _flat_weights(weight, graph.edge_index)
    if not is_constant(weight):
        validation.check_weight_values(weight, graph.signed)
        return graph.variant(weight, fixed=False)

    def build(copy: Tensor) -> PreparedGraph:
        validation.check_weight_values(copy, graph.signed)
        return graph.variant(copy, fixed=True)

    weight = unwrap(weight)
    owners = [graph, storage_owner(weight) if owner is None else owner]
    return cache.lookup(("weights", id(graph)), [weight], owners, build, cached)
