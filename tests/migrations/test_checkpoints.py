"""A state dict loads as itself, whatever was done to its keys and however it was stored."""

import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.nn.utils import prune
from torch_geometric.nn import to_hetero

import fmpgnn
from fmpgnn import FramletConv, models

STORED = Path(__file__).parent / "stored"
GRAPH = torch.load(STORED / "format-1/state-dicts.pt")
TRAINED = {n: torch.load(STORED / f"format-{n}/trained.pt", weights_only=False) for n in (2, 3)}

pytestmark = pytest.mark.filterwarnings("error:this state dict has the defaults")
trained = pytest.mark.parametrize(("version", "line"), [(n, line) for n in TRAINED for line in TRAINED[n]])


def build(line):
    return eval(line, vars(fmpgnn) | vars(models)).eval()


def assert_predicts(module, version, line):
    out = module(GRAPH["x"], GRAPH["edge_index"])
    torch.testing.assert_close(out, TRAINED[version][line]["output"], atol=1e-5, rtol=1e-5)


def stripped_in_place(state_dict):
    wrapped = type(state_dict)({f"module.{key}": value for key, value in state_dict.items()})
    notes = {f"module.{name}".rstrip("."): note for name, note in state_dict._metadata.items()}
    wrapped._metadata = {"": {"version": 1}} | notes
    for key in list(wrapped):
        wrapped[key.removeprefix("module.")] = wrapped.pop(key)
    return wrapped


def stripped_by_torch(state_dict):
    wrapped = {f"module.{key}": value for key, value in state_dict.items()}
    consume_prefix_in_state_dict_if_present(wrapped, "module.")
    return wrapped


def through_safetensors(state_dict):
    return safetensors.torch.load(safetensors.torch.save(dict(state_dict)))


def averaged(state_dict):
    return {key: (value + value) / 2 for key, value in state_dict.items()}


@trained
@pytest.mark.parametrize(
    "handle", [copy.deepcopy, dict, stripped_in_place, stripped_by_torch, through_safetensors, averaged]
)
def test_a_trained_state_dict_loads_as_itself_and_is_stored_again(version, line, handle):
    module, again = build(line), build(line)
    module.load_state_dict(handle(TRAINED[version][line]["state_dict"]))
    assert_predicts(module, version, line)
    again.load_state_dict(handle(module.state_dict()))
    assert_predicts(again, version, line)


@trained
def test_a_trained_module_unpickles_and_trains_on(version, line):
    file = io.BytesIO()
    torch.save(TRAINED[version][line]["module"], file)
    module, rebuilt = torch.load(io.BytesIO(file.getvalue()), weights_only=False), build(line)
    assert_predicts(module, version, line)
    rebuilt.load_state_dict(module.state_dict())
    assert_predicts(rebuilt, version, line)
    module(GRAPH["x"], GRAPH["edge_index"]).abs().sum().backward()
    assert all(p.grad.isfinite().all() for p in module.parameters() if p.requires_grad)


@pytest.mark.parametrize("line", TRAINED[2])
def test_one_module_takes_each_format_in_turn(line):
    module = build(line)
    for version in (2, 3, 2):
        module.load_state_dict(TRAINED[version][line]["state_dict"])
        assert_predicts(module, version, line)


def test_an_optimiser_made_before_loading_trains_the_gates():
    line, layer = "FramletConv(4, 3)", FramletConv(4, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    layer.load_state_dict(TRAINED[2][line]["state_dict"])
    before = layer.gates.detach()
    layer(GRAPH["x"], GRAPH["edge_index"]).square().sum().backward()
    optimizer.step()
    assert (layer.gates != before).all()


def test_a_pruned_layer_of_format_2_loads():
    line = "FramletConv(4, 3, tol=1e-3)"
    layer, state_dict = build(line), copy.deepcopy(TRAINED[2][line]["state_dict"])
    prune.identity(layer, "theta")
    state_dict["theta_orig"] = state_dict.pop("theta")
    state_dict["theta_mask"] = torch.ones(3, 4, 3)
    layer.load_state_dict(state_dict)
    assert_predicts(layer, 2, line)


@pytest.mark.parametrize("version", TRAINED)
def test_a_deep_model_under_to_hetero_keeps_the_scale_of_its_blocks(version):
    line, relation = "DeepFMP(-1, 6, 3, num_layers=5)", ("user", "knows", "user")
    hetero = to_hetero(build(line), (["user"], [relation])).eval()
    state_dict = {}
    for key, value in TRAINED[version][line]["state_dict"].items():
        if key.startswith("layers."):
            _, index, name = key.split(".")
            state_dict[f"layers.{index}.user__knows__user.{name}"] = value
        elif "." in key:
            state_dict[key.replace(".", ".user.", 1)] = value
    hetero.load_state_dict(state_dict)
    assert_predicts(lambda x, edges: hetero({"user": x}, {relation: edges})["user"], version, line)


def test_loading_only_the_decoder_leaves_the_blocks_alone():
    model = models.DeepFMP(4, 6, 3, num_layers=8)
    model.load_state_dict({"decoder.bias": torch.zeros(3)}, strict=False)
    assert model.scale.factor == 0.25


def test_a_state_dict_from_a_later_release_is_refused():
    layer = FramletConv(4)
    with pytest.raises(ValueError, match="format 4, from a newer fmpgnn"):
        layer.load_state_dict(layer.state_dict() | {"fmpgnn_format": torch.tensor(4)})
