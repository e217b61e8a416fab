"""The ``theta`` that both framelet message-passing layers learn."""

import torch
from torch import Tensor

from fmpgnn.graph.validation import check_option
from fmpgnn.nn import mixing as mixings
from fmpgnn.nn.base import SpectralLayer
from fmpgnn.spectral.frame import Frame


class FrameletLayer(SpectralLayer):
    """A layer with one channel mixing ``Θ_r`` for each pass of a frame."""

    theta = mixings.matrices("theta")
    _matrix_dims = (1, 2)

    def __init__(
        self, in_channels: int, out_channels: int | None, frame: Frame, mixing: str, cached: bool
    ) -> None:
        super().__init__(in_channels, out_channels, cached)
        check_option("mixing", mixing, mixings.FRAMELET_MIXINGS)
        self.frame, self.mixing = frame, mixing

    @property
    def _stored_theta(self) -> Tensor:
        return mixings.stored(self, "theta")

    def response(self, eigenvalues: Tensor) -> Tensor:
        """``M(λ) = Σ_r g_r(λ) Θ_r`` at ``n`` eigenvalues: ``[n, in, out]``, or ``[n, in]`` if diagonal."""
        theta = self.theta.double()
        return torch.tensordot(self.frame.passes(eigenvalues.to(theta)).T, theta, 1)

    def _theta_shape(self, in_channels: int, out_channels: int) -> dict[str, tuple[int, ...] | None]:
        shape = (len(self.frame.filters), in_channels, out_channels)
        return {mixings.stored_name("theta", self.mixing): shape[:2] if self.mixing == "diagonal" else shape}
