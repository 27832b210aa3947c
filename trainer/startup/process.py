"""Runs a command as one rank: joins the others, and turns any failure into one message and an exit status."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from loader_workers.errors import StokerError, explain
from trainer.ranks.group import Group, RankLost
from trainer.ranks.rendezvous import RankInfo, Rendezvous
from trainer.ranks.watchdog import STARTUP_SECONDS, Watchdog
from trainer.reporting.console import Console

log = logging.getLogger("stoker")

_CLEAN_UP_SECONDS = 20


@dataclass(frozen=True)
class RankProcess:
    """What exists before a command starts."""

    group: Group
    watchdog: Watchdog
    console: Console
    cleanup: ExitStack
    """Closed when the command ends."""


def run_as_rank(command: Callable[[RankProcess], int]) -> int:
    info = RankInfo.from_environment()
    console, watchdog = Console(info.rank), None
    try:
        rendezvous = Rendezvous(info, STARTUP_SECONDS)
        watchdog = Watchdog(info, rendezvous)
        watchdog.on_failure.append(
            lambda messages: console.write_to_log("\n".join(f"error: {one}" for one in messages))
        )
        with ExitStack() as cleanup:
            try:
                status = command(RankProcess(Group(info, rendezvous.store), watchdog, console, cleanup))
            except Exception as error:
                console.close_bar()
                is_bug = not isinstance(error, StokerError | OSError)
                prefix = f"rank {info.rank}: " if info.size > 1 and is_bug else ""
                watchdog.fail(prefix + explain(error), secondary=isinstance(error, RankLost))
                if info.size > 1:  # cleaning up may wait for a GPU that waits for a dead rank
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(_CLEAN_UP_SECONDS)
                raise
            watchdog.close()
            return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if watchdog is None:
            log.error(f"error: {explain(error)}")
        return 1
