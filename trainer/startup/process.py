"""Runs a command as one rank: joins the others, and turns any failure into one message and an exit status."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, time
from typing import TypeVar

from loader_workers.errors import StokerError, explain
from trainer.periodic.replicas import ReplicasDiffer
from trainer.ranks.failure import Cause, Failure
from trainer.ranks.group import Group, is_lost_contact
from trainer.ranks.parent_link import ParentLink
from trainer.ranks.peer_monitor import PeerMonitor
from trainer.ranks.rendezvous import RankInfo, Rendezvous
from trainer.ranks.time_limit import command_start
from trainer.ranks.training_thread import Interrupted
from trainer.ranks.watchdog import CLEAN_UP_SECONDS, STARTUP_SECONDS, Watchdog
from trainer.reporting.console import Console, discard_output_once_closed

log = logging.getLogger("stoker")

_AFTER_FAILURE_SECONDS = 2

Result = TypeVar("Result")


@dataclass(frozen=True)
class RankProcess:
    """What exists before a command starts."""

    group: Group
    watchdog: Watchdog
    console: Console
    outputs: ExitStack
    """Closed first when the command ends, with no deadline."""
    cleanup: ExitStack
    """Closed last, with a deadline. Nothing is lost if the deadline cuts it short."""
    parent: ParentLink
    started: Callable[[], float] = command_start
    """Gives the time from which `--time_limit` counts."""
    embedded: bool = False
    """The process is the user's own, and goes on after the command."""
    joined: float = field(default_factory=monotonic)
    """When all ranks had loaded torch and met."""

    @property
    def failure(self) -> Failure:
        return self.watchdog.failure

    @property
    def began(self) -> float:
        """`started`, on the clock of `time.time`."""
        return time() - (monotonic() - self.started())

    def run(self, command: Callable[["RankProcess"], Result]) -> Result:
        peers = PeerMonitor(self.group, self.watchdog.wake)
        self.watchdog.peers, self.failure.thread.group = (
            self.cleanup.enter_context(closing(peers)),
            self.group,
        )
        self.failure.hosts = self.group.all_gather(socket.gethostname())
        result = command(self)
        peers.finish_together()  # torchrun ends the other ranks as soon as one exits with an error status
        if self.parent.exists and isinstance(result, int):
            self.parent.cells.status = result  # the work is done, so a death from now on costs nothing
        return result


def run_as_rank(command: Callable[[RankProcess], int], parent: ParentLink | None = None) -> int:
    info, parent = RankInfo.from_environment(), parent or ParentLink()
    discard_output_once_closed()
    console, watchdog = Console(info.rank), None
    try:
        rendezvous = Rendezvous(info, STARTUP_SECONDS)
        watchdog = Watchdog(info, rendezvous, parent)
        failure = watchdog.failure
        failure.on_failure.append(partial(_record_errors, failure, console, parent))
        with ExitStack() as cleanup, ExitStack() as outputs:
            try:
                with failure.thread:
                    group = Group(info, rendezvous.store)
                    status = RankProcess(group, watchdog, console, outputs, cleanup, parent).run(command)
            except (Exception, Interrupted) as error:
                console.close_bar()
                if isinstance(error, ReplicasDiffer):
                    suspects = [*parent.notes().get("suspects", []), *error.ranks]
                    parent.note(reason=error.difference, differed=error.ranks, suspects=suspects)
                report_failure(error, info, failure)
                if info.size > 1:
                    _exit_soon(cleanup, 0 if failure.restarts else _AFTER_FAILURE_SECONDS)
                raise
            watchdog.close()
            outputs.close()
            _close_or_exit(cleanup, status)
            return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Exception, Interrupted) as error:
        if watchdog is None:
            log.error(f"error: {explain(error)}")
        return 1


def _record_errors(failure: Failure, console: Console, parent: ParentLink, errors: list[str]) -> None:
    if not failure.restarts:
        parent.note(error="\n".join(errors), is_logged=console.has_log)
        console.log_errors(errors)


def report_failure(error: BaseException, info: RankInfo, failure: Failure) -> bool:
    """Returns False if the watchdog has already ended the run."""
    is_bug, is_lost = not isinstance(error, StokerError | OSError), is_lost_contact(error)
    prefix = f"rank {info.rank}: " if info.size > 1 and is_bug else ""
    cause = Cause.REPLICAS_DIFFER if isinstance(error, ReplicasDiffer) else Cause.ERROR
    return failure.handle(prefix + explain(error), Cause.LOST_RANK if is_lost else cause, secondary=is_lost)


def _exit_soon(cleanup: ExitStack, seconds: float) -> None:
    """After a failure, cleaning up may hang on a GPU that waits for a dead rank. `outputs` get more time."""
    sys.stdout.flush()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(CLEAN_UP_SECONDS)
    cleanup.callback(threading.Timer(seconds, os._exit, [1]).start)


def _close_or_exit(cleanup: ExitStack, status: int) -> None:
    """NCCL's teardown can hang. The command's work is done by then, so the process keeps its status."""

    def give_up() -> None:
        try:
            log.warning(
                f"warning: closing the process group and the loaders took {CLEAN_UP_SECONDS} s; exiting"
            )
        finally:
            os._exit(status)

    deadline = threading.Timer(CLEAN_UP_SECONDS, give_up)
    deadline.start()
    try:
        cleanup.close()
    finally:
        deadline.cancel()
