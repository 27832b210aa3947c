"""`DataLoader` inside transformers' `Trainer` and Accelerate, on two ranks."""

import pytest

from tests.examples.noisy_data import all_from_stokers_workers, ids
from tests.examples.ranks import in_one_process

# The steps after which each run is resumed. An epoch has four batches.
STEPS = {"workers": [2, 6], "no workers, accumulation": [1, 2, 3]}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return in_one_process("tests.examples.hugging_face_runs:main", tmp_path_factory.mktemp("hugging_face"))


@pytest.mark.parametrize("case", [*STEPS, "evaluation", "prepare"])
def test_each_rank_sees_the_batches_of_torchs_loader(ranks, case):
    for rank in ranks:
        assert ids(rank[case]["stoker"]) == ids(rank[case]["torch"])
    assert ids(ranks[0][case]["stoker"]) != ids(ranks[1][case]["stoker"])


@pytest.mark.parametrize(("case", "step"), [(case, step) for case in STEPS for step in STEPS[case]])
def test_a_resumed_trainer_sees_the_batches_and_draws_of_the_unbroken_one(ranks, case, step):
    for rank in ranks:
        run = rank[case]
        assert run["resumed"][str(step)] == run["stoker"][step * run["accumulation"] :]


def test_stokers_workers_build_every_batch(ranks):
    for rank in ranks:
        runs = [rank["workers"]["stoker"], *rank["workers"]["resumed"].values(), rank["prepare"]["stoker"]]
        assert all(map(all_from_stokers_workers, runs))
        assert not all_from_stokers_workers(rank["workers"]["torch"])


def test_a_prepared_loader_resumes_from_its_state_or_by_skip_first_batches(ranks):
    for rank in ranks:
        unbroken, from_state, by_skipping = rank["prepared and resumed"]
        assert from_state == unbroken[6:]
        assert by_skipping == unbroken[6:8]


def test_gather_for_metrics_drops_the_example_that_filled_the_last_batch(ranks):
    for rank in ranks:
        assert sorted(rank["gathered"]) == list(range(15))


def test_prepare_warns_only_without_use_in_accelerate(ranks):
    for rank in ranks:
        assert "call loader_workers.use_in_accelerate()" in rank["warnings without the call"]
        assert "use_in_accelerate" not in rank["warnings with the call"]


def test_the_trainers_example_learns_and_resumes_to_the_same_weights(ranks):
    for rank in ranks:
        unbroken, resumed = rank["with_transformers"]
        assert unbroken["loss"] < 2  # an untrained model's is 3.3
        assert resumed == unbroken


def test_accelerates_example_learns_and_resumes_to_the_same_weights(ranks):
    for rank in ranks:
        unbroken, resumed = rank["with_accelerate"]
        assert unbroken["loss"] < 0.01
        assert resumed == unbroken


def test_a_dispatched_stream_and_ranks_that_are_seeded_apart_resume_with_each_row_once(ranks):
    assert ranks[0]["around a resume"] == [list(range(16))] * 2
