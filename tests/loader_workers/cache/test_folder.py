"""`Cached` with a folder, which outlives a run and which anything may have happened to."""

import multiprocessing
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from loader_workers import Cached, DataLoader, StokerError
from tests.harness import ROOT
from tests.loader_workers.cache.counted import Counted, all_right


@pytest.fixture
def counted(tmp_path):
    return Counted(tmp_path / "log", size=128)


def opened(dataset, key="rows", **options):
    return Cached(dataset, folder=dataset.log.parent / "my cache", key=key, **options)


def files(dataset):
    return sorted((dataset.log.parent / "my cache").glob("*/*"))


def test_a_later_run_builds_only_a_few_examples_to_compare(counted):
    assert all_right(opened(counted)) and counted.built() == list(range(128))
    later = DataLoader(opened(counted), 8, num_workers=2)
    assert torch.equal(torch.cat([*later, *later]), torch.stack([*map(counted.expected, range(128))] * 2))
    assert len(counted.built()) == 128 + 5
    assert [path.stat().st_mode & 0o777 for path in files(counted)] == [0o600]


def test_four_runs_at_once_in_the_same_order_share_the_work(tmp_path):
    counted, context = Counted(tmp_path / "log", size=128, seconds=0.002), multiprocessing.get_context("fork")
    runs = [context.Process(target=lambda: os._exit(not all_right(opened(counted)))) for _ in range(4)]
    for run in runs:
        run.start()
    assert [run.join() or run.exitcode for run in runs] == [0] * 4
    assert len(counted.built()) <= 1.2 * 128


def test_other_examples_under_the_same_key_replace_a_file_that_nobody_uses(counted):
    first = opened(counted)
    assert all_right(first)
    assert all_right(opened(Counted(counted.log, size=128, scale=2))) and all_right(first)
    assert len(files(counted)) == 2
    del first
    assert all_right(opened(Counted(counted.log, size=128, scale=3))) and len(files(counted)) == 1


def test_keys_and_fingerprints_keep_data_sets_apart_and_stay_text(counted):
    assert all_right(opened(counted, "../a/*")) and all_right(opened(counted, "b"))
    for counted.fingerprint in (lambda: "one"), (lambda: "two"):
        assert all_right(opened(counted, None))
    assert len(files(counted)) == 4 and len(counted.built()) == 4 * 128


def test_folds_under_one_key_never_get_each_others_examples(counted):
    for fold in range(32):
        kept = [index for index in range(128) if index // 4 != fold]
        rows = ConcatDataset([Subset(counted, kept)])
        cached = Cached(rows, folder=counted.log.parent, key="rows")
        assert [int(row[0]) for row in cached] == kept


def flip_bits(path, chance):
    data = bytearray(path.read_bytes())
    for place in [*chance.sample(range(128 * 24), 20), *chance.sample(range(len(data)), 20)]:
        data[place] ^= 1 << chance.randrange(8)
    path.write_bytes(data)


def swap_two_rows_of_the_table(path, _):
    data = path.read_bytes()
    path.write_bytes(data[:24] + data[48:72] + data[24:48] + data[72:])


DAMAGE = {
    "flipped bits": flip_bits,
    "swapped rows": swap_two_rows_of_the_table,
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "cut within the table": lambda path, _: os.truncate(path, 100),
    "noise": lambda path, chance: path.write_bytes(chance.randbytes(path.stat().st_size)),
    "deleted": lambda path, _: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_gives_no_wrong_example_and_is_mended(counted, damage):
    running = opened(counted)
    assert all_right(running)
    DAMAGE[damage](files(counted)[0], random.Random(0))
    assert all_right(running) and all_right(later := opened(counted))
    before = len(counted.built())
    assert all_right(running) and all_right(later) and len(counted.built()) == before


def test_another_caches_file_under_this_ones_name_is_not_believed(counted):
    assert all_right(opened(counted))
    (ours,) = files(counted)
    assert all_right(opened(Counted(counted.log, size=128, scale=2), "other"))
    next(path for path in files(counted) if path != ours).replace(ours)
    assert all_right(opened(counted))


def test_a_folder_that_cannot_be_used_leaves_the_cache_in_memory(counted, caplog):
    (counted.log.parent / "my cache").write_text("a file")
    cached = opened(counted)
    assert all_right(cached) and all_right(cached) and len(counted.built()) == 128 + 5
    assert caplog.text.count("(Not a directory), so it uses memory") == 1


def test_a_bad_example_fails_only_when_it_is_asked_for(tmp_path):
    class FirstIsBad(Counted):
        def __getitem__(self, index):
            if index == 0:
                raise StokerError("it is bad")
            return super().__getitem__(index)

    cached = opened(FirstIsBad(tmp_path / "log"))
    assert torch.equal(cached[5], cached.dataset.expected(5))
    with pytest.raises(StokerError, match="it is bad"):
        cached[0]


def test_a_file_of_format_1_is_read(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / f"my cache/stoker-{os.geteuid()}")
    counted = Counted(tmp_path / "log", size=3, width=4)
    assert all_right(opened(counted)) and counted.built() == [0]


_ON_A_SMALL_DISK = """
import shutil, sys
from pathlib import Path
from tests.loader_workers.cache.counted import Cached, Counted, all_right
disk, log = map(Path, sys.argv[1:])
for run in range(3):
    assert all_right(Cached(Counted(log, size=400), folder=disk, key="rows"))
    assert 0.45 < shutil.disk_usage(disk).free / 2**20 < 0.55
cached = Cached(Counted(log), folder=disk, key="other")
cached[0]
(disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
assert all_right(cached) and all_right(Cached(Counted(log), folder=disk, key="third"))
"""


def test_runs_leave_half_of_a_small_disk_free_and_go_on_when_it_is_full(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m x "$0" && "$@"']
    if subprocess.call(["env", *mount, disk, "true"]):
        pytest.skip("needs a mount namespace")
    command = [*mount, disk, sys.executable, "-c", _ON_A_SMALL_DISK, disk, tmp_path / "log"]
    subprocess.run(command, cwd=ROOT, check=True)
