"""The two tables as one ``Data``."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch_geometric.data import Data

from fmpgnn.experiments.data.encoding import Encoding
from fmpgnn.experiments.data.splits import PARTS
from fmpgnn.experiments.data.tables import features, header
from fmpgnn.experiments.data.tables.edges import Edges, EdgeTable
from fmpgnn.experiments.data.tables.header import key_of
from fmpgnn.experiments.data.tables.sheet import Sheet
from fmpgnn.experiments.data.tables.targets import known_targets, read_targets

_PART_NAMES = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
_SUMS = ("total", "totals", "grand total", "sum")
_log = logging.getLogger("fmpgnn")


class Files(NamedTuple):
    """The two tables, and what the caller says of how they link."""

    nodes: Path
    edges: Path
    id: str | None
    ends: Sequence[str] | None
    weight: str | None
    drop_unknown: bool


def for_training(
    files: Files, targets: Sequence[str], task: str | None, ignore: Sequence[str], categories: Sequence[str]
) -> Data:
    sheet, id_column, ids = _nodes(files, targets)
    sheet.require([*ignore, *categories])
    target_keys, category_keys = list(dict.fromkeys(map(key_of, targets))), set(map(key_of, categories))
    target_names = [sheet.names[key] for key in target_keys]
    y, task, outputs, label_columns = read_targets(sheet, target_names, task, target_keys[0] in category_keys)

    unused = {key_of(id_column), *target_keys, *map(key_of, ignore)}
    has_split = "split" in sheet.names.keys() - unused - category_keys
    masks = _training_masks(sheet, y) if has_split else {}
    names = [
        name for key, name in sheet.names.items() if key not in unused and not (has_split and key == "split")
    ]
    fitted = {name: features.fitted(sheet, name, key_of(name) in category_keys) for name in names}
    del sheet
    if texts := [repr(name) for name, pair in fitted.items() if pair is None]:
        _log.warning("fmpgnn: left out %s, whose texts seldom repeat; see --categories", ", ".join(texts))

    table = EdgeTable(files.edges, ids, files.ends)
    edges = table.read(files.weight or table.usual_weight(), None, files.nodes, files.drop_unknown)
    del table
    _refuse_a_sum(files.nodes, ids, edges)
    pairs = [pair for pair in fitted.values() if pair] or [
        features.fitted_degrees(edges.edge_index, len(ids))
    ]
    columns, x = [column for column, _ in pairs], features.matrix(*map(list, zip(*pairs, strict=True)))
    encoding = Encoding(
        columns, target_names, task, outputs, edges.notations, id_column, tuple(edges.ends), label_columns
    )
    return Data(
        x, edges.edge_index, y=y, edge_weight=edges.weights, ids=ids.to_pylist(), encoding=encoding, **masks
    )


def for_prediction(files: Files, encoding: Encoding) -> Data:
    columns = [column for column in encoding.features if not column.get("is_degree")]
    sheet, _, ids = _nodes(files, [column["name"] for column in columns], encoding.id_column)
    found = [features.values(sheet, column) for column in columns]
    y = known_targets(sheet, encoding)
    masks = _masks(sheet) if y is not None and "split" in sheet.names else {}
    del sheet
    table = EdgeTable(files.edges, ids, files.ends, encoding.ends)
    if encoding.edge_columns is None:
        weight, notation = table.usual_weight(), None
    else:
        weight, notation = next(iter(encoding.edge_columns.items()), (None, None))
        if files.weight is not None and weight is None:
            raise ValueError("the model was trained without edge weights, so --weight does not apply")
    edges = table.read(files.weight or weight, notation, files.nodes, files.drop_unknown)
    del table
    _refuse_a_sum(files.nodes, ids, edges)
    x = features.matrix(
        encoding.features, found or [features.degrees(edges.edge_index, len(ids), *encoding.features)]
    )
    return Data(
        x, edges.edge_index, y=y, edge_weight=edges.weights, ids=ids.to_pylist(), encoding=encoding, **masks
    )


def _nodes(files: Files, required: Sequence[str], trained_id: str | None = None) -> tuple[Sheet, str, Any]:
    """The table, the name of its column of ids, and those."""
    path, expected = files.nodes, files.id or trained_id
    sheet = Sheet(path, lambda lines: header.of_nodes(lines, [*required, *([expected] if expected else [])]))
    sheet.require([*required, *([files.id] if files.id else [])])
    others = [name for key, name in sheet.names.items() if key not in map(key_of, required)]
    name = sheet.names.get(key_of(expected or "")) or header.id_among(others)
    if name is None:
        raise ValueError(f"{path} has {sheet.listed()}; name the column of the nodes' ids with --id")
    if len(sheet) == 0:
        raise ValueError(f"{path} has a header, but no nodes")
    ids = sheet.text(name).combine_chunks()
    sheet.refuse(name, ids.is_null(), "cannot be an id")
    first = pc.index_in(ids, ids).to_numpy()
    repeats = first != np.arange(len(ids))
    if repeats.any():
        sheet.refuse(
            name, repeats, f"is repeated from {sheet.place(first[repeats.argmax()])}; ids must differ"
        )
    return sheet, name, ids


def _refuse_a_sum(path: Path, ids: Any, edges: Edges) -> None:
    if (last := ids[-1].as_py()).casefold() in _SUMS and not (edges.edge_index == len(ids) - 1).any():
        raise ValueError(f"the last row of {path}, {last!r}, has no edges and looks like a sum; remove it")


def _masks(sheet: Sheet) -> dict[str, Tensor]:
    known = pc.index_in(pc.utf8_lower(sheet.text("split")), pa.array(list(_PART_NAMES)))
    parts = torch.tensor([*_PART_NAMES.values(), -1])[known.fill_null(-1).to_numpy().copy()]
    return {f"{name}_mask": parts == part for part, name in enumerate(PARTS)}


def _training_masks(sheet: Sheet, y: Tensor) -> dict[str, Tensor]:
    text = pc.utf8_lower(sheet.text("split"))
    is_wrong = pc.and_not(text.is_valid(), pc.is_in(text, pa.array(list(_PART_NAMES))))
    sheet.refuse("split", is_wrong, "is not train, val or test")
    is_labelled = ~y.isnan().any(1) if y.dim() == 2 else y >= 0
    masks = {name: mask & is_labelled for name, mask in _masks(sheet).items()}
    for part in PARTS:
        if not masks[f"{part}_mask"].any():
            raise ValueError(
                f"no node of {sheet.path} has both a target and the split {part!r}; add some, or pass "
                "--ignore split to have splits made"
            )
    return masks
