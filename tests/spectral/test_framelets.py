"""The transform, the layers built on it, and the paper's theorems."""

import math
from functools import partial

import pytest
import torch
from torch_geometric.explain.algorithm.utils import set_masks

import reference
from fmpgnn import (
    FilterBank,
    FMPODEBlock,
    FrameletConv,
    Framelets,
    FrameletShrinkConv,
    FramletConv,
    dirichlet_energy,
    framelet_pool,
)
from fmpgnn.spectral.chebyshev import truncations
from support import BANKS, assert_near, assert_same_function, perturbed, random_graph, saved_bytes, two_blocks

OWN_BANK = FilterBank(lambda angle: torch.cos(angle**2 / 7), lambda angle: torch.sin(angle**2 / 7))
banks = pytest.mark.parametrize("bank", [*BANKS, OWN_BANK], ids=[*BANKS, "own"])
cascades = pytest.mark.parametrize(("levels", "dilation"), [(1, 0.0), (2, 0.0), (3, -2.0), (4, 0.5)])
paper_conv = partial(FramletConv, bank="haar", mixing="full")
SPECTRUM = torch.linspace(0, 2, 401, dtype=torch.float64)


@banks
@cascades
def test_responses_follow_the_formula_and_are_tight(bank, levels, dilation):
    response = Framelets(bank, levels, dilation).response(SPECTRUM)
    torch.testing.assert_close(response, reference.band_responses(SPECTRUM, bank, levels, dilation))
    torch.testing.assert_close(response.square().sum(0), torch.ones_like(SPECTRUM))


@banks
@cascades
@pytest.mark.parametrize("exact", [False, True])
def test_analysis_reconstruction_and_energy_conservation(bank, levels, dilation, exact, device):
    framelets, (x, *graph) = Framelets(bank, levels, dilation, exact=exact), random_graph(device, 30, 60)
    tol = 2e-6 if exact else 1e-4
    bands = framelets.analyze(x, *graph)
    operators = reference.band_operators(graph[0], 30, graph[1], bank=bank, levels=levels, dilation=dilation)
    for band, operator in zip(bands, operators, strict=True):
        assert_near(band, operator @ x.double(), tol, floor=float(x.norm()))
    assert_near(framelets.synthesize(bands, *graph), x, tol)
    assert_near(dirichlet_energy(bands, *graph).sum(), dirichlet_energy(x, *graph), tol)


def test_the_order_is_the_lowest_that_meets_tol():
    fits = truncations(lambda points: reference.pass_responses(1 - points))
    errors = [
        float((fitted - exact).abs().max()) for _, (_, fitted, exact) in zip(range(12), fits, strict=False)
    ]
    for tol in (1e-2, 1e-4, 1e-8):
        order = paper_conv(4, tol=tol).order
        assert errors[order] < tol <= errors[order - 1]
    assert (paper_conv(4).order, FramletConv(4, tol=1e-4).order, FramletConv(4, order=9).order) == (4, 6, 9)


def test_banks_must_be_tight_wherever_they_are_used():
    with pytest.raises(ValueError, match="not tight.*sum to 2"):
        FilterBank(torch.ones_like, torch.ones_like)
    clipped = FilterBank(lambda angle: torch.cos(angle / 2).clamp(min=0), lambda angle: torch.sin(angle / 2))
    assert Framelets(clipped).order > 0
    with pytest.raises(ValueError, match="not tight"):
        Framelets(clipped, dilation=-1)


def test_transform_refuses_wrong_bands_and_huge_eigenproblems():
    x, edge_index, _ = random_graph("cpu")
    with pytest.raises(ValueError, match=r"\[3, \.\.\., N, F\]"):
        Framelets().synthesize(x.expand(2, -1, -1), edge_index)
    with pytest.raises(ValueError, match="too large.*exact=False"):
        Framelets(exact=True).analyze(torch.zeros(20_000, 1), edge_index)


@banks
@pytest.mark.parametrize(
    ("mixing", "width"),
    [("full", 2), ("full", 4), ("full", 7), ("diagonal", 4), ("symmetric", 4), ("psd", 4)],
)
def test_conv_is_within_tol_of_the_dense_formula(bank, mixing, width, device):
    layer = perturbed(FramletConv(4, width, bank=bank, mixing=mixing, act="tanh")).to(device)
    x, edge_index, weight = random_graph(device, 30, 70)
    inputs = [x.requires_grad_(), *layer.parameters()]
    assert_same_function(
        layer(x, edge_index, weight),
        reference.framelet_conv(layer, x, edge_index, weight),
        inputs,
        1e-4,
        floor=10,
    )


