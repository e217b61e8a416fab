import signal
import subprocess
import sys
import time

import pytest
import torch

import reference
from fmpgnn import FLodeConv, fractional_laplacian
from fmpgnn.fractional.svd import blocks
from fmpgnn.models import FLode
from support import assert_near, assert_same_function, perturbed, random_graph, star

solvers = pytest.mark.parametrize("solver", ["svd", "polynomial"])


def both_ways(edge_index):
    return torch.cat([edge_index, edge_index.flip(0)], dim=1)


def path(n):
    return torch.stack([torch.arange(n - 1), torch.arange(1, n)])


def cycle(n):
    return torch.stack([torch.arange(n), torch.arange(n).roll(1)])


def joined(*graphs):
    offset, parts = 0, []
    for edge_index in graphs:
        parts.append(edge_index + offset)
        offset += int(edge_index.max()) + 1
    return torch.cat(parts, dim=1)


def twins(n):
    """A random graph with every node doubled, and so with half its singular values zero."""
    edges = torch.randint(n, (2, 4 * n))
    return torch.cat([edges + torch.tensor([[i], [j]]) * n for i in (0, 1) for j in (0, 1)], dim=1)


GRAPHS = {
    "star": lambda: both_ways(star(300)),
    "complete bipartite": lambda: both_ways(torch.cartesian_prod(torch.arange(5), torch.arange(5, 45)).T),
    "directed path": lambda: path(50),
    "path": lambda: both_ways(path(301)),
    "directed cycle": lambda: cycle(40),
    "cycle": lambda: both_ways(cycle(201)),
    "twins": lambda: twins(170),
    "tall": lambda: torch.stack([torch.randint(100, (900,)), torch.randint(400, (900,))]),
    "wide": lambda: torch.stack([torch.randint(400, (900,)), torch.randint(100, (900,))]),
    "mixed": lambda: joined(
        both_ways(torch.randint(160, (2, 500))), star(4), torch.randint(220, (2, 600)), cycle(3)
    ),
}


def assert_steps_match(layer, x, edge_index, weight=None):
    inputs = [x.requires_grad_(), *layer.parameters()]
    out = layer(x, edge_index, weight)
    assert out.size(-1) == layer.out_channels
    assert_same_function(out, reference.flode_conv(layer, x, edge_index, weight), inputs, 1e-4, floor=1.0)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("weighted", [False, True])
def test_factorisation_matches_a_dense_svd(graph, weighted, device):
    edge_index = GRAPHS[graph]().to(device)
    n = int(edge_index.max()) + 1
    weight = (1 + edge_index.sum(0) % 7 / 8).double() if weighted else None
    s = reference.normalized(edge_index, n, weight, symmetric=False, self_loops=False)
    for alpha in (0.25, 1.0, -0.5):
        expected = reference.fractional_power(s, alpha)
        # Weights make the result float64. A negative power magnifies singular values at the very cut.
        tol = 1e-5 if not weighted else 1e-7 if alpha > 0 else 1e-4
        assert_near(fractional_laplacian(edge_index, alpha, weight), expected, tol)
    layer = FLodeConv(48, init="normal", steps=3, alpha=0.3, step_size=0.4, bidirectional=weighted).to(device)
    assert_steps_match(layer, torch.randn(n, 48).to(device), edge_index, weight)


@solvers
@pytest.mark.parametrize("equation", ["-schroedinger", "schroedinger", "-heat", "heat"])
@pytest.mark.parametrize("mixing", ["diagonal", "symmetric", "full"])
@pytest.mark.parametrize(
    "options",
    [
        {"steps": 1, "flow": "target_to_source"},
        {"steps": 3, "share_weights": False, "learn_shift": True, "shift": 0.2, "readout": "concat"},
        {"steps": 3, "residual": False, "bidirectional": True, "add_self_loops": True},
        {"steps": 3, "normalize": True, "bidirectional": True, "readout": "complex"},
        {"steps": 2, "residual": False, "learn_alpha": False, "learn_step_size": False, "readout": "abs"},
    ],
    ids=["reversed", "unshared", "no residual", "normalised", "fixed"],
)
def test_every_option_against_the_formula(solver, equation, mixing, options, device):
    layer = FLodeConv(4, alpha=0.6, step_size=0.5, solver=solver, equation=equation, mixing=mixing, **options)
    assert_steps_match(perturbed(layer, 0.05).to(device), *random_graph(device, 14, 25))


