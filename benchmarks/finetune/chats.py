"""The model and the data that both benchmarks use."""

import json
from itertools import islice
from pathlib import Path

from loader_workers.data.text import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK = 8

Chat = dict[str, list[dict[str, str]]]


def read_chats(prefix: Path, count: int) -> list[Chat]:
    """Multi30k's first pairs. In this form TRL too puts the loss on the answers only."""
    pairs = zip(*(read_lines(prefix.with_suffix(suffix)) for suffix in (".de", ".en")), strict=True)
    return [
        {
            "prompt": [{"role": "user", "content": f"Translate to English: {german}"}],
            "completion": [{"role": "assistant", "content": english}],
        }
        for german, english in islice(pairs, count)
    ]


def write_chats(chats: list[Chat], path: Path) -> Path:
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path
