"""Target columns as classes, sets of labels or numbers."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from fmpgnn.experiments.data.encoding import Encoding
from fmpgnn.experiments.data.tables.features import groups_nodes, spelled_one_way, warn_of_unseen
from fmpgnn.experiments.data.tables.header import key_of
from fmpgnn.experiments.data.tables.numbers import MISSING, Numbers, numbers, numbers_unless_text
from fmpgnn.experiments.data.tables.sheet import Sheet
from fmpgnn.experiments.data.targets import FEW_CLASSES, task_of
from fmpgnn.limits import MAX_CATEGORIES


class Targets(NamedTuple):
    y: Tensor
    task: str
    outputs: list[str]  # The classes, the labels or the columns.
    columns: list[dict[str, Any]]  # For each, its name, and for numbers their notation and any classes.


def read_targets(sheet: Sheet, names: list[str], task: str | None, is_category: bool) -> Targets:
    """A ``task`` of ``None`` is inferred."""
    if len(names) > 1 and task == "classification":
        raise ValueError(f"task='classification' takes one target column, got {len(names)}")
    if len(names) == 1 and task == "multilabel":
        return _label_lists(sheet, names[0], is_category)
    if len(names) == 1 and task != "regression":
        found = None if is_category else _numbers_or_none(sheet, names[0], task)
        if found is None:
            return _text_classes(sheet, names[0], is_category)
        if (task or task_of(torch.tensor(found.values))) == "classification":
            return _numbered_classes(sheet, names[0], found)
    parsed = [numbers(sheet, name) for name in names]
    columns = [each.values for each in parsed]
    y = torch.from_numpy(np.stack(columns, 1))
    task, is_labelled = task or task_of(y), ~y.isnan().all(1).numpy()
    for name, column in zip(names, columns, strict=True):
        sheet.refuse(name, np.isnan(column) & is_labelled, "stands beside other targets; fill in all or none")
        if task == "multilabel":
            sheet.refuse(name, is_labelled & (column != 0) & (column != 1), "is neither 0 nor 1")
    described = [{"name": name, "notation": each.notation} for name, each in zip(names, parsed, strict=True)]
    return Targets(y, task, names, described)


def _numbers_or_none(sheet: Sheet, name: str, task: str | None) -> Numbers | None:
    try:
        return numbers_unless_text(sheet, name)
    except ValueError:
        # Classes may look nearly like numbers, as 1.2.3 does.
        if task is None and pc.count_distinct(sheet.text(name)).as_py() > FEW_CLASSES:
            raise
        return None


def _numbered_classes(sheet: Sheet, name: str, found: Numbers) -> Targets:
    """Each number keeps its first spelling, so that 1 and 1.0 are one class."""
    known, y = np.flatnonzero(~np.isnan(found.values)), np.full(len(sheet), -1)
    classes, first, y[known] = np.unique(found.values[known], return_index=True, return_inverse=True)
    _check_count(sheet, name, len(first), groups_nodes(len(first), len(known)))
    spellings = sheet.text(name).take(known[first]).to_pylist()
    column = {"name": name, "notation": found.notation, "classes": classes.tolist()}
    return Targets(torch.from_numpy(y), "classification", spellings, [column])


def _text_classes(sheet: Sheet, name: str, is_category: bool) -> Targets:
    text = _words(sheet, name, is_category)
    classes = _distinct(sheet, name, text, is_category)
    codes = pc.index_in(text, classes).fill_null(-1).to_numpy()
    return Targets(
        torch.tensor(codes, dtype=torch.long), "classification", classes.to_pylist(), [{"name": name}]
    )


def _label_lists(sheet: Sheet, name: str, is_category: bool) -> Targets:
    text = _words(sheet, name, is_category)
    labels = _distinct(sheet, name, _listed(text)[1], is_category)
    return Targets(_label_matrix(text, labels), "multilabel", labels.to_pylist(), [{"name": name}])


def _listed(text: Any) -> tuple[Any, Any]:
    """The row and the text of each label in a column of lists."""
    lists = pc.split_pattern_regex(text.combine_chunks(), r"\s*[,;|]\s*")
    entries = pc.list_flatten(lists)
    is_label = pc.not_equal(entries, "")
    return pc.list_parent_indices(lists).filter(is_label), entries.filter(is_label)


def _label_matrix(text: Any, labels: Any) -> Tensor:
    """A row is NaN if its cell is empty, or lists anything but these ``labels``."""
    rows, entries = _listed(text)
    rows, codes = rows.to_numpy(), pc.index_in(entries, labels).fill_null(-1).to_numpy()
    y = np.zeros((len(text), len(labels)), dtype=np.float32)
    y[rows, codes] = 1
    y[rows[codes < 0]] = y[text.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return torch.from_numpy(y)


def known_targets(sheet: Sheet, encoding: Encoding) -> Tensor | None:
    """A later table's targets as training read them, if the model uses them and the table has them."""
    columns = encoding.label_columns
    if columns is None or any(key_of(column["name"]) not in sheet.names for column in columns):
        return None
    first, outputs = columns[0], pa.array(encoding.outputs, pa.string())
    text = sheet.text(first["name"])
    if "notation" in first:
        parsed = [numbers(sheet, column["name"], column["notation"]).values for column in columns]
        if "classes" not in first:
            return torch.from_numpy(np.stack(parsed, 1))
        codes = pc.index_in(pa.array(parsed[0]), pa.array(first["classes"], pa.float64()))
        y = torch.tensor(codes.fill_null(-1).to_numpy(), dtype=torch.long)
    elif encoding.task == "multilabel":
        y = _label_matrix(text, outputs)
    else:
        y = torch.tensor(pc.index_in(text, outputs).fill_null(-1).to_numpy(), dtype=torch.long)
    is_unknown = y < 0 if y.dim() == 1 else y[:, 0].isnan()
    warn_of_unseen(first["name"], text.filter(is_unknown.numpy()).drop_null())
    return y


def _words(sheet: Sheet, name: str, is_category: bool) -> Any:
    text = sheet.text(name)
    if not is_category:
        advice = f"may be a class or a gap; leave an unknown target empty, or pass --categories {name}"
        sheet.refuse(name, pc.is_in(pc.utf8_lower(text), MISSING), advice)
    return text


def _distinct(sheet: Sheet, name: str, text: Any, is_category: bool) -> Any:
    distinct = pc.unique(text).drop_null()
    _check_count(sheet, name, len(distinct))
    return pa.array(spelled_one_way(sheet, name, distinct.to_pylist(), is_category), pa.string())


def _check_count(sheet: Sheet, name: str, count: int, repeat: bool = True) -> None:
    if count > MAX_CATEGORIES or not repeat:
        raise ValueError(
            f"column {name!r} of {sheet.path} holds {count:,} different values; classes may number "
            f"{MAX_CATEGORIES:,}, and must repeat. For numbers, pass --task regression"
        )
