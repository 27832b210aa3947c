"""The diagnosis, on times that a small model of the queue works out. No clock is read."""

import heapq
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.reporting.diagnosis import CAUSES, Usage, diagnose


def simulate(step, build, loaders=1, permits=8, messages=0.0, latency=0.0, steps=2000):
    """One rank. Its batches pass a loader host's line, a loader, and a link that carries one at a time."""
    free, link = [0.0] * loaders, 0.0
    now = blocked = queued = trips = 0.0

    def release():
        nonlocal link
        start = max(now + 1e-5, heapq.heappop(free))
        heapq.heappush(free, start + build)
        link = max(link, start + build) + messages
        return now, start, link + latency

    asked = [release() for _ in range(permits)]
    for _ in range(steps):
        sent, start, arrived = asked.pop(0)
        wait = max(0.0, arrived - now)
        read = arrived if wait else now - (now - arrived) // step * step  # only between steps
        blocked, queued, trips = blocked + wait, queued + start - sent, trips + read - sent
        now += wait
        asked.append(release())
        now += step
    return Usage(
        rank=0,
        steps=steps,
        seconds=now,
        data_seconds=blocked,
        blocked_seconds=blocked,
        compute_seconds=steps * step,
        peer_seconds=0.0,
        batches=steps,
        build_seconds=steps * build,
        queued_seconds=queued,
        trip_seconds=trips,
        received_bytes=steps * 1_000_000,
        queue_size=permits,
        loaders=loaders,
    )


FED = replace(simulate(step=0.1, build=0.01), seconds=200.0, data_seconds=0.0, blocked_seconds=0.0)


def spending(rank, compute, peer, data=0.0, **more):
    """A rank that spends these shares of its time."""
    times = {"compute_seconds": compute, "peer_seconds": peer, "data_seconds": data, "blocked_seconds": data}
    return replace(FED, rank=rank, **{name: share * FED.seconds for name, share in times.items()} | more)


def test_too_few_loaders_are_counted():
    found = diagnose([simulate(step=0.059, build=0.8, loaders=8, permits=32)])
    assert (found.cause, found.more_loaders) == ("loaders", 8)  # 13.6 would just keep up
    assert found.message == "ranks wait for data 41% of the time; about 8 more loaders would end that"


@given(st.integers(1, 16), st.floats(1.1, 3.4))
def test_following_the_advice_on_loaders_ends_the_wait_without_waste(loaders, shortfall):
    build = 0.01 * loaders * shortfall
    found = diagnose([simulate(0.01, build, loaders, permits=2 * loaders + 2)])
    assert found.cause == "loaders"
    enough = loaders + found.more_loaders
    assert diagnose([simulate(0.01, build, enough, permits=2 * enough + 2, steps=4000)]).cause == "compute"
    assert enough <= 1.2 * loaders * shortfall + 1


def test_too_few_permits_get_a_size_that_is_enough():
    found = diagnose([simulate(step=0.01, build=0.06, loaders=8, permits=2)])
    assert found.cause == "permits"
    assert found.message.endswith("idle 75% of theirs; raise --queue.size from 2 to about 8")
    assert diagnose([simulate(step=0.01, build=0.06, loaders=8, permits=8)]).cause == "compute"


def test_a_full_link_is_given_the_rate_that_it_needs():
    found = diagnose([simulate(step=0.01, build=0.005, loaders=2, messages=0.04)])
    assert found.cause == "network"
    assert "at 25.0 MB/s in all; the link would have to carry 100.0 MB/s" in found.message


def test_a_long_link_is_the_network_too():
    assert diagnose([simulate(step=0.01, build=0.005, loaders=2, latency=0.2)]).cause == "network"


def test_local_loaders_are_never_a_slow_network():
    local = replace(simulate(step=0.01, build=0.005, loaders=2, latency=0.2), queued_seconds=0.0)
    assert diagnose([local]).cause == "permits"


def test_a_fleet_that_other_runs_keep_busy_has_too_few_loaders():
    shared = replace(simulate(step=0.01, build=0.04, loaders=2), loaders=20)
    assert (diagnose([shared]).cause, diagnose([shared]).more_loaders) == ("loaders", 3)


def test_a_rank_that_builds_its_own_batches_is_told_how_many_loaders_to_start():
    found = diagnose([spending(0, compute=0.25, peer=0, data=0.75, build_seconds=150.0, loaders=0)])
    assert (found.cause, found.more_loaders) == ("loaders", 4)


@pytest.mark.parametrize("queued_seconds", [0.0, 900.0], ids=["local", "hosts"])
def test_ranks_that_wait_for_a_hungry_one_need_their_share_of_new_loaders_too(queued_seconds):
    shared = {"build_seconds": 200.0, "queued_seconds": queued_seconds}
    found = diagnose([spending(0, 0.4, 0, data=0.6, **shared), spending(1, 0.4, 0.6, **shared)])
    assert found.message == "ranks wait for data 60% of the time; about 4 more loaders would end that"


