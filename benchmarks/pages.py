"""CSV files in, and Markdown tables out."""

import csv
import re
from collections import defaultdict


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def grouped(cells, key):
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return groups


def markdown(header, rows):
    return "".join(
        "| " + " | ".join(map(str, row)) + " |\n" for row in (header, ["---"] * len(header), *rows)
    )


def pivot(cells, row, column, entry, corner=""):
    """A table with ``entry(cells)`` wherever cells share a row and a column."""
    columns, groups = list(grouped(cells, column)), grouped(cells, lambda cell: (row(cell), column(cell)))
    rows = [
        [r, *(entry(groups[r, c]) if (r, c) in groups else "" for c in columns)] for r in grouped(cells, row)
    ]
    return markdown([corner, *columns], rows)


def filled(page, tables):
    """The text of ``page``, with its marked tables replaced where ``tables`` has them."""
    marked = r"<!-- (\w+) -->\n(?:\|.*\n|\n)*<!-- end -->"
    return re.sub(
        marked,
        lambda m: f"<!-- {m[1]} -->\n\n{tables[m[1]]}\n<!-- end -->" if m[1] in tables else m[0],
        page.read_text(encoding="utf-8"),
    )
