"""Promise 5: stopping a run changes no bit of it."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import Started, reports, same_weights, stoker, train, weights
from trainer.storage.checkpoint import Checkpoint

NOISY = "tests.jobs.noisy:job"
FIXTURE = Path(__file__).parent / "format-1"


def curve(out, key):
    return [(line["step"], line[key]) for line in reports(out) if key in line]


def test_stopping_and_resuming_on_4_ranks_is_bit_identical(tmp_path):
    options = [
        NOISY,
        "--steps",
        24,
        "--batch.per_step",
        "5,9:7",
        "--optim.schedule",
        "cosine",
        "--optim.warmup",
        3,
    ]
    options += ["--average.decay", 0.9, "--optim.clip", 1, "--valid.every", 5, "--checkpoint.every", 4]
    options += ["--report.every", 1]
    train(*options, "--out", tmp_path / "whole", ranks=4)
    for step, number in (2, signal.SIGTERM), (14, signal.SIGKILL):
        pause = {"PAUSE_AT": step, "PAUSE_WITH": int(number)}
        assert train(*options, "--out", tmp_path / "parts", ranks=4, env=pause, check=False).code
    assert "resuming at step" in train(*options, "--out", tmp_path / "parts", ranks=4).output
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert same_weights(
        *(load_file(tmp_path / o / "checkpoints/latest/average.safetensors") for o in ("whole", "parts"))
    )
    for key in "train/loss", "train/lr", "valid/loss":
        assert curve(tmp_path / "whole", key) == curve(tmp_path / "parts", key)


@pytest.mark.parametrize(
    "options", [["--optim.schedule", "linear", "--precision", "fp16"], ["--job.own_scheduler"]]
)
def test_a_stop_straight_after_a_skipped_step_changes_nothing(tmp_path, options):
    options, poison = [NOISY, "--steps", 9, "--report.every", 1, *options], {"POISON": "4"}
    train(*options, "--out", tmp_path / "whole", env=poison)
    pause = {"PAUSE_AT": 4, "PAUSE_WITH": int(signal.SIGINT), **poison}
    assert train(*options, "--out", tmp_path / "parts", env=pause, check=False).code == 128 + signal.SIGINT
    assert "resuming at step 4" in train(*options, "--out", tmp_path / "parts").output
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert curve(tmp_path / "whole", "train/lr") == curve(tmp_path / "parts", "train/lr")
    states = [Checkpoint.open(tmp_path / out / "checkpoints/latest").state() for out in ("whole", "parts")]
    assert states[0]["updaters"] == states[1]["updaters"]  # the loss scale too


def test_a_step_that_is_larger_than_the_queue_can_be_left_in_the_middle(tmp_path):
    options = [NOISY, "--steps", 5, "--batch.per_step", 7]
    train(*options, "--out", tmp_path / "whole", ranks=2)
    pause = {"PAUSE_AT": 3, "PAUSE_WITH": int(signal.SIGTERM)}
    train(*options, "--out", tmp_path / "parts", "--queue.size", 2, ranks=2, env=pause, check=False)
    assert "resuming at step 2" in train(*options, "--out", tmp_path / "parts", ranks=2).output
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


def test_resuming_reads_no_earlier_example_not_even_for_its_length(tmp_path):
    options = [NOISY, "--out", tmp_path, "--batch.tokens", 32, "--queue.size", 1, "--loaders.local", 0]
    train(*options, "--steps", 20, env={"READS": tmp_path / "first"})
    train(*options, "--epochs", 1, env={"READS": tmp_path / "second"})
    first, second = (re.findall(r"(?m)^96 .*", (tmp_path / n).read_text()) for n in ("first", "second"))
    known, rest = second[:8], second[8:]
    assert known == first[-88:-80]  # one batch, built twice
    assert len(rest) == 16 and not set(rest) & set(first[-80:])


def test_the_micro_batches_per_step_are_those_of_the_first_start(tmp_path):
    options = [NOISY, "--out", tmp_path, "--report.every", 1]
    train(*options, "--steps", 4, ranks=2)
    train(*options, "--steps", 12)
    assert curve(tmp_path, "train/epoch")[-2:] == [(11, 0), (12, 1)]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    train(NOISY, "--out", out, "--steps", 6, "--checkpoint.every", 2)
    return out


@pytest.fixture
def out(stopped, tmp_path):
    return Path(shutil.copytree(stopped, tmp_path / "run", symlinks=True))


@pytest.mark.parametrize(
    ("change", "env", "message"),
    [
        ([NOISY, "--seed", 1], {}, "--seed is 0 in the checkpoint but 1 now"),
        ([NOISY, "--batch.size", 8], {}, "--batch.size is 4 in the checkpoint but 8 now"),
        ([NOISY, "--job.size", 50], {}, "--job.size is 96 in the checkpoint but 50 now"),
        ([NOISY], {"FINGERPRINT": "other"}, "fingerprint is 'points' in the checkpoint but 'other' now"),
        (["tests.jobs.regression:job"], {}, f"the job is '{NOISY}' in the checkpoint"),
    ],
)
def test_resuming_with_other_data_is_refused_and_touches_nothing(out, change, env, message):
    files = [out / "config.yaml", out / "metrics.jsonl", *out.glob("checkpoints/*/*")]
    before = [file.read_bytes() for file in files]
    result = train(*change, "--out", out, "--steps", 8, env=env, check=False)
    assert result.code == 1 and message in result.output
    assert [file.read_bytes() for file in files] == before


def test_a_finished_run_is_left_as_it_is(out):
    before = reports(out), (out / "checkpoints/latest/manifest.json").read_bytes()
    assert "finished at step 6" in train(NOISY, "--out", out, "--steps", 6).output
    assert (reports(out), (out / "checkpoints/latest/manifest.json").read_bytes()) == before


@pytest.mark.parametrize("name", ["model.safetensors", "state.bin", "state.msgpack", "manifest.json"])
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(out, stopped, name):
    file = out / "checkpoints/step-00000006" / name
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    output = train(NOISY, "--out", out, "--steps", 6).output
    assert "step-00000006 is damaged" in output and name in output and "resuming at step 4" in output
    assert same_weights(out, stopped)
    assert (out / "checkpoints/set-aside-1/step-00000006" / name).read_bytes() == content


def on_a_disk_for_each_host(words):
    from trainer.main import main

    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    return main([NOISY, "--out", words[int(os.environ["RANK"])]])


def test_a_run_does_not_start_over_because_another_host_has_become_rank_0(out):
    result = Started(f"{__name__}:on_a_disk_for_each_host", [out.with_name("empty"), out], ranks=2).finish()
    assert result.code == 1 and "rank 1's host has step 6" in result.output, result.output
    assert not out.with_name("empty").exists()


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(out):
    for file in out.glob("checkpoints/step-*/state.bin"):
        file.unlink()
    result = train(NOISY, "--out", out, "--steps", 8, check=False)
    assert result.code == 1 and "state.bin is missing, and there is no earlier one" in result.output


def test_resume_goes_back_once_and_the_same_command_then_goes_on(out, stopped):
    command = [NOISY, "--out", out, "--resume", out / "checkpoints/step-00000002", "--checkpoint.keep", 1]
    assert "resuming at step 2" in train(*command, "--steps", 5).output
    shutil.rmtree(out / "checkpoints/step-00000002")
    assert "resuming at step 5" in train(*command, "--steps", 6).output
    assert same_weights(out, stopped) and (out / "checkpoints/set-aside-1/step-00000006").exists()


def test_a_run_copied_without_its_links_resumes(stopped, tmp_path):
    out = shutil.copytree(stopped, tmp_path / "copy")
    train(NOISY, "--out", out, "--steps", 7)
    assert (out / "checkpoints/latest").readlink().name == "step-00000007"


def test_init_takes_the_weights_and_nothing_of_the_training(stopped, tmp_path):
    train(NOISY, "--out", tmp_path, "--init", stopped, "--steps", 0, "--seed", 5)
    assert same_weights(tmp_path, stopped)
    state = Checkpoint.open(tmp_path / "checkpoints/latest").state()
    assert state["optimizers"]["main"]["state"] == {} and state["inputs"]["streams"]["train"]["shares"] == 0


def test_the_config_of_a_run_repeats_it(stopped, tmp_path):
    train("--config", stopped / "config.yaml", "--out", tmp_path)
    assert same_weights(tmp_path, stopped)


def test_a_checkpoint_of_format_1_resumes_to_known_weights(tmp_path):
    train("tests.jobs.regression:job", "--out", tmp_path, "--resume", FIXTURE / "step-00000003", "--steps", 8)
    # To rounding, since another processor has other kernels.
    torch.testing.assert_close(
        weights(tmp_path), load_file(FIXTURE / "at-step-8.safetensors"), rtol=0, atol=1e-5
    )


def test_a_checkpoint_of_a_later_format_is_refused_by_name(out):
    manifest = out / "checkpoints/step-00000006/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 4}))
    for result in train(NOISY, "--out", out, "--steps", 8, check=False), stoker("export", out, check=False):
        assert (
            result.code == 1
            and "has format version 4, and this Stoker reads up to version 3" in result.output
        )


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_run_with_batches_of_one_shape_resumes_exactly(tmp_path):
    options = ["tests.jobs.noisy:compilable", "--compile", "--optim.schedule", "constant", "--valid.every", 3]
    train(*options, "--steps", 12, "--out", tmp_path / "whole")
    train(*options, "--steps", 6, "--out", tmp_path / "parts")
    assert "resuming at step 6" in train(*options, "--steps", 12, "--out", tmp_path / "parts").output
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert curve(tmp_path / "whole", "valid/loss") == curve(tmp_path / "parts", "valid/loss")
