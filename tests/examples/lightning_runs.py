"""Short Lightning runs that record their batches, and save checkpoints at given places."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import lightning
import torch
import torch.distributed as dist
from torch.utils import data

from loader_workers import BatchQueue, StokerError
from loader_workers.data.shards import Shards
from tests.examples.noisy_data import LOADERS, Noisy, plain
from tests.examples.ranks import RANKS, on_ranks, outcome, run_example, warnings_into
from tests.examples.test_lightning import PLACES
from tests.shard_files import write_shard

EPOCHS, BATCHES, BATCH_SIZE = 3, 4, 2


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader, folder=None, places=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.make_loader, self.folder, self.places = make_loader, folder, places
        self.batches, self.saved_after = [], {}
        self.estimates = False

    def save(self, place, unfinished=0):
        name = f"{place} {self.current_epoch}.{self.trainer.fit_loop.batch_idx}"
        if name in self.places:
            self.trainer.save_checkpoint(self.folder / name)
            self.saved_after[name] = len(self.batches) - unfinished

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, batch_idx):
        parts = batch if isinstance(batch, list) else [batch]
        joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        self.batches.append(plain(joined, epoch=self.current_epoch, number=batch_idx))
        self.save("in step", unfinished=1)  # what a checkpoint on an exception holds
        return self.weight * joined["draws"].sum()

    def validation_step(self, batch, batch_idx):
        pass

    def on_train_batch_end(self, *_):
        self.save("batch end")

    def on_validation_end(self):
        self.save("validation end")

    def on_train_epoch_end(self):
        self.save("epoch end")

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


def shuffled(kind, examples, **options):
    return kind(examples, BATCH_SIZE, shuffle=True, **options)


@dataclass
class Case:
    build: object = shuffled
    loader: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    in_hook: bool = False
    validates: bool = False
    seeded: bool = True
    """Whether the loader is given a generator."""
    estimates: bool = False
    """Whether the model asks for `estimated_stepping_batches`, as for `OneCycleLR`."""

    def fit(self, kind, ranks, save_in=None, places=(), resume=None):
        def make_loader():
            generator = torch.Generator().manual_seed(7) if self.seeded else None
            options = {"num_workers": 2, "generator": generator} | self.loader
            return self.build(LOADERS[kind], Noisy(BATCHES * BATCH_SIZE * ranks), **options)

        lightning.seed_everything(0, workers=True, verbose=False)
        model = Recorder(make_loader, save_in, places)
        model.estimates = self.estimates
        validation = LOADERS[kind](Noisy(ranks)) if self.validates else None
        loader = None if self.in_hook else make_loader()
        trainer_of(ranks, **self.trainer).fit(model, loader, validation, ckpt_path=resume, weights_only=True)
        if ranks > 1:
            dist.barrier()
        return model


def trainer_of(ranks, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    defaults = {"max_epochs": EPOCHS, "num_sanity_val_steps": 0, "strategy": "ddp" if ranks > 1 else "auto"}
    return lightning.Trainer(accelerator="cpu", devices=ranks, **quiet | defaults | options)


def weighted(kind, examples, generator, **options):
    """Lightning wraps a sampler that it does not know."""
    sampler = data.WeightedRandomSampler(range(1, len(examples) + 1), len(examples), generator=generator)
    return kind(examples, BATCH_SIZE, sampler=sampler, generator=generator, **options)


class OwnBatches(data.BatchSampler):
    """Lightning makes another of this class around its `DistributedSampler`."""


def batch_sampled(kind, examples, generator, **options):
    sampler = OwnBatches(data.RandomSampler(examples, generator=generator), BATCH_SIZE, False)
    return kind(examples, batch_sampler=sampler, generator=generator, **options)


def long_and_short(kind, examples, generator, **options):
    """Lightning starts the short one again whenever it ends."""
    short, other = Noisy(len(examples) * 3 // 4), torch.Generator().manual_seed(8)
    return [
        shuffled(kind, examples, generator=generator, **options),
        shuffled(kind, short, generator=other, **options),
    ]


class Unsized(data.Sampler):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        seed = self.epoch * 10 + (dist.get_rank() if dist.is_initialized() else 0)
        yield from torch.randperm(
            BATCHES * BATCH_SIZE, generator=torch.Generator().manual_seed(seed)
        ).tolist()


def unsized(kind, examples, **options):
    return kind(examples, BATCH_SIZE, sampler=Unsized(), **options)


class Streamed(data.IterableDataset):
    """Each worker of each rank shuffles a share of the examples."""

    def __init__(self, examples, shuffle):
        self.examples, self.shuffle = examples, shuffle

    def __iter__(self):
        worker = data.get_worker_info()
        rank, ranks = (dist.get_rank(), RANKS) if dist.is_initialized() else (0, 1)
        ids = list(range(rank, len(self.examples), ranks))
        ids = ids[worker.id :: worker.num_workers] if worker else ids
        self.shuffle(ids)
        return map(self.examples.__getitem__, ids)


def streamed(kind, examples, shuffle=random.shuffle, **options):
    return kind(Streamed(examples, shuffle), BATCH_SIZE, **options)


NO_WORKERS = {"num_workers": 0}  # starting workers is most of a run's time
CASES = {
    "workers": Case(),
    "no workers": Case(loader=NO_WORKERS),
    "persistent workers, made in a hook": Case(loader={"persistent_workers": True}, in_hook=True),
    "validation": Case(loader=NO_WORKERS, trainer={"val_check_interval": 2}, validates=True),
    "max_steps": Case(loader=NO_WORKERS, trainer={"max_epochs": -1, "max_steps": EPOCHS * BATCHES}),
    "limit_train_batches": Case(loader=NO_WORKERS, trainer={"limit_train_batches": 3}),
    "accumulation": Case(loader=NO_WORKERS, trainer={"accumulate_grad_batches": 2}),
    "a wrapped sampler": Case(weighted, NO_WORKERS),
    "a batch sampler": Case(batch_sampled, NO_WORKERS),
    "a sampler with no length": Case(unsized, NO_WORKERS, {"use_distributed_sampler": False}),
    "two loaders": Case(long_and_short, NO_WORKERS),
}


def queued(kind, examples, **_):
    return BatchQueue(examples, BATCH_SIZE, shuffle=True, loaders=0)


def queued_stream(kind, examples, **_):
    return BatchQueue(Streamed(examples, random.shuffle), BATCH_SIZE, loaders=0, partitions=1)


def same_keys(kind, examples, **options):
    return kind(examples, BATCH_SIZE, sampler=range(2), **options)


def seeded_workers(kind, examples, **options):
    return shuffled(kind, examples, worker_init_fn=random.seed, **options)


EVERYWHERE = ["batch end 0.1", "in step 1.1", "batch end 1.2", "batch end 1.3", "epoch end 1.3"]
ON_ONE_DEVICE = {
    "estimating": (Case(loader=NO_WORKERS, estimates=True), EVERYWHERE),
    "estimating, no length": (Case(unsized, NO_WORKERS, estimates=True), ["batch end 1.1"]),
    "estimating, two loaders": (Case(long_and_short, NO_WORKERS, estimates=True), ["batch end 1.1"]),
    "seeded workers": (Case(seeded_workers, {"num_workers": 1}, {"max_epochs": 1}), ["in step 0.2"]),
    "queue": (Case(queued), ["in step 1.1", "epoch end 1.3"]),
    "queue, limited": (Case(queued, trainer={"limit_train_batches": 3}), ["batch end 1.2", "epoch end 1.2"]),
    "queue of a stream": (Case(queued_stream), EVERYWHERE),
    "queue of a stream, estimating": (Case(queued_stream, estimates=True), ["batch end 1.1"]),
}


@contextmanager
def refusal_into(results, name):
    results[name] = ""
    try:
        yield
    except StokerError as error:
        results[name] = str(error)


def resumed_and_unbroken(case, places, folder):
    unbroken = case.fit("stoker", 1, folder, places)
    return {
        at: [case.fit("stoker", 1, resume=folder / at).batches, unbroken.batches[unbroken.saved_after[at] :]]
        for at in places
    }


def compare(case, places, folder):
    unbroken = case.fit("stoker", RANKS, folder / "stoker", places)
    return {
        "stoker": unbroken.batches,
        "saved after": unbroken.saved_after,
        "torch": case.fit("torch", RANKS, folder / "torch", places).batches,
        "resumed": {at: case.fit("stoker", RANKS, resume=folder / "stoker" / at).batches for at in places},
    }


def example_outcome(out, resumes):
    trainer = run_example("with_lightning", "--out", out)["trainer"]
    assert bool(trainer.ckpt_path) == resumes
    return outcome(trainer.lightning_module, trainer.callback_metrics["loss"])


def resume_with_global_seeds_apart():
    results = {}
    for name, generator in {"with": torch.Generator().manual_seed(7), "without": None}.items():
        loader = LOADERS["stoker"](Noisy(4), generator=generator)
        next(iter(loader))
        states = [loader.state_dict()]
        dist.broadcast_object_list(states)
        with warnings_into(results, f"warnings {name} a generator"):
            loader.load_state_dict(states[0])
            list(loader)
    return results


def resume_a_stream(folder):
    """From a checkpoint of two ranks, which holds only rank 0's position."""
    results, middle = {}, "batch end 1.1"
    results["stream"] = Case(streamed, {"num_workers": 1}).fit("stoker", RANKS, folder, [middle]).batches
    for checks in True, False:
        with refusal_into(results, f"stream's refusal, {checks}"):
            case = Case(streamed, {"num_workers": 1, "check_batches": checks}, {"max_epochs": 2})
            results[f"stream, {checks}"] = case.fit("stoker", RANKS, resume=folder / middle).batches
    return results


