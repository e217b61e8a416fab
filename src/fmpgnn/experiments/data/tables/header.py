"""Where the rows of a text file start, what parts their cells, and what the columns are called."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# This delimiter stands for any run of spaces and tabs.
SPACES = " "
COMMENT_MARKS = ("#", "%")
_DELIMITERS = ",;\t|"
_ID_NAMES = ("id", "node", "nodeid", "vertex")
_END_NAMES = (
    ("source", "target"), ("source", "destination"), ("src", "dst"), ("from", "to"),
    ("fromnodeid", "tonodeid"), ("startid", "endid"), ("node1", "node2"), ("id1", "id2"), ("u", "v"),
)  # fmt: skip


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines: int  # How many precede the first row.


def key_of(name: str) -> str:
    """Names match whatever their letter case and the spaces around them."""
    return name.strip().casefold()


def _by_plain_name(names: Sequence[str]) -> dict[str, str]:
    """Under their letters and digits alone, so that ``~from`` and ``Node_1`` are known."""
    return {re.sub(r"[\W_]", "", key_of(name)): name for name in reversed(names)}


def id_among(names: Sequence[str]) -> str | None:
    exact, plain = [name for name in names if key_of(name) == "id"], _by_plain_name(names)
    usual = [*exact, *(plain[name] for name in _ID_NAMES if name in plain)]
    suffixed = [name for name in names if re.search(r"[\W_]id$", key_of(name))]
    if usual:
        return usual[0]
    return suffixed[0] if len(suffixed) == 1 else None


def ends_among(names: Sequence[str], known: Sequence[str] = ()) -> list[str] | None:
    """The columns of the edges' sources and targets: the ``known`` ones, or else a usual pair."""
    if known and set(map(key_of, known)) <= set(map(key_of, names)):
        return list(known)
    plain = _by_plain_name(names)
    pairs = ([plain[name] for name in pair] for pair in _END_NAMES if plain.keys() >= set(pair))
    return next(pairs, None)


def _candidates(lines: list[str]) -> Iterator[Header]:
    """Each line as a header, under each delimiter. Spaces come last, as they also part a title's words."""
    for skipped, delimiter in itertools.product(range(len(lines)), _DELIMITERS):
        reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
        yield Header(next(reader), delimiter, skipped + reader.line_num)
    for number, line in enumerate(lines, 1):
        if not line.startswith(COMMENT_MARKS):
            yield Header(line.split(), SPACES, number)


def of_nodes(lines: list[str], required: Sequence[str]) -> Header:
    wanted = set(map(key_of, required))

    def fit(header: Header) -> tuple[int, ...]:
        found, width = len(wanted.intersection(map(key_of, header.names))), len(header.names)
        is_delimited, has_id = width > 1 and header.delimiter != SPACES, id_among(header.names) is not None
        # If no line has them all, the widest shows what is missing.
        return found, is_delimited, has_id, 0 if found == len(wanted) else width

    return max(_candidates(lines), key=fit)


def of_edges(lines: list[str], ends: Sequence[str], is_id: Callable[[str], bool]) -> Header:
    """The line that names the edges' ends, or else the first. If that is an edge, the names are 1, 2, …"""
    candidates = list(_candidates(lines))
    for header in candidates:
        if (names := ends_among(header.names, ends)) and not all(is_id(name.strip()) for name in names):
            return header
    rows = [row for row in candidates if row.names and not row.names[0].startswith(COMMENT_MARKS)]
    first = min(rows or candidates, key=lambda row: (len(row.names) < 2, row.lines))
    if any(is_id(cell.strip()) for cell in first.names[:2]):
        return Header([str(place + 1) for place in range(len(first.names))], first.delimiter, first.lines - 1)
    return first
