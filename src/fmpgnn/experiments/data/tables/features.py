"""Feature columns as a matrix. How each is encoded is a dict of plain values, which a model file keeps."""

import logging
import math
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch
from torch import Tensor

from fmpgnn.experiments.data.encoding import SPARSE_SHARE, log_degrees
from fmpgnn.experiments.data.tables import dates
from fmpgnn.experiments.data.tables.numbers import numbers, numbers_unless_text
from fmpgnn.experiments.data.tables.sheet import Sheet
from fmpgnn.limits import MAX_CATEGORIES, MAX_DENSE_ENTRIES

Column = dict[str, Any]

# In a table this long, text that seldom repeats names the nodes rather than groups them.
_ROWS_TO_TELL_NAMES = 50
# Of a column with too many categories, this many become features.
_COMMONEST = 100


def groups_nodes(num_distinct: int, num_rows: int) -> bool:
    return num_rows < _ROWS_TO_TELL_NAMES or 2 * num_distinct <= num_rows


def fitted(sheet: Sheet, name: str, is_category: bool) -> tuple[Column, np.ndarray] | None:
    """A column's encoding and its :func:`values`; ``None`` for names and free text."""
    if not is_category and dates.starts_with_a_date(sheet, name):
        return _fitted_numbers(dates.days(sheet, name), {"name": name, "is_date": True})
    if not is_category and (parsed := numbers_unless_text(sheet, name)) is not None:
        return _fitted_numbers(parsed.values, {"name": name, "notation": parsed.notation})
    counts = pc.value_counts(sheet.text(name).drop_null())
    if not (is_category or groups_nodes(len(counts), len(sheet))):
        return None
    column: Column = {"name": name}
    if len(counts) > MAX_CATEGORIES:
        order = [("counts", "descending"), ("values", "ascending")]
        counts, column["is_partial"] = counts.take(pc.sort_indices(counts, order)[:_COMMONEST]), True
    column["categories"] = spelled_one_way(sheet, name, counts.field("values").to_pylist(), is_category)
    return column, values(sheet, column)


def fitted_degrees(edge_index: Tensor, num_nodes: int) -> tuple[Column, np.ndarray]:
    return _fitted_numbers(log_degrees(edge_index, num_nodes).numpy(), {"name": "degree", "is_degree": True})


def degrees(edge_index: Tensor, num_nodes: int, column: Column) -> np.ndarray:
    return _scaled(log_degrees(edge_index, num_nodes).numpy(), column)


def _fitted_numbers(found: np.ndarray, column: Column) -> tuple[Column, np.ndarray]:
    known = found[~np.isnan(found)]
    column |= {"mean": 0.0, "shift": 0.0, "scale": 1.0, "flags_empty": len(known) < len(found)}
    if len(known):
        column["mean"] = float(known.mean())
        # Centring would make sparse features dense.
        if np.count_nonzero(known) < SPARSE_SHARE * len(known) or np.isin(known, (0, 1)).all():
            column["scale"] = float(np.abs(known).max()) or 1.0
        else:
            column |= {"shift": column["mean"], "scale": float(np.ptp(known) and known.std()) or 1.0}
    return column, _scaled(found, column)


def spelled_one_way(sheet: Sheet, name: str, words: list[str], is_exact: bool) -> list[str]:
    """A column's distinct ``words``, sorted. Unless ``is_exact``, two that look like slips are refused."""
    by_key: dict[str, str] = {}
    for word in [] if is_exact else words:
        other = by_key.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip("."), word)
        if other != word:
            advice = (
                f"is spelled {other!r} elsewhere; use one spelling, or keep both with --categories {name}"
            )
            sheet.refuse(name, pc.match_substring(sheet.text(name), word), advice)
    return sorted(words)


def values(sheet: Sheet, column: Column) -> np.ndarray:
    """Scaled numbers with NaN where empty, or the numbers of categories with −1."""
    name = column["name"]
    if column.get("is_date"):
        return _scaled(dates.days(sheet, name), column)
    if "categories" not in column:
        # Models of format 2 kept no notation.
        return _scaled(numbers(sheet, name, column.get("notation")).values, column)
    text = sheet.text(name)
    codes = pc.index_in(text, pa.array(column["categories"], pa.string()))
    if codes.null_count > text.null_count and not column.get("is_partial"):
        warn_of_unseen(name, text.filter(codes.is_null()).drop_null())
    return codes.fill_null(-1).to_numpy()


def warn_of_unseen(name: str, cells: Any) -> None:
    if len(cells):
        message = "fmpgnn: %d cells of column %r, such as %r, were not seen in training, and count as empty"
        logging.getLogger("fmpgnn").warning(message, len(cells), name, cells[0].as_py())


def _scaled(found: np.ndarray, column: Column) -> np.ndarray:
    return ((found - column["shift"]) / column["scale"]).astype(np.float32)


def matrix(columns: list[Column], found: list[np.ndarray]) -> Tensor:
    """``[N, F]``, from the :func:`values` of each column. A large one that is mostly zero is sparse."""
    blocks = [block for pair in zip(columns, found, strict=True) for block in _blocks(*pair)]
    shape = (len(found[0]), sum(block.shape[1] for block in blocks))
    filled = sum(np.count_nonzero(block) if isinstance(block, np.ndarray) else block.nnz for block in blocks)
    if math.prod(shape) > MAX_DENSE_ENTRIES and filled < SPARSE_SHARE * math.prod(shape):
        x = scipy.sparse.hstack([scipy.sparse.csr_array(block) for block in blocks], "csr").tocoo()
        indices = torch.from_numpy(np.stack(x.coords, dtype=np.int64))
        return torch.sparse_coo_tensor(indices, x.data, shape, is_coalesced=True, check_invariants=True)
    by_feature = [block.T if isinstance(block, np.ndarray) else block.T.toarray() for block in blocks]
    return torch.from_numpy(np.concatenate(by_feature)).T.contiguous()


def _blocks(column: Column, found: np.ndarray) -> Iterator[Any]:
    """A column's features in float32: ``[N, 1]`` arrays for numbers, and a sparse one for categories."""
    if "categories" in column:
        (rows,) = np.nonzero(found >= 0)
        entries = (np.ones(len(rows), np.float32), (rows, found[rows]))
        yield scipy.sparse.csr_array(entries, shape=(len(found), len(column["categories"])))
        return
    is_empty = np.isnan(found)
    yield np.where(is_empty, (column["mean"] - column["shift"]) / column["scale"], found)[:, None]
    if column["flags_empty"]:
        yield is_empty[:, None].astype(np.float32)
