"""Jobs whose data is an `IterableDataset`."""

import json
import re
from collections import Counter

import pytest

from tests.harness import Started, reports, same_weights, stoker, weights
from tests.jobs.streamed import ROWS, VALID_ROWS
from trainer.data.inputs import Inputs
from trainer.main import main

JOB = "tests.jobs.streamed:job"


def train(injector, *words, env=None, **how):
    """The result, and how often each row was trained on and validated on."""
    (taken := injector.folder / "taken").write_text("")
    result = injector.train(*words, job=JOB, env={"TAKEN": taken, **(env or {})}, **how)
    rows = [line.split() for line in taken.read_text().splitlines()]
    return result, *(Counter(int(row[1]) for row in rows if row[0] == kind) for kind in "10")


def trained_lines(injector):
    return [line for line in (injector.folder / "taken").read_text().splitlines() if line[0] == "1"]


def each(rows, times):
    return dict.fromkeys(range(rows), times)


@pytest.mark.parametrize(
    ("source", "ranks", "words"),
    [
        ("files", 1, ["--loaders.local", 0]),
        ("files", 3, ["--batch.per_step", "2,4:5", "--queue.size", 1, "--batch.partitions", 8]),
        ("whole", 2, []),
        ("ranked", 2, []),
        ("whole", 1, ["--batch.partitions", 3]),
    ],
)
def test_two_epochs_give_each_row_twice_and_validation_each_once(injector, source, ranks, words):
    words = "--job.source", source, "--epochs", 2, "--valid.every", 0, *words
    result, trained, validated = train(injector, *words, ranks=ranks)
    assert trained == each(ROWS, 2) and validated == each(VALID_ROWS, 1)
    assert reports(injector.out)[-1]["valid/number"] == pytest.approx((VALID_ROWS - 1) / 2)
    assert ("split by stride" in result.output) == (source == "whole" and "--batch.partitions" in words)
    assert ("train is read by one loader" in result.output) == ("--batch.partitions" not in words)
    assert "valid is read by one loader" in result.output  # the option says nothing of its code
    assert re.search(r"step \d+  epoch 2", result.output) and "a stream in" in result.output
    assert re.search(r"finished at step \d+, epoch 2", stoker("status", injector.out).stdout)


@pytest.mark.parametrize("mode", ["lanes", "two_streams", "publishes"])
def test_every_kind_of_step_resumes_on_other_ranks_to_the_same_bits(injector, mode):
    words = "--job.mode", mode, "--parallel", "exact", "--batch.per_step", 3, "--job.source", "files"
    words += ("--job.partitions", 3 if mode == "lanes" else 11)
    first = train(injector, *words, "--steps", 18, "--loaders.local", 0, "--out", "whole")[0]
    whole = sorted(trained_lines(injector))
    train(injector, *words, "--steps", 8, ranks=2)
    lines = trained_lines(injector)
    last = train(injector, *words, "--steps", 18, ranks=3)[0]
    assert sorted(lines + trained_lines(injector)) == whole
    assert same_weights(injector.out, injector.folder / "whole")
    assert re.findall("collected .*", first.output)[-1] == re.findall("collected .*", last.output)[-1]
    if mode == "publishes":
        assert {line.split()[2] for line in whole} == {str(step) for step in range(-1, 16)}


def test_fsdp_pads_an_epochs_last_step_and_validation_without_counting_it(injector):
    words = "--epochs", 1, "--batch.per_step", 4, "--optim.lr", 0, "--report.every", 1000, "--valid.every", 0
    _, trained, _ = train(injector, *words, "--parallel", "fsdp", "--batch.partitions", 8, ranks=4)
    assert trained.total() > ROWS
    merged = {key: value for report in reports(injector.out) for key, value in report.items()}
    assert merged["train/number"] == pytest.approx((ROWS - 1) / 2)
    assert merged["valid/number"] == pytest.approx((VALID_ROWS - 1) / 2)


def test_an_endless_stream_trains_for_its_steps_and_can_be_evaluated(injector):
    train(injector, "--job.source", "endless", "--optim.schedule", "cosine", "--average.decay", 0)
    last = reports(injector.out)[-1]
    scores = json.loads(stoker("evaluate", injector.out / "checkpoints/latest", "--job", JOB).stdout)
    assert last["step"] == 20 and scores["valid/loss"] == pytest.approx(last["valid/loss"])


