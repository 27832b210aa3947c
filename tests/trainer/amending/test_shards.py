"""Runs on `Shards` through amendments. `make differential` runs many more random cases."""

import json
import os
import random
import shutil

import pytest

from launch.status import show_status
from tests import amended_data
from tests.amended_data import MAX_TOKENS, amended, audit_one_pass, first_spec
from tests.faults.injector import kill, saved_step, status_of
from tests.harness import ROOT, reports, same_weights, stoker
from tests.shard_files import write_shard

EXACT = "--parallel", "exact", "--checkpoint.every", 2


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROW_CASES", 2))))
def test_no_token_comes_twice_and_none_is_lost_whatever_dies(tmp_path, runs, seed):
    """The calm run has one rank. The other is resized, and loses a rank or a loader at each start."""
    files = amended_data.write(tmp_path / "data", draw := random.Random(seed), sizes=(1, 20, 70, 90))
    calm, rough = runs("calm"), runs("rough")
    specs, ends = [first_spec(draw, files, "exactly_once")], [0]
    for number, is_last in enumerate([False, False, True]):
        words = [*EXACT, "--batch.size", draw.randint(1, 4), "--batch.per_step", draw.randint(1, 3)]
        words += ["--epochs", 1] if is_last else ["--steps", ends[-1] + draw.randint(1, 3)]
        words += ["--amend", number] * bool(number) + ["--batch.partitions", draw.randint(1, 5)]
        for run in calm, rough:
            run.write(specs[-1])
        calm.train(*words)
        rough.arm(point := f"step-{ends[-1] + 1}")
        started = rough.start(*words, "--loaders.local", 1, ranks=draw.randint(1, 2), parents=True)
        holder = rough.held(point)
        kill(draw.choice([holder, *rough.processes("stoker-loader")[:1]]))
        rough.release(point)
        started.finish(check=True)
        ends.append(saved_step(calm.out))
        specs += [] if is_last else [amended(draw, specs[-1], files)]
    assert same_weights(calm.out, rough.out)
    audit_one_pass([rough.taken(range(*ends[at : at + 2])) for at in range(3)], specs, files)


@pytest.fixture
def spec(tmp_path):
    """Two sources of two files each, with a spare file."""
    sources = {}
    for number, name in enumerate(["web", "code"]):
        ids = [range(at, at + 40) for at in range(1000 * number, 1000 * number + 300, 100)]
        paths = [str(write_shard(tmp_path / name / f"{at}.jsonl", one)) for at, one in enumerate(ids)]
        sources[name] = {"files": paths[:2], "spare": paths[2], "weight": 1, "drop": 0}
    rest = {"pack": 0, "late": False, "overlap": False, "shuffle": True, "window": 30_000}
    return {"sources": sources, "epoch": "exactly_once", "form": "dict", **rest}


def annealed(spec):
    spec = json.loads(json.dumps(spec))
    spec["sources"]["web"]["files"] = [spec["sources"]["web"]["files"][0], spec["sources"]["web"]["spare"]]
    spec["sources"]["code"]["weight"] = 3
    return spec


