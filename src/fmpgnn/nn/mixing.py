"""Channel-mixing parameters, some of which are kept symmetric or positive semi-definite.

A constrained parameter ``theta`` is stored as ``raw_theta``. torch's own parametrisations would do the
same, but their modules cannot be pickled.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

CONSTRAINED = ("symmetric", "psd")
FRAMELET_MIXINGS = ("full", "diagonal", *CONSTRAINED)


def stored_name(name: str, mixing: str) -> str:
    return f"raw_{name}" if mixing in CONSTRAINED else name


def stored(layer: Any, name: str) -> Any:
    """The parameter behind the property ``name``."""
    return Module.__getattr__(layer, stored_name(name, layer.mixing))


def matrices(name: str) -> Any:
    """A property for the matrices in effect, on a layer with ``mixing`` and ``_matrix_dims``.

    Unconstrained matrices are the parameter itself. Constrained ones are set by assigning a tensor.
    """

    def read(layer: Any) -> Tensor:
        return _constrain(stored(layer, name), layer.mixing, layer._matrix_dims)

    def write(layer: Any, value: Tensor) -> None:
        _assign(stored(layer, name), value, layer.mixing, layer._matrix_dims)

    return property(read, write)


def _constrain(raw: Tensor, mixing: str, dims: tuple[int, int]) -> Tensor:
    if mixing == "psd":
        raw = raw @ raw.mT
    return (raw + raw.transpose(*dims)) / 2 if mixing in CONSTRAINED else raw


@torch.no_grad()
def _assign(raw: Tensor, value: Tensor, mixing: str, dims: tuple[int, int]) -> None:
    if value.shape != raw.shape:
        raise ValueError(f"the mixing weights have shape {list(raw.shape)}, got {list(value.shape)}")
    factor = value = value.double()
    if mixing == "psd":
        eigenvalues, vectors = torch.linalg.eigh(value)
        factor = vectors * eigenvalues.clamp(min=0).sqrt().unsqueeze(-2) @ vectors.mT
    if (_constrain(factor, mixing, dims) - value).norm() > 1e-5 * value.norm():
        raise ValueError(f"mixing={mixing!r} cannot hold these matrices; use mixing='full'")
    raw.copy_(factor)
