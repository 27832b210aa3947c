"""Turns a row into token ids, and says which of them have a loss."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trainer import StokerError
from trainer.recipes.finetune.chat import ChatTemplate
from trainer.recipes.finetune.pretrained import open_configs, open_tokenizer
from trainer.recipes.finetune.rows import Row

DEFAULT_MAX_LENGTH = 1024


class Example(NamedTuple):
    ids: np.ndarray
    """Every token that the model reads. The last target is not among them."""
    places: np.ndarray
    """The positions whose next token has a loss."""
    targets: np.ndarray
    """The next token at each of those positions."""
    cut_short: bool


class Encoder:
    _last: "tuple[Any, Encoder] | None" = None

    def __init__(self, learned: Mapping[str, Any]) -> None:
        self.tokenizer, self._today = open_tokenizer(learned["files"]), date.fromisoformat(learned["today"])
        config = open_configs(learned["files"])[0].get_text_config()
        self.positions: int | None = getattr(config, "max_position_embeddings", None)
        self._embeddings: int = config.vocab_size
        self._added = set(self.tokenizer.get_added_vocab().values())

    @classmethod
    def of(cls, learned: Mapping[str, Any]) -> "Encoder":
        """The encoder for a run. It is cached, since a tokenizer takes a second to load."""
        key = learned["files"], learned["today"]
        if cls._last is None or cls._last[0] != key:
            cls._last = key, cls(learned)
        return cls._last[1]

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise StokerError(
                "a chat needs a template, and the model has none; give --job.chat_template FILE"
            )
        return ChatTemplate(self.tokenizer, self._today)

    def is_chat(self, row: Row) -> bool:
        return "messages" in row or ("prompt" in row and bool(self.tokenizer.chat_template))

    def limit(self, max_length: int | None) -> int:
        if max_length and self.positions and max_length > self.positions:
            raise StokerError(f"--job.max_length {max_length} is over the model's {self.positions} positions")
        return max_length or min(self.positions or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)

    def encode(self, row: Row, limit: int) -> Example:
        ids, has_loss = self._chat(row) if self.is_chat(row) else self._plain(row)
        if max(ids) >= self._embeddings:
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise StokerError(f"the tokenizer has the token {token!r}, but the model has no embedding for it")
        places = np.flatnonzero(has_loss[1:])
        kept = places[places < limit - 1]
        # Nothing after the last target can change the loss.
        read = kept[-1] + 1 if len(kept) else 1
        tokens = np.array(ids, np.int64)
        return Example(tokens[:read], kept, tokens[kept + 1], len(kept) < len(places))

    def prompt(self, text: str, as_chat: bool) -> list[int]:
        """The ids of a prompt, laid out like a training example's start, so that the model answers it."""
        if as_chat:
            text = self.template.render([{"role": "user", "content": text}], prompt=True)
        ids = self.tokenizer(text, add_special_tokens=not as_chat, verbose=False)["input_ids"]
        return ids[:-1] if not as_chat and ids[-1:] == [self.tokenizer.eos_token_id] else ids

    def _chat(self, row: Row) -> tuple[list[int], list[bool]]:
        messages = row.get("messages") or [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]
        return self._tokenize(*self.template.answers(messages, row.get("tools")), add_special_tokens=False)

    def _plain(self, row: Row) -> tuple[list[int], list[bool]]:
        prompt, end = row.get("prompt", ""), self.tokenizer.eos_token_id
        if end is None:
            raise StokerError("the tokenizer has no eos_token to end a text with")
        text = prompt + row.get("completion", row.get("text"))
        ids, has_loss = self._tokenize(text, [(len(prompt), len(text))], add_special_tokens=True)
        if ids[-1:] == [end]:
            ids, has_loss = ids[:-1], has_loss[:-1]
        return [*ids, end], [*has_loss, True]

    def _tokenize(
        self, text: str, spans: Sequence[tuple[int, int]], add_special_tokens: bool
    ) -> tuple[list[int], list[bool]]:
        """The text is tokenized whole. A token that has any character of a span has a loss."""
        encoded = self.tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        ids = encoded["input_ids"]
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        starts = np.minimum(starts, ends - 1)  # a tokenizer may trim a space's offsets to nothing
        has_loss = np.zeros(len(ids), bool)
        for start, end in spans:
            inside = (ends > start) & (starts < end)
            for index in np.flatnonzero(inside & (starts < start)):
                # A token such as <|assistant|> may swallow the white space that an answer begins with.
                inside[index] = ids[index] not in self._added or bool(text[start : ends[index]].strip())
            has_loss |= inside
        return ids, has_loss.tolist()
