"""What all layers share: input checks, pairs, edge features, ``propagate``, explainers and lazy widths."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import MessagePassing, inits

from fmpgnn.graph.inputs import COMPARES_WITH_THE_CACHE, GraphLike, graph_of
from fmpgnn.graph.options import check_assignment
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.validation import (
    check_count,
    check_device,
    check_features,
    check_number,
    check_weight_form,
)
from fmpgnn.migrations.modules import Migrating
from fmpgnn.nn import edge_features, pairs
from fmpgnn.nn import mixing as mixings
from fmpgnn.nn.pairs import Features, StatedSize, Widths
from fmpgnn.ops.modes import building, is_exporting, without_autocast

Filter = Callable[[Tensor], Tensor]


class SpectralLayer(Migrating, MessagePassing):
    """A layer whose one ``propagate`` call applies a whole multi-hop filter.

    Subclasses name their parameters' shapes in :meth:`_shapes`, call :meth:`_create_parameters`, initialise
    them in :meth:`_reset_mixing`, and compute in :meth:`_forward`. They see one signal of :attr:`_width`
    channels on one graph, also where the caller passes a pair.
    """

    accepts_complex = False
    # The options that each call reads. The others are fixed once the layer is built.
    _live_options: tuple[str, ...] = ("cached", "add_self_loops")
    edge_dim: int | None = None
    source_map: Tensor
    target_map: Tensor
    edge_map: Tensor
    message_map: Tensor
    _edge_mask: Tensor
    propagate: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: Widths,
        out_channels: int | None,
        cached: bool,
        flow: str = "source_to_target",
        edge_dim: int | None = None,
    ) -> None:
        self.__dict__["_is_being_built"] = True
        super().__init__(aggr=None, flow=flow)
        if edge_dim not in (None, -1):
            check_count("edge_dim (or -1 to infer it)", edge_dim)
        if out_channels is not None:
            check_count("out_channels", out_channels)
        self.in_channels, self._out_channels = pairs.checked_widths(in_channels), out_channels
        self.cached, self.edge_dim = cached, edge_dim
        self._derive_widths()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._derive_widths()

    def _derive_widths(self) -> None:
        """What every call needs of ``in_channels``: each side's width, and that of the filtered signal."""
        self._widths = self.in_channels if isinstance(self.in_channels, tuple) else (self.in_channels,) * 2
        self._width = pairs.filtered_width(self.in_channels, self._out_channels)
        self._is_lazy = self._width == -1 or self.edge_dim == -1

    def __setattr__(self, name: str, value: Any) -> None:
        if "_is_being_built" not in vars(self):
            if name == "edge_type_weight":
                raise ValueError(
                    f"to_hetero_with_bases weighs the message on each edge, but {type(self).__name__} "
                    "filters the whole graph at once and has none; use to_hetero or HeteroConv"
                )
            check_assignment(self, name, value, self._live_options)
            if name in self._live_options and not isinstance(value, Tensor):
                value = self._checked_option(name, value)
            matrices = getattr(type(self), name, None)
            if isinstance(matrices, mixings.Matrices) and matrices.takes(self, value):
                return matrices.assign(self, value)
        return super().__setattr__(name, value)

    def _checked_option(self, name: str, value: Any) -> Any:
        """A new value for one of the live options. Most are numbers."""
        if name not in ("cached", "add_self_loops"):
            check_number(name, value, low=0 if name == "threshold" else -math.inf)
        return value

    @property
    def out_channels(self) -> int:
        return self._out_channels or self._width

    def _describe(self) -> str:
        """What ``repr`` shows after the input width."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self._describe()})"

    def _shapes(self, in_channels: int) -> dict[str, tuple[int, ...] | None]:
        """The parameters that depend on the input's width, the mixing first; ``None`` for an absent one."""
        raise NotImplementedError

    def _width_in(self, mixing: Tensor) -> int:
        """The input width that a stored mixing parameter implies."""
        return mixing.size(1)

    def _input_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """The parameters that only pairs and edge features need."""
        (source, target), width = self._widths, self._width
        shapes: dict[str, tuple[int, ...] | None] = {}
        if isinstance(self.in_channels, tuple) and (source != target or width == -1):
            shapes |= {"source_map": (width, source), "target_map": (width, target)}
        if self.edge_dim is not None:
            shapes |= {"edge_map": (width, self.edge_dim), "message_map": (self.out_channels, width)}
        return shapes

    def _create_parameters(self) -> None:
        for name, shape in (self._shapes(self._width) | self._input_shapes()).items():
            if shape is None:
                self.register_parameter(name, None)
            elif self._is_lazy:
                setattr(self, name, torch.nn.UninitializedParameter())
            else:
                self.register_parameter(name, torch.nn.Parameter(torch.empty(shape)))
        self.reset_parameters()
        del self._is_being_built

    @torch.compiler.disable(
        reason="fmpgnn infers in_channels on first use: call the module once before compiling"
    )
    def _materialize(self, source: int, target: int, edge_dim: int | None) -> None:
        """Take these widths for those that are still unknown."""
        found = [new if old == -1 else old for old, new in zip(self._widths, (source, target), strict=True)]
        if self.in_channels == -1 and source != target:
            raise ValueError(
                f"x_src has {source} features and x_dst {target}; build the layer with in_channels=(-1, -1)"
            )
        in_channels = (found[0], found[1]) if isinstance(self.in_channels, tuple) else found[0]
        # These may be refused, and so come before any change.
        shapes = self._shapes(pairs.filtered_width(in_channels, self._out_channels))
        needless = dict.fromkeys(self._input_shapes())
        self.__dict__["in_channels"] = in_channels
        if self.edge_dim == -1:
            self.__dict__["edge_dim"] = edge_dim
        self._derive_widths()
        with building():
            for name, shape in (needless | shapes | self._input_shapes()).items():
                parameter: Any = self._parameters[name]
                if parameter is not None:
                    # In place even if it proves needless, since an optimiser may hold it already.
                    parameter.materialize(shape or (0,))
                if shape is None:
                    self._parameters[name] = None
            self._reset_shaped()

    def _reset_mixing(self) -> None:
        """Initialise the parameters of :meth:`_shapes`."""
        raise NotImplementedError

    def _reset_shaped(self) -> None:
        self._reset_mixing()
        for name in self._input_shapes():
            inits.glorot(getattr(self, name))

    def reset_parameters(self) -> None:
        """Start all learnable parameters afresh."""
        if not self._is_lazy:
            self._reset_shaped()

    def forward(
        self,
        x: Features,
        edge_index: GraphLike,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        size: StatedSize = None,
    ) -> Tensor:
        if self.edge_dim is not None and edge_attr is None and getattr(edge_weight, "ndim", 0) == 2:
            edge_weight, edge_attr = None, edge_weight  # As for GINEConv.
        if torch.compiler.is_dynamo_compiling() and not (
            isinstance(edge_index, PreparedGraph) or is_exporting()
        ):
            return self._uncompiled(x, edge_index, edge_weight, edge_attr, size)
        signal, graph, edge_attr = self._inputs(x, edge_index, edge_weight, edge_attr, size)
        out = self._forward(signal, graph)
        if edge_attr is not None:
            out = out + edge_features.messages(signal, graph, edge_attr, self.edge_map, self.message_map)
        out = self._finished(out, signal)
        return out if isinstance(x, Tensor) else pairs.targets_of(out, graph)

    @torch.compiler.disable(reason=COMPARES_WITH_THE_CACHE)
    def _uncompiled(self, *arguments: Any) -> Tensor:
        # The cache breaks the graph anyway, and the pieces around it would compile to slower code.
        return SpectralLayer.forward(self, *arguments)

    def _forward(self, x: Tensor, graph: PreparedGraph) -> Tensor:
        raise NotImplementedError

    def _finished(self, out: Tensor, x: Tensor) -> Tensor:
        """What follows the sum of the filter and the edge features' path."""
        return out

    def _inputs(
        self,
        x: Features,
        edge_index: GraphLike,
        edge_weight: Tensor | None,
        edge_attr: Tensor | None = None,
        size: StatedSize = None,
    ) -> tuple[Tensor, PreparedGraph, Tensor | None]:
        """The checked features of all nodes, their graph under any explainer's mask, and ``edge_attr``."""
        if isinstance(x, (tuple, list)):
            source, target = pairs.checked_sides(x, size, self._widths[1], self.accepts_complex)
            sides = (source.size(-2), target.size(-2))
        else:
            check_features(x, allow_complex=self.accepts_complex)
            source, target, sides = x, x, None
        if size is not None:
            pairs.check_size(size, source, target)
        graph = graph_of(source, edge_index, edge_weight, cached=self.cached, sides=sides)
        if edge_attr is not None or self.edge_dim is not None:
            edge_attr = edge_features.checked(edge_attr, self.edge_dim, graph)
        if self._is_lazy:
            self._materialize(
                source.size(-1), target.size(-1), None if edge_attr is None else edge_attr.size(1)
            )
        if (source.size(-1), target.size(-1)) != self._widths:
            pairs.refuse_widths(source, target, self.in_channels)
        for parameter in self._parameters.values():
            if parameter is not None:
                check_device("x", source, "the layer", parameter)
        if self.explain and self._edge_mask is not None:
            mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
            check_weight_form(mask, graph.edge_index)
            graph = graph.variant(graph.edge_weight, fixed=False, mask=mask)
        if sides is not None:
            maps = None if source.size(-1) == target.size(-1) else (self.source_map, self.target_map)
            return pairs.joined(source, target, maps), graph, edge_attr
        if source.layout != torch.strided and not self._keeps_sparse(source):
            source = source.to_dense()
        return source, graph, edge_attr

    def _keeps_sparse(self, x: Tensor) -> bool:
        return False

    def _filter(self, x: Tensor, graph: PreparedGraph, op: Filter) -> Tensor:
        # propagate_type: (x: Tensor, op: Filter)
        return self.propagate(graph.edge_index, x=x, op=op)

    def message(self, x: Tensor) -> Tensor:
        # No `_j` argument: features are never gathered edge by edge.
        return x

    def explain_message(self, inputs: Tensor) -> Tensor:
        # The mask is already in the graph's operator.
        return inputs

    def aggregate(self, inputs: Tensor, op: Filter) -> Tensor:
        with without_autocast(inputs):
            return op(inputs)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # Parameters that have no shape yet cannot be detached.
        super()._save_to_state_dict(destination, prefix, keep_vars or self._is_lazy)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        self._match_format(state_dict, prefix, local_metadata)
        if self._is_lazy:
            mixing = state_dict.get(prefix + next(iter(self._shapes(-1))))
            if mixing is not None and is_lazy(mixing):
                return
            if mixing is not None:
                width, maps = self._width_in(mixing), ("source_map", "target_map", "edge_map")
                stored = {key: state_dict[prefix + key].size(1) for key in maps if prefix + key in state_dict}
                self._materialize(stored.get(maps[0], width), stored.get(maps[1], width), stored.get(maps[2]))
        if not self._is_lazy:
            self._make_room(state_dict, prefix)
        MessagePassing._load_from_state_dict(self, state_dict, prefix, local_metadata, *args)

    def _make_room(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Rename the entries that are about to load, and create the optional buffers among them."""
