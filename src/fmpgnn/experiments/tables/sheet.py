"""A CSV or Parquet file as named columns, with the place of each row for error messages."""

import csv
import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

_DELIMITERS = ",;\t|"
# The header may follow a title of up to this many lines.
_TITLE_LINES = 50
# Arrow needs room for a whole row in each block.
_BLOCK_BYTES = 2**23
_NOT_UTF8 = 'is not UTF-8 text; save it as "CSV UTF-8", or as Parquet'


def key_of(name: str) -> str:
    """Names match whatever their letter case and the spaces around them."""
    return name.strip().casefold()


class Sheet:
    """A table that has the ``required`` columns. Rows that are wholly empty are left out."""

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path, self.delimiter, self._header_line = path, "", 0
        try:
            with path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
            table = self._read_parquet() if is_parquet else self._read_csv(required)
        except UnicodeDecodeError:
            raise ValueError(f"{path} {_NOT_UTF8}") from None
        except (pa.ArrowException, csv.Error) as error:
            cause = _NOT_UTF8 if "UTF8" in str(error) else f"cannot be read: {str(error).splitlines()[0]}"
            raise ValueError(f"{path} {cause}") from None
        self._columns: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        self._records = np.arange(table.num_rows)
        for number, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True), 1):
            self._add(number, name, column)
        self.require(required)
        self._drop_empty_rows(required[0])

    def __len__(self) -> int:
        return len(self._records)

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            if key_of(name) not in self.names:
                found = list(self.names.values())
                listed = ", ".join(map(repr, found[:12])) + ", …" * (len(found) > 12)
                raise ValueError(f"{self.path} has no column {name!r}; it has {listed}")

    def stored(self, name: str) -> Any:
        """A column in the file's own type, which for CSV is text."""
        return self._columns[key_of(name)]

    def text(self, name: str) -> Any:
        """A column as text without spaces around it, and null where it is empty."""
        try:
            return trimmed(self.stored(name))
        except pa.ArrowException:
            raise ValueError(
                f"column {name!r} of {self.path} holds {self.stored(name).type}, not single numbers or text; "
                f"give each number a column of its own, or pass --ignore {name}"
            ) from None

    def refuse(self, name: str, is_wrong: Any, problem: str) -> None:
        """Raise for the first row at which ``is_wrong`` holds, if there is one."""
        row = pc.index(pa.array(is_wrong) if isinstance(is_wrong, np.ndarray) else is_wrong, True).as_py()
        if row >= 0:
            value = self.text(name)[row].as_py()
            cell = "an empty cell" if value is None else repr(value[:60])
            raise ValueError(f"{self.path}, {self.place(row)}, column {name!r}: {cell} {problem}")

    def place(self, row: int) -> str:
        if not self.delimiter:
            return f"row {self._records[row] + 1}"
        return f"line {next(itertools.islice(self._lines_and_cells(), int(self._records[row]), None))[0]}"

    def _lines_and_cells(self, strict: bool = False) -> Any:
        """Each record and its first line. Arrow counts no lines, and a quoted cell may span several."""
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            lines, line = itertools.islice(file, self._header_line, None), self._header_line + 1
            reader = csv.reader(lines, delimiter=self.delimiter, strict=strict)
            try:
                for cells in reader:
                    if not (len(cells) == 1 and cells[0].isspace()):
                        yield line, cells
                    line = self._header_line + reader.line_num + 1
            except csv.Error:
                raise ValueError(
                    f"{self.path}, line {line}: a quote opens, and does not close its cell"
                ) from None

    def _read_parquet(self) -> Any:
        table = pyarrow.parquet.ParquetFile(self.path).read()
        return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])

    def _read_csv(self, required: Sequence[str]) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        header = self._find_header(required)
        places = [str(place) for place in range(len(header))]
        try:
            table = pyarrow.csv.read_csv(
                self.path,
                pyarrow.csv.ReadOptions(
                    skip_rows=self._header_line, column_names=places, block_size=_BLOCK_BYTES
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
            )
        except pa.ArrowInvalid:
            if self._count_records(len(header)):
                raise
            table = pa.table(dict.fromkeys(places, pa.array([], pa.string())))
        # Arrow lets a quote that is never closed take the rest of the file.
        if table.num_rows and "\n" in table.columns[-1][-1].as_py():
            self._count_records(len(header))
        return table.rename_columns(header)

    def _count_records(self, width: int) -> int:
        """Slow, but it names the line of a fault."""
        count = 0
        for line, cells in self._lines_and_cells(strict=True):
            count += 1
            if cells and len(cells) != width:
                raise ValueError(
                    f"{self.path}, line {line}: {len(cells)} cells, but the header has {width}; "
                    f"remove the line if it is no data, or quote cells that hold {self.delimiter!r}"
                )
        return count

    def _find_header(self, required: Sequence[str]) -> list[str]:
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(itertools.islice(file, _TITLE_LINES))
        if not lines:
            raise ValueError(f"{self.path} is empty; its header must name {' and '.join(required)}")
        wanted, best, header = set(map(key_of, required)), (-1, 0), []
        for skipped, delimiter in itertools.product(range(len(lines)), _DELIMITERS):
            reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
            cells = next(reader)
            found = len(wanted.intersection(map(key_of, cells)))
            # If no line has them all, the widest shows what is missing.
            if (fit := (found, 0 if found == len(wanted) else len(cells))) > best:
                best, header, self.delimiter, self._header_line = (
                    fit,
                    cells,
                    delimiter,
                    skipped + reader.line_num,
                )
        return header

    def _add(self, number: int, name: str, column: Any) -> None:
        if not name.strip():
            if trimmed(column).null_count < len(column):
                raise ValueError(
                    f"column {number} of {self.path} has no name; name it, or remove it (pandas: index=False)"
                )
        elif key_of(name) in self.names:
            raise ValueError(f"{self.path} has two columns called {name.strip()!r}; rename one")
        else:
            self._columns[key_of(name)], self.names[key_of(name)] = column, name.strip()

    def _drop_empty_rows(self, key: str) -> None:
        lacks_key = self.text(key).is_null()
        if pc.any(lacks_key).as_py():
            suspects = [column.filter(lacks_key) for column in self._columns.values()]
            empty = [(trimmed(part) if self.delimiter else part).is_null() for part in suspects]
            kept = ~lacks_key.to_numpy()
            kept[~kept] = ~functools.reduce(pc.and_, empty).to_numpy()
            self._records = self._records[kept]
            for name, column in self._columns.items():
                self._columns[name] = column.filter(kept)


def trimmed(column: Any) -> Any:
    if pa.types.is_floating(column.type):
        # pandas turns a column of whole numbers into floats for the sake of one gap.
        column = pc.if_else(pc.is_nan(column), None, column)
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    column = column.cast(pa.string())
    if pc.any(pc.starts_with(column, ' "')).as_py():  # Arrow sees no quote that follows a space.
        column = pc.replace_substring_regex(column, r'^ "(.*)"\s*$', r"\1")
    text = pc.utf8_trim_whitespace(column)
    is_empty = pc.equal(text, "")
    return pc.if_else(is_empty, None, text) if pc.any(is_empty).as_py() else text
