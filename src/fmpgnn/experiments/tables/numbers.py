"""Numbers as people write them: with either decimal mark, and with their thousands set apart."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmpgnn.experiments.tables.sheet import Sheet, trimmed

MISSING = pa.array(["na", "n/a", "#n/a", "nan", "null", "?"])
_ALSO_MISSING = pa.array([*MISSING.to_pylist(), "none", "-"])
_SWITCHES = pa.array(["false", "true", "no", "yes"])
_SPACES = r" '’\x{a0}\x{202f}"
_OTHER_MARK = {".": ",", ",": "."}
# Such as 5 %, $3 or a date: neither a plain number nor a name.
_DECORATED = r"^[^\pL\d]*\d[^\pL]*$"
# Such as 18-24, <5 or 65+, which are categories.
_RANGE = r"^([<>≤≥]=? ?\d+|\d+ ?[-–] ?\d+|\d+\+)$"
# This many cells settle most questions about a column.
_HEAD = 1000


def _grammar(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_SPACES}]\d{{3}})+"
    return rf"^[-+−]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def numbers(sheet: Sheet, name: str, *, may_be_text: bool = False) -> np.ndarray | None:
    """A column in float64, with NaN where it is empty; ``None`` if it ``may_be_text`` and is."""
    values = _read(sheet, name, may_be_text)
    if values is None:
        return None
    values = values.to_numpy()
    sheet.refuse(name, np.isinf(values), "is not a finite number")
    return values


def _read(sheet: Sheet, name: str, may_be_text: bool) -> Any:
    stored = sheet.stored(name)
    is_numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if any(check(stored.type) for check in is_numeric):
        return stored.cast(pa.float64(), safe=False)
    text = sheet.text(name)
    head_marks = _marks(text[:_HEAD])
    if head_marks == ["."] or ("." in head_marks and not pc.any(pc.match_substring(text, ".")).as_py()):
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            pass

    lower = pc.utf8_lower(text)
    switches = pc.index_in(lower, _SWITCHES)
    if switches.null_count == pc.if_else(pc.is_in(lower, MISSING), None, text).null_count:
        return pc.bit_wise_and(switches, 1).cast(pa.float64())
    text = pc.if_else(pc.is_in(lower, _ALSO_MISSING), None, text)
    marks = _marks(text, _marks(text[:_HEAD]))
    if marks:
        return _converted(text, marks[0] if len(marks) == 1 else _likelier_mark(sheet, name, text))
    is_numberlike = pc.and_not(*(pc.match_substring_regex(text, form) for form in (_DECORATED, _RANGE)))
    if may_be_text and pc.mean(is_numberlike).as_py() < 0.5:
        return None
    fits = max((_fit(text, mark) for mark in ".,"), key=lambda fit: pc.sum(fit).as_py())
    advice = f", or pass --categories {name} or --ignore {name}" if may_be_text else ""
    return sheet.refuse(name, pc.invert(fits), f"is not a plain number like 1234.5; correct it{advice}")


def _fit(text: Any, mark: str) -> Any:
    return pc.match_substring_regex(text, _grammar(mark))


def _marks(text: Any, candidates: Any = ".,") -> list[str]:
    """The decimal marks under which every cell is a number."""
    return [mark for mark in candidates if pc.all(_fit(text, mark), min_count=0).as_py()]


def _likelier_mark(sheet: Sheet, name: str, text: Any) -> str:
    """For a column such as 1,234 and 2,500, which both marks can read."""
    is_marked = pc.match_substring_regex(text, "[.,]")
    if not pc.any(is_marked).as_py():
        return "."
    written = "," if pc.any(pc.match_substring(text, ",")).as_py() else "."
    if written == "." and sheet.delimiter in (",", ""):
        return written
    # Spreadsheets separate by semicolons where the comma is the decimal mark.
    usual = [written] * ((sheet.delimiter, written) == (";", ","))
    others = [
        _marks(trimmed(sheet.stored(other)[:_HEAD]))
        for other in sheet.names
        if sheet.stored(other).type == pa.string()
    ]
    shown = list({marks[0] for marks in others if len(marks) == 1}) or usual
    if len(shown) != 1:
        sheet.refuse(name, is_marked, "may be a fraction or thousands; write numbers like 1234.5")
    return shown[0]


def _converted(text: Any, mark: str) -> Any:
    groups = f"[{_OTHER_MARK[mark]}{_SPACES}]"
    if pc.any(pc.match_substring_regex(text, f"{groups}|−")).as_py():
        text = pc.replace_substring(pc.replace_substring_regex(text, groups, ""), "−", "-")
    return pc.replace_substring(text, mark, ".").cast(pa.float64())
