"""The training command, from the options to the exit status."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from loader_workers import StokerError
from loader_workers.config.job_function import JobFunction
from loader_workers.config.user_options import UserOptions
from loader_workers.errors import explain
from trainer import loop
from trainer.data.streams import sizes_of
from trainer.job import Data
from trainer.periodic.early_stopping import EarlyStopping
from trainer.periodic.tasks import PeriodicTasks, TaskHistory
from trainer.progress import Progress
from trainer.reporting import banner
from trainer.reporting.records import Records
from trainer.reporting.sinks import Sinks, require_sinks
from trainer.reporting.status import Status
from trainer.startup.build import Components, open_streams
from trainer.startup.build_training import (
    make_checkpointer,
    make_reporter,
    make_step_runner,
    make_updaters,
    set_up_job,
    start_metrics_server,
    target_steps,
)
from trainer.startup.configure import configure, help_text, load_job, locations
from trainer.startup.inherit import log_changes
from trainer.startup.old_checkpoints import guess_given, guess_initial_settings
from trainer.startup.process import RankProcess
from trainer.startup.run_config import RunConfig
from trainer.startup.run_storage import RunStorage
from trainer.startup.start_point import StartPoint
from trainer.step.runner import StepRunner
from trainer.step.schedule import refuse_horizon
from trainer.storage.run_folder import RunFolder

log = logging.getLogger("stoker")


def train(process: RankProcess, given: UserOptions) -> int:
    function, group = load_job(given.job_name("lm")), process.group
    if given.wants_help:
        log.info(help_text(function))
        return 0

    # The checkpoint comes first, since it holds some of the options.
    places = locations(given, function)
    storage = RunStorage(process, places)
    start, folder = storage.find_start(), storage.folder
    state = start.open_state(group)
    config = state.add("options", _configure(given, function, start, places.out, group.size))
    options = config.options
    process.watchdog.limit_seconds = max(process.watchdog.limit_seconds, options.stall_seconds)
    if folder:
        require_sinks(options.report.tensorboard, options.report.wandb)
    storage.open(options.checkpoint.sharded)
    if options.checkpoint.sharded and start.in_place:
        state.read_own_shards(storage.checkpoints.path)

    # The data, the model, and the step.
    loaders, streams, learned = open_streams(process, config, state)
    state.add("streams", streams).open(folder.cached if folder else None)
    built = Components(
        process, config, state, loaders, streams, Data(sizes_of(streams.descriptions), learned.value)
    )
    checkpointer = make_checkpointer(config, built, state, start, storage.writer)
    progress, target = built.progress, target_steps(config, streams)
    progress.horizon = progress.horizon or target or 0
    if target is None and not progress.horizon:
        refuse_horizon(config.job, options.optim)
    updaters, optimizers = make_updaters(config, built)
    if start.resumes and start.given is None:
        guess_initial_settings(optimizers, start.options, function, config, built.model)
    run = set_up_job(config, built, updaters, optimizers, state, start)
    steps = make_step_runner(config, built, updaters, run)
    early_stopping = state.add("judge", EarlyStopping(options.valid))  # its name in checkpoint format 1
    history = state.add("done", TaskHistory(start.in_place))  # likewise
    state.close_checkpoint()

    # The run is accepted. Only now are its checkpoints and records changed.
    status = storage.make_status(progress, target, lambda: early_stopping.best)
    start_metrics_server(config, built, updaters, status)
    storage.accept(start, progress.step, early_stopping.best_step)
    records = None
    if folder:
        records = _open_records(process, config, folder, progress.step)
        process.watchdog.on_failure.append(lambda _: status.write("failed"))
    tasks = PeriodicTasks(
        options,
        config.hooks,
        history=history,
        progress=progress,
        hooks=built.make_hooks(run),
        early_stopping=early_stopping,
        updaters=updaters,
        skipped=built.skipped,
        reporter=make_reporter(config, built, updaters, process.console, records, status),
        checkpointer=checkpointer,
    )
    built.stopper.listen(process.watchdog)
    _announce(config, built, start, status)
    return _run_to_end(process, config, steps, tasks, status, progress, storage)


def _configure(
    given: UserOptions, function: JobFunction, start: StartPoint, out: Path, ranks: int
) -> RunConfig:
    saved = dict(start.options) if start.options.get("name") == function.name else {}
    if not start.resumes:  # `--init` takes the options that shape the model, and none of the trainer's
        saved = {key: value for key, value in saved.items() if key.startswith("job.")}
    given_before = start.given or []
    if start.resumes and saved and start.given is None:
        saved, given_before = guess_given(saved, function)
    config = configure(given, function, saved, ranks, given_before if start.resumes else None)
    return replace(config, options=replace(config.options, out=out))


def _open_records(process: RankProcess, config: RunConfig, folder: RunFolder, step: int) -> Records:
    values, report = config.state_dict(), config.options.report
    folder.write_config(values)
    sinks = Sinks(
        folder.path, step, tensorboard=report.tensorboard, wandb=report.wandb, config=values, warn=log.warning
    )
    return Records(folder, process.outputs.enter_context(closing(sinks)))


def _announce(config: RunConfig, built: Components, start: StartPoint, status: Status) -> None:
    devices = built.group.all_gather(built.device.name)
    if built.group.rank:
        return
    if start.resumes:
        log.info(f"resuming at step {built.progress.step} from {start.path}")
        log_changes(start.options, config.state_dict(), config.job.defaults, config.given)
    elif start.path:
        log.info(f"starting from {start.path}")
    options = config.options
    banner.log_devices(
        config.named.name, devices, [built.device.backend, options.parallel, options.precision]
    )
    banner.log_model(built.model)
    banner.log_data(built.streams, built.loaders.feed.loaders, status.metrics_urls)


def _run_to_end(
    process: RankProcess,
    config: RunConfig,
    steps: StepRunner,
    tasks: PeriodicTasks,
    status: Status,
    progress: Progress,
    storage: RunStorage,
) -> int:
    tasks.start()
    process.watchdog.limit_seconds = config.options.stall_seconds
    stopped = loop.train(steps, tasks)
    failed = stopped and not stopped.signal_number
    if failed and not progress.step:  # a checkpoint would only keep the job from being corrected
        raise StokerError(str(stopped))
    try:
        if stopped:
            tasks.report()
            tasks.save()
        tasks.finish()
    except Exception as error:
        if failed:  # the first error is the one to see
            raise StokerError(f"{stopped}\nSaving then failed too: {explain(error)}") from None
        raise
    storage.finish(config.options.mirror_wait_seconds)
    status.write("stopped" if stopped else "finished")
    where = f"at step {progress.step}; the checkpoint is in {config.options.out}"
    if failed:
        raise StokerError(f"{stopped}\nStopped {where}")
    log.info(f"stopped by {stopped} {where}" if stopped else f"finished {where}")
    return 128 + stopped.signal_number if stopped else 0
