"""The rows of a run's files, and the share of them that is held out."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

from loader_workers import BadRow, StokerError
from loader_workers.data.records import Cells, Records
from trainer.recipes.finetune.forms import COLUMNS, Row, row_of, with_lists
from trainer.recipes.sharded import Location, is_held_out

_VALID_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def read(files: Sequence[Location], validates: bool = False) -> Records:
    return Records(files, _stored, COLUMNS, _VALID_SPLITS if validates else ("train",))


class Rows:
    def __init__(self, records: Records, held_out: float = 0.0, validates: bool = False) -> None:
        """The rows that are not held out, or if it `validates` those that are. No bad row is held out."""
        self.name, self._records, self._indices = records.name, records, array("q")
        self.forms = Counter[str]()
        """How many rows are `messages`, a `prompt` or a `text`."""
        trained, whole = hashlib.sha256(), hashlib.sha256()
        for index in range(len(records)):
            try:
                as_text, _, row = (stored := records[index]).rpartition(b"\n")
            except BadRow:
                as_text, row, stored = b"", b"", b"bad"
            if held_out and (bool(row) and is_held_out(row, held_out)) != validates:
                continue
            self._indices.append(index)
            self.forms[row[2 : row.find(b'"', 2)].decode()] += 1
            trained.update(as_text or stored)
            whole.update(stored)
        if not self._indices:
            share = "none" if validates else "all"
            raise StokerError(
                f"--job.held_out {held_out} holds out {share} of so few rows; change it, or give --job.valid"
            )
        self._fingerprint, self.digest = trained.hexdigest()[:32], whole.hexdigest()

    def __len__(self) -> int:
        return len(self._indices)

    def row(self, index: int, text_first: bool = False) -> Row:
        """With `text_first`, an Alpaca or ShareGPT row's `text` wins, as it did in earlier releases."""
        as_text, _, stored = self._records[self._indices[index]].rpartition(b"\n")
        row = json.loads((as_text if text_first and as_text else stored).decode())
        if "problem" in row:
            raise BadRow(self.where(index), row["problem"])
        return row

    def where(self, index: int) -> str:
        return self._records.where(self._indices[index])

    def fingerprint(self) -> str:
        """A hash of what is trained on, so the files may be moved, split, compressed or converted."""
        return self._fingerprint


def _stored(record: dict[str, Any]) -> bytes:
    """The row as JSON. If earlier releases read the record as its `text`, that row is a line before."""
    record = with_lists(record) if isinstance(record, Cells) else record
    text = record.get("text")
    was_text = text and isinstance(text, str) and record.get("messages") is record.get("completion") is None
    try:
        row = row_of(record)
    except StokerError as error:
        if not was_text:
            raise
        row = {"problem": str(error)}
    try:
        earlier = _to_json({"text": text}) + "\n" if was_text and "text" not in row else ""
        return (earlier + _to_json(row)).encode()
    except UnicodeEncodeError:
        raise StokerError("a \\u escape is half of a surrogate pair") from None
    except TypeError as error:  # Parquet has types that JSON lacks
        raise StokerError(str(error)) from None
