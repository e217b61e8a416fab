import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import torch

import fmpgnn
from fmpgnn import FLodeConv, FMPODEBlock, FramletConv
from fmpgnn.fractional.svd import decompose, store
from fmpgnn.graph import adjacency, cache
from fmpgnn.graph.inputs import resolve
from fmpgnn.graph.sizes import bytes_held
from support import assert_near, random_graph


def counted(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


@pytest.fixture
def sorts(monkeypatch):
    return counted(monkeypatch, adjacency.Adjacency, "__init__")


@pytest.fixture
def factorisations(monkeypatch):
    return counted(monkeypatch, decompose, "partition")


def test_layers_share_one_preparation(sorts, factorisations, device):
    x, edge_index, weight = random_graph(device)
    for layer in (FramletConv(4), FMPODEBlock(4, bank="linear")):
        layer.to(device)(x, edge_index.clone() if sorts else edge_index, weight)
        layer(x, edge_index, torch.rand_like(weight).requires_grad_())
    assert len(sorts) == 1
    for layer in (FLodeConv(4), FLodeConv(4, steps=2, flow="target_to_source")):
        layer.to(device)(x, edge_index.view(2, -1), weight.view(-1))
    assert len(factorisations) == 1
    fmpgnn.clear_cache()
    layer(x, edge_index, weight)
    assert len(factorisations) == 2


def test_the_cache_is_bounded():
    layer, graphs = FramletConv(4), [random_graph("cpu") for _ in range(cache.MAX_ENTRIES + 5)]
    for graph in graphs:
        layer(*graph)
    assert len(cache._entries) <= cache.MAX_ENTRIES


@pytest.mark.parametrize("dropped", [1, 2], ids=["edge_index", "edge_weight"])
def test_dropping_either_tensor_frees_the_operator(dropped):
    graph = list(random_graph("cpu"))
    FLodeConv(4)(*graph)
    watcher = weakref.ref(resolve(*graph[1:], 12, cached=True))
    assert watcher() is not None
    del graph[dropped]
    gc.collect()
    assert watcher() is None


def test_cached_false_retains_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path))
    graph = random_graph("cpu")
    for layer in (FramletConv(4, cached=False), FLodeConv(4, cached=False)):
        layer(*graph)
    assert not cache._entries and not list(tmp_path.iterdir())


def test_a_prepared_graph_is_a_copy_that_travels(device):
    layer, (x, edge_index, weight) = FramletConv(4).to(device), random_graph("cpu")
    graph = fmpgnn.prepare(edge_index, weight, num_nodes=12).to(device)
    expected = layer(x.to(device), edge_index.to(device), weight.to(device))
    size = len(pickle.dumps(graph))
    edge_index.zero_(), weight.zero_()
    for twin in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert_near(layer(x.to(device), twin), expected, 1e-6)
    assert len(pickle.dumps(graph)) < size + 20
    with pytest.raises(ValueError, match="beside the graph"):
        fmpgnn.prepare(edge_index, weight.requires_grad_())


def test_factorisations_on_disk(factorisations, tmp_path, monkeypatch):
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path / "new"))
    layer, graph = FLodeConv(4, steps=2), random_graph("cpu", 200, 900)
    expected = layer(*graph)
    (file,) = (tmp_path / "new").iterdir()
    whole = file.read_bytes()
    FLodeConv(4, rank=2)(*graph)
    (other,) = set((tmp_path / "new").iterdir()) - {file}
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in (whole, b"", whole[:-100], flipped, other.read_bytes()):
        file.write_bytes(content)
        fmpgnn.clear_cache()
        factorisations.clear()
        assert_near(layer(*graph), expected, 1e-6)
        assert len(factorisations) == (content is not whole)


def test_an_unwritable_folder_costs_only_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot write"):
        assert FLodeConv(4)(*random_graph("cpu")).isfinite().all()


STALLED_WRITER = """
import sys, numpy, torch, fmpgnn
def stall(file, **arrays):
    file.write(b"PK half a file"); file.flush(); print("writing", flush=True); sys.stdin.read()
numpy.savez = stall
fmpgnn.fractional_laplacian(torch.tensor([[0, 1, 1], [1, 2, 0]]), 0.5)
"""


def test_a_writer_killed_halfway_leaves_nothing_to_read(tmp_path, monkeypatch, factorisations):
    edge_index = torch.tensor([[0, 1, 1], [1, 2, 0]])
    expected = fmpgnn.fractional_laplacian(edge_index, 0.5)
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ}
    with subprocess.Popen([sys.executable, "-c", STALLED_WRITER], **pipes) as writer:
        assert writer.stdout.readline() == "writing\n"
        assert not list(tmp_path.glob("*.npz"))
        writer.kill()
    for _ in range(2):
        fmpgnn.clear_cache()
        torch.testing.assert_close(fmpgnn.fractional_laplacian(edge_index, 0.5), expected)
    assert len(factorisations) == 2


def test_a_stream_of_graphs_stays_within_both_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path))
    monkeypatch.setattr(store, "MAX_FILES", 5)
    monkeypatch.setattr(cache, "MAX_BYTES", 600_000)
    (tmp_path / "own.npz").write_text("not ours")
    layer, graphs = FLodeConv(4), [random_graph("cpu", size, 4 * size) for size in [150] + [40] * 20]
    layer(*graphs[0])
    (dearest,) = set(tmp_path.iterdir()) - {tmp_path / "own.npz"}
    for graph in graphs:
        layer(*graph)
    assert len(list(tmp_path.iterdir())) == 6 and dearest.exists()
    older = [entry.value for entry in cache._entries.values()][:-4]
    assert older and len(older) < 12 and 100_000 < bytes_held(older) <= 600_000

    monkeypatch.setattr(store, "MAX_BYTES", dearest.stat().st_size)
    layer(*random_graph("cpu", 60, 240))
    assert sum(file.stat().st_size for file in tmp_path.glob("?" * 64 + ".npz")) <= store.MAX_BYTES
    assert (tmp_path / "own.npz").exists()
