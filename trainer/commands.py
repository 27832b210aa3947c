"""What a rank does from start to end: train a job, or evaluate a checkpoint."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from loader_workers.errors import StokerError, explain
from loader_workers.metrics import serve_metrics
from loader_workers.settings import Given, JobFunction
from trainer import loop
from trainer.assemble import make_run, make_trainable, saved_data, target_steps
from trainer.config import Config, configure, help_text, locations, refuse_changes
from trainer.console import Console
from trainer.duties import Duties, observers
from trainer.folder import Folder, to_json
from trainer.group import Group, RankLost
from trainer.judge import Judge
from trainer.metrics import DEFAULT_PORT, RankCollector
from trainer.origin import Origin, find_origin
from trainer.rendezvous import Rendezvous, Seat
from trainer.report import Reporter
from trainer.run import LiveRun
from trainer.shelf import Shelf, find_checkpoint
from trainer.sinks import Sinks
from trainer.supply import Supply
from trainer.trained import job_of
from trainer.watch import STARTUP_SECONDS, Watch

log = logging.getLogger("stoker")

_CLEAN_UP_SECONDS = 20


@dataclass(frozen=True)
class Rank:
    """What a command has to work with."""

    group: Group
    watch: Watch
    console: Console
    stack: ExitStack


def as_rank(command: Callable[[Rank], int]) -> int:
    """Run a command among the other ranks, and turn any failure into one message and a status."""
    seat = Seat.from_environment()
    console, watch = Console(seat.rank), None
    try:
        rendezvous = Rendezvous(seat, STARTUP_SECONDS)
        watch = Watch(seat, rendezvous)
        watch.on_failure.append(lambda messages: console.keep("\n".join(f"error: {one}" for one in messages)))
        with ExitStack() as stack:
            try:
                status = command(Rank(Group(seat, rendezvous.store), watch, console, stack))
            except Exception as error:
                console.close_bar()
                named = (
                    f"rank {seat.rank}: "
                    if seat.size > 1 and not isinstance(error, StokerError | OSError)
                    else ""
                )
                watch.fail(named + explain(error), own=not isinstance(error, RankLost))
                if seat.size > 1:  # cleaning up may wait for a GPU that waits for a dead rank
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(_CLEAN_UP_SECONDS)
                raise
            watch.close()
            return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if watch is None:
            log.error(f"error: {explain(error)}")
        return 1


def train(rank: Rank, given: Given) -> int:
    group, first = rank.group, rank.group.rank == 0
    function = JobFunction(given.job_name("lm"))
    if given.wants_help:
        log.info(help_text(function))
        return 0
    out, resume, init = locations(given, function)
    folder, shelf = (Folder(out), Shelf(out / "checkpoints")) if first else (None, None)
    origin = Origin()
    if folder and shelf:
        rank.console.folder = rank.stack.enter_context(closing(folder))
        rank.watch.on_failure.append(lambda _: shelf.wait())
        origin = find_origin(folder, shelf, resume, init)
    origin = origin.shared(group)
    config = _configure(given, function, origin, out, group.size)
    origin = origin.with_state(group)
    if folder:
        folder.lock()
    supply = Supply(rank.stack, config, group)
    supply.on_wait.append(rank.watch.starving)
    supply.start(origin.state["streams"] if origin.resumes else {}, origin.state.get("learned"), folder)
    data = saved_data(origin.state) if origin.resumes else supply.data
    run = make_run(rank.stack, config, origin, supply, data, group, rank.watch)
    target = target_steps(config, supply)
    make_trainable(run, origin, target)
    judge = Judge(config.options.valid)
    reporter = Reporter(run, judge, rank.console, folder, shelf, target)
    duties = Duties(run, judge, reporter, shelf, origin.lineage)
    if origin.resumes:
        judge.load_state_dict(origin.state["judge"])
        duties.resumed(origin.state["done"], origin.in_place)
    collector = RankCollector(run, reporter, shelf)
    reporter.urls = group.gather(
        serve_metrics(collector, config.options.metrics, DEFAULT_PORT, group.seat.local_rank, reporter.status)
    )
    if folder and shelf:
        shelf.continue_from(
            origin.checkpoint if origin.resumes else None, judge.best[1] if judge.best else None
        )
        _open_records(rank, folder, run, reporter, origin)
    del origin  # its copy of the optimizers' state
    return _train(rank, run, duties, reporter, shelf)


def evaluate(rank: Rank, path: Path, given: Given, job: str | None) -> int:
    """Print a checkpoint's validation and test results as JSON."""
    rank.console.answers_on_stdout = True
    origin = Origin.of(find_checkpoint(path, best=True), False) if rank.group.rank == 0 else Origin()
    origin = origin.shared(rank.group)
    config = configure(given, job_of(origin.options, job), origin.options, rank.group.size)
    origin = origin.with_state(rank.group)
    wanted = {name: one for name, one in observers(config.job).items() if name in ("valid", "test")}
    if not wanted:
        raise StokerError(f"the job {config.named.name} has no validation or test data to evaluate on")
    # The weights are the averaged ones already, and the training data need not exist any more.
    options = replace(config.options, average=type(config.options.average)())
    config = Config(replace(config.named, job=replace(config.job, lanes=False)), options, config.hooks)
    supply = Supply(rank.stack, config, rank.group, only=config.job.all_streams().keys() - {"train"})
    supply.on_wait.append(rank.watch.starving)
    supply.start({}, origin.state["learned"], None)
    run = make_run(rank.stack, config, origin, supply, saved_data(origin.state), rank.group, rank.watch)
    run.restore_for_evaluation(origin.state)
    results = {
        f"{name}/{key}": value
        for name, one in wanted.items()
        for key, value in run.observe(name, one).items()
    }
    if rank.group.rank == 0:
        print(to_json({"step": run.step, **results}), flush=True)
    return 0


