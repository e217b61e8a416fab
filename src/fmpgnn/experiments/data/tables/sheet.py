"""A text or Parquet file as named columns, with the place of each row for error messages."""

import csv
import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fmpgnn.experiments.data.tables.header import COMMENT_MARKS, SPACES, Header, key_of

# The header may follow a title of up to this many lines.
_TITLE_LINES = 50
# Arrow needs room for a whole row in each block.
_BLOCK_BYTES = 2**23
_NO_DELIMITER = "\x1f"
_NOT_UTF8 = 'is not UTF-8 text; save it as "CSV UTF-8", or as Parquet'


class Sheet:
    """A table, without its wholly empty rows. ``find_header`` gets the first lines of a text file."""

    def __init__(
        self, path: Path, find_header: Callable[[list[str]], Header], has_comments: bool = False
    ) -> None:
        self.path, self.delimiter, self._header_line = path, "", 0
        self._comment_marks = COMMENT_MARKS if has_comments else ()
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        try:
            table = self._read_parquet() if is_parquet else self._read_text(find_header)
        except UnicodeDecodeError:
            raise ValueError(f"{path} {_NOT_UTF8}") from None
        except (pa.ArrowException, csv.Error, OSError) as error:
            cause = _NOT_UTF8 if "UTF8" in str(error) else f"cannot be read: {str(error).splitlines()[0]}"
            raise ValueError(f"{path} {cause}") from None
        self._columns: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        self._records = np.arange(table.num_rows)
        for number, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True), 1):
            self._add(number, name, column)
        if self._columns:
            self._drop_empty_rows()

    def __len__(self) -> int:
        return len(self._records)

    def listed(self) -> str:
        found = list(self.names.values())
        return ", ".join(map(repr, found[:12])) + ", …" * (len(found) > 12) or "no columns"

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            if key_of(name) not in self.names:
                raise ValueError(f"{self.path} has no column {name!r}; it has {self.listed()}")

    def keep(self, rows: np.ndarray) -> None:
        self._records = self._records[rows]
        self._columns = {key: column.filter(rows) for key, column in self._columns.items()}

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

    def _open(self) -> TextIO:
        # Arrow unpacks a file by its suffix, such as .gz.
        return io.TextIOWrapper(pa.input_stream(self.path), encoding="utf-8-sig", newline="")

    def _is_skipped(self, text: str) -> bool:
        """Whether a line of the wrong width is blank or a comment."""
        return not text.strip() or text.startswith(self._comment_marks)

    def _lines_and_cells(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each record and its first line. Arrow counts no lines, and a quoted cell may span several."""
        with self._open() as file:
            lines, line = itertools.islice(file, self._header_line, None), self._header_line + 1
            if self.delimiter == SPACES:
                numbered = enumerate(map(str.strip, lines), line)
                yield from ((number, text.split()) for number, text in numbered if not self._is_skipped(text))
                return
            reader = csv.reader(lines, delimiter=self.delimiter, strict=strict)
            try:
                for cells in reader:
                    if len(cells) in (0, self._width) or not self._is_skipped(self.delimiter.join(cells)):
                        yield line, cells
                    line = self._header_line + reader.line_num + 1
            except csv.Error:
                raise ValueError(
                    f"{self.path}, line {line}: a quote opens, and does not close its cell"
                ) from None

    def _read_parquet(self) -> Any:
        table = pyarrow.parquet.ParquetFile(self.path).read()
        return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])

    def _read_text(self, find_header: Callable[[list[str]], Header]) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        with self._open() as file:
            lines = list(itertools.islice(file, _TITLE_LINES))
        if not lines:
            raise ValueError(f"{self.path} is empty")
        names, self.delimiter, self._header_line = find_header(lines)
        self._width = len(names)
        try:
            columns = self._spaced_columns() if self.delimiter == SPACES else self._delimited_columns()
        except pa.ArrowInvalid:
            if self._count_records():
                raise
            columns = [pa.array([], pa.string())] * len(names)
        return pa.table(columns, names)

    def _read_cells(self, width: int, parsing: Any, threads: bool = True) -> list[Any]:
        places = [str(place) for place in range(width)]
        reading = pyarrow.csv.ReadOptions(
            use_threads=threads, skip_rows=self._header_line, column_names=places, block_size=_BLOCK_BYTES
        )
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string()))
        return pyarrow.csv.read_csv(self.path, reading, parsing, as_text).columns

    def _delimited_columns(self) -> list[Any]:
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False
        )
        try:
            columns = self._read_cells(self._width, parsing)
        except pa.ArrowInvalid:
            # On this thread alone: one of Arrow's that calls Python while it exits aborts the process.
            parsing.invalid_row_handler = lambda row: "skip" if self._is_skipped(row.text) else "error"
            columns = self._read_cells(self._width, parsing, threads=False)
        # Arrow lets a quote that is never closed take the rest of the file.
        if len(columns[-1]) and "\n" in columns[-1][-1].as_py():
            self._count_records()
        return columns

    def _spaced_columns(self) -> list[Any]:
        whole_lines = pyarrow.csv.ParseOptions(delimiter=_NO_DELIMITER, quote_char=False)
        lines = pc.utf8_trim_whitespace(self._read_cells(1, whole_lines)[0])
        is_skipped = pc.is_in(pc.utf8_slice_codeunits(lines, 0, 1), pa.array(["", *self._comment_marks]))
        cells = pc.utf8_split_whitespace(lines.filter(pc.invert(is_skipped)))
        if pc.any(pc.not_equal(pc.list_value_length(cells), self._width)).as_py():
            raise pa.ArrowInvalid("its lines differ in their number of cells")
        return [pc.list_element(cells, place) for place in range(self._width)]

    def _count_records(self) -> int:
        """Slow, but it names the line of a fault."""
        count = 0
        for line, cells in self._lines_and_cells(strict=True):
            count += 1
            if cells and len(cells) != self._width:
                quoting = "" if self.delimiter == SPACES else f", or quote cells that hold {self.delimiter!r}"
                raise ValueError(
                    f"{self.path}, line {line}: {len(cells)} cells, but the header has {self._width}; "
                    f"remove the line if it is no data{quoting}"
                )
        return count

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

    def _drop_empty_rows(self) -> None:
        def is_empty(column: Any) -> Any:
            return (trimmed(column) if self.delimiter else column).is_null(nan_is_null=True)

        suspected = is_empty(next(iter(self._columns.values())))
        if pc.any(suspected).as_py():
            empty = [is_empty(column.filter(suspected)) for column in self._columns.values()]
            kept = ~suspected.to_numpy()
            kept[~kept] = ~functools.reduce(pc.and_, empty).to_numpy()
            self.keep(kept)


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
