"""Passes over a whole stream, split among the ranks, in which each example counts once."""

import itertools
import logging
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch import nn

from loader_workers.errors import Starved, StokerError
from loader_workers.plan.base import PlannedBatch
from loader_workers.plan.seeds import derive
from loader_workers.protocol.messages import Permit
from loader_workers.protocol.nest import map_tensors
from loader_workers.streaming.cursor import StreamCursor
from loader_workers.streaming.queue import Dealing
from trainer.data.inputs import Inputs
from trainer.data.loaders import Loaders
from trainer.data.skipped import SkippedExamples
from trainer.data.streams import Streams
from trainer.job import Loss
from trainer.model.buffer_copy import BufferSnapshot
from trainer.parallel.base import Parallelism
from trainer.ranks.device import Device
from trainer.ranks.group import Group
from trainer.ranks.stop import Stopper
from trainer.ranks.timer import PhaseTimer
from trainer.step.metric_sums import MetricSums, checked, combine

log = logging.getLogger("stoker")

_QUIET_SECONDS = 20.0
"""A pass over a stream with no length logs its progress after this long, since it might be endless."""
_STALLS_IN_A_PASS = 6
_Batches = Generator[tuple[int, int, Any, bool], None, None]
"""For each of a rank's batches: its number, its seed, the batch, and whether it is real and not padding."""


class Evaluator:
    def __init__(
        self,
        model: nn.Module,
        *,
        loaders: Loaders,
        streams: Streams,
        inputs: Inputs,
        skipped: SkippedExamples,
        parallelism: Parallelism,
        device: Device,
        group: Group,
        stopper: Stopper,
        timer: PhaseTimer,
        stall_seconds: float,
    ) -> None:
        """`stall_seconds` sets the limit on a pass over a stream that may be endless."""
        self._endless_seconds = _STALLS_IN_A_PASS * stall_seconds
        self._model, self._loaders, self._streams, self._inputs = model, loaders, streams, inputs
        self.restores_buffers = True
        """Undo what a pass does to the model's buffers."""
        self._parallelism, self._skipped = parallelism, skipped
        self._device, self._group, self._stopper, self._timer = device, group, stopper, timer
        self._left_out = 0  # in the pass under way

    def means(
        self, stream: str, loss: Callable[[Any, Any], Loss], derived: Mapping[str, Callable[..., float]]
    ) -> dict[str, float]:
        sums = MetricSums()
        self._run_pass(stream, loss, None, lambda _, result: sums.add(checked(result)))
        return combine(self._group.all_gather(sums.take()), derived)[0]

    def collect(self, stream: str, function: Callable[[Any, Any], Any], limit: int | None) -> list[Any]:
        mine = {}

        def keep(number: int, result: Any) -> None:
            mine[number] = map_tensors(lambda tensor: tensor.to("cpu", copy=True), result)

        self._run_pass(stream, function, limit, keep)
        results = {number: result for part in self._group.all_gather(mine) for number, result in part.items()}
        return [results[number] for number in sorted(results)[:limit]]

    def _run_pass(
        self,
        stream: str,
        function: Callable[[Any, Any], Any],
        limit: int | None,
        use: Callable[[int, Any], object],
    ) -> None:
        """Call `use(number, function(model, batch))` for each of this rank's batches."""
        lockstep, ranks = self._inputs.lockstep, self._group.size
        if lockstep and limit is None:
            lockstep.require_whole_evaluation(stream)

        def count(round_: int) -> int:
            """The batches of a round over all ranks. Under lockstep, the last round may pass the limit."""
            wanted = ranks if limit is None else max(0, min(ranks, limit - round_ * ranks))
            return ranks if lockstep and wanted else wanted

        def work() -> None:
            batches_of = self._streamed if stream in self._streams.layouts else self._indexed
            with closing(batches_of(stream, count)) as batches:
                for number, seed, batch, real in batches:
                    if batch is not None:
                        self._device.seed(derive(seed, "model"))
                        with torch.no_grad(), self._device.autocast():
                            result = self._parallelism.forward(function, self._model, batch)
                        if real:
                            use(number, result)
                        self._parallelism.end_evaluation_batch()

        buffers = BufferSnapshot(self._model) if self.restores_buffers and not self._model.training else None
        self._left_out = 0
        self._stopper.wait_together(work)
        if self._left_out:
            log.info(f"left out {self._left_out} of {stream}'s examples, to keep the ranks in lockstep")
        if buffers:
            buffers.restore()

    def _indexed(self, stream: str, count: Callable[[int], int]) -> _Batches:
        is_real: deque[bool] = deque()

        def permits() -> Iterator[Permit]:
            for planned, real in self._planned(stream, count):
                is_real.append(real)
                yield self._streams.permit(stream, planned, self._inputs.published.current, training=False)

        with closing(self._inputs.queue(permits(), lambda: self._loaders.queue_size(stream))) as queue:
            queue.fill()
            while queue.requests:
                self._timer.enter("validate")
                # A rank that stopped alone would hang the others' collectives.
                if self._inputs.lockstep or self._inputs.pads:
                    self._stopper.wait_together(queue.wait_for_next)
                else:
                    self._stopper.check()
                permit, batch = queue.take()
                yield permit.number, permit.seed, batch, is_real.popleft()

    def _streamed(self, stream: str, count: Callable[[int], int]) -> _Batches:
        ranks, start, patience = self._group.size, monotonic(), _QUIET_SECONDS
        has_limit = not count(sys.maxsize)
        must_end = has_limit or self._streams.layouts[stream].is_known_to_end

        def interrupt() -> None:
            self._stopper.check()
            if not must_end and monotonic() - start > self._endless_seconds:
                raise Starved(
                    f"evaluating {stream} has not reached the stream's end in {self._endless_seconds:g} s. "
                    "If it is endless, give it an end; if it is only long, raise --stall_timeout_seconds"
                )

        dealing = Dealing(
            count,
            ranks,
            self._inputs.tail_of(stream, training=False),
            one_epoch=True,
            published=dict(self._inputs.published.current),
            interrupt=interrupt,
        )
        size = partial(self._loaders.queue_size, stream)
        with closing(
            self._inputs.stream_queue(stream, False, self._group, size, dealing, StreamCursor())
        ) as queue:
            queue.fill()
            for rounds in itertools.count():
                if monotonic() - start > patience:
                    patience *= 2
                    log.info(
                        f"evaluated {rounds * ranks:,} batches of {stream} so far; the pass ends when it does"
                    )
                self._timer.enter("validate")
                queue.deal()
                if not queue.steps:
                    break
                step = queue.steps[0]
                self._left_out += step.left_out
                if step.skipped:
                    self._skipped.add((stream, name) for name in step.skipped)
                for number in step.numbers:
                    request = queue.requests.popleft()
                    yield number, request.permit.seed, queue.batch_of(request), bool(step.real)
                queue.end_step()
            if queue.failure:
                raise StokerError(queue.failure)

    def _planned(self, stream: str, count: Callable[[int], int]) -> Iterator[tuple[PlannedBatch, bool]]:
        """This rank's batches of one epoch, each with whether it is real or is padding."""
        plan, split = self._inputs.shares_of(stream, False, count)
        cursor, round_ = plan.start(), 0
        while not plan.epoch_at(cursor) and count(round_):
            share = split(cursor, round_)
            cursor, round_ = share.after, round_ + 1
            self._left_out += share.left_out
            for planned in share.batches:
                yield planned, bool(share.real)
