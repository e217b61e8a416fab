"""The deep models, the degree exponent, and the training that goes with them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, to_hetero

import reference
from fmpgnn import FLodeConv, fractional_laplacian, prepare
from fmpgnn.experiments import load_dataset, train
from fmpgnn.experiments.settings import MODELS, make_settings
from fmpgnn.experiments.training import loop
from fmpgnn.experiments.training.networks import build_model
from fmpgnn.experiments.training.objectives import Objective
from fmpgnn.experiments.training.selection import Selection
from fmpgnn.experiments.training.task import make_task
from fmpgnn.models import DeepFLode, DeepFMP, DeepWave, FLode, FMPmlp, FMPode
from fmpgnn.models.encoder import Encoder
from support import assert_near, assert_same_function, perturbed, random_graph, star

NORMS = {
    None: lambda h, norm: h,
    "batch_norm": lambda h, norm: (
        (h - h.mean(0)) / (h.var(0, correction=0) + 1e-5).sqrt() * norm.weight + norm.bias
    ),
    "layer_norm": lambda h, norm: F.layer_norm(h, h.shape[1:], norm.weight, norm.bias),
    "unit_norm": lambda h, norm: F.normalize(h),
}


@pytest.mark.parametrize("kind", [DeepFMP, DeepFLode])
@pytest.mark.parametrize(
    ("norm", "skip", "act_first", "jk"),
    [
        (None, True, False, None),
        ("batch_norm", True, False, "max"),
        ("layer_norm", False, False, "last"),
        ("unit_norm", False, True, "cat"),
    ],
)
def test_against_the_formula(kind, norm, skip, act_first, jk, device):
    options = {"norm": norm, "skip": skip, "act_first": act_first, "jk": jk, "input_dropout": 0, "dropout": 0}
    options |= {"tol": 1e-9} if kind is DeepFMP else {}
    model = perturbed(kind(4, 6, 3, num_layers=3, act="tanh", **options)).to(device, torch.float64)
    x, edge_index, weight = random_graph(device, dtype=torch.float64)
    state, states = model.encoder.linear(x), []
    for index, layer in enumerate(model.layers):
        h = (reference.framelet_conv if kind is DeepFMP else reference.flode_conv)(
            layer, state, edge_index, weight
        )
        if kind is DeepFLode:
            h = model.linears[index](torch.cat([h, state], 1) if skip else h)
        own = model.norms[index] if norm else None
        h = NORMS[norm](h.tanh(), own) if act_first else NORMS[norm](h, own).tanh()
        scale = 2 / 3 if kind is DeepFMP and norm is None else 1
        states.append(state := state + scale * h if skip else h)
    expected = model.decoder({"cat": torch.cat(states, 1), "max": torch.stack(states).amax(0)}.get(jk, state))
    assert_same_function(model(x, edge_index, weight), expected, list(model.parameters()), 1e-5, floor=1.0)


@pytest.mark.parametrize(
    ("name", "kind"), [("deep-fmp", DeepFMP), ("deep-flode", DeepFLode), ("deep-wave", DeepWave)]
)
def test_the_command_line_has_the_models_defaults(name, kind):
    own, built, inputs = (
        kind(4, 64, 3).eval(),
        build_model(make_settings(name), 4, 3).eval(),
        random_graph("cpu"),
    )
    built.load_state_dict(own.state_dict())
    assert torch.equal(own(*inputs), built(*inputs))


def test_the_deep_gcn_is_a_gcn():
    model, (x, edge_index, _) = build_model(make_settings("deep-gcn"), 4, 3), random_graph("cpu")
    edge_index, conv = torch.cat([edge_index, edge_index.flip(0)], 1).unique(dim=1), GCNConv(4, 4)
    assert_near(
        model.layers[0](conv.lin(x), prepare(edge_index, num_nodes=12), None), conv(x, edge_index), 1e-6
    )


@pytest.mark.parametrize("kind", [FMPmlp, FMPode, FLode, DeepFMP, DeepFLode, DeepWave])
def test_to_hetero(kind):
    relations = [("user", "likes", "user"), ("user", "knows", "user"), ("shop", "near", "shop")]
    model = kind(-1, 6, 3, **{"norm": "batch_norm"} if kind is DeepFMP else {})
    hetero = to_hetero(model, (["user", "shop"], relations))
    features = {"user": torch.randn(12, 4), "shop": torch.randn(12, 7)}
    edges = {relation: random_graph("cpu")[1] for relation in relations}
    sum(out.sum() for out in hetero(features, edges).values()).backward()
    assert all(parameter.grad is not None for parameter in hetero.parameters())
    assert not torch.equal(hetero(features, edges)["shop"], hetero(features, edges)["shop"])

    # A type with one relation is the model itself.
    state = {
        key.replace(".shop__near__shop.", ".").replace(".shop.", "."): v
        for key, v in hetero.state_dict().items()
    }
    model.load_state_dict({key: state.get(key, own) for key, own in model.state_dict().items()})
    assert_near(
        hetero.eval()(features, edges)["shop"], model.eval()(features["shop"], edges[relations[2]]), 1e-6
    )


@pytest.mark.parametrize("exponent", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_powers_under_a_degree_exponent(exponent, scale):
    x, edge_index, weight = random_graph("cpu", 150, 900, dtype=torch.float64)
    edge_index = torch.cat([edge_index % 100, 100 + star(49)], 1)
    weight = scale * torch.cat([weight, weight[:49]])
    s = reference.normalized(edge_index, 150, weight, exponent, symmetric=False, self_loops=False)
    unit = torch.linalg.matrix_norm(s, 2)
    if exponent < 1 or scale == 1:  # Otherwise singular values fall below the stated 1e-6.
        expected = reference.fractional_power(s / unit, 0.7) * unit**0.7
        assert_near(fractional_laplacian(edge_index, 0.7, weight, degree_exponent=exponent), expected, 1e-6)

    options = {"steps": 1, "equation": "heat", "residual": False, "solver": "polynomial", "order": 63}
    for alpha, tol in ((1.0, 1e-12), (1.5, 1e-3), (3.0, 1e-12)):
        layer = FLodeConv(4, alpha=alpha, degree_exponent=exponent, **options).double()
        expected = reference.fractional_power(s / unit, layer.alpha) * unit**layer.alpha @ x
        assert_near(layer(x, edge_index, weight), expected, tol)
        slopes = [
            torch.autograd.grad(out.square().sum(), layer.alpha)[0]
            for out in (layer(x, edge_index, weight), expected)
        ]
        assert_near(*slopes, 1e-2)


def test_the_polynomial_refuses_a_shift_beside_a_degree_exponent():
    with pytest.raises(ValueError, match="solver='svd'"):
        FLodeConv(4, solver="polynomial", degree_exponent=0.25, shift=0.1)(*random_graph("cpu"))


@pytest.mark.parametrize("layout", [torch.Tensor.to_dense, torch.Tensor.to_sparse])
def test_node_dropout_drops_whole_rows_of_the_input_in_each_sample(layout):
    encoder, x = Encoder(5, 3, 0.0, 0.25), torch.randn(2000, 5)
    encoder.samples = 3
    out = encoder(layout(x))
    is_dropped = (out - encoder.linear.bias).abs().amax(-1) < 1e-6
    assert_near(out, encoder.linear(x * ~is_dropped.unsqueeze(-1) / 0.75), 1e-6)
    assert is_dropped.float().mean() == pytest.approx(0.25, abs=0.02) and not torch.equal(*is_dropped[:2])
    assert_near(encoder.eval()(layout(x)), encoder.linear(x), 1e-6)


def test_consistency_pulls_samples_to_their_sharpened_mean():
    outputs = torch.randn(4, 9, 3, dtype=torch.float64, requires_grad=True)
    powers = outputs.detach().softmax(-1).mean(0) ** (1 / 0.3)
    expected = (outputs.softmax(-1) - powers / powers.sum(1, keepdim=True)).square().sum(-1).mean()
    assert_same_function(
        Objective("classification").inconsistency(outputs, None, 0.3), expected, [outputs], 1e-12
    )


@pytest.mark.parametrize(("select", "winner"), [("score", 0), ("loss", 1)])
def test_selection(select, winner):
    selection = Selection(
        torch.tensor([0, 0, 0]), Objective("classification"), make_settings(select=select), False
    )
    unsure, sure = torch.tensor([[0.1, 0]] * 3), torch.tensor([[9.0, 0], [9, 0], [-0.1, 0]])
    assert [selection.improves(outputs) for outputs in (unsure, sure)] == [True, bool(winner)]
    assert selection.score == pytest.approx([100, 200 / 3][winner])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_every_addition_is_open_to_every_model(model, task, device):
    y = {
        "classification": torch.arange(30) % 3,
        "multilabel": torch.randint(2, (30, 2)),
        "regression": torch.rand(30),
    }
    additions = {"node_dropout": 0.5, "samples": 3, "consistency": 1.0, "temperature": 0.2, "select": "loss"}
    additions |= {"norm": "batch_norm"} if model.startswith("deep-") else {}
    additions |= {"bidirectional": True} if model == "deep-gcn" else {}
    settings = make_settings(model, task=task, num_epochs=3, hidden_channels=8, **additions)
    problem = make_task(Data(*random_graph("cpu", 30)[:2], y=y[task]), settings, device)
    fitted = loop.fit(problem, settings, 0, progress=False)
    assert_near(fitted.model(problem.x, problem.graph), fitted.outputs, 1e-5)
    assert fitted.model.train()(problem.x, problem.graph).shape == fitted.outputs.shape


def test_samples_are_one_call(monkeypatch):
    shapes, forward = [], DeepFMP.forward
    monkeypatch.setattr(DeepFMP, "forward", lambda *args: shapes.append((out := forward(*args)).shape) or out)
    train(
        load_dataset("demo"),
        model="deep-fmp",
        samples=4,
        consistency=1.0,
        runs=1,
        num_epochs=1,
        progress=False,
    )
    assert shapes == [(4, 1200, 4), (1200, 4)] * 2


@pytest.mark.parametrize("nodes", [6, 12])
def test_sync_batch_norm_takes_leading_axes(nodes):
    """With six nodes, they would pass for the six channels."""
    model = perturbed(DeepFMP(4, 6, 3, norm="batch_norm", input_dropout=0, dropout=0))
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    inputs = torch.randn(2, nodes, 4), random_graph("cpu", nodes)[1]
    for training in (True, False):
        assert_near(synced.train(training)(*inputs), model.train(training)(*inputs), 1e-6)
