"""The two node-level networks of "Framelet Message Passing"."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import ReLU

from fmpgnn.graph.dense import linear
from fmpgnn.graph.inputs import GraphLike
from fmpgnn.graph.validation import check_count, check_number
from fmpgnn.models.dropout import dropout
from fmpgnn.models.encoder import Encoder
from fmpgnn.nn.fmp_ode_block import FMPODEBlock
from fmpgnn.nn.framelet_conv import FramletConv


class _Linear(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _Network(torch.nn.Module):
    """Encoder, graph layers, and a linear decoder after ReLU and dropout."""

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, input_dropout: float, dropout: float
    ) -> None:
        super().__init__()
        check_count("hidden_channels", hidden_channels)
        check_count("out_channels", out_channels)
        check_number("dropout", dropout, 0, 1)
        self.out_channels, self.dropout = out_channels, dropout
        self.encoder = Encoder(in_channels, hidden_channels, input_dropout)
        self.layers = torch.nn.ModuleList()
        self.decoder = torch.nn.Linear(hidden_channels, out_channels)

    @property
    def in_channels(self) -> int:
        return self.encoder.linear.in_channels

    def reset_parameters(self) -> None:
        """Start all learnable parameters afresh."""
        modules: list[Any] = [self.encoder, *self.layers, self.decoder]
        for module in modules:
            module.reset_parameters()

    def forward(self, x: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None) -> Tensor:
        x = self.encoder(x)
        for layer in self.layers:
            x = dropout(layer(x, edge_index, edge_weight).relu(), self.dropout, self.training)
        return self.decoder(x)


class _Update(torch.nn.Sequential):
    """A two-layer MLP that starts as the identity, ``relu(z) − relu(−z)``."""

    def __init__(self, channels: int) -> None:
        super().__init__(_Linear(channels, 2 * channels), ReLU(), _Linear(2 * channels, channels))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        first_weight, first_bias, second_weight, second_bias = self.parameters()
        identity = torch.eye(len(second_bias))
        second_weight.copy_(first_weight.copy_(torch.cat([identity, -identity])).T)
        first_bias.zero_()
        second_bias.zero_()


class FMPmlp(_Network):
    """Dropout → linear → ``X + MLP(Z(X))``, twice → linear, with ReLU and dropout after each graph layer.

    The MLPs start as the identity and ``Θ`` at ``init="heat"``, so each layer begins as a step of diffusion.

    Args:
        in_channels: Input width, or -1 to take it from the first input.
        hidden_channels: Width of the graph layers. Their two-layer MLPs are twice as wide inside.
        out_channels: Number of logits.
        num_layers: Number of :class:`FramletConv` layers.
        input_dropout, dropout: Dropout on the input, and after each graph layer.
        **kwargs: Options of :class:`FramletConv`.

    Shapes:
        ``x`` is ``[..., N, in_channels]``, dense or sparse. The output is ``[..., N, out_channels]``.

    Example:
        >>> import torch
        >>> from fmpgnn.models import FMPmlp
        >>> FMPmlp(16, 32, 3)(torch.randn(4, 16), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        num_layers: int = 2,
        input_dropout: float = 0.5,
        dropout: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, input_dropout, dropout)
        check_count("num_layers", num_layers)
        if kwargs.get("init") is None and kwargs.get("mixing") != "psd":
            kwargs["init"] = "heat"
        for _ in range(num_layers):
            self.layers.append(FramletConv(hidden_channels, act=_Update(hidden_channels), **kwargs))


class FMPode(_Network):
    """Dropout → linear → :class:`FMPODEBlock` → ReLU → dropout → linear.

    Args:
        in_channels: Input width, or -1 to take it from the first input.
        hidden_channels: Width of the ODE's state.
        out_channels: Number of logits.
        num_layers: Number of ODE blocks, each followed by ReLU and dropout.
        input_dropout, dropout: Dropout on the input, and after each block.
        **kwargs: Options of :class:`FMPODEBlock`, such as ``time`` and ``init``.

    Shapes:
        ``x`` is ``[..., N, in_channels]``, dense or sparse. The output is ``[..., N, out_channels]``.

    Example:
        >>> import torch
        >>> from fmpgnn.models import FMPode
        >>> FMPode(16, 32, 3, time=4.0)(torch.randn(4, 16), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        num_layers: int = 1,
        input_dropout: float = 0.5,
        dropout: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, input_dropout, dropout)
        check_count("num_layers", num_layers)
        self.layers.extend(FMPODEBlock(hidden_channels, **kwargs) for _ in range(num_layers))
