import gc
import os
import socket
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import fmpgnn
from fmpgnn.ops import sorting
from pretend_cuda import pretend

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", "cpu-csr", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """Each device, and the CPU once more as CUDA runs: torch's CSR product and sort, on tiny graphs too."""
    if request.param == "cpu-csr":
        monkeypatch.setenv("FMPGNN_BACKEND", "sparse")
        monkeypatch.setattr(sorting, "_suits_numpy", lambda keys: False)
    return torch.device(request.param.removesuffix("-csr"))


@pytest.fixture(params=["pretend-cuda", pytest.param("cuda", marks=needs_cuda)])
def gpu(request, monkeypatch):
    """``"cuda"``, as the pretend device and as a real one."""
    if request.param == "pretend-cuda" and torch.cuda.is_available():
        pytest.skip("the real device serves")
    with pretend() if request.param == "pretend-cuda" else nullcontext():
        yield torch.device("cuda", 0)
        monkeypatch.undo()  # Later, it would bring back the pretend device's back end for all other tests.


@pytest.fixture(autouse=True)
def quick_collections():
    """A full collection walks all of torch, for half a second, unless what earlier tests left is frozen."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """A fixed seed, empty caches, no network, and checks of every sparse tensor."""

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
