"""What the layers and models do when they are given nothing but their widths."""

import pytest
import torch
import torch.nn.functional as F

import reference
from fmpgnn import FLodeConv, FMPODEBlock, FrameletShrinkConv, FramletConv
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.training.networks import build_model
from fmpgnn.models import DeepFLode, DeepFMP, DeepWave, FLode, FMPmlp, FMPode
from support import BANKS, assert_near, assert_same_function, perturbed, random_graph, two_blocks

SPECTRUM = torch.linspace(0, 2, 101, dtype=torch.float64)
MODELS = {"fmp-mlp": FMPmlp, "fmp-ode": FMPode, "flode": FLode}


@pytest.mark.parametrize("bank", BANKS)
@pytest.mark.parametrize("width", [2, 4, 7])
@pytest.mark.parametrize("act", [None, "tanh"])
@pytest.mark.parametrize("tol", [1e-4, 1e-6])
def test_gated_mixing_is_within_tol_of_the_dense_formula(bank, width, act, tol, device):
    layer = perturbed(FramletConv(4, width, bank=bank, act=act, tol=tol), 0.1).double().to(device)
    x, edge_index, weight = random_graph(device, 30, 70, dtype=torch.float64)
    expected = reference.framelet_conv(layer, x.requires_grad_(), edge_index, weight)
    out = layer(x, edge_index, weight)
    assert_same_function(out, expected, [x, *layer.parameters()], tol, floor=10)


def test_a_gated_layer_is_the_papers_layer_in_other_coordinates():
    gated, full = perturbed(FramletConv(4, tol=1e-7)), FramletConv(4, mixing="full", act=None, tol=1e-7)
    full.load_state_dict({"theta": reference.full_theta(gated), "bias": gated.bias})
    graph = random_graph("cpu")
    assert_near(gated(*graph), full(*graph), 1e-5)
    assert_near(gated.response(SPECTRUM), full.response(SPECTRUM), 1e-6)
    assert isinstance(gated.theta, torch.nn.Parameter) and gated.theta.shape == full.theta.shape


def test_each_path_is_near_its_power_of_the_adjacency_matrix():
    below = SPECTRUM[SPECTRUM < 1.5]
    powers = torch.stack([(1 - below) ** hops for hops in range(3)])
    assert (FramletConv(4).frame.paths(below) - powers).abs().max() < 0.15


def test_a_gated_heat_start_is_the_same_filter():
    gated, full = (FramletConv(4, mixing=mixing, init="heat", tol=1e-4) for mixing in ("gated", "full"))
    assert_near(gated.response(SPECTRUM), full.response(SPECTRUM), 1e-5)


@pytest.mark.parametrize("logit", [-20.0, 20.0])
def test_gates_far_from_their_start_stay_finite(logit):
    layer = FramletConv(4)
    layer.raw_gates.data[0] = logit
    assert layer.gates.isfinite().all()
    assert torch.autograd.grad(layer.gates.sum(), layer.raw_gates)[0].isfinite().all()


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [FramletConv(16) for _ in range(64)],
        lambda: [FMPODEBlock(16) for _ in range(64)],
        lambda: [FLodeConv(16) for _ in range(64)],
        lambda: [FLodeConv(16, steps=64)],
        lambda: list(FMPmlp(16, 16, 2, num_layers=64).layers),
    ],
    ids=["conv", "ode", "flode", "flode steps", "FMPmlp"],
)
@pytest.mark.parametrize("between", [torch.nn.Identity(), torch.relu], ids=["linear", "relu"])
def test_64_untrained_layers_neither_grow_nor_vanish(stack, between):
    edge_index = two_blocks("cpu")
    edge_index, x = torch.cat([edge_index, edge_index.flip(0)], 1), torch.rand(40, 16)
    out = x
    for layer in stack():
        out = between(layer(out, edge_index))
    assert 0.1 < out.norm() / x.norm() < 10


