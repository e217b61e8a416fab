"""The mathematics in dense float64, sharing no code with the library."""

import functools
import math

import numpy as np
import torch


def sizes(a):
    """``|a|``, with the derivative from the right at 0."""
    return torch.where(a < 0, -a, a)


def adjacency(edge_index, n, weight=None, *, symmetric=True, self_loops=True):
    source, target = edge_index.long()
    weight = torch.ones(len(source), device=source.device) if weight is None else weight
    a = torch.zeros(n, n, dtype=torch.float64, device=source.device)
    a = a.index_put((target, source), weight.double(), accumulate=True)
    if symmetric:
        given = torch.zeros_like(a, dtype=torch.bool).index_put(
            (target, source), torch.tensor(True).to(a.device)
        )
        larger = torch.where(sizes(a) > sizes(a.T), a, torch.where(sizes(a) < sizes(a.T), a.T, (a + a.T) / 2))
        a = torch.where(given & given.T, larger, a + a.T)
    if self_loops:
        missing = a.new_ones(n)
        missing[source[source == target]] = 0
        a = a + torch.diag(missing)
    return a


def normalized(edge_index, n, weight=None, exponent=0.5, **form):
    a = adjacency(edge_index, n, weight, **form)
    left, right = (
        torch.where(d > 0, d.clamp(min=1e-100) ** -exponent, 0) for d in (sizes(a).sum(1), sizes(a).sum(0))
    )
    return left[:, None] * a * right


def laplacian(edge_index, n, weight=None, self_loops=True):
    s = normalized(edge_index, n, weight, self_loops=self_loops)
    return torch.eye(n).to(s) - s


def bank_filters(bank, angle):
    if not isinstance(bank, str):
        return [f(angle) for f in bank.filters]
    c, s = torch.cos(angle / 2), torch.sin(angle / 2)
    if bank == "haar":
        return [c, s]
    if bank == "linear":
        return [c * c, math.sqrt(2) * s * c, s * s]
    if bank == "quadratic":
        return [c**3, math.sqrt(3) * s * c * c, math.sqrt(3) * s * s * c, s**3]
    xi = angle.abs() / (2 * math.pi)
    first, second = (
        math.pi / 2 * t**4 * (35 - 84 * t + 70 * t**2 - 20 * t**3) for t in (8 * xi - 1, 4 * xi - 1)
    )
    low, rising, falling = xi < 1 / 8, xi <= 1 / 4, xi <= 1 / 2
    return [
        torch.where(low, 1, torch.where(rising, first.cos(), 0)),
        torch.where(low, 0, torch.where(rising, first.sin(), torch.where(falling, second.cos(), 0))),
        torch.where(rising, 0, torch.where(falling, second.sin(), 1)),
    ]


def band_responses(lam, bank="haar", levels=2, dilation=0.0):
    cascade = [bank_filters(bank, lam / 2 ** (dilation + levels - level)) for level in range(1, levels + 1)]
    bands = [math.prod(filters[0] for filters in cascade)]
    for level, filters in enumerate(cascade):
        bands += [high * math.prod(earlier[0] for earlier in cascade[:level]) for high in filters[1:]]
    return torch.stack(bands)


def pass_responses(lam, bank="haar", levels=2, dilation=0.0):
    bands = band_responses(lam, bank, levels, dilation)
    highs = (len(bands) - 1) // levels
    return torch.stack([bands[0], *(bands[r::highs].sum(0) for r in range(1, highs + 1))])


def matrix_functions(function, matrix):
    """``function`` of a symmetric matrix, with a derivative that survives repeated roots (Daleckii-Krein)."""
    lam, vectors = torch.linalg.eigh(matrix.detach())
    values = function(lam)
    gaps = lam[:, None] - lam
    close = gaps.abs() < 1e-7
    slopes = (function(lam + 1e-6) - function(lam - 1e-6)) / 2e-6
    quotients = (values[:, :, None] - values[:, None, :]) / torch.where(close, 1, gaps)
    change = vectors.T @ (matrix - matrix.detach()) @ vectors
    inner = torch.diag_embed(values) + torch.where(close, slopes[:, :, None], quotients) * change
    return vectors @ inner @ vectors.T


def frame_options(layer):
    frame = layer.frame
    return {
        "bank": frame.bank,
        "levels": frame.levels,
        "dilation": frame.dilation,
        "loops": layer.add_self_loops,
    }


def band_operators(edge_index, n, weight=None, loops=True, **frame):
    return matrix_functions(lambda lam: band_responses(lam, **frame), laplacian(edge_index, n, weight, loops))


def truncated(function, order):
    """The Chebyshev series in ``1 − λ`` of a ``function``, up to ``order``, by NumPy."""
    points = np.cos((np.arange(512) + 0.5) * np.pi / 512)
    values = function(torch.from_numpy(1 - points)).T.numpy()
    series = np.polynomial.chebyshev.chebfit(points, values, order)
    return lambda lam: lam.new_tensor(np.polynomial.chebyshev.chebval(1 - lam.cpu().numpy(), series))


