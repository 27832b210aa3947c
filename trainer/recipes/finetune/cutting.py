"""Makes a row into an example for one run's model: cut to its length, and with the targets shifted."""

from collections.abc import Mapping
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from trainer import StokerError
from trainer.recipes.finetune.earlier import EarlierEncoder
from trainer.recipes.finetune.encoder import Encoded, RowEncoder
from trainer.recipes.finetune.pretrained import open_configs, open_tokenizer

_DEFAULT_MAX_LENGTH = 1024


class Example(NamedTuple):
    ids: np.ndarray
    """Every token that the model reads."""
    places: np.ndarray
    """The positions whose next token has a loss."""
    targets: np.ndarray
    """The next token at each of those positions."""
    cut_short: bool
    is_chat: bool = True
    is_whole: bool = False
    """The ids go on to the last target and beyond it, since a load-balancing loss counts every token."""


class Cutter:
    _last: "tuple[Any, Cutter] | None" = None

    def __init__(self, learned: Mapping[str, Any]) -> None:
        self.tokenizer = open_tokenizer(learned["files"])
        self.is_earlier = "version" not in learned
        """Whether release 0e2fe13 began the run."""
        self.todays_encoder = RowEncoder(self.tokenizer, today := date.fromisoformat(learned["today"]))
        self.encoder = EarlierEncoder(self.tokenizer, today) if self.is_earlier else self.todays_encoder
        self.date_if_printed = learned["today"] * ("strftime_now" in str(self.tokenizer.chat_template))
        config, self._is_whole = open_configs(learned["files"])[0], bool(learned.get("balancing"))
        self.positions = positions_of(config)
        self._embeddings: int = config.get_text_config().vocab_size

    @classmethod
    def of(cls, learned: Mapping[str, Any]) -> "Cutter":
        """The cutter for a run. It is cached, since a tokenizer takes a second to load."""
        key = learned["files"], learned["today"], learned.get("version"), learned.get("balancing")
        if cls._last is None or cls._last[0] != key:
            cls._last = key, cls(learned)
        return cls._last[1]

    def limit(self, max_length: int | None) -> int:
        return length_limit(self.positions, max_length)

    def example(self, encoded: Encoded, is_chat: bool, *, limit: int) -> Example:
        ids, has_loss = encoded
        if (highest := int(ids.max())) >= self._embeddings:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise StokerError(
                f"the model has no embedding for the token {token!r}; "
                "to give it one, name it in --job.added_tokens"
            )
        (places,) = has_loss[1:].nonzero()
        kept = places if len(ids) <= limit else places[places < limit - 1]
        # Nothing after the last target can change the cross-entropy.
        read = limit if self._is_whole else kept[-1] + 1 if len(kept) else 1
        return Example(ids[:read], kept, ids[1:][kept], len(kept) < len(places), is_chat, self._is_whole)

    def prompt(self, text: str, as_chat: bool) -> list[int]:
        """The ids of a prompt, laid out like a training example's start, so that the model answers it."""
        if as_chat:
            return self.encoder.prompt([{"role": "user", "content": text}])
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        ids = ids[1:] if self.encoder.has_start(text) and ids[:1] == ids[1:2] else ids
        return ids[:-1] if ids[-1:] == [self.tokenizer.eos_token_id] else ids


def positions_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def length_limit(positions: int | None, max_length: int | None) -> int:
    if max_length and positions and max_length > positions:
        raise StokerError(f"--job.max_length {max_length} is over the model's {positions} positions")
    return max_length or min(positions or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)
