"""Translation: a Transformer trained on parallel text, in batches of a fixed number of tokens."""

import math
from functools import partial
from pathlib import Path

from loader_workers import Mix, require
from trainer import Hook, Job, Loss, Run, StokerError, Stream
from trainer.recipes.common import check_at_least, check_fractions
from trainer.recipes.translation.model import Transformer
from trainer.recipes.translation.pairs import Corpora, PairBatch, collate, lengths
from trainer.recipes.translation.search import beam_search, translate
from trainer.recipes.translation.vocabulary import decode, learn_vocabulary

__all__ = ["job"]

DEFAULTS = {
    "steps": 1400,
    "batch.tokens": 2048,
    "optim.lr": 4e-3,
    "optim.betas": (0.9, 0.98),
    "optim.weight_decay": 0.0,
    "optim.schedule": "noam",
    "optim.warmup": 400,
    "average.decay": 0.99,
    "valid.every": 200,
    "valid.metric": "nll",
    "checkpoint.every": 200,
    "report.every": 50,
}


def job(
    train: Path | list[Path],
    src: str,
    tgt: str,
    valid: Path | None = None,
    test: Path | None = None,
    weights: list[float] | None = None,
    vocabulary: int = 4000,
    coverage: float = 1.0,
    layers: int = 2,
    width: int = 128,
    heads: int = 4,
    feed_forward: int = 512,
    dropout: float = 0.1,
    smoothing: float = 0.1,
    beam: int = 5,
    read_ahead: int = 1000,
    hidden_dropout: float = 0.0,
) -> Job:
    """Train a Transformer to translate the lines of PREFIX.SRC into those of PREFIX.TGT.

    Args:
        train: The PREFIX of the training corpus, or a list of them.
        src: The suffix of the source files, such as de.
        tgt: The suffix of the target files, such as en.
        valid: The PREFIX of the validation corpus.
        test: The PREFIX of a corpus to score with sacreBLEU at the end.
        weights: Each training corpus's share of the pairs drawn. Default: each pair once an epoch.
        vocabulary: The most SentencePiece pieces to learn, for both languages together.
        coverage: The share of characters that get a piece. Use 0.9995 for Chinese or Japanese.
        layers: Layers in the encoder, and in the decoder.
        width: The embedding dimension.
        heads: Attention heads, which must divide the width.
        feed_forward: The size of a feed-forward block's hidden layer.
        dropout: The dropout probability on the embeddings and on each block's outputs.
        smoothing: Label smoothing.
        beam: The beam size.
        read_ahead: Lines that prediction sorts into batches. With 1 it translates each line as it comes.
        hidden_dropout: The dropout probability on a feed-forward block's hidden units.
    """
    sizes = {"layers": layers, "width": width, "heads": heads, "feed_forward": feed_forward}
    check_at_least(1, **sizes, vocabulary=vocabulary, beam=beam, read_ahead=read_ahead)
    check_fractions(dropout=dropout, hidden_dropout=hidden_dropout, smoothing=smoothing)
    if not 0.98 <= coverage <= 1:
        raise StokerError(f"--job.coverage must be from 0.98 to 1, not {coverage}")
    if width % heads:
        raise StokerError(f"--job.heads ({heads}) must divide --job.width ({width})")
    prefixes = train if isinstance(train, list) else [train]
    if not prefixes:
        raise StokerError("--job.train must name at least one corpus")
    if weights is not None and len(weights) != len(prefixes):
        raise StokerError(
            f"--job.weights has {len(weights)} weights for {len(prefixes)} corpora; give one each"
        )
    require("sentencepiece", "translation")
    if test:
        require("sacrebleu", "translation")  # fail now, not after hours of training

    def stream(prefixes: list[Path], sampler: Mix | None = None) -> Stream:
        return Stream(partial(Corpora, prefixes, src, tgt), collate, lengths=lengths, sampler=sampler)

    def loss(model: Transformer, batch: PairBatch) -> Loss:
        sums = model(batch, smoothing)
        tokens = {"source_tokens": batch.source_tokens, "target_tokens": len(batch.labels)}
        padded_size = batch.source.numel() + batch.target.numel()
        padding = padded_size - sum(tokens.values()), padded_size
        metrics = {"nll": sums.nll, "accuracy": sums.right, "padding": padding}
        return Loss(sums.smoothed, len(batch.labels), metrics, tokens)

    def bleu(run: Run) -> dict[str, float]:
        def pairs(model: Transformer, batch: PairBatch) -> list[tuple[str, str]]:
            hypotheses = [
                decode(run.data.learned, pieces) for pieces in beam_search(model, batch.source, beam)
            ]
            return list(zip(hypotheses, batch.references, strict=True))

        hypotheses, references = zip(
            *(pair for batch in run.collect("test", pairs) for pair in batch), strict=True
        )
        score = require("sacrebleu", "translation").corpus_bleu(hypotheses, [references]).score
        return {**run.evaluate("test"), "bleu": score}

    return Job(
        model=lambda data: Transformer(
            data.learned["size"], dropout=dropout, hidden_dropout=hidden_dropout, **sizes
        ),
        train=stream(prefixes, Mix(weights) if weights else None),
        valid=stream([valid]) if valid else None,
        test=stream([test]) if test else None,
        learn=partial(learn_vocabulary, size=vocabulary, coverage=coverage),
        loss=loss,
        setup=lambda run: run.say(f"vocabulary: {run.data.learned['size']} pieces"),
        hooks={"test": Hook(bleu)} if test else {},
        derived={"perplexity": lambda means: math.exp(min(means["nll"], 100))},
        predict=lambda model, data, lines: translate(model, data.learned, lines, beam, read_ahead),
        defaults=DEFAULTS,
        data_options=("src", "tgt", "weights", "vocabulary", "coverage"),
        free_options=("train", "valid", "test", "beam", "read_ahead"),
    )
