"""Runs one step, the job's own or the default one, and agrees with the other ranks on starting the next."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

from loader_workers.errors import explain
from loader_workers.protocol.messages import MAX_PERMITS
from trainer.data.inputs import Inputs
from trainer.data.reader import LazyBatches, Reader
from trainer.data.shares import Share
from trainer.job import Job, Run
from trainer.parallel.base import Parallelism
from trainer.progress import Progress
from trainer.ranks.group import Group
from trainer.ranks.stop import Stopped, Stopper
from trainer.ranks.timer import PhaseTimer
from trainer.step.seeds import StepSeeds
from trainer.step.update import Updaters

_QUICK_STEP_SECONDS = 0.5
"""After a shorter step, ranks vote one step early. Slower steps gain nothing, and a signal would wait."""


class StepRunner:
    def __init__(
        self,
        job: Job,
        run: Run,
        *,
        updaters: Updaters,
        parallelism: Parallelism,
        inputs: Inputs,
        progress: Progress,
        seeds: StepSeeds,
        stopper: Stopper,
        group: Group,
        timer: PhaseTimer,
        queue_size: int | None,
    ) -> None:
        self._job, self._run, self._updaters, self._inputs = job, run, updaters, inputs
        self._parallelism, self._progress, self._seeds = parallelism, progress, seeds
        self._stopper, self._group, self._timer = stopper, group, timer
        self._queue_size = queue_size or MAX_PERMITS
        self._quick = False
        # The vote can be all-reduced with the gradients, unless reading it from there would wait for a GPU.
        with_gradients = not job.step and run.device.type == "cpu"
        self._send_vote = updaters.first.add_vote if with_gradients else group.max_async

    def wait_until_ready(self) -> None:
        """Return once every rank has the next step's batches. Raises `Stopped` on all ranks, or on none."""
        if self._group.size == 1:
            self._timer.enter("data")
            self._timer.start_step()
            ready = not self._stopper.signal_number and self._inputs.are_ready()
        else:
            self._timer.enter("reduce")
            self._timer.start_step()
            ready = self._stopper.all_ready()
        if not ready:
            self._stopper.wait_together(partial(self._timed_as_data, self._inputs.wait_until_ready))

    def step(self) -> None:
        start = perf_counter()
        self._seeds.begin("step", reseed=bool(self._job.step))
        if self._job.step:
            self._timer.enter("forward")
            with self._parallelism.job_code(self._run):
                self._job.step(self._run)
            self._timed_as_data(self._prepare_next_step)
        else:
            self._default_step()
        for updater in self._updaters.values():
            updater.schedule.end_step()
        self._progress.advance(self._inputs.epoch)
        self._quick = perf_counter() - start < _QUICK_STEP_SECONDS

    def _default_step(self) -> None:
        assert self._job.loss is not None
        reader, updater = self._inputs.reader("train"), self._updaters.first
        share = reader.next_share()
        # A queue that is smaller than the step can run empty within it. Then the ranks vote before each
        # micro-batch, and if they must stop, the step is abandoned without a trace.
        voting = share.rounds > self._queue_size
        rounds = share.rounds if voting else len(share.batches) or 1
        batches: Any = LazyBatches(self._batches(reader, share, rounds, voting), rounds)
        try:
            updater.update(self._job.loss, batches, self._seeds.draw(), range(share.real, rounds))
        except Exception as error:
            # Other ranks may be in a collective that will never end, and could not help to save.
            if isinstance(error, Stopped) or self._group.size > 1 or updater.stepping:
                raise
            reader.retreat(share)
            raise Stopped(explain(error)) from None

    def _batches(self, reader: Reader, share: Share, rounds: int, voting: bool) -> Iterator[Any]:
        """A batch for each round, or None where this rank has none."""
        for round_ in range(rounds):
            has_batch = round_ < len(share.batches)
            if voting:
                self._timer.enter("reduce")
                wait = partial(self._timed_as_data, reader.wait_for_next)
                self._stopper.wait_together(wait if has_batch else lambda: None)
            self._timer.enter("data")
            batch = reader.next_batch() if has_batch else None
            if round_ == rounds - 1:
                reader.advance()
                self._prepare_next_step()
            yield batch

    def _timed_as_data(self, work: Callable[[], Any]) -> None:
        with self._timer.during("data"):
            work()

    def _prepare_next_step(self) -> None:
        self._inputs.published.commit()
        self._inputs.refill()
        if self._group.size > 1:
            self._stopper.vote_early(self._quick and self._inputs.are_ready(), self._send_vote)
