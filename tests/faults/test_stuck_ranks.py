"""What NCCL does to a run, acted out on CPUs: it waits for a dead rank for ever, and hangs as it closes."""

import os
import signal
import threading
import time
from dataclasses import replace
from datetime import timedelta

import pytest
import torch.distributed as dist

from loader_workers.client.socket_feed import SocketFeed
from tests.faults.injector import kill, saved_step
from tests.harness import Started, train
from tests.jobs import fragile
from trainer import main
from trainer.ranks import group
from trainer.ranks.group import NCCL_DEFAULTS
from trainer.ranks.rendezvous import RankInfo, Rendezvous
from trainer.ranks.watchdog import PeerMonitor
from trainer.startup import process


def stuck_in_a_kernel():
    def loss(model, batch):
        fragile.reach(f"kernel-{os.environ['RANK']}")
        threading.Event().wait()

    return replace(fragile.job(), loss=loss, data_options=None)


@pytest.mark.parametrize("victim", [0, 2])
def test_ranks_that_are_stuck_outside_gloo_end_when_a_peer_dies(injector, victim):
    points = [f"kernel-{rank}" for rank in range(3)]
    injector.arm(*points)
    run = injector.start(job=f"{__name__}:stuck_in_a_kernel", ranks=3)
    kill([injector.held(point) for point in points][victim])
    output = run.finish().output
    assert run.codes == [-signal.SIGKILL if rank == victim else 1 for rank in range(3)]
    assert output.count("error:") == 1 and f"error: lost contact with rank {victim}" in output
    injector.await_empty()


def cannot_clean_up(words):
    SocketFeed.close = lambda feed: threading.Event().wait()  # as unpinning memory would
    return main.main(words)


def test_a_rank_that_fails_does_not_wait_for_a_stuck_gpu_to_clean_up(tmp_path):
    words = [f"{fragile.__name__}:job", "--out", tmp_path]
    run = Started(f"{__name__}:cannot_clean_up", words, ranks=2, env={"FAULT_EXAMPLES": "raise:3"})
    assert "example 3 of train failed" in run.finish().output
    assert run.codes == [1, 1]  # and not SIGALRM, which would come much later


def outlives_the_timeout_of_collectives(words):
    info = RankInfo.from_environment()
    rendezvous = Rendezvous(info, 600)
    group.NO_TIMEOUT = timedelta(seconds=5)  # the ranks must still connect within it
    monitor = PeerMonitor(group.Group(info, rendezvous.store))
    time.sleep(6)
    rendezvous.store.set(f"lost/{info.rank}", str(monitor.lost_rank))
    assert [rendezvous.store.get(f"lost/{rank}") for rank in range(2)] == [b"None"] * 2


def test_watching_a_peer_never_times_out():
    assert Started(f"{__name__}:outlives_the_timeout_of_collectives", [], ranks=2).finish().code == 0


def hangs_as_it_closes(words):
    process.CLEAN_UP_SECONDS = 1
    dist.destroy_process_group = threading.Event().wait
    return main.main(words)


def test_a_teardown_that_hangs_keeps_the_checkpoint_and_the_exit_status(tmp_path):
    run = Started(f"{__name__}:hangs_as_it_closes", [f"{fragile.__name__}:job", "--out", tmp_path], ranks=2)
    assert "closing the process group and the loaders took 1 s" in run.finish(check=True).output
    assert saved_step(tmp_path) == 20


def after_a_failed_attempt(words):
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        store.set("exception_dump", "1")
    code = main.main(words)
    assert not store.check(["exception_dump"])
    return code


def test_an_earlier_attempts_request_for_a_dump_is_forgotten(tmp_path):
    words = [f"{fragile.__name__}:job", "--out", tmp_path, "--steps", 1]
    assert Started(f"{__name__}:after_a_failed_attempt", words, ranks=2).finish(check=True).code == 0


def printing_nccl_settings():
    def setup(run):
        print([os.environ.get(name) for name in NCCL_DEFAULTS])

    return replace(fragile.job(), setup=setup, valid=None, defaults={}, data_options=None)


@pytest.mark.parametrize(
    ("given", "seen"), [({}, ["250", "0"]), ({"TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}, [None, "1"])]
)
def test_nccl_waits_for_no_dump_unless_the_user_asks_for_one(tmp_path, given, seen):
    result = train(f"{__name__}:printing_nccl_settings", "--out", tmp_path, "--steps", 0, ranks=2, env=given)
    assert result.output.count(str(seen)) == 2
