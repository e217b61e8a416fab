"""The data that the suites share."""

import os
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data


def data_folder():
    return Path(os.environ.get("FMPGNN_DATA") or "data").expanduser()


def read_arrays(path):
    """An archive of molecules, as docs/scoreboard.md describes it."""
    with np.load(path) as file:
        arrays = {name: torch.from_numpy(file[name]) for name in file}
    return {
        name: array.float() if array.is_floating_point() else array.long() for name, array in arrays.items()
    }


def split_molecules(arrays):
    """Those for training, validation and test, with each bond in both directions."""
    num_nodes, num_edges = arrays["num_nodes"].tolist(), arrays["num_edges"].tolist()
    atoms = arrays["x"].split(num_nodes)
    bonds = zip(arrays["edges"].split(num_edges), arrays["edge_attr"].split(num_edges), strict=True)
    parts = ([], [], [])
    for x, (ends, kinds), y, part in zip(atoms, bonds, arrays["y"], arrays["split"], strict=True):
        parts[part].append(Data(x, torch.cat([ends, ends.flip(1)]).T, kinds.repeat(2, 1), y))
    return parts
