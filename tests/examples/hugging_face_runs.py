"""Short runs of transformers' `Trainer` and of Accelerate that record their batches."""

from contextlib import contextmanager
from itertools import islice
from unittest import mock

import accelerate.data_loader
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import broadcast_object_list, set_seed
from torch.utils import data

import loader_workers
from tests.examples.noisy_data import LOADERS, Noisy, plain
from tests.examples.ranks import RANKS, on_ranks, outcome, run_example, warnings_into
from tests.examples.test_hugging_face import STEPS

EPOCHS, BATCHES, BATCH_SIZE = 3, 4, 2
EXAMPLES = BATCHES * BATCH_SIZE * RANKS - 1  # so Accelerate must fill the last batch


@contextmanager
def using(kind):
    """`use_in_accelerate` lasts for the process, and these runs share one."""
    if kind == "stoker":
        loader_workers.use_in_accelerate()
    try:
        yield
    finally:
        accelerate.data_loader.DataLoader = data.DataLoader


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.batches, self.evaluated = [], []

    def forward(self, ids, draws, stokers, return_loss=True):
        batch = plain({"ids": ids, "draws": draws, "stokers": stokers})
        (self.batches if self.training else self.evaluated).append(batch)
        return {"loss": (self.weight * draws).sum()}


def train(kind, folder, resume=None, **options):
    """Saves a checkpoint after every step, unless it resumes."""
    defaults = {"num_train_epochs": EPOCHS, "dataloader_num_workers": 2}
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        save_strategy="no" if resume else "steps",
        save_steps=1,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
        **defaults | options,
    )
    model = Recorder()
    with using(kind):
        trainer = transformers.Trainer(model, arguments, train_dataset=Noisy(EXAMPLES), eval_dataset=Noisy(5))
        trainer.train(resume and f"{folder}/checkpoint-{resume}")
    trainer.accelerator.wait_for_everyone()
    return model


def prepared(kind, seedable=False, num_workers=0):
    set_seed(0)
    configuration = DataLoaderConfiguration(use_seedable_sampler=seedable)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    loader = LOADERS[kind](Noisy(EXAMPLES), BATCH_SIZE, shuffle=True, num_workers=num_workers)
    return accelerator, accelerator.prepare(loader)


def epochs_of(loader, first=0, stop_after=None):
    def batches():
        for epoch in range(first, EPOCHS):
            loader.set_epoch(epoch)
            yield from map(plain, loader)

    return list(islice(batches(), stop_after))


class Counted(data.IterableDataset):
    def __iter__(self):
        return iter(range(BATCHES * BATCH_SIZE * RANKS))


def ids_around_a_resume(examples, **options):
    """Of all ranks, which are seeded differently and are given rank 0's state."""

    def prepare():
        set_seed(0, device_specific=True)
        return accelerator.prepare(LOADERS["stoker"](examples, BATCH_SIZE, **options))

    accelerator = Accelerator(cpu=True)
    broken, resumed = prepare(), prepare()
    batches = list(islice(broken, 2))
    resumed.load_state_dict(broadcast_object_list([broken.state_dict()])[0])
    return sorted(accelerator.gather(torch.cat([*batches, *resumed])).tolist())


def trainer_results(folder):
    evaluating = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "dataloader_num_workers": 0}
    results = {}
    for name, options in {"workers": {}, "no workers, accumulation": evaluating}.items():
        models = {kind: train(kind, folder / name / kind, **options) for kind in LOADERS}
        resumed = {at: train("stoker", folder / name / "stoker", at, **options).batches for at in STEPS[name]}
        results[name] = {kind: model.batches for kind, model in models.items()}
        results[name] |= {"resumed": resumed, "accumulation": options.get("gradient_accumulation_steps", 1)}
    return results | {"evaluation": {kind: model.evaluated for kind, model in models.items()}}


def accelerate_results():
    results = {"prepare": {"torch": epochs_of(prepared("torch", num_workers=2)[1])}}
    with warnings_into(results, "warnings without the call"):
        prepared("stoker")
    with using("stoker"), warnings_into(results, "warnings with the call"):
        results["prepare"]["stoker"] = epochs_of(prepared("stoker", num_workers=2)[1])

        unbroken, broken, resumed, skipping = (prepared("stoker", seedable=True)[1] for _ in range(4))
        epochs_of(broken, stop_after=6)
        resumed.load_state_dict(broken.state_dict())
        skipping.set_epoch(1)
        rest = [plain(batch) for batch in accelerate.skip_first_batches(skipping, 2)]
        results["prepared and resumed"] = [epochs_of(unbroken), epochs_of(resumed, first=1), rest]

        accelerator, loader = prepared("stoker")
        gathered = [accelerator.gather_for_metrics(batch["ids"]) for batch in loader]
        results["gathered"] = torch.cat(gathered).tolist()
    with using("stoker"):
        results["around a resume"] = [
            ids_around_a_resume(Counted()),
            ids_around_a_resume(list(Counted()), shuffle=True),
        ]
    return results


def transformers_outcome(*words):
    trainer = run_example("with_transformers", *words)["trainer"]
    return outcome(trainer.model, trainer.state.log_history[-2]["loss"])


def accelerate_outcome(*words):
    with mock.patch.object(Accelerator, "end_training", Accelerator.wait_for_everyone):  # keeps the group
        script = run_example("with_accelerate", *words)
    return outcome(script["model"], script["loss"].item())


def main(folder):
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401  (or each rank would load them)

    return on_ranks(f"{__name__}:on_each_rank", folder)


def on_each_rank(folder):
    results = trainer_results(folder) | accelerate_results()
    for name, run, checkpoint in [
        ("with_transformers", transformers_outcome, "checkpoint-10"),
        ("with_accelerate", accelerate_outcome, "10"),
    ]:
        out = folder / name
        results[name] = [run("--out", out), run("--out", out, "--resume", out / checkpoint)]
    return results
