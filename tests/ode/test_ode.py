import pytest
import torch

import reference
from fmpgnn import FMPODEBlock, prepare
from fmpgnn.ode.exponential import exponential
from fmpgnn.ode.solvers import ADAPTIVE_METHODS, FIXED_STEPS
from support import (
    BANKS,
    assert_near,
    assert_same_function,
    assert_solves,
    perturbed,
    random_graph,
    saved_bytes,
    two_blocks,
)


@pytest.mark.parametrize("bank", BANKS)
@pytest.mark.parametrize("mixing", ["diagonal", "full", "symmetric", "psd"])
@pytest.mark.parametrize(("source", "time"), [(False, 1.0), (True, 4.0)])
def test_closed_form_is_within_tol(bank, mixing, source, time, device):
    block = FMPODEBlock(4, bank=bank, mixing=mixing, source=source, time=time, learn_time=True)
    assert_solves(perturbed(block).to(device), *random_graph(device), 1e-4)


@pytest.mark.parametrize("method", [*ADAPTIVE_METHODS, *FIXED_STEPS])
@pytest.mark.parametrize("adjoint", [False, True])
def test_torchdiffeq_methods_with_default_steps(method, adjoint):
    options = {"method": method, "adjoint": adjoint, "source": True, "learn_time": True}
    if method in (*ADAPTIVE_METHODS, "implicit_adams", "fixed_adams"):
        options["rtol"] = 1e-6
    block = perturbed(FMPODEBlock(4, time=1.5, mixing="full", **options))
    # What each method's order allows at its default step.
    tol = {"euler": 2e-2, "midpoint": 1e-3, "heun2": 1e-3, "fehlberg2": 1e-3}.get(method, 1e-4)
    assert_solves(block, *random_graph("cpu"), 1e-3 if "adams" in method else tol)


@pytest.mark.parametrize("bank", BANKS)
def test_dopri5_with_every_bank(bank, device):
    block = perturbed(FMPODEBlock(4, bank=bank, method="dopri5", rtol=1e-5, time=0.5)).to(device)
    assert_solves(block, *random_graph(device), 1e-4)


@pytest.mark.parametrize("adjoint", [False, True])
def test_step_size_is_in_units_of_time(adjoint, device):
    block = FMPODEBlock(4, time=2.5, method="euler", step_size=1.0, adjoint=adjoint, tol=1e-6).to(device)
    x, edge_index, _ = random_graph(device)
    drift, state = reference.pass_operators(edge_index, 12)[1] * block.theta[1, 0], x.double()
    for step in (1.0, 1.0, 0.5):
        state = state + step * drift @ state
    assert_near(block(x, edge_index), state, 1e-5)


@pytest.mark.parametrize("mixing", ["diagonal", "full"])
@pytest.mark.parametrize("high_pass", [0.4, -1.4])
@pytest.mark.parametrize(
    "options", [{}, {"method": "dopri5", "rtol": 1e-5, "adjoint": True}], ids=["exact", "adjoint"]
)
def test_long_times_where_the_spectrum_stops_short_of_2(mixing, high_pass, options):
    block = FMPODEBlock(2, time=50.0, mixing=mixing, init="zero", source=True, **options)
    block.theta.data[1] = high_pass * (1 if mixing == "diagonal" else torch.eye(2))
    edge_index = two_blocks("cpu")
    assert_solves(
        perturbed(block, 0.01), torch.randn(40, 2), edge_index, torch.rand(edge_index.size(1)) + 1, 1e-4
    )


@pytest.mark.parametrize(("bank", "tol"), [("haar", 1e-11), ("meyer", 1e-8)])
def test_tight_tolerances_in_float64(bank, tol):
    block = perturbed(FMPODEBlock(4, bank=bank, tol=tol, time=4.0, mixing="full")).double()
    graph = random_graph("cpu", dtype=torch.float64)
    assert_near(block(*graph), reference.ode_block(block, *graph), tol, floor=float(graph[0].norm()))


def test_a_fast_rotation(device):
    block = FMPODEBlock(2, time=20.0, mixing="full", init="zero").to(device)
    block.theta.data[1] = torch.tensor([[0.0, 3.0], [-3.0, 0.0]])
    assert_solves(block, *random_graph(device, channels=2), 1e-4)


@pytest.mark.parametrize("method", ["exact", "dopri5", "rk4"])
@pytest.mark.parametrize("mixing", ["diagonal", "full"])
@pytest.mark.parametrize("start", [{"init": "zero"}, {"time": 0.0}], ids=["zero theta", "zero time"])
def test_gradients_at_singular_starts(method, mixing, start, device):
    block = FMPODEBlock(4, method=method, mixing=mixing, source=True, learn_time=True, **start).to(device)
    assert_solves(block, *random_graph(device), 1e-4)


