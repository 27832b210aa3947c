"""The rows of a run's files, and the share of them that is held out."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from loader_workers import BadRow, StokerError
from loader_workers.data.records import Cells, Parsed, Records
from trainer.recipes.finetune.forms import COLUMNS, Row, row_of, with_lists
from trainer.recipes.sharded import Location, is_held_out

_VALID_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_NEW_KEYS = frozenset({"conversations", "instruction", "system"})
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def read(files: Sequence[Location], validates: bool = False) -> Records:
    return Records(files, _stored, COLUMNS, _VALID_SPLITS if validates else ("train",))


class Rows:
    def __init__(self, records: Records, held_out: float = 0.0, validates: bool = False) -> None:
        """The rows that are not held out, or if it `validates` those that are. No bad row is held out."""
        self._records, self._indices = records, array("q")
        self.forms = Counter[str]()
        """How many rows are `messages`, a `prompt` or a `text`."""
        former, whole, problems = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
        for index in range(len(records)):
            try:
                earlier, _, row = records[index].rpartition(b"\n")
            except BadRow as error:
                earlier, row = b"bad", b""
                problems.update(str(error).removeprefix(records.where(index)).encode())
            is_bad = not row or row.startswith(b'{"problem"')
            if held_out and (not is_bad and is_held_out(_words_of(row), held_out)) != validates:
                continue
            self._indices.append(index)
            self.forms[row[2 : row.find(b'"', 2)].decode()] += 1
            former.update(earlier or row)
            whole.update(b"bad" if is_bad else row)  # a later release may word the problem otherwise
            problems.update(row * is_bad)
        if not self._indices:
            share = "none" if validates else "all"
            raise StokerError(
                f"--job.held_out {held_out} holds out {share} of so few rows; change it, or give --job.valid"
            )
        self._fingerprint = f"{whole.hexdigest()[:32]}, formerly {former.hexdigest()[:32]}"
        self.digest = self._fingerprint + problems.hexdigest()

    def __len__(self) -> int:
        return len(self._indices)

    def row(self, index: int, as_earlier: bool = False) -> Row:
        """With `as_earlier`, as release 0e2fe13 read it."""
        earlier, _, stored = self._records[self._indices[index]].rpartition(b"\n")
        row = json.loads((earlier if as_earlier and earlier else stored).decode())
        if "problem" in row:
            raise BadRow(self.where(index), row["problem"])
        return row

    def where(self, index: int) -> str:
        return self._records.where(self._indices[index])

    def fingerprint(self) -> str:
        """A hash of what is trained on, so the files may be moved, split, compressed or converted."""
        return self._fingerprint


def refuse_overlap(data: Records, valid: Records) -> None:
    """As when `data` is a folder that holds `valid`. One file that is given for both is no accident."""
    if len(data.urls) > 1 and (shared := set(data.urls).intersection(valid.urls)):
        raise StokerError(
            f"{min(shared)} is in both --job.data and --job.valid, so the model would be validated on rows "
            "that it has trained on; name the training files with a glob or a list"
        )


def _words_of(stored: bytes) -> bytes:
    """The same for a chat in each of its forms."""
    row = json.loads(stored)
    texts = [one["content"] for one in row["messages"]] if "messages" in row else row.values()
    return "\0".join(texts).encode()


def _stored(record: dict[str, Any]) -> bytes:
    """The row as JSON. If release 0e2fe13 read the record as another row, that row is a line before."""
    earlier = _as_earlier(record)
    try:
        row = row_of(with_lists(record) if isinstance(record, Cells) else record)
    except StokerError as error:
        if not earlier:
            raise
        row = {"problem": str(error)}
    try:
        return "\n".join(map(_to_json, [earlier, row] if earlier and earlier != row else [row])).encode()
    except UnicodeEncodeError:
        raise StokerError("a \\u escape is half of a surrogate pair") from None
    except TypeError as error:  # Parquet has types that JSON lacks
        raise StokerError(str(error)) from None


def _as_earlier(record: dict[str, Any]) -> Row | None:
    """None if that release had no other row for the record. It left a column's JSON values as strings."""
    if isinstance(record, Parsed):
        record = record.unparsed
    elif isinstance(record, Cells) or _NEW_KEYS.isdisjoint(record):
        return None
    with suppress(StokerError):
        return row_of({key: value for key, value in record.items() if key not in _NEW_KEYS})
    return None
