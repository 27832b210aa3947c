"""One partition's rows, for the stages that pass rows on one at a time: map, filter and take."""

from collections.abc import Callable
from typing import Any

from loader_workers.data.shards._base import Mark, Rows
from loader_workers.errors import BadRow, StokerError, explain
from loader_workers.store.retries import is_transient
from loader_workers.streams.source import Origin


def apply(function: Callable[[Any], Any], row: Any, rows: Rows) -> Any:
    """Call `function` on the latest row of `rows`. An error that the row causes becomes a `BadRow`."""
    try:
        return function(row)
    except (BadRow, MemoryError):
        raise
    except Exception as error:
        if is_transient(error):  # skipping the row would make the data depend on the network
            error.add_note(f"while working on {rows.where()}")
            raise
        raise BadRow(rows.where(), explain(error)) from error


class StageRows:
    """The base of a stage's rows. By default the cursor is that of the upstream rows."""

    def __init__(self, upstream: Rows) -> None:
        self._upstream = upstream

    def cursor(self) -> Any:
        return self._upstream.cursor()

    def mark(self, cut: int) -> Mark:
        return self._upstream.mark(cut)

    def tokens_taken(self) -> int:
        return self._upstream.tokens_taken()

    def drawn(self) -> list[int]:
        return self._upstream.drawn()

    def where(self) -> str:
        return self._upstream.where()

    def keep_origins(self) -> None:
        self._upstream.keep_origins()

    def origin(self) -> Origin:
        return self._upstream.origin()

    def close(self) -> None:
        self._upstream.close()


class MappedRows(StageRows):
    def __init__(self, upstream: Rows, function: Callable[[Any], Any]) -> None:
        super().__init__(upstream)
        self._function = function

    def __next__(self) -> Any:
        return apply(self._function, next(self._upstream), self._upstream)


class LabelledRows(StageRows):
    """Adds a field to each row, which is a dict."""

    def __init__(self, upstream: Rows, field: str, label: Callable[[], str]) -> None:
        super().__init__(upstream)
        self._label = lambda row: _with_field(row, field, label())

    def __next__(self) -> Any:
        return apply(self._label, next(self._upstream), self._upstream)


def _with_field(row: Any, field: str, value: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise StokerError(
            f"it cannot get the field {field!r}, since it is a {type(row).__name__} and no dict"
        )
    return row | {field: value}


class FilteredRows(StageRows):
    def __init__(self, upstream: Rows, keep: Callable[[Any], Any]) -> None:
        super().__init__(upstream)
        self._keep = lambda row: bool(keep(row))  # so that an array's error in `bool` is a `BadRow` too

    def __next__(self) -> Any:
        while True:
            row = next(self._upstream)
            if apply(self._keep, row, self._upstream):
                return row


class TakenRows(StageRows):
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
    """Every `stride`-th row, after skipping `ahead`. Bad rows count too, so each is reported only once."""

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
