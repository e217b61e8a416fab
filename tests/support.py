"""Graphs and comparisons that many tests use."""

import sys

import torch

import reference

BANKS = ["haar", "linear", "quadratic", "meyer"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def random_graph(device, n=12, edges=40, channels=4, dtype=torch.float32):
    """Features on a directed, weighted multigraph with self-loops."""
    x = torch.randn(n, channels, dtype=dtype).to(device)
    return x, torch.randint(n, (2, edges)).to(device), (torch.rand(edges, dtype=dtype) + 0.2).to(device)


def two_blocks(device, n=40):
    """The graph of the paper's Figure 3, whose spectrum stops far short of 2."""
    block = torch.arange(n) % 2
    linked = torch.rand(n, n) < torch.where(block[:, None] == block, 0.9, 0.1)
    return linked.triu(1).nonzero().T.to(device)


def star(leaves, device="cpu"):
    return torch.stack([torch.zeros(leaves, dtype=torch.long), torch.arange(1, leaves + 1)]).to(device)


def perturbed(module, scale=0.2):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return module


def assert_near(actual, expected, tol, floor=0.0):
    """The error's norm is within ``tol`` of the larger of the expected norm and ``floor``."""
    assert actual.shape == expected.shape
    error, size = (float(torch.linalg.vector_norm(t.detach())) for t in (actual - expected, expected))
    assert error <= tol * max(size, floor, 1e-30), f"relative error {error / max(size, floor, 1e-30):.3g}"


def with_gradients(out, inputs):
    """``out``, then the gradients of a fixed random projection of it."""
    out = torch.view_as_real(out) if out.is_complex() else out
    probe = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out, *torch.autograd.grad((out * probe).sum(), inputs, materialize_grads=True)]


def assert_same_function(actual, expected, inputs, tol, floor=0.0):
    """Two outputs agree, and so do their gradients in ``inputs``."""
    for ours, theirs in zip(with_gradients(actual, inputs), with_gradients(expected, inputs), strict=True):
        assert_near(ours, theirs, tol, floor)


def assert_solves(block, x, edge_index, weight, tol):
    """An ODE block and all its gradients agree with the dense reference."""
    inputs = [x.requires_grad_(), *block.parameters(), *([] if weight is None else [weight.requires_grad_()])]
    expected = reference.ode_block(block, x, edge_index, weight)
    assert_same_function(block(x, edge_index, weight), expected, inputs, tol, floor=float(x.detach().norm()))


def saved_bytes(function):
    """The memory that autograd holds for the backward pass of ``function()``."""
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function()
    return sum(storage.nbytes() for storage in storages.values())
