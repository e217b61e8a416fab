"""On a prepared graph and at a fixed order, a training step never waits for the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fmpgnn import prepare
from fmpgnn.graph import kernels, tiny
from fmpgnn.spectral import energy
from fmpgnn.spectral.chebyshev import Table
from subjects import each, make
from support import assert_near, random_graph


def training_step(module, x, graph):
    out = module(x, graph)
    return [out, *torch.autograd.grad(out.sum(), [x, *module.parameters()])]


def without_values(value):
    """Move a prepared graph, with all that it has built, to the meta device, where any read fails."""
    if isinstance(value, torch.Tensor):
        return value.to("meta")
    if isinstance(value, dict):
        return {key: without_values(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_values, value))
    if (
        type(value).__module__.startswith("fmpgnn")
        and hasattr(value, "__dict__")
        and not isinstance(value, Table)
    ):
        value.__dict__ = without_values(value.__dict__)
    return value


class SlowOperations(TorchDispatchMode):
    """Collects sorts and copies between devices."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        tensors = [t for t in (*args, out) if isinstance(t, torch.Tensor) and t.dim() > 0]
        if "sort" in str(function) or len({t.device for t in tensors}) > 1:
            self.found.append(function)
        return out


@each("static")
def test_a_step_reads_sorts_and_copies_nothing(name, monkeypatch):
    # Build what a GPU would, without the CPU's shortcuts.
    monkeypatch.setattr(tiny, "MAX_NODES", 0)
    monkeypatch.setattr(energy, "_ROUGH", torch.inf)
    module, (x, edge_index, weight) = make(name, "cpu"), random_graph("cpu")
    graph = prepare(edge_index, weight, num_nodes=12)
    training_step(module, x.requires_grad_(), graph)
    # The meta device has no autocast and no sparse product.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(
        kernels, "product", lambda rowptr, col, values, x: x.new_empty(len(rowptr) - 1, x.size(1))
    )
    arguments = (module.to("meta"), x.to("meta"), without_values(graph))
    training_step(*arguments)
    with SlowOperations() as watch:
        assert all(result.is_meta for result in training_step(*arguments))
    assert not watch.found


@each("static")
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_step_can_be_captured(name):
    module, (x, edge_index, weight) = make(name, "cuda"), random_graph("cuda")
    arguments = (module, x.requires_grad_(), prepare(edge_index, weight, num_nodes=12))
    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        training_step(*arguments)
    with torch.cuda.graph(captured, stream=stream):
        results = training_step(*arguments)
    x.data.normal_()
    captured.replay()
    results = [result.detach() for result in results]
    for ours, theirs in zip(results, training_step(*arguments), strict=True):
        assert_near(ours, theirs, 2e-5, floor=1.0)
