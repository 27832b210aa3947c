"""The rows of the stages that take one row at a time."""

from collections.abc import Callable
from typing import Any

from loader_workers.data.shards._base import Rows
from loader_workers.errors import BadRow, explain
from loader_workers.server.retries import is_transient


def where(rows: Rows) -> str:
    """Names the row that was given last."""
    named = getattr(rows, "where", None)
    return named() if named else f"the row before position {rows.cursor()}"


def apply(function: Callable[[Any], Any], row: Any, rows: Rows) -> Any:
    """`function(row)`, where `rows` has just given the row. An error that is the row's own is a `BadRow`."""
    try:
        return function(row)
    except (BadRow, MemoryError):
        raise
    except Exception as error:
        if is_transient(error):  # skipping the row would make the data depend on the network
            error.add_note(f"while working on {where(rows)}")
            raise
        raise BadRow(where(rows), explain(error)) from error


class StageRows:
    """Rows made from other rows. By default they have the same cursor."""

    def __init__(self, upstream: Rows) -> None:
        self._upstream = upstream

    def cursor(self) -> Any:
        return self._upstream.cursor()

    def where(self) -> str:
        return where(self._upstream)

    def close(self) -> None:
        self._upstream.close()


class MappedRows(StageRows):
    def __init__(self, upstream: Rows, function: Callable[[Any], Any]) -> None:
        super().__init__(upstream)
        self._function = function

    def __next__(self) -> Any:
        return apply(self._function, next(self._upstream), self._upstream)


class FilteredRows(StageRows):
    def __init__(self, upstream: Rows, keep: Callable[[Any], Any]) -> None:
        super().__init__(upstream)
        self._keep = lambda row: bool(keep(row))  # an array has no truth value, which is the row's error too

    def __next__(self) -> Any:
        while True:
            row = next(self._upstream)
            if apply(self._keep, row, self._upstream):
                return row


class FirstRows(StageRows):
    def __init__(self, upstream: Rows, limit: int, given: int) -> None:
        super().__init__(upstream)
        self._limit, self._given = limit, given

    def __next__(self) -> Any:
        if self._given >= self._limit:
            raise StopIteration
        row = next(self._upstream)
        self._given += 1
        return row

    def cursor(self) -> Any:
        return [self._upstream.cursor(), self._given]


class StridedRows(StageRows):
    """Every `stride`-th row, after the first `ahead`. A bad row takes a turn, so one reader reports it."""

    def __init__(self, upstream: Rows, stride: int, ahead: int) -> None:
        super().__init__(upstream)
        self._stride, self._ahead = stride, ahead

    def __next__(self) -> Any:
        while self._ahead:
            try:  # noqa: SIM105, since `suppress` costs more than a row
                next(self._upstream)
            except BadRow:
                pass
            self._ahead -= 1
        self._ahead = self._stride - 1
        return next(self._upstream)

    def cursor(self) -> Any:
        return [self._upstream.cursor(), self._ahead]
