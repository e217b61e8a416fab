"""What is particular to the waves. The conformance suite has the rest."""

import pytest
import torch
import torch.nn.functional as F

import reference
from fmpgnn import WaveConv, prepare
from fmpgnn.experiments import load_dataset, load_model, plots
from fmpgnn.experiments.cli import main
from fmpgnn.models import DeepWave
from support import assert_near, assert_same_function, perturbed, random_graph, saved_bytes


def path(size):
    return torch.stack([torch.arange(size - 1), torch.arange(1, size)])


def bare(channels, **options):
    """The waves alone."""
    layer = WaveConv(channels, root_weight=False, bias=False, **options)
    torch.nn.init.eye_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("hops", "tol", "dtype"),
    [
        (1, 1e-2, torch.float32),
        (5, 1e-4, torch.float32),
        (32, 1e-4, torch.float32),
        (32, 1e-9, torch.float64),
        (200, 1e-4, torch.float64),
    ],
)
@torch.no_grad()
def test_no_parameter_takes_a_gain_past_tol(hops, tol, dtype):
    raw = torch.tensor([-torch.inf, -1e4, -3, 0, 3, 8, 1e4, torch.inf])
    layer = bare(64, hops=hops, tol=tol, add_self_loops=False).to(dtype)
    layer.raw_times[:], layer.raw_dampings[:] = torch.cartesian_prod(raw, raw).T
    # A path without loops has eigenvalues all over [0, 2], the ends included.
    eigenvalues, vectors = torch.linalg.eigh(reference.laplacian(path(60), 60, self_loops=False))
    eigenvalues, signals = eigenvalues.clamp(min=0).unsqueeze(1), vectors.T.unsqueeze(2).expand(-1, -1, 64)
    times, dampings = layer.times.double(), layer.dampings.double()
    gains = torch.cos(times * torch.sqrt(2 * eigenvalues)) * torch.exp(-dampings * eigenvalues)
    out = layer(signals.to(dtype), path(60))
    assert (out - gains.unsqueeze(1) * signals).norm(dim=1).max() <= tol
    assert out.norm(dim=1).max() <= 1 + tol
    assert_near(layer.response(eigenvalues.squeeze(1)), gains, 1e-12)


def test_the_times_start_apart_and_weight_decay_keeps_them_so():
    layer = WaveConv(64)
    times = layer.times.detach()
    assert 0.4 < times[0] < 0.5 and 20 < times[-1] < 21.5
    assert_near(times.log().diff(), times.log().diff().mean().expand(63), 1e-4)
    assert not layer.raw_times.any()
    layer.raw_times.data.fill_(torch.inf)
    assert 22 < layer.times.min() <= layer.times.max() < 23


@torch.no_grad()
def test_a_wave_travels_as_many_hops_as_its_time():
    layer, impulse = bare(8, add_self_loops=False), torch.zeros(101, 8)
    impulse[50] = 1
    peaks = layer(impulse, path(101))[50:].argmax(0)
    assert peaks[-1] > 15 and (peaks - layer.times).abs().max() < 1.5


@pytest.mark.parametrize("out_channels", [3, 4, 6])
def test_the_default_order_with_edge_features_matches_the_formula(out_channels, device):
    layer = perturbed(WaveConv(4, out_channels, edge_dim=2, tol=1e-6)).to(device, torch.float64)
    x, edge_index, weight = random_graph(device, dtype=torch.float64)
    edge_attr = torch.randn(40, 2, dtype=torch.float64).to(device)
    inputs = [*(tensor.requires_grad_() for tensor in (x, weight, edge_attr)), *layer.parameters()]
    expected = reference.wave_conv(layer, x, edge_index, weight, edge_attr)
    assert_same_function(layer(x, edge_index, weight, edge_attr), expected, inputs, 1e-5, floor=1.0)
    assert layer.times.shape == (min(4, out_channels),)


