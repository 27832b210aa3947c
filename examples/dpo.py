"""Direct preference optimization with LoRA, on lines of {"prompt": ..., "chosen": ..., "rejected": ...}.

python -m trainer.main examples.dpo:job --job.model HuggingFaceTB/SmolLM2-135M-Instruct --job.data pairs.jsonl
"""

import json
from datetime import date
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from loader_workers import BadRow, StokerError
from loader_workers.data.records import Records
from trainer import Job, Loss, Stream
from trainer.recipes.finetune import ChatEncoder

COLUMNS = "prompt", "chosen", "rejected"
TODAY = date(2026, 1, 1)  # some templates print the date, and a resumed run needs the same tokens


class Pairs:
    def __init__(self, path, model):
        self.rows = Records(
            [path], lambda row: json.dumps([row.get(key) for key in COLUMNS]).encode(), COLUMNS
        )
        self.encoder = ChatEncoder(AutoTokenizer.from_pretrained(model), TODAY)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        prompt, *answers = json.loads(self.rows[index])
        try:
            return [self.encoder.encode(as_row(prompt, answer)) for answer in answers]
        except StokerError as error:
            raise BadRow(self.rows.where(index), f"with an answer as `completion`, {error}") from None

    def measure(self, index):
        return {"length": 2 * max(len(answer.ids) for answer in self[index])}


def as_row(prompt, answer):
    if isinstance(answer, list) and answer[1:] and answer[0].get("role") != "assistant":  # a whole chat
        prompt, answer = answer[:-1], answer[-1:]
    return {"prompt": prompt, "completion": answer}


def collate(pairs):
    """The rows alternate between chosen and rejected. Causal attention hides the padding on the right."""
    ids, has_loss = zip(*(answer for pair in pairs for answer in pair), strict=True)
    return [pad_sequence([*map(torch.from_numpy, rows)], batch_first=True) for rows in (ids, has_loss)]


def log_probabilities(model, ids, has_loss):
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1].float()
    return -(F.cross_entropy(logits.transpose(1, 2), ids[:, 1:], reduction="none") * has_loss[:, 1:]).sum(1)


def job(model: str, data: Path, beta: float = 0.1, lora_rank: int = 8) -> Job:
    """Teach a chat model to prefer the chosen answers.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        data: Rows whose `prompt`, `chosen` and `rejected` are strings or lists of messages.
        beta: How strongly the model is held to the one that it started as.
        lora_rank: The rank of the adapters.
    """

    def make_model():
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return get_peft_model(
            base, LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        )

    def loss(policy, batch):
        with torch.no_grad(), policy.disable_adapter():  # the reference model is the base
            reference = log_probabilities(policy, *batch)
        chosen, rejected = (log_probabilities(policy, *batch) - reference).view(-1, 2).T
        margins = beta * (chosen - rejected)
        return Loss(-F.logsigmoid(margins).sum(), len(margins), {"accuracy": (margins > 0).sum()})

    return Job(
        model=make_model,
        train=Stream(lambda: Pairs(data, model), collate, measure=Pairs.measure),
        loss=loss,
        export=lambda policy, _, folder: policy.save_pretrained(str(folder)),
        defaults={"batch.tokens": 2048, "optim.lr": 5e-5, "optim.weight_decay": 0.0, "optim.clip": 1.0},
    )
