"""CSV and TSV tables with a header row."""

import contextlib
import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from loader_workers.data.text import read_lines
from loader_workers.errors import StokerError

__all__ = ["DELIMITERS", "MAX_TITLE_LINES", "read_table"]

MAX_TITLE_LINES = 100
# In order of preference: a column's name often contains a comma, and rarely a TAB.
DELIMITERS = "\t;,"


def read_table(
    path: Path,
    *columns: Sequence[str],
    optional: Sequence[Sequence[str]] = (),
    is_data: Callable[[dict[str, str]], bool] | None = None,
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells, which stay text and are never empty.

    Each column is given as a sequence of lower-case aliases. The first alias is its key in the row.
    The header is the first row that names all of `columns`. Lines above it are skipped as a title, unless
    `is_data` is true for such a line, which is an error. Repeats of the title or the header are skipped too.
    """
    # In files that were joined end to end, any line may start with a byte-order mark.
    lines = (line.lstrip("\ufeff") for line in read_lines(path))
    above, delimiter, header = _find_header(lines, columns, path)
    header_line = len(above) + 1
    indices = {}
    for names in (*columns, *optional):
        if name := next((name for name in names if name in header), None):
            if header.count(name) > 1:
                raise StokerError(f"{path}, line {header_line}: more than one column is named {name!r}")
            indices[names[0]] = header.index(name)

    titles = [_split(line, delimiter) for line in above]
    for number, cells in enumerate(titles, 1):
        selected = {key: cells[index] for key, index in indices.items() if index < len(cells)}
        if is_data and len(selected) == len(indices) and all(selected.values()) and is_data(selected):
            raise StokerError(
                f"{path}, line {number}: a row of data above the header, which is on line {header_line}; "
                "move the header to the top"
            )

    aliases = {*header, *itertools.chain(*columns, *optional)} - {""}
    needed = [indices[names[0]] for names in columns]
    first = min(needed, default=0)
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    file_name, number = str(path), header_line + 1
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            if any(cells) and cells not in titles:
                where = f"{file_name}, line {number}"
                # The first cell alone rules out nearly every row, and costs little.
                if (
                    first < len(cells)
                    and cells[first].casefold() in aliases
                    and _is_header(cells, columns, needed, aliases)
                ):
                    _check_same_header(cells, header, where)
                else:
                    yield number, _select_cells(cells, indices, header, where)
            number = header_line + 1 + reader.line_num
    except csv.Error as error:
        if "new-line character" in str(error):
            raise StokerError(
                f"{path}, line {number}: a row ends in CR alone; save the table with LF or CRLF"
            ) from None
        raise StokerError(f"{path}, line {number}: {error}; is a quotation mark unmatched?") from None


def _find_header(
    lines: Iterator[str], columns: Sequence[Sequence[str]], path: Path
) -> tuple[list[str], str, list[str]]:
    """The lines above the header, the separator, and the columns' names in lower case."""
    above: list[str] = []
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    for line in itertools.islice(lines, MAX_TITLE_LINES + 1):
        with contextlib.suppress(csv.Error):  # a title line may have no separator
            delimiter = sniffer.sniff(line[:1000], DELIMITERS).delimiter
            header = [cell.casefold() for cell in _split(line, delimiter)]
            if header and _names_all(header, columns):
                return above, delimiter, header
        above.append(line)
    wanted = " and ".join("/".join(names) for names in columns)
    raise StokerError(
        f"{path}: no row near the top names the columns {wanted}; "
        "add that header, separated like the rows by commas, semicolons or TABs"
    )


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _names_all(cells: list[str], columns: Sequence[Sequence[str]]) -> bool:
    return all(any(name in cells for name in names) for names in columns)


def _is_header(
    cells: list[str], columns: Sequence[Sequence[str]], needed: list[int], aliases: set[str]
) -> bool:
    """Whether a row names all the columns, and has only such names where its data would be read."""
    names = [cell.casefold() for cell in cells]
    # A data cell may equal its column's name. So if only one column is read, every cell must be a name.
    tested = (
        [names[index] for index in needed if index < len(names)]
        if len(needed) > 1
        else [*filter(None, names)]
    )
    return len(tested) > 1 and aliases.issuperset(tested) and _names_all(names, columns)


def _check_same_header(cells: list[str], header: list[str], where: str) -> None:
    if any(cell.casefold() != name for cell, name in itertools.zip_longest(cells, header, fillvalue="")):
        raise StokerError(
            f"{where}: a second header, {cells}, that differs from the first, {header}; "
            "give the joined tables the same columns in the same order"
        )


def _select_cells(cells: list[str], indices: dict[str, int], header: list[str], where: str) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise StokerError(
            f"{where}: {len(cells)} cells under {len(header)} columns; quote a cell that holds the separator"
        )
    for index in indices.values():
        if index >= len(cells) or not cells[index]:
            raise StokerError(f"{where}: nothing in the column {header[index]!r}")
        # Two stray quotation marks would swallow the rows between them.
        if "\n" in cells[index] or "\r" in cells[index]:
            raise StokerError(
                f"{where}: the {header[index]} runs over several lines; is a quotation mark unmatched?"
            )
    return {key: cells[index] for key, index in indices.items()}
