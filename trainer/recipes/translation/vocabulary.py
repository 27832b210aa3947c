"""One SentencePiece vocabulary for both languages."""

import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

from loader_workers import StokerError, require

PAD, UNKNOWN, START, END = range(4)
_SAMPLED_PAIRS = 500_000


def learn_vocabulary(pairs: Sequence[tuple[str, str]], size: int, coverage: float) -> dict[str, Any]:
    """At most `size` BPE pieces, from pairs taken evenly from the whole corpus."""
    sentencepiece = require("sentencepiece", "translation")
    stride = -(-len(pairs) // _SAMPLED_PAIRS)
    sentences = [side for index in range(0, len(pairs), stride) for side in pairs[index]]
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=coverage,
            pad_id=PAD,
            unk_id=UNKNOWN,
            bos_id=START,
            eos_id=END,
            num_threads=1,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise StokerError(
            f"cannot learn {size} pieces from the training text; it must not be blank, and --job.vocabulary "
            f"must exceed its number of different characters (see --job.coverage). SentencePiece: {error}"
        ) from None
    return {"size": _load(model.getvalue()).get_piece_size(), "sentencepiece": model.getvalue()}


def encode(learned: Mapping[str, Any], sentence: str) -> list[int]:
    """A sentence's pieces, and END."""
    return _load(learned["sentencepiece"]).encode(sentence, add_eos=True)


def decode(learned: Mapping[str, Any], pieces: list[int]) -> str:
    """The pieces as one line of text. Any whitespace, including Unicode line breaks, becomes one space."""
    return " ".join(_load(learned["sentencepiece"]).decode(pieces).split())


@functools.lru_cache(maxsize=8)
def _load(model: bytes) -> Any:
    return require("sentencepiece", "translation").SentencePieceProcessor(model_proto=model)
