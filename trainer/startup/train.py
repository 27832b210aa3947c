"""Training, from the options to the last checkpoint."""

import logging
import signal
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from loader_workers import StokerError
from loader_workers.command_line.job_function import JobFunction
from loader_workers.command_line.user_options import UserOptions
from loader_workers.errors import explain
from loader_workers.metrics import serve_metrics
from trainer import loop, migrations
from trainer.cadence import seconds_in
from trainer.config.inherit import log_changes, skipped_steps
from trainer.config.resolve import Locations, configure, help_text, load_job, locations
from trainer.config.run_config import RunConfig
from trainer.mirror import urls
from trainer.periodic.tasks import PeriodicTasks
from trainer.ranks.requests import RunRequest
from trainer.ranks.stop import TIME_LIMIT, Stopped
from trainer.ranks.time_limit import FirstStepDeadline, TimeLimit
from trainer.recovery.restart import Recovery, count_setbacks, hear_parents, note_files
from trainer.reporting import banner
from trainer.reporting.metrics import DEFAULT_PORT, RankCollector
from trainer.reporting.records import Records
from trainer.reporting.sinks import Sinks, require_sinks
from trainer.reporting.status import RunStatus
from trainer.startup.advice import CommandAdvice
from trainer.startup.arming import arm
from trainer.startup.build_training import Training
from trainer.startup.other_runs import check_keeps_mirror, check_same_run
from trainer.startup.process import RankProcess
from trainer.startup.run_storage import ONE_TRY_SECONDS, RunStorage
from trainer.startup.start_point import StartPoint
from trainer.step.horizon import how_to_train_further
from trainer.step_ranges import StepRanges
from trainer.storage.run_folder import RunFolder

log = logging.getLogger("stoker")

_STOPS = ".stops"
"""The file that lists the steps at which the run has ended because of `Run.stop`."""


class Ending(NamedTuple):
    """How a run has ended. Its last checkpoint is in its folder."""

    finished: bool
    signal_number: int
    """The signal that stopped the run or its wait for the mirror, or 0."""
    unmirrored: str | None
    """What the mirror lacks, and why."""


def train_command(process: RankProcess, given: UserOptions) -> int:
    """Returns the exit status."""
    recovery = hear_parents(process.parent, process.group)
    function = load_job(given.job_name("lm"))
    if given.wants_help:
        log.info(help_text(function))
        return 0
    _, ending = train(process, function, given, recovery)
    if ending.unmirrored and process.group.rank == 0:
        log.error(f"error: {ending.unmirrored}")
    return 128 + ending.signal_number if ending.signal_number else int(bool(ending.unmirrored))


def train(
    process: RankProcess, function: JobFunction, given: UserOptions, recovery: Recovery | None = None
) -> tuple[Training, Ending]:
    note_files(process.parent, given.config, function)
    # The checkpoint comes first, since it holds some of the options.
    group, places = process.group, locations(given, function)
    storage = RunStorage(process, places)
    start, folder = storage.find_start(), storage.folder
    state = start.open_state(group)
    latest = storage.latest_options() if start.in_place else {}
    # The latest start may have been told to skip steps, and been killed before it wrote a checkpoint.
    skips = group.broadcast(not places.resume and latest.get("skip_steps"))
    unsaved = {"skip_steps": skips} if isinstance(skips, str) else {}
    config = _configure(given, function, start, unsaved, group.size, _amends(places, start))
    # As an absolute path, by which a start in any working directory can tell the mirror from a copy of it.
    mirror = config.options.mirror and urls.checked(config.options.mirror)
    config = config.with_options(out=places.out, skip_steps=_skipped_steps(start, config), mirror=mirror)
    state.add("options", config)
    options = config.options
    process.watchdog.limit_seconds = max(process.watchdog.limit_seconds, options.stall_seconds)
    deadline = _start_deadline(process, options.time_limit, storage, recovery) if options.time_limit else None
    given_now = given.values(config.job.option_names())
    if folder:
        require_sinks(options.report.tensorboard, options.report.wandb)
        check_keeps_mirror(latest, config, given_now)
    storage.open(options.checkpoint.sharded, has_time_limit=bool(options.time_limit))
    if options.checkpoint.sharded and start.in_place:
        state.read_own_shards(storage.checkpoints.path)
    cache = folder.cached if folder else None
    # Nobody has asked for this start, so shards that have arrived meanwhile must not end the run.
    recorded = state.saved("streams") if recovery and start.resumes and not config.amends else None
    training = Training(process, config, state, start, writer=storage.writer, cache=cache, recorded=recorded)
    progress, early_stopping = training.progress, training.early_stopping
    if deadline:
        deadline.follow(progress, training.built.rank.timer)
    if folder and start.resumes:
        check_same_run(start, training, given_now)
    note_files(process.parent, given.config, function)
    training.replicas.suspects = recovery.suspects if recovery else ()
    status = _make_status(process, training, storage, storage.last_status(start), recovery)
    _start_metrics_server(process, training, status)

    # The run is accepted. Only now are its checkpoints and records changed.
    storage.accept(start, config.state_dict(), progress.step, early_stopping.best_step)
    records = _open_records(process, config, folder, start, progress.step) if folder else None
    if folder and start.in_place:
        _repeat_unfinished_stop(training, folder)
    advice = CommandAdvice(config, given, group.info, process.embedded)
    tasks = training.make_tasks(process.console, records, status, advice.going_back)
    _listen_for_stops(process, training, deadline.limit if deadline else None)
    arm(process, training, tasks, storage, status)
    _announce(training, start, status)
    ending = _run_to_end(process, training, tasks, status, storage, advice, deadline)
    # With an incomplete mirror the stop is not over, so that the same command only completes the mirror.
    is_over = ending.finished and not ending.unmirrored
    if folder and is_over and training.built.rank.requests.agreed is RunRequest.STOP:
        folder.append(_STOPS, str(progress.step))
    return training, ending