@pytest.mark.parametrize("order", [0, 1, 2, 5, 40])
@pytest.mark.parametrize(("mixing", "width"), [("full", 2), ("full", 4), ("diagonal", 3)])
def test_gradients_are_exact_for_the_polynomial_in_use(order, mixing, width, device):
    layer = FramletConv(3, width, order=order, bank="meyer", mixing=mixing, act=None).double().to(device)
    x, edge_index, weight = random_graph(device, 6, 12, 3, torch.float64)
    inputs = (x.requires_grad_(), weight.requires_grad_())
    assert torch.autograd.gradcheck(
        lambda x, w: layer(x, edge_index, w), inputs, fast_mode=True, nondet_tol=1e-10
    )


@pytest.mark.parametrize(
    "build",
    [FramletConv, lambda width, order: FMPODEBlock(width, order=order, substeps=1)],
    ids=["conv", "ode"],
)
def test_no_basis_is_stored(build, device):
    x, edge_index, weight = random_graph(device, 5000, 10_000, 16)
    graph = (x.requires_grad_(), edge_index, weight.requires_grad_())
    low, high = (
        saved_bytes(lambda order=order: build(16, order=order).to(device)(*graph)) for order in (3, 30)
    )
    assert high - low < x.nbytes / 4


def test_a_one_way_edge_is_the_same_edge(device):
    layer, x = FramletConv(4).to(device), torch.randn(3, 4).to(device)
    one_way = torch.tensor([[0, 1], [1, 2]], device=device)
    assert_near(layer(x, one_way), layer(x, torch.cat([one_way, one_way.flip(0)], dim=1)), 1e-6)


def test_an_explainer_mask_scales_normalised_edges_by_the_mean_of_both_directions():
    layer = paper_conv(1, tol=1e-9, act=None, residual=False).double()
    edge_index, x = torch.tensor([[1, 0, 1, 2], [0, 1, 2, 2]]), torch.randn(3, 1, dtype=torch.float64)
    set_masks(layer, torch.tensor([0.25, 0.75, 0.125, 0.375]), edge_index, apply_sigmoid=False)
    scaled = reference.normalized(edge_index, 3) * torch.tensor(
        [[1, 0.5, 0], [0.5, 1, 0.125], [0, 0.125, 0.375]]
    )
    operators = reference.matrix_functions(reference.pass_responses, torch.eye(3) - scaled)
    assert_near(layer(x, edge_index), (operators @ x @ layer.theta).sum(0), 1e-7)


def test_parameters_have_their_documented_form():
    assert FrameletConv is FramletConv
    layer = FramletConv(4, 6, bank="quadratic")
    assert layer.theta.shape == (4, 4, 6) and not layer.bias.any()
    assert FramletConv(4, mixing="diagonal").theta.shape == (3, 4)
    symmetric, psd = (perturbed(FramletConv(4, mixing=mixing)) for mixing in ("symmetric", "psd"))
    assert torch.equal(symmetric.theta, symmetric.theta.mT) and torch.equal(psd.theta, psd.theta.mT)
    assert torch.linalg.eigvalsh(psd.theta).min() > -1e-7
    wanted = 2 * psd.theta.detach()
    symmetric.theta = psd.theta = wanted
    torch.testing.assert_close((symmetric.theta, psd.theta), (wanted, wanted))
    with pytest.raises(ValueError, match="cannot hold"):
        psd.theta = -wanted


@pytest.mark.parametrize("bank", BANKS)
def test_theorems_9_and_10_bound_the_energy(bank, device):
    x, edge_index = torch.randn(40, 4, dtype=torch.float64).to(device), two_blocks(device)
    options = {"bank": bank, "mixing": "psd", "tol": 1e-6}
    layer = perturbed(FramletConv(4, act=None, bias=False, **options)).double().to(device)
    block = FMPODEBlock(4, **options).double().to(device)
    block.theta = layer.theta
    rate = layer.theta.detach().diagonal(dim1=1, dim2=2).sum(1).max() * math.sqrt(layer.frame.num_bands)
    before = dirichlet_energy(x, edge_index)
    assert before <= dirichlet_energy(layer(x, edge_index), edge_index) <= (rate + 1) ** 2 * before
    times = torch.linspace(0, 3, 7, device=device)
    energies = dirichlet_energy(block.trajectory(x, edge_index, times), edge_index)
    assert (energies.diff() > 0).all() and (energies <= (2 * rate * times).exp() * before * (1 + 1e-9)).all()


