"""The network of "A Fractional Graph Laplacian Approach to Oversmoothing"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpgnn import ops
from fmpgnn.graph.inputs import GraphLike
from fmpgnn.graph.signals import as_complex, widened
from fmpgnn.graph.validation import check_count, check_number, check_option
from fmpgnn.limits import MAX_STEPS
from fmpgnn.models.base import Model
from fmpgnn.models.encoder import Encoder
from fmpgnn.nn.flode_conv import FLodeConv

READOUTS = ("real", "abs")


class _ComplexLinear(torch.nn.Module):
    """A complex linear map on real features in which real and imaginary parts alternate."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(out_channels, in_channels, 2))
        self.bias = torch.nn.Parameter(torch.empty(out_channels, 2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.size(1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        real, imag = self.weight.unbind(-1)
        rows = torch.stack([torch.stack([real, -imag], -1), torch.stack([imag, real], -1)], 1)
        return ops.linear(x, rows.flatten(2).flatten(0, 1), self.bias.flatten())


class FLode(Model):
    """Dropout → complex MLP → :class:`FLodeConv` → dropout → complex MLP → real outputs.

    The MLPs apply LeakyReLU to both parts. With a heat equation everything is real.

    Args:
        in_channels: Input width, or -1 to take it from the first input.
        hidden_channels: Width of the state and of the MLPs.
        out_channels: Number of outputs.
        encoder_layers, decoder_layers: Depths of the two MLPs.
        readout: ``"real"`` is the real part of the last layer, which has either sign. ``"abs"`` is the
            paper's modulus, which cannot fit negative targets.
        input_dropout: Dropout on the input.
        decoder_dropout: Dropout before each later linear layer.
        node_dropout: The share of nodes whose whole input is dropped.
        **kwargs: Options of :class:`FLodeConv`, such as ``steps``, ``solver``, ``flow`` and
            ``bidirectional``, which gives the two edge directions separate weights.

    Shapes:
        ``x`` is ``[..., N, in_channels]``, dense or sparse. The output is ``[..., N, out_channels]``.

    Example:
        >>> import torch
        >>> from fmpgnn.models import FLode
        >>> model = FLode(16, 32, 3, bidirectional=True)
        >>> model(torch.randn(4, 16), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
        torch.Size([4, 3])
    """

    _layer_kind = FLodeConv

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        encoder_layers: int = 1,
        decoder_layers: int = 1,
        readout: str = "real",
        input_dropout: float = 0.5,
        decoder_dropout: float = 0.5,
        node_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        check_count("hidden_channels", hidden_channels)
        check_count("out_channels", out_channels)
        check_count("encoder_layers", encoder_layers, maximum=MAX_STEPS)
        check_count("decoder_layers", decoder_layers, maximum=MAX_STEPS)
        check_number("decoder_dropout", decoder_dropout, 0, 1)
        check_option("readout", readout, READOUTS)
        self.out_channels, self.readout, self.decoder_dropout = out_channels, readout, decoder_dropout
        self.conv = FLodeConv(hidden_channels, **kwargs)
        linear = _ComplexLinear if self.conv.is_complex else torch.nn.Linear
        # On a real input, a complex linear map is a real one of twice the width.
        real_channels = hidden_channels * (2 if self.conv.is_complex else 1)
        self.encoder = Encoder(in_channels, real_channels, input_dropout, node_dropout)
        self.encoder_tail = torch.nn.ModuleList(
            linear(hidden_channels, hidden_channels) for _ in range(encoder_layers - 1)
        )
        self.decoder = torch.nn.ModuleList(
            linear(hidden_channels, hidden_channels) for _ in range(decoder_layers - 1)
        )
        if readout == "abs":
            self.decoder.append(linear(hidden_channels, out_channels))
        else:
            # The real part of a complex linear map is a real map of both parts.
            self.decoder.append(torch.nn.Linear(real_channels, out_channels))

    def reset_parameters(self) -> None:
        """Start all learnable parameters afresh."""
        modules: list[Any] = [self.encoder, *self.encoder_tail, self.conv, *self.decoder]
        for module in modules:
            module.reset_parameters()

    def forward(self, x: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None) -> Tensor:
        x = self._encoded(x, edge_index)
        for layer in self.encoder_tail:
            x = layer(self._drop(F.leaky_relu(x)))
        if self.conv.is_complex:
            x = torch.view_as_real(self.conv(_as_complex(x), edge_index, edge_weight)).flatten(-2).to(x.dtype)
        else:
            x = self.conv(x, edge_index, edge_weight)
        for index, layer in enumerate(self.decoder):
            x = layer(self._drop(F.leaky_relu(x) if index else x))
        return _as_complex(x).abs().to(x.dtype) if self.conv.is_complex and self.readout == "abs" else x

    def _drop(self, x: Tensor) -> Tensor:
        return self.drop(x, self.decoder_dropout)


@torch.fx.wrap
def _as_complex(x: Tensor) -> Tensor:
    return as_complex(widened(x).unflatten(-1, (-1, 2)))
