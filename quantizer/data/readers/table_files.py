"""Reading a CSV or TSV file into columns, and a text file into a string."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from quantizer.core.errors import DataError

SUFFIXES = (".csv", ".tsv")
#: Calibration and measurement together read under 200 kB of text, and a few hundred rows of numbers.
MAX_BYTES = 32 << 20
_DELIMITERS = "\t;,"  # a comma is last, since spreadsheets that part cells by the others may have it in numbers


@dataclass(frozen=True)
class Table:
    """Rows of equal length, each with the number of the line that it ends on."""

    path: Path
    rows: list[list[str]]
    lines: list[int]
    has_decimal_commas: bool  # whether it may have them

    def number(self, cell: str) -> float | None:
        try:
            return float(cell.replace(",", ".") if self.has_decimal_commas else cell)
        except ValueError:
            return None

    def columns(self, has_header: bool) -> dict[str, list[str]]:
        """Return the cells by their column's name in lower case, or without a header by its place from 1."""
        header = self.rows[0] if has_header else [""] * len(self.rows[0])
        names = [cell.lower() or str(place) for place, cell in enumerate(header, 1)]
        if len(set(names)) < len(names):
            raise DataError(f"{self.path} has two columns called {max(names, key=names.count)!r}")
        return {name: [row[at] for row in self.rows[has_header:]] for at, name in enumerate(names)}


def read_table(path: Path) -> Table:
    """The delimiter is the first that gives every row the same number of cells."""
    content, usual = read_text(path), "\t" if path.suffix.lower() == ".tsv" else ","
    first_line = content.lstrip().partition("\n")[0]
    errors: dict[str, DataError] = {}
    for delimiter in [each for each in _DELIMITERS if each in first_line] or [usual]:
        # Programs that write tabs between cells often quote nothing, and leave the text's own quotes as they are.
        for quotes in (True, False) if delimiter == "\t" else (True,):
            try:
                return _parsed(content, path, delimiter, quotes)
            except DataError as error:
                errors.setdefault(delimiter, error)
    raise errors.get(usual) or next(iter(errors.values()))


def _parsed(content: str, path: Path, delimiter: str, quotes: bool) -> Table:
    mark = '"' if quotes else None
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, quotechar=mark, strict=True, skipinitialspace=True)
    rows, lines = list[list[str]](), list[int]()
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append(cells)
                lines.append(reader.line_num)
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, cannot be read as a table's row: {error}") from error
    if not rows:
        raise DataError(f"{path} holds no rows")
    for row, line in zip(rows, lines, strict=True):
        if len(row) != len(rows[0]):
            raise DataError(
                f"{path}, line {line}, has {len(row)} cell(s), and the first row has {len(rows[0])}; "
                f"a cell that holds {delimiter!r} needs double quotes around it"
            )
    filled = [at for at in range(len(rows[0])) if any(row[at] for row in rows)]
    return Table(path, [[row[at] for at in filled] for row in rows], lines, delimiter != ",")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_long(str(path), f"{MAX_BYTES >> 20} MiB")
        content = path.read_text("utf-8-sig")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as that ({error})") from error
    if "\0" in content:
        raise DataError(f"{path} is not UTF-8 text; save it as that (it holds zero bytes)")
    return content


def too_long(source: str, limit: str) -> DataError:
    return DataError(f"{source} is over the limit of {limit} of text; 100 kB is enough, so give a part of it")