@banks
@pytest.mark.parametrize("edges", [0, 40])
def test_one_layer_is_stable(bank, edges, device):
    layer = paper_conv(4, bank=bank).to(device)
    x, edge_index, _ = random_graph(device, edges=edges)
    symbol = torch.einsum("rl,rfg->lfg", reference.pass_responses(SPECTRUM, bank), layer.theta.double().cpu())
    bound = 1 + torch.linalg.matrix_norm(symbol.detach(), 2).max()
    noise = torch.randn(200, *x.shape).to(device)
    ratios = (layer(x + noise, edge_index) - layer(x, edge_index)).norm(dim=(1, 2)) / noise.norm(dim=(1, 2))
    assert 1 < ratios.max() <= bound


@pytest.mark.parametrize("mode", ["soft", "hard"])
def test_shrinkage(mode, device):
    layer = perturbed(FrameletShrinkConv(4, 3, bank="linear", mode=mode, threshold=0.2, tol=1e-7)).to(device)
    graph = random_graph(device)
    assert_near(layer(*graph), reference.shrink_conv(layer, *graph), 1e-5)
    plain = FrameletShrinkConv(4, 3, init="identity", mode=mode, threshold=0.0).to(device)
    assert_near(plain(*graph), graph[0] @ plain.weight.T, 1e-4)


@pytest.mark.parametrize("reduce", ["sum", "mean", "energy"])
@pytest.mark.parametrize("crossing", [False, True])
def test_pooling_reads_out_each_graph(reduce, crossing, device):
    x, edge_index, _ = random_graph(device)
    batch = torch.tensor([0, 2, 2] * 4, device=device)
    edge_index = edge_index if crossing else edge_index[:, batch[edge_index[0]] == batch[edge_index[1]]]
    bands = torch.cat(list(reference.band_operators(edge_index, 12) @ x.double()), dim=1)
    members = (batch == torch.arange(4, device=device)[:, None]).double()
    sums = members @ (bands.square() if reduce == "energy" else bands)
    expected = sums / members.sum(1, keepdim=True).clamp(min=1) if reduce == "mean" else sums
    assert_near(framelet_pool(x, edge_index, batch=batch, size=4, reduce=reduce, tol=1e-6), expected, 1e-5)
    assert_near(framelet_pool(x, edge_index, batch=batch, reduce=reduce, tol=1e-6), expected[:3], 1e-5)
    with pytest.raises(ValueError, match="batch holds the index 2"):
        framelet_pool(x, edge_index, batch=batch, size=2, reduce=reduce)


@pytest.mark.parametrize("bank", ["haar", "linear"])
def test_the_denoising_advice_lowers_the_error_of_a_constant(bank):
    edge_index = (torch.rand(2, 4000) ** 3 * 1000).long()  # Very uneven degrees.
    layer = FrameletShrinkConv(1, 1, bank=bank, laplacian="random_walk", init="identity", threshold=0.3)
    torch.nn.init.ones_(layer.weight)
    clean = torch.full((1000, 1), 3.0)
    assert_near(layer(clean, edge_index), clean, 2e-4)
    assert (layer(clean + 0.3 * torch.randn(1000, 1), edge_index) - clean).square().mean().sqrt() < 0.2


def test_everything_can_go_without_self_loops(device):
    x, edge_index, weight = random_graph(device, 20, 25)
    graph, options = (x, edge_index, weight), {"add_self_loops": False, "tol": 1e-6}
    for layer, dense in [
        (FramletConv(4, **options), reference.framelet_conv),
        (FMPODEBlock(4, **options), reference.ode_block),
        (FrameletShrinkConv(4, 4, laplacian="random_walk", **options), reference.shrink_conv),
    ]:
        assert_near(perturbed(layer).to(device)(*graph), dense(layer, *graph), 1e-5)
    bands = reference.band_operators(edge_index, 20, weight, loops=False) @ x.double()
    for exact in (False, True):
        assert_near(Framelets(exact=exact, **options).analyze(*graph), bands, 1e-5)
    for reduce, power in (("sum", 1), ("energy", 2)):
        framelet_pool(*graph, reduce=reduce, tol=1e-6)  # With loops, which the cache must keep apart.
        assert_near(
            framelet_pool(*graph, reduce=reduce, **options), bands.pow(power).sum(1).view(1, -1), 1e-5
        )
