"""Target columns as classes, sets of labels or numbers."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from fmpgnn.experiments.objectives import FEW_CLASSES, task_of
from fmpgnn.experiments.tables.numbers import MISSING, numbers
from fmpgnn.experiments.tables.sheet import Sheet
from fmpgnn.limits import MAX_CATEGORIES


class Targets(NamedTuple):
    y: Tensor
    task: str
    outputs: list[str]  # The classes, the labels or the columns.


def read_targets(sheet: Sheet, names: list[str], task: str | None, is_category: bool) -> Targets:
    """A ``task`` of ``None`` is inferred."""
    if len(names) > 1 and task == "classification":
        raise ValueError(f"task='classification' takes one target column, got {len(names)}")
    if len(names) == 1 and task == "multilabel":
        return _label_lists(sheet, names[0])
    if len(names) == 1 and (task == "classification" or (task is None and is_category)):
        return _classes(sheet, names[0], is_category)
    may_be_classes = len(names) == 1 and task is None
    try:
        found: list[Any] = [numbers(sheet, name, may_be_text=may_be_classes) for name in names]
    except ValueError:
        # Classes may look nearly like numbers, as 1+ does.
        if not may_be_classes or pc.count_distinct(sheet.text(names[0])).as_py() > FEW_CLASSES:
            raise
        found = [None]
    if found[0] is None:
        return _classes(sheet, names[0], is_category)
    y = torch.from_numpy(np.stack(found, 1))
    task = task or task_of(y)
    if task == "classification":
        return _classes(sheet, names[0], is_category, found[0])
    is_labelled = ~y.isnan().all(1).numpy()
    for name, column in zip(names, found, strict=True):
        sheet.refuse(name, np.isnan(column) & is_labelled, "stands beside other targets; fill in all or none")
        if task == "multilabel":
            sheet.refuse(name, is_labelled & (column != 0) & (column != 1), "is neither 0 nor 1")
    return Targets(y, task, names)


def _classes(sheet: Sheet, name: str, is_category: bool, as_numbers: np.ndarray | None = None) -> Targets:
    text = sheet.text(name)
    if as_numbers is not None:
        # Each number keeps its first spelling, so that 1 and 1.0 are one class.
        known = np.flatnonzero(~np.isnan(as_numbers))
        _, first, codes = np.unique(as_numbers[known], return_index=True, return_inverse=True)
        y = torch.full((len(sheet),), -1).index_put_((torch.from_numpy(known),), torch.from_numpy(codes))
        return Targets(y, "classification", text.take(known[first]).to_pylist())
    if not is_category:
        advice = f"may be a class or a gap; leave an unknown target empty, or pass --categories {name}"
        sheet.refuse(name, pc.is_in(pc.utf8_lower(text), MISSING), advice)
    classes = _distinct(sheet, name, text)
    codes = pc.index_in(text, classes).fill_null(-1).to_numpy()
    return Targets(torch.tensor(codes, dtype=torch.long), "classification", classes.to_pylist())


def _label_lists(sheet: Sheet, name: str) -> Targets:
    text = sheet.text(name).combine_chunks()
    lists = pc.split_pattern_regex(text, r"\s*[;|]\s*")
    entries = pc.list_flatten(lists)
    is_label = pc.not_equal(entries, "")
    rows, entries = pc.list_parent_indices(lists).filter(is_label), entries.filter(is_label)
    labels = _distinct(sheet, name, entries)
    y = np.zeros((len(sheet), len(labels)), dtype=np.float32)
    y[rows.to_numpy(), pc.index_in(entries, labels).to_numpy()] = 1
    y[text.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return Targets(torch.from_numpy(y), "multilabel", labels.to_pylist())


def _distinct(sheet: Sheet, name: str, text: Any) -> Any:
    distinct = pc.unique(text).drop_null()
    if len(distinct) > MAX_CATEGORIES:
        raise ValueError(
            f"column {name!r} of {sheet.path} holds {len(distinct):,} different classes, over the limit of "
            f"{MAX_CATEGORIES:,}; for numbers, pass --task regression"
        )
    return pa.array(sorted(distinct.to_pylist()), pa.string())
