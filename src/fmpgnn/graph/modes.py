"""What autocast, ``torch.compile``, ``torch.func`` and inference mode allow.

Every use of torch's private interfaces is in this file.
"""

from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

T = TypeVar("T")


def is_traced() -> bool:
    """Whether a compiler or a ``torch.func`` transform needs plain, out-of-place operations."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether an operation on these must be one that autograd and the transforms can follow."""
    if is_traced():
        return True
    if forward_ad._current_level >= 0 and any(t is not None and _has_tangent(t) for t in tensors):
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values, which compiled and captured code forbids."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def building() -> AbstractContextManager:
    """Make tensors that outlive the call: usable in any later mode, and without history."""
    if torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active():
        return _outside_modes()
    return torch.no_grad()


@contextmanager
def _outside_modes() -> Iterator[None]:
    with temporarily_clear_interpreter_stack(), torch.inference_mode(False), torch.no_grad():
        yield


def remember(
    store: MutableMapping[Any, Any], key: Hashable, build: Callable[[], T], *, traceable: bool = False
) -> T:
    """``store[key]``, built on first use in a way that suits every later mode.

    Compiled code cannot fill the store. If ``build`` is ``traceable``, it then runs at every call.
    """
    if key not in store:
        if traceable and torch.compiler.is_compiling():
            return build()
        _build_into(store, key, build)
    return store[key]


@torch.compiler.disable(reason="fmpgnn builds operators on first use: call the module once before compiling")
def _build_into(store: MutableMapping[Any, Any], key: Hashable, build: Callable[[], Any]) -> None:
    with building():
        store[key] = build()


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    """Keep products in the dtype they are given, as recurrences amplify rounding."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def unwrap(tensor: Tensor) -> Tensor:
    """The plain tensor under any ``torch.func`` wrappers; ``vmap`` dimensions become visible."""
    return torch.func.debug_unwrap(tensor)


def largest(tensor: Tensor) -> float:
    """The greatest entry, over all members of a ``vmap`` too."""
    if not torch._C._are_functorch_transforms_active():
        return tensor.max().item()
    plain = unwrap(tensor.detach())
    with temporarily_clear_interpreter_stack():
        return plain.max().item()


def is_constant(tensor: Tensor) -> bool:
    """Whether no derivative or ``vmap`` can pass through, so that results may be cached."""
    if not can_read(tensor) or _has_tangent(tensor):
        return False
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if tensor.requires_grad or _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return not (tensor.requires_grad and torch.is_grad_enabled())


def has_hooks(module: torch.nn.Module) -> bool:
    return any(
        [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]
    )


def storage_owner(tensor: Tensor) -> Tensor:
    """The tensor that the caller holds on to, when ``tensor`` is a passing view of it."""
    return tensor if tensor._base is None else tensor._base


def coo_parts(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values of a COO tensor, unsorted unless a gradient needs them coalesced."""
    if matrix.requires_grad:
        matrix = matrix.coalesce()
        return matrix.indices(), matrix.values()
    return matrix._indices(), matrix._values()


def convolution_inner(x: Tensor, y: Tensor) -> Tensor:
    """``x.T @ y`` by oneDNN, which offers it without copies only as the gradient of a 1 × 1 convolution."""
    images = (t.detach().contiguous().view(1, 1, *t.shape).permute(0, 3, 1, 2) for t in (x, y))
    weight = x.new_empty(x.size(1), y.size(1), 1, 1)
    # Stride, padding and dilation. The last changes nothing here, but makes a single thread use oneDNN too.
    geometry = ([1, 1], [0, 0], [2, 1], False, [0, 0], 1)
    gradients = torch.ops.aten.convolution_backward(*images, weight, None, *geometry, [False, True, False])
    return gradients[1].flatten(1)


def layer_norm_dots(x: Tensor, y: Tensor, zeros: Tensor, ones: Tensor) -> Tensor:
    """``(x * y).sum(0)`` in one pass: the gradient of a layer norm's weight, at mean 0 and scale 1."""
    weight = x.new_empty(x.size(1))
    arguments = (y, x, weight.shape, zeros, ones, weight, None, [False, True, False])
    return torch.ops.aten.native_layer_norm_backward.default(*arguments)[1]


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T`` by oneDNN, without autograd."""
    return torch.ops.mkldnn._linear_pointwise(x.detach(), weight.detach(), None, "none", [], "")
