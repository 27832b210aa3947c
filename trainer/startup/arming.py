"""Readies a run that is about to train for faults, and for the person on call."""

from collections.abc import Callable

from trainer.periodic.tasks import PeriodicTasks
from trainer.ranks.training_thread import TrainingThread
from trainer.recovery.frozen import FrozenWatch
from trainer.recovery.on_call import RequestFiles, save_on_sigusr1
from trainer.recovery.rescue import Rescue
from trainer.recovery.whole_step import NotWhole, WholeStep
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
    restore = _prover(training, tasks, failure.thread)
    options, checkpointer = training.config.options, training.checkpointer
    failure.rescuer = Rescue(
        restore, process.parent, checkpointer, tasks, rank, options, storage.folder, storage.writer
    )


def _prover(training: Training, tasks: PeriodicTasks, thread: TrainingThread) -> Callable[[], str]:
    """`WholeStep.restore`, or for a run whose steps cannot be proved whole, a function that says why."""
    config, rank = training.config, training.built.rank
    obstacles = {
        "the run has no other rank": rank.group.size == 1,
        "a job's own step cannot be undone": config.job.step or config.job.lanes,
        "under fsdp no one rank has the whole state": config.parallelism.shards,
        # The optimizer's kernels are queued behind the all-reduce, and run even if that is aborted.
        "under NCCL a broken step still changes the weights": rank.device.backend == "nccl",
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):

        def refuse() -> str:
            raise NotWhole(obstacle)

        return refuse
    model, updaters = training.built.model, training.updaters
    whole = WholeStep(training.state, model, training.steps, tasks, updaters, training.replicas, rank)
    thread.is_delicate = whole.is_delicate
    return whole.restore
