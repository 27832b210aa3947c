"""Whether LoRA teaches a base model to end its turn, with and without training the template's tokens."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.finetune.chats import LORA_RANK, MODEL, Chat, read_chats, write_chats
from benchmarks.harness.sampling import Samples
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.harness.tables import show
from trainer.recipes.finetune import ChatEncoder

_BASE = MODEL.removesuffix("-Instruct")
_TRAINED_ON, _HELD_OUT = 240, 20
_OPTIONS = ["--steps=60", "--batch.size=4", "--optim.lr=1e-3", f"--job.lora_rank={LORA_RANK}"]


def stopping(settings: Settings) -> dict[str, Samples]:
    from transformers import AutoTokenizer  # only now, since importing takes seconds

    multi30k, samples = settings.data_folder("multi30k"), {}
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        data = write_chats(read_chats(multi30k / "train", _TRAINED_ON), Path(scratch, "chats.jsonl"))
        (template := Path(scratch, "chat.jinja")).write_text(
            AutoTokenizer.from_pretrained(MODEL).chat_template
        )
        job = ["finetune", f"--job.model={_BASE}", f"--job.data={data}", f"--job.chat_template={template}"]
        for name, more in {"default": [], "adapters alone": ["--job.train_tokens=false"]}.items():
            run, export = Path(scratch, name), Path(scratch, f"{name} export")
            for words in (
                ["trainer.main", *job, *_OPTIONS, *more, f"--job.cache={scratch}", f"--out={run}"],
                ["launch", "export", run, "--to", export],
            ):
                subprocess.run([sys.executable, "-m", *map(str, words)], cwd=ROOT, check=True)
            samples[name] = [{"stop": _stop_probability(export, read_chats(multi30k / "val", _HELD_OUT))}]
    show("stopping", samples, {"stop": "probability of the end-of-turn token"})
    return {"stopping": samples}


@torch.no_grad()
def _stop_probability(adapter: Path, chats: list[Chat]) -> float:
    """The mean, at the ends of the answers."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    encoder, total = ChatEncoder(AutoTokenizer.from_pretrained(adapter)), 0.0
    for ids, has_loss in map(encoder.encode, chats):
        last = has_loss.nonzero()[0][-1]
        total += model(torch.from_numpy(ids[None, :last])).logits[0, -1].softmax(0)[ids[last]].item()
    return total / len(chats)