def pass_operators(edge_index, n, weight=None, loops=True, order=None, **frame):
    responses = functools.partial(pass_responses, **frame)
    if order is not None:
        responses = truncated(responses, order)
    return matrix_functions(responses, laplacian(edge_index, n, weight, loops))


def path_basis(loops, **frame):
    """Solves the normal equations of the fit of each power of ``1 − λ`` by the passes."""
    lam = torch.arange(257, dtype=torch.float64) / 128
    passes = pass_responses(lam, **frame)
    powers = torch.stack([(1 - lam) ** p for p in range(len(passes))])
    weighted = passes * (2.01 - lam) ** 2
    return torch.linalg.solve(weighted @ passes.T, weighted @ powers.T)


def gates(layer):
    between = [(0.6, 0.25)] * (len(layer.theta) - 2)
    if layer.skip is None:
        pairs = [(0.85, 1.0), *between, (0.55, 0.35)]
    else:
        pairs = [(0.3, 0.3), *between, (0.55, 0.35), (0.6, 0.8)]
    growth = (3 * (7 * layer.raw_gates.double() / 3).tanh()).exp()
    starts, shares = growth.new_tensor(pairs).T
    return starts * growth / (shares / shares.norm() * growth).norm().sqrt()


def full_theta(layer):
    theta = layer.theta.double()
    if layer.mixing == "gated":
        basis = path_basis(**frame_options(layer)).to(theta)
        return torch.einsum("rp,p,pio->rio", basis, gates(layer)[: len(theta)], theta)
    return torch.diag_embed(theta) if theta.dim() == 2 else theta


def edge_messages(layer, x, edge_index, edge_attr):
    source, target = edge_index
    sent = (x.double()[..., source, :] + edge_attr.double() @ layer.edge_map.double().T).relu()
    arriving = torch.arange(x.size(-2), device=x.device)[:, None] == target
    return arriving.double() @ sent @ layer.message_map.double().T


def framelet_conv(layer, x, edge_index, weight=None, edge_attr=None):
    x = x.double()
    operators = pass_operators(
        edge_index, x.size(-2), weight, order=layer.frame.order, **frame_options(layer)
    )
    out = sum(g @ x @ theta for g, theta in zip(operators, full_theta(layer), strict=True))
    out = out if layer.bias is None else out + layer.bias
    out = out if edge_attr is None else out + edge_messages(layer, x, edge_index, edge_attr)
    out = out if layer.act is None else layer.act(out)
    if layer.skip is not None:
        return out + x @ layer.skip.double().T * (gates(layer)[-1] if layer.mixing == "gated" else 1)
    return out + x if layer.residual and out.shape == x.shape else out


def ode_block(layer, x, edge_index, weight=None, time=None):
    """One matrix exponential of the whole system, with the source as a last coordinate."""
    x = x.double()
    operators = pass_operators(edge_index, len(x), weight, **frame_options(layer))
    pairs = zip(operators, full_theta(layer), strict=True)
    system = sum(torch.einsum("ij,fg->igjf", g, theta) for g, theta in pairs).reshape(x.numel(), x.numel())
    inflow = x * (0 if layer.beta is None else layer.beta)
    top = torch.cat([system, inflow.reshape(-1, 1)], dim=1)
    generator = torch.cat([top, top.new_zeros(1, x.numel() + 1)])
    flow = torch.linalg.matrix_exp(generator * (layer.time if time is None else time))
    return (flow @ torch.cat([x.flatten(), x.new_ones(1)]))[:-1].view_as(x)


def shrink_conv(layer, x, edge_index, weight=None):
    operators = band_operators(edge_index, len(x), weight, **frame_options(layer.framelets))
    if layer.laplacian == "random_walk":
        degrees = sizes(adjacency(edge_index, len(x), weight, self_loops=layer.add_self_loops)).sum(1)
        roots = torch.where(degrees > 0, degrees, 1).sqrt()
        operators = operators * roots / roots[:, None]
    bands = operators @ (x.double() @ layer.weight.double().T) * layer.gain[:, None]
    kept = bands.abs() > layer.threshold
    shrunk = kept * (bands - layer.threshold * bands.sign() if layer.mode == "soft" else bands)
    return operators[0] @ bands[0] + (operators[1:] @ shrunk[1:]).sum(0) + layer.bias


