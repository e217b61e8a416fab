"""The table of edges, as indices into the table of nodes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from fmpgnn.experiments.data.tables import header
from fmpgnn.experiments.data.tables.header import key_of
from fmpgnn.experiments.data.tables.numbers import Notation, numbers
from fmpgnn.experiments.data.tables.sheet import Sheet

_log = logging.getLogger("fmpgnn")


class Edges(NamedTuple):
    edge_index: Tensor
    weights: Tensor | None
    ends: list[str]  # The columns of the sources and of the targets.
    notations: dict[str, Notation]  # That of the weights, under the name of their column.


class EdgeTable:
    """``ends`` are the columns that the caller names, and ``trained_ends`` those that a model has saved."""

    def __init__(
        self, path: Path, ids: Any, ends: Sequence[str] | None, trained_ends: Sequence[str] = ()
    ) -> None:
        def is_id(cell: str) -> bool:
            return pc.index(ids, cell).as_py() >= 0

        self.ids, expected = ids, ends or trained_ends
        self.sheet = Sheet(path, lambda lines: header.of_edges(lines, expected, is_id), has_comments=True)
        names = list(self.sheet.names.values())
        if ends is not None:
            self.sheet.require(ends)
        found = header.ends_among(names, expected)
        if found is None and (len(names) == 2 or names[:2] == ["1", "2"]):
            found = names[:2]
        if found is None:
            raise ValueError(
                f"{path} has {self.sheet.listed()}; name the edges' two ends with --ends FROM TO"
            )
        if len(self.sheet) == 0:
            raise ValueError(f"{path} has a header, but no edges")
        self.ends = found

    def usual_weight(self) -> str | None:
        return self.sheet.names.get("weight")

    def read(self, weight: str | None, trained: Notation | None, nodes: Path, drop_unknown: bool) -> Edges:
        sheet, wanted = self.sheet, [*self.ends, *([] if weight is None else [weight])]
        sheet.require(wanted)
        if others := [name for key, name in sheet.names.items() if key not in map(key_of, wanted)]:
            message = "fmpgnn: of %s, only %s are read, not %s"
            _log.warning(message, sheet.path, ", ".join(wanted), ", ".join(map(repr, others)))
        index = self._indices(nodes, drop_unknown)
        if weight is None:
            return Edges(torch.from_numpy(index), None, self.ends, {})
        weights, notation = numbers(sheet, weight, trained)
        sheet.refuse(weight, ~(weights >= 0), "is no weight; each edge needs a number of 0 or more")
        return Edges(torch.from_numpy(index), torch.tensor(weights).float(), self.ends, {weight: notation})

    def _indices(self, nodes: Path, drop_unknown: bool) -> np.ndarray:
        sheet, index = self.sheet, np.empty((2, len(self.sheet)), dtype=np.int64)
        for row, end in zip(index, self.ends, strict=True):
            row[:] = pc.index_in(sheet.text(end), self.ids).fill_null(-1).to_numpy()
        is_known = (index >= 0).all(0)
        if is_known.all():
            return index
        count = f"{len(sheet) - is_known.sum():,} of {len(sheet):,} edges"
        if not (drop_unknown and is_known.any()):
            remedy = "pass --drop_unknown to leave them out" if is_known.any() else "check --id and --ends"
            for row, end in zip(index, self.ends, strict=True):
                sheet.refuse(end, row < 0, f"is not an id in {nodes}. {count} have an unknown end; {remedy}")
        _log.warning("fmpgnn: %s have an end that is not in %s, and are left out", count, nodes)
        sheet.keep(is_known)
        return index[:, is_known]
