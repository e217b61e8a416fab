"""The same computations without fmpgnn, each as fast as plain torch and PyG allow."""

import torch
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fmpgnn import FramletConv


def normalized_csr(edge_index, num_nodes):
    edges, weight = gcn_norm(edge_index, num_nodes=num_nodes)
    return torch.sparse_coo_tensor(edges, weight, (num_nodes, num_nodes)).coalesce().to_sparse_csr()


def chebyshev_basis(matrix, x, order):
    basis = [x, torch.sparse.mm(matrix, x)]
    while len(basis) <= order:
        basis.append(torch.sparse.addmm(basis[-2], matrix, basis[-1], beta=-1, alpha=2))
    return basis


class SparsePolynomial(torch.nn.Module):
    """``FramletConv`` in torch's sparse products and autograd, on a matrix that is normalised beforehand."""

    def __init__(self, channels):
        super().__init__()
        layer = FramletConv(channels)
        self.theta, self.bias, self.order = layer.theta, layer.bias, layer.order
        self.register_buffer("table", layer.frame.fit_passes().values.float())

    def filtered(self, x, matrix):
        weights = torch.tensordot(self.table, self.theta, 1)
        total = self.bias
        for term, weight in zip(chebyshev_basis(matrix, x, self.order), weights, strict=True):
            total = torch.addmm(total, term, weight)
        return total

    def forward(self, x, matrix):
        return x + self.filtered(x, matrix).relu()


class PublishedFLode(torch.nn.Module):
    """A dense SVD, then ``U @ (Σ^α * (Vᴴ @ x)) @ W`` in complex64 at each step, with a diagonal ``W``."""

    def __init__(self, channels, steps):
        super().__init__()
        self.steps, self.factors = steps, None
        self.weight = torch.nn.Parameter(torch.randn(channels, dtype=torch.complex64))
        self.step_size = torch.nn.Parameter(torch.ones((), dtype=torch.complex64))
        self.alpha = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, edge_index):
        if self.factors is None:
            a = torch.zeros(len(x), len(x), device=x.device)
            a[edge_index[1], edge_index[0]] = 1
            left, right = (degree.rsqrt().nan_to_num(posinf=0) for degree in (a.sum(1), a.sum(0)))
            u, sigma, vh = torch.linalg.svd(left[:, None] * a * right)
            self.factors = u.to(torch.complex64), sigma.clamp(min=1e-12)[:, None], vh.to(torch.complex64)
        u, sigma, vh = self.factors
        gains, weight, x = sigma**self.alpha, -1j * self.step_size * self.weight, x.to(torch.complex64)
        for _ in range(self.steps):
            x = x + (u @ (gains * (vh @ x))) * weight
        return x
