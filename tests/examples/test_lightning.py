"""`DataLoader` inside Lightning's DDP, with torch's loader and the unbroken run as the oracles."""

from importlib.util import find_spec

import pytest

from tests.examples.noisy_data import all_from_stokers_workers, ids
from tests.examples.ranks import in_one_process

pytestmark = pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")

# A place is a hook, an epoch and the number of a batch. An epoch has four batches.
PLACES = {
    "workers": ["batch end 0.1", "batch end 1.1", "batch end 1.3", "epoch end 1.3"],
    "no workers": ["batch end 0.1", "in step 1.1", "in step 1.3", "epoch end 0.3"],
    "persistent workers, made in a hook": ["batch end 1.1", "epoch end 1.3"],
    "validation": ["validation end 1.1", "validation end 1.3"],
    "max_steps": ["batch end 1.1", "batch end 1.3"],
    "limit_train_batches": ["batch end 1.1", "batch end 1.2"],
    "accumulation": ["batch end 1.1"],
    "a wrapped sampler": ["batch end 1.1", "epoch end 1.3"],
    "a batch sampler": ["batch end 1.1"],
    "a sampler with no length": ["batch end 1.1", "in step 1.1", "epoch end 1.3"],
    "two loaders": ["batch end 1.1", "epoch end 1.3"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return in_one_process("tests.examples.lightning_runs:main", tmp_path_factory.mktemp("lightning"))


@pytest.fixture
def ranks(runs):
    return runs["ranks"]


@pytest.fixture
def alone(runs):
    return runs["alone"]


@pytest.mark.parametrize("case", PLACES)
def test_each_rank_sees_the_batches_of_torchs_loader(ranks, case):
    for rank in ranks:
        assert len(rank[case]["stoker"]) >= 9
        assert ids(rank[case]["stoker"]) == ids(rank[case]["torch"])
    assert ids(ranks[0][case]["stoker"]) != ids(ranks[1][case]["stoker"])


@pytest.mark.parametrize(("case", "place"), [(case, place) for case in PLACES for place in PLACES[case]])
def test_a_resumed_run_sees_the_batches_and_draws_of_the_unbroken_one(ranks, case, place):
    for rank in ranks:
        run = rank[case]
        assert run["resumed"][place] == run["stoker"][run["saved after"][place] :]


@pytest.mark.parametrize("case", ["workers", "persistent workers, made in a hook"])
def test_stokers_workers_build_every_batch(ranks, case):
    for rank in ranks:
        assert all(map(all_from_stokers_workers, [rank[case]["stoker"], *rank[case]["resumed"].values()]))
        assert not all_from_stokers_workers(rank[case]["torch"])


def test_without_a_generator_the_epochs_rest_and_the_later_order_still_resume(ranks):
    for rank in ranks:
        unbroken, resumed = rank["no generator"]
        assert resumed[:2] == unbroken[6:8]
        assert ids(resumed) == ids(unbroken[6:])


def test_with_max_steps_an_epochs_end_is_followed_by_one_whole_epoch(ranks):
    numbers = [batch["number"] for batch in ranks[0]["max_steps, after an epoch"]]
    assert numbers == [0, 1, 2, 3]
    seen = [one for rank in ranks for batch in ids(rank["max_steps, after an epoch"]) for one in batch]
    assert sorted(seen) == list(range(16))


def test_torchs_loader_resumes_with_the_first_epochs_first_batches(ranks):
    for rank in ranks:
        unbroken = ids(rank["workers"]["torch"])
        assert ids(rank["torch resumed"])[:2] == unbroken[:2] != unbroken[6:8]


def test_a_checkpoint_of_torchs_loader_starts_its_epoch_again_with_a_warning(ranks):
    for rank in ranks:
        assert ids(rank["moved"])[:2] == ids(rank["workers"]["torch"])[4:6]
        assert "starts again from its first batch, not after 2" in rank["warnings on moving"]


def test_ranks_with_other_global_seeds_warn_only_if_the_loader_draws_from_them(ranks):
    assert "seeded differently" in ranks[1]["warnings without a generator"]
    assert not ranks[1]["warnings with a generator"]


def test_a_batch_queue_that_was_made_before_the_group_is_refused(ranks):
    for rank in ranks:
        assert "made before the process group" in rank["early BatchQueue"]


def test_lightnings_seeding_of_workers_gives_ranks_other_draws_for_the_same_keys(ranks):
    (one,), (other,) = (rank["same keys"] for rank in ranks)
    assert one["ids"] == other["ids"] and one["draws"] != other["draws"]


def test_shards_has_a_new_order_in_each_epoch_even_with_a_new_loader(alone):
    assert len(set(map(tuple, ids(alone["reloaded shards"])))) == 3


def test_a_new_queue_for_each_epoch_gives_the_batches_of_one_queue(alone):
    assert alone["reloaded queue"] == alone["one queue"]


def test_a_loader_that_fabric_has_replaced_refuses_to_give_a_state(ranks):
    assert all("your own DistributedSampler" in rank["Fabric"] for rank in ranks)


def test_a_run_resumes_after_estimating_its_steps_and_with_a_batch_queue(alone):
    for case, places in alone["others"].items():
        for place, (resumed, unbroken) in places.items():
            # After a checkpoint from a stream's last batch, Lightning's own numbers go on from that epoch.
            one, other = ([batch | {"number": 0} for batch in run] for run in (resumed, unbroken))
            assert one == other != [], (case, place)
    assert "Use trainer.max_steps" in alone["restored late, no length"]


def test_the_example_learns_and_resumes_to_the_same_weights(ranks):
    for rank in ranks:
        unbroken, resumed = rank["example"]
        assert unbroken["loss"] < 0.01
        assert resumed == unbroken


def test_on_several_ranks_a_stream_is_refused_unless_it_may_skip_unchecked(ranks):
    for rank in ranks:
        assert "Lightning saves only rank 0's position" in rank["stream's refusal, True"]
        assert len(rank["stream, False"]) == 2
    assert ranks[0]["stream, False"] == ranks[0]["stream"][6:8]


@pytest.mark.parametrize("case", ["persistent workers", "no workers"])
def test_on_one_device_a_stream_resumes_with_the_batches_and_draws_of_the_unbroken_run(alone, case):
    assert len(alone[case]) == 4
    for place, (resumed, unbroken) in alone[case].items():
        if case == "no workers" and place.endswith("3"):  # Lightning does not restore the global generators
            assert len(resumed) == len(unbroken)
        else:
            assert ids(resumed) == ids(unbroken), place
            assert [batch["draws"] for batch in resumed] == [batch["draws"] for batch in unbroken], place


@pytest.mark.parametrize("case", ["unseeded", "other workers"])
def test_a_stream_that_cannot_resume_is_refused(alone, case):
    assert "check_batches=False" in alone[case]
