"""Runs a command as one rank inside the user's process, without ending that process or changing it."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from time import monotonic

import torch
import torch.distributed as dist

from loader_workers import StokerError
from loader_workers.credentials import hide
from loader_workers.randomness.global_rng import undisturbed
from trainer.ranks.failure import Cause
from trainer.ranks.group import Group, is_lost_contact
from trainer.ranks.kernels import kernel_settings_restored
from trainer.ranks.parent_link import ParentLink
from trainer.ranks.rendezvous import RankInfo, Rendezvous
from trainer.ranks.stop import STOP_SIGNALS
from trainer.ranks.training_thread import INTERRUPT, in_main_thread
from trainer.ranks.watchdog import CLEAN_UP_SECONDS, STARTUP_SECONDS, Watchdog
from trainer.reporting.console import Console
from trainer.startup.process import RankProcess, Result, report_failure

_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, INTERRUPT)
_running = threading.Lock()


def run_embedded(command: Callable[[RankProcess], Result]) -> Result:
    started, info = monotonic(), RankInfo.from_environment()
    if not _running.acquire(blocking=False):
        raise StokerError(
            "`fit` is already running in this process, and two would share their random numbers"
        )
    with ExitStack() as settings:
        settings.callback(_running.release)
        settings.enter_context(global_settings_restored())
        settings.callback((console := Console(info.rank)).uninstall)
        rendezvous, no_parent = Rendezvous(info, STARTUP_SECONDS), ParentLink()
        watchdog = settings.enter_context(closing(Watchdog(info, rendezvous, no_parent, embedded=True)))
        failure = watchdog.failure
        failure.on_failure.append(console.log_errors)
        with ExitStack() as cleanup, ExitStack() as outputs:
            try:
                with failure.thread:
                    group = Group(info, rendezvous.store)
                    result = RankProcess(
                        group, watchdog, console, outputs, cleanup, no_parent, lambda: started, True
                    ).run(command)
            except BaseException as error:
                is_first = report_failure(error, info, failure)
                failure.thread.stop(CLEAN_UP_SECONDS)  # which fails the other ranks' collectives
                is_own = failure.cause is Cause.ERROR and not is_lost_contact(error)
                if is_first and is_own and not _quotes_a_secret(error):
                    raise
                raise StokerError("\n".join(failure.messages or [str(error)])) from None
            watchdog.close()
            return result


def _quotes_a_secret(error: BaseException) -> bool:
    """Python would print the error and its causes, and so the secret, to a scheduler's log."""
    messages = "".join(traceback.format_exception(error, limit=0))
    return hide(messages) != messages


@contextmanager
def global_settings_restored() -> Iterator[None]:
    with ExitStack() as stack:
        for number in _SIGNALS if in_main_thread() else ():
            stack.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
        # A failed run leaves its process group, which would block the next run's.
        if not dist.is_initialized():
            stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        if torch.cuda.is_initialized():
            stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        stack.enter_context(undisturbed())
        stack.enter_context(kernel_settings_restored())
        stack.enter_context(torch.enable_grad())
        yield
