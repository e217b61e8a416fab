import numpy as np
import pygsp
import pytest
import torch

import reference
from fmpgnn import graph_filter
from support import assert_near, assert_same_function, random_graph, star

laplacians = pytest.mark.parametrize("laplacian", ["normalized", "random_walk", "combinatorial"])
RESPONSES = {
    "heat": lambda lam: torch.exp(-5 * lam),
    "tikhonov": lambda lam: 1 / (1 + 10 * lam),
    "narrow band": lambda lam: torch.exp(-(((lam - 0.7) / 0.05) ** 2)),
    "wave": lambda lam: torch.cos(6 * lam.clamp(min=0).sqrt()),
    "constant": torch.ones_like,
}


@pytest.mark.parametrize("laplacian", ["normalized", "combinatorial"])
@pytest.mark.parametrize("name", RESPONSES)
@pytest.mark.parametrize(("dtype", "tol"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
def test_within_tol_of_pygsps_exact_filtering(laplacian, name, dtype, tol):
    x, edge_index, weight = random_graph("cpu", 300, 400, dtype=dtype)  # With loops and isolated nodes.
    graph = pygsp.graphs.Graph(
        reference.adjacency(edge_index, 300, weight, self_loops=False).numpy(), laplacian
    )
    graph.compute_fourier_basis()
    theirs = pygsp.filters.Filter(graph, lambda lam: RESPONSES[name](torch.from_numpy(lam)).numpy())
    expected = torch.from_numpy(np.asarray(theirs.filter(x.double().numpy(), method="exact")))
    ours = graph_filter(x, edge_index, RESPONSES[name], weight, laplacian=laplacian, tol=tol)
    assert_near(ours, expected, tol, floor=float(x.norm()))


@laplacians
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_several_learned_filters(laplacian, start, device):
    x, edge_index, weight = random_graph(device, 14, 20)
    times = torch.tensor([[start], [2 * start], [0.1]], device=device, requires_grad=True)
    inputs = [x.requires_grad_(), weight.requires_grad_(), times]

    def response(eigenvalues):
        return torch.exp(-times * eigenvalues)

    expected = reference.graph_filter(x, edge_index, response, weight, laplacian)
    ours = graph_filter(x, edge_index, response, weight, laplacian=laplacian)
    assert_same_function(ours, expected, inputs, 1e-4, floor=1.0)
    assert graph_filter(x.expand(2, -1, -1), edge_index, response).shape == (3, 2, 14, 4)


def test_a_network_can_be_the_response():
    network = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    x, edge_index, _ = random_graph("cpu")
    ours = graph_filter(x, edge_index, lambda lam: network(lam[:, None]).T)
    network.double()
    assert_near(ours, reference.graph_filter(x, edge_index, lambda lam: network(lam[:, None]).T), 1e-5)


@pytest.mark.parametrize("laplacian", ["random_walk", "combinatorial"])
def test_a_constant_stays_constant(laplacian, device):
    x, edge_index, weight = random_graph(device, 30, 40)
    out = graph_filter(torch.ones_like(x), edge_index, RESPONSES["heat"], weight, laplacian=laplacian)
    assert (out - 1).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        (lambda lam: (lam < 1).float(), {}, "no polynomial up to order 2048.*set order"),
        (lambda lam: 1 / lam, {}, r"finite on the whole of \[0, 2\]"),
        (lambda lam: 1 / lam, {"order": 5}, "finite"),
        (lambda lam: lam[:, None], {}, r"\[n\] or \[R, n\] gains, got \[16385, 1\]"),
        (lambda lam: lam.numpy(), {}, "got ndarray"),
        (lambda lam: 1j * lam, {}, "complex"),
        (torch.exp, {"laplacian": "signless"}, "laplacian='signless'.*'random_walk'"),
        (torch.exp, {"order": 10**6}, "over the limit"),
    ],
)
def test_bad_responses(response, options, message):
    with pytest.raises(ValueError, match=message):
        graph_filter(*random_graph("cpu")[:2], response, **options)


@pytest.mark.parametrize("background", [0.0, 1.0])
@pytest.mark.parametrize("centre", [4.1, 17.3, 101.7])
def test_a_narrow_band_is_followed_or_refused(background, centre):
    """The hub stretches the spectrum to about 170, as Cora's does."""
    x, edge_index, _ = random_graph("cpu", 200, 400)
    edge_index = torch.cat([edge_index, star(168)], 1)

    def sharp(lam):
        return background + ((lam - centre).abs() < 0.05).float()

    def smooth(lam):
        return background + torch.exp(-(((lam - 4.1) / 0.1) ** 2))[None]

    with pytest.raises(ValueError, match="no polynomial.*widen its bands"):
        graph_filter(x, edge_index, sharp, laplacian="combinatorial")
    expected = reference.graph_filter(x, edge_index, smooth, laplacian="combinatorial")
    ours = graph_filter(x, edge_index, smooth, laplacian="combinatorial")
    assert_near(ours, expected, 1e-4, floor=float(x.norm()))


def test_only_a_response_of_zero_gives_zeros():
    inputs = random_graph("cpu")[:2]
    assert not graph_filter(*inputs, torch.zeros_like).any()
    with pytest.raises(ValueError, match="no polynomial"):
        graph_filter(*inputs, lambda lam: torch.stack([lam, (lam - 0.7).abs() < 2e-6]))


@pytest.mark.parametrize("laplacian", ["normalized", "random_walk", "combinatorial"])
def test_by_channel_is_the_diagonal_of_all_filters(laplacian, device):
    (x, edge_index, weight), times = random_graph(device), torch.rand(4, 1).to(device).requires_grad_()

    def response(eigenvalues):
        return torch.exp(-times * eigenvalues)

    every = reference.graph_filter(x.requires_grad_(), edge_index, response, weight, laplacian)
    out = graph_filter(x, edge_index, response, weight, laplacian=laplacian, by_channel=True)
    assert_same_function(out, every.diagonal(dim1=0, dim2=2), [x], 2e-4)
    stacked = graph_filter(
        x.expand(2, -1, -1), edge_index, response, weight, laplacian=laplacian, by_channel=True
    )
    full = graph_filter(x, edge_index, response, weight, laplacian=laplacian).diagonal(dim1=0, dim2=2)
    assert_same_function(stacked[1], full, [x, times], 1e-5)
    with pytest.raises(ValueError, match="one row of gains for each of the 3 channels, but response gave 4"):
        graph_filter(x[:, :3], edge_index, response, by_channel=True)


def test_a_repeated_fit_follows_its_response_and_tol_in_any_mode():
    (x, edge_index, _), time = random_graph("cpu"), torch.ones((), dtype=torch.float64)

    def heat(eigenvalues):
        return torch.exp(-time * eigenvalues)

    with torch.inference_mode():
        graph_filter(x, edge_index, heat, tol=0.1)
    graph_filter(x.requires_grad_(), edge_index, heat, tol=0.1).sum().backward()
    for _ in range(2):
        expected = reference.graph_filter(x, edge_index, lambda lam: heat(lam)[None])[0]
        assert_near(graph_filter(x, edge_index, heat, tol=1e-6), expected, 1e-5)
        time += 2


def test_a_repeated_fit_still_looks_between_its_samples():
    inputs = random_graph("cpu")[:2]
    graph_filter(*inputs, torch.zeros_like)
    with pytest.raises(ValueError, match="no polynomial"):
        graph_filter(*inputs, lambda lam: ((lam - 0.7).abs() < 2e-6).float())
