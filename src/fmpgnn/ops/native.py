"""The back end that serves a signal outside every tracer."""

import functools
import os
import warnings

import torch
from torch import Tensor

from fmpgnn.ops.cpu.backend import Cpu
from fmpgnn.ops.modes import building, hides_kernels
from fmpgnn.ops.sparse import Sparse

NAMES = ("auto", "plain", "sparse", "cpu", "triton")
SPARSE, CPU = Sparse(), Cpu()


def requested() -> str:
    """The back end that ``FMPGNN_BACKEND`` names, which serves wherever it can."""
    name = os.environ.get("FMPGNN_BACKEND") or "auto"
    if name not in NAMES:
        raise ValueError(f"unknown FMPGNN_BACKEND={name!r}; choose from {', '.join(map(repr, NAMES))}")
    return name


def native(x: Tensor, name: str | None = None) -> Sparse:
    name = name or requested()
    if name in ("sparse", "plain") or hides_kernels(x):
        return SPARSE
    if x.dtype != torch.float32:
        return CPU if x.is_cpu and x.dtype == torch.float64 else SPARSE
    if name == "triton" and (x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        return _triton()
    if x.is_cuda:
        return checked_triton(x.device)
    return CPU if x.is_cpu else SPARSE


@functools.cache
def _triton() -> Sparse:
    try:
        from fmpgnn.ops.triton.backend import Triton
    except ModuleNotFoundError as error:
        raise ImportError('Triton is not installed: pip install "fmpgnn[triton]"') from error
    return Triton()


@functools.cache
def checked_triton(device: torch.device) -> Sparse:
    """Triton, if it agrees with torch's sparse products on this device, and otherwise those."""
    try:
        backend = _triton()
        from fmpgnn.ops.triton.trial import compare

        with building(), torch.autocast(device.type, enabled=False):
            compare(backend, SPARSE, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing compiler, an old card and a wrong result each raise their own.
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"fmpgnn uses torch's slower sparse products on {device}. {type(error).__name__}: {cause}",
            stacklevel=1,
        )
        return SPARSE
    return backend
