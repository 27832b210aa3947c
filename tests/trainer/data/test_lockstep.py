"""`Job(lockstep=True)`, against a plain loop on one process that has each round's examples at once."""

import itertools
import json
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce
from torch.utils.data import IterableDataset, get_worker_info

from loader_workers import InOrder, Shuffle
from loader_workers.plan.indexed import IndexedCursor, SizePlan, TokenPlan
from tests.harness import reports, stoker, train, weights
from trainer import Job, Loss, Stream
from trainer.cadence import PerStep
from trainer.data.lockstep import EvenRounds

JOB = f"{__name__}:job"
PAIRS = torch.randn(64, 2, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def make_model():
    model = nn.Linear(4, 3, bias=False, dtype=torch.float64)
    model.weight.data = PAIRS[-3:, 0].clone()
    return model


class Files(IterableDataset):
    def __init__(self, sizes):
        self.bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))

    def __iter__(self):
        worker = get_worker_info()
        for start, stop in self.bounds[worker.id :: worker.num_workers]:
            yield from range(start, stop)


def gathered_loss(model, ids):
    """SyncBatchNorm's statistics, and then open_clip's loss with `local_loss` and `gather_with_grad`."""
    features, examples = model(PAIRS[ids]), len(ids) * dist.get_world_size()
    centred = features - all_reduce(features.sum(0)) / examples
    mine = centred / (all_reduce(centred.square().sum(0)) / examples + 0.1).sqrt()
    labels = torch.arange(len(ids)) + dist.get_rank() * len(ids)
    logits = mine[:, 0] @ torch.cat(all_gather(mine))[:, 1].T
    return Loss(F.cross_entropy(logits, labels, reduction="sum"), len(ids))


def plain_loss(model, rounds):
    total = 0
    for ids in map(list, rounds):
        both = F.batch_norm(model(PAIRS[ids]).flatten(1), None, None, training=True, eps=0.1)
        total += F.cross_entropy(both[:, :3] @ both[:, 3:].T, torch.arange(len(ids)), reduction="sum")
    return total / sum(map(len, rounds))


def assert_like_plain_loop(out, steps, valid):
    """A step is a list of rounds, and a round holds the examples of all ranks."""
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rounds in steps:
        optimizer.zero_grad()
        plain_loss(model, rounds).backward()
        optimizer.step()
    torch.testing.assert_close(weights(out), model.state_dict())
    assert reports(out)[-1]["valid/loss"] == pytest.approx(plain_loss(model, valid).item())


def job(rows: str = "13", valid: str = "9", drops: str = "", mode: str = ""):
    """Sizes with a comma are the files of a stream with no length. `drops` names streams with `drop_last`."""

    def stream(name, text):
        sizes, drop_last = [int(size) for size in text.split(",") if size], name in drops
        if "," in text:
            return Stream(lambda: Files(sizes), drop_last=drop_last, partitions=len(sizes), split="source")
        return Stream(lambda: range(sizes[0]), drop_last=drop_last, sampler=InOrder())

    def own_step(run):
        run.update(run.optimizer, gathered_loss, [ids.clone() for ids in reversed(run.batches())])
        run.update(run.optimizer, gathered_loss, run.batches("more"))

    def validate(run):
        run.say(f"collected {run.collect('valid', lambda _, ids: all_gather(ids)[0].tolist(), limit=1)}")
        return run.evaluate("valid")

    def lanes(run):
        run.update(run.optimizer, lambda model, lane: gathered_loss(model, lane.take()), run.lanes)

    modes = {
        "": {},
        "forgets": {},
        "own": {"step": own_step, "streams": {"more": stream("more", "3")}, "validate": validate},
        "lanes": {"step": lanes, "lanes": True},
        "publishes": {"publish_delay": 1},
    }
    return Job(
        model=make_model,
        train=stream("train", rows),
        valid=stream("valid", valid),
        loss=gathered_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        lockstep=mode != "forgets",
        defaults={"batch.size": 2, "loaders.local": 0, "report.every": 1000},
        **modes[mode],
    )


def run(out, ranks, *words, **how):
    return train(JOB, "--out", out, *words, ranks=ranks, **how).output


def left_out(output, stream="train"):
    return [int(count) for count in re.findall(rf"left out (\d+) of {stream}'s examples", output)]


def test_a_short_step_and_validation_are_divided_and_the_run_keeps_its_ranks(tmp_path):
    words = "--job.rows", 17, "--batch.per_step", "3,3:6", "--epochs", 2
    output = run(tmp_path, 3, *words, "--steps", 2) + run(tmp_path, 3, *words, "--steps", 99)
    first, second, last = range(6), range(6, 12), range(12, 15)
    assert_like_plain_loop(
        tmp_path, [[first], [second], [last], [first, second], [last]], [first, range(6, 9)]
    )
    assert left_out(output) == [2, 2] and not left_out(output, "valid")
    assert re.search("is 3 in the checkpoint but 1 now.*--amend", run(tmp_path, 1, check=False))
    refusal = stoker("evaluate", tmp_path, "--job", JOB, ranks=2, check=False).output
    assert "gives the run's own scores only on 3" in refusal
    assert "its 9 examples do not divide evenly among 2 ranks" in refusal