def rows(tokens):
    return [token // MAX_TOKENS for token in tokens if not token % MAX_TOKENS]


def test_a_change_is_named_and_refused_until_it_has_a_new_label(tmp_path, runs, spec, capsys):
    (run := runs()).write(spec)
    assert "--amend needs a run to go on with" in run.refusal("--amend", "early")
    run.train("--steps", 5)
    run.write(annealed(spec))
    os.unlink(spec["sources"]["web"]["files"][1])
    changes = [
        f"source web: 1 file ({tmp_path}/web/2.jsonl) added",
        f"source web: 1 file ({tmp_path}/web/1.jsonl) removed",
        "the weights are [web 1, code 3], and were [web 1, code 1]",
    ]
    assert f"{'; '.join(changes)}. To go on with the change, give --amend" in run.refusal("--steps", 9)
    assert "has no step left to train" in run.refusal("--amend", "anneal")
    output = run.train("--steps", 9, "--amend", "anneal", "--batch.size", 4).output
    changes = ["--steps is 9 and was 5", "--batch.size is 4 and was 3", *(f"train: {one}" for one in changes)]
    assert "\n  ".join(["amending at step 5 (anneal):", *changes]) in output
    refusal = run.refusal("--steps", 12, "--amend", "anneal", "--batch.size", 5)
    assert "--amend anneal was made at step 5, and accepts nothing new" in refusal
    assert "amended at step 5 (anneal)" in run.train("--epochs", 1, "--checkpoint.keep", 1).output
    assert status_of(run.out)["amendments"] == [{"label": "anneal", "step": 5, "changes": changes}]
    show_status(str(run.out))
    shown = capsys.readouterr().out
    assert "amended at step 5" in shown and all(change in shown for change in changes)
    assert (run.out / "checkpoints/step-00000005").exists()
    later = rows(run.taken(range(5, 999)))
    assert sorted(rows(run.taken())) == sorted({*rows(run.taken()), *range(40), *range(200, 240)})
    assert not any(100 <= id < 200 for id in later)


@pytest.mark.parametrize("step", [9, 11])
def test_a_filter_that_only_reading_shows_to_have_changed_has_one_effect_whatever_stopped(runs, spec, step):
    """A resume makes a bookmark, so the two runs would read different batches again."""
    straight, stopped = runs("straight"), runs("stopped")
    for run, stops in (straight, [12]), (stopped, [10, 12]):
        run.write(spec)
        for stop in stops:
            run.train("--steps", stop, "--batch.partitions", 1)
        run.write(spec | {"unseen": run.taken([step])[0]})
        if step == 11:
            assert "To go on with a change, give --amend" in run.refusal("--epochs", 1)
        output = run.train("--epochs", 1, "--amend", "a").output
        assert ("its stages give other rows" in output) == (step == 11)
        assert sorted(rows(run.taken())) == [
            *range(40),
            *range(100, 140),
            *range(1000, 1040),
            *range(1100, 1140),
        ]
    assert same_weights(straight.out, stopped.out)


def test_a_shard_that_arrives_while_the_run_trains_does_not_end_a_recovery(tmp_path, runs, spec):
    spec["sources"]["web"]["files"] = [str(tmp_path / "web")]
    calm, rough = runs("calm"), runs("rough")
    for run in calm, rough:
        run.write(spec)
    calm.train("--steps", 8, ranks=2)
    rough.arm("step-5")
    started = rough.start("--steps", 8, ranks=2, parents=True)
    rough.held("step-5")
    write_shard(tmp_path / "web/new.jsonl", range(900, 940))
    rough.kill_at("step-5")
    assert "recovered in" in started.finish(check=True).output
    assert same_weights(calm.out, rough.out)
    assert "new.jsonl) added" in rough.refusal("--steps", 9)


def test_an_epoch_that_has_no_row_left_ends_at_the_amendment(runs, spec):
    spec["sources"]["code"]["weight"] = 100
    (run := runs()).write(spec)
    run.train("--steps", 45, "--batch.partitions", 1)
    del spec["sources"]["web"]
    run.write(spec)
    assert "train: epoch 0 ends here" in run.train("--epochs", 2, "--amend", "a").output
    assert sorted(rows(run.taken(range(45, 999), epoch=1))) == [*range(1000, 1040), *range(1100, 1140)]


def test_each_sources_rows_and_passes_are_reported_across_an_amendment(runs, spec):
    spec["epoch"], spec["sources"]["code"]["files"] = "endless", spec["sources"]["code"]["files"][:1]
    (run := runs()).write(spec)
    run.train("--steps", 10, "--batch.per_step", 2, "--batch.partitions", 2)
    spec["sources"] = {"math": spec["sources"]["code"] | {"weight": 9}, "web": spec["sources"]["web"]}
    run.write(spec)
    output = run.train("--steps", 20, "--amend", "a").output
    last, small = reports(run.out)[-1], sum(id >= 1000 for id in rows(run.taken()))
    assert 80 < small < 100 and "source math has begun to repeat" in output
    assert {key: value for key, value in last.items() if key.startswith("data/")} == {
        "data/math/rows": small,
        "data/math/passes": 3,
        "data/web/rows": 120 - small,
        "data/web/passes": 1,
    }


def replayed(run, step, check=True):
    words = "replay", run.out, "--step", step, "--job", run.job
    result = stoker(*words, cwd=run.folder, env={"PYTHONPATH": ROOT}, check=check)
    return json.loads(result.stdout) if check else result.output


def test_replay_going_back_and_a_mirror_work_across_an_amendment(tmp_path, runs, spec):
    (run := runs()).write(spec)
    words = "--optim.schedule", "cosine", "--optim.floor", 0.1, "--mirror", tmp_path / "mirror"
    run.train("--steps", 4, *words, "--checkpoint.every", 0, "--checkpoint.keep", 1)
    spec["sources"]["web"]["files"].append(spec["sources"]["web"]["spare"])
    spec["sources"]["code"]["weight"] = 3
    run.write(spec)
    amend = *words, "--amend", "more", "--batch.size", 5
    run.train("--steps", 9, *amend)
    for step in 3, 8:
        result = replayed(run, step)
        assert result["logged"]["replayed"] == result["logged"]["loss"]
        assert result["batches"][0]["examples"][0]["source"] in ("web", "code")
    os.rename(gone := spec["sources"]["web"]["files"].pop(0), tmp_path / "away")
    run.write(spec)
    assert f"1 file ({gone}) removed" in replayed(run, 3, check=False)
    os.rename(tmp_path / "away", gone)
    spec["sources"]["web"]["files"].insert(0, gone)
    run.write(spec)
    first = shutil.copytree(run.out, tmp_path / "first", symlinks=True)
    shutil.rmtree(run.out)
    assert "resuming at step 9 " in run.train("--steps", 9, *amend).output
    assert "amending at step 4" in run.train("--resume", run.out / "checkpoints/step-00000004", *amend).output
    assert same_weights(first, run.out)


@pytest.mark.parametrize("change", ["files", "filter"])
def test_a_loader_host_follows_an_amendment_unless_it_has_the_old_data(runs, spec, change):
    spec["sources"]["code"]["drop"] = 37
    local, remote = runs("local"), runs("remote")
    for run in local, remote:
        run.write(spec)
        run.train("--steps", 4)
    remote.write(spec, "old.json")
    old = remote.host(job=remote.job, env={"SPEC": "old.json"})
    spec["sources"]["code"]["drop"] += 2 * (change == "filter")
    for run in local, remote:
        run.write(annealed(spec) if change == "files" else spec)
    words = "--steps", 9, "--amend", "a", "--loaders.connect"
    assert f"refused the loader at {old.address}" in remote.refusal(*words, old.address)
    new = remote.host(job=remote.job)
    assert (
        f"refused the loader at {old.address}"
        in remote.train(*words, f"[{old.address},{new.address}]").output
    )
    local.train(*words[:-1])
    assert same_weights(local.out, remote.out)


def test_a_lockstep_job_takes_other_ranks(runs, spec):
    (run := runs()).write(spec)
    run.train("--steps", 4, "--job.lockstep", True, ranks=2)
    assert "--amend" in run.refusal("--steps", 8)
    assert "the ranks are 3 and were 2" in run.train("--steps", 8, "--amend", "a", ranks=3).output
    assert len(set(found := rows(run.taken()))) == len(found) == 3 * (4 * 2 + 4 * 3)