def _amends(places: Locations, start: StartPoint) -> bool:
    """A label counts once, so that the same command goes on after a crash."""
    if not places.amend:
        return False
    if not start.resumes:
        raise StokerError(
            f"--amend needs a run to go on with, and {places.out} has no checkpoint; name the run's folder "
            "with --out, or to branch from it, its checkpoint with --resume. For a new run from an amended "
            "run's config.yaml, give --amend null"
        )
    for amendment in start.amendments:
        if amendment["label"] == places.amend:
            log.info(f"--amend {places.amend} was made at step {amendment['step']}, and accepts nothing new")
            return False
    return True


def _configure(
    given: UserOptions,
    function: JobFunction,
    start: StartPoint,
    unsaved: Mapping[str, str],
    ranks: int,
    amends: bool,
) -> RunConfig:
    saved = dict(start.options) if start.options.get("name") == function.name else {}
    job_options = given.values(function.keys)
    function.refuse_missing_secrets((saved if start.resumes else {}) | job_options)
    if not start.resumes:  # `--init` takes the job's options, which shape the model, and no others
        return configure(given, function, {key: saved[key] for key in saved if key.startswith("job.")}, ranks)
    given_before = start.given or []
    if saved and start.given is None:
        saved, given_before = migrations.options_to_inherit(saved, function, job_options)
    return configure(given, function, {**saved, **unsaved}, ranks, given_before, amends)


def _skipped_steps(start: StartPoint, config: RunConfig) -> str | None:
    goes_on = start.resumes and start.options["name"] == config.named.name
    before, step = (start.options.get("skip_steps"), start.step) if goes_on else (None, 0)
    return skipped_steps(before, step, config.options.skip_steps)


def _make_status(
    process: RankProcess,
    training: Training,
    storage: RunStorage,
    before: Mapping[str, Any],
    recovery: Recovery | None,
) -> RunStatus:
    """`before` is the run's last status."""
    progress, early_stopping = training.progress, training.early_stopping
    setbacks = count_setbacks(process.parent, recovery, before, progress, process.began)
    status = storage.make_status(progress, training.target_steps, lambda: early_stopping.best, setbacks)
    status.amendments = training.amendments
    reported = before.get("reported", {}) if recovery else {}
    status.update_reported({key: value for key, value in reported.items() if value is not None})
    return status


def _start_metrics_server(process: RankProcess, training: Training, status: RunStatus) -> None:
    group, built = process.group, training.built
    collector = RankCollector(built.rank, training.updaters, status, built.inputs)
    options, offset = training.config.options.metrics, group.info.local_rank
    until = process.cleanup if process.embedded else None  # closing takes half a second
    url = serve_metrics(collector, options, DEFAULT_PORT, offset, status.to_json, until)
    status.metrics_urls = group.all_gather(url)


def _open_records(
    process: RankProcess, config: RunConfig, folder: RunFolder, start: StartPoint, step: int
) -> Records:
    report = config.options.report
    sinks = Sinks(
        folder.path,
        step if start.in_place else None,
        branch=start.lineage.branch,
        tensorboard=report.tensorboard,
        wandb=report.wandb,
        config=config.state_dict(),
        warn=log.warning,
    )
    return Records(folder, process.outputs.enter_context(closing(sinks)), step, start.in_place)


def _repeat_unfinished_stop(training: Training, folder: RunFolder) -> None:
    """Repeat a `Run.stop` unless the run has ended at this step before. Otherwise a kill would undo it."""
    path, requests = folder.path / _STOPS, training.built.rank.requests
    ended_at = path.read_text().split() if path.exists() else []
    if requests.was_stopping and str(training.progress.step) not in ended_at:
        requests.ask(RunRequest.STOP)


