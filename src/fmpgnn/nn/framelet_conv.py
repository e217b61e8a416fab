"""One step of framelet message passing."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.nn import inits
from torch_geometric.nn.resolver import activation_resolver

from fmpgnn.graph.dense import linear
from fmpgnn.graph.inputs import GraphLike
from fmpgnn.graph.pointwise import add
from fmpgnn.graph.signals import from_working, to_working
from fmpgnn.nn.framelet_base import FrameletLayer
from fmpgnn.spectral.banks import FilterBank
from fmpgnn.spectral.filters import filters_for
from fmpgnn.spectral.frame import Frame


class FramletConv(FrameletLayer):
    """The layer of "Framelet Message Passing", equation 22. ``FrameletConv`` is the same class.

    ::

        X' = X + act(Σ_r g_r(L) X Θ_r + bias)

    ``g_0`` is the low pass of :class:`Framelets`, and ``g_r`` sums high pass ``r`` over the levels. Edges
    count in both directions, and nodes without a self-loop get one. As an output layer, use
    ``act=None, residual=False``.

    Args:
        in_channels: Input width, or -1 to take it from the first input.
        out_channels: Output width; by default the input's.
        bank, levels, dilation, tol, order: The frame, as for :class:`Framelets`.
        mixing: The form of each ``Θ_r``: ``"full"``, ``"diagonal"``, ``"symmetric"`` or ``"psd"``. All but
            ``"full"`` need equal widths.
        init: The start of ``Θ``: ``"glorot"`` by default, or another of :class:`FMPODEBlock`'s.
        act: The name of a ``torch.nn`` activation, a module, or ``None``.
        residual: Whether to add ``X``. A linear map carries it when the widths differ.
        bias: Whether to learn a bias.
        cached: Whether to keep the graph's operator for later calls. It is never stale.

    Shapes:
        ``x`` is ``[..., N, in_channels]``, ``edge_index`` ``[2, E]`` and ``edge_weight`` ``[E]``. The output
        is ``[..., N, out_channels]``.

    Example:
        >>> import torch
        >>> from fmpgnn import FramletConv
        >>> x, edge_index = torch.randn(4, 16), torch.tensor([[0, 1, 2], [1, 2, 3]])
        >>> FramletConv(16, 32)(x, edge_index).shape
        torch.Size([4, 32])
    """

    default_init = "glorot"
    bias: Tensor | None
    skip: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        *,
        bank: str | FilterBank = "haar",
        levels: int = 2,
        dilation: float = 0.0,
        tol: float = 1e-4,
        order: int | None = None,
        mixing: str = "full",
        init: str | None = None,
        act: str | Callable[[Tensor], Tensor] | None = "relu",
        residual: bool = True,
        bias: bool = True,
        cached: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, Frame(bank, levels, dilation, tol, order), mixing, init, cached
        )
        self.residual, self._has_bias = residual, bias
        self._table = self.frame.fit_passes()
        self.act: Callable[[Tensor], Tensor] | None = None
        self._create_parameters()
        # Set last, so that a module which the caller has initialised stays as it is.
        self.act = _activation(act)

    @property
    def order(self) -> int:
        """The polynomial order in use, which is the layer's reach in hops."""
        return len(self._table.values) - 1

    def _shapes(self, in_channels: int) -> dict[str, tuple[int, ...] | None]:
        out_channels = self._out_channels or in_channels
        resizes = in_channels != out_channels
        if resizes and in_channels != -1 and self.mixing != "full":
            raise ValueError(
                f"mixing={self.mixing!r} needs equal widths, got in_channels={in_channels} and "
                f"out_channels={out_channels}; use mixing='full'"
            )
        return self._theta_shape(in_channels, out_channels) | {
            "bias": (out_channels,) if self._has_bias else None,
            "skip": (out_channels, in_channels) if self.residual and resizes else None,
        }

    def _reset_mixing(self) -> None:
        self._reset_theta()
        inits.zeros(self.bias)
        inits.glorot(self.skip)

    def reset_parameters(self) -> None:
        """Start all learnable parameters afresh, the activation's too."""
        super().reset_parameters()
        inits.reset(self.act)

    def forward(self, x: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None) -> Tensor:
        x, graph = self._inputs(x, edge_index, edge_weight)

        def filtered(features: Tensor) -> Tensor:
            signal = to_working(features)
            filters = filters_for(graph, self._table, signal, self.out_channels)
            return from_working(filters.mixed(signal, self.theta.to(signal.dtype)), features.dtype)

        out = self._filter(x, graph, filtered)
        if self.bias is not None:
            out = add(out, self.bias.to(out.dtype), self.act)
        elif self.act is not None:
            out = self.act(out)
        if self.residual:
            out = add(out, x if self.skip is None else linear(x, self.skip.to(x.dtype)))
        return out

    def _describe(self) -> str:
        return f"{self.out_channels}, {self.frame.describe()}"


def _activation(act: str | Callable[[Tensor], Tensor] | None) -> Callable[[Tensor], Tensor] | None:
    if act is None or callable(act):
        return act
    try:
        return activation_resolver(str(act))
    except ValueError:
        names = ", ".join(repr(name.lower()) for name in torch.nn.modules.activation.__all__)
        raise ValueError(f"unknown act={act!r}; pass a module, None, or one of {names}") from None
