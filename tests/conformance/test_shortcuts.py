"""Each shortcut gives the answer of the long way, and is not taken where it would not."""

import pytest
import torch
from torch_geometric.utils import coalesce, to_undirected

import reference
from fmpgnn import FMPODEBlock, Framelets, FramletConv, dirichlet_energy, framelet_pool
from fmpgnn.ode import closed_form
from fmpgnn.ode.taylor import TaylorPlan
from subjects import SUBJECTS, each, make
from support import (
    BANKS,
    assert_near,
    assert_same_function,
    assert_solves,
    perturbed,
    random_graph,
    star,
    two_blocks,
)

FORMS = {
    "directed": coalesce,
    "undirected": to_undirected,
    "no loops": lambda edges: to_undirected(edges[:, edges[0] != edges[1]]),
    "shuffled": lambda edges: to_undirected(edges).flip(1).roll(5, 1),
    "one edge twice": lambda edges: torch.cat([to_undirected(edges), edges[:, :1]], dim=1),
    "all edges twice": lambda edges: to_undirected(edges).repeat(1, 2),
}


@each(dense=True)
@pytest.mark.parametrize("form", FORMS)
def test_unweighted_graphs_of_every_form(name, form, device):
    module, (x, edge_index, _) = make(name, device), random_graph(device)
    edge_index, inputs = FORMS[form](edge_index), [x.requires_grad_(), *module.parameters()]
    expected = SUBJECTS[name].reference(module, x, edge_index)
    assert_same_function(module(x, edge_index), expected, inputs, 1e-4, floor=1.0)


@pytest.mark.parametrize("num_nodes", [2**15, 2**15 + 1, 2**16 + 1])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_highest_nodes_where_keys_outgrow_32_bits(num_nodes, weighted):
    layer, (x, edge_index, weight) = FramletConv(4), random_graph("cpu")
    weight = weight if weighted else None
    padded = torch.cat([torch.zeros(num_nodes - 12, 4), x])
    assert_near(layer(padded, edge_index + num_nodes - 12, weight)[-12:], layer(x, edge_index, weight), 1e-6)


@pytest.mark.parametrize("name", ["conv", "shrink", "ode-full", "flode", "flode-polynomial", "transform"])
def test_a_nan_stays_in_its_own_graph_of_a_tiny_batch(name):
    module, (x, edge_index, _) = make(name, "cpu"), random_graph("cpu")
    both = module(torch.cat([x, x * torch.nan]), torch.cat([edge_index, edge_index + 12], dim=1))
    assert_near(both[:12], module(x, edge_index), 1e-5)


@each("nodes")
@pytest.mark.parametrize("size", [12, 128, 129])
def test_a_nan_in_one_graphs_loss_stays_there(name, size):
    module, (x, edge_index, _) = make(name, "cpu"), random_graph("cpu", size, 3 * size)
    if name == "ode-adjoint":
        pytest.skip("the adjoint's error control refuses a NaN")
    both = torch.cat([x, x]).requires_grad_()
    out = module(both, torch.cat([edge_index, edge_index + size], dim=1))
    (out[..., :size, :].sum() + out[..., size:, :].sum() * torch.nan).backward()
    assert_near(
        both.grad[:size], torch.autograd.grad(module(x.requires_grad_(), edge_index).sum(), x)[0], 1e-4
    )


@pytest.mark.parametrize("bank", BANKS)
@pytest.mark.parametrize("dilation", [0.0, -1.0, -2.0, -3.0])
def test_single_precision_keeps_the_digits_of_the_series(bank, dilation):
    framelets, (x, edge_index, _) = Framelets(bank, dilation=dilation), random_graph("cpu", 400, 900)
    series = framelets.analyze(x.double(), edge_index)
    assert_near(framelets.analyze(x, edge_index), series, 2e-6)


