"""Another plan, other data or other code: on resuming, and on a loader host."""

import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from loader_workers import BatchQueue, StokerError
from tests.harness import Started, loader_host, same_weights, train, wait_until
from tests.jobs import planned
from trainer import Job, Loss, Stream, main

JOB = "tests.jobs.planned:job"
UNCHECKED = "--loaders.check_batches", "false"


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    train(JOB, "--out", out, "--steps", 2)
    return out


@pytest.fixture
def out(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "resumed", symlinks=True)


def resume(out, edit, *words, steps=3):
    return train(JOB, "--out", out, "--steps", steps, *words, env={"EDIT": edit}, check=False)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("batch", "the train Stream's batch is 5 in the checkpoint but 4 now"),
        ("drop_last", "the train Stream's drop_last is False in the checkpoint but True now"),
        ("sampler", "the train Stream's sampler is Every in the checkpoint but InOrder now"),
        ("setting", "the train Stream's sampler's stride is 3 in the checkpoint but 7 now"),
        ("code", "the train Stream's sampler gives another order"),
        ("data", "the train data or its code has changed: batch 0 of train now differs in batch['ids']"),
        ("collate", "the train data or its code has changed"),
        ("valid", "the valid data or its code has changed"),
    ],
)
def test_a_resume_with_another_plan_or_other_batches_is_refused_by_name(out, edit, message):
    before = [file.read_bytes() for file in out.glob("checkpoints/*/*")]
    result = resume(out, edit)
    assert result.code == 1 and "error: cannot resume from" in result.output and message in result.output
    assert [file.read_bytes() for file in out.glob("checkpoints/*/*")] == before


@pytest.mark.parametrize("edit", ["setting", "data"])
def test_a_change_that_is_intended_is_accepted_once_and_is_then_the_one_to_keep(out, edit):
    assert "resuming at step 2" in resume(out, edit, *UNCHECKED).output
    assert resume(out, "", "--loaders.check_batches", "true", steps=4).code == 1
    assert resume(out, edit, "--loaders.check_batches", "true", steps=4).code == 0


def test_another_batch_size_is_never_accepted(out):
    assert "batch is 5 in the checkpoint" in resume(out, "batch", *UNCHECKED).output


def test_other_lengths_are_refused_whether_or_not_they_are_cached(tmp_path):
    train(JOB, "--out", tmp_path, "--steps", 2, "--batch.tokens", 8)
    shutil.rmtree(tmp_path / "cache")
    assert "the train Stream's lengths are not those" in resume(tmp_path, "lengths").output
    assert resume(tmp_path, "drop_last").code == 0  # token batches drop nothing
    assert "the train Stream's lengths are not those" in resume(tmp_path, "lengths", steps=4).output


def unseeded():
    generator = np.random.default_rng()
    return Job(
        model=lambda: torch.nn.Linear(1, 1),
        train=Stream(lambda: range(9), lambda ids: generator.random()),
        loss=lambda model, batch: Loss(model.weight.sum() * batch, 1),
        defaults={"batch.size": 2},
    )


def test_data_with_randomness_of_its_own_resumes_and_takes_any_host(injector):
    job = f"{__name__}:unseeded"
    assert "randomness of its own" in injector.train("--steps", 1, job=job).output
    injector.train("--steps", 2, "--loaders.connect", injector.host(job=job).address, job=job)
    result = injector.train("--steps", 1, "--deterministic", "true", "--out", "exact", job=job, check=False)
    assert result.code == 1 and "--deterministic do not allow" in result.output


def test_a_host_with_an_older_collate_is_refused_by_a_new_run_and_by_a_resumed_one(injector, out):
    host = injector.host(job=JOB, env={"EDIT": "collate"})
    connect = "--loaders.connect", host.address
    result = injector.train(*connect, job=JOB, check=False)
    assert result.code == 1 and "train's collate function has other code on the loader" in result.output
    result = resume(out, "", *connect)
    assert (
        result.code == 1 and "its batch 0 of train differs from this run's in batch['ids']" in result.output
    )
    assert resume(out, "", *connect, *UNCHECKED).code == 0


def test_a_host_that_cannot_build_the_known_batch_is_refused_with_its_error(injector):
    injector.train("--steps", 1)
    host = injector.host(env={"FAULT_EXAMPLES": ",".join(f"raise:{i}" for i in range(200))})
    result = injector.train("--loaders.connect", host.address, check=False)
    assert result.code == 1 and "it cannot build batch 0 of train" in result.output
    assert "ValueError: a torn page" in result.output


