"""The same computations without fmpgnn, each as fast as plain torch and PyG allow.

They take their parameters and polynomial coefficients from our layers, so the results can be compared.
"""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
import torchdiffeq
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import degree, to_dense_adj


def csr(row, col, values, size):
    order = (row * size + col).argsort()
    pointers = F.pad(row.bincount(minlength=size).cumsum(0), (1, 0))
    return torch.sparse_csr_tensor(pointers.int(), col[order].int(), values[order], (size, size))


def normalized(edge_index, num_nodes):
    """``I − L`` of an undirected graph, in CSR form."""
    edges, weight = gcn_norm(edge_index, num_nodes=num_nodes)
    return csr(edges[1], edges[0], weight, num_nodes)


def directed_normalized(edge_index, num_nodes):
    """``S`` and ``Sᵀ``, in CSR form."""
    source, target = edge_index
    weight = (degree(source, num_nodes)[source] * degree(target, num_nodes)[target]).rsqrt()
    return csr(target, source, weight, num_nodes), csr(source, target, weight, num_nodes)


def plain_step(matrix, transpose, x, minus=None, factor=1):
    """``factor · matrix @ x − minus`` under torch's own autograd, which transposes at each backward pass."""
    if minus is None:
        return matrix @ x if factor == 1 else torch.sparse.addmm(x, matrix, x, beta=0, alpha=factor)
    return torch.sparse.addmm(minus, matrix, x, beta=-1, alpha=factor)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, matrix, transpose, x, minus, factor):
        ctx.transpose, ctx.factor = transpose, factor
        return plain_step(matrix, transpose, x, minus, factor)

    @staticmethod
    def backward(ctx, grad):
        grad_x = plain_step(ctx.transpose, None, grad.contiguous(), None, ctx.factor)
        return None, None, grad_x, -grad if ctx.needs_input_grad[3] else None, None


def stored_step(matrix, transpose, x, minus=None, factor=1):
    """The same with a stored transpose, as a careful user would write it."""
    step = _Step.apply if torch.is_grad_enabled() else plain_step
    return step(matrix, transpose, x, minus, factor)


def basis(matrix, x, order, step=stored_step):
    previous, current = None, x
    yield current
    for k in range(order):
        previous, current = current, step(matrix, matrix, current, previous, 2 if k else 1)
        yield current


def analyze(matrix, x, table):
    return torch.tensordot(table.T, torch.stack(list(basis(matrix, x, len(table) - 1))), 1)


def clenshaw(matrix, transpose, terms):
    """``Σ_k T_k terms[k]``, alternating the matrix and its transpose; ``None`` stands for zero."""
    previous, current = None, terms[-1]
    for k in range(len(terms) - 2, -1, -1):
        factors = (transpose, matrix) if k % 2 else (matrix, transpose)
        following = stored_step(*factors, current, previous, 2 if k else 1)
        previous, current = current, following if terms[k] is None else following + terms[k]
    return current


def synthesize(matrix, bands, table):
    return clenshaw(matrix, matrix, torch.tensordot(table, bands, 1).unbind())


def mix_by_order(matrix, x, table, theta, step=stored_step):
    """``Σ_r g_r(L) x Θ_r`` with one dense product for each degree, as ``ChebConv`` has it."""
    weights, total = torch.tensordot(table, theta, 1), None
    add = torch.addcmul if theta.dim() == 2 else torch.addmm
    for term, weight in zip(basis(matrix, x, len(table) - 1, step), weights, strict=True):
        total = (
            (term * weight if theta.dim() == 2 else term @ weight)
            if total is None
            else add(total, term, weight)
        )
    return total


def mix(bands, theta):
    return (bands * theta.unsqueeze(1) if theta.dim() == 2 else torch.bmm(bands, theta)).sum(0)