@solvers
@pytest.mark.parametrize("equation", ["-schroedinger", "heat"])
@pytest.mark.parametrize("readout", ["auto", "real", "abs", "concat"])
@pytest.mark.parametrize("steps", [1, 2])
def test_complex_input(solver, equation, readout, steps, device):
    layer = FLodeConv(4, steps=steps, solver=solver, equation=equation, readout=readout, mixing="full")
    perturbed(layer).to(device)
    _, edge_index, weight = random_graph(device)
    x = torch.randn(12, 4, dtype=torch.complex64).to(device)
    assert layer(x.conj(), edge_index).dtype == (torch.complex64 if readout == "auto" else torch.float32)
    assert_steps_match(layer, x, edge_index, weight)


@pytest.mark.parametrize("graph", ["star", "path", "cycle", "undirected"])
@pytest.mark.parametrize("complex_input", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps": 1, "equation": "-heat", "rank": 0.5},
        {"steps": 7, "bidirectional": True, "readout": "concat"},
        {"steps": 3, "share_weights": False, "learn_shift": True, "shift": 0.2, "add_self_loops": True},
        {"steps": 2, "residual": False, "readout": "real"},
    ],
    ids=str,
)
def test_steps_on_undirected_graphs_multiply_out(graph, complex_input, options, device):
    blocks = [torch.randint(160, (2, 500)), star(4), torch.randint(20, (2, 40)), cycle(3), cycle(6), path(2)]
    edge_index = (both_ways(joined(*blocks)) if graph == "undirected" else GRAPHS[graph]()).to(device)
    layer = perturbed(FLodeConv(3, **options), 0.1).to(device)
    x = torch.randn(int(edge_index.max()) + 2, 3, dtype=torch.complex64 if complex_input else None).to(device)
    if "rank" in options:
        # Full mixing takes the steps one by one.
        same = FLodeConv(3, **options, mixing="full").to(device)
        same.load_state_dict(layer.state_dict() | {"weight": layer.weight.diag()})
        assert_near(layer(x, edge_index), same(x, edge_index), 1e-5)
    else:
        assert_steps_match(layer, x, edge_index)


def test_parameters_have_their_documented_form():
    layer = FLodeConv(5)
    assert layer.weight.tolist() == [[0, 1]] * 5 and (layer.alpha, layer.step_size) == (2, 0.5)
    assert layer.gain.item() == pytest.approx(1.5**-4)
    layer = FLodeConv(5, step_size=0.5, init="normal")
    assert (layer.weight.shape, layer.alpha.shape, layer.step_size.tolist()) == ((5, 2), (), [0.5, 0.0])
    assert layer.weight.all() and layer.gain is None
    layer = FLodeConv(5, steps=3, init="normal", share_weights=False, mixing="symmetric", equation="heat")
    assert (layer.weight.shape, layer.alpha.shape, layer.step_size.shape) == ((3, 5, 5), (3,), (3,))
    assert torch.equal(layer.weight, layer.weight.mT)
    layer = FLodeConv(
        5, init="normal", mixing="symmetric", learn_alpha=False, learn_step_size=False, readout="complex"
    )
    assert torch.equal(layer.weight, layer.weight.transpose(0, 1)) and len(list(layer.parameters())) == 1
    x, edge_index, _ = random_graph("cpu", channels=5)
    assert layer.half()(x.half(), edge_index).dtype == torch.complex64


