"""CSV and TSV tables with a header row."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from loader_workers.data.text import read_lines
from loader_workers.errors import StokerError

__all__ = ["DELIMITERS", "MAX_TITLE_LINES", "read_table"]

MAX_TITLE_LINES = 100
# In order of preference: a column's name often contains a comma, and rarely a TAB.
DELIMITERS = "\t;,"


def read_table(
    path: Path, *columns: Sequence[str], optional: Sequence[Sequence[str]] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells, which stay text and are never empty.

    Each column is given as a sequence of lower-case aliases. The first alias is its key in the row.
    The header is the first row that names all of `columns`.
    """
    lines = read_lines(path)
    header_line, delimiter, header = _find_header(lines, columns, path)
    indices = {}
    for names in (*columns, *optional):
        if name := next((name for name in names if name in header), None):
            if header.count(name) > 1:
                raise StokerError(f"{path}, line {header_line}: more than one column is named {name!r}")
            indices[names[0]] = header.index(name)

    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield number, _select_cells(cells, indices, header, f"{path}, line {number}")
            number = header_line + 1 + reader.line_num
    except csv.Error as error:
        raise StokerError(f"{path}, line {number}: {error}; is a quotation mark unmatched?") from None


def _find_header(
    lines: Iterator[str], columns: Sequence[Sequence[str]], path: Path
) -> tuple[int, str, list[str]]:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES + 1), 1):
        try:
            delimiter = sniffer.sniff(line[:1000], DELIMITERS).delimiter
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue  # a title line above the header
        header = [cell.strip().casefold() for cell in cells]
        if all(any(name in header for name in names) for names in columns):
            return number, delimiter, header
    wanted = " and ".join("/".join(names) for names in columns)
    raise StokerError(
        f"{path}: no row near the top names the columns {wanted}; "
        "add that header, separated like the rows by commas, semicolons or TABs"
    )


def _select_cells(cells: list[str], indices: dict[str, int], header: list[str], where: str) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise StokerError(
            f"{where}: {len(cells)} cells under {len(header)} columns; quote a cell that holds the separator"
        )
    for index in indices.values():
        if index >= len(cells) or not cells[index]:
            raise StokerError(f"{where}: nothing in the column {header[index]!r}")
        if "\n" in cells[index]:  # two stray quotation marks would swallow the rows between them
            raise StokerError(
                f"{where}: the {header[index]} runs over several lines; is a quotation mark unmatched?"
            )
    return {key: cells[index] for key, index in indices.items()}
