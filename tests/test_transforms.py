import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Data, HeteroData

import reference
from fmpgnn.transforms import AddFramelets
from support import assert_near, random_graph


@pytest.mark.parametrize("frame", [{}, {"bank": "linear", "levels": 2, "dilation": 0.0}])
def test_the_bands_lie_side_by_side(frame, device):
    x, edge_index, weight = random_graph(device, channels=70)
    data = Data(x, edge_index, edge_weight=weight, y=torch.arange(12))
    bands = (
        reference.band_operators(edge_index, 12, weight, **frame or {"levels": 6, "dilation": -5})
        @ x.double()
    )
    out = AddFramelets(**frame)(data)
    assert_near(out.x, torch.cat([2 * bands[0], *bands[1:]], 1), 2e-4)
    assert data.x is x and out.y is data.y


def test_sparse_forms_and_other_transforms():
    data = Data(*random_graph("cpu")[:2]).coalesce()
    expected = AddFramelets()(data).x
    assert_near(AddFramelets()(Data(data.x.to_sparse(), data.edge_index)).x, expected, 1e-6)
    assert_near(
        T.Compose([T.ToSparseTensor(layout=torch.sparse_csr), AddFramelets()])(data).x, expected, 1e-6
    )
    assert repr(AddFramelets()) != repr(AddFramelets(low_gain=1.0))


def test_bad_input():
    with pytest.raises(TypeError, match="data.x must be a tensor"):
        AddFramelets()(Data(edge_index=torch.zeros(2, 1).long()))
    with pytest.raises(TypeError, match="HeteroData"):
        AddFramelets()(HeteroData())
