"""The paths that only large inputs take, with their thresholds lowered."""

import pytest
import torch

from fmpgnn import clear_cache
from fmpgnn.graph.adjacency import merge_entries
from fmpgnn.models.dropout import dropout
from fmpgnn.ops import product, sorting
from fmpgnn.ops.cpu import dense, memory
from subjects import each, has, make
from support import assert_near, random_graph, with_gradients


@each()
@pytest.mark.parametrize("large_bytes", [256, 2**25], ids=["in blocks", "whole"])
def test_large_paths_equal_small_ones(name, large_bytes, monkeypatch):
    module, (_, edge_index, weight) = make(name, "cpu"), random_graph("cpu", 151, 700)
    x = torch.randn(8, 151, 4, requires_grad=True)
    inputs = [x, *module.parameters(), *([weight.requires_grad_()] if has(name, "weights") else [])]
    expected = with_gradients(module(x, edge_index, weight), inputs)
    monkeypatch.setattr(memory, "_LARGE_BYTES", large_bytes)
    monkeypatch.setattr(memory, "_BLOCKED_BYTES", large_bytes)
    monkeypatch.setattr(memory, "_BLOCK_BYTES", 3000)
    monkeypatch.setattr(dense, "_ONEDNN_WORK", 1)
    monkeypatch.setattr(dense, "FUSED_DOTS", 1)
    monkeypatch.setattr(dense, "_DOT_ROWS", 100)
    monkeypatch.setattr(dense, "HAS_ONEDNN", torch.backends.mkldnn.is_available())
    for ours, theirs in zip(with_gradients(module(x, edge_index, weight), inputs), expected, strict=True):
        assert_near(ours, theirs, 2e-5, floor=float(x.detach().norm()))


@each("twice")
def test_a_gradient_penalty_on_a_large_signal(name, monkeypatch):
    module, (x, edge_index, weight) = make(name, "cpu"), random_graph("cpu")
    inputs = [x.requires_grad_(), *module.parameters()]

    def penalty_gradients():
        (slope,) = torch.autograd.grad(module(x, edge_index, weight).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + x.sum(), inputs, materialize_grads=True)

    expected = penalty_gradients()
    monkeypatch.setattr(memory, "_LARGE_BYTES", 64)
    monkeypatch.setattr(memory, "_BLOCKED_BYTES", 64)
    for ours, theirs in zip(penalty_gradients(), expected, strict=True):
        assert_near(ours, theirs, 2e-5, floor=1.0)


def test_a_buffer_is_reused_only_when_all_its_views_are_gone():
    like, shape = torch.empty(0), (2**21 + 7,)
    signal = memory.new_signal(like, shape).fill_(1)
    address, survivor = signal.data_ptr(), signal[5:].numpy()
    del signal
    other = memory.new_signal(like, shape).fill_(2)
    assert other.data_ptr() != address and (survivor == 1).all()
    del survivor
    assert memory.new_signal(like, shape).data_ptr() == address


def test_spare_buffers_are_bounded_and_can_be_cleared():
    signals = [memory.new_signal(torch.empty(0), (2**21 * count,)) for count in range(1, 12)]
    del signals
    assert 0 < sum(map(len, memory._spare.values())) <= memory.MAX_SPARE_BYTES
    clear_cache()
    assert not memory._spare


@pytest.mark.parametrize("limit", [1, 50, 2**22, 2**40, 2**62])
@pytest.mark.parametrize("count", [0, 1, 1000])
def test_sorting_at_every_key_width(limit, count, device):
    keys = torch.randint(limit, (count,)).repeat(2).to(device)
    for ours, theirs in zip(sorting.sort_with_order(keys, limit), keys.sort(stable=True), strict=True):
        assert torch.equal(ours.long(), theirs)
    assert torch.equal(sorting.ranks(keys, limit).long(), keys.unique(return_inverse=True)[1])


def test_rectangular_product_and_its_derivatives(device):
    row, col = torch.randint(5, (12,)).to(device), torch.randint(7, (12,)).to(device)
    layout, _ = merge_entries(row, col, (5, 7))
    values = torch.rand(len(layout.col), dtype=torch.float64).to(device).requires_grad_()
    x = torch.randn(7, 2, 3, dtype=torch.float64).to(device).requires_grad_()
    matrix = x.new_zeros(5, 7).index_put((layout.row, layout.col), values)
    assert_near(product(layout.matrix(values), x), torch.tensordot(matrix, x, 1), 1e-14)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda values, x: product(layout.matrix(values), x), (values, x), nondet_tol=1e-10)


@pytest.mark.parametrize("p", [0.0, 0.1, 0.7, 1.0])
def test_dropout_drops_its_share_and_keeps_the_mean(p):
    x = torch.ones(100_001, 4)
    out = dropout(x, p, training=True)
    assert ((out == 0).float().mean(0) - p).abs().max() < 0.006
    assert p == 1 or abs(out.mean() - 1) < 0.01
    assert torch.equal(dropout(x, p, training=False), x)
