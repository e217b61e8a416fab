"""Dates and times in ISO's form, the one that has no second reading."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmpgnn.experiments.data.tables.numbers import MISSING
from fmpgnn.experiments.data.tables.sheet import Sheet

_ZONE = r"(Z|[-+]\d\d(:?\d\d)?)"
_DATE = rf"^\d{{4}}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?{_ZONE}?)?$"
_SECONDS_IN_A_DAY = 86_400


def starts_with_a_date(sheet: Sheet, name: str) -> bool:
    if pa.types.is_floating(kind := sheet.stored(name).type) or pa.types.is_integer(kind):
        return False
    return bool(pc.any(pc.match_substring_regex(sheet.text(name).drop_null()[:10], _DATE)).as_py())


def days(sheet: Sheet, name: str) -> np.ndarray:
    """Days since 1970, with NaN where a cell is empty. A time without a zone counts as UTC."""
    text = sheet.text(name)
    text = pc.if_else(pc.is_in(pc.utf8_lower(text), MISSING), None, text)
    advice = f"is not a date like 2024-01-31; correct it, or pass --ignore {name}"
    sheet.refuse(name, pc.invert(pc.match_substring_regex(text, _DATE)), advice)
    # Arrow takes only whole seconds here, and needs a zone in every cell or in none.
    for form, replacement in ((r"\.\d+", ""), (r"^(.{10})$", r"\1 00:00"), (r"^(.{16}(:\d\d)?)$", r"\1Z")):
        text = pc.replace_substring_regex(text, form, replacement)
    try:
        seconds = text.cast(pa.timestamp("s", "UTC")).cast(pa.int64())
    except pa.ArrowInvalid as error:
        cell = str(error).split("'")[1]
        raise ValueError(f"column {name!r} of {sheet.path} holds {cell!r}, which is in no calendar") from None
    return seconds.cast(pa.float64()).to_numpy() / _SECONDS_IN_A_DAY