class MultipliedOut:
    """The polynomials as matrices, one below the other."""

    def __init__(self, matrix, table, dense):
        size, device = matrix.size(0), matrix.device
        parts = (matrix.values(), matrix.col_indices(), matrix.crow_indices())
        s = sp.csr_array(tuple(part.cpu().numpy() for part in parts), shape=(size, size))
        terms = [sp.eye_array(size, dtype=np.float32, format="csr"), s]
        while len(terms) < len(table):
            terms.append(2 * s @ terms[-1] - terms[-2])
        stacked = sp.vstack(
            [sum(c * t for c, t in zip(band, terms, strict=True)) for band in table.T.tolist()]
        )

        def converted(m):
            m = m.tocsr().sorted_indices()
            m = torch.sparse_csr_tensor(m.indptr, m.indices, m.data, m.shape, device=device)
            return m.to_dense() if dense else m

        self.down, self.up = converted(stacked), converted(stacked.T)

    def _product(self, matrix, transpose, x):
        return matrix @ x if matrix.layout == torch.strided else stored_step(matrix, transpose, x)

    def analyze(self, x):
        return self._product(self.down, self.up, x).view(-1, *x.shape)

    def synthesize(self, bands):
        return self._product(self.up, self.down, bands.flatten(0, 1))


def pygsp_transform(edge_index, num_nodes, framelets):
    """PyGSP's analysis and synthesis, with its coefficients fitted beforehand. It has no gradients."""
    import pygsp
    from pygsp.filters.approximations import cheby_op

    edges = gcn_norm(edge_index, num_nodes=num_nodes)[0].numpy()
    adjacency = sp.csr_array((np.ones(edges.shape[1]), tuple(edges)), shape=(num_nodes,) * 2)
    pygsp.utils.build_logger("pygsp.graphs.graph").setLevel("ERROR")
    graph = pygsp.graphs.Graph(adjacency, lap_type="normalized")
    graph.estimate_lmax("bounds")
    # Its series is in L − I rather than I − L, and halves the first coefficient.
    table = framelets.frame.fit_bands().values.numpy().T * (-1.0) ** np.arange(framelets.order + 1)
    table[:, 0] *= 2
    return (
        lambda x: torch.from_numpy(cheby_op(graph, table, x.numpy())).view(-1, *x.shape),
        lambda bands: torch.from_numpy(
            sum(cheby_op(graph, c, b.numpy()) for c, b in zip(table, bands, strict=True))
        ),
    )


def solve(derivative, x, time, method, step_size):
    times, options = torch.tensor([0.0, time], device=x.device), {"step_size": step_size}
    return torchdiffeq.odeint(lambda _, state: derivative(state), x, times, method=method, options=options)[
        -1
    ]


def dense_svd(edge_index, num_nodes, batch=None):
    """``U``, ``Σ`` and ``Vᵀ`` of ``S``, with a first axis for the graphs, which must be of one size."""
    a = to_dense_adj(edge_index, batch, max_num_nodes=num_nodes if batch is None else None).mT
    left, right = (a.sum(axis, keepdim=True).rsqrt().nan_to_num(posinf=0) for axis in (2, 1))
    u, sigma, vh = torch.linalg.svd(left * a * right)
    return u, sigma.clamp(min=1e-12).unsqueeze(-1), vh


def flode_steps(layer, x, power):
    """The steps of a diagonal Schrödinger ``layer``, where ``power`` applies ``S^α`` to real columns."""
    weight = -1j * torch.view_as_complex(layer.step_size) * torch.view_as_complex(layer.weight)
    state = x
    for _ in range(layer.steps):
        if state.is_complex():
            moved = torch.view_as_complex(power(torch.view_as_real(state).flatten(1)).unflatten(1, (-1, 2)))
        else:
            moved = power(state)
        state = state + moved * weight
    return state if x.is_complex() else state.real


def svd_power(factors, alpha, x):
    u, sigma, vh = factors
    return (u @ (sigma**alpha * (vh @ x.view(len(u), -1, x.size(1))))).view(x.shape)


def published_flode(layer, factors, x):
    """As the authors' code: the factors are complex, and so are all products."""
    u, sigma, vh = factors
    weight = -1j * torch.view_as_complex(layer.step_size) * torch.view_as_complex(layer.weight)
    gains = sigma**layer.alpha
    for _ in range(layer.steps):
        x = x + (u @ (gains * (vh @ x))) * weight
    return x
