"""The data set, and the passes over it at a run's start. All of it runs in the loaders."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from loader_workers import BadRow, StokerError, current
from trainer.recipes.finetune.encoder import Encoder, Example
from trainer.recipes.finetune.pretrained import fetch_files, locate
from trainer.recipes.finetune.rows import RowFile


class Examples:
    def __init__(self, path: Path, max_length: int | None) -> None:
        self.rows, self.max_length = RowFile(path), max_length

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.encode(index, Encoder.of(current().learned))

    def fingerprint(self) -> str:
        return self.rows.fingerprint()

    def encode(self, index: int, encoder: Encoder) -> Example:
        (where, row), limit = self.rows[index], encoder.limit(self.max_length)
        try:
            return encoder.encode(row, limit)
        except StokerError as error:
            raise BadRow(where, str(error)) from None


def lengths(examples: Examples) -> np.ndarray:
    return np.fromiter((len(examples[index].ids) for index in range(len(examples))), np.int32, len(examples))


def learn(examples: Examples, options: dict[str, Any]) -> dict[str, Any]:
    """The options that the weights depend on, the model's small files, and what encoding every row showed."""
    source, chat_template = locate(options["model"]), options["chat_template"]
    learned: dict[str, Any] = {
        "options": options,
        "source": source,
        "files": fetch_files(source, chat_template),
        "today": date.today().isoformat(),
    }
    encoder = Encoder.of(learned)
    counts = dict.fromkeys(("chats", "tokens", "targets", "cut_short", "no_targets"), 0)
    for index in range(len(examples)):
        example = examples.encode(index, encoder)
        counts["chats"] += encoder.is_chat(examples.rows[index][1])
        counts["tokens"] += len(example.ids) + 1
        counts["targets"] += len(example.targets)
        counts["cut_short"] += example.cut_short
        counts["no_targets"] += not len(example.targets)
    limit = encoder.limit(examples.max_length)
    if not counts["targets"]:
        raise StokerError(
            f"no row of {examples.rows.path} has a token to train on in its first {limit}; "
            "raise --job.max_length"
        )
    if chat_template and encoder.tokenizer.chat_template and not counts["chats"]:
        raise StokerError("--job.chat_template would have no effect: every row is plain `text`")
    surveyed = [str(examples.rows.path.absolute()), len(examples), examples.max_length]
    return learned | {"counts": counts, "limit": limit, "surveyed": surveyed}


def describe(learned: dict[str, Any], path: Path, size: int, max_length: int | None) -> Iterator[str]:
    """Lines for the log. There are none if `learn` counted other data, as it may have before `--init`."""
    if list(learned["surveyed"]) != [str(path.absolute()), size, max_length]:
        return
    counts = learned["counts"]
    yield (
        f"examples: {counts['chats']:,} chats and {size - counts['chats']:,} plain texts, "
        f"with a loss on {counts['targets']:,} of {counts['tokens']:,} tokens"
    )
    yield f"{counts['cut_short']:,} of {size:,} examples are cut short at {learned['limit']:,} tokens"
    if counts["no_targets"]:
        yield f"warning: {counts['no_targets']:,} of them have no token to train on; raise --job.max_length"