@pytest.mark.parametrize("mixing", ["diagonal", "full", "symmetric"])
@pytest.mark.parametrize("bank", BANKS)
def test_heat_start(mixing, bank):
    block = FMPODEBlock(3, mixing=mixing, bank=bank, source=True)
    theta = reference.full_theta(block)
    at_one = torch.tensordot(reference.pass_responses(torch.ones(1).double(), bank)[:, 0], theta, 1)
    assert_near(at_one, -torch.eye(3), 1e-6)
    assert not theta[0].any() and (block.beta == 0.1).all()


@pytest.mark.parametrize(
    "options", [{}, {"substeps": 3}, {"method": "dopri5", "rtol": 1e-5}, {"method": "rk4"}]
)
def test_trajectory_starts_at_zero_and_keeps_the_source(options, device):
    block = perturbed(FMPODEBlock(4, source=True, mixing="full", **options)).to(device)
    x, edge_index, weight = random_graph(device)
    times = torch.tensor([2.0, -0.5, 0.0, 2.0, 3.5, -1.0], device=device, requires_grad=True)
    expected = torch.stack([reference.ode_block(block, x, edge_index, weight, time) for time in times])
    states = block.trajectory(x, edge_index, times, weight)
    assert_near(states, expected, 1e-4)
    assert_same_function(states[[1, 4]], expected[[1, 4]], [times, block.theta], 1e-4, floor=1.0)
    assert block.trajectory(x.expand(2, -1, -1), edge_index, [1, 2, 3]).shape == (3, 2, 12, 4)
    with pytest.raises(ValueError, match="times"):
        block.trajectory(x, edge_index, [float("nan")])


@pytest.mark.filterwarnings("ignore")
def test_a_static_trajectory_compiles_whole():
    block, (x, edge_index, _) = FMPODEBlock(4, order=12, substeps=1), random_graph("cpu")
    arguments = (x, prepare(edge_index, num_nodes=12), torch.tensor([2.0, -0.5, 1.0]))
    expected = block.trajectory(*arguments)
    assert_near(torch.compile(block.trajectory, backend="eager", fullgraph=True)(*arguments), expected, 1e-5)
    torch.compiler.reset()


@pytest.mark.parametrize("options", [{}, {"mixing": "full"}, {"method": "rk4", "step_size": 0.05}], ids=str)
def test_a_negative_time_runs_backwards(options, device):
    block = perturbed(FMPODEBlock(4, time=-1.5, source=True, **options)).to(device)
    assert_solves(block, *random_graph(device), 1e-4)


@pytest.mark.parametrize("mixing", ["diagonal", "full"])
def test_response_is_the_gain_on_an_eigenvector(mixing):
    block, (x, edge_index, _) = (
        perturbed(FMPODEBlock(4, mixing=mixing, source=True, time=2.0)),
        random_graph("cpu"),
    )
    eigenvalues, vectors = torch.linalg.eigh(reference.laplacian(edge_index, 12))
    gains = block.response(eigenvalues)
    gains = gains.diag_embed() if mixing == "diagonal" else gains
    expected = vectors @ torch.einsum("lf,lfg->lg", vectors.T @ x.double(), gains)
    assert_near(reference.ode_block(block, x, edge_index), expected, 1e-9)


def test_the_adjoint_stores_less(device):
    x, edge_index, _ = random_graph(device, 500, 1000)
    blocks = (
        FMPODEBlock(4, time=4.0, method="dopri5", adjoint=adjoint).to(device) for adjoint in (False, True)
    )
    plain, adjoint = (saved_bytes(lambda block=block: block(x, edge_index)) for block in blocks)
    assert adjoint < plain / 10


@pytest.mark.parametrize("method", ["exact", "dopri5", "rk4"])
@pytest.mark.parametrize(
    ("value", "message"), [(100.0, "overflow"), (1e9, "step limit"), (float("nan"), "NaN")]
)
def test_runaway_solutions_are_errors(method, value, message):
    block = FMPODEBlock(4, method=method)
    block.theta.data.fill_(value)
    with pytest.raises(RuntimeError, match=message):
        block(*random_graph("cpu"))


@pytest.mark.parametrize("norm", [0.0, 0.9, 30.0])
def test_matrix_exponential_and_phi(norm):
    matrices = torch.randn(5, 6, 6, dtype=torch.float64)
    matrices = matrices * norm / torch.linalg.matrix_norm(matrices, 2, keepdim=True)
    augmented = torch.nn.functional.pad(
        torch.cat([matrices, torch.eye(6).expand(5, 6, 6)], dim=2), (0, 0, 0, 6)
    )
    expected = torch.linalg.matrix_exp(augmented)[:, :6]
    assert_near(
        torch.cat(exponential(matrices, norm, 2 * norm, 1e-12, diagonal=False, with_phi=True), dim=2),
        expected,
        1e-11,
    )
    assert_near(
        exponential(matrices, norm, 2 * norm, 1e-12, diagonal=False, with_phi=False)[0],
        expected[..., :6],
        1e-11,
    )
