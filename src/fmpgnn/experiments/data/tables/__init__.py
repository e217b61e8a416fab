"""A graph from a table of nodes and a table of edges. The modules in here need the ``tables`` extra."""

import os
from collections.abc import Sequence
from pathlib import Path

from torch_geometric.data import Data

from fmpgnn.experiments.data.encoding import Encoding
from fmpgnn.experiments.data.targets import METRICS
from fmpgnn.experiments.extras import require
from fmpgnn.graph.validation import check_option


def read_tables(
    nodes: str | os.PathLike,
    edges: str | os.PathLike,
    target: str | Sequence[str] | None = None,
    *,
    id: str | None = None,
    ends: Sequence[str] | None = None,
    weight: str | None = None,
    drop_unknown: bool = False,
    task: str | None = None,
    ignore: Sequence[str] = (),
    categories: Sequence[str] = (),
    encoding: Encoding | None = None,
) -> Data:
    r"""A graph from two text or Parquet files. Needs the ``tables`` extra.

    Args:
        nodes: A table with ids, the targets, optionally ``split``, and features in all other columns.
        edges: A table with the ids of each edge's two ends, and optionally its weight.
        target: The column or columns to learn. An empty cell is a node to predict.
        id, ends, weight: The columns of the nodes' ids, of the edges' sources and targets, and of their
            weights, where their names do not tell. Without a header, columns are called ``"1"``, ``"2"``, …
        drop_unknown: Leave out the edges that name an unknown id, rather than refuse them.
        task: ``"classification"``, ``"multilabel"`` or ``"regression"``; by default what the targets suggest.
        ignore: Columns of ``nodes`` to leave out.
        categories: Columns to take as categories, even if they look like numbers.
        encoding: A saved model's ``encoding``, in place of ``target`` and the three above,
            to read a table as it did.

    Returns:
        A ``Data`` whose ``ids`` lists the nodes' ids, and whose ``encoding.outputs`` names the outputs.

    Example:
        >>> import tempfile
        >>> from pathlib import Path
        >>> from fmpgnn.experiments import read_tables
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     nodes, edges = Path(folder, "nodes.csv"), Path(folder, "edges.csv")
        ...     _ = nodes.write_text("id,age,role\n007,41,spy\n7,29,cook\nx,35,\n")
        ...     _ = edges.write_text("source,target\n007,x\n")
        ...     data = read_tables(nodes, edges, "role")
        >>> data.ids, data.y, data.encoding.outputs
        (['007', '7', 'x'], tensor([ 1,  0, -1]), ['cook', 'spy'])
    """
    require("pyarrow", "tables")
    from fmpgnn.experiments.data.tables import graph

    if ends is not None and (isinstance(ends, str) or len(ends) != 2 or ends[0] == ends[1]):
        raise ValueError(f"ends must name two different columns, got {ends!r}")
    files = graph.Files(Path(nodes).expanduser(), Path(edges).expanduser(), id, ends, weight, drop_unknown)
    if encoding is not None:
        return graph.for_prediction(files, encoding)
    if not target:
        raise ValueError("name the column to learn with --target")
    if task is not None:
        check_option("task", task, METRICS)
    return graph.for_training(files, _listed(target), task, _listed(ignore), _listed(categories))


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
