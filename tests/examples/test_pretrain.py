"""The commands of the guide's page on pretraining, with a tenth of its steps."""

import re
import shlex

import pytest
import torch

from tests.examples.ranks import in_one_process
from tests.harness import ROOT, fork_from_here, reports, stoker, train, weights

PAGE = (ROOT / "docs/guide/pretraining.md").read_text()


def main(folder):
    from transformers import AutoModelForCausalLM

    from examples import pretrain

    fork_from_here()
    pretrain.write_corpus(folder / "corpus")
    (folder / "corpus/more-math.jsonl").rename(folder / "more-math.jsonl")
    where = {"cwd": folder, "env": {"PYTHONPATH": ROOT}}
    text = re.sub(r"--steps (\d+)0", r"--steps \1", PAGE.replace("\\\n", ""))
    for number, command in enumerate(re.findall(r"(?m)^torchrun .* -m trainer.main (.*)", text)):
        if number == 1:
            (folder / "more-math.jsonl").rename(folder / "corpus/math/train/1.jsonl")
        train(*shlex.split(command), "--loaders.local", 0, "--report.every", 5, **where)
    stoker(*shlex.split(re.search(r"(?m)^stoker (export .*)", text)[1]), **where)

    model = AutoModelForCausalLM.from_pretrained(folder / "llama")
    torch.testing.assert_close(model.state_dict(), weights(folder / "runs/cooled"))

    def loss(*documents):
        """Of the last document, behind the others in one row."""
        row = {"tokens": [], "documents": [], "positions": []}
        for number, document in enumerate(documents):
            row["tokens"] += list(document)
            row["positions"] += range(len(document))
            row["documents"] += [0, *[number == len(documents) - 1] * (len(document) - 1)]
        return pretrain.loss(
            model, {key: torch.tensor([one]).long() for key, one in row.items()}
        ).total.item()

    return [loss(b"1 + 2 = 3"), loss(b"def main():", b"1 + 2 = 3")]


def test_the_llama_is_annealed_cooled_down_and_exported(tmp_path):
    alone, packed = in_one_process("tests.examples.test_pretrain:main", tmp_path)
    assert packed == pytest.approx(alone, rel=1e-5)
    found = {}
    for report in reports(tmp_path / "runs/llama") + reports(tmp_path / "runs/cooled"):
        found.setdefault(report["step"], {}).update(report)
    assert [found[step]["train/lr"] for step in (30, 40)] == pytest.approx([0.01, 0.001])
    assert found[40]["valid/loss"] < found[20]["valid/loss"] < 4  # from 5.5
    assert found[40]["valid/math/loss"] < 0.9 * found[20]["valid/math/loss"]
    assert found[20]["data/math/rows"] == pytest.approx(0.1 * 20 * 8, abs=3)
    assert found[30]["data/math/rows"] - found[20]["data/math/rows"] == pytest.approx(0.4 * 10 * 32, abs=6)
    assert found[30]["train/total_tokens"] == pytest.approx(20 * 8 * 64 + 10 * 32 * 128, rel=0.03)
