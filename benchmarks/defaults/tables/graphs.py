"""Public graphs as they were downloaded, and benchmarks written as tables."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from benchmarks.data import data_folder
from fmpgnn.experiments import load_dataset, read_tables

_AIR_ROUTES = ("air-routes/nodes.csv", "air-routes/edges.csv.gz")
_TWITCH = ("twitch/nodes.csv", "twitch/edges.csv")
# The files in the data folder's tables/, and the target. No default was chosen on those marked †.
DOWNLOADED = {
    "air-routes, longest runway": (*_AIR_ROUTES, "longest:int"),
    "twitch, mature": (*_TWITCH, "mature"),
    "usa-airports": ("usa-airports/labels-usa-airports.txt", "usa-airports/usa-airports.edgelist", "label"),
    "air-routes, latitude†": (*_AIR_ROUTES, "lat:double"),
    "twitch, partner†": (*_TWITCH, "partner"),
    "twitch, views†": (*_TWITCH, "views"),
}
BENCHMARKS = {"Cora": "cora", "Texas": "texas", "Minesweeper": "minesweeper"}


def downloaded(name):
    *files, target = DOWNLOADED[name]
    return read_tables(*(data_folder() / "tables" / file for file in files), target, drop_unknown=True)


def as_tables(dataset):
    """A benchmark that has been through two CSV files, with its own splits."""
    data = load_dataset(dataset)
    nodes = {"id": range(data.num_nodes), "label": data.y.numpy()}
    nodes |= {f"f{index}": column for index, column in enumerate(data.x.T.contiguous().numpy())}
    edges = dict(zip(("source", "target"), data.edge_index.numpy(), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "nodes.csv"), Path(folder, "edges.csv")]
        for path, columns in zip(paths, (nodes, edges), strict=True):
            pyarrow.csv.write_csv(pa.table(columns), path)
        table = read_tables(*paths, "label")
    return table.update({name: data[name] for name in ("train_mask", "val_mask", "test_mask")})
