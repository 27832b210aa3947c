"""Faults of ranks. The run recovers from some by itself, and after the others it is started again."""

import signal
import time
from pathlib import Path

from benchmarks.faults.disturbed_run import SAVE_EVERY, VALID_EVERY, DisturbedRun, Missed, pause_point
from benchmarks.faults.sandbox import PAGE_BYTES, fill
from tests.faults.injector import kill, saved_step, status_of
from tests.harness import wait_until
from trainer.storage.checkpoint import Checkpoint

MAX_RANKS = 4


def no_fault(run: DisturbedRun) -> None:
    run.release()


def rank_killed(run: DisturbedRun) -> None:
    with run.recovering():
        _signal_a_rank(run, signal.SIGKILL)


def rank_killed_during_a_recovery(run: DisturbedRun) -> None:
    """The second kill hits a survivor as it saves, or a new rank as it starts."""
    with run.recovering():
        _signal_a_rank(run, signal.SIGKILL)
        time.sleep(run.rng.uniform(0, 0.8) ** 2)
        kill(run.rank_process(run.rng.randrange(run.ranks)).pid)


def rank_killed_while_validating(run: DisturbedRun) -> None:
    step = run.step + VALID_EVERY - run.step % VALID_EVERY
    victim = run.catch(f"valid-{step}-rank-{run.rng.randrange(run.ranks)}", 60)
    with run.recovering():
        kill(victim)


def rank_frozen_until_replaced(run: DisturbedRun) -> None:
    with run.recovering():
        _signal_a_rank(run, signal.SIGSTOP)


def rank_frozen_then_woken(run: DisturbedRun) -> None:
    victim = _signal_a_rank(run, signal.SIGSTOP)
    time.sleep(run.rng.uniform(0, 0.5))
    kill(victim, signal.SIGCONT)


def bit_flipped(run: DisturbedRun) -> None:
    """A rank that differs twice ends the run, so each rank gets one flip in each start."""
    if run.ranks < 3 or not (innocent := sorted(set(range(run.ranks)) - run.flipped)):
        raise Missed
    rank, before = run.rng.choice(innocent), status_of(run.injector.out)["replica_differences"]
    run.injector.arm(point := f"flip-step-{run.step + 1}-rank-{rank}")
    run.release()
    run.wait(lambda: run.injector.holder(pause_point(run.target)))
    if run.injector.is_armed(point):  # the rank had no batch in that step
        run.injector.release(point)
        raise Missed
    run.flipped.add(rank)
    after = status_of(run.injector.out)["replica_differences"]
    assert after == before | {str(rank): before.get(str(rank), 0) + 1}, "the rank was not named"


def machine_lost(run: DisturbedRun) -> None:
    _lose_a_machine(run)
    run.restart()


def all_ranks_killed(run: DisturbedRun) -> None:
    run.release()
    for rank in range(run.ranks):
        run.trainer.kill(rank)
    run.restart()


def rank_0_killed_while_saving(run: DisturbedRun) -> None:
    _kill_while_saving(run, rank=0)


def other_rank_killed_while_saving(run: DisturbedRun) -> None:
    _kill_while_saving(run, run.rng.randrange(1, run.ranks))


def rank_sent_sigterm(run: DisturbedRun) -> None:
    run.stop()
    run.restart()


def stopped_and_resized(run: DisturbedRun) -> None:
    run.stop()
    _restart_resized(run)


def killed_and_resized(run: DisturbedRun) -> None:
    _lose_a_machine(run)
    _restart_resized(run)


def disk_full_during_a_save(run: DisturbedRun) -> None:
    """A few pages are left, so the save fails part of the way through."""
    _await_save(run)
    _fill_disk(run, run.rng.randrange(1, 4) * PAGE_BYTES, "checkpoints/step-")


def disk_full_during_a_log_write(run: DisturbedRun) -> None:
    """The log is padded with spaces to just before the end of a page, so its next line is cut short."""
    _await_save(run)
    with (run.injector.out / "metrics.jsonl").open("ab") as log:
        log.write(b" " * ((-log.tell() - run.rng.randrange(20)) % PAGE_BYTES))
    _fill_disk(run, 0, "metrics.jsonl")


def disk_still_full_at_the_restart(run: DisturbedRun) -> None:
    _await_save(run)
    _fill_disk(run, 0, "", starts=2)


def _signal_a_rank(run: DisturbedRun, number: int) -> int:
    victim = run.rank_process(run.rng.randrange(run.ranks)).pid
    run.release()
    kill(victim, number)
    return victim


def _lose_a_machine(run: DisturbedRun) -> None:
    """A rank dies with its parent. As torchrun would, this then tells the others to stop."""
    victim = run.rng.randrange(run.ranks)
    run.release()
    for rank in sorted(range(run.ranks), key=lambda rank: rank != victim):
        run.trainer.kill(rank, signal.SIGKILL if rank == victim else signal.SIGTERM)


def _kill_while_saving(run: DisturbedRun, rank: int) -> None:
    run.injector.arm(save := f"save-{run.step + SAVE_EVERY - run.step % SAVE_EVERY}-rank-{rank}")
    with run.recovering():
        run.release()
        run.injector.kill_at(save)
        run.fault_time = time.perf_counter()


def _restart_resized(run: DisturbedRun) -> None:
    run.ranks = run.rng.choice([ranks for ranks in range(1, MAX_RANKS + 1) if ranks != run.ranks])
    run.restart()


def _await_save(run: DisturbedRun) -> None:
    """A save that is still under way would prune an old checkpoint, and so free space."""
    if run.step < SAVE_EVERY:
        raise Missed
    out, due = run.injector.out, run.step - run.step % SAVE_EVERY
    run.wait(lambda: (out / "checkpoints/latest").exists() and saved_step(out) >= due)


def _fill_disk(run: DisturbedRun, spare_bytes: int, victim: str, starts: int = 1) -> None:
    """The run must exit with 1, name the file and the cause, and leave its newest checkpoint whole."""
    out, saved = run.injector.out, saved_step(run.injector.out)
    filler = Path(out.parent, "filler")

    def ended() -> bool:
        fill(filler, spare_bytes)
        return any(run.trainer.codes)

    for start in range(starts):
        if start:
            run.restart()
        run.injector.release(pause_point(run.target))  # a save fails in the background, maybe after it
        fill(filler, spare_bytes)
        run.injector.release(pause_point(run.step))
        if not start:
            run.fault_time = time.perf_counter()
        wait_until(ended, "the run to end on a full disk")
        result = run.trainer.finish()
        errors = [line for line in result.output.splitlines() if "No space left on device" in line]
        assert result.code == 1 and errors and "Traceback" not in result.output, "no plain ENOSPC error"
        assert Checkpoint.open(out / "checkpoints/latest").step == saved, "the newest checkpoint changed"
    filler.unlink()
    run.restart()
    if f"cannot write {out}/{victim}" not in errors[0]:
        raise Missed
