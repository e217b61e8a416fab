import pytest
import torch

import reference
from fmpgnn import FLodeConv, FMPODEBlock, FramletConv
from fmpgnn.experiments import load_dataset
from support import assert_near, assert_same_function, perturbed


@pytest.mark.parametrize("dataset", ["texas", "cornell"])
@pytest.mark.parametrize(
    ("build", "dense"),
    [
        (lambda: FramletConv(3, act="tanh"), reference.framelet_conv),
        (lambda: FMPODEBlock(3, time=4.0, mixing="full"), reference.ode_block),
        (lambda: FLodeConv(3, steps=3, alpha=0.3), reference.flode_conv),
    ],
    ids=["conv", "ode", "flode"],
)
def test_layers_on_web_graphs(dataset, build, dense, data_root, device):
    data = load_dataset(dataset, data_root).to(device)
    layer, x = perturbed(build(), 0.05).to(device), torch.randn(data.num_nodes, 3).to(device).requires_grad_()
    inputs = [x, *layer.parameters()]
    assert_same_function(layer(x, data.edge_index), dense(layer, x, data.edge_index), inputs, 1e-4)


def test_the_null_space_of_chameleon_is_cut(data_root):
    data = load_dataset("chameleon", data_root)
    layer, x = FLodeConv(32, steps=2, alpha=0.25, flow="target_to_source"), torch.randn(data.num_nodes, 32)
    with torch.no_grad():
        assert_near(layer(x, data.edge_index), reference.flode_conv(layer, x, data.edge_index), 1e-4)
