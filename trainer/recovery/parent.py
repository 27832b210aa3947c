"""The process that torchrun starts. It has imported torch, never touches CUDA, and forks the rank.

So a new rank is ready in a moment, and torchrun sees a failure only when the run is over.
"""

import faulthandler
import fcntl
import gc
import os
import select
import signal
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import Any, NoReturn

import torch.distributed as dist

from loader_workers.server import processes
from trainer.ranks.parent_link import NONE, ParentLink, Restart
from trainer.ranks.rendezvous import RankInfo
from trainer.ranks.stop import STOP_SIGNALS
from trainer.recovery.frozen import SILENT_SECONDS, frozen_warning
from trainer.recovery.restart import MAX_FRUITLESS
from trainer.storage.records import LOG, amend_status, dated, read_status

REPLACE_STOPPED_SECONDS = 30.0
_ORPHAN_SECONDS = 30.0  # as long as torchrun would have let the rank save
_TICK_SECONDS = 0.25
_STOPS = (*STOP_SIGNALS, signal.SIGQUIT)
_FORWARDED = (*_STOPS, signal.SIGUSR1, signal.SIGUSR2)


class Parent:
    """The rank leads a process group of its own, so that it gets each of torchrun's signals only once."""

    def __init__(self, info: RankInfo) -> None:
        self._info, self._link = info, ParentLink(exists=True)
        self._cells, self._name = self._link.cells, f"rank {info.rank} on {socket.gethostname()}"
        self._launcher, self._rank, self._stop_signal = os.getppid(), 0, 0
        self._furthest_step, self._furthest_start, self._fruitless = NONE, NONE, 0
        self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._lifeline = -1, -1
        self._handlers: dict[int, Any] = {}

    def fork_rank(self) -> ParentLink:
        """Returns in each new rank. The parent exits with its last rank's status."""
        _take_over_store(self._info)
        self._listen()
        processes.wake_when_parent_dies()
        gc.freeze()  # or each rank's collector would visit, and so copy, all of torch's objects
        while self._fork():
            self._restart_or_exit(*self._wait_for_rank())
        return self._link

    def _listen(self) -> None:
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        for number in (*_FORWARDED, signal.SIGCHLD, signal.SIGCONT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._handlers[number] = signal.signal(number, self._forward)

    def _forward(self, number: int, frame: FrameType | None) -> None:
        if number in _STOPS:
            self._stop_signal, self._cells.is_stopping = number, True
        if self._rank and number in _FORWARDED:
            with suppress(ProcessLookupError):  # only a stop is meant for the job's own children too
                (os.killpg if number in _STOPS else os.kill)(self._rank, number)

    def _fork(self) -> bool:
        """Returns False in the new rank."""
        parent, cells = os.getpid(), self._cells
        processes.flush_output()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)
        if cells.is_stopping:
            self._exit(128 + self._stop_signal)
        cells.first_step, cells.status, cells.wants_restart = NONE, NONE, False
        self._lifeline = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of OpenBLAS's threads, which handle a fork
            self._rank = os.fork()
        with suppress(OSError):  # both sides do this, since either may run first
            os.setpgid(self._rank, self._rank)
        if not self._rank:
            processes.die_with_parent(parent)
            processes.set_name("stoker-rank")
            faulthandler.enable(2, all_threads=False)  # so that a crash names its line
            _end_group_when_closed(self._lifeline[0])
            signal.set_wakeup_fd(-1)
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            for end in self._wakeup:
                os.close(end)
        os.close(self._lifeline[0 if self._rank else 1])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return bool(self._rank)

    def _wait_for_rank(self) -> tuple[int, float]:
        """The rank's wait status, and for how many seconds it had been stopped when it ended.

        A rank that a debugger holds does not count as stopped, since only the debugger is told of that stop.
        """
        is_stopped, is_named, stopped_seconds, orphaned_seconds = False, False, 0.0, 0.0
        while True:
            changed, status = os.waitpid(self._rank, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if changed and not (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                return status, stopped_seconds
            is_stopped = os.WIFSTOPPED(status) if changed else is_stopped
            seconds = self._pause()
            stopped_seconds = stopped_seconds + seconds if is_stopped else 0.0
            if is_named != (stopped_seconds > SILENT_SECONDS):
                self._name_frozen(is_named := not is_named)
            if os.getppid() != self._launcher:
                if not self._cells.is_orphaned:
                    self._cells.is_orphaned = True
                    self._forward(signal.SIGTERM, None)
                has_nothing_to_save = is_stopped or self._cells.first_step == NONE
                orphaned_seconds += _ORPHAN_SECONDS if has_nothing_to_save else seconds
            if stopped_seconds > REPLACE_STOPPED_SECONDS or orphaned_seconds >= _ORPHAN_SECONDS:
                processes.kill_group(self._rank)

    def _pause(self) -> float:
        """Returns the seconds that have passed. A longer gap than a tick means a suspended run."""
        start = monotonic()
        if select.select(self._wakeup[:1], [], [], _TICK_SECONDS)[0]:
            os.read(self._wakeup[0], 4096)
        return min(monotonic() - start, 2 * _TICK_SECONDS)

    def _restart_or_exit(self, status: int, stopped_seconds: float) -> None:
        cells, code, rank, self._rank = self._cells, os.waitstatus_to_exitcode(status), self._rank, 0
        os.close(self._lifeline[1])
        if code:
            processes.kill_group(rank)  # whatever the job has started
        if cells.status != NONE:
            self._exit(code if code >= 0 else cells.status)
        if cells.is_stopping or -code in _STOPS:
            self._exit(code if code > 0 else 128 - code)
        cause = (
            f"it was stopped for {REPLACE_STOPPED_SECONDS:g} s"
            if stopped_seconds > REPLACE_STOPPED_SECONDS
            else processes.cause_of_death(status)
        )
        reason = "" if cells.wants_restart else f"{self._name} was lost: {cause}"
        self._count_attempt()
        # New ranks give up together, one attempt sooner. This is for ranks that die before they meet.
        if self._fruitless > MAX_FRUITLESS:
            self._link.note(error=(error := reason or "the ranks keep dying as they start"), is_logged=False)
            _say(f"error: {error}")
            self._exit(1)
        if reason:
            _say(f"warning: {reason}")
        earlier = self._link.restart
        since = earlier.time if earlier and cells.first_step == NONE else monotonic() - stopped_seconds
        self._link.restart = Restart(reason, since, self._fruitless)
        self._write_for_rank_0(None, state="recovering", frozen=[])

    def _count_attempt(self) -> None:
        """An attempt has borne fruit if it took a new step, or took steps from a newer checkpoint."""
        start, step = self._cells.first_step, self._cells.step
        self._fruitless += 1
        if NONE < start < step and (step > self._furthest_step or start > self._furthest_start):
            self._furthest_step, self._furthest_start = (
                max(step, self._furthest_step),
                max(start, self._furthest_start),
            )
            self._fruitless = 0

    def _name_frozen(self, is_frozen: bool) -> None:
        """The other ranks name a frozen rank, but only rank 0 writes to the run's folder."""
        if not is_frozen:
            return self._write_for_rank_0(None, frozen=[])
        warning, frozen = frozen_warning(self._name), [{"rank": 0, "host": socket.gethostname()}]
        self._write_for_rank_0(warning, frozen=frozen, diagnosis=None)
        if self._info.size == 1:
            _say(warning)

    def _write_for_rank_0(self, line: str | None, **status: Any) -> None:
        if folder := self._link.notes().get("folder"):
            with suppress(OSError):
                amend_status(Path(folder), **status)
                if line:
                    with Path(folder, LOG).open("a", encoding="utf-8", errors="backslashreplace") as log:
                        log.write(dated(line) + "\n")

    def _exit(self, status: int) -> NoReturn:
        notes = self._link.notes()
        with suppress(OSError):
            if "folder" in notes and read_status(Path(notes["folder"])).get("state") == "recovering":
                if self._stop_signal:  # which makes the ranks that are still starting fail
                    self._write_for_rank_0(
                        None, state="stopped", stopped_by=signal.Signals(self._stop_signal).name
                    )
                else:
                    error = notes.get("error") or "the run was ended while it was recovering"
                    line = None if notes.get("is_logged") else f"error: {error}"
                    self._write_for_rank_0(line, state="failed", error=error)
        processes.flush_output()
        os._exit(status)  # the rank has run the `atexit` handlers


def _end_group_when_closed(pipe: int) -> None:
    """Have Linux kill this process group if the parent is killed, as torchrun would kill the parent's."""
    with suppress(OSError):  # not every sandbox can
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _take_over_store(info: RankInfo) -> None:
    """Where torchrun leaves its store to rank 0, a process of its own has it, which outlives that rank."""
    if info.size == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return
    os.environ["TORCHELASTIC_USE_AGENT_STORE"], parent = "True", os.getpid()

    def serve() -> None:
        processes.die_with_parent(parent)
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        _store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False)
        signal.pause()  # for ever, since every signal is blocked

    if info.rank == 0:
        processes.fork("stoker-store", serve)


def _say(line: str) -> None:
    with suppress(OSError):  # a closed pipe must not end the run
        print(line, file=sys.stderr, flush=True)
