"""The number of local loaders, against a model of a run, and the limits that a container sets."""

import os

import pytest

from loader_workers import resources
from loader_workers.fleet.sizing import Sizer, Window


def counts(sizer, build, windows=12, cpu=0.0, storage=1000, room=1000, keeps_all=False):
    """Steps take 0.1 s. `cpu` is the share of building that needs a core. `storage` limits the rate."""
    seen = []
    for _ in range(windows):
        rate = min(10, sizer.count / build, storage)
        building = sizer.count if rate < 10 else rate * build
        window = Window(
            2.0, round(2000 * rate), 1 - rate / 10, building, min(building * cpu, 8), building * cpu
        )
        seen.append(sizer.decide(window, room, keeps_all))
    return seen


def test_sleeping_loaders_grow_past_the_cores_and_are_given_back_when_batches_get_cheap():
    sizer = Sizer(1, 64, cores=1)
    assert counts(sizer, build=1.0, cpu=0.01) == [2, 4, 8] + [16] * 9
    assert counts(sizer, build=0.01, cpu=1) == [16] * 4 + [1] * 8


def test_loaders_that_compute_stay_within_the_cores():
    assert max(counts(Sizer(1, 64, cores=6), build=1.0, cpu=1)) == 6
    assert max(counts(Sizer(1, 64, cores=1), build=1.0, cpu=1)) == 1
    sizer = Sizer(1, 64, cores=3)
    assert counts(sizer, build=1.0)[-1] == 16 and counts(sizer, build=5.0, cpu=1)[:3] == [6, 3, 3]


def test_loaders_that_do_not_help_are_given_back_and_are_tried_again_ever_more_rarely():
    seen = counts(Sizer(1, 64, cores=8), build=1.0, storage=4, windows=200)
    assert set(seen[1:]) == {4, 8} and [index for index, count in enumerate(seen) if count == 8] == [
        2,
        33,
        94,
    ]


def test_loaders_stay_within_memory_and_the_most_and_never_go_below_the_start():
    assert counts(Sizer(2, 64, cores=8), build=9.0, room=1)[:3] == [3, 4, 5]
    assert max(counts(Sizer(2, 64, cores=8), build=9.0, room=0)) == 2
    sizer = Sizer(2, 20, cores=8)
    assert counts(sizer, build=9.0)[-1] == 20
    assert counts(sizer, build=9.0, room=-10)[:2] == [10, 2]


def test_other_programs_that_take_the_cores_stop_growth_but_take_no_loader_away():
    sizer = Sizer(1, 64, cores=1)
    counts(sizer, build=1.0)
    assert sizer.decide(Window(2.0, 100, 0.5, building=16.0, running=0.2, runnable=5.0), room=100) == 16


def test_a_wait_with_idle_loaders_adds_none():
    assert (
        Sizer(4, 64, cores=8).decide(Window(2.0, 100, 0.5, building=1.0, running=0.0, runnable=0.0), room=100)
        == 4
    )


def test_loaders_with_partitions_that_are_costly_to_move_are_kept():
    sizer = Sizer(1, 64, cores=8)
    counts(sizer, build=1.0, keeps_all=True)
    assert set(counts(sizer, build=0.01, keeps_all=True)) == {16}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores and 100 GiB, with these files below /proc and /sys/fs/cgroup."""
    monkeypatch.setattr(resources, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def write(files):
        usual = {"proc/meminfo": f"MemTotal: {100 << 20} kB\nMemAvailable: {90 << 20} kB\n"}
        for name, text in (usual | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_the_tightest_limits_of_a_version_2_cgroup_and_those_above_it_count(machine):
    machine(
        {
            "proc/self/cgroup": "0::/pod/container\n",
            "cgroup/pod/cpu.max": "250000 100000\n",
            "cgroup/pod/container/cpu.max": "max 100000\n",
            "cgroup/pod/container/memory.max": "max\n",
            "cgroup/pod/memory.max": "1000\n",
            "cgroup/pod/memory.current": "900\n",
            "cgroup/pod/memory.stat": "anon 500\ninactive_file 300\nactive_file 100\n",
        }
    )
    assert (resources.cores(), resources.memory()) == (3, (500, 1000))


def test_a_version_1_cgroup_counts_also_where_a_container_sees_only_its_own_folder(machine):
    machine(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n",
            "cgroup/cpu/cpu.cfs_quota_us": "50000\n",
            "cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "cgroup/memory/memory.limit_in_bytes": "1000\n",
            "cgroup/memory/memory.usage_in_bytes": "900\n",
            "cgroup/memory/memory.stat": "total_inactive_file 30\ntotal_active_file 10\n",
        }
    )
    assert (resources.cores(), resources.memory()) == (1, (140, 1000))


def test_with_no_limit_the_machine_counts(machine):
    quota = {"cgroup/cpu/cpu.cfs_quota_us": "-1\n", "cgroup/cpu/cpu.cfs_period_us": "100000\n"}
    machine({"proc/self/cgroup": "3:cpu:/\n", **quota})
    assert (resources.cores(), resources.memory()) == (64, (90 << 30, 100 << 30))


def test_a_real_process_has_its_time_and_memory_and_one_that_is_gone_has_none():
    assert resources.cpu_seconds(os.getpid()).running >= sum(os.times()[:2]) - 0.1
    assert resources.private_bytes(os.getpid()) > 1 << 20
    assert resources.cpu_seconds(0) == (0, 0) and resources.private_bytes(0) == 0
