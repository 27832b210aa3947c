"""CSV and TSV whose cells are texts, which keep their spaces and line breaks."""

import csv
import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress

from loader_workers.data.tables import DELIMITERS, MAX_TITLE_LINES
from loader_workers.data.text import MAX_LINE_BYTES
from loader_workers.errors import StokerError


class Cells(dict[str, str | None]):
    """A row of a CSV or TSV file, by its columns' names in lower case. An empty cell is None."""


def table_rows(
    lines: Iterator[str], name: str, columns: Collection[str]
) -> Iterator[tuple[int, Cells | str]]:
    """Each row's line number, and the row or what is wrong with it. The header names one of `columns`."""
    lines = (line.lstrip("\ufeff") for line in lines)  # files joined with `cat` keep their byte-order marks
    header_line, delimiter, written = _header(lines, name, columns)
    # A cell's leading spaces are a part of its text, unless the header shows a space after each separator.
    is_spaced, header = all(cell.startswith(" ") for cell in written[1:] or [""]), _names(written)
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    number, width = header_line + 1, max(at for at, column in enumerate(header, 1) if column)
    usual_limit = csv.field_size_limit(MAX_LINE_BYTES)  # it holds for the whole process
    try:
        for cells in reader:
            if delimiter == "\t" and header_line + reader.line_num > number and _are_rows(cells, width):
                raise csv.Error("a quoted cell runs over several rows")
            if any(cells[width:]):
                yield (
                    number,
                    f"{len(cells)} cells under {width} columns; quote a cell that has a {delimiter!r}",
                )
            elif any(map(str.strip, cells)) and _names(cells) != header:
                if len(cells) < width:
                    yield (
                        number,
                        f"only {len(cells)} of the {width} cells; quote a cell that has a line break",
                    )
                else:
                    yield (
                        number,
                        Cells({key: cell or None for key, cell in zip(header[:width], cells, strict=False)}),
                    )
            number = header_line + 1 + reader.line_num
    except csv.Error as error:
        raise StokerError(
            f"{name}, line {number}: {error}; a cell that starts with a quotation mark must end with one, "
            "and have those inside it doubled"
        ) from None
    finally:
        csv.field_size_limit(usual_limit)


def _are_rows(cells: list[str], width: int) -> bool:
    """Whether each of a row's lines is a whole row, as when an unquoted TSV has two stray quotation marks."""
    return width > 1 and all(line.count("\t") == width - 1 for line in "\t".join(cells).split("\n"))


def _header(lines: Iterator[str], name: str, columns: Collection[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES + 1), 1):
        headers = {}
        for delimiter in DELIMITERS[::-1]:  # the comma wins for a single column
            with suppress(csv.Error):
                headers[delimiter] = next(csv.reader([line], delimiter=delimiter))
        known = {one: [column for column in _names(headers[one]) if column in columns] for one in headers}
        if any(known.values()):
            delimiter = max(known, key=lambda one: len(known[one]))
            if len(headers[delimiter]) == 1 and ".tsv" in name.lower():
                delimiter = "\t"
            if twice := [column for column in known[delimiter] if known[delimiter].count(column) > 1]:
                raise StokerError(f"{name}, line {number}: more than one column is named {twice[0]!r}")
            return number, delimiter, headers[delimiter]
    raise StokerError(
        f"{name}: no row near the top names any of the columns {', '.join(columns)}; add that header, "
        "separated like the rows by commas, semicolons or TABs"
    )


def _names(cells: list[str]) -> list[str]:
    return [cell.strip(' \t"').casefold() for cell in cells]
