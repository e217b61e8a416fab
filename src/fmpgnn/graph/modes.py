"""What autocast, ``torch.compile``, ``torch.func`` and inference mode allow.

Every use of torch's private interfaces is in this file.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad


def is_traced() -> bool:
    """Whether a compiler or a ``torch.func`` transform needs plain, out-of-place operations."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether an operation on these must be one that autograd and the transforms can follow."""
    return is_traced() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values, which compiled and captured code forbids."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


@contextmanager
def building() -> Iterator[None]:
    """Make tensors that outlive the call: usable in any later mode, and without history."""
    with temporarily_clear_interpreter_stack(), torch.inference_mode(False), torch.no_grad():
        yield


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    """Keep products in the dtype they are given, as recurrences amplify rounding."""
    device = tensor.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def unwrap(tensor: Tensor) -> Tensor:
    """The plain tensor under any ``torch.func`` wrappers; ``vmap`` dimensions become visible."""
    return torch.func.debug_unwrap(tensor)


def largest(tensor: Tensor) -> float:
    """The greatest entry, over all members of a ``vmap`` too."""
    plain = unwrap(tensor.detach())
    with temporarily_clear_interpreter_stack():
        return plain.max().item()


def is_constant(tensor: Tensor) -> bool:
    """Whether no derivative or ``vmap`` can pass through, so that results may be cached."""
    if not can_read(tensor) or forward_ad.unpack_dual(tensor).tangent is not None:
        return False
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if tensor.requires_grad or _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return not (tensor.requires_grad and torch.is_grad_enabled())


def storage_owner(tensor: Tensor) -> Tensor:
    """The tensor that the caller holds on to, when ``tensor`` is a passing view of it."""
    return tensor if tensor._base is None else tensor._base


def coo_parts(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values of a COO tensor, unsorted unless a gradient needs them coalesced."""
    if matrix.requires_grad:
        matrix = matrix.coalesce()
        return matrix.indices(), matrix.values()
    return matrix._indices(), matrix._values()


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T`` by oneDNN, without autograd."""
    return torch.ops.mkldnn._linear_pointwise(x.detach(), weight.detach(), None, "none", [], "")
