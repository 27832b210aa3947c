import gzip
import math

import numpy as np
import pytest
import torch

from tests.harness import reports, same_weights, stoker, train
from trainer import StokerError
from trainer.recipes.lm import job, standard_library
from trainer.recipes.lm.model import GPT, flops_per_token
from trainer.recipes.lm.prompts import continue_text

SMALL = ["--job.context", 13, "--job.width", 32, "--job.layers", 1, "--optim.warmup", 5, "--optim.lr", 0.02]


def test_a_run_learns_its_text_and_continues_each_prompt_on_one_line(tmp_path):
    (tmp_path / "a b.txt").write_text("abc\\d\nefg\n" * 300)
    out = tmp_path / "run"
    train("lm", "--job.text", tmp_path / "a b.txt", *SMALL, "--steps", 60, "--out", out, ranks=2)
    last = [report for report in reports(out) if "valid/loss" in report][-1]
    assert last["valid/loss"] < 0.1
    assert last["valid/perplexity"] == pytest.approx(math.exp(last["valid/loss"]))

    (tmp_path / "a b.txt").unlink()
    answers = stoker("predict", out, "--job.length", 6, "--job.temperature", 0, stdin="ab\r\n\nefg").stdout
    first, second, third = answers.splitlines()
    assert (first, third) == (r"abc\\d\nef", r"efg\nabc\\d")
    assert second


def test_a_token_file_trains_and_is_continued_as_ids(tmp_path):
    np.tile(np.arange(300, 310, dtype="<u2"), 300).tofile(tmp_path / "ids.bin")
    out = tmp_path / "run"
    data = ["--job.tokens", tmp_path / "ids.bin", "--job.vocabulary", 310]
    train("lm", *data, *SMALL, "--batch.tokens", 256, "--steps", 60, "--out", out)
    greedy = ["--job.length", 3, "--job.temperature", 0]
    assert stoker("predict", out, *greedy, stdin="307 308\n\n").stdout == "307 308 309 300 301\n\n"


def test_activation_checkpointing_changes_no_bit(tmp_path):
    words = ["lm", *SMALL, "--job.dropout", 0.2, "--job.held_out", 0, "--steps", 3, "--parallel", "fsdp"]
    train(*words, "--out", tmp_path / "on", ranks=2)
    train(*words, "--out", tmp_path / "off", "--job.recompute", "false", ranks=2)
    assert same_weights(tmp_path / "on", tmp_path / "off")


def test_a_prompt_that_is_not_ids_is_refused_with_its_line(tmp_path):
    lm = job(tokens=tmp_path / "unread.bin", vocabulary=10, length=1)
    with pytest.raises(StokerError, match="line 2: this model reads token ids from 0 to 9, not '10'"):
        list(lm.predict(lm.model(), None, iter(["9", "3 10"])))


@pytest.mark.parametrize("held_out", [0.0, 0.02, 0.5])
def test_held_out_tokens_are_never_trained_on(tmp_path, held_out):
    np.arange(1001, dtype="<u2").tofile(tmp_path / "ids.bin")
    lm = job(tokens=tmp_path / "ids.bin", context=10, held_out=held_out)
    trained, validated = (np.stack(list(stream.factory())) for stream in (lm.train, lm.valid))
    assert trained.min() == 0
    assert 0 < validated.min() - trained.max() <= 10
    assert validated[:, 1:].size == pytest.approx(max(1001 * held_out, 10), abs=10.5)


def test_with_its_own_validation_text_all_the_text_trains(tmp_path):
    (tmp_path / "a").write_text("a" * 40)
    (tmp_path / "b").write_text("b" * 20)
    lm = job(text=tmp_path / "a", valid=tmp_path / "b", context=10)
    assert [bytes(window.tolist()) for window in lm.train.factory()] == [b"a" * 11] * 3 + [b"a" * 10 + b"\n"]
    assert len(lm.valid.factory()) == 2


def test_json_lines_are_trained_on_only_when_asked_for(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(b'{"text": "Some words."}\n' * 9))
    with pytest.raises(StokerError, match=r"a\.jsonl\.gz holds JSON records.*--job\.raw_json true"):
        job(text=path, context=7).train.factory()
    assert bytes(job(text=path, context=7, raw_json=True).train.factory()[0].tolist()) == b'{"text":'


def test_the_default_text_is_the_standard_library_alone():
    paths = standard_library()
    assert "argparse.py" in {path.name for path in paths}
    assert not any("site-packages" in path.parts for path in paths)


def test_the_sizes_reach_gpt2_124m():
    with torch.device("meta"):
        model = GPT(50257, context=1024, layers=12, width=768, heads=12)
    assert sum(parameter.numel() for parameter in model.parameters()) == 124_439_808
    assert flops_per_token(50257, 1024, 12, 768) == pytest.approx(855e6, rel=0.002)


def test_no_token_sees_a_later_one():
    model = GPT(256, context=8, layers=2, width=16, heads=2)
    before, after = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]]))
    torch.testing.assert_close(before[:3], after[:3])
    assert not torch.allclose(before[3], after[3])


def test_any_bytes_stay_on_one_line_and_the_same_prompt_gives_the_same_answer():
    model = GPT(256, context=4, layers=1, width=8, heads=1)
    answer = continue_text(model, "longer than the context", 600, temperature=100)
    assert answer.splitlines() == [answer]
    assert answer == continue_text(model, "longer than the context", 600, temperature=100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 5}, r"--job.heads \(5\) must divide"),
        ({"context": 0}, "--job.context must be at least 1"),
        ({"held_out": 1.0}, "--job.held_out must be at least 0 and under 1"),
        ({"text": "a", "tokens": "b"}, "not both"),
    ],
)
def test_impossible_options_are_named(options, message):
    with pytest.raises(StokerError, match=message):
        job(**options)