def wave_conv(layer, x, edge_index, weight=None, edge_attr=None):
    """Each channel's position and velocity, from rest, by a matrix exponential of the wave equation."""
    x, n, mixing = x.double(), x.size(-2), layer.weight.double().T
    lap = laplacian(edge_index, n, weight, layer.add_self_loops)
    zero, identity = torch.zeros_like(lap), torch.eye(n).to(lap)
    system = torch.cat([torch.cat([zero, identity], 1), torch.cat([-2 * lap, zero], 1)])
    times, dampings = (values.double().view(-1, 1, 1) for values in (layer.times, layer.dampings))
    operators = torch.linalg.matrix_exp(times * system)[:, :n, :n] @ torch.linalg.matrix_exp(-dampings * lap)

    def travelled(signal):
        return torch.einsum("cij,...jc->...ic", operators, signal)

    out = travelled(x @ mixing) if mixing.size(0) > mixing.size(1) else travelled(x) @ mixing
    out = out if layer.root is None else out + x @ layer.root.double().T
    out = out if edge_attr is None else out + edge_messages(layer, x, edge_index, edge_attr)
    return out if layer.bias is None else out + layer.bias


def graph_filter(x, edge_index, response, weight=None, laplacian="normalized"):
    """Several filters, ``[R, N, F]``."""
    a = adjacency(edge_index, len(x), weight, self_loops=False)
    degrees = sizes(a).sum(1)
    matrix, roots = torch.diag(degrees) - a, torch.where(degrees > 0, degrees, 1).sqrt()[:, None]
    if laplacian != "combinatorial":
        # Normalising jumps at a zero degree, so an isolated node has no derivative.
        matrix = matrix * (degrees > 0) * (degrees[:, None] > 0)
    filters = matrix_functions(response, matrix if laplacian == "combinatorial" else matrix / roots / roots.T)
    return filters @ (x.double() * roots) / roots if laplacian == "random_walk" else filters @ x.double()


def energy(x, edge_index, weight=None, *, directed=False, self_loops=None):
    loops = not directed if self_loops is None else self_loops
    s = normalized(edge_index, len(x), weight, symmetric=not directed, self_loops=loops)
    x = x.to(torch.complex128 if x.is_complex() else torch.float64)
    return torch.trace(x.conj().T @ (x - s.to(x) @ x)).real / (2 if directed else 1)


def combinatorial_energy(_, x, edge_index, weight=None):
    x, a = x.double(), adjacency(edge_index, len(x), weight)
    return (
        (sizes(a) * (x[:, None] - torch.where(a < 0, -1, 1)[..., None] * x).square().sum(-1)).sum()
        / 2
        / x.square().sum()
    )


def fractional_power(s, alpha, shift=0.0, rank=None):
    u, sigma, vh = torch.linalg.svd(s)
    kept = sigma > 1e-9
    if rank is not None:
        kept &= sigma >= sigma[rank - 1] - 1e-9
    return u[:, kept] * (sigma[kept] + shift) ** alpha @ vh[kept]


def polynomial_power(s, alpha, shift, degree):
    """The odd Chebyshev projection by the midpoint rule, in powers of ``s sᵀ``."""
    angles = (torch.arange(256).to(s) + 0.5) * math.pi / 512
    double = 4 * s @ s.T - 2 * torch.eye(len(s)).to(s)
    total, previous, current = 0, s, s
    for k in range(1, degree + 1, 2):
        total = total + 2 * ((angles.cos() + shift) ** alpha * (k * angles).cos()).mean() * current
        previous, current = current, double @ current - previous
    return total


def flode_conv(layer, x, edge_index, weight=None):
    def at_step(parameter, step, is_complex="schroedinger" in layer.equation):
        value = (parameter if layer.share_weights else parameter[step]).double()
        return value[..., 0] + 1j * value[..., 1] if is_complex else value

    edges = edge_index.flip(0) if layer.flow == "target_to_source" else edge_index
    s = normalized(
        edges, len(x), weight, layer.degree_exponent, symmetric=False, self_loops=layer.add_self_loops
    )
    c = {"-schroedinger": -1j, "schroedinger": 1j, "-heat": -1, "heat": 1}[layer.equation]
    state = x.to(torch.complex128)
    for step in range(layer.steps):
        if step and layer.normalize:
            norms = state.norm(dim=1, keepdim=True)
            state = state / torch.where(norms > 0, norms, 1)
        alpha = at_step(layer.alpha, step, False)
        if layer.solver == "svd":
            power = fractional_power(s, alpha, layer.shift, layer.rank).to(state)
        else:
            power = polynomial_power(s, alpha, layer.shift, layer.order).to(state)
        pairs = [(power, layer.weight)] + ([(power.T, layer.reverse_weight)] if layer.bidirectional else [])
        change = 0
        for matrix, parameter in pairs:
            w = at_step(parameter, step).to(state)
            change = change + matrix @ state @ (w.diag() if w.dim() == 1 else w)
        h = 2 / layer.steps if isinstance(layer.step_size, float) else at_step(layer.step_size, step)
        state = state * layer.residual + c * h * change
    if layer.log_gain is not None:
        state = state * layer.log_gain.double().exp() / (1 + 2 / layer.steps) ** layer.steps
    return {
        "auto": state if x.is_complex() else state.real,
        "complex": state,
        "real": state.real,
        "abs": state.abs(),
        "concat": torch.cat([state.real, state.imag], -1),
    }[layer.readout]