def on_one_device(folder):
    results, places = {}, ["batch end 1.1", "in step 1.1", "batch end 1.3", "epoch end 1.3"]
    for name, options in {
        "persistent workers": {"persistent_workers": True},
        "no workers": NO_WORKERS,
    }.items():
        results[name] = resumed_and_unbroken(Case(streamed, options), places, folder / name)
    results["others"] = {
        name: resumed_and_unbroken(*how, folder / name) for name, how in ON_ONE_DEVICE.items()
    }
    with mock.patch.object(lightning.pytorch.strategies.Strategy, "restore_checkpoint_after_setup", True):
        for name, build in {"restored late, as by FSDP": shuffled, "queue, restored late": queued}.items():
            case = Case(build, NO_WORKERS, estimates=True)
            results["others"][name] = resumed_and_unbroken(case, places[:1], folder / name)
        with refusal_into(results, "restored late, no length"):
            resumed_and_unbroken(Case(queued_stream, estimates=True), places[:1], folder / "too late")
    shards = Shards(write_shard(folder / "rows.jsonl", range(16))).map(lambda row: Noisy(16)[row["id"]])
    reloading = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    case = Case(lambda kind, _, **options: kind(shards, 16), trainer=reloading, in_hook=True)
    results["reloaded shards"] = case.fit("stoker", 1).batches
    results["reloaded queue"] = Case(queued, trainer=reloading, in_hook=True).fit("stoker", 1).batches
    results["one queue"] = Case(queued).fit("stoker", 1).batches
    middle = folder / "no workers" / places[0]
    for name, options in {"unseeded": NO_WORKERS | {"shuffle": never_the_same}, "other workers": {}}.items():
        with refusal_into(results, name):
            Case(streamed, options, {"max_epochs": 2}).fit("stoker", 1, resume=middle)
    return results


