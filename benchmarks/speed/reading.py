"""Reading large tables and making the network's inputs, each in a process of its own."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from benchmarks.speed.timing import in_fresh_process, once, peak_mib
from fmpgnn.experiments import read_tables
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.training.task import make_task

WRITERS = {"CSV": pyarrow.csv.write_csv, "Parquet": pyarrow.parquet.write_table}


def _write(folder, num_nodes):
    random = np.random.default_rng(0)
    ids = pc.binary_join_element_wise("node", pa.array(random.permutation(num_nodes)).cast(pa.string()), "-")
    nodes = {"id": ids, "label": random.integers(7, size=num_nodes)}
    nodes |= {f"f{index}": random.standard_normal(num_nodes, dtype=np.float32) for index in range(64)}
    towns = pa.array(random.integers(num_nodes // 10, size=num_nodes)).cast(pa.string())
    nodes["town"] = pc.binary_join_element_wise("town", towns, "-")
    edges = {end: ids.take(random.integers(num_nodes, size=10 * num_nodes)) for end in ("source", "target")}
    for kind, write in WRITERS.items():
        write(pa.table(nodes), folder / f"nodes.{kind}")
        write(pa.table(edges), folder / f"edges.{kind}")


def _read(folder, kind):
    def read():
        data = read_tables(folder / f"nodes.{kind}", folder / f"edges.{kind}", "label")
        make_task(data, make_settings(tabular=True), "cpu")

    yield once(read), peak_mib()


def rows(share, device):
    num_nodes = int(share * 10**6)
    row = {"Nodes": f"{num_nodes:,}", "Edges": f"{10 * num_nodes:,}"}
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder), num_nodes)
        for kind in WRITERS:
            ((seconds, mib),) = in_fresh_process(_read, Path(folder), kind)
            row |= {f"{kind}, s": f"{seconds:.1f}", f"{kind}, GiB": f"{mib / 1024:.1f}"}
    yield row
