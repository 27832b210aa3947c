"""What twelve steps of LoRA leave on disk, and what the exported adapter does to the loss on the answers."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.finetune.chats import LORA_RANK, MODEL, Chat, read_chats, write_chats
from benchmarks.harness.sampling import Samples
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.harness.tables import compare, show

_TRAINED_ON, _HELD_OUT = 200, 40
_OPTIONS = ["--steps=12", "--optim.lr=1e-3", "--checkpoint.every=3", "--batch.size=8", "--report.every=3"]
_MOST_MB = 900


def adapter(settings: Settings) -> dict[str, Samples]:
    from peft import AutoPeftModelForCausalLM  # only now, since importing takes seconds
    from transformers import AutoTokenizer

    multi30k = settings.data_folder("multi30k")
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        run, export = Path(scratch, "run"), Path(scratch, "export")
        data = write_chats(read_chats(multi30k / "train", _TRAINED_ON), Path(scratch, "chats.jsonl"))
        job = ["finetune", f"--job.model={MODEL}", f"--job.data={data}", f"--job.lora_rank={LORA_RANK}"]
        for words in (
            ["trainer.main", *job, *_OPTIONS, f"--out={run}"],
            ["launch", "export", run, "--to", export],
        ):
            subprocess.run([sys.executable, "-m", *map(str, words)], cwd=ROOT, check=True)
        sizes = {"run_mb": _megabytes(run), "export_mb": _megabytes(export)}
        model = AutoPeftModelForCausalLM.from_pretrained(export, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(export)
    held_out = read_chats(multi30k / "val", _HELD_OUT)
    with model.disable_adapter():
        samples = {"base model": [{"loss": _answer_loss(model, tokenizer, held_out)}]}
    samples["with the adapter"] = [{"loss": _answer_loss(model, tokenizer, held_out), **sizes}]
    show(
        "adapter",
        samples,
        {"loss": "loss on held-out answers", "run_mb": "run, MB", "export_mb": "export, MB"},
    )
    compare(samples, "with the adapter", "base model", "loss", most=0.9)
    verdict = "met" if sizes["run_mb"] < _MOST_MB else "MISSED"
    print(f"- the run's folder: {sizes['run_mb']:.0f} MB (goal: under {_MOST_MB}, {verdict})")
    return {"adapter": samples}


def _megabytes(folder: Path) -> float:
    """Hard links count once."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values()) / 1e6


@torch.no_grad()
def _answer_loss(model: Any, tokenizer: Any, chats: list[Chat]) -> float:
    """The mean over the answers' tokens and their end-of-turn token, with none of the recipe's code."""
    total = count = 0
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat["prompt"], add_generation_prompt=True, return_dict=False)
        answer = [*tokenizer(chat["completion"][0]["content"])["input_ids"], tokenizer.eos_token_id]
        logits = model(input_ids=torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        total += F.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
        count += len(answer)
    return total / count