@pytest.mark.parametrize("learns_weights", [False, True])
def test_the_backward_pass_keeps_no_signal_for_each_hop(learns_weights, device):
    x, edge_index, weight = random_graph(device, 20_000, 40_000, 16)
    graph = prepare(edge_index, weight)

    def kept(hops):
        layer = WaveConv(16, hops=hops).to(device)
        learned = weight.requires_grad_() if learns_weights else None
        return saved_bytes(lambda: layer(x.requires_grad_(), graph, learned))

    assert kept(64) - kept(4) < 0.1 * x.nbytes
    assert learns_weights or kept(64) < 2.1 * x.nbytes


def test_it_trains_as_well_under_sgd_and_large_steps_as_under_adam():
    data = load_dataset("demo")
    train, val = data.train_mask[:, 0], data.val_mask[:, 0]

    def best_accuracy(optimiser, **options):
        torch.manual_seed(0)
        first, second = WaveConv(data.num_features, 32), WaveConv(32, int(data.y.max()) + 1)
        optimizer, best = optimiser([*first.parameters(), *second.parameters()], **options), 0.0
        for _ in range(60):
            logits = second(first(data.x, data.edge_index).relu(), data.edge_index)
            best = max(best, float((logits.argmax(1) == data.y)[val].float().mean()))
            optimizer.zero_grad()
            F.cross_entropy(logits[train], data.y[train]).backward()
            optimizer.step()
        return best

    usual = best_accuracy(torch.optim.Adam, lr=0.01)
    assert usual > 0.7  # Chance is 0.25.
    assert best_accuracy(torch.optim.SGD, lr=0.1, momentum=0.9) > usual - 0.05
    assert best_accuracy(torch.optim.Adam, lr=0.3) > usual - 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hops": 0}, "hops must be an integer of at least 1"),
        ({"hops": 2.5}, "hops must be an integer"),
        ({"hops": 10**7}, "hops=10000000 is over the limit of 512"),
        ({"tol": 0}, "tol must be"),
        ({"tol": float("nan")}, "tol must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        WaveConv(4, **options)


@pytest.mark.parametrize("skip", [False, True])
def test_deep_wave_on_whole_graphs_matches_the_formula(skip):
    options = {"num_layers": 4, "skip": skip, "act": "tanh", "pool": "sum", "edge_dim": 2, "tol": 1e-8}
    model = perturbed(DeepWave(4, 6, 3, **options)).double().eval()
    x, edge_attr = torch.randn(12, 4, dtype=torch.float64), torch.randn(10, 2, dtype=torch.float64)
    edge_index = torch.cat([path(7), path(5) + 7], 1)
    state = model.encoder.linear(x)
    for layer in model.layers:
        assert (layer.root is None) == skip
        change = reference.wave_conv(layer, state, edge_index, None, edge_attr).tanh()
        state = state + change / 2 if skip else change
    expected = model.decoder(torch.stack([state[:7].sum(0), state[7:].sum(0)]))
    out = model(x, edge_index, edge_attr=edge_attr, batch=(torch.arange(12) >= 7).long())
    assert_same_function(out, expected, list(model.parameters()), 1e-6, floor=1.0)


def test_the_command_line_trains_and_draws_waves(tmp_path):
    saved, picture = tmp_path / "model.pt", tmp_path / "waves.png"
    command = "train --model deep-wave --dataset demo --hops 12 --hidden_channels 8 --runs 1 --num_epochs 3"
    main([*command.split(), "--save", str(saved)])
    main(["plot", str(saved), "--output", str(picture)])
    model = load_model(saved).model
    assert [layer.hops for layer in model.layers] == [12, 12] and picture.read_bytes().startswith(b"\x89PNG")

    layer = perturbed(model.layers[0], 2.0)
    drawn = plots.frequency_response(layer).axes[0].collections[0].get_array()
    expected = layer.response(torch.linspace(0, 2, drawn.shape[1]))[:, layer.times.argsort()].T
    assert_near(torch.tensor(drawn.data), expected, 1e-5)


@pytest.mark.parametrize("flags", ["--model deep-wave --order 3", "--model deep-fmp --hops 8"])
def test_flags_of_other_models_are_refused(flags):
    with pytest.raises(SystemExit, match="does not apply to model"):
        main(["train", "--dataset", "demo", *flags.split()])
