"""``fmpgnn check`` passes on a sound installation, and fails on a broken kernel."""

import pytest
import torch

from fmpgnn.experiments.cli import main
from fmpgnn.experiments.cli.check import accuracy, speed
from fmpgnn.ops.sparse import Sparse


@pytest.fixture(autouse=True)
def quick(isolated, monkeypatch):
    monkeypatch.setattr(speed, "SIZES", {"cpu": (300,), "cuda": (300,)})
    monkeypatch.setattr(speed, "_MOST_REPEATS", 1)
    # The checks of sparse tensors read the device, which would prevent a capture.
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield


def test_the_check_passes_on_the_cpu(capsys):
    main(["check", "--device", "cpu"])
    out = capsys.readouterr().out
    assert out.count("backward") == len(accuracy.CASES) and "FAILED" not in out
    assert f"torch {torch.__version__}" in out and "back end" in out and "ChebConv" in out


def test_the_check_passes_and_captures(gpu, capsys):
    main(["check", "--device", "cuda"])
    out = capsys.readouterr().out
    assert torch.cuda.get_device_name() in out and "against eager" in out and "captured" in out


def raising(out):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("kernel", "damage", "failure"),
    [
        ("short_step", lambda out: out.mul_(1.01), "FramletConv"),
        ("short_step", lambda out: out.index_fill_(0, torch.tensor(7), torch.nan), "FMPODEBlock"),
        ("short_step", raising, "FLodeConv, polynomial"),
        ("sample", lambda out: out.roll(1), "graph_filter, learned weights"),
    ],
    ids=["inexact", "nan", "raising", "backward only"],
)
def test_a_broken_kernel_fails_the_check(kernel, damage, failure, monkeypatch, capsys):
    sound = getattr(Sparse, kernel)
    monkeypatch.setenv("FMPGNN_BACKEND", "sparse")
    monkeypatch.setattr(Sparse, kernel, lambda *args: damage(sound(*args)))
    with pytest.raises(SystemExit, match=f"the check failed for: .*{failure}"):
        main(["check", "--device", "cpu"])
    assert f"FAILED {failure} " in capsys.readouterr().out
