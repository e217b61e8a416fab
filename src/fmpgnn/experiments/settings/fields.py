"""How a setting is declared: its default, its help, and the values that it takes."""

import dataclasses
import math
import typing
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from fmpgnn.graph.validation import check_option


class Needs(NamedTuple):
    """What a setting has no effect without."""

    text: str
    is_met: Callable[[Any], object]


def setting(
    default: Any,
    text: str,
    *flags: str,
    parse: Callable | None = None,
    choices: Sequence[str] | None = None,
    needs: Needs | None = None,
) -> Any:
    metadata = {"help": text, "flags": flags, "parse": parse or type(default)}
    return dataclasses.field(default=default, metadata=metadata | {"choices": choices, "needs": needs})


def number_or(*words: str) -> Callable[[str], float | str]:
    def number(text: str) -> float | str:
        return text if text in words else float(text)

    return number


def check_value(field: dataclasses.Field, value: object) -> None:
    parse = field.metadata["parse"]
    if value is None and type(None) in typing.get_args(field.type):
        return
    if parse is bool:
        wanted, is_right = "true or false", isinstance(value, bool)
    elif parse is str:
        wanted, is_right = "text", isinstance(value, str)
    elif isinstance(value, str) and parse not in (int, float):
        wanted, is_right = field.metadata["help"].rpartition(": ")[2], _parses(parse, value)
    else:
        kind, wanted = (Integral, "a whole number") if parse is int else (Real, "a number")
        is_right = isinstance(value, kind) and not isinstance(value, bool)
    if not is_right:
        raise ValueError(f"{field.name} must be {wanted}, got {value!r}")
    if field.metadata["choices"]:
        check_option(field.name, value, field.metadata["choices"])


def _parses(parse: Callable, text: str) -> bool:
    """Whether ``text`` is one of a setting's words. JSON has no infinity, so that is one too."""
    try:
        return parse(text) in (text, math.inf)
    except ValueError:
        return False
