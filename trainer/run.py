"""A live run on one rank: the `Run` of the job API, and the step."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from loader_workers import StokerError, nest
from loader_workers.seeds import derive
from loader_workers.wire import MAX_PERMITS
from trainer.cadence import Progress
from trainer.config import Config
from trainer.evaluate import Evaluator
from trainer.inputs import Inputs
from trainer.job import Data, Lane, Loss
from trainer.reader import LazyBatches
from trainer.stop import Stop, Stopped
from trainer.supply import Supply
from trainer.update import Rig, Updater

log = logging.getLogger("stoker")

_QUICK_STEP_SECONDS = 0.5
"""Steps under this are agreed on one step ahead. Slower ones gain nothing, and a signal would wait."""


class LiveRun:
    """The methods that a job may call are described in `trainer.job.Run`."""

    def __init__(self, config: Config, rig: Rig, supply: Supply, data: Data, progress: Progress) -> None:
        self.model: Any = rig.model
        self.data, self.device = data, rig.device.torch
        self.state: dict[str, Any] = {}
        self.optimizers: Mapping[str, Optimizer] = {}
        self.updaters: dict[str, Updater] = {}
        self.config, self.rig, self.supply, self.progress = config, rig, supply, progress
        self.stop = Stop(rig.group)
        self.inputs = Inputs(config, supply, rig.device, rig.group, rig.clock)
        self.lanes: Sequence[Lane] = self.inputs.lanes
        self.logged: dict[str, Tensor | float] = {}
        self.pictures: list[tuple[str, Tensor]] = []
        self.default_loss = config.job.loss
        self._job = config.job
        self._evaluator = Evaluator(
            rig.model, supply, self.inputs, rig.device, rig.group, self.stop, rig.clock
        )
        self._seeds = itertools.count()
        self._activity = "setup"
        self._quick = False

    @property
    def optimizer(self) -> Optimizer:
        return next(iter(self.optimizers.values()))

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    def batches(self, stream: str = "train") -> Sequence[Any]:
        if self._activity != "step" or (self._job.lanes and stream == "train"):
            raise StokerError("`run.batches` is for a job's step, and lanes read `train` with `lane.take`")
        with self.rig.clock.during("data"):
            return self.inputs.reader(stream).take()

    def update(self, optimizer: Optimizer, loss: Callable[[Any, Any], Loss], batches: Sequence[Any]) -> None:
        updater = next((one for one in self.updaters.values() if one.optimizer is optimizer), None)
        if updater is None:
            raise StokerError("`run.update` needs one of `run.optimizers`, since only those are checkpointed")
        updater.update(loss, batches, self._next_seed())
        if self._job.step:
            self.rig.clock.enter("forward")
            self.rig.device.seed(self._next_seed())  # the ranks' random numbers agree again

    def evaluate(self, stream: str, loss: Callable[[Any, Any], Loss] | None = None) -> dict[str, float]:
        loss = loss or self._job.loss
        if loss is None:
            raise StokerError("`run.evaluate` needs a loss, since the job has none")
        means = self._passes().means(stream, loss, self._job.derived)
        self.rig.device.seed(self._next_seed())
        return means

    def collect(
        self, stream: str, function: Callable[[Any, Any], Any], limit: int | None = None
    ) -> list[Any]:
        results = self._passes().collect(stream, function, limit)
        self.rig.device.seed(self._next_seed())
        return results

    def publish(self, **values: Tensor | float) -> None:
        if not self._job.publish_delay:
            raise StokerError("`run.publish` needs the job to set `publish_delay`")
        self.inputs.published |= {name: _number(value) for name, value in values.items()}

    def log(self, **values: Tensor | float) -> None:
        self.logged |= {
            name: one.detach().clone() if isinstance(one, Tensor) else one for name, one in values.items()
        }

    def picture(self, name: str, image: Tensor) -> None:
        if image.dtype != torch.uint8 or not (image.ndim == 2 or (image.ndim == 3 and len(image) == 3)):
            raise StokerError(f"the picture {name} must be uint8, of shape (H, W) or (3, H, W)")
        if self.rig.group.rank == 0:
            self.pictures.append((name, image.to("cpu", copy=True)))

    def say(self, text: str) -> None:
        log.info(text)

    def set_up(self) -> None:
        self._begin("setup")
        if self._job.setup:
            self._job.setup(self)
        self.inputs.values, self.inputs.published = self.inputs.published, {}

    def restore_for_evaluation(self, saved: Mapping[str, Any]) -> None:
        """Take from a checkpoint's state what validation and hooks can see."""
        self.progress = Progress(**saved["progress"])
        self.state = nest.map_tensors(lambda tensor: tensor.to(self.device), saved["job"])
        self.inputs.values = saved["inputs"]["values"]

    def await_step(self) -> None:
        """Return once every rank has the next step's batches. Raises `Stopped` on all, or on none."""
        self.rig.clock.enter("reduce")
        if not self.stop.all_ready():
            self.stop.together(partial(self._as_data, self.inputs.prepare))

    def take_step(self) -> None:
        start, progress = perf_counter(), self.progress
        self._begin("step")
        if self._job.step:
            self.rig.clock.enter("forward")
            self._job.step(self)
            self._look_ahead()
        else:
            assert self.default_loss is not None
            self.update(self.optimizer, self.default_loss, self._lazy_batches())
        epoch = self.inputs.streams["train"].cursor.epoch if "train" in self.inputs.streams else 0
        progress.step, progress.epoch_ended, progress.epoch = progress.step + 1, epoch > progress.epoch, epoch
        self._quick = perf_counter() - start < _QUICK_STEP_SECONDS

    def observe(self, name: str, function: Callable[[Any], Mapping[str, Any] | None]) -> dict[str, float]:
        """Run validation or a hook, on the averaged weights and in `eval()`."""
        self.rig.clock.enter("validate")
        self._begin(f"hook {name}")
        modes = {module: module.training for module in self.model.modules()}  # a job may have frozen some
        before = nest.dumps([self.state, self.inputs.published])
        self.model.eval()
        try:
            with torch.no_grad(), self.rig.average.applied():
                results = function(self) or {}
        except Stopped:  # it will run again, from the state that it found
            self.state, self.inputs.published = nest.loads(before)
            raise
        finally:
            self.model.train()
            for module, training in modes.items():
                module.training = training
        # Rank 0's, so that every rank comes to the same decisions.
        return self.rig.group.broadcast({key: float(_number(value)) for key, value in results.items()})

    def _lazy_batches(self) -> Any:
        reader = self.inputs.reader("train")
        hand = reader.hand()
        # A queue that is smaller than the step can run dry within it. Then the ranks agree before each
        # micro-batch, and if they must stop, the step is left as if it had not begun.
        cautious = hand.rounds > (self.config.options.queue.size or MAX_PERMITS)
        rounds = hand.rounds if cautious else max(1, len(hand.draws))

        def batches() -> Iterator[Any]:
            for round_ in range(rounds):
                mine = round_ < len(hand.draws)
                self.rig.clock.enter("reduce" if cautious else "data")
                if cautious:
                    self.stop.together(partial(self._as_data, reader.await_batch) if mine else lambda: None)
                batch = self._as_data(reader.get) if mine else None
                if round_ == rounds - 1:
                    reader.advance()
                    self._look_ahead()
                yield batch

        return LazyBatches(batches(), rounds, hand.real)

    def _as_data(self, work: Callable[[], Any]) -> Any:
        with self.rig.clock.during("data"):
            return work()

    def _look_ahead(self) -> None:
        self._as_data(self.inputs.commit)
        if self.rig.group.size > 1:
            # A vote can ride with this step's gradients, unless reading it there would wait for a GPU.
            rides = not self._job.step and not self.rig.device.cuda
            send = next(iter(self.updaters.values())).carry if rides else self.rig.group.largest
            self.stop.vote_early(self._quick and self.inputs.are_ready(), send)

    def _passes(self) -> Evaluator:
        if not self._activity.startswith("hook"):
            raise StokerError("`run.evaluate` and `run.collect` are for a job's validate and hooks")
        return self._evaluator

    def _begin(self, activity: str) -> None:
        self._activity, self._seeds = activity, itertools.count()
        seed = self._next_seed()
        if activity != "step" or self._job.step:
            self.rig.device.seed(seed)

    def _next_seed(self) -> int:
        return derive(self.config.options.seed, self._activity, self.progress.step, next(self._seeds))


def _number(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