@pytest.fixture
def stepping(monkeypatch):
    """Make the Taylor series the cheaper way at any width, and check that it ran."""
    calls, advance = [], TaylorPlan.advance
    monkeypatch.setattr(closed_form, "_EXPONENTIALS_COST", 10**15)
    monkeypatch.setattr(TaylorPlan, "advance", lambda *args: calls.append(1) or advance(*args))
    yield
    assert calls


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"time": 4.0},
        {"time": 4.0, "bank": "quadratic"},
        {"mixing": "psd"},
        {"init": "glorot", "time": 3.0},
        {"time": 30.0},
    ],
    ids=str,
)
def test_taylor_series_is_within_tol(options, weighted, device, stepping):
    block = FMPODEBlock(4, **{"mixing": "full", "source": True, "learn_time": True} | options)
    x, edge_index, weight = random_graph(device)
    assert_solves(perturbed(block).to(device), x, edge_index, weight if weighted else None, 1e-4)


@pytest.mark.parametrize("start", [{"init": "zero"}, {"time": 0.0}], ids=str)
def test_taylor_series_at_singular_starts(start, stepping):
    assert_solves(
        FMPODEBlock(4, mixing="full", source=True, learn_time=True, **start), *random_graph("cpu"), 1e-4
    )


@pytest.mark.parametrize(
    "high_pass", [[[0.4, 0], [0, 0.4]], [[-1.4, 0], [0, -1.4]], [[0, 1.2], [-1.2, 0]]], ids=str
)
def test_taylor_series_over_long_times(high_pass, stepping):
    block = FMPODEBlock(2, time=50.0, mixing="full", init="zero", source=True)
    block.theta.data[1] = torch.tensor(high_pass)
    assert_solves(perturbed(block, 0.01), torch.randn(40, 2), two_blocks("cpu"), None, 1e-4)


def test_a_wide_block_on_a_small_graph_equals_the_closed_form():
    stepped = perturbed(FMPODEBlock(96, time=2.0, mixing="full"), 0.02)
    closed = FMPODEBlock(96, time=2.0, mixing="full", substeps=1)
    closed.theta = stepped.theta
    x, edge_index, _ = random_graph("cpu", channels=96)
    inputs = [x.requires_grad_(), stepped.theta]
    assert_same_function(stepped(x, edge_index), closed(x, edge_index), inputs, 1e-5)


@pytest.mark.parametrize("noise", [1.0, 0.1, 0.01])
def test_energy_keeps_its_digits_at_any_smoothness(noise):
    edge_index = star(3000)
    flat = reference.adjacency(edge_index, 3001).sum(1, keepdim=True).sqrt()
    x = (flat * (1 + noise * torch.randn(3001, 128))).float().requires_grad_()
    assert_same_function(
        dirichlet_energy(x, edge_index), reference.energy(x, edge_index), [x], 2e-5, floor=1e2
    )


def test_energy_of_parts_that_share_edges_sums_to_the_whole():
    x, edge_index, _ = random_graph("cpu")
    parts = dirichlet_energy(x, edge_index, batch=torch.arange(12) % 3)
    assert (parts > 0).all()
    assert_near(parts.sum(), reference.energy(x, edge_index), 1e-6)


@pytest.mark.parametrize("reduce", ["sum", "mean", "energy"])
def test_pooling_a_batch_has_the_gradients_of_its_graphs(reduce, device):
    graphs = [random_graph(device), random_graph(device)]
    x, weight = (torch.cat([graph[part] for graph in graphs]).requires_grad_() for part in (0, 2))
    edge_index, batch = (
        torch.cat([graphs[0][1], graphs[1][1] + 12], dim=1),
        torch.arange(24, device=device) // 12,
    )
    alone = [
        framelet_pool(part, graph[1], own, reduce=reduce)
        for part, graph, own in zip(x.chunk(2), graphs, weight.chunk(2), strict=True)
    ]
    together = framelet_pool(x, edge_index, weight, batch=batch, reduce=reduce)
    assert_same_function(together, torch.cat(alone), [x, weight], 1e-5)
