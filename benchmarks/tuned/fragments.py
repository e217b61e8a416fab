"""A baseline with no reach: counts of each molecule's fragments within two bonds, under extra trees."""

import numpy as np
import torch
from torch_geometric.data import Batch

RADIUS, BINS, TREES = 2, 2048, 300


def _scrambled(keys):
    """A hash of 64 bits. Products wrap around."""
    for _ in range(2):
        keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return keys ^ (keys >> np.uint64(32))


def _row_keys(rows):
    keys = np.zeros(len(rows), np.uint64)
    for column in rows.numpy().T:
        keys = _scrambled(keys + column.astype(np.uint64))
    return keys


def counts(molecules):
    """``[molecules, BINS]``, as in Morgan's fingerprints: each round hashes an atom with its neighbours."""
    batch = Batch.from_data_list(molecules)
    (source, target), owners = batch.edge_index.numpy(), batch.batch.numpy()
    atoms, bonds = _row_keys(batch.x), _row_keys(batch.edge_attr)
    table = np.zeros((len(molecules), BINS), np.float32)
    for _ in range(RADIUS + 1):
        np.add.at(table, (owners, atoms % BINS), 1)
        # A sum, so that the order of the neighbours does not matter.
        surroundings = _scrambled(atoms)
        np.add.at(surroundings, target, _scrambled(atoms[source] + bonds))
        atoms = _scrambled(surroundings)
    return table


def fit(molecules, labels, seed):
    """A function from molecules to a score for each label."""
    from sklearn.ensemble import ExtraTreesRegressor

    trees = ExtraTreesRegressor(TREES, max_features="sqrt", random_state=seed)
    trees.fit(counts(molecules), labels.numpy())
    return lambda others: torch.from_numpy(trees.predict(counts(others)))
