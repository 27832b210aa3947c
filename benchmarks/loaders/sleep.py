"""How throughput grows with loaders, on examples that sleep rather than compute."""

from contextlib import closing
from functools import partial

from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from benchmarks.loaders import batch_queue
from benchmarks.loaders.consumer import consume
from benchmarks.loaders.datasets import BATCH_SIZES, Numbers

_SLEEP_SECONDS = 0.025


def sleep(settings: Settings) -> dict[str, Samples]:
    counts = (1, 2) if settings.toy else (1, 2, 4, 8, 16, 32)
    samplers = {str(count): partial(_sample, count, 5 * settings.seconds) for count in counts}
    samples = interleave(samplers, settings.rounds)
    show("loaders", samples, {"rate": "batches/s"})
    compare(samples, str(counts[-1]), "1", least=0.9 * counts[-1])
    return {"sleep": samples}


def _sample(loaders: int, seconds: float) -> Sample:
    with closing(
        batch_queue.local(Numbers(sleep_seconds=_SLEEP_SECONDS), BATCH_SIZES["sleep"], loaders)
    ) as batches:
        next(batches)
        consume(batches, seconds / 4)
        return consume(batches, seconds)
