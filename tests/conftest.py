import os
import socket
from pathlib import Path

import pytest
import torch

import fmpgnn
from fmpgnn.ops import sorting

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", "cpu-csr", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """Each device, and the CPU once more as CUDA runs: torch's CSR product and sort, on tiny graphs too."""
    if request.param == "cpu-csr":
        monkeypatch.setenv("FMPGNN_BACKEND", "sparse")
        monkeypatch.setattr(sorting, "_suits_numpy", lambda keys: False)
    return torch.device(request.param.removesuffix("-csr"))


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """A fixed seed, empty caches no network, and checks of every sparse tensor."""

    def refuse(*args, **kwargs):
        raise OSError("tests have no network")

    torch.manual_seed(0)
    fmpgnn.clear_cache()
    monkeypatch.delenv("FMPGNN_CACHE", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    with torch.sparse.check_sparse_tensor_invariants():
        yield


@pytest.fixture
def data_root():
    root = os.environ.get("FMPGNN_DATA")
    if not root or not Path(root, "Cora", "raw").is_dir():
        pytest.skip("set FMPGNN_DATA to a folder of PyG datasets to test on real graphs")
    return root