def never_the_same(ids):
    ids[:] = [one + random.SystemRandom().randrange(1 << 40) for one in ids]


def main(folder):
    return {"ranks": on_ranks(f"{__name__}:on_each_rank", folder), "alone": on_one_device(folder / "alone")}


def on_each_rank(folder):
    results, middle = {}, "batch end 1.1"
    # This comes first, since the group lasts for the process.
    with refusal_into(results, "early BatchQueue"), BatchQueue(Noisy(4), loaders=0) as queue:
        trainer_of(RANKS, max_epochs=1).fit(Recorder(None), queue)

    case = Case(same_keys, NO_WORKERS, {"max_epochs": 1, "use_distributed_sampler": False})
    results["same keys"] = case.fit("stoker", RANKS).batches

    for name, places in PLACES.items():
        results[name] = compare(CASES[name], places, folder / name)

    of_torch = folder / "workers" / "torch" / middle
    results["torch resumed"] = Case().fit("torch", RANKS, resume=of_torch).batches
    with warnings_into(results, "warnings on moving"):
        results["moved"] = Case().fit("stoker", RANKS, resume=of_torch).batches

    case = Case(loader=NO_WORKERS, seeded=False)
    runs = case.fit("stoker", RANKS, folder, [middle]), case.fit("stoker", RANKS, resume=folder / middle)
    results["no generator"] = [run.batches for run in runs]

    case, end = CASES["max_steps"], "epoch end 1.3"
    case.fit("stoker", RANKS, folder, [end])
    results["max_steps, after an epoch"] = case.fit("stoker", RANKS, resume=folder / end).batches

    results |= resume_a_stream(folder / "stream")

    torch.manual_seed(dist.get_rank())
    results |= resume_with_global_seeds_apart()

    fabric, loader = lightning.Fabric(accelerator="cpu", devices=RANKS), LOADERS["stoker"](Noisy(4))
    fabric.launch()
    fabric.setup_dataloaders(loader)
    with refusal_into(results, "Fabric"):
        loader.state_dict()

    # The first run's newest checkpoint is from step 20, four batches into its third epoch.
    results["example"] = [example_outcome(folder / "example", resumes) for resumes in (False, True)]
    return results
