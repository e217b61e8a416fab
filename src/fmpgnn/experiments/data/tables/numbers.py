"""Numbers as people write them: with either decimal mark, and with their thousands set apart."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmpgnn.experiments.data.tables.sheet import Sheet, trimmed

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


# Which of "." and "," a column holds, each with its meaning: "decimal" or "thousands".
Notation = dict[str, str]


class Numbers(NamedTuple):
    values: np.ndarray  # In float64, with NaN where a cell is empty.
    notation: Notation


def _grammar(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_SPACES}]\d{{3}})+"
    return rf"^[-+−]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def numbers(sheet: Sheet, name: str, trained: Notation | None = None) -> Numbers:
    """A column of numbers. With the notation that a model was ``trained`` on, nothing is guessed."""
    found = _read(sheet, name, trained, may_be_text=False)
    assert found is not None
    return found


def numbers_unless_text(sheet: Sheet, name: str) -> Numbers | None:
    return _read(sheet, name, None, may_be_text=True)


def _read(sheet: Sheet, name: str, trained: Notation | None, may_be_text: bool) -> Numbers | None:
    def checked(column: Any, notation: Notation) -> Numbers:
        values = column.cast(pa.float64(), safe=False).to_numpy()
        sheet.refuse(name, np.isinf(values), "is not a finite number")
        return Numbers(values, notation)

    stored = sheet.stored(name)
    is_numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if any(check(stored.type) for check in is_numeric):
        return checked(stored, {})
    text = sheet.text(name)
    head_marks, has_point = _marks(text[:_HEAD]), _holds(text, ".")
    points_are_decimal = head_marks == ["."] and (trained or {}).get(".") != "thousands"
    if points_are_decimal or ("." in head_marks and not has_point):
        with suppress(pa.ArrowInvalid):
            return checked(text, {".": "decimal"} if has_point else {})

    lower = pc.utf8_lower(text)
    switches = pc.index_in(lower, _SWITCHES)
    if switches.null_count == pc.if_else(pc.is_in(lower, MISSING), None, text).null_count:
        return checked(pc.bit_wise_and(switches, 1), {})
    text = pc.if_else(pc.is_in(lower, _ALSO_MISSING), None, text)
    if marks := _marks(text, _marks(text[:_HEAD])):
        mark = _decimal_mark(sheet, name, text, marks, trained)
        meanings = {mark: "decimal", _OTHER_MARK[mark]: "thousands"}
        return checked(_plain(text, mark), {sign: meanings[sign] for sign in ".," if _holds(text, sign)})
    is_numberlike = pc.and_not(*(pc.match_substring_regex(text, form) for form in (_DECORATED, _RANGE)))
    if may_be_text and pc.mean(is_numberlike).as_py() < 0.5:
        return None
    fits = max((_fit(text, mark) for mark in ".,"), key=lambda fit: pc.sum(fit).as_py())
    advice = f", or pass --categories {name} or --ignore {name}" if may_be_text else ""
    sheet.refuse(name, pc.invert(fits), f"is not a plain number like 1234.5; correct it{advice}")
    return None


def _holds(text: Any, sign: str) -> bool:
    return bool(pc.any(pc.match_substring(text, sign)).as_py())


def _fit(text: Any, mark: str) -> Any:
    return pc.match_substring_regex(text, _grammar(mark))


def _marks(text: Any, candidates: Any = ".,") -> list[str]:
    """The decimal marks under which every cell is a number."""
    return [mark for mark in candidates if pc.all(_fit(text, mark), min_count=0).as_py()]


def _decimal_mark(sheet: Sheet, name: str, text: Any, marks: list[str], trained: Notation | None) -> str:
    """One of the ``marks`` that fit. A cell such as 1,234 has a reading under each."""
    for sign, meaning in (trained or {}).items():
        is_ambiguous = pc.match_substring_regex(text, rf"^[-+−]?[1-9]\d{{0,2}}[{sign}]\d{{3}}([eE].*)?$")
        if pc.any(is_ambiguous).as_py():
            mark = sign if meaning == "decimal" else _OTHER_MARK[sign]
            advice = (
                f"has another decimal mark than the {mark!r} of training; write the column as it was then"
            )
            sheet.refuse(name, pc.invert(_fit(text, mark)), advice)
            return mark
    if len(marks) == 1:
        return marks[0]
    if not _holds(text, ",") and (sheet.delimiter in (",", "") or not _holds(text, ".")):
        return "."
    guesses = _marks_of_other_columns(sheet) if trained is None else set()
    if trained is None and not guesses and sheet.delimiter == ";" and _holds(text, ","):
        return ","  # Spreadsheets separate by semicolons where the comma is the decimal mark.
    if len(guesses) != 1:
        is_marked = pc.match_substring_regex(text, "[.,]")
        sheet.refuse(name, is_marked, "may be a fraction or thousands; write numbers like 1234.5")
    return guesses.pop()


def _marks_of_other_columns(sheet: Sheet) -> set[str]:
    columns = [sheet.stored(name) for name in sheet.names]
    fitting = [_marks(trimmed(column[:_HEAD])) for column in columns if column.type == pa.string()]
    return {marks[0] for marks in fitting if len(marks) == 1}


def _plain(text: Any, mark: str) -> Any:
    groups = f"[{_OTHER_MARK[mark]}{_SPACES}]"
    if pc.any(pc.match_substring_regex(text, f"{groups}|−")).as_py():
        text = pc.replace_substring(pc.replace_substring_regex(text, groups, ""), "−", "-")
    return pc.replace_substring(text, mark, ".")