@pytest.mark.parametrize("kind", [FMPmlp, FMPode, DeepFMP, DeepFLode, DeepWave])
def test_a_model_of_64_layers_has_ordinary_outputs_and_trains(kind):
    edge_index, labels = two_blocks("cpu"), torch.arange(40) % 2
    x, model = torch.randn(40, 8) + labels.unsqueeze(1), kind(8, 16, 2, num_layers=64)
    assert 0.01 < model.eval()(x, edge_index).std() < 10
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.01)
    for _ in range(20):
        optimizer.zero_grad()
        F.cross_entropy(model(x, edge_index), labels).backward()
        optimizer.step()
    assert (model.eval()(x, edge_index).argmax(1) == labels).float().mean() >= 0.9


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=5e-4),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=5e-4),
        lambda parameters: torch.optim.Adam(parameters, lr=0.3, weight_decay=5e-4),
    ],
    ids=["SGD 0.01", "SGD 0.1", "Adam 0.3"],
)
def test_large_steps_do_not_shut_out_neighbours_that_are_alike(optimizer):
    labels, edge_index = torch.arange(600) % 3, torch.randint(200, (2, 2400)) * 3 + torch.arange(2400) % 3
    # The features alone give about 60 %.
    x = torch.randn(600, 16) + F.one_hot(labels, 16)
    first, second = FramletConv(16, 32), FramletConv(32, 3)
    optimizer = optimizer([*first.parameters(), *second.parameters()])
    for _ in range(100):
        optimizer.zero_grad()
        out = second(first(x, edge_index).relu(), edge_index)
        F.cross_entropy(out[:150], labels[:150]).backward()
        optimizer.step()
    assert (out.argmax(1) == labels)[150:].float().mean() > 0.85


def test_a_layer_of_equal_widths_starts_by_smoothing():
    gains = 1 + FramletConv(64).response(torch.tensor([0.0, 1.0])).diagonal(dim1=1, dim2=2).mean(1)
    assert_near(gains, torch.tensor([1.0, 0.5]), 0.05)


@pytest.mark.parametrize("bank", BANKS)
def test_the_default_layer_is_the_main_terms_of_its_series(bank, device):
    layer = perturbed(FramletConv(4, 3, bank=bank), 0.1).double().to(device)
    x, edge_index, weight = random_graph(device, 30, 70, dtype=torch.float64)
    expected = reference.framelet_conv(layer, x.requires_grad_(), edge_index, weight)
    assert_same_function(layer(x, edge_index, weight), expected, [x, *layer.parameters()], 1e-5, floor=1)
    assert layer.order < FramletConv(4, 3, bank=bank, tol=1e-4).order

    eigenvalues, vectors = torch.linalg.eigh(reference.laplacian(edge_index, 30, weight))
    filtered = vectors @ torch.einsum("ni,nio->no", vectors.T @ x, layer.response(eigenvalues))
    assert_near(filtered + layer.bias, expected, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_python_and_the_command_line_build_the_same_model(name):
    settings = make_settings(name)
    graph, outputs = random_graph("cpu"), []
    for build in (lambda: MODELS[name](4, settings.hidden_channels, 3), lambda: build_model(settings, 4, 3)):
        torch.manual_seed(0)
        outputs.append(build()(*graph))  # In training, so that the dropouts must agree as well.
    assert torch.equal(*outputs)


@pytest.mark.parametrize("model", MODELS.values())
def test_models_fit_signed_targets(model):
    x, edge_index = torch.randn(60, 4), torch.randint(60, (2, 120))
    target, network = x[:, :1] - 1, model(4, 16, 1).eval()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    for _ in range(150):
        optimizer.zero_grad()
        loss = F.mse_loss(network(x, edge_index), target)
        loss.backward()
        optimizer.step()
    assert loss < 0.1 * target.var()


@pytest.mark.parametrize(
    "build",
    [
        lambda: FramletConv(9, 3),
        lambda: FramletConv(9, 3, act="tanh"),
        lambda: FramletConv(9, 3, mixing="full"),
        lambda: FramletConv(9),
        lambda: FrameletShrinkConv(9, 3),
    ],
    ids=["gated", "skip", "full", "square", "shrink"],
)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_features_give_what_dense_ones_do(build, layout, device):
    x, *graph = random_graph(device, channels=9)
    layer, x = perturbed(build()).to(device), x.relu()
    sparse = x.to_sparse(layout=layout)
    assert_same_function(layer(sparse, *graph), layer(x, *graph), list(layer.parameters()), 1e-5)
