"""What autocast, ``torch.compile``, ``torch.func`` and inference mode allow."""

import itertools
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")


def is_traced() -> bool:
    """Whether a compiler, a tracer, forward mode or ``torch.func`` needs plain, out-of-place operations."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 or torch.jit.is_tracing()


def is_exporting() -> bool:
    # Inside torch.compile, torch 2.8 answers True to the public torch.compiler.is_exporting().
    return torch.compiler._is_exporting_flag


def refuse_export(remedy: str) -> None:
    """Stop ``torch.jit.trace`` and ``torch.export`` where they would make a constant of what is not one."""
    fake = torch._C._TorchDispatchModeKey.FAKE
    if is_exporting() or torch.jit.is_tracing() or torch._C._get_dispatch_mode(fake) is not None:
        raise RuntimeError(f"fmpgnn cannot be traced or exported like this: {remedy}")


@contextmanager
def outside_export() -> Iterator[None]:
    """Compute on real tensors while ``torch.export`` traces. The results become its constants."""
    if torch.compiler.is_dynamo_compiling():
        refuse_export("it computes constants in Python, so export with strict=False")
    flags = (torch.compiler._is_compiling_flag, torch.compiler._is_exporting_flag)
    torch.compiler._is_compiling_flag = torch.compiler._is_exporting_flag = False
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            yield
    finally:
        torch.compiler._is_compiling_flag, torch.compiler._is_exporting_flag = flags


@contextmanager
def real_weights(module: torch.nn.Module, remedy: str) -> Iterator[None]:
    """:func:`outside_export`, with the module's true parameters back in the place of torch's fakes."""
    with outside_export():
        fakes: dict[str, Any] = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
        reals = {name: _origin(fake, remedy) for name, fake in fakes.items() if isinstance(fake, FakeTensor)}
        with _reparametrize_module(module, reals):
            yield


def _origin(fake: FakeTensor, remedy: str) -> Tensor:
    converter = fake.fake_mode.fake_tensor_converter.meta_converter
    for real, key in converter.describer.lookup_tensor.items():
        if converter.tensor_memo.get(key) is fake and not isinstance(real, FakeTensor):
            return real
    raise RuntimeError(f"fmpgnn cannot be traced or exported like this: {remedy}")


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether an operation on these must be one that autograd and the transforms can follow."""
    return is_traced() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values, which compiled and captured code forbids."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or tensor.is_meta:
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
        if traceable and (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            return build()
        _build_into(store, key, build)
    return store[key]


@torch.compiler.disable(reason="fmpgnn builds operators on first use: call the module once before compiling")
def _build_into(store: MutableMapping[Any, Any], key: Hashable, build: Callable[[], Any]) -> None:
    refuse_export("call the module once on its prepared graph first")
    with building():
        store[key] = build()


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    """Keep products in the dtype they are given, as recurrences amplify rounding."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def unwrap(tensor: Tensor) -> Tensor:
    """The plain tensor under any ``torch.func`` wrappers; ``vmap`` dimensions become visible."""
    return torch.func.debug_unwrap(tensor)


def read(numbers: Tensor) -> list[float]:
    """A vector's entries, in one read of the device. Under ``vmap``, each one's greatest value."""
    if not torch._C._are_functorch_transforms_active():
        return numbers.detach().cpu().tolist()
    plain, axis = numbers.detach(), 0
    while _functorch.is_functorch_wrapped_tensor(plain):
        axis += 0 <= _functorch.maybe_get_bdim(plain) <= axis
        plain = _functorch.get_unwrapped(plain)
    with temporarily_clear_interpreter_stack():
        return plain.movedim(axis, 0).reshape(plain.size(axis), -1).amax(1).tolist()


def largest(tensor: Tensor) -> float:
    """The greatest entry, over all members of a ``vmap`` too."""
    return read(tensor.detach().amax().unsqueeze(0))[0]


def is_constant(tensor: Tensor) -> bool:
    """Whether no derivative or ``vmap`` can pass through, so that results may be cached."""
    if not can_read(tensor) or _has_tangent(tensor):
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
