"""`--optim.weight_decay_on`, against a plain loop in one process."""

from dataclasses import replace

import pytest
import torch

from loader_workers.plan.seeds import derive
from tests.harness import train, weights
from tests.trainer.step import test_several_optimizers as several

JOB = f"{__name__}:job", "--optim.lr", 0.01, "--optim.weight_decay", 2.0


def job():
    return replace(several.job(schedulers=False), optimizer=None, free_options=())


def plain_loop(choice):
    torch.manual_seed(derive(0, "model"))
    model = several.make_model()
    groups = [
        {"params": [one], "weight_decay": 2.0 * (choice == "all" or one.ndim > 1)}
        for one in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    for batch in several.steps_batches():
        optimizer.zero_grad()
        (several.squares(model, batch).total / 8).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), several.CLIP)
        optimizer.step()
    return dict(model.state_dict())


@pytest.mark.parametrize(
    ("choice", "other", "parallel", "ranks"),
    [("all", "matrices", "ddp", 1), ("matrices", "all", "ddp", 1), ("matrices", "all", "fsdp", 2)],
)
def test_a_run_decays_the_chosen_parameters_and_keeps_its_choice(tmp_path, choice, other, parallel, ranks):
    words = *JOB, "--out", tmp_path, "--parallel", parallel
    train(*words, "--optim.weight_decay_on", choice, "--steps", 3, ranks=ranks)
    words = *words, "--steps", several.STEPS
    refused = train(*words, "--optim.weight_decay_on", other, check=False)
    assert refused.code == 1 and f"groups of --optim.weight_decay_on {choice}," in refused.output
    train(*words, ranks=ranks)
    torch.testing.assert_close(weights(tmp_path), plain_loop(choice), rtol=0, atol=1e-9)