def _start_deadline(
    process: RankProcess, option: int | str, storage: RunStorage, recovery: Recovery | None
) -> FirstStepDeadline:
    started, has_trained = process.started(), bool(recovery and recovery.step > 0)
    limit = TimeLimit(seconds_in(option, "time_limit"), started, process.joined, storage.seconds_to_finish)
    return FirstStepDeadline(limit, str(option), process.watchdog, started, process.joined, has_trained)


def _listen_for_stops(process: RankProcess, training: Training, time_limit: TimeLimit | None) -> None:
    stopper = training.built.rank.stopper
    stopper.time_limit = time_limit
    on_second_interrupt = signal.default_int_handler if process.embedded else signal.SIG_DFL
    stopper.listen(process.watchdog, process.cleanup, on_second_interrupt)


def _announce(training: Training, start: StartPoint, status: RunStatus) -> None:
    config, built, options = training.config, training.built, training.config.options
    devices = built.rank.group.all_gather(built.rank.device.name)
    if built.rank.group.rank:
        return
    if start.resumes:
        log.info(f"resuming at step {built.rank.progress.step} from {start.path}")
        banner.log_amendments(training.amendments, has_new=config.amends)
        if not config.amends:
            log_changes(start.options, config)
        if start.in_place and not options.mirror and (before := start.options.get("mirror")):
            log.info(f"this run was mirrored to {before}, and in this folder it no longer is")
    elif start.path:
        log.info(f"starting from {start.path}")
    banner.log_devices(
        config.named.name, devices, [built.rank.device.backend, options.parallel, options.precision]
    )
    banner.log_model(built.model)
    banner.log_data(built.inputs.streams, built.inputs.loaders.feed.loaders, status.metrics_urls)
    skipped, profiled = StepRanges.of(options.skip_steps), StepRanges.of(options.profile)
    banner.log_step_ranges(skipped, profiled, built.rank.progress.step, options.steps)


def _run_to_end(
    process: RankProcess,
    training: Training,
    tasks: PeriodicTasks,
    status: RunStatus,
    storage: RunStorage,
    advice_for: CommandAdvice,
    deadline: FirstStepDeadline | None,
) -> Ending:
    options, progress, first_step = training.config.options, training.progress, training.progress.step
    tasks.start(training.unrecorded)
    process.watchdog.limit_seconds = options.stall_seconds
    stopped = loop.train(training.steps, tasks)
    status.stopped_by = str(stopped) if stopped and not stopped.failed else None
    if deadline:
        deadline.disarm()
        if str(stopped) == TIME_LIMIT and not deadline.is_met:
            stopped = Stopped(deadline.explain())
    failure = stopped if stopped and stopped.failed else None
    if failure and not progress.step:  # a checkpoint would only keep the job from being corrected
        raise failure.__cause__ or StokerError(str(failure))
    try:
        if stopped:
            tasks.report()
            tasks.save()
        tasks.finish()
    except Exception as error:
        if failure:  # the first error is the cause, so it comes first
            raise StokerError(f"{failure}\nSaving then failed too: {explain(error)}") from None
        raise
    has_recovered = process.parent.restart is not None
    unmirrored = _wait_for_mirror(training, status, storage, stopped, has_recovered)
    where = f"at step {progress.step}; the checkpoint is in {options.out}"
    if failure:
        step = progress.step + 1
        loss_raised = failure.__cause__ and not isinstance(failure.__cause__, StokerError)
        advice = f". {advice_for.going_on((step, step))}" if loss_raised else ""
        advice += f"\n{unmirrored}" if unmirrored else ""
        raise StokerError(f"{failure}\nStopped {where}{advice}") from failure.__cause__
    if not (stopped or has_recovered) and 0 < first_step == progress.step:
        further = how_to_train_further(training.schedules)
        log.info(f"no step was left to train. For a new run give another --out. To train further, {further}")
    log.info(f"stopped by {stopped} {where}" if stopped else f"finished {where}")
    interrupt = signal.SIGINT if unmirrored and training.built.rank.stopper.interrupted else 0
    return Ending(not stopped, stopped.signal_number if stopped else interrupt, unmirrored)


def _wait_for_mirror(
    training: Training, status: RunStatus, storage: RunStorage, stopped: Stopped | None, has_recovered: bool
) -> str | None:
    """Writes the last status, and returns what the mirror lacks."""
    stopper, seconds = training.built.rank.stopper, training.config.options.mirror_wait_seconds
    if status.mirror:
        status.write()  # the launcher may kill this rank before the wait is over
    if stopper.time_limit:  # a recovery may have taken the time that was kept for the mirror
        seconds = min(seconds, max(stopper.time_limit.seconds_left, ONE_TRY_SECONDS * has_recovered))
    has_failed = stopped and stopped.failed  # torchrun should restart a failed run, whatever its mirror has
    unmirrored = storage.finish(seconds, retry=not has_failed, interrupted=lambda: stopper.interrupted)
    status.write("unmirrored" if unmirrored and not has_failed else "stopped" if stopped else "finished")
    return unmirrored