def test_local_loaders_decide_what_a_host_must_build(injector, undisturbed):
    host = injector.host(env={"FAULT_OFFSET": 1})
    injector.train("--loaders.local", 1, "--loaders.connect", host.address, ranks=2)
    assert same_weights(injector.out, undisturbed(ranks=2))


def test_a_replacement_that_builds_other_batches_is_refused_in_mid_run(injector, undisturbed):
    host = injector.host(bind=injector.address())
    injector.arm("step-2-rank-0")
    run = injector.start("--loaders.connect", host.address, ranks=2)
    injector.catch_loader("step-2-rank-0")
    for env in {"FAULT_OFFSET": 1}, {}:
        host.kill()
        wait_until(lambda: set(injector.processes()) == set(run.pids))
        host = injector.host(bind=host.address, env=env)
        run.wait_for("its batch 0 of train differs from this run's in batch[0]")
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed(ranks=2))


def on_a_host_of_its_own(words):
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "EDIT": "data" * int(os.environ["RANK"])}
    return main.main(words)


def test_local_loaders_on_another_trainer_host_must_build_the_same_batches(tmp_path):
    result = Started(f"{__name__}:on_a_host_of_its_own", [JOB, "--out", tmp_path], ranks=2).finish()
    assert result.code == 1 and "batch 0 of train on rank 1's host is not rank 0's" in result.output


@pytest.mark.parametrize("loaders", [0, 1])
def test_batch_queue_refuses_a_position_in_other_data_of_the_same_length(loaders):
    with BatchQueue(range(20), 4, True, loaders=loaders) as queue:
        next(iter(queue))
    state = json.loads(json.dumps(queue.state_dict()))
    with BatchQueue(range(1, 21), 4, True, loaders=loaders) as queue:
        with pytest.raises(StokerError, match=r"first batch now differs .* check_batches=False"):
            queue.load_state_dict(state)
        assert len(list(queue)) == 5
    with BatchQueue(range(1, 21), 4, True, loaders=loaders, check_batches=False) as queue:
        queue.load_state_dict(state)
        assert len(list(queue)) == 4


def test_batch_queue_resumes_data_with_randomness_of_its_own():
    def queue_of(generator):
        return BatchQueue(range(9), loaders=1, collate_fn=lambda _: generator.random())

    with queue_of(np.random.default_rng(0)) as first, queue_of(np.random.default_rng(1)) as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert len(list(second)) == 8


def test_batch_queue_takes_a_position_of_the_first_release():
    state = {"plan": "indexed/1", "length": 20, "fingerprint": "", "batch_size": 4, "shuffle": True}
    with BatchQueue(range(20), 4, True, loaders=1) as queue:
        queue.load_state_dict(state | {"seed": 0, "drop_last": False, "ranks": 1, "taken": 2})
        assert [batch.tolist() for batch in queue] == [[15, 7, 1, 6], [4, 18, 14, 11], [16, 0, 5, 12]]


def numbers():
    return range(20)


def scaled(examples, by):
    return torch.tensor(examples) * by


def scaling():
    return Job(model=list, train=Stream(numbers, partial(scaled, by=2)), loss=print)


def test_batch_queue_never_ignores_its_collate_function_or_its_data_set():
    plain, doubling, older = (
        loader_host(job, env={"EDIT": "collate"}).address
        for job in (f"{__name__}:numbers", f"{__name__}:scaling", JOB)
    )
    for data, host, collate, message in [
        (None, plain, planned.collate, "collate is 'the default' on the loader but 'collate' in this run"),
        (None, older, planned.collate, "collate function has other code on the loader"),
        (None, doubling, partial(scaled, by=3), "collate function's by is '2' on the loader but '3'"),
        (range(20), doubling, partial(scaled, by=3), "its batch 0 of train differs from this run's"),
        (range(1, 21), plain, None, "its batch 0 of train differs from this run's"),
    ]:
        with pytest.raises(StokerError, match=message):
            next(iter(BatchQueue(data, 4, loaders=[host], collate_fn=collate)))
    for data, collate in (None, partial(scaled, by=2)), (range(20), partial(scaled, by=2)), (None, None):
        with BatchQueue(data, 4, loaders=[doubling], collate_fn=collate) as queue:
            assert next(iter(queue)).tolist() == [0, 2, 4, 6]
