"""Builds a job's optimizers, their schedules, and the updaters that step them."""

from collections.abc import Callable
from functools import partial

from trainer.config.run_config import RunConfig
from trainer.startup.build import Components
from trainer.step.graphed_update import GraphedUpdater, tolerance_for
from trainer.step.optimizer_state import DefaultOptimizerState, OptimizerState, OptimizerStates
from trainer.step.optimizers import make_optimizers
from trainer.step.scaling import LossScale
from trainer.step.schedule import make_schedules
from trainer.step.update import Updater, Updaters


def make_updaters(
    config: RunConfig, built: Components, make: Callable[..., Updater]
) -> tuple[Updaters, OptimizerStates]:
    job, options = config.job, config.options
    optimizers = make_optimizers(job, options.optim, built.model, config.parallelism)
    state_of = OptimizerState if job.optimizer else DefaultOptimizerState
    states = OptimizerStates(
        {name: state_of(one, built.model, config.parallelism) for name, one in optimizers.items()}
    )
    schedules = make_schedules(job, options.optim, optimizers, built.rank.progress)
    examples = config.per_step.at(0) * (options.batch.tokens or options.batch.size or 1)
    updaters = Updaters()
    if options.cuda_graphs:
        make = partial(GraphedUpdater, tolerance=tolerance_for(options), job_state=built.job_state.state_dict)
    for name, optimizer in optimizers.items():
        updaters[name] = make(
            optimizer,
            schedules[name],
            LossScale(options.precision == "fp16", examples, built.rank.device.torch),
            clip=options.optim.clip,
            model=built.model,
            average=built.average,
            parallelism=config.parallelism,
            rank=built.rank,
        )
    return updaters, states