def test_one_hungry_host_is_named_and_not_averaged_away():
    hungry = spending(5, compute=0.7, peer=0, data=0.3, build_seconds=200.0, queued_seconds=0.0)
    found = diagnose([*(spending(rank, compute=0.7, peer=0.3) for rank in range(5)), hungry])
    assert found.message == "rank 5 waits for data 30% of the time; 1 more loader would end that"


@pytest.mark.parametrize(("batches", "advice"), [(2000, "check its device"), (4000, "a multiple of 3")])
def test_a_straggler_is_named(batches, advice):
    found = diagnose([spending(0, 0.6, 0.4), spending(1, 0.6, 0.4), spending(2, 0.98, 0.02, batches=batches)])
    assert found.cause == "straggler"
    assert "wait for rank 2 38% of the time" in found.message
    assert advice in found.message


def test_slow_reduction_is_the_network():
    found = diagnose([spending(0, 0.4, 0.6), spending(1, 0.4, 0.6)])
    assert (found.cause, found.message[:27]) == ("network", "ranks spend 60% of the time")


@pytest.mark.parametrize(
    "usage",
    [
        spending(0, compute=0.9, peer=0.08, data=0.02),
        spending(0, compute=0.5, peer=0, data=0.5, blocked_seconds=0.0),  # unpacking, with a full queue
        spending(0, compute=1, peer=0, blocked_seconds=180.0),  # the host waits while the GPU works
    ],
)
def test_a_fed_run_is_compute_bound(usage):
    assert diagnose([usage, replace(usage, rank=1)]).cause == "compute"


def test_a_gpu_that_waits_for_launches_is_host_bound_unless_data_is_late():
    busy, idle = spending(0, 0.95, 0.05, host_bound=0.1), spending(1, 0.95, 0.05, host_bound=0.75)
    assert diagnose([busy, replace(busy, rank=1)]).cause == "compute"
    found = diagnose([busy, idle])
    assert found.cause == "host" and "rank 1's GPU" in found.message and "75%" in found.message
    assert "--batch.size" in found.message and "--compile" in found.message
    assert "--cuda_graphs" not in found.message
    assert "use --cuda_graphs true" in diagnose([busy, replace(idle, could_use_graphs=True)]).message
    assert diagnose([replace(simulate(step=0.059, build=0.8, loaders=8), host_bound=1)]).cause == "loaders"


SECONDS = st.sampled_from([0.0, 1e-6, 0.5, 3.0, 1e6])
COUNTS = st.sampled_from([0, 1, 1000])
TIMES = ("data", "blocked", "compute", "peer", "build", "queued", "trip")
USAGES = st.builds(
    Usage,
    seconds=st.just(0),
    **{f"{name}_seconds": SECONDS for name in TIMES},
    **dict.fromkeys(("rank", "steps", "batches", "received_bytes", "queue_size", "loaders"), COUNTS),
).map(lambda one: replace(one, seconds=one.data_seconds + one.compute_seconds + one.peer_seconds))


@given(st.lists(USAGES, max_size=4))
def test_no_times_can_make_it_end_a_run(usages):
    found = diagnose(usages)
    assert found.cause in CAUSES
    assert (found.more_loaders > 0) == (found.cause == "loaders")


def test_more_loaders_are_not_advised_for_a_stream_that_could_not_use_them():
    usage = simulate(step=0.01, build=0.1, loaders=2)
    assert [diagnose([replace(usage, partitions=count)]).cause for count in (0, 1, 2, 8)] == [
        "loaders",
        "partitions",
        "partitions",
        "loaders",
    ]


def test_the_advice_is_bounded_when_steps_take_no_time():
    usage = spending(0, compute=0.001, peer=0, data=0.999, loaders=8)
    found = diagnose([replace(usage, build_seconds=8 * usage.seconds)])
    assert (found.more_loaders, found.loaders_wanted) == (
        24,
        32,
    ) and "add 24 loaders and look again" in found.message


@pytest.mark.parametrize("loaders", [8, 20, 60])
def test_the_loaders_wanted_are_the_same_whether_there_are_too_few_or_too_many(loaders):
    usage = simulate(step=0.01, build=0.12, loaders=loaders, permits=2 * loaders + 2, steps=4000)
    assert diagnose([usage]).loaders_wanted == pytest.approx(12 / 0.75, abs=1)
    assert diagnose([replace(usage, partitions=4)]).loaders_wanted == 4


def test_loaders_that_came_late_in_the_window_do_not_count_as_idle():
    starved = replace(simulate(step=0.01, build=0.1, loaders=2), queued_seconds=0.0, loaders=4)
    assert diagnose([starved]).cause == "permits"
    assert diagnose([replace(starved, mean_loaders=2.0)]).cause == "loaders"