@solvers
@pytest.mark.parametrize("alpha", [0.0, -1.0, -50.0, 1e3])
@pytest.mark.parametrize("shift", [0.0, -5.0])
def test_extreme_exponents_and_zero_rows_stay_finite(solver, alpha, shift, device):
    layer = FLodeConv(4, steps=2, solver=solver, readout="abs", normalize=True, shift=shift, learn_shift=True)
    layer.to(device).alpha.data.fill_(alpha)
    x, edge_index, _ = random_graph(device)
    x = torch.cat([x, 0 * x[:1]]).requires_grad_()
    out = layer(x, edge_index)
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out.sum(), [x, *layer.parameters()])))


def operator_of(edge_index, n, **options):
    """``S^α`` as the layer applies it."""
    layer = FLodeConv(n, steps=1, init="normal", equation="heat", residual=False, **options).double()
    layer.weight.data.fill_(1)
    return layer(torch.eye(n, dtype=torch.float64), edge_index).detach()


@pytest.mark.parametrize(
    ("graph", "rank", "count"),
    [
        (lambda: both_ways(cycle(21)), 2, 3),  # The second singular value comes twice.
        (lambda: both_ways(cycle(21)), 0.3, 7),
        (lambda: both_ways(cycle(21)), 1.0, 21),
        (lambda: both_ways(cycle(21)), 1, 1),
        (lambda: both_ways(cycle(201)), 0.1, 21),
    ],
)
def test_rank_is_extended_through_ties(graph, rank, count):
    edge_index = graph()
    n = int(edge_index.max()) + 1
    s = reference.normalized(edge_index, n, symmetric=False, self_loops=False)
    assert_near(
        operator_of(edge_index, n, rank=rank, alpha=0.5), reference.fractional_power(s, 0.5, rank=count), 1e-9
    )


def test_rank_counts_within_each_block():
    first, second = both_ways(cycle(21)), both_ways(cycle(9))
    apart = torch.block_diag(operator_of(first, 21, rank=3), operator_of(second, 9, rank=3))
    assert_near(operator_of(joined(first, second), 30, rank=3), apart, 1e-9)


def test_the_iterative_solver_finds_every_copy_of_a_value(monkeypatch):
    monkeypatch.setattr(blocks, "_eigh", None)
    # Eleven equal branches on one hub give singular values that come ten times.
    branch = torch.cat([cycle(100), torch.randint(100, (2, 200))], dim=1)
    spokes = torch.stack([torch.arange(11) * 100, torch.full((11,), 1100)])
    edge_index = both_ways(torch.cat([joined(*[branch] * 11), spokes], dim=1))
    s = reference.normalized(edge_index, 1101, symmetric=False, self_loops=False)
    expected = reference.fractional_power(s, 1.0, rank=4)
    assert torch.linalg.matrix_rank(expected, atol=1e-6) == 11
    assert_near(operator_of(edge_index, 1101, rank=4), expected, 1e-7)


def test_size_limit_and_its_ways_out():
    x, edge_index = torch.randn(40_000, 2), torch.randint(40_000, (2, 200_000))
    for options in ({}, {"rank": 0.5}):
        with pytest.raises(ValueError, match="too large to factorise.*polynomial.*rank"):
            FLodeConv(2, **options)(x, edge_index)
    with pytest.raises(ValueError, match="too large"):
        fractional_laplacian(edge_index, 0.5)
    for options in ({"rank": 1}, {"solver": "polynomial"}):
        assert not torch.equal(FLodeConv(2, **options)(x, edge_index), x)
    assert FLodeConv(2, steps=2)(x, cycle(40_000)).isfinite().all()


def test_polynomial_error_falls_with_the_degree():
    edge_index = torch.randint(100, (2, 400))
    exact = operator_of(edge_index, 100, alpha=0.5)
    errors = [
        (operator_of(edge_index, 100, alpha=0.5, solver="polynomial", order=order) - exact).norm()
        / exact.norm()
        for order in (7, 15, 63)
    ]
    assert errors == sorted(errors, reverse=True) and errors[1] < 0.05


