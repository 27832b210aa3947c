"""Runs a command as one rank inside the user's process, without ending that process or changing it."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from time import monotonic
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from loader_workers import StokerError
from loader_workers.credentials import hide
from loader_workers.randomness.global_rng import undisturbed
from trainer.compat.distributed import abort_process_groups
from trainer.ranks.group import Group, RankLost
from trainer.ranks.kernels import kernel_settings_restored
from trainer.ranks.rendezvous import RankInfo, Rendezvous
from trainer.ranks.stop import STOP_SIGNALS
from trainer.ranks.watchdog import STARTUP_SECONDS, Watchdog
from trainer.reporting.console import Console
from trainer.startup.process import CLEAN_UP_SECONDS, RankProcess, Result, report_failure

_INTERRUPT = signal.SIGRTMAX - 1
"""The watchdog's thread sends this signal to wake the main thread, even from a sleep or a lock."""
_running = threading.Lock()


class _Interrupted(BaseException):
    """The watchdog has ended the run. A job's `except Exception` must not catch that."""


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
        rendezvous, interrupter = Rendezvous(info, STARTUP_SECONDS), _Interrupter(info)
        watchdog = settings.enter_context(closing(Watchdog(info, rendezvous, interrupter.interrupt)))
        watchdog.on_failure.append(console.write_errors_to_log)
        with ExitStack() as cleanup, ExitStack() as outputs:
            try:
                with interrupter:
                    group = interrupter.group = Group(info, rendezvous.store)
                    result = RankProcess(
                        group, watchdog, console, outputs, cleanup, lambda: started, True
                    ).run(command)
            except BaseException as error:
                is_first = report_failure(error, info, watchdog)
                interrupter.disconnect()
                if is_first and not isinstance(error, RankLost) and not _quotes_a_secret(error):
                    raise
                raise StokerError("\n".join(watchdog.messages or [str(error)])) from None
            watchdog.close()
            return result


def _quotes_a_secret(error: BaseException) -> bool:
    """Python would print the error and its causes, and so the secret, to a scheduler's log."""
    messages = "".join(traceback.format_exception(error, limit=0))
    return hide(messages) != messages


class _Interrupter:
    """Makes the training thread raise, when another rank has failed or the run has stalled."""

    def __init__(self, info: RankInfo) -> None:
        self.group: Group | None = None
        self._alone, self._in_main_thread = info.size == 1, _in_main_thread()
        self._left = threading.Event()
        self._disconnecting = threading.Lock()

    def __enter__(self) -> None:
        if self._in_main_thread:
            signal.signal(_INTERRUPT, self._raise)

    def __exit__(self, *_: Any) -> None:
        self._left.set()

    def interrupt(self) -> None:
        """The watchdog's thread calls this."""
        self.disconnect()
        if self._in_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
        if not self._alone and not self._left.wait(CLEAN_UP_SECONDS):
            print(
                "error: the run has failed, and this rank cannot be interrupted", file=sys.stderr, flush=True
            )
            os._exit(1)  # or its launcher would wait for ever

    def disconnect(self) -> None:
        """Make the collectives fail, since a thread that is inside a collective runs no signal handler."""
        with self._disconnecting:
            if self.group and not self._alone:
                self.group.disconnect()
                abort_process_groups()

    def _raise(self, number: int, frame: FrameType | None) -> None:
        if not self._left.is_set():
            raise _Interrupted


@contextmanager
def global_settings_restored() -> Iterator[None]:
    with ExitStack() as stack:
        for number in (*STOP_SIGNALS, _INTERRUPT) if _in_main_thread() else ():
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


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