def test_a_step_of_the_jobs_own_under_fsdp_with_too_few_examples_for_a_last_step(tmp_path):
    words = "--job.rows", 9, "--job.mode", "own", "--job.valid", 7, "--job.drops", "valid"
    output = run(tmp_path, 2, *words, "--batch.per_step", 4, "--epochs", 2, "--parallel", "fsdp")
    assert_like_plain_loop(tmp_path, [[range(4), range(4, 8)], [range(2)]] * 2, [range(4)])
    assert left_out(output) == left_out(output, "more") == [1, 1] and 3 in left_out(output, "valid")
    assert "collected [[0, 1]]" in output
    progress = json.loads((tmp_path / "status.json").read_text())
    assert progress["step"] == progress["target_steps"] == 2


@pytest.mark.parametrize("mode", ["", "publishes"])
def test_a_stream_leaves_out_its_short_batches_and_its_short_step(tmp_path, mode):
    words = "--job.rows", "3,9,0,5", "--job.valid", "7,", "--job.drops", "valid", "--job.mode", mode
    output = run(tmp_path, 2, *words, "--epochs", 2, "--steps", 2)
    output += run(tmp_path, 2, *words, "--epochs", 2, "--steps", 99)
    epoch = [[[0, 1, 3, 4]], [[12, 13, 5, 6]], [[14, 15, 7, 8]]]
    assert_like_plain_loop(tmp_path, epoch * 2, [range(4)])
    assert sum(left_out(output)) == 2 * 5 and set(left_out(output, "valid")) == {3}
    # Batches that wait for published values cannot be read ahead, so only an empty step finds the end.
    assert reports(tmp_path)[-1]["step"] == (8 if mode else 6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--job.valid", "8,"], "cannot evaluate all of valid: a stream with no length"),
        (["--job.rows", 1], "an example for each of its 2 ranks, but train has only 1"),
        (["--job.rows", "3,"], "train has too few rows for one step in lockstep"),
        (["--job.mode", "lanes", "--steps", 2], "give train as Stream(..., drop_last=True)"),
        (["--job.mode", "forgets", "--parallel", "fsdp"], "give the Job lockstep=True"),
    ],
)
def test_what_cannot_be_kept_even_is_refused_before_a_step(tmp_path, words, message):
    assert message in run(tmp_path, 2, "--job.valid", 8, *words, check=False)
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_every_round_is_even_and_an_epoch_loses_the_fewest_examples_and_has_the_planned_steps():
    for examples, size, ranks, drop_last in itertools.product(range(1, 30), (1, 2, 4), (1, 2, 3), (0, 1)):
        if examples < (size * ranks if drop_last else ranks):
            continue
        plan = SizePlan([examples], Shuffle(), 0, size, drop_last=False)
        rounds, per_step = EvenRounds(plan, ranks, drop_last), PerStep(f"{ranks},2:{2 * ranks}")
        cursor, steps, seen, lost = IndexedCursor(), 0, [], 0
        while not cursor.epoch:
            shares = [rounds.share(cursor, per_step.at(steps), rank) for rank in range(ranks)]
            (sizes,) = {tuple(len(batch.ids) for batch in share.batches) for share in shares}
            assert sizes and min(sizes) >= (size if drop_last else 1) and max(sizes) <= size
            seen += [one for share in shares for batch in share.batches for one in batch.ids]
            cursor, steps, lost = shares[0].after, steps + 1, lost + shares[0].left_out
        assert lost == examples % (size * ranks if drop_last else ranks) and rounds.leaves_out == bool(lost)
        assert len(seen) == len(set(seen)) == examples - lost
        assert steps == per_step.steps_for(rounds.batches, 1)


def test_a_stored_position_before_a_remainder_and_token_batches_have_even_rounds():
    plan = SizePlan([9], InOrder(), 0, 2, drop_last=False)
    share = EvenRounds(plan, 2, False).share(IndexedCursor.load([0, 0, 4, 4]), 2, 0)
    assert not share.batches and share.left_out == 1 and share.after.epoch == 1

    plan = TokenPlan([5], InOrder(), 0, 3, np.array([[1], [1], [1], [3], [3]]), 16)
    share = EvenRounds(plan, 2, False).share(IndexedCursor(), 2, 1)
    assert [batch.ids.tolist() for batch in share.batches] == [[3]] and share.left_out == 1