def test_claims_of_the_paper():
    _, edge_index, weight = random_graph("cpu", 30, 70, dtype=torch.float64)
    s = reference.normalized(edge_index, 30, weight, symmetric=False, self_loops=False)
    first_power = fractional_laplacian(edge_index, 1.0, weight, num_nodes=30)
    assert_near(first_power, s, 1e-10)
    assert torch.linalg.eigvals(first_power).abs().max() <= 1 + 1e-9
    assert_near(
        fractional_laplacian(edge_index, 1.0, weight, num_nodes=30, flow="target_to_source"), s.T, 1e-10
    )
    plain = reference.normalized(edge_index, 30, symmetric=False, self_loops=False)
    assert_near(operator_of(edge_index, 30, solver="polynomial"), plain, 1e-12)
    ring = both_ways(cycle(9))
    assert (
        fractional_laplacian(ring, 1.0)[0, 3].abs()
        < 1e-6
        < 0.05
        < fractional_laplacian(ring, 0.5)[0, 3].abs()
    )


def test_the_model_is_the_complex_network_that_it_describes(device):
    model = perturbed(FLode(4, 6, 3, encoder_layers=2, decoder_layers=2, readout="abs")).to(device).eval()
    x, edge_index, _ = random_graph(device)

    def linear(layer, z):
        return z @ torch.view_as_complex(layer.weight.double()).T + torch.view_as_complex(layer.bias.double())

    def leaky(z):
        return torch.view_as_complex(torch.nn.functional.leaky_relu(torch.view_as_real(z)))

    z = torch.view_as_complex(model.encoder.linear(x).double().view(12, 6, 2))
    z = reference.flode_conv(model.conv, linear(model.encoder_tail[0], leaky(z)), edge_index)
    assert_near(
        model(x, edge_index), linear(model.decoder[1], leaky(linear(model.decoder[0], z))).abs(), 1e-5
    )
    assert (FLode(4, 6, 30, equation="-heat").to(device)(x, edge_index) < 0).any()


@solvers
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_normalised_rows_have_no_scale(solver, scale):
    layer, (x, *graph) = FLodeConv(4, solver=solver, normalize=True), random_graph("cpu")
    assert_near(layer(x * scale, *graph), layer(x, *graph), 1e-5)


@solvers
@pytest.mark.parametrize("outside", [-3.0, 17.0])
def test_alpha_finds_its_way_back_into_its_range(solver, outside):
    layer, graph = FLodeConv(4, steps=1, alpha=1.0, solver=solver, shift=0.3), random_graph("cpu")
    target, optimizer = layer(*graph).detach(), torch.optim.Adam([layer.alpha], lr=0.5)
    layer.alpha.data.fill_(outside)
    for _ in range(10):
        optimizer.zero_grad()
        (layer(*graph) - target).square().mean().backward()
        optimizer.step()
    assert 0 < layer.alpha < 16 or (solver == "svd" and -2 < layer.alpha <= 0)


def test_lanczos_gives_up_on_a_long_path(monkeypatch, caplog):
    monkeypatch.setattr(blocks, "_MAX_RESTARTS", 5)
    with pytest.raises(ValueError, match="too close together.*polynomial"):
        FLodeConv(1, rank=8, add_self_loops=True)(torch.randn(17_000, 1), both_ways(path(17_000)))
    assert "can take minutes; solver='polynomial'" in caplog.text


def test_a_long_factorisation_says_so_and_stops_at_ctrl_c():
    code = "import torch, fmpgnn; fmpgnn.fractional_laplacian(torch.randint(9000, (2, 90_000)), 0.5)"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("solver='polynomial'" in line for line in process.stderr)
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=15)[1]
            assert process.returncode == -signal.SIGINT
        finally:
            process.kill()
