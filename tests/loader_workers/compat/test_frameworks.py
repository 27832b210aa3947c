"""Each test fails when Lightning, Accelerate or transformers renames a private part that loaders look for.

tests/examples runs the loaders under these frameworks, and so notices a part that changes its meaning.
"""

import inspect
import pkgutil

import pytest
from torch.utils.data import BatchSampler, DataLoader

from loader_workers.compat import accelerate, lightning
from loader_workers.compat.worker_seeders import SEEDERS, is_frameworks_seeder


@pytest.mark.parametrize(("module", "name"), sorted(SEEDERS))
def test_a_frameworks_seeder_is_recognised(module, name):
    assert is_frameworks_seeder(getattr(pytest.importorskip(module), name))


@pytest.mark.parametrize("caller", lightning.Caller)
def test_lightning_has_each_function_that_is_looked_for_on_the_stack(caller):
    pytest.importorskip("lightning")
    module, name = caller.value
    package = "lightning." if module.startswith("fabric") else "lightning.pytorch."
    members = vars(pkgutil.resolve_name(package + module)).values()
    scopes = [vars(one) for one in members if inspect.isclass(one)]
    assert any(name in scope for scope in scopes) or name in (getattr(one, "__name__", "") for one in members)


def test_a_new_fit_loop_has_the_counters_that_are_read(tmp_path):
    trainer = pytest.importorskip("lightning").Trainer(
        default_root_dir=tmp_path, logger=False, accelerator="cpu"
    )
    loop = trainer.fit_loop
    assert lightning.finished_epochs(loop) == 0
    assert lightning.lightning_resume(DataLoader([1]), loop) is None
    assert loop._data_fetcher is None and loop._combined_loader_states_to_load == []
    assert trainer._checkpoint_connector._loaded_checkpoint == {}


def test_accelerates_samplers_are_recognised():
    theirs = pytest.importorskip("accelerate.data_loader")
    seedable = theirs.SeedableRandomSampler(data_source=range(8), data_seed=5)
    seedable.set_epoch(2)
    shard = theirs.BatchSamplerShard(BatchSampler(seedable, 2, False), 2)
    samplers = {type(one).__name__: one for one in (seedable, shard, theirs.SkipBatchSampler(shard, 3))}
    assert accelerate.seed_and_epoch(samplers) == (5, 2)
    assert accelerate.skipped_batches(samplers) == 3
    assert accelerate.shares_samplers_generator(samplers)
    assert accelerate.wraps_source(theirs.IterableDatasetShard(iter(())))
    assert list(inspect.signature(theirs.DataLoaderDispatcher._fetch_batches).parameters) == [
        "self",
        "iterator",
    ]
