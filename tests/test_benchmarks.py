"""The benchmarks compare like with like. Nothing here is timed."""

import pytest
import torch

import epochs
import graphs
from features import FEATURES
from fmpgnn.spectral.solvers import ADAPTIVE_METHODS
from matrix import METHODS
from support import assert_near, assert_same_function

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize("name", [*FEATURES, *METHODS])
def test_each_alternative_computes_the_same_thing(name):
    data = graphs.small_graphs(count=3, size=9) if "pool" in name or "SVD" in name else graphs.grid(4, 6)
    case = (FEATURES | METHODS)[name](data, 8)
    # Eight steps of rk4 are less accurate than the closed form, and adaptive methods choose their own steps.
    tol = 1e-2 if "FMPODEBlock" in name or name.split()[0] in ADAPTIVE_METHODS else 2e-4
    inputs = [case.x.requires_grad_(), *case.parameters]
    rivals = [other for other in case.alternatives if other.equivalent]
    assert rivals
    for other in rivals:
        expected = case.ours(case.x, data.edge_index)
        if other.trains:
            assert_same_function(other.set_up()(case.x), expected, inputs, tol)
        else:
            assert_near(other.set_up()(case.x.detach()), expected, tol)


@pytest.mark.parametrize("name", epochs.MODELS)
@pytest.mark.parametrize("sparse", [False, True])
def test_each_plain_network_is_our_model(name, sparse):
    (build, plain), data = epochs.MODELS[name], graphs.grid(4, 6)
    data.x = torch.randn(24, 5).to_sparse() if sparse else torch.randn(24, 5)
    model = build(5, 8, 3).eval()
    assert_near(plain(model, data)(), model(data.x, data.edge_index), 1e-3)
