"""Runs a command as one rank: joins the others, and turns any failure into one message and an exit status."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from loader_workers.errors import StokerError, explain
from trainer.ranks.group import Group, RankLost
from trainer.ranks.rendezvous import RankInfo, Rendezvous
from trainer.ranks.time_limit import command_start
from trainer.ranks.watchdog import STARTUP_SECONDS, PeerMonitor, Watchdog
from trainer.reporting.console import Console, discard_output_once_closed

log = logging.getLogger("stoker")

CLEAN_UP_SECONDS = 20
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
    started: Callable[[], float] = command_start
    """Gives the time from which `--time_limit` counts."""
    embedded: bool = False
    """The process is the user's own, and goes on after the command."""
    joined: float = field(default_factory=monotonic)
    """When all ranks had loaded torch and met."""

    def run(self, command: Callable[["RankProcess"], Result]) -> Result:
        peers = self.watchdog.peers = self.cleanup.enter_context(closing(PeerMonitor(self.group)))
        result = command(self)
        peers.finish_together()  # torchrun ends the other ranks as soon as one exits with an error status
        return result


def run_as_rank(command: Callable[[RankProcess], int]) -> int:
    info = RankInfo.from_environment()
    discard_output_once_closed()
    console, watchdog = Console(info.rank), None
    try:
        rendezvous = Rendezvous(info, STARTUP_SECONDS)
        watchdog = Watchdog(info, rendezvous)
        watchdog.on_failure.append(console.write_errors_to_log)
        with ExitStack() as cleanup, ExitStack() as outputs:
            try:
                group = Group(info, rendezvous.store)
                status = RankProcess(group, watchdog, console, outputs, cleanup).run(command)
            except Exception as error:
                console.close_bar()
                report_failure(error, info, watchdog)
                if info.size > 1:
                    _exit_soon(cleanup)
                raise
            watchdog.close()
            outputs.close()
            _close_or_exit(cleanup, status)
            return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if watchdog is None:
            log.error(f"error: {explain(error)}")
        return 1


def report_failure(error: BaseException, info: RankInfo, watchdog: Watchdog) -> bool:
    """Returns False if the watchdog has already ended the run."""
    is_bug = not isinstance(error, StokerError | OSError)
    prefix = f"rank {info.rank}: " if info.size > 1 and is_bug else ""
    return watchdog.fail(prefix + explain(error), secondary=isinstance(error, RankLost))


def _exit_soon(cleanup: ExitStack) -> None:
    """After a failure, cleaning up may hang on a GPU that waits for a dead rank. `outputs` get more time."""
    sys.stdout.flush()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(CLEAN_UP_SECONDS)
    cleanup.callback(threading.Timer(_AFTER_FAILURE_SECONDS, os._exit, [1]).start)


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
