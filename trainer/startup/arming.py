"""Readies a run that is about to train for faults, and for the person on call."""

from trainer.periodic.tasks import PeriodicTasks
from trainer.recovery.frozen import FrozenWatch
from trainer.recovery.on_call import RequestFiles, save_on_sigusr1
from trainer.recovery.rescue import Rescue
from trainer.recovery.whole_step import WholeStep
from trainer.reporting.status import RunStatus
from trainer.startup.build_training import Training
from trainer.startup.process import RankProcess
from trainer.startup.run_storage import RunStorage


def arm(
    process: RankProcess, training: Training, tasks: PeriodicTasks, storage: RunStorage, status: RunStatus
) -> None:
    """This is a collective."""
    rank, failure, watchdog = training.built.rank, process.failure, process.watchdog
    failure.on_failure.append(
        lambda errors: (
            status.write("recovering") if failure.restarts else status.write("failed", "\n".join(errors))
        )
    )
    save_on_sigusr1(rank)
    if storage.folder:
        process.parent.note(folder=str(storage.folder.path.absolute()))
        files = RequestFiles(storage.folder.path, rank, status, process.began)
        watchdog.on_tick += tasks.check_alarms, files.check
        process.outputs.push(lambda failed, *_: None if failed else files.clear())
    if rank.group.size > 1:
        FrozenWatch(rank, watchdog, status)
    whole = None
    if _can_prove_steps(training):
        whole = WholeStep(
            training.state,
            training.built.model,
            training.steps,
            tasks,
            training.updaters,
            training.replicas,
            rank,
        )
        failure.thread.is_delicate = whole.is_delicate
    failure.rescuer = Rescue(
        whole, training.checkpointer, tasks, rank, training.config.options, storage.folder, storage.writer
    )


def _can_prove_steps(training: Training) -> bool:
    """Under NCCL the optimizer's kernels wait behind the all-reduce, and run even if that is aborted."""
    config, device = training.config, training.built.rank.device
    is_default_step = not (config.job.step or config.job.lanes)
    is_aborted_safely = device.backend != "nccl" or training.built.rank.group.size == 1
    return is_default_step and is_aborted_safely and not config.parallelism.shards
