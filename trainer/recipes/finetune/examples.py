"""The data set, and the measuring of its rows before a run's first step. All of it runs in the loaders."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from loader_workers import BadRow, Cached, StokerError, current
from trainer.recipes.finetune.cutting import Cutter, Example
from trainer.recipes.finetune.rows import Rows
from trainer.recipes.finetune.template import UnusableTemplate

_COUNTS = "length", "tokens", "targets", "cut_short", "no_targets", "chats", "outdated"
_BLOCK = 16
"""Rows in an entry of the cache, since an entry costs about as much as encoding a short row."""


class Examples:
    def __init__(self, rows: Callable[[], Rows], max_length: int | None, folder: Path | None) -> None:
        self.rows, self.max_length = rows(), max_length
        self._folder = folder or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stoker")
        self._learned: Any = None
        self._block: tuple[int, list[Any]] = -1, []

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        if isinstance(example := self.encode([index], Cutter.of(current().learned))[index], str):
            raise BadRow(self.rows.where(index), example)
        return example

    def fingerprint(self) -> str:
        return self.rows.fingerprint()

    def encode(self, indices: Sequence[int], cutter: Cutter) -> dict[int, Example | str]:
        """Each row's example, or what is wrong with the row.

        Each stage runs for all rows before the next, since alternating with the tokenizer is slower.
        """
        encoder, limit = cutter.encoder, cutter.limit(self.max_length)
        stages: list[Callable[[Any], Any]] = [
            lambda index: encoder.render(self.rows.row(index, as_earlier=cutter.is_earlier)),
            lambda rendered: (encoder.tokenize(rendered), rendered.is_chat),
            lambda tokenized: cutter.example(*tokenized, limit=limit),
        ]
        found: dict[int, Any] = {index: index for index in indices}
        for stage in stages:
            for index, value in found.items():
                try:
                    found[index] = value if isinstance(value, str) else stage(value)
                except UnusableTemplate as error:  # no fault of the row, so it must not be skipped
                    raise StokerError(f"{self.rows.where(index)}: {error}") from None
                except StokerError as error:
                    found[index] = str(error).removeprefix(f"{self.rows.where(index)}: ")
        return found

    def is_outdated(self, index: int, cutter: Cutter) -> bool:
        """Whether a new run would give this row other tokens or targets than this earlier run does."""
        if not cutter.is_earlier:
            return False
        try:
            now = cutter.todays_encoder.encode(self.rows.row(index))
        except StokerError:
            return True
        return not all(map(np.array_equal, now, cutter.encoder.encode(self.rows.row(index, as_earlier=True))))

    def measure(self, index: int) -> dict[str, int]:
        """From a cache that later runs share. It holds only counts: the loaders have time to encode again."""
        if (learned := current().learned) is not self._learned:  # a loader host may serve several runs
            blocks, key = _Blocks(self, Cutter.of(learned)), self._key(learned)
            self._cache = Cached(blocks, folder=self._folder, key=key)
            self._learned, self._block = learned, (-1, [])
        if self._block[0] != (number := index // _BLOCK):
            self._block = number, json.loads(self._cache[number])
        if isinstance(found := self._block[1][index % _BLOCK], str):
            raise BadRow(self.rows.where(index), found)
        return dict(zip(_COUNTS, found, strict=True), rows=1)

    def _key(self, learned: Mapping[str, Any]) -> str:
        """All that the counts depend on. The files' names are not among it, and nor is LoRA."""
        files = hashlib.sha256(b"".join(learned["files"].values())).hexdigest()
        model = files, learned.get("version"), learned.get("balancing"), Cutter.of(learned).date_if_printed
        return repr((self.rows.digest, self.max_length, model, _code()))


class _Blocks:
    """For each row of a block: its counts, or what is wrong with it."""

    def __init__(self, examples: Examples, cutter: Cutter) -> None:
        self._size, self._encode = len(examples), partial(examples.encode, cutter=cutter)
        self._is_outdated = partial(examples.is_outdated, cutter=cutter)

    def __len__(self) -> int:
        return -(-self._size // _BLOCK)

    def __getitem__(self, number: int) -> str:
        indices = range(number * _BLOCK, min((number + 1) * _BLOCK, self._size))
        return json.dumps([self._counts(*one) for one in self._encode(indices).items()])

    def _counts(self, index: int, example: Example | str) -> list[int] | str:
        if isinstance(example, str):
            return example
        length, targets = len(example.ids), len(example.targets)
        tokens = length + (not example.is_whole)
        flags = example.cut_short, not targets, example.is_chat, self._is_outdated(index)
        return [length, tokens, targets, *map(int, flags)]


@cache
def _code() -> list[str]:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return [hashlib.sha256(source).hexdigest(), *map(version, ("transformers", "tokenizers", "jinja2"))]


def refuse_unfit(totals: Mapping[str, int], learned: Mapping[str, Any], is_init: bool) -> None:
    """After `--init` or `--amend`, a run has rows that it did not know when it settled `learned`."""
    cure = "export the run as a whole model, and give that folder as --job.model"
    if totals["outdated"] and is_init:
        raise StokerError(
            "--init keeps the tokens of the release that began that run, which are wrong for "
            f"{totals['outdated']:,} of these rows; {cure}"
        )
    if totals["chats"] and not learned["counts"]["chats"]:
        raise StokerError(
            f"the run began on plain texts, so its model would not stop after a chat's answer; {cure}"
        )


def describe(totals: Mapping[str, int], limit: int) -> Iterator[str]:
    """Lines for the log, from the sums of `measure`. Raises if there is nothing to train on."""
    if not totals["targets"]:
        raise StokerError(f"no row has a token to train on in its first {limit}; raise --job.max_length")
    chats, size = totals["chats"], totals["rows"]
    yield (
        f"examples: {chats:,} chats and {size - chats:,} plain texts, "
        f"with a loss on {totals['targets']:,} of {totals['tokens']:,} tokens"
    )
    yield f"{totals['cut_short']:,} of {size:,} examples are cut short at {limit:,} tokens"
    if totals["no_targets"]:
        yield f"warning: {totals['no_targets']:,} of them have no token to train on; raise --job.max_length"
