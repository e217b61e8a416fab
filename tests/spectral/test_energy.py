import pytest
import torch

import reference
from fmpgnn import dirichlet_energy
from support import assert_near, random_graph


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("loops", [None, False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_sum_over_edges_equals_the_trace(directed, loops, dtype, device):
    _, edge_index, weight = random_graph(device, 20, 25)
    x = torch.randn(20, 3, dtype=dtype).to(device)
    expected = reference.energy(x, edge_index, weight, directed=directed, self_loops=loops)
    options = {"directed": directed, "add_self_loops": loops}
    assert_near(dirichlet_energy(x, edge_index, weight, **options), expected, 1e-6)
    assert_near(
        dirichlet_energy(x, edge_index, weight, normalize=True, **options), expected / x.norm() ** 2, 1e-6
    )


def test_smooth_signals_keep_their_tiny_energy(device):
    _, edge_index, _ = random_graph(device, 3000, 30_000)
    flat = reference.adjacency(edge_index, 3000).sum(1, keepdim=True).sqrt()
    x = (flat + 1e-3 * torch.randn(3000, 16).to(device)).float().requires_grad_()
    assert_near(dirichlet_energy(x, edge_index), reference.energy(x, edge_index), 1e-3)
    assert 0 <= dirichlet_energy(flat.float(), edge_index, normalize=True) < 1e-13


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_one_value_for_each_graph(directed, normalize, device):
    (a, a_edges, _), (b, b_edges, _) = random_graph(device, 5, 8), random_graph(device, 7, 20)
    batch = torch.tensor([0] * 5 + [1] * 7 + [2], device=device)
    x, edge_index = torch.cat([a, b, 0 * a[:1]]), torch.cat([a_edges, b_edges + 5], dim=1)
    options = {"directed": directed, "normalize": normalize}
    alone = [
        dirichlet_energy(a, a_edges, **options),
        dirichlet_energy(b, b_edges, **options),
        a.new_zeros(()),
    ]
    assert_near(dirichlet_energy(x, edge_index, batch=batch, **options), torch.stack(alone), 1e-6)
    assert dirichlet_energy(x.expand(4, -1, -1), edge_index, batch=batch, **options).shape == (4, 3)


@pytest.mark.parametrize("scale", [1e-36, 1e-25, 3.4e17, 1e25, 1e37])
def test_the_normalised_energy_has_no_scale(scale, device):
    x, edge_index, _ = random_graph(device)
    expected = dirichlet_energy(x, edge_index, normalize=True)
    assert_near(dirichlet_energy(x * scale, edge_index, normalize=True), expected, 1e-6)
    pair = (torch.cat([x, x * scale]), torch.cat([edge_index, edge_index + 12], 1))
    batch = torch.arange(24, device=device) // 12
    assert_near(dirichlet_energy(*pair, normalize=True, batch=batch), expected.expand(2), 1e-6)


def test_equal_rows_have_no_combinatorial_energy(device):
    x, edge_index, weight = random_graph(device)
    x = x[:1].expand(12, -1)
    assert dirichlet_energy(x, edge_index, weight, normalize=True) > 0.01
    assert dirichlet_energy(x, edge_index, weight, normalize=True, laplacian="combinatorial") < 1e-12