def test_an_unseeded_stream_trains_but_resumes_within_an_epoch_only_when_told_to(injector):
    words = "--job.source", "unseeded", "--loaders.local", 0
    result, trained, _ = train(injector, *words, "--steps", 2)
    assert "gave other rows when it was read again" in result.output and set(trained.values()) == {1}
    saved = weights(injector.out)
    result, trained, _ = train(injector, *words, "--steps", 3, check=False)
    assert result.code == 1 and "--loaders.check_batches false" in result.output and not trained
    assert same_weights(injector.out, saved)
    assert train(injector, *words, "--steps", 3, "--loaders.check_batches", "false")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--job.source", "unseeded", "--parallel", "exact"], "do not allow; give its shuffle a seed"),
        (["--epochs", 1, "--optim.schedule", "cosine"], "cosine schedule needs the run's length"),
        (["--batch.tokens", 64], "--batch.tokens needs the lengths"),
        (["--job.mode", "lanes"], "Give --batch.partitions 6"),
        (["--job.mode", "lanes", "--job.partitions", 8], "6 lanes needs a multiple of 6 partitions"),
        (["--job.mode", "lanes", "--job.partitions", 12], "leaves a lane no rows"),
    ],
)
def test_what_cannot_work_is_refused(injector, words, message):
    result = injector.train(*words, "--loaders.local", 0, job=JOB, check=False)
    assert result.code == 1 and message in result.output and "Traceback" not in result.output


def test_a_stream_that_the_job_has_split_by_rank_is_refused(injector):
    result = injector.train("--job.source", "ranked early", job=JOB, ranks=2, check=False)
    assert result.code == 1 and "not split by rank" in result.output


def ready_after_waiting(words):
    wait = Inputs.wait_until_ready

    def checked_wait(inputs):
        wait(inputs)
        print(f"ready: {inputs.are_ready()}")

    Inputs.wait_until_ready = checked_wait
    return main(words)


@pytest.mark.parametrize("job", [JOB, "tests.jobs.fragile:job"])
def test_a_rank_that_has_its_batches_can_vote_early(tmp_path, job):
    run = Started(f"{__name__}:ready_after_waiting", [job, "--out", tmp_path, "--loaders.local", 1])
    assert set(re.findall(r"ready: (\w+)", run.finish(check=True).output)) == {"True"}


def test_partitions_are_refused_for_data_with_a_length(injector):
    assert "would have no effect" in injector.train("--batch.partitions", 2, check=False).output


def test_a_resume_refuses_other_partitions_and_other_rows(injector):
    def resume(*words, env=None):
        return injector.train("--steps", 6, *words, job=JOB, env=env, check=False)

    injector.train("--steps", 4, "--job.partitions", 12, job=JOB)
    saved = weights(injector.out)
    assert "--batch.partitions is None in the checkpoint but 3" in resume("--batch.partitions", 3).output
    assert "partitions is 12 in the checkpoint but 3 now" in resume("--job.partitions", 3).output
    assert "was read again to get back to its batch" in resume(env={"FAULT_OFFSET": 1}).output
    assert same_weights(injector.out, saved)
    assert resume("--loaders.check_batches", "false", env={"FAULT_OFFSET": 1}).code == 0


def test_a_failing_row_stops_all_ranks_with_a_checkpoint_from_which_the_run_goes_on(injector):
    words = "--epochs", 1, "--batch.partitions", 12
    failed, before, _ = train(injector, *words, env={"FAULT_ROW": 33}, ranks=2, check=False)
    assert failed.code == 1 and "a torn page" in failed.output and "Stopped at step" in failed.output
    assert re.search(r"batch \d+ in partition 1 of train failed", failed.output)
    assert before + train(injector, *words, ranks=2)[1] == each(ROWS, 1)


def test_skip_examples_covers_bad_lines_and_rows_that_cannot_be_collated(injector):
    lines = [json.dumps({"id": number}) for number in range(60)]
    lines[40] = lines[59] = "{oops"
    (path := injector.folder / "rows.jsonl").write_text("\n".join(lines))
    words, env = ("--job.source", path, "--epochs", 2), {"FAULT_COLLATE": 50}
    result, trained, _ = train(injector, *words, "--loaders.skip_examples", 3, env=env, ranks=2)
    assert trained == {number: 2 for number in range(60) if number not in (40, 50, 59)}
    assert "rows.jsonl, line 41" in result.output and "rows.jsonl, line 60" in result.output
    for limit, message in (0, "rows.jsonl, line "), (1, "more examples fail than"):
        words = (*words, "--loaders.skip_examples", limit, "--out", f"limit-{limit}")
        assert message in injector.train(*words, job=JOB, check=False).output