def _configure(given: Given, function: JobFunction, origin: Origin, out: Path, ranks: int) -> Config:
    saved = dict(origin.options) if origin.options.get("name") == function.name else {}
    if not origin.resumes:  # `--init` takes the shape of the model, and nothing of the training
        saved = {key: value for key, value in saved.items() if key.startswith("job.")}
    config = configure(given, function, saved, ranks)
    if origin.resumes:
        refuse_changes(config, origin.options, origin.path)
    return replace(config, options=replace(config.options, out=out))


def _open_records(rank: Rank, folder: Folder, run: LiveRun, reporter: Reporter, origin: Origin) -> None:
    values, report = run.config.values(), run.config.options.report
    folder.write_config(values)
    folder.rewind(run.step if origin.in_place else None)
    sinks = Sinks(
        folder.path,
        run.step,
        tensorboard=report.tensorboard,
        wandb=report.wandb,
        config=values,
        warn=log.warning,
    )
    reporter.sinks = rank.stack.enter_context(closing(sinks))
    rank.watch.on_failure.append(lambda _: reporter.write_status("failed"))
    if origin.path:
        log.info(
            f"resuming at step {run.step} from {origin.path}"
            if origin.resumes
            else f"starting from {origin.path}"
        )


def _train(rank: Rank, run: LiveRun, duties: Duties, reporter: Reporter, shelf: Shelf | None) -> int:
    run.stop.listen(rank.watch)
    devices = rank.group.gather(run.rig.device.name)
    if "CPU" in devices and len(set(devices)) > 1:  # they would take different collectives
        raise StokerError(
            f"rank {devices.index('CPU')} has no GPU, but others do; fix its host, or use --device cpu"
        )
    reporter.introduce(devices)
    rank.watch.limit_seconds = run.config.options.stall_timeout_seconds
    stopped = loop.train(run, duties)
    run.rig.clock.enter("save")
    if shelf:
        shelf.wait()
    reporter.conclude("stopped" if stopped else "finished")
    where = f"at step {run.step}; the checkpoint is in {run.config.options.out}"
    if stopped and not stopped.signal_number:
        raise StokerError(f"{stopped}. Stopped {where}")
    log.info(f"stopped by {stopped} {where}" if stopped else f"finished {where}")
    rank.group.largest(0)()  # torchrun ends the other ranks as soon as one exits with a status
    return 128 + stopped.signal_number if stopped else 0
